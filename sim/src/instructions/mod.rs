//! The semantics of each instruction, by family.
//!
//! A family's `select_handlers` returns the handlers for the instructions that it implements. An
//! instruction that can fault must do so before it changes a register.

mod arithmetic;
mod bits;
mod branches;
mod decimal;
mod moves;
mod shifts;
mod stack;
mod strings;
mod system;
mod vector;
mod x87;

pub(crate) use strings::repeat_in_bulk;

use crate::guest::Guest;
use crate::op::{BlockExit, Handlers, Op, OpResult, generic};
use iced_x86::{CodeSize, CpuidFeature, Instruction, Mnemonic};

pub(crate) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    if let Some(handlers) = system::select_handlers(instruction, op) {
        return Some(handlers);
    }
    if find_missing_feature(instruction).is_some() {
        return None;
    }
    let families = [
        strings::select_handlers,
        moves::select_handlers,
        arithmetic::select_handlers,
        branches::select_handlers,
        stack::select_handlers,
        shifts::select_handlers,
        bits::select_handlers,
        vector::select_handlers,
        x87::select_handlers,
        decimal::select_handlers,
    ];
    families.into_iter().find_map(|select_handlers| select_handlers(instruction, op))
}

pub(crate) fn get_unsupported_handlers() -> Handlers {
    generic!(exit_block(BlockExit::Unsupported))
}

fn exit_block(_: &mut Guest, _: &Op, reason: BlockExit) -> OpResult {
    Err(reason)
}

/// The extension beyond baseline x86-64 that `instruction` requires, if any.
pub(crate) fn find_missing_feature(instruction: &Instruction) -> Option<String> {
    use CpuidFeature::*;
    #[rustfmt::skip]
    const BASELINE: &[CpuidFeature] = &[
        INTEL8086, INTEL186, INTEL286, INTEL386, INTEL486, X64, CMOV, CX8, CPUID, TSC, MULTIBYTENOP,
        PAUSE, SYSCALL, SEP, CLFSH, FPU, FPU287, FPU387, FXSR, MMX, SSE, SSE2,
    ];
    if matches!(instruction.mnemonic(), Mnemonic::Lahf | Mnemonic::Sahf)
        && instruction.code_size() == CodeSize::Code64
    {
        return Some("LAHF-SAHF".into());
    }
    let missing = instruction.cpuid_features().iter().find(|feature| !BASELINE.contains(feature));
    missing.map(|feature| format!("{feature:?}").replace("SSE4_", "SSE4."))
}
