//! Ways for `core::fmt` to reach a function other than by its name and its own vtable.

#![no_std]
#![no_main]

use core::fmt::{self, Debug, Display, Formatter, Write};
use core::hint::black_box;

struct Discard;

impl Write for Discard {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        black_box(text);
        Ok(())
    }
}

/// Each size has functions of its own.
struct Large<const BYTES: usize>(u8);

impl<const BYTES: usize> Debug for Large<BYTES> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        black_box(&mut [self.0; BYTES]);
        f.write_str("large")
    }
}

trait Device: Debug {
    fn number(&self) -> u8 {
        1
    }
}

impl Device for Large<90_000> {}

#[unsafe(no_mangle)]
#[inline(never)]
fn upcast() {
    let device: &dyn Device = black_box(&Large::<90_000>(1));
    black_box(device.number());
    let field = fmt::from_fn(|f| f.debug_tuple("field").field(device).finish());
    _ = write!(Discard, "{field}");
}

struct Stored(fn(&Large<91_000>, &mut Formatter) -> fmt::Result);

impl Display for Stored {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        (self.0)(&Large(1), f)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn stored() {
    _ = write!(Discard, "{}", black_box(Stored(Debug::fmt)));
}

struct Twin(u8);

/// An optimised build keeps this in place of `Twin::fmt`, since its symbol sorts first.
fn show(twin: &Twin, f: &mut Formatter) -> fmt::Result {
    black_box(&mut [twin.0; 92_000]);
    f.write_str("twin")
}

impl Display for Twin {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        black_box(&mut [self.0; 92_000]);
        f.write_str("twin")
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn merged() {
    black_box(show as fn(_, _) -> _);
    _ = write!(Discard, "{}", black_box(Twin(1)));
}

#[unsafe(no_mangle)]
extern "C" fn main() {
    upcast();
    stored();
    merged();
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

core::arch::global_asm!(
    ".globl _start, memset, memcpy, rust_eh_personality",
    "_start: call main; mov eax, 60; xor edi, edi; syscall",
    "memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "memcpy: mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "rust_eh_personality: ud2",
);
