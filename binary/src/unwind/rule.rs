//! How to get from a frame to its caller's.

use super::{Frame, KnownRegisters, Stop};
use crate::Reader;
use gimli::{Encoding, EvaluationResult, Expression, Location, Value};
use stackmon::{Registers, Width};

/// The rule at one instruction.
pub(super) struct Rule {
    /// The frame's top: rsp before the call.
    pub top: Formula,
    /// `None` marks the outermost frame.
    pub return_address: Option<Saved>,
    /// The caller's registers, by index. Those not listed are unchanged if the ABI preserves them.
    pub saved: Vec<(usize, Option<Saved>)>,
}

/// A number that follows from the frame.
pub(super) enum Formula {
    Register {
        index: usize,
        offset: i64,
    },
    Top {
        offset: i64,
    },
    /// gcc needs one for a frame that it realigns, and the linker for the PLT.
    Expression(Expression<Reader>, Encoding),
}

/// Where a value of the caller is now.
pub(super) enum Saved {
    At(Formula),
    Is(Formula),
}

/// A rule applied to a frame.
pub(super) struct Step {
    pub top: u64,
    pub return_address: Result<u64, Stop>,
    pub return_slot: Option<u64>,
    pub rbp_slot: Option<u64>,
    pub registers: KnownRegisters,
}

struct Context<'a, R> {
    frame: &'a Frame,
    width: Width,
    read_word: &'a mut R,
    top: Option<u64>,
}

impl Rule {
    /// A frame whose top is `offset` above a register, with the return address just below that.
    pub fn above(index: usize, offset: i64, width: Width) -> Self {
        Self {
            top: Formula::Register { index, offset },
            return_address: Some(Saved::At(Formula::Top {
                offset: -(width.get_byte_count() as i64),
            })),
            saved: Vec::new(),
        }
    }

    pub fn apply(
        &self,
        frame: &Frame,
        width: Width,
        read_word: &mut impl FnMut(u64) -> Option<u64>,
    ) -> Result<Step, Stop> {
        let return_address = self.return_address.as_ref().ok_or(Stop::Entry)?;
        let mut context = Context { frame, width, read_word, top: None };
        let top = context.evaluate(&self.top)?;
        context.top = Some(top);

        let mut registers = frame.registers.preserved(width);
        registers.set(Registers::RSP, Some(top));
        let mut rbp_slot = None;
        for (index, saved) in &self.saved {
            registers.set(*index, saved.as_ref().and_then(|saved| context.recover(saved).ok()));
            if *index == Registers::RBP {
                rbp_slot = saved.as_ref().and_then(|saved| context.slot(saved));
            }
        }
        Ok(Step {
            top,
            return_slot: context.slot(return_address),
            return_address: context.recover(return_address),
            rbp_slot,
            registers,
        })
    }
}

impl<R: FnMut(u64) -> Option<u64>> Context<'_, R> {
    fn slot(&mut self, saved: &Saved) -> Option<u64> {
        match saved {
            Saved::At(address) => self.evaluate(address).ok(),
            Saved::Is(_) => None,
        }
    }

    fn recover(&mut self, saved: &Saved) -> Result<u64, Stop> {
        match saved {
            Saved::At(address) => self.evaluate(address).and_then(|address| self.read(address)),
            Saved::Is(value) => self.evaluate(value),
        }
    }

    fn read(&mut self, address: u64) -> Result<u64, Stop> {
        (self.read_word)(address).ok_or(Stop::Unreadable(address))
    }

    fn evaluate(&mut self, formula: &Formula) -> Result<u64, Stop> {
        let (base, offset) = match *formula {
            Formula::Register { index, offset } => (self.frame.registers.get(index), offset),
            Formula::Top { offset } => (self.top, offset),
            Formula::Expression(ref expression, encoding) => (self.run(expression, encoding)?, 0),
        };
        let base = base.ok_or(Stop::NoRule(self.frame.rip))?;
        Ok(self.width.truncate(base.wrapping_add_signed(offset)))
    }

    /// Gives `None` for an expression that needs what is not known.
    fn run(&mut self, code: &Expression<Reader>, encoding: Encoding) -> Result<Option<u64>, Stop> {
        let mut evaluation = code.clone().evaluation(encoding);
        evaluation.set_max_iterations(256);
        if let Some(top) = self.top {
            evaluation.set_initial_value(top);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state {
                Ok(EvaluationResult::RequiresMemory { address, .. }) => {
                    evaluation.resume_with_memory(Value::Generic(self.read(address)?))
                }
                Ok(EvaluationResult::RequiresRegister { register, .. }) => {
                    let Some(value) = self.register(register) else { return Ok(None) };
                    evaluation.resume_with_register(Value::Generic(value))
                }
                Ok(EvaluationResult::Complete) => {
                    return Ok(match evaluation.as_result().first().map(|piece| &piece.location) {
                        Some(&Location::Address { address }) => Some(address),
                        _ => None,
                    });
                }
                _ => return Ok(None),
            };
        }
    }

    fn register(&self, register: gimli::Register) -> Option<u64> {
        match (register, self.width) {
            (gimli::X86_64::RA, Width::Bits64) | (gimli::X86::RA, Width::Bits32) => {
                Some(self.frame.rip)
            }
            _ => self.frame.registers.get(KnownRegisters::index_of(register, self.width)?),
        }
    }
}
