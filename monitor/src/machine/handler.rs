//! Handles an exception: forwards it to the kernel, recovers, or reports it and halts.

use super::cpu_state::{CpuState, FaultPhase};
use super::entry::Context;
use super::escalation::{HandlerAction, advance_escalation};
use super::registry;
use super::tables::get_kernel_page_fault_handler;
use super::{capture, output, recovery};
use crate::{CaughtException, Cause, Diagnosis, Exception, Fault, Width, diagnose};
use core::arch::asm;
use core::num::NonZeroU64;
use x86_64::registers::control::Cr2;

/// Returns the address of the kernel's handler to jump to, or `None` to retry the instruction.
pub(super) extern "sysv64" fn handle_exception(context: &mut Context) -> Option<NonZeroU64> {
    let handler = Exception(context.vector as u8);
    let address = (handler == Exception::PAGE_FAULT).then(Cr2::read_raw);
    let fault = Fault { exception: handler, address };
    let width = get_code_width(context.cs);
    // User code can set rsp to any value, so its faults are not matched with a stack.
    let is_kernel_mode = context.cs & 3 == 0;
    let stacks = is_kernel_mode.then(registry::iter_live_stacks).into_iter().flatten();
    let (diagnosis, stack) = diagnose(stacks, fault, &context.get_registers(), width);
    let mut caught = CaughtException { fault, error_code: context.error_code, handler, diagnosis };

    let kernel_handler = if address.is_some() { get_kernel_page_fault_handler() } else { None };
    if kernel_handler.is_some() && diagnosis != Diagnosis::Overflow {
        return kernel_handler;
    }
    let Some(cpu) = CpuState::get_current() else { output::halt_cpu() };
    match cpu.phase.replace(FaultPhase::ReportingNestedFault) {
        FaultPhase::Running => {}
        FaultPhase::Reporting { rip, is_overflow } => {
            output::report_nested_fault(rip, is_overflow, context.rip)
        }
        FaultPhase::ReportingNestedFault => output::halt_cpu(),
    }
    if kernel_handler.is_none()
        && advance_escalation(cpu, &mut caught, context, stack.as_ref())
            == HandlerAction::RetryInstruction
    {
        cpu.phase.set(FaultPhase::Running);
        return None;
    }

    let is_overflow = caught.diagnosis == Diagnosis::Overflow;
    cpu.phase.set(FaultPhase::Reporting { rip: context.rip, is_overflow });
    let report =
        || capture::deliver_report(Cause::Fault(caught), &context.get_registers(), width, stack);
    match kernel_handler {
        None => report(),
        // SAFETY: this code runs on the kernel's IST stack, whose size is unknown. No other handler
        // of the monitor is running on this CPU, so the fault stack is unused.
        Some(_) => unsafe { recovery::run_and_halt(cpu.fault_stack.high, report) },
    }
}

fn get_code_width(code_selector: u64) -> Width {
    const LONG_MODE: u32 = 1 << 21;
    let mut access_rights = LONG_MODE;
    // SAFETY: `lar` only reads a descriptor, and leaves its output unchanged if the selector is
    // invalid.
    unsafe {
        asm!("lar {:e}, {:x}", inout(reg) access_rights, in(reg) code_selector, options(readonly, nostack));
    }
    if access_rights & LONG_MODE == 0 { Width::Bits32 } else { Width::Bits64 }
}
