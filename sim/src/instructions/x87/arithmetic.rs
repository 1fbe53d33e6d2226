//! x87 arithmetic, comparisons and transcendentals.

use super::{C0, C1, C2, C3, MemoryType, X87Execution, x87_op};
use crate::flags::{AUXILIARY_CARRY, OVERFLOW, SIGN};
use crate::flags::{CARRY, PARITY, ZERO, encode_comparison};
use crate::float::{Arithmetic, Class, FloatContext, Format, Real};
use crate::op::{Handlers, Op, OpResult, OperandKind};
use iced_x86::{Instruction, Mnemonic::*};

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    use Arithmetic::*;
    use MemoryType::*;
    Some(match instruction.mnemonic() {
        Fadd => {
            x87_op!(op, execute_arithmetic(Add, false, Float, 0);
                [4 8] (Memory, Absent), [10] (X87, X87))
        }
        Faddp => x87_op!(op, execute_arithmetic(Add, false, Float, 1); [10] (X87, X87)),
        Fiadd => x87_op!(op, execute_arithmetic(Add, false, Integer, 0)),
        Fsub => {
            x87_op!(op, execute_arithmetic(Subtract, false, Float, 0);
                [4 8] (Memory, Absent), [10] (X87, X87))
        }
        Fsubp => x87_op!(op, execute_arithmetic(Subtract, false, Float, 1); [10] (X87, X87)),
        Fisub => x87_op!(op, execute_arithmetic(Subtract, false, Integer, 0)),
        Fsubr => {
            x87_op!(op, execute_arithmetic(Subtract, true, Float, 0);
                [4 8] (Memory, Absent), [10] (X87, X87))
        }
        Fsubrp => x87_op!(op, execute_arithmetic(Subtract, true, Float, 1); [10] (X87, X87)),
        Fisubr => x87_op!(op, execute_arithmetic(Subtract, true, Integer, 0)),
        Fmul => {
            x87_op!(op, execute_arithmetic(Multiply, false, Float, 0);
                [4 8] (Memory, Absent), [10] (X87, X87))
        }
        Fmulp => x87_op!(op, execute_arithmetic(Multiply, false, Float, 1); [10] (X87, X87)),
        Fimul => x87_op!(op, execute_arithmetic(Multiply, false, Integer, 0)),
        Fdiv => {
            x87_op!(op, execute_arithmetic(Divide, false, Float, 0);
                [4 8] (Memory, Absent), [10] (X87, X87))
        }
        Fdivp => x87_op!(op, execute_arithmetic(Divide, false, Float, 1); [10] (X87, X87)),
        Fidiv => x87_op!(op, execute_arithmetic(Divide, false, Integer, 0)),
        Fdivr => {
            x87_op!(op, execute_arithmetic(Divide, true, Float, 0);
                [4 8] (Memory, Absent), [10] (X87, X87))
        }
        Fdivrp => x87_op!(op, execute_arithmetic(Divide, true, Float, 1); [10] (X87, X87)),
        Fidivr => x87_op!(op, execute_arithmetic(Divide, true, Integer, 0)),
        Fcom => x87_op!(op, execute_compare(true, Float, 0)),
        Fcomp => x87_op!(op, execute_compare(true, Float, 1)),
        Fcompp => x87_op!(op, execute_compare(true, Float, 2)),
        Fucom => x87_op!(op, execute_compare(false, Float, 0)),
        Fucomp => x87_op!(op, execute_compare(false, Float, 1)),
        Fucompp => x87_op!(op, execute_compare(false, Float, 2)),
        Ficom => x87_op!(op, execute_compare(true, Integer, 0)),
        Ficomp => x87_op!(op, execute_compare(true, Integer, 1)),
        Ftst => x87_op!(op, compare_with(Real::ZERO, true, 0)),
        Fcomi => x87_op!(op, compare_into_flags(true, 0); [10] (X87, X87)),
        Fcomip => x87_op!(op, compare_into_flags(true, 1); [10] (X87, X87)),
        Fucomi => x87_op!(op, compare_into_flags(false, 0); [10] (X87, X87)),
        Fucomip => x87_op!(op, compare_into_flags(false, 1); [10] (X87, X87)),
        Fxam => x87_op!(op, examine_top()),
        Fsqrt => x87_op!(op, compute_sqrt()),
        Frndint => x87_op!(op, round_top_to_integral()),
        Fscale => x87_op!(op, execute_scale()),
        Fxtract => x87_op!(op, extract_exponent()),
        Fprem => x87_op!(op, execute_remainder(false)),
        Fprem1 => x87_op!(op, execute_remainder(true)),
        F2xm1 => x87_op!(op, execute_f2xm1()),
        Fyl2x => x87_op!(op, execute_binary_transcendental(FloatContext::compute_yl2x)),
        Fyl2xp1 => x87_op!(op, execute_binary_transcendental(FloatContext::compute_yl2xp1)),
        Fpatan => x87_op!(op, execute_binary_transcendental(FloatContext::compute_atan2)),
        Fsin => x87_op!(op, execute_trigonometric(|sine, _| (sine, None))),
        Fcos => x87_op!(op, execute_trigonometric(|_, cosine| (cosine, None))),
        Fsincos => x87_op!(op, execute_trigonometric(|sine, cosine| (sine, Some(cosine)))),
        Fptan => x87_op!(
            op,
            execute_trigonometric(|sine, cosine| if sine.is_nan() {
                (sine, Some(sine))
            } else {
                (sine / cosine, Some(Real::ONE))
            })
        ),
        _ => return None,
    })
}

impl X87Execution<'_> {
    /// Reads the source operand, which is `st(1)` if the instruction has no explicit operands.
    #[inline(always)]
    fn read_source(&mut self, memory_type: MemoryType) -> OpResult<Real> {
        match self.form.get_first().kind {
            OperandKind::X87 => Ok(self.read_real(self.op.registers[1])),
            OperandKind::Absent => Ok(self.read_real(1)),
            _ => self.load_real(memory_type),
        }
    }

    /// Rounds `real` to the precision that the control word selects.
    #[inline(always)]
    fn round_to_control_precision(&mut self, real: Real) -> u128 {
        let precision = match self.fpu_mut().control >> 8 & 3 {
            0 if !self.form.is_fast => Format::SINGLE.precision,
            2 if !self.form.is_fast => Format::DOUBLE.precision,
            _ => Format::EXTENDED.precision,
        };
        self.context.round_to_precision(real, Format::EXTENDED, precision)
    }

    #[inline(always)]
    fn execute_arithmetic(
        &mut self,
        operation: Arithmetic,
        is_reversed: bool,
        memory_type: MemoryType,
        pop_count: u8,
    ) -> OpResult {
        let destination = self.op.registers[0];
        let source = self.read_source(memory_type)?;
        let old = self.read_real(destination);
        self.require_normal(source).and(self.require_normal(old))?;
        let (a, b) = if is_reversed { (source, old) } else { (old, source) };
        let result = self.context.compute_arithmetic(operation, a, b);
        let bits = self.round_to_control_precision(result);
        self.commit_bits(destination, bits, pop_count);
        Ok(())
    }

    fn execute_compare(
        &mut self,
        is_signalling: bool,
        memory_type: MemoryType,
        pop_count: u8,
    ) -> OpResult {
        let other = self.read_source(memory_type)?;
        self.compare_with(other, is_signalling, pop_count)
    }

    fn compare_with(&mut self, other: Real, is_signalling: bool, pop_count: u8) -> OpResult {
        let top = self.read_real(0);
        let order = self.context.compare_values(top, other, is_signalling);
        // C0, C2 and C3 are at the positions that `sahf` loads into CF, PF and ZF.
        const _: () = assert!((CARRY | PARITY | ZERO) << 8 == (C0 | C2 | C3) as u64);
        self.set_conditions(C0 | C2 | C3, (encode_comparison(order) << 8) as u16);
        self.pop_unless_aborted(pop_count)
    }

    #[inline(always)]
    fn compare_into_flags(&mut self, is_signalling: bool, pop_count: u8) -> OpResult {
        let top = self.read_real(0);
        let other = self.read_real(self.op.registers[1]);
        self.require_normal(top).and(self.require_normal(other))?;
        let order = self.context.compare_values(top, other, is_signalling);
        self.guest
            .cpu
            .flags
            .set_status(encode_comparison(order), OVERFLOW | SIGN | AUXILIARY_CARRY);
        self.pop_unless_aborted(pop_count)?;
        self.preserve_c1();
        Ok(())
    }

    #[inline(always)]
    fn pop_unless_aborted(&mut self, pop_count: u8) -> OpResult {
        if !self.is_aborted() {
            self.pop_registers(pop_count);
        }
        Ok(())
    }

    fn examine_top(&mut self) -> OpResult {
        let fpu = &self.guest.cpu.fpu;
        let real = Format::EXTENDED.unpack_bits(fpu.x87[fpu.to_physical(0)]);
        let class = match real.class {
            _ if self.is_empty(0) => C3 | C0,
            _ if real.is_denormal => C3 | C2,
            Class::Unsupported => 0,
            Class::Nan => C0,
            Class::Finite => C2,
            Class::Infinite => C2 | C0,
            Class::Zero => C3,
        };
        self.set_conditions(C0 | C2 | C3, class | (u16::from(real.is_negative) * C1));
        Ok(())
    }

    fn compute_sqrt(&mut self) -> OpResult {
        let square = self.read_real(0);
        let root = self.context.compute_sqrt(square);
        let bits = self.round_to_control_precision(root);
        self.commit_bits(0, bits, 0);
        Ok(())
    }

    fn round_top_to_integral(&mut self) -> OpResult {
        let real = self.read_real(0);
        let integral =
            self.context.with_operand_checks(real, real, |context| context.round_to_integral(real));
        self.commit_bits(0, Format::EXTENDED.pack_real(integral), 0);
        Ok(())
    }

    fn execute_scale(&mut self) -> OpResult {
        let real = self.read_real(0);
        let power = self.read_real(1);
        let result = self.context.compute_scale(real, power);
        self.commit_real(0, result, 0);
        Ok(())
    }

    /// Replaces `st(0)` with `replacement`, and then pushes `pushed`.
    fn commit_two_results(&mut self, replacement: Real, pushed: Real) {
        let results =
            if self.check_stack_overflow() { [Real::INDEFINITE; 2] } else { [pushed, replacement] };
        let overflowed = self.context.rounded_up;
        let [pushed, replacement] =
            results.map(|real| self.context.round_and_pack(real, Format::EXTENDED));
        self.context.rounded_up |= overflowed;
        if !self.is_aborted() {
            self.write_register(0, replacement);
            self.write_register(7, pushed);
            self.fpu_mut().top = self.fpu_mut().to_physical(7) as u8;
        }
    }

    fn extract_exponent(&mut self) -> OpResult {
        let real = self.read_real(0);
        let exponent = self.context.with_operand_checks(real, real, |context| match real.class {
            Class::Zero => context.raise_zero_divide(true),
            Class::Infinite => Real::INFINITY,
            _ => Real::from_integer(real.exponent.into()),
        });
        self.commit_two_results(
            exponent,
            if real.is_nan() { exponent } else { real.scale_exponent(-real.exponent) },
        );
        Ok(())
    }

    fn execute_remainder(&mut self, rounds_to_nearest: bool) -> OpResult {
        let dividend = self.read_real(0);
        let divisor = self.read_real(1);
        let step = self.context.compute_remainder(dividend, divisor, rounds_to_nearest);
        self.commit_real(0, step.remainder, 0);
        let bit = |quotient: u8, number: u8, flag: u16| u16::from(quotient >> number & 1) * flag;
        match step.quotient {
            _ if step.remainder.is_nan() || self.is_aborted() => self.set_conditions(C2, 0),
            Some(q) => {
                self.set_conditions(C0 | C2 | C3, bit(q, 2, C0) | bit(q, 1, C3) | bit(q, 0, C1))
            }
            None => self.set_conditions(C0 | C2 | C3, C2),
        }
        Ok(())
    }

    fn execute_f2xm1(&mut self) -> OpResult {
        self.guest.record_inexact(self.op);
        let power = self.read_real(0);
        let result = self.context.compute_exp2m1(power);
        self.commit_real(0, result, 0);
        Ok(())
    }

    fn execute_binary_transcendental(
        &mut self,
        function: fn(&mut FloatContext, Real, Real) -> Real,
    ) -> OpResult {
        self.guest.record_inexact(self.op);
        let y = self.read_real(1);
        let x = self.read_real(0);
        let result = function(&mut self.context, y, x);
        self.commit_real(1, result, 1);
        Ok(())
    }

    /// `fsin`, `fcos`, `fsincos` and `fptan`. `results` maps the sine and cosine to the new `st(0)`
    /// and an optional value to push.
    fn execute_trigonometric(
        &mut self,
        results: fn(Real, Real) -> (Real, Option<Real>),
    ) -> OpResult {
        self.guest.record_inexact(self.op);
        let angle = self.read_real(0);
        let pushes = results(Real::ONE, Real::ONE).1.is_some();
        let is_out_of_range = angle.class == Class::Finite && angle.exponent >= 63;
        self.set_conditions(C2, 0);
        if pushes && !self.is_empty(7) {
            self.commit_two_results(angle, angle);
        } else if is_out_of_range {
            self.set_conditions(C2, C2);
        } else {
            let (sine, cosine) = self.context.compute_sincos(angle);
            match results(sine, cosine) {
                (replacement, Some(pushed)) => self.commit_two_results(replacement, pushed),
                (result, None) => self.commit_real(0, result, 0),
            }
        }
        Ok(())
    }
}
