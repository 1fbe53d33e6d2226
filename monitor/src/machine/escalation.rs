//! Lets an overflow escalate to a real double fault, and preserves the first fault.

use super::cpu_state::CpuState;
use super::entry::{self, Context};
use super::registry::PinnedStack;
use super::tables::get_loaded_idt;
use crate::diagnosis::EXCEPTION_FRAME_BYTES;
use crate::{CaughtException, Diagnosis, Exception};
use core::ptr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;
use x86_64::registers::rflags::RFlags;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// What the handler does after [`advance_escalation`].
#[derive(PartialEq, Eq)]
pub(super) enum HandlerAction {
    Report,
    RetryInstruction,
}

/// The page fault of an overflow, saved while its instruction is retried.
#[derive(Clone, Copy)]
pub(super) struct Escalation {
    first_fault: CaughtException,
    rip: u64,
    rflags: u64,
    /// The lowest address of the stack. The CPU overwrites the bytes there with the part of its
    /// frame that fits, so `saved_bytes` holds a copy.
    low: u64,
    saved_bytes: [u8; EXCEPTION_FRAME_BYTES as usize],
    saved_byte_count: usize,
}

/// Lets an overflow end in a real double fault, as it does in a kernel whose page-fault handler has
/// no IST stack. It exists to demonstrate that path; only the handler in the report differs.
///
/// The page-fault handler saves the first fault. If an exception frame does not fit on the stack,
/// it clears its IST entry and retries the instruction.
///
/// # Safety
/// Only one CPU may use the IDT, and each interrupt handler must have an IST stack.
pub unsafe fn escalate_overflows(is_enabled: bool) {
    IS_ENABLED.store(is_enabled, SeqCst);
}

/// Starts an escalation at an overflow's page fault, or completes it at the double fault.
pub(super) fn advance_escalation(
    cpu: &CpuState,
    caught: &mut CaughtException,
    context: &mut Context,
    stack: Option<&PinnedStack>,
) -> HandlerAction {
    if !IS_ENABLED.load(SeqCst) {
        return HandlerAction::Report;
    }
    let registers = context.get_registers();
    if let Some(escalation) = cpu.escalation.take() {
        set_page_fault_ist(true);
        let Escalation { first_fault, rip, rflags, low, saved_bytes, saved_byte_count } =
            escalation;
        // SAFETY: only the faulting instruction has run since the bytes were read from there.
        unsafe { ptr::copy(saved_bytes.as_ptr(), low as *mut u8, saved_byte_count) };
        // The manuals leave a double fault's rip undefined, so check that it equals the page
        // fault's.
        if registers.rip == rip {
            *caught = CaughtException { handler: caught.handler, ..first_fault };
            context.rflags = rflags;
        }
        return HandlerAction::Report;
    }

    let extent = match stack {
        Some(stack)
            if caught.handler == Exception::PAGE_FAULT
                && caught.diagnosis == Diagnosis::Overflow =>
        {
            stack.as_ref()
        }
        _ => return HandlerAction::Report,
    };
    if extent.fits_exception_frame(registers.rsp())
        || registers.rsp() <= extent.get_guard_low() + 16
    {
        return HandlerAction::Report;
    }
    let low = extent.low;
    let mut saved_bytes = [0; EXCEPTION_FRAME_BYTES as usize];
    let saved_byte_count = extent.get_byte_count().min(EXCEPTION_FRAME_BYTES) as usize;
    // SAFETY: the stack is pinned, and is at least `saved_byte_count` bytes long.
    unsafe { ptr::copy(low as *const u8, saved_bytes.as_mut_ptr(), saved_byte_count) };
    cpu.escalation.set(Some(Escalation {
        first_fault: *caught,
        rip: registers.rip,
        rflags: registers.rflags,
        low,
        saved_bytes,
        saved_byte_count,
    }));
    context.rflags &= !RFlags::INTERRUPT_FLAG.bits();
    set_page_fault_ist(false);
    HandlerAction::RetryInstruction
}

fn set_page_fault_ist(has_ist: bool) {
    // SAFETY: the CPU has just used this IDT.
    let Some(idt) = (unsafe { get_loaded_idt() }) else { return };
    let gate = |exception: Exception| &idt[usize::from(exception.0)];
    let ist = if has_ist { gate(Exception::DOUBLE_FAULT).get_ist_index() } else { 0 };
    gate(Exception::PAGE_FAULT).set_handler(entry::get_stub_address(Exception::PAGE_FAULT), ist);
}
