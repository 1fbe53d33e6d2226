//! A defmt logger on the port that the monitor writes to, with the usual lock.

use core::sync::atomic::{AtomicBool, Ordering};
use x86_64::instructions::port::Port;

static IS_LOCKED: AtomicBool = AtomicBool::new(false);
static mut ENCODER: defmt::Encoder = defmt::Encoder::new();

#[defmt::global_logger]
struct Logger;

fn write_serial(bytes: &[u8]) {
    bytes.iter().for_each(|&byte| unsafe { Port::new(0x3f8).write(byte) });
}

#[expect(static_mut_refs, reason = "IS_LOCKED guards it")]
unsafe impl defmt::Logger for Logger {
    fn acquire() {
        while IS_LOCKED.swap(true, Ordering::Acquire) {}
        unsafe { ENCODER.start_frame(write_serial) }
    }

    unsafe fn write(bytes: &[u8]) {
        unsafe { ENCODER.write(bytes, write_serial) }
    }

    unsafe fn release() {
        unsafe { ENCODER.end_frame(write_serial) };
        IS_LOCKED.store(false, Ordering::Release);
    }

    unsafe fn flush() {}
}
