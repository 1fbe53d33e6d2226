//! The CPU state that a program uses and the kernel does not: segments, MXCSR, the x87 unit and the
//! debug registers.

#![expect(unsafe_code)]

use crate::switch::{self, Trap};
use crate::tables::{self, CODE_64, THREAD_AREA, USER_DATA};
use core::arch::asm;
use stackmon::Width;
use stackmon_kernel::Step;
use x86_64::VirtAddr;
use x86_64::instructions::segmentation::{DS, ES, FS, GS, Segment};
use x86_64::registers::control::{Cr0, Cr0Flags, Cr4, Cr4Flags};
use x86_64::registers::debug::{DebugAddressRegister, Dr0, Dr7, Dr7Flags, Dr7Value};
use x86_64::registers::model_specific::{Efer, EferFlags, FsBase, GsBase, LStar, SFMask, Star};
use x86_64::registers::rflags::RFlags;
use x86_64::structures::gdt::SegmentSelector;
use zerocopy::{FromZeros, IntoBytes};

/// The offset of xmm0 in the `fxsave` area.
const FXSAVE_XMM_OFFSET: usize = 160;

/// Enables the CPU features that Linux enables for a program.
///
/// # Safety
/// The kernel's descriptor tables must be loaded.
pub unsafe fn enable_features() {
    // SAFETY: none of these changes how the kernel's own code runs.
    unsafe {
        Cr0::update(|flags| flags.insert(Cr0Flags::MONITOR_COPROCESSOR | Cr0Flags::NUMERIC_ERROR));
        Cr4::update(|flags| flags.insert(Cr4Flags::OSXMMEXCPT_ENABLE));
        Efer::update(|flags| flags.insert(EferFlags::SYSTEM_CALL_EXTENSIONS));
        Star::write_raw(0, CODE_64.0);
    }
    LStar::write(switch::get_entry_address(Trap::Syscall));
    SFMask::write(RFlags::INTERRUPT_FLAG | RFlags::TRAP_FLAG | RFlags::NESTED_TASK);
}

/// Resets all state that the previous program may have changed.
pub fn reset_state(width: Width) {
    const NULL: SegmentSelector = SegmentSelector::NULL;
    let data = if width == Width::Bits32 { USER_DATA } else { NULL };
    let mut initial_state = Step::new_zeroed();
    // The x87 control word and MXCSR, with every exception masked.
    initial_state.fxsave_area[..2].copy_from_slice(&0x037f_u16.to_le_bytes());
    initial_state.fxsave_area[24..26].copy_from_slice(&0x1f80_u16.to_le_bytes());
    // SAFETY: 64-bit code ignores ds and es, the kernel uses neither fs nor gs, and a `Step` is
    // aligned as `fxrstor` needs.
    unsafe {
        DS::set_reg(data);
        ES::set_reg(data);
        FS::set_reg(NULL);
        GS::set_reg(NULL);
        let image = initial_state.fxsave_area.as_ptr();
        asm!("fxrstor64 [{}]", in(reg) image, clobber_abi("sysv64"), options(readonly, nostack));
    }
    switch::clear_program_xmm();
    FsBase::write(VirtAddr::zero());
    GsBase::write(VirtAddr::zero());
    tables::set_thread_area(None);
}

/// As on Linux, a register that already holds the selector gets the new base.
pub fn set_thread_area(base: u32) {
    tables::set_thread_area(Some(base));
    // SAFETY: the kernel uses neither fs nor gs.
    unsafe {
        if FS::get_reg() == THREAD_AREA {
            FS::set_reg(THREAD_AREA);
        }
        if GS::get_reg() == THREAD_AREA {
            GS::set_reg(THREAD_AREA);
        }
    }
}

/// Fills `step.fxsave_area`.
pub fn save_vector_registers(step: &mut Step) {
    // SAFETY: `fxsave64` writes at most 512 bytes, and a `Step` has the alignment that it needs.
    unsafe { asm!("fxsave64 [{}]", in(reg) step.fxsave_area.as_mut_ptr(), options(nostack)) };
    step.fxsave_area[FXSAVE_XMM_OFFSET..][..16 * 16]
        .copy_from_slice(switch::get_program_xmm().as_bytes());
}

/// Traps before the instruction at `address`, with no change to the program's code.
pub fn set_breakpoint(address: Option<u64>) {
    Dr7::write(Dr7Value::from(Dr7Flags::empty()));
    if let Some(address) = address {
        Dr0::write(address);
        Dr7::write(Dr7Value::from(Dr7Flags::LOCAL_BREAKPOINT_0_ENABLE));
    }
}
