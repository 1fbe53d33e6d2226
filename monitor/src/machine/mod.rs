//! The code that accesses the CPU and live memory. All of the crate's `unsafe` code is in this
//! module.

#![allow(unsafe_code)]

#[cfg(feature = "bootloader_api")]
mod boot;
mod capture;
mod cpu_state;
mod entry;
mod error;
mod escalation;
#[doc(hidden)]
pub mod fw_cfg;
mod handler;
mod harness;
mod output;
mod paging;
mod recovery;
mod registry;
mod runner;
mod stack;
mod tables;

pub use capture::{check_canaries, print_backtrace, report_panic, set_code_range};
pub use cpu_state::{FAULT_STACK_BYTES, set_fault_stack};
pub use error::Error;
pub use escalation::escalate_overflows;
pub use harness::{Test, run_tests};
pub use output::{Output, print_stacks, set_fatal_hook, set_output};
pub use paging::{StaticStack, set_physical_memory_offset};
pub use recovery::catch;
pub use registry::{Slots, add_slots, stacks};
pub use runner::{arguments, exit_qemu};
pub use stack::{Mapper, Stack};
pub use tables::{add_handlers, load_tables};
#[cfg(feature = "bootloader_api")]
pub use {
    boot::{start_boot_cpu, with_physical_memory},
    bootloader_api,
};

use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::SeqCst;

const PAGE_BYTES: u64 = 4096;

/// Makes `node` the `head` of a lock-free list. `set_next` links it to the previous head.
fn push_front<T>(head: &AtomicPtr<T>, node: *mut T, set_next: impl Fn(*mut T)) {
    loop {
        let previous = head.load(SeqCst);
        set_next(previous);
        if head.compare_exchange(previous, node, SeqCst, SeqCst).is_ok() {
            return;
        }
    }
}

/// The other constructors of `VirtAddr` assume 48 bits, and five-level paging has 57.
fn to_virtual_address(address: u64) -> x86_64::VirtAddr {
    // SAFETY: the value only goes to instructions, which check that it is canonical.
    unsafe { x86_64::VirtAddr::new_unsafe(address) }
}

/// Subleaf 0 of the CPUID leaf `leaf`.
fn read_cpuid(leaf: u32) -> core::arch::x86_64::CpuidResult {
    #[allow(unused_unsafe, reason = "the intrinsic is `unsafe` in the oldest supported compiler")]
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe {
        core::arch::x86_64::__cpuid_count(leaf, 0)
    }
}

/// Spins until `is_busy` returns false. Returns false on timeout, such as when another CPU has halted.
fn wait_while(is_busy: impl Fn() -> bool) -> bool {
    /// A few seconds, which is longer than a report takes on a slow serial line.
    const TIMEOUT_CYCLES: u64 = 1 << 33;
    // SAFETY: every x86-64 CPU has the instruction.
    let read_tsc = || unsafe { core::arch::x86_64::_rdtsc() };
    let start = read_tsc();
    while is_busy() {
        if read_tsc().wrapping_sub(start) > TIMEOUT_CYCLES {
            return false;
        }
        core::hint::spin_loop();
    }
    true
}
