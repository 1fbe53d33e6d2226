//! Integer arithmetic and logic.

use crate::cpu::{RAX, RBX, RCX, RDX, get_mask, sign_extend};
use crate::flags::{AUXILIARY_CARRY, Flags, PARITY, SIGN, STATUS, ZERO};
use crate::guest::Guest;
use crate::op::{Handlers, Op, OpResult, OperandForm, generic, specialised};
use iced_x86::{Instruction, Mnemonic};
use stackmon::Exception;

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    use AluOperation::*;
    macro_rules! binary {
        ($operation:expr, $writes_result:literal, $sizes:tt $(, $more_sizes:tt $more:tt)*) => {
            specialised!(op, execute_binary($operation, $writes_result);
                $sizes (Register, Register), $sizes (Register, Immediate), $sizes (Register, Memory),
                $sizes (Memory, Register), $sizes (Memory, Immediate) $(, $more_sizes $more)*)
        };
    }
    macro_rules! unary {
        ($function:ident $arguments:tt) => {
            specialised!(op, $function $arguments; [4 8] (Register, Absent), [4 8] (Memory, Absent))
        };
    }
    Some(match instruction.mnemonic() {
        Mnemonic::Add => binary!(Add, true, [1 4 8], [4 8] (StackPointer, Immediate)),
        Mnemonic::Sub => binary!(Subtract, true, [1 4 8], [4 8] (StackPointer, Immediate)),
        Mnemonic::Adc => binary!(AddWithCarry, true, [4 8]),
        Mnemonic::Sbb => binary!(SubtractWithBorrow, true, [4 8]),
        Mnemonic::And => binary!(And, true, [1 4 8]),
        Mnemonic::Or => binary!(Or, true, [1 4 8]),
        Mnemonic::Xor => binary!(Xor, true, [1 4 8]),
        Mnemonic::Cmp => binary!(Subtract, false, [1 2 4 8]),
        Mnemonic::Test => binary!(And, false, [1 2 4 8], [1] (HighByte, Immediate)),
        Mnemonic::Inc => unary!(increment_or_decrement(Add)),
        Mnemonic::Dec => unary!(increment_or_decrement(Subtract)),
        Mnemonic::Neg => unary!(negate_operand()),
        Mnemonic::Not => unary!(invert_operand()),
        Mnemonic::Mul => unary!(multiply_wide(false)),
        Mnemonic::Div => unary!(divide_wide(false)),
        Mnemonic::Idiv => unary!(divide_wide(true)),
        Mnemonic::Imul => match instruction.op_count() {
            1 => unary!(multiply_wide(true)),
            2 => specialised!(op, multiply_truncated(false);
                [4 8] (Register, Register), [4 8] (Register, Memory)),
            _ => specialised!(op, multiply_truncated(true);
                [4 8] (Register, Register), [4 8] (Register, Memory)),
        },
        Mnemonic::Xadd => generic!(exchange_and_add()),
        Mnemonic::Cmpxchg => generic!(compare_and_exchange()),
        Mnemonic::Cmpxchg8b => generic!(compare_and_exchange_pair()),
        _ => return None,
    })
}

#[derive(Clone, Copy)]
pub(super) enum AluOperation {
    Add,
    AddWithCarry,
    Subtract,
    SubtractWithBorrow,
    And,
    Or,
    Xor,
}

/// The result of an operation, before any state is changed.
#[derive(Clone, Copy)]
pub(super) struct AluResult {
    result: u64,
    /// The carry out of each bit, or `None` for a logical operation.
    carries: Option<u64>,
}

struct Product {
    low: u64,
    high: u64,
    /// Whether the product does not fit in `low`.
    overflow: bool,
}

impl AluOperation {
    #[inline(always)]
    pub fn compute_result(self, a: u64, b: u64, flags: &Flags) -> AluResult {
        let sum = |carry: bool| {
            let result = a.wrapping_add(b).wrapping_add(carry.into());
            AluResult { result, carries: Some(a & b | (a | b) & !result) }
        };
        let difference = |borrow: bool| {
            let result = a.wrapping_sub(b).wrapping_sub(borrow.into());
            AluResult { result, carries: Some(!a & b | !(a ^ b) & result) }
        };
        match self {
            Self::Add => sum(false),
            Self::AddWithCarry => sum(flags.is_carry_set()),
            Self::Subtract => difference(false),
            Self::SubtractWithBorrow => difference(flags.is_carry_set()),
            Self::And => AluResult { result: a & b, carries: None },
            Self::Or => AluResult { result: a | b, carries: None },
            Self::Xor => AluResult { result: a ^ b, carries: None },
        }
    }
}

impl AluResult {
    #[inline(always)]
    pub fn set_flags(self, flags: &mut Flags, size: u8) {
        match self.carries {
            Some(carries) => flags.set_sum(self.result, carries, size),
            None => flags.set_result(self.result, size, false, false, AUXILIARY_CARRY),
        }
    }
}

#[inline(always)]
fn execute_binary(
    guest: &mut Guest,
    op: &Op,
    form: OperandForm,
    operation: AluOperation,
    writes_result: bool,
) -> OpResult {
    let a = guest.read_operand(op, form.get_first())?;
    let b = guest.read_operand(op, form.get_second())?;
    let alu = operation.compute_result(a, b, &guest.cpu.flags);
    if writes_result {
        guest.write_operand(op, form.get_first(), alu.result)?;
    }
    alu.set_flags(&mut guest.cpu.flags, form.get_size());
    Ok(())
}

#[inline(always)]
fn increment_or_decrement(
    guest: &mut Guest,
    op: &Op,
    form: OperandForm,
    operation: AluOperation,
) -> OpResult {
    let previous = guest.cpu.flags;
    let alu = operation.compute_result(guest.read_operand(op, form.get_first())?, 1, &previous);
    guest.write_operand(op, form.get_first(), alu.result)?;
    alu.set_flags(&mut guest.cpu.flags, form.get_size());
    guest.cpu.flags.restore_carry(previous);
    Ok(())
}

#[inline(always)]
fn negate_operand(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let alu = AluOperation::Subtract.compute_result(
        0,
        guest.read_operand(op, form.get_first())?,
        &guest.cpu.flags,
    );
    guest.write_operand(op, form.get_first(), alu.result)?;
    alu.set_flags(&mut guest.cpu.flags, form.get_size());
    Ok(())
}

#[inline(always)]
fn invert_operand(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let value = guest.read_operand(op, form.get_first())?;
    guest.write_operand(op, form.get_first(), !value)
}

/// Multiplies the low `size` bytes of `a` and `b`.
#[inline(always)]
fn compute_product(a: u64, b: u64, size: u8, is_signed: bool) -> Product {
    let extend = |value| {
        if is_signed {
            i128::from(sign_extend(value, size))
        } else {
            i128::from(value & get_mask(size))
        }
    };
    let product = extend(a).wrapping_mul(extend(b));
    Product {
        low: product as u64,
        high: product.wrapping_shr(8 * u32::from(size)) as u64,
        overflow: product != extend(product as u64),
    }
}

#[inline(always)]
fn set_product_flags(guest: &mut Guest, low: u64, size: u8, overflow: bool) {
    guest.cpu.flags.set_result(
        low,
        size,
        overflow,
        overflow,
        SIGN | ZERO | AUXILIARY_CARRY | PARITY,
    );
}

#[inline(always)]
fn multiply_truncated(
    guest: &mut Guest,
    op: &Op,
    form: OperandForm,
    by_immediate: bool,
) -> OpResult {
    let factor =
        if by_immediate { op.immediate } else { guest.read_operand(op, form.get_first())? };
    let Product { low, overflow, .. } =
        compute_product(guest.read_operand(op, form.get_second())?, factor, form.get_size(), true);
    guest.write_operand(op, form.get_first(), low)?;
    set_product_flags(guest, low, form.get_size(), overflow);
    Ok(())
}

/// Writes `low` and `high` to al and ah if `size` is 1, and to rax and rdx otherwise.
#[inline(always)]
fn write_register_pair(guest: &mut Guest, size: u8, low: u64, high: u64) {
    if size == 1 {
        guest.cpu.write_gpr(RAX, 2, high << 8 | low & 0xff);
    } else {
        guest.cpu.write_gpr(RAX, size, low);
        guest.cpu.write_gpr(RDX, size, high);
    }
}

#[inline(always)]
fn multiply_wide(guest: &mut Guest, op: &Op, form: OperandForm, is_signed: bool) -> OpResult {
    let size = form.get_size();
    let factor = guest.read_operand(op, form.get_first())?;
    let Product { low, high, overflow } =
        compute_product(guest.cpu.read_gpr(RAX, size), factor, size, is_signed);
    write_register_pair(guest, size, low, high);
    set_product_flags(guest, low, size, overflow);
    Ok(())
}

#[inline(always)]
fn divide_wide(guest: &mut Guest, op: &Op, form: OperandForm, is_signed: bool) -> OpResult {
    let size = form.get_size();
    let divisor = guest.read_operand(op, form.get_first())?;
    let high =
        if size == 1 { guest.cpu.read_gpr(RAX, 2) >> 8 } else { guest.cpu.read_gpr(RDX, size) };
    let low = guest.cpu.read_gpr(RAX, size);
    let bits = 8 * u32::from(size);
    let quotient = if is_signed {
        let dividend = i128::from(sign_extend(high, size)) << bits | i128::from(low);
        let divisor = sign_extend(divisor, size);
        let quotient = match i64::try_from(dividend) {
            Ok(narrow) if narrow != i64::MIN => narrow.checked_div(divisor).map(i128::from),
            _ => dividend.checked_div(divisor.into()),
        };
        quotient
            .filter(|&value| value == sign_extend(value as u64, size).into())
            .map(|value| value as u64)
    } else {
        let dividend = u128::from(high) << bits | u128::from(low);
        (high < divisor).then(|| match u64::try_from(dividend) {
            Ok(narrow) => narrow / divisor,
            Err(_) => (dividend / u128::from(divisor)) as u64,
        })
    };
    let quotient = quotient.ok_or_else(|| guest.raise_exception(Exception::DIVIDE_ERROR))?;
    write_register_pair(guest, size, quotient, low.wrapping_sub(quotient.wrapping_mul(divisor)));
    guest.cpu.flags.set_status(0, STATUS);
    Ok(())
}

fn exchange_and_add(guest: &mut Guest, op: &Op) -> OpResult {
    let first = op.form.get_first();
    let second = op.form.get_second();
    let old = guest.read_operand(op, first)?;
    let alu =
        AluOperation::Add.compute_result(old, guest.read_operand(op, second)?, &guest.cpu.flags);
    guest.write_operand(op, first, alu.result)?;
    // If both operands are the same register, it receives the sum.
    if first.kind != second.kind || op.registers[0] != op.registers[1] {
        guest.write_operand(op, second, old)?;
    }
    alu.set_flags(&mut guest.cpu.flags, first.size);
    Ok(())
}

fn compare_and_exchange(guest: &mut Guest, op: &Op) -> OpResult {
    let first = op.form.get_first();
    let expected = guest.cpu.read_gpr(RAX, first.size);
    let actual = guest.read_operand(op, first)?;
    if expected == actual {
        let new = guest.read_operand(op, op.form.get_second())?;
        guest.write_operand(op, first, new)?;
    } else {
        // The CPU writes a memory operand even when the comparison fails.
        if first.is_memory() {
            guest.write_operand(op, first, actual)?;
        }
        guest.cpu.write_gpr(RAX, first.size, actual);
    }
    let flags = &mut guest.cpu.flags;
    AluOperation::Subtract.compute_result(expected, actual, flags).set_flags(flags, first.size);
    Ok(())
}

fn compare_and_exchange_pair(guest: &mut Guest, op: &Op) -> OpResult {
    let pair = |high, low| guest.cpu.read_gpr(high, 4) << 32 | guest.cpu.read_gpr(low, 4);
    let expected = pair(RDX, RAX);
    let new = pair(RCX, RBX);
    let actual = guest.read_operand(op, op.form.get_first())?;
    let is_equal = actual == expected;
    guest.write_operand(op, op.form.get_first(), if is_equal { new } else { actual })?;
    if !is_equal {
        write_register_pair(guest, 4, actual, actual >> 32);
    }
    guest.cpu.flags.update_bits(ZERO, u64::from(is_equal) * ZERO, 0);
    Ok(())
}
