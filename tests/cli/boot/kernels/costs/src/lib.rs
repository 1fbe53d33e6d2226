//! A kernel that is built with and without the monitor, to measure the monitor's size.

#![no_std]

use core::fmt::{self, Write};
use core::hint::black_box;
use x86_64::instructions::port::Port;

pub struct Serial;

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| unsafe { Port::new(0x3f8).write(byte) });
        Ok(())
    }
}

/// Like any kernel, it formats, fills and copies, so those parts of `core` are not attributed to
/// the monitor.
pub fn main(boot_info: &'static mut stackmon::bootloader_api::BootInfo) -> ! {
    let name = black_box("stack");
    let bytes = boot_info.kernel_stack_len;
    _ = writeln!(Serial, "{name}: {bytes} bytes, or {bytes:#x}");
    let mut buffer = [0u8; 512];
    let length = black_box(100);
    buffer[..length].copy_from_slice(&black_box([1; 512])[..length]);
    let target = buffer[length].into();
    buffer.copy_within(..length, target);
    black_box(&buffer);
    panic!("it ended with {}", recurse(0))
}

#[inline(never)]
fn recurse(depth: u64) -> u64 {
    if black_box(depth) < u64::MAX { black_box(recurse(depth + 1)) } else { 0 }
}
