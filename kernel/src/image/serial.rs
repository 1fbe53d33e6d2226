//! The serial port, which carries only one-byte commands and notifications.

#![expect(unsafe_code)]

use crate::switch::Thread;
use stackmon_kernel::{Command, Notification};
use x86_64::instructions::port::Port;

/// The vector of IRQ 0. Lower vectors are CPU exceptions.
const IRQ_BASE_VECTOR: u8 = 32;
const SERIAL_IRQ: u8 = 4;
/// The vectors of the serial port and of spurious interrupts.
pub const VECTORS: [u8; 2] = [IRQ_BASE_VECTOR + SERIAL_IRQ, IRQ_BASE_VECTOR + 7];

const SERIAL_DATA: u16 = 0x3f8;
const SERIAL_STATUS: u16 = 0x3fd;

/// Enables the serial port's receive interrupt, and masks all others.
pub fn init_serial_port() {
    let settings = [
        // The master 8259: its vector base, the slave's line, automatic end of interrupt, and the
        // mask.
        (0x20, 0x11),
        (0x21, IRQ_BASE_VECTOR),
        (0x21, 1 << 2),
        (0x21, 0x03),
        (0x21, !(1 << SERIAL_IRQ)),
        // The 16550: eight data bits, interrupt line enabled, and an interrupt for each received
        // byte.
        (0x3fb, 0x03),
        (0x3fc, 0x0b),
        (0x3f9, 0x01),
    ];
    for (port, value) in settings {
        // SAFETY: no other code drives these devices, and neither accesses memory.
        unsafe { Port::<u8>::new(port).write(value) };
    }
}

/// Returns the next command, if one has been received.
pub fn poll_command() -> Option<Command> {
    // SAFETY: as in `init_serial_port`.
    let read_port = |port| unsafe { Port::<u8>::new(port).read() };
    let has_data = read_port(SERIAL_STATUS) & 1 != 0;
    has_data.then(|| {
        Command::from_byte(read_port(SERIAL_DATA)).expect("the host sends only valid command bytes")
    })
}

/// Halts until the next command is received.
pub fn wait_for_command() -> Command {
    loop {
        if let Some(command) = poll_command() {
            return command;
        }
        Thread::new_idle().resume_until_trap();
    }
}

/// The host replies to each notification before the next is sent, so the transmitter is never busy.
pub fn notify_host(notification: Notification) {
    // The host reads shared memory as soon as it receives this byte.
    core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
    // SAFETY: as in `init_serial_port`.
    unsafe { Port::new(SERIAL_DATA).write(notification as u8) };
}
