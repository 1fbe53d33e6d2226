//! Shifts and rotations.

use crate::cpu::{RCX, get_mask, sign_extend};
use crate::flags::{AUXILIARY_CARRY, CARRY, OVERFLOW};
use crate::guest::Guest;
use crate::op::{Handlers, Op, OpResult, OperandForm, generic, specialised};
use iced_x86::{Instruction, Mnemonic, OpKind};

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    macro_rules! common_forms {
        ($function:ident $arguments:tt) => {
            specialised!(op, $function $arguments;
                [1 2 4 8] (Register, Immediate), [4 8] (Register, Register, 1), [4 8] (Memory, Immediate))
        };
    }
    let by_cl = instruction.op2_kind() == OpKind::Register;
    Some(match instruction.mnemonic() {
        Mnemonic::Shl | Mnemonic::Sal => common_forms!(shift_operand(Shift::Left)),
        Mnemonic::Shr => common_forms!(shift_operand(Shift::Right)),
        Mnemonic::Sar => common_forms!(shift_operand(Shift::Arithmetic)),
        Mnemonic::Rol => common_forms!(rotate_operand(true, false)),
        Mnemonic::Ror => common_forms!(rotate_operand(false, false)),
        Mnemonic::Rcl => specialised!(op, rotate_operand(true, true);),
        Mnemonic::Rcr => specialised!(op, rotate_operand(false, true);),
        Mnemonic::Shld if by_cl => generic!(shift_double(true, true)),
        Mnemonic::Shld => generic!(shift_double(true, false)),
        Mnemonic::Shrd if by_cl => generic!(shift_double(false, true)),
        Mnemonic::Shrd => generic!(shift_double(false, false)),
        _ => return None,
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Shift {
    Left,
    Right,
    Arithmetic,
}

#[inline(always)]
fn mask_count(count: u64, size: u8) -> u32 {
    count as u32 & if size == 8 { 63 } else { 31 }
}

#[inline(always)]
fn is_negative(value: u64, size: u8) -> bool {
    sign_extend(value, size) < 0
}

/// The mask of OF if it is undefined, which it is for every `count` but 1.
#[inline(always)]
fn get_undefined_overflow(count: u32) -> u64 {
    if count == 1 { 0 } else { OVERFLOW }
}

#[inline(always)]
fn shift_operand(guest: &mut Guest, op: &Op, form: OperandForm, shift: Shift) -> OpResult {
    let size = form.get_size();
    let value = guest.read_operand(op, form.get_first())?;
    let count = mask_count(guest.read_operand(op, form.get_second())?, size);
    if count == 0 {
        return guest.write_operand(op, form.get_first(), value);
    }
    let (result, carry) = match shift {
        Shift::Left => (value << count, is_negative(value << (count - 1), size)),
        Shift::Right => (value >> count, value >> (count - 1) & 1 != 0),
        Shift::Arithmetic => {
            let value = sign_extend(value, size);
            ((value >> count) as u64, value >> (count - 1) & 1 != 0)
        }
    };
    guest.write_operand(op, form.get_first(), result)?;
    let is_shifted_out = shift != Shift::Arithmetic && count >= 8 * u32::from(size);
    let undefined =
        AUXILIARY_CARRY | get_undefined_overflow(count) | if is_shifted_out { CARRY } else { 0 };
    guest.cpu.flags.set_result(result, size, carry, is_negative(value ^ result, size), undefined);
    Ok(())
}

#[inline(always)]
fn rotate_operand(
    guest: &mut Guest,
    op: &Op,
    form: OperandForm,
    is_left: bool,
    through_carry: bool,
) -> OpResult {
    let size = form.get_size();
    let value = guest.read_operand(op, form.get_first())?;
    let count = mask_count(guest.read_operand(op, form.get_second())?, size);
    if count == 0 {
        return guest.write_operand(op, form.get_first(), value);
    }
    let bits = 8 * u32::from(size);
    let ring_bits = bits + u32::from(through_carry);
    let left_count = if is_left { count % ring_bits } else { ring_bits - count % ring_bits };
    let (result, carry) = if through_carry {
        let ring = u128::from(guest.cpu.flags.is_carry_set()) << bits | u128::from(value);
        let rotated = ring << left_count | ring >> (ring_bits - left_count);
        (rotated as u64, rotated >> bits & 1 != 0)
    } else {
        let rotated = value.wrapping_shl(left_count) | value.wrapping_shr(bits - left_count);
        (rotated, if is_left { rotated & 1 != 0 } else { is_negative(rotated, size) })
    };
    guest.write_operand(op, form.get_first(), result)?;
    let overflow = is_negative(value ^ result, size);
    guest.cpu.flags.set_carry_and_overflow(carry, overflow, get_undefined_overflow(count));
    Ok(())
}

#[inline(always)]
fn shift_double(guest: &mut Guest, op: &Op, is_left: bool, by_cl: bool) -> OpResult {
    let first = op.form.get_first();
    let size = op.form.get_size();
    let value = guest.read_operand(op, first)?;
    let source = guest.read_operand(op, op.form.get_second())?;
    let count = mask_count(if by_cl { guest.cpu.read_gpr(RCX, 1) } else { op.immediate }, size);
    if count == 0 {
        return guest.write_operand(op, first, value);
    }
    let bits = 8 * u32::from(size);
    let (result, carry) = if is_left {
        let pair = (u128::from(value) << bits | u128::from(source)) << (count - 1) >> (bits - 1);
        (pair as u64, pair >> bits & 1 != 0)
    } else {
        let pair = (u128::from(source) << bits | u128::from(value)) >> (count - 1);
        ((pair >> 1) as u64, pair & 1 != 0)
    };
    guest.write_operand(op, first, result & get_mask(size))?;
    let undefined = AUXILIARY_CARRY | get_undefined_overflow(count);
    guest.cpu.flags.set_result(result, size, carry, is_negative(value ^ result, size), undefined);
    Ok(())
}
