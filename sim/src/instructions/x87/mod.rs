//! The x87 register stack, and how an instruction's exceptions reach the status word.
//!
//! An unmasked exception does not fault immediately. It stays pending in the status word until the
//! next x87 or MMX instruction.

mod arithmetic;
mod control;
mod transfers;

use crate::cpu::sign_extend;
use crate::float::{Class, FloatContext, Format, INVALID, PRE_COMPUTATION, Real};
use crate::fpu::{DEFAULT_CONTROL_WORD, Fpu};
use crate::guest::Guest;
use crate::op::{BlockExit, Handlers, Op, OpResult, OperandForm};
use iced_x86::Instruction;
use stackmon::Exception;

const STACK_FAULT: u16 = 1 << 6;
const C0: u16 = 1 << 8;
const C1: u16 = 1 << 9;
const C2: u16 = 1 << 10;
const C3: u16 = 1 << 14;

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    [transfers::select_handlers, arithmetic::select_handlers, control::select_handlers]
        .into_iter()
        .find_map(|select_handlers| select_handlers(instruction, op))
}

impl Guest {
    #[inline(always)]
    pub fn deliver_x87_exception(&mut self) -> OpResult {
        if self.cpu.fpu.has_pending_exception() {
            Err(self.raise_exception(Exception::X87_FLOATING_POINT))
        } else {
            Ok(())
        }
    }
}

/// The type of a memory operand.
#[derive(Clone, Copy, PartialEq)]
enum MemoryType {
    Float,
    Integer,
}

/// The state of one x87 instruction while it executes.
struct X87Execution<'a> {
    guest: &'a mut Guest,
    op: &'a Op,
    form: OperandForm,
    context: FloatContext,
}

/// Runs `body`. Unless it faults, records its exceptions and rounding direction in the status word.
#[inline(always)]
fn execute_x87(
    guest: &mut Guest,
    op: &Op,
    form: OperandForm,
    body: impl FnOnce(&mut X87Execution) -> OpResult,
) -> OpResult {
    // Specialised handlers assume the default control word, which masks every exception.
    let control = if form.is_fast { DEFAULT_CONTROL_WORD } else { guest.cpu.fpu.control };
    if control != guest.cpu.fpu.control {
        return Err(BlockExit::SlowPath);
    }
    if !form.is_fast {
        guest.deliver_x87_exception()?;
    }
    let context = FloatContext::from_x87_control(control);
    let mut execution = X87Execution { guest, op, form, context };
    body(&mut execution)?;
    let FloatContext { raised, rounded_up, .. } = execution.context;
    if form.get_first().is_memory() {
        guest.cpu.fpu.last_operand = guest.get_effective_address(op) as u32;
    }
    let fpu = &mut guest.cpu.fpu;
    fpu.status = fpu.status & !C1 | raised | (u16::from(rounded_up) * C1);
    fpu.last_instruction = op.address;
    Ok(())
}

/// The handlers that call a method of [`X87Execution`], with specialised handlers for the listed
/// forms.
macro_rules! x87_op {
    ($op:expr, $method:ident($($argument:expr),*) $(; $($forms:tt)*)?) => {{
        use $crate::instructions::x87::execute_x87;
        $crate::op::specialised!($op,
            execute_x87(#[inline(always)] |execution| execution.$method($($argument),*));
            $($($forms)*)?)
    }};
}
use x87_op;

impl X87Execution<'_> {
    #[inline(always)]
    fn fpu_mut(&mut self) -> &mut Fpu {
        &mut self.guest.cpu.fpu
    }

    #[inline(always)]
    fn is_empty(&self, index: u8) -> bool {
        let fpu = &self.guest.cpu.fpu;
        fpu.occupied >> fpu.to_physical(index) & 1 == 0
    }

    /// The bits of `st(index)`. Reading an empty register is a stack fault.
    #[inline(always)]
    fn read_bits(&mut self, index: u8) -> Option<u128> {
        if self.is_empty(index) {
            self.context.raised |= INVALID | STACK_FAULT;
            return None;
        }
        let fpu = self.fpu_mut();
        Some(fpu.x87[fpu.to_physical(index)])
    }

    #[inline(always)]
    fn read_or_indefinite(&mut self, index: u8) -> u128 {
        self.read_bits(index).unwrap_or(Format::EXTENDED.pack_real(Real::INDEFINITE))
    }

    #[inline(always)]
    fn read_real(&mut self, index: u8) -> Real {
        self.read_bits(index).map_or(Real::UNSUPPORTED, |bits| Format::EXTENDED.unpack_bits(bits))
    }

    #[inline(always)]
    fn load_operand(&mut self) -> OpResult<u128> {
        let operand = self.form.get_first();
        let location = self.guest.locate_operand(self.op, operand)?;
        self.guest.load_value(self.op, location, operand.size, operand.is_fast)
    }

    #[inline(always)]
    fn load_real(&mut self, memory_type: MemoryType) -> OpResult<Real> {
        let bits = self.load_operand()?;
        let size = self.form.get_size();
        Ok(match (memory_type, size) {
            (MemoryType::Integer, _) => Real::from_integer(sign_extend(bits as u64, size)),
            (MemoryType::Float, 4) => Format::SINGLE.unpack_bits(bits),
            (MemoryType::Float, _) => Format::DOUBLE.unpack_bits(bits),
        })
    }

    /// In a specialised handler, takes the slow path unless `real` is zero or normal. This keeps
    /// those handlers small.
    #[inline(always)]
    fn require_normal(&self, real: Real) -> OpResult {
        let is_normal = matches!(real.class, Class::Zero | Class::Finite) && !real.is_denormal;
        if self.form.is_fast && !is_normal { Err(BlockExit::SlowPath) } else { Ok(()) }
    }

    /// Whether an unmasked exception has aborted the instruction before it has a result.
    #[inline(always)]
    fn is_aborted(&mut self) -> bool {
        let is_aborted = self.context.get_unmasked() & PRE_COMPUTATION != 0;
        if is_aborted {
            self.context.raised &= PRE_COMPUTATION | STACK_FAULT;
            self.context.rounded_up &= self.context.raised & STACK_FAULT != 0;
        }
        is_aborted
    }

    #[inline(always)]
    fn write_register(&mut self, index: u8, bits: u128) {
        let fpu = self.fpu_mut();
        let physical = fpu.to_physical(index);
        fpu.x87[physical] = bits;
        fpu.occupied |= 1 << physical;
    }

    /// Writes `st(index)` and pops `pop_count` times, unless the instruction is aborted.
    #[inline(always)]
    fn commit_bits(&mut self, index: u8, bits: u128, pop_count: u8) {
        if !self.is_aborted() {
            self.write_register(index, bits);
            self.pop_registers(pop_count);
        }
    }

    /// [`Self::commit_bits`] with `real` rounded to 64 significand bits.
    fn commit_real(&mut self, index: u8, real: Real, pop_count: u8) {
        let bits = self.context.round_and_pack(real, Format::EXTENDED);
        self.commit_bits(index, bits, pop_count);
    }

    #[inline(always)]
    fn pop_registers(&mut self, count: u8) {
        let fpu = self.fpu_mut();
        for _ in 0..count {
            fpu.occupied &= !(1 << fpu.to_physical(0));
            fpu.top = fpu.to_physical(1) as u8;
        }
    }

    /// Whether a push would overflow the register stack. If so, that is the only exception that the
    /// instruction raises.
    #[inline(always)]
    fn check_stack_overflow(&mut self) -> bool {
        let is_full = !self.is_empty(7);
        if is_full {
            // C1 is set for an overflow and clear for an underflow, which takes precedence.
            self.context.rounded_up = self.context.raised & STACK_FAULT == 0;
            self.context.raised = INVALID | STACK_FAULT;
        }
        is_full
    }

    #[inline(always)]
    fn push_bits(&mut self, bits: u128) {
        let bits = if self.check_stack_overflow() {
            Format::EXTENDED.pack_real(Real::INDEFINITE)
        } else {
            bits
        };
        // A denormal is loaded even when its exception is not masked.
        if self.context.get_unmasked() & INVALID == 0 {
            self.write_register(7, bits);
            self.fpu_mut().top = self.fpu_mut().to_physical(7) as u8;
        }
    }

    /// Preserves C1, unless a stack fault clears it.
    #[inline(always)]
    fn preserve_c1(&mut self) {
        self.context.rounded_up =
            self.fpu_mut().status & C1 != 0 && self.context.raised & STACK_FAULT == 0;
    }

    /// Sets the condition codes in `mask` from `bits`. C1 is passed through `rounded_up`.
    #[inline(always)]
    fn set_conditions(&mut self, mask: u16, bits: u16) {
        self.fpu_mut().status = self.fpu_mut().status & !mask | bits;
        self.context.rounded_up = bits & C1 != 0;
    }
}
