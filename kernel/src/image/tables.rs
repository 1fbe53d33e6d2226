//! The GDT, the TSS, and the IDT gates for system calls, single steps and the serial port. The
//! monitor adds the gates for faults.

#![expect(unsafe_code)]

use crate::serial;
use crate::switch::{self, Trap};
use stackmon_process::Effect;
use x86_64::instructions::segmentation::{CS, SS, Segment};
use x86_64::instructions::tables::{lgdt, load_tss};
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::{Descriptor, DescriptorFlags, SegmentSelector};
use x86_64::structures::idt::InterruptDescriptorTable;
use x86_64::structures::tss::TaskStateSegment;
use x86_64::{PrivilegeLevel, VirtAddr};

pub const CODE_64: SegmentSelector = SegmentSelector::new(1, PrivilegeLevel::Ring0);
/// `syscall` loads the entry after its code segment into ss.
pub const DATA: SegmentSelector = SegmentSelector::new(2, PrivilegeLevel::Ring0);
pub const CODE_32: SegmentSelector = SegmentSelector::new(3, PrivilegeLevel::Ring0);
/// The selector that Linux gives programs for ds and es.
pub const USER_DATA: SegmentSelector = SegmentSelector::new(5, PrivilegeLevel::Ring3);
pub const THREAD_AREA: SegmentSelector = SegmentSelector(Effect::THREAD_AREA_SELECTOR);
const TSS_SELECTOR: SegmentSelector = SegmentSelector::new(8, PrivilegeLevel::Ring0);
const TRAP_IST: u16 = 0;

/// Raw descriptors, because the `THREAD_AREA` entry has a fixed index and changes at run time.
static mut GDT: [u64; 16] = [0; 16];
static mut TSS: TaskStateSegment = TaskStateSegment::new();
static mut IDT: InterruptDescriptorTable = InterruptDescriptorTable::new();

/// # Safety
/// Call this only once, with interrupts off.
pub unsafe fn load_tables() {
    let gdt = &raw mut GDT;
    let tss = &raw mut TSS;
    let idt = &raw mut IDT;
    // SAFETY: nothing uses the tables yet, and the new descriptors are valid for the running code.
    unsafe {
        (*tss).interrupt_stack_table[usize::from(TRAP_IST)] = switch::get_trap_stack_top();
        set_descriptor(CODE_64, DescriptorFlags::KERNEL_CODE64.bits());
        set_descriptor(DATA, DescriptorFlags::KERNEL_DATA.bits());
        set_descriptor(CODE_32, DescriptorFlags::KERNEL_CODE32.bits());
        set_descriptor(USER_DATA, DescriptorFlags::USER_DATA.bits());
        if let Descriptor::SystemSegment(low, high) = Descriptor::tss_segment_unchecked(tss) {
            (&mut *gdt)[usize::from(TSS_SELECTOR.index())..][..2].copy_from_slice(&[low, high]);
        }
        let limit = size_of_val(&*gdt) as u16 - 1;
        lgdt(&DescriptorTablePointer { limit, base: VirtAddr::from_ptr(gdt) });
        CS::set_reg(CODE_64);
        SS::set_reg(DATA);
        load_tss(TSS_SELECTOR);

        let idt = &mut *idt;
        idt.debug
            .set_handler_addr(switch::get_entry_address(Trap::Debug))
            .set_stack_index(TRAP_IST);
        idt[0x80]
            .set_handler_addr(switch::get_entry_address(Trap::Int80))
            .set_stack_index(TRAP_IST);
        for vector in serial::VECTORS {
            idt[vector]
                .set_handler_addr(switch::get_entry_address(Trap::Serial))
                .set_stack_index(TRAP_IST);
        }
        idt.load_unsafe();
    }
}

/// Makes [`THREAD_AREA`] a flat data segment at `base`, or an invalid segment if `base` is `None`.
pub fn set_thread_area(base: Option<u32>) {
    let descriptor = base.map(u64::from).map_or(0, |base| {
        DescriptorFlags::USER_DATA.bits() | (base & 0xff_ffff) << 16 | base >> 24 << 56
    });
    // SAFETY: only programs load this selector.
    unsafe { set_descriptor(THREAD_AREA, descriptor) };
}

unsafe fn set_descriptor(selector: SegmentSelector, descriptor: u64) {
    // SAFETY: there is one CPU, and the caller guarantees that `descriptor` is valid.
    unsafe { GDT[usize::from(selector.index())] = descriptor };
}
