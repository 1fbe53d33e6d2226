//! The boot stage. `bios` or `uefi` collects what the firmware knows, and `loader` starts the kernel.

#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "all of it works on physical memory")]

mod bios;
mod files;
#[path = "../../../kernel/src/image/freestanding.rs"]
mod freestanding;
mod loader;
mod physical_map;
mod uefi;

use core::arch::{asm, global_asm};
use core::fmt::Write;
use stackmon_stage::{FAILURE_MAGIC, MAX_MESSAGE_BYTES};

global_asm!(include_str!("headers.s"), options(att_syntax, raw));

/// The loader library reports each error as a panic.
#[panic_handler]
fn report_failure(info: &core::panic::PanicInfo) -> ! {
    let mut message = heapless::String::<MAX_MESSAGE_BYTES>::new();
    // A longer message is truncated.
    _ = write!(message, "{}", info.message());
    // SAFETY: it only halts.
    unsafe {
        asm!(
            "2: cli",
            "hlt",
            "jmp 2b",
            in("rax") FAILURE_MAGIC,
            in("rdi") message.as_ptr(),
            in("rsi") message.len(),
            options(noreturn),
        )
    }
}
