//! The kernel's own IDT, with one gate: a timer that ticks about 100 times a second.

use crate::tasks;
use core::arch::naked_asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use x86_64::VirtAddr;
use x86_64::instructions::port::Port;
use x86_64::instructions::{hlt, interrupts};
use x86_64::structures::idt::InterruptDescriptorTable;

const VECTOR: u8 = 32;
/// The number of registers that [`interrupt_entry`] pushes.
pub const SAVED_REGISTER_COUNT: usize = 15;

static TICK_COUNT: AtomicU64 = AtomicU64::new(0);

/// Call this only once.
pub fn start_timer() {
    static mut IDT: Option<InterruptDescriptorTable> = None;
    // SAFETY: nothing else uses the IDT, and interrupts are still off.
    unsafe {
        #[expect(static_mut_refs)]
        let idt = IDT.insert(InterruptDescriptorTable::new());
        idt[VECTOR].set_handler_addr(VirtAddr::from_ptr(interrupt_entry as *const ()));
        idt.load_unsafe();
        // This IDT replaces the one that `entry_point!` loaded, so add the monitor's handlers to
        // it.
        stackmon::add_handlers().unwrap();
    }
    // The interrupt controller sends IRQ 0 to `VECTOR`, and masks the other lines.
    [(0x20, 0x11), (0x21, VECTOR), (0x21, 4), (0x21, 1), (0x21, 0xfe)]
        .into_iter()
        .for_each(write_port);
    // The interval timer divides its 1.19 MHz by 0x2e9c.
    [(0x43, 0x34), (0x40, 0x9c), (0x40, 0x2e)].into_iter().for_each(write_port);
    interrupts::enable();
}

pub fn sleep_ticks(ticks: u64) {
    let end = TICK_COUNT.load(Relaxed) + ticks;
    while TICK_COUNT.load(Relaxed) < end {
        hlt();
    }
}

/// Saves the registers on the running task's stack, and restores the next task's.
#[unsafe(naked)]
extern "C" fn interrupt_entry() {
    naked_asm!(
        // This rbp link lets a backtrace continue into the interrupted code.
        "push rbp",
        "mov rbp, rsp",
        ".irp register, rax,rbx,rcx,rdx,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
        "push \\register",
        ".endr",
        "cld",
        "mov rdi, rsp",
        "call {handle_tick}",
        "mov rsp, rax",
        ".irp register, r15,r14,r13,r12,r11,r10,r9,r8,rdi,rsi,rdx,rcx,rbx,rax,rbp",
        "pop \\register",
        ".endr",
        "iretq",
        handle_tick = sym handle_tick,
    )
}

extern "C" fn handle_tick(rsp: u64) -> u64 {
    const END_OF_INTERRUPT: (u16, u8) = (0x20, 0x20);
    TICK_COUNT.fetch_add(1, Relaxed);
    write_port(END_OF_INTERRUPT);
    tasks::switch_task(rsp)
}

fn write_port((port, byte): (u16, u8)) {
    // SAFETY: the timer and the interrupt controller access no memory.
    unsafe { Port::new(port).write(byte) }
}
