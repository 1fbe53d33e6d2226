//! Starts the second CPU, from real mode straight into long mode.

use crate::memory::{self, map_to, to_virtual_pointer};
use core::arch::global_asm;
use x86_64::registers::control::Cr3;

const START: u64 = 0x8000;
/// cr3, rsp and the function to call.
const PARAMETERS: u64 = START + 0x800;

global_asm!(
    ".pushsection .rodata.second_cpu",
    ".globl second_cpu_start",
    ".code16",
    "second_cpu_start:",
    "lgdtl {start} + 3f - second_cpu_start",
    "movl $0x20, %eax", // PAE
    "movl %eax, %cr4",
    "movl {parameters}, %eax",
    "movl %eax, %cr3",
    "movl $0xc0000080, %ecx",
    "rdmsr",
    "orl $0x900, %eax", // long mode and no-execute
    "wrmsr",
    "movl $0x80010011, %eax", // paging, write protection and protected mode
    "movl %eax, %cr0",
    "ljmpl $8, ${start} + 2f - second_cpu_start",
    ".code64",
    "2: movq {parameters} + 8, %rsp",
    "xorl %ebp, %ebp",
    "pushq %rbp",
    "jmpq *{parameters} + 16",
    "3: .word 15",
    ".long {start} + 4f - second_cpu_start",
    "4: .quad 0, 0x00af9b000000ffff",
    ".popsection",
    start = const START,
    parameters = const PARAMETERS,
    options(att_syntax),
);

unsafe extern "C" {
    static second_cpu_start: u8;
}

pub fn start_cpu(main: extern "C" fn() -> !) {
    const LOCAL_APIC: u64 = 0xfee0_0000;
    const INIT_OTHERS: u32 = 0x000c_4500;
    const START_OTHERS: u32 = 0x000c_4600 | (START >> 12) as u32;
    let rsp = memory::map_stack("second", 64 << 10).keep();
    let parameters = [Cr3::read().0.start_address().as_u64(), rsp, main as usize as u64];
    assert!(map_to(START, START));
    unsafe {
        to_virtual_pointer::<u8>(START).copy_from(&raw const second_cpu_start, 256);
        to_virtual_pointer::<[u64; 3]>(PARAMETERS).write(parameters);
        for command in [INIT_OTHERS, START_OTHERS, START_OTHERS] {
            to_virtual_pointer::<u32>(LOCAL_APIC + 0x300).write_volatile(command);
            (0..10_000).for_each(|_| core::hint::spin_loop());
        }
    }
}
