//! All that the rest of the analysis knows of one function. Depths include its return address.

use super::value::{Base, Owner, Pointer};
use std::collections::{BTreeMap, BTreeSet};

/// The usual size of a guard, and of a probe loop's step.
pub(crate) const PAGE_BYTES: i64 = 4096;

/// What System V lets a 64-bit leaf use below rsp.
const RED_ZONE_BYTES: i64 = 128;

#[derive(Default)]
pub(crate) struct Summary {
    pub usage: Usage,
    /// By the address of the instruction, and by what it calls.
    pub calls: BTreeMap<(u64, Target), Call>,
    /// What could not be followed, by address.
    pub troubles: BTreeMap<u64, Trouble>,
    /// How it returns, if it ever does.
    pub exit: Option<Exit>,
    /// The arguments, as bits, that may decide what gets called.
    pub steering_arguments: u32,
    /// The code addresses that it returns, and whether it can return anything else.
    pub results: BTreeSet<u64>,
    pub has_other_results: bool,
    pub ends_interrupt: bool,
    /// The first instruction that lets a handler land on the stack.
    pub interruption: Option<(u64, Interruption)>,
    /// Whether what looks like a tail call through a pointer may be a `goto`.
    pub has_goto: bool,
    /// Whether some of its code was left out, because it follows a call that never returns.
    pub has_dead_code: bool,
}

/// The function's own use of the stack.
#[derive(Default)]
pub(crate) struct Usage {
    pub bytes: u64,
    /// The same at the places below an `alloca`, without that.
    pub bytes_with_alloca: Option<u64>,
    /// Instructions that lower rsp by an amount known only at run time.
    pub allocas: BTreeSet<u64>,
    /// The first instruction that moves to another stack.
    pub switch: Option<u64>,
    /// The address and size of its largest step down, if that is more than a page.
    pub long_step: Option<(u64, u64)>,
    pub has_probe_loop: bool,
    /// Whether a pointer into its frame went where it is no longer followed.
    pub has_lost_pointer: bool,
    /// Whether it writes through a pointer that may be such a one.
    pub has_untracked_write: bool,
    /// Whether it writes below rsp.
    pub uses_red_zone: bool,
    /// How many of `bytes` are red zone that it may write, but is not seen to.
    pub red_zone_allowance_bytes: u64,
}

/// What a call or a tail jump goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Function(u64),
    /// An import or an ifunc, by the slot of its relocation.
    Linked(u64),
    Argument(u8),
    Field {
        owner: Owner,
        offset: i32,
    },
    Array(Array),
    /// An entry at `base + stride * n` of constant data, where nothing limits n.
    UncheckedArray {
        base: u64,
        stride: u8,
    },
    /// Any function whose address is taken.
    Pointer,
    /// An address that was computed, or that is outside the file.
    Unknown,
}

/// A long constant table of functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Array {
    pub first: u64,
    pub stride: u8,
    pub length: u32,
}

pub(crate) struct Call {
    /// What the caller keeps on the stack meanwhile, without the callee's return address.
    pub bytes: u64,
    pub is_below_alloca: bool,
    pub is_tail: bool,
    /// The arguments that may lead to code.
    pub arguments: Vec<(u8, Passed)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Passed {
    Constant(u64),
    /// An import or an ifunc.
    Linked,
    /// The caller's own argument.
    Argument(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trouble {
    /// It leaves with rsp somewhere else than at its return address, or has changed that address.
    Unbalanced,
    NotCode,
    UnreadablePads,
    TooComplex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
    /// `sti`, or an `int` that is no system call.
    Cpu,
    /// A signal gets a handler.
    Signal,
}

/// What a caller sees after the return.
#[derive(Clone, Copy)]
pub(crate) struct Exit {
    /// Arguments that the callee removes.
    pub popped_bytes: i64,
    /// The registers, as bits, that are unchanged.
    pub preserved: u16,
    /// The register that is given the return address, as by `__x86.get_pc_thunk.bx`.
    pub return_address_in: Option<usize>,
    /// Whether it may return again later, as `setjmp` does.
    pub returns_twice: bool,
}

impl Exit {
    /// That of a function which only keeps to the ABI.
    pub fn standard(word: u64) -> Self {
        // rbx, rsp and rbp; then esi and edi, or r12 to r15.
        let preserved = 0b11_1000 | if word == 4 { 0b1100_0000 } else { 0xf000 };
        Self { popped_bytes: 0, preserved, return_address_in: None, returns_twice: false }
    }

    /// What holds whichever of two ways a call ends.
    pub fn either(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        let (Some(a), Some(b)) = (a, b) else { return a.or(b) };
        Some(Self {
            popped_bytes: a.popped_bytes.min(b.popped_bytes),
            preserved: a.preserved & b.preserved,
            return_address_in: a.return_address_in.filter(|&one| b.return_address_in == Some(one)),
            returns_twice: a.returns_twice || b.returns_twice,
        })
    }

    /// Whether all that the callee does is to put its return address in a register.
    pub fn is_thunk(self) -> bool {
        self.return_address_in.is_some_and(|number| self.preserved | 1 << number == u16::MAX)
            && !self.returns_twice
    }
}

impl Usage {
    /// Notes that rsp, or a write, gets to `at`.
    pub fn reach(&mut self, at: Pointer) {
        let bytes = at.depth.max(0) as u64;
        self.bytes = self.bytes.max(bytes);
        if at.base == Base::Dynamic {
            self.bytes_with_alloca = self.bytes_with_alloca.max(Some(bytes));
        }
    }

    /// Notes a write through a pointer, which a compiler keeps within the frame and its red zone.
    pub fn reach_roughly(&mut self, at: Pointer, rsp: Pointer, word: u64) {
        let below_rsp = if word == 8 { RED_ZONE_BYTES } else { 0 };
        match at.base {
            Base::Dynamic => (self.has_lost_pointer, self.has_untracked_write) = (true, true),
            Base::Inexact => {
                self.reach(Pointer { depth: at.depth.min(rsp.depth + below_rsp), ..at })
            }
            _ => self.reach(at),
        }
    }

    /// Charges the whole red zone below `deepest_rsp`.
    pub fn fill_red_zone(&mut self, deepest_rsp: i64) {
        let seen_bytes = self.bytes;
        self.reach(Pointer { depth: deepest_rsp + RED_ZONE_BYTES, base: Base::Inexact });
        self.red_zone_allowance_bytes = self.bytes - seen_bytes;
    }

    pub fn note_long_step(&mut self, address: u64, bytes: u64) {
        if self.long_step.is_none_or(|(_, longest)| longest < bytes) {
            self.long_step = Some((address, bytes));
        }
    }
}
