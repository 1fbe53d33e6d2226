//! What every Rust kernel has: formatting, a panic handler that prints, and `dyn` calls.

#![no_std]
#![no_main]

use core::arch::{asm, global_asm};
use core::fmt::{self, Write};
use core::hint::black_box;

struct Serial;

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: `write` only reads the text.
        unsafe {
            asm!("syscall", inout("rax") 1 => _, in("rdi") 1, in("rsi") text.as_ptr(),
                in("rdx") text.len(), out("rcx") _, out("r11") _)
        };
        Ok(())
    }
}

#[derive(Debug)]
#[allow(dead_code)]
struct Device {
    name: &'static str,
    irq: Option<u8>,
}

trait Driver {
    fn poll(&self) -> u8;
}

struct Buffered<const BYTES: usize>;

impl<const BYTES: usize> Driver for Buffered<BYTES> {
    fn poll(&self) -> u8 {
        black_box(&mut [0u8; BYTES])[1]
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn poll_one(driver: &dyn Driver) -> u8 {
    driver.poll()
}

#[unsafe(no_mangle)]
#[inline(never)]
fn poll_all() -> u8 {
    poll_one(black_box(&Buffered::<64>)) + poll_one(black_box(&Buffered::<2048>))
}

#[unsafe(no_mangle)]
extern "C" fn main() {
    let device = Device { name: "disk", irq: Some(poll_all()) };
    let _ = writeln!(Serial, "{device:#?} at {:#x}, {:>8.2}", black_box(0x1f0), black_box(1.5));
    panic!("{} failed", black_box(device.name));
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    let _ = writeln!(Serial, "{info}");
    // SAFETY: `exit` ends the program.
    unsafe { asm!("syscall", in("rax") 60, in("rdi") 0, options(noreturn)) }
}

global_asm!(
    ".globl _start, memset, memcpy, rust_eh_personality",
    "_start: call main; ud2",
    "memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "memcpy: mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "rust_eh_personality: ud2",
);
