//! Interrupts that arrive inside their own handler until the stack overflows.

use core::arch::{asm, naked_asm};
use core::hint::black_box;
use x86_64::VirtAddr;
use x86_64::instructions::port::Port;
use x86_64::instructions::{hlt, interrupts};
use x86_64::structures::idt::InterruptDescriptorTable;

static mut IDT: InterruptDescriptorTable = InterruptDescriptorTable::new();

/// Without `has_monitor`, the overflow ends in a triple fault.
#[expect(static_mut_refs, reason = "it runs once")]
fn load_idt(has_monitor: bool) {
    unsafe {
        IDT.page_fault.set_handler_addr(VirtAddr::from_ptr(page_fault_entry as *const ()));
        IDT[32].set_handler_addr(VirtAddr::from_ptr(timer_entry as *const ()));
        IDT.load();
        if has_monitor {
            stackmon::add_handlers().unwrap();
        }
    }
}

pub fn nest_page_faults(has_monitor: bool) {
    load_idt(has_monitor);
    unsafe { asm!("mov al, [{}]", in(reg) 0x7777_1000u64, out("al") _) } // line of the first fault
}

/// With the CPU's 48 bytes and the 16 of `on_page_fault`, each fault takes 80 bytes.
#[unsafe(naked)]
extern "C" fn page_fault_entry() {
    naked_asm!("push rbp", "mov rbp, rsp", "push rax", "call {}", "ud2", sym on_page_fault)
}

#[unsafe(naked)]
extern "C" fn on_page_fault() {
    naked_asm!("push rbp", "mov rbp, rsp", "mov al, [0x77772000]", "ud2")
}

pub fn nest_timer_interrupts() {
    load_idt(true);
    // The first 8259 with only line 0, at vector 32; then the 8254 at about 5 kHz.
    let settings = [(0x20, 0x11), (0x21, 32), (0x21, 4), (0x21, 1), (0x21, 0xfe)];
    for (port, byte) in settings.into_iter().chain([(0x43, 0x34), (0x40, 240), (0x40, 0)]) {
        unsafe { Port::<u8>::new(port).write(byte) };
    }
    interrupts::enable();
    loop {
        hlt();
    }
}

/// It has no frame pointer.
#[unsafe(naked)]
extern "C" fn timer_entry() {
    naked_asm!("push rax", "call {}", "pop rax", "iretq", sym on_tick)
}

/// Each interrupt arrives at a different instruction and call depth of this function.
extern "C" fn on_tick() {
    fn get_next(count: u64) -> u64 {
        black_box(count).wrapping_add(1)
    }
    unsafe { Port::<u8>::new(0x20).write(0x20) };
    interrupts::enable();
    let mut count = 0;
    while count != u64::MAX {
        count = get_next(count);
    }
}
