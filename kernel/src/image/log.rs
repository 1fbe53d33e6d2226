//! The defmt log, on QEMU's debug port.

#![expect(unsafe_code)]

use stackmon_kernel::LOG_PORT;
use x86_64::instructions::port::Port;

#[defmt::global_logger]
struct Logger;

static mut ENCODER: defmt::Encoder = defmt::Encoder::new();

fn with_encoder(action: impl FnOnce(&mut defmt::Encoder, fn(&[u8]))) {
    // SAFETY: writing to the debug port has no effect but output.
    let send = |bytes: &[u8]| bytes.iter().for_each(|&b| unsafe { Port::new(LOG_PORT).write(b) });
    let encoder = &raw mut ENCODER;
    // SAFETY: there is one CPU, and the kernel runs with interrupts off.
    action(unsafe { &mut *encoder }, send);
}

// SAFETY: there is one CPU with interrupts off, so messages cannot interleave.
unsafe impl defmt::Logger for Logger {
    fn acquire() {
        with_encoder(|encoder, send| encoder.start_frame(send));
    }

    unsafe fn write(bytes: &[u8]) {
        with_encoder(|encoder, send| encoder.write(bytes, send));
    }

    unsafe fn release() {
        with_encoder(|encoder, send| encoder.end_frame(send));
    }

    unsafe fn flush() {}
}
