//! Loads, stores and moves within the x87 stack.

use super::{MemoryType, X87Execution, x87_op};
use crate::float::{DENORMAL, Format, LN_2, LOG2_10, LOG2_E, LOG10_2, PI, PRECISION, Real};
use crate::op::{Handlers, Op, OpResult, OperandKind};
use iced_x86::{ConditionCode, Instruction, Mnemonic::*};

const DECIMAL_DIGITS: u32 = 18;
const EXTENDED_SIGN: u128 = 1 << 79;

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    let is_register = op.form.get_first().kind == OperandKind::X87;
    Some(match instruction.mnemonic() {
        Fld if is_register => x87_op!(op, push_register(); [10] (X87, Absent)),
        Fld if op.form.get_size() == 10 => x87_op!(op, push_extended(); [10] (Memory, Absent)),
        Fld => x87_op!(op, push_converted(MemoryType::Float); [4 8] (Memory, Absent)),
        Fild => x87_op!(op, push_converted(MemoryType::Integer); [4 8] (Memory, Absent)),
        Fbld => x87_op!(op, push_decimal()),
        Fldz => x87_op!(op, push_constant(Real::ZERO)),
        Fld1 => x87_op!(op, push_constant(Real::ONE)),
        Fldpi => x87_op!(op, push_constant(PI)),
        Fldl2e => x87_op!(op, push_constant(LOG2_E)),
        Fldl2t => x87_op!(op, push_constant(LOG2_10)),
        Fldlg2 => x87_op!(op, push_constant(LOG10_2)),
        Fldln2 => x87_op!(op, push_constant(LN_2)),
        Fst if is_register => x87_op!(op, copy_top(0)),
        Fstp if is_register => x87_op!(op, copy_top(1); [10] (X87, Absent)),
        Fstpnce => x87_op!(op, copy_top_if_occupied()),
        Fstp if op.form.get_size() == 10 => x87_op!(op, store_extended(); [10] (Memory, Absent)),
        Fst => x87_op!(op, store_float(0); [4 8] (Memory, Absent)),
        Fstp => x87_op!(op, store_float(1); [4 8] (Memory, Absent)),
        Fist => x87_op!(op, store_integer(0)),
        Fistp => x87_op!(op, store_integer(1)),
        Fbstp => x87_op!(op, store_decimal()),
        Fxch => x87_op!(op, exchange_registers(); [10] (X87, X87)),
        Fchs => x87_op!(op, modify_top(|bits| bits ^ EXTENDED_SIGN)),
        Fabs => x87_op!(op, modify_top(|bits| bits & !EXTENDED_SIGN)),
        Fcmovb => x87_op!(op, move_if(ConditionCode::b)),
        Fcmove => x87_op!(op, move_if(ConditionCode::e)),
        Fcmovbe => x87_op!(op, move_if(ConditionCode::be)),
        Fcmovu => x87_op!(op, move_if(ConditionCode::p)),
        Fcmovnb => x87_op!(op, move_if(ConditionCode::ae)),
        Fcmovne => x87_op!(op, move_if(ConditionCode::ne)),
        Fcmovnbe => x87_op!(op, move_if(ConditionCode::a)),
        Fcmovnu => x87_op!(op, move_if(ConditionCode::np)),
        Ffree => x87_op!(op, free_register(0)),
        Ffreep => x87_op!(op, free_register(1)),
        Fincstp => x87_op!(op, rotate_top(1)),
        Fdecstp => x87_op!(op, rotate_top(7)),
        _ => return None,
    })
}

impl X87Execution<'_> {
    #[inline(always)]
    fn push_register(&mut self) -> OpResult {
        let bits = self.read_or_indefinite(self.op.registers[0]);
        self.push_bits(bits);
        Ok(())
    }

    #[inline(always)]
    fn push_extended(&mut self) -> OpResult {
        self.load_operand().map(|bits| self.push_bits(bits))
    }

    #[inline(always)]
    fn push_converted(&mut self, memory_type: MemoryType) -> OpResult {
        let real = self.load_real(memory_type)?;
        self.require_normal(real)?;
        let real = self.context.check_conversion(real);
        self.push_bits(Format::EXTENDED.pack_real(real));
        Ok(())
    }

    fn push_decimal(&mut self) -> OpResult {
        let bits = self.load_operand()?;
        let digits = (0..DECIMAL_DIGITS)
            .map(|position| (bits >> (4 * position) & 15) as i64 * 10i64.pow(position));
        let real = Real::from_integer(digits.sum()).with_sign(bits & EXTENDED_SIGN != 0);
        self.push_bits(Format::EXTENDED.pack_real(real));
        Ok(())
    }

    /// Constants are rounded in the current mode, but never raise the precision exception.
    #[inline(always)]
    fn push_constant(&mut self, constant: Real) -> OpResult {
        let bits = self.context.round_and_pack(constant, Format::EXTENDED);
        self.context.raised = 0;
        self.context.rounded_up = false;
        self.push_bits(bits);
        Ok(())
    }

    #[inline(always)]
    fn copy_top(&mut self, pop_count: u8) -> OpResult {
        let bits = self.read_or_indefinite(0);
        self.commit_bits(self.op.registers[0], bits, pop_count);
        Ok(())
    }

    fn copy_top_if_occupied(&mut self) -> OpResult {
        if !self.is_empty(0) {
            self.copy_top(0)?;
        }
        self.pop_registers(1);
        Ok(())
    }

    /// Stores `bits` and pops `pop_count` times. An unmasked exception other than precision leaves
    /// memory and the register stack unchanged.
    #[inline(always)]
    fn store_and_pop(&mut self, bits: u128, pop_count: u8) -> OpResult {
        let operand = self.form.get_first();
        let location = self.guest.locate_operand(self.op, operand)?;
        if self.context.get_unmasked() & crate::fpu::EXCEPTIONS & !PRECISION != 0 {
            return self.guest.check_write(self.op, location, operand.size.into()).map(drop);
        }
        self.guest.store_value(self.op, location, operand.size, bits, operand.is_fast)?;
        self.pop_registers(pop_count);
        Ok(())
    }

    #[inline(always)]
    fn store_extended(&mut self) -> OpResult {
        let bits = self.read_or_indefinite(0);
        self.store_and_pop(bits, 1)
    }

    #[inline(always)]
    fn store_float(&mut self, pop_count: u8) -> OpResult {
        let real = self.read_real(0);
        self.require_normal(real)?;
        let real = self.context.check_conversion(real);
        self.context.raised &= !DENORMAL;
        let bits = match self.form.get_size() {
            4 => self.context.round_and_pack(real, Format::SINGLE),
            _ => self.context.round_and_pack(real, Format::DOUBLE),
        };
        self.store_and_pop(bits, pop_count)
    }

    fn store_integer(&mut self, pop_count: u8) -> OpResult {
        let real = self.read_real(0);
        let integer = self.context.round_to_integer(real, self.form.get_size());
        self.store_and_pop(integer as u128, pop_count)
    }

    fn store_decimal(&mut self) -> OpResult {
        const MAX_DECIMAL: i64 = 10i64.pow(DECIMAL_DIGITS) - 1;
        let real = self.read_real(0);
        let bits = match self.context.round_to_bounded_integer(real, -MAX_DECIMAL, MAX_DECIMAL) {
            Some(integer) => {
                let digit = |position| {
                    ((integer.abs() / 10i64.pow(position) % 10) as u128) << (4 * position)
                };
                (0..DECIMAL_DIGITS).map(digit).sum::<u128>()
                    | (u128::from(real.is_negative) * EXTENDED_SIGN)
            }
            None => Format::EXTENDED.pack_real(Real::INDEFINITE),
        };
        self.store_and_pop(bits, 1)
    }

    #[inline(always)]
    fn exchange_registers(&mut self) -> OpResult {
        let other = self.op.registers[1];
        let top_bits = self.read_or_indefinite(0);
        let other_bits = self.read_or_indefinite(other);
        self.commit_bits(0, other_bits, 0);
        self.commit_bits(other, top_bits, 0);
        Ok(())
    }

    fn modify_top(&mut self, modify: fn(u128) -> u128) -> OpResult {
        let bits = self.read_bits(0).map_or(Format::EXTENDED.pack_real(Real::INDEFINITE), modify);
        self.commit_bits(0, bits, 0);
        Ok(())
    }

    fn move_if(&mut self, condition: ConditionCode) -> OpResult {
        let bits = match (self.read_bits(0), self.read_bits(self.op.registers[1])) {
            (Some(old), Some(new)) => {
                self.preserve_c1();
                if self.guest.cpu.flags.evaluate_condition(condition) { new } else { old }
            }
            _ => Format::EXTENDED.pack_real(Real::INDEFINITE),
        };
        self.commit_bits(0, bits, 0);
        Ok(())
    }

    fn free_register(&mut self, pop_count: u8) -> OpResult {
        let physical = self.guest.cpu.fpu.to_physical(self.op.registers[0]);
        self.fpu_mut().occupied &= !(1 << physical);
        self.pop_registers(pop_count);
        Ok(())
    }

    fn rotate_top(&mut self, new_top: u8) -> OpResult {
        self.fpu_mut().top = self.fpu_mut().to_physical(new_top) as u8;
        Ok(())
    }
}
