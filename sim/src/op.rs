//! A decoded instruction (an op), and the threaded dispatch from one op to the next.
//!
//! Each operation is one function that takes an [`OperandForm`]. [`specialised!`] compiles it once
//! as a generic handler, for any form, and again as a specialised handler for each common form,
//! with the form a constant. Specialised handlers contain only the fast path. In any other case
//! they return [`BlockExit::SlowPath`] without side effects, and the generic handler runs the
//! instruction.

use crate::cpu::Segment;
use crate::guest::Guest;
use iced_x86::{Code, ConditionCode};
use std::slice::Iter;

/// Runs an op and then the rest of its block. Blocks are short, so the recursion is bounded even if
/// the compiler does not optimise the tail call.
pub(crate) type Handler = for<'a> fn(&mut Guest, &'a Op, Iter<'a, Op>) -> HandlerExit;

/// `Ok` continues with the next instruction.
pub(crate) type OpResult<T = ()> = Result<T, BlockExit>;

/// Why execution of a block stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlockExit {
    /// Execution continues at rip.
    Jump,
    /// Execution continues at rip, after the dispatcher has handled an event.
    PendingEvent,
    /// A `rep` instruction has more iterations to run.
    Repeat,
    /// The instruction needs its generic handler.
    SlowPath,
    /// The instruction raised an exception and had no effect.
    Fault,
    /// The instruction ran, and then raised an exception.
    Trap,
    Syscall,
    Int80,
    Unsupported,
}

#[derive(Clone, Copy)]
pub(crate) struct HandlerExit {
    pub reason: BlockExit,
    /// The index, in its block, of the op that exited.
    pub position: u8,
}

/// Where an operand is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OperandKind {
    Absent,
    Register,
    /// ah, ch, dh or bh.
    HighByte,
    /// rsp, where it may be written.
    StackPointer,
    Immediate,
    Memory,
    /// Memory in a segment that may have a base or deny the access.
    Segmented,
    Selector,
    Xmm,
    Mmx,
    X87,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OperandForm {
    pub kinds: [OperandKind; 2],
    /// In bytes. An immediate or absent operand has the size of the other.
    pub sizes: [u8; 2],
    pub is_fast: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub index: usize,
    pub kind: OperandKind,
    pub size: u8,
    pub is_fast: bool,
}

impl OperandForm {
    /// The first operand in Intel's order: the destination, if there is one.
    #[inline(always)]
    pub fn get_first(self) -> Operand {
        Operand { index: 0, kind: self.kinds[0], size: self.sizes[0], is_fast: self.is_fast }
    }

    #[inline(always)]
    pub fn get_second(self) -> Operand {
        Operand { index: 1, kind: self.kinds[1], size: self.sizes[1], is_fast: self.is_fast }
    }

    #[inline(always)]
    pub fn get_size(self) -> u8 {
        self.sizes[0]
    }
}

impl Operand {
    #[inline(always)]
    pub fn is_memory(self) -> bool {
        matches!(self.kind, OperandKind::Memory | OperandKind::Segmented)
    }
}

/// One instruction, ready to run.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Op {
    pub handler: Handler,
    pub generic_handler: Handler,
    /// Also the target of a direct branch.
    pub immediate: u64,
    pub displacement: u64,
    pub address_mask: u64,
    pub address: u32,
    pub length: u8,
    /// The instruction's index in its block.
    pub position: u8,
    pub code: Code,
    pub form: OperandForm,
    pub registers: [u8; 2],
    pub base: u8,
    pub index: u8,
    pub scale: u8,
    pub segment: Segment,
    /// The address bits that must be zero.
    pub alignment_mask: u8,
    /// For `rep`, the condition for another iteration.
    pub condition: ConditionCode,
}

const _: () = assert!(size_of::<Op>() == 64, "an op fills one cache line");

impl Op {
    #[inline(always)]
    pub fn rip(&self) -> u64 {
        self.address.into()
    }

    #[inline(always)]
    pub fn get_next_rip(&self) -> u64 {
        self.rip() + u64::from(self.length)
    }

    #[inline(always)]
    pub fn get_address_size(&self) -> u8 {
        (self.address_mask.trailing_ones() / 8) as u8
    }
}

/// The handlers of an op. `handler` is a specialised one if the op's form has one.
#[derive(Clone, Copy)]
pub(crate) struct Handlers {
    pub handler: Handler,
    pub generic_handler: Handler,
}

#[inline(always)]
pub(crate) fn dispatch_next<'a>(
    guest: &mut Guest,
    op: &'a Op,
    mut rest: Iter<'a, Op>,
    result: OpResult,
    is_fast: bool,
) -> HandlerExit {
    let reason = match result {
        Ok(()) => match rest.next() {
            Some(next) if is_fast || !guest.exit_requested => {
                return (next.handler)(guest, next, rest);
            }
            _ => {
                std::hint::cold_path();
                guest.cpu.rip = op.get_next_rip();
                BlockExit::Jump
            }
        },
        Err(BlockExit::SlowPath) if is_fast => {
            std::hint::cold_path();
            return (op.generic_handler)(guest, op, rest);
        }
        Err(reason) => reason,
    };
    let reason = if !is_fast && reason == BlockExit::Jump && guest.exit_requested {
        BlockExit::PendingEvent
    } else {
        reason
    };
    HandlerExit { reason, position: op.position }
}

/// The [`Handlers`] that call `function(guest, op, arguments..)`.
macro_rules! generic {
    ($function:ident $(::<$($generic:ty),*>)? ($($argument:expr),*)) => {{
        let generic_handler: $crate::op::Handler = |guest, op, rest| {
            let result = $function $(::<$($generic),*>)? (guest, op, $($argument),*);
            $crate::op::dispatch_next(guest, op, rest, result, false)
        };
        $crate::op::Handlers { handler: generic_handler, generic_handler }
    }};
}

/// The [`Handlers`] that call `function(guest, op, form, arguments..)`, with a specialised handler
/// if `op` has one of the listed forms:
/// `[first sizes] (first kind, second kind, second size if it differs)`.
macro_rules! specialised {
    ($op:expr, $function:ident $arguments:tt; $([$($size:literal)*] $kinds:tt),*) => {{
        let generic_handler = $crate::op::specialised!(@handler $function $arguments, None);
        let handler = $($(if $op.form == $crate::op::specialised!(@form $size $kinds false) {
            $crate::op::specialised!(
                @handler $function $arguments, Some($crate::op::specialised!(@form $size $kinds true))
            )
        } else)*)* { generic_handler };
        $crate::op::Handlers { handler, generic_handler }
    }};
    (@handler $function:ident ($($argument:expr),*), $form:expr) => {{
        let handler: $crate::op::Handler = |guest, op, rest| {
            const FORM: Option<$crate::op::OperandForm> = $form;
            let form = match FORM {
                Some(form) => form,
                None => $crate::op::OperandForm { is_fast: false, ..op.form },
            };
            let result = $function(guest, op, form, $($argument),*);
            $crate::op::dispatch_next(guest, op, rest, result, form.is_fast)
        };
        handler
    }};
    (@form $size:literal ($first:ident, $second:ident) $is_fast:literal) => {
        $crate::op::specialised!(@form $size ($first, $second, $size) $is_fast)
    };
    (@form $size:literal ($first:ident, $second:ident, $second_size:literal) $is_fast:literal) => {
        $crate::op::OperandForm {
            kinds: [$crate::op::OperandKind::$first, $crate::op::OperandKind::$second],
            sizes: [$size, $second_size],
            is_fast: $is_fast,
        }
    };
}

/// [`specialised!`] for `function(guest, op, form, condition)`, with the condition a constant too.
macro_rules! conditional {
    ($op:expr, $function:ident; $($forms:tt)*) => {
        $crate::op::conditional!(
            @each $op, $function, [None o no b ae e ne be a s ns p np l ge le g], {$($forms)*}
        )
    };
    (@each $op:expr, $function:ident, [$($condition:ident)*], $forms:tt) => {
        match $op.condition {
            $(iced_x86::ConditionCode::$condition => {
                $crate::op::conditional!(@one $op, $function, $condition, $forms)
            })*
        }
    };
    (@one $op:expr, $function:ident, $condition:ident, {$($forms:tt)*}) => {
        $crate::op::specialised!($op, $function(iced_x86::ConditionCode::$condition); $($forms)*)
    };
}

pub(crate) use {conditional, generic, specialised};
