//! Backtraces from registers and stack bytes, for both widths.
//!
//! A frame's rule comes from the file's unwind tables or, where they are silent, from reading the
//! function's instructions. Nothing is guessed: a return address must follow a call, and the walk
//! says where and why it stops.

mod from_code;
mod from_tables;
mod landing_pads;
mod registers;
mod rule;

pub use from_tables::StackRow;
pub(crate) use from_tables::Tables;
pub use landing_pads::LandingPad;
pub use registers::KnownRegisters;

use crate::Binary;
use rule::{Formula, Rule, Step};
use stackmon::Registers;
use std::collections::HashMap;
use std::rc::Rc;

/// One call that has not returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Where it is stopped: its next instruction, or the return address of the call that it made.
    pub rip: u64,
    /// Whether `rip` is a return address.
    pub is_calling: bool,
    /// The frame's lowest address.
    pub rsp: u64,
    /// The registers as this function sees them, as far as they can be recovered.
    pub registers: KnownRegisters,
    /// rsp just before the call to this function, which DWARF calls the CFA.
    pub top: Option<u64>,
    /// Where its return address is.
    pub return_slot: Option<u64>,
    /// Where it keeps its caller's rbp, if it has pushed that.
    pub rbp_slot: Option<u64>,
}

impl Frame {
    /// An address in the instruction that it is running. A return address may already belong to the
    /// next line, or to the next function.
    pub fn code_address(&self) -> u64 {
        self.rip.wrapping_sub(self.is_calling.into())
    }
}

/// Why a walk has no more frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    /// Nothing is missing.
    #[error("it reached the program's entry")]
    Entry,
    /// Neither the tables nor the instructions describe the frame at this address.
    #[error("no unwind rule covers {0:#x}; build with `-g` or `-fasynchronous-unwind-tables`")]
    NoRule(u64),
    /// The rule led to memory that was not given.
    #[error("the frame points at {0:#x}, outside the stack")]
    Unreadable(u64),
    /// The stack is damaged, or the frame was not made by a call.
    #[error("the return address at {slot:#x} is {value:#x}, which follows no call")]
    NotAReturnAddress {
        /// Where it was read.
        slot: u64,
        /// What was read.
        value: u64,
    },
    /// The caller's frame would not lie above this one.
    #[error("the next frame would be at {0:#x}, below this one")]
    NoProgress(u64),
}

/// What rbp holds at an instruction, and so what a walk of frame pointers finds there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FramePointer {
    /// This function's own, which leads to its caller.
    Kept,
    /// Whatever its caller had, so that the walk misses the caller.
    Callers,
    /// Other data, or something that is not known.
    Lost,
}

impl Binary {
    /// What rbp holds in the instruction at `address`.
    pub fn frame_pointer_at(&self, address: u64) -> FramePointer {
        let Some(rule) = self.rule_at(address) else { return FramePointer::Lost };
        match rule.top {
            Formula::Register { index: Registers::RBP, .. } => FramePointer::Kept,
            _ if rule.saved.iter().any(|&(index, _)| index == Registers::RBP) => FramePointer::Lost,
            _ => FramePointer::Callers,
        }
    }

    fn rule_at(&self, address: u64) -> Option<Rule> {
        self.table_rule(address).or_else(|| {
            from_code::rule(self, self.function_at(address)?.addresses.clone(), address)
        })
    }
}

/// Yields frames, innermost first.
pub struct Unwinder<'a, R> {
    binary: &'a Binary,
    read_word: R,
    first_rsp: Option<u64>,
    switches_left: usize,
    /// Recursion meets the same few addresses again and again.
    known: HashMap<(u64, bool), Site>,
    registers: KnownRegisters,
    is_calling: bool,
    next: Result<u64, Stop>,
}

#[derive(Clone)]
struct Site {
    follows_call: bool,
    rule: Option<Rc<Rule>>,
}

impl<'a, R: FnMut(u64) -> Option<u64>> Unwinder<'a, R> {
    /// Starts at `registers`. `read_word` gives the word of the binary's width at an address.
    pub fn new(binary: &'a Binary, registers: &Registers, read_word: R) -> Self {
        Self {
            binary,
            read_word,
            first_rsp: None,
            switches_left: 0,
            known: HashMap::new(),
            registers: KnownRegisters::all(registers, binary.width()),
            is_calling: false,
            next: Ok(registers.rip),
        }
    }

    /// Names the rsp that the stack began with, where the walk is complete even if the entry
    /// function left by a jump.
    pub fn ending_at(self, first_rsp: u64) -> Self {
        Self { first_rsp: Some(first_rsp), ..self }
    }

    /// Lets a caller lie below its callee so many times, as it may where a kernel switches stacks.
    pub fn switching_stacks(self, switches_left: usize) -> Self {
        Self { switches_left, ..self }
    }

    /// Goes on from another context, such as the one that an interrupt frame holds.
    pub fn restart(&mut self, rip: u64, registers: KnownRegisters) {
        (self.next, self.registers, self.is_calling) = (Ok(rip), registers, false);
    }

    /// The registers that the latest frame would hand back to its caller.
    pub fn caller_registers(&self) -> KnownRegisters {
        self.registers
    }

    /// Why the latest frame is the last, if it is.
    pub fn stop(&self) -> Option<Stop> {
        self.next.err()
    }

    fn site(&mut self, rip: u64, is_calling: bool) -> Site {
        let binary = self.binary;
        let find = || {
            let rule = binary.rule_at(rip.wrapping_sub(is_calling.into()));
            Site { follows_call: binary.call_before(rip).is_some(), rule: rule.map(Rc::new) }
        };
        self.known.entry((rip, is_calling)).or_insert_with(find).clone()
    }

    fn step(&mut self, frame: &Frame) -> Result<Step, Stop> {
        let rule = self.site(frame.rip, frame.is_calling).rule;
        let rule = rule.or_else(|| from_code::rule_by_caller(self, frame).map(Rc::new));
        let rule = rule.ok_or(Stop::NoRule(frame.rip))?;
        rule.apply(frame, self.binary.width(), &mut self.read_word)
    }

    fn return_address(&mut self, frame: &Frame, step: &Step) -> Result<u64, Stop> {
        let (slot, value) = (step.return_slot.unwrap_or(step.top), step.return_address?);
        let is_switch = step.top < frame.rsp && self.switches_left > 0;
        self.switches_left -= usize::from(is_switch);
        if step.return_slot.is_some() && step.return_slot == self.first_rsp {
            Err(Stop::Entry)
        } else if (step.top < frame.rsp && !is_switch)
            || (step.top == frame.rsp && frame.is_calling)
        {
            Err(Stop::NoProgress(step.top))
        } else if self.site(value, true).follows_call {
            Ok(value)
        } else {
            Err(Stop::NotAReturnAddress { slot, value })
        }
    }

    fn is_entry_function(&self, address: u64) -> bool {
        let by_symbol = self.binary.function_at(address).map(|function| function.addresses.clone());
        let function = by_symbol.or_else(|| self.binary.described_function(address));
        let entry = self.binary.entry();
        match function {
            Some(function) => function.start == entry,
            None => {
                from_code::rule(self.binary, from_code::unsized_function(entry), address).is_some()
            }
        }
    }
}

impl<R: FnMut(u64) -> Option<u64>> Iterator for Unwinder<'_, R> {
    type Item = Frame;

    fn next(&mut self) -> Option<Frame> {
        let mut frame = Frame {
            rip: self.next.ok()?,
            is_calling: self.is_calling,
            rsp: self.registers.get(Registers::RSP)?,
            registers: self.registers,
            top: None,
            return_slot: None,
            rbp_slot: None,
        };
        self.next = self.step(&frame).and_then(|step| {
            frame.top = Some(step.top).filter(|&top| top >= frame.rsp);
            (frame.return_slot, frame.rbp_slot) = (step.return_slot, step.rbp_slot);
            (self.registers, self.is_calling) = (step.registers, true);
            self.return_address(&frame, &step)
        });
        if self.next.is_err() && self.is_entry_function(frame.code_address()) {
            self.next = Err(Stop::Entry);
        }
        if self.next == Err(Stop::Entry) {
            frame.top = self.first_rsp.or(frame.top);
        }
        Some(frame)
    }
}
