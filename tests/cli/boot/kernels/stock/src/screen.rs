//! The VGA text screen.

use crate::{PHYSICAL_MEMORY, write_port};
use core::fmt;
use x86_64::instructions::port::Port;

#[derive(Default)]
pub struct Screen {
    cell: usize,
}

/// Undoes enough of the bootloader's graphics mode for text memory to work. It loads no font.
pub fn enter_text_mode() {
    const BOCHS_ENABLE: u16 = 4;
    unsafe {
        Port::new(0x1ce).write(BOCHS_ENABLE);
        Port::new(0x1cf).write(0u16);
    }
    let sequencer = [(0x3c4, 2, 0x03), (0x3c4, 4, 0x02)];
    let graphics = [(0x3ce, 5, 0x10), (0x3ce, 6, 0x0e), (0x3ce, 8, 0xff)];
    // Word addressing in place of doubleword addressing, which QEMU 7.2 ignores.
    let crt_controller = [(0x3d4, 0x14, 0x1f), (0x3d4, 0x17, 0xa3)];
    for (port, index, value) in sequencer.into_iter().chain(graphics).chain(crt_controller) {
        write_port(port, index);
        write_port(port + 1, value);
    }
    (0..80 * 25).for_each(|cell| write_cell(cell, b' '));
}

fn write_cell(cell: usize, byte: u8) {
    let cells = (PHYSICAL_MEMORY + 0xb8000) as *mut u16;
    unsafe { cells.add(cell).write_volatile(0x0700 | u16::from(byte)) }
}

impl fmt::Write for Screen {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if byte == b'\n' {
                self.cell += 80 - self.cell % 80;
            } else {
                write_cell(self.cell % (80 * 25), byte);
                self.cell += 1;
            }
        }
        Ok(())
    }
}
