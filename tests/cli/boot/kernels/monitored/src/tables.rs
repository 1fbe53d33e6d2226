//! The kernel's own GDT, TSS and IDT, with the monitor's handlers added.

use crate::memory;
use core::fmt::Write;
use stackmon::{Mapper, Output, print_backtrace};
use x86_64::VirtAddr;
use x86_64::instructions::segmentation::{CS, SS, Segment};
use x86_64::instructions::tables::load_tss;
use x86_64::registers::control::Cr2;
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::idt::{InterruptDescriptorTable, InterruptStackFrame};
use x86_64::structures::tss::TaskStateSegment;

/// The page-fault handler maps this page when it is first touched.
pub const ON_DEMAND: u64 = 0x5555_0000_0000;

static mut GDT: GlobalDescriptorTable = GlobalDescriptorTable::new();
static mut TSS: TaskStateSegment = TaskStateSegment::new();

/// `has_ist` gives the kernel's handlers a stack of their own.
#[expect(static_mut_refs, reason = "it runs once")]
pub fn load_tables(has_ist: bool) {
    static mut IDT: Option<InterruptDescriptorTable> = None;
    let address = |handler: *const ()| VirtAddr::from_ptr(handler);
    unsafe {
        TSS.interrupt_stack_table[6] =
            VirtAddr::new(memory::map_stack("interrupts", 32 << 10).keep());
        // The selectors differ from the bootloader's.
        let data = GDT.append(Descriptor::kernel_data_segment());
        let code = GDT.append(Descriptor::kernel_code_segment());
        let tss = GDT.append(Descriptor::tss_segment(&TSS));
        GDT.load();
        CS::set_reg(code);
        SS::set_reg(data);
        load_tss(tss);
        let idt = IDT.insert(InterruptDescriptorTable::new());
        for options in [
            idt.debug.set_handler_addr(address(on_trap as _)),
            idt.breakpoint.set_handler_addr(address(on_trap as _)),
            idt.page_fault.set_handler_addr(address(on_page_fault as _)),
        ] {
            if has_ist {
                options.set_stack_index(6);
            }
        }
        idt.load_unsafe();
        stackmon::add_handlers().unwrap();
    }
}

extern "x86-interrupt" fn on_trap(_: InterruptStackFrame) {
    print_backtrace();
}

extern "x86-interrupt" fn on_page_fault(_: InterruptStackFrame, error_code: u64) {
    let address = Cr2::read_raw();
    _ = writeln!(Output, "the kernel's handler got {address:#x}, error code {error_code}");
    print_backtrace();
    if address != ON_DEMAND || !memory::KernelMapper.map(address) {
        stackmon::exit_qemu(false);
    }
}
