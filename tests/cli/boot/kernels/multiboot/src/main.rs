//! A kernel on another bootloader, which uses the monitor with no feature and no linker script.

#![no_std]
#![no_main]

mod start;

use core::hint::black_box;
use stackmon::{Extent, FAULT_STACK_BYTES, Stack, static_stack};
use start::{HIGH_MAP, MEMORY, STACK_BYTES};

extern "C" fn main() -> ! {
    if stackmon::arguments().trim() == "unguarded" {
        recurse(0);
    }
    unsafe {
        stackmon::set_physical_memory_offset(0);
        let mut fault_stack = static_stack!("faults", FAULT_STACK_BYTES).unwrap();
        if stackmon::arguments().trim() == "high-fault-stack" {
            // The monitor keeps its GDT and TSS at the top of the fault stack.
            let Extent { low, high, .. } = fault_stack.extent();
            drop(fault_stack);
            fault_stack = Stack::with_canary("faults", HIGH_MAP + low..HIGH_MAP + high).unwrap();
        }
        stackmon::set_fault_stack(fault_stack).unwrap();
        stackmon::load_tables().unwrap();
        if stackmon::arguments().trim() == "move" {
            static_stack!("main", 32 << 10).unwrap().switch_to(|| _ = recurse(0));
        }
        guard_boot_stack();
    }
    panic!("it ended with {}", recurse(0))
}

/// Unmaps the stack's lowest page, which has not been accessed and so is in no TLB.
unsafe fn guard_boot_stack() {
    let entry = |address: u64| unsafe { &raw mut MEMORY.page_tables[address as usize >> 12] };
    let start = unsafe { &raw const MEMORY.stack } as u64;
    let extent = Extent { low: start + 4096, high: start + STACK_BYTES as u64, guard_bytes: 4096 };
    unsafe {
        entry(start).write_volatile(0);
        Stack::adopt("adopted", extent, |address| entry(address).read() != 0).unwrap().keep();
    }
}

/// `depth` is even, so it is not a present entry when it overwrites a page table.
fn recurse(depth: u64) -> u64 {
    if black_box(depth) < u64::MAX { recurse(depth + 2) + 1 } else { 0 }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    stackmon::report_panic(info)
}
