//! BCD adjustment, and the other legacy instructions that exist only in 32-bit code.

use crate::cpu::{RAX, sign_extend};
use crate::flags::{AUXILIARY_CARRY, CARRY, OVERFLOW, PARITY, SIGN, ZERO};
use crate::guest::Guest;
use crate::op::{Handlers, Op, OpResult, generic};
use iced_x86::{Instruction, Mnemonic::*};
use stackmon::Exception;

const BOUND_RANGE: Exception = Exception(5);

pub(super) fn select_handlers(instruction: &Instruction, _: &Op) -> Option<Handlers> {
    Some(match instruction.mnemonic() {
        Daa => generic!(adjust_packed(1)),
        Das => generic!(adjust_packed(-1)),
        Aaa => generic!(adjust_unpacked(1)),
        Aas => generic!(adjust_unpacked(-1)),
        Aam => generic!(split_digits()),
        Aad => generic!(join_digits()),
        Salc => generic!(copy_carry_to_al()),
        Bound => generic!(check_bounds()),
        _ => return None,
    })
}

fn has_low_digit_carry(guest: &Guest) -> bool {
    guest.cpu.read_gpr(RAX, 1) & 15 > 9 || guest.cpu.flags.get_rflags() & AUXILIARY_CARRY != 0
}

fn adjust_packed(guest: &mut Guest, _: &Op, direction: i64) -> OpResult {
    let al = guest.cpu.read_gpr(RAX, 1) as i64;
    let low = has_low_digit_carry(guest);
    let high = al > 0x99 || guest.cpu.flags.is_carry_set();
    let partial = al + direction * 6 * i64::from(low);
    let result = (partial + direction * 0x60 * i64::from(high)) as u64;
    guest.cpu.write_gpr(RAX, 1, result);
    guest.cpu.flags.set_result(result, 1, high || partial < 0, false, OVERFLOW);
    guest.cpu.flags.update_bits(AUXILIARY_CARRY, u64::from(low) * AUXILIARY_CARRY, 0);
    Ok(())
}

fn adjust_unpacked(guest: &mut Guest, _: &Op, direction: i64) -> OpResult {
    let has_carry = has_low_digit_carry(guest);
    let ax =
        guest.cpu.read_gpr(RAX, 2).wrapping_add_signed(direction * 0x106 * i64::from(has_carry));
    guest.cpu.write_gpr(RAX, 2, ax & 0xff0f);
    let bits = u64::from(has_carry) * (AUXILIARY_CARRY | CARRY);
    guest.cpu.flags.set_status(bits, OVERFLOW | SIGN | ZERO | PARITY);
    Ok(())
}

fn split_digits(guest: &mut Guest, op: &Op) -> OpResult {
    let al = guest.cpu.read_gpr(RAX, 1);
    let high = al
        .checked_div(op.immediate)
        .ok_or_else(|| guest.raise_exception(Exception::DIVIDE_ERROR))?;
    set_digits(guest, (high << 8) | (al % op.immediate))
}

fn join_digits(guest: &mut Guest, op: &Op) -> OpResult {
    let ax = guest.cpu.read_gpr(RAX, 2);
    set_digits(guest, (ax + (ax >> 8) * op.immediate) & 0xff)
}

fn set_digits(guest: &mut Guest, ax: u64) -> OpResult {
    guest.cpu.write_gpr(RAX, 2, ax);
    guest.cpu.flags.set_result(ax, 1, false, false, OVERFLOW | AUXILIARY_CARRY | CARRY);
    Ok(())
}

fn copy_carry_to_al(guest: &mut Guest, _: &Op) -> OpResult {
    guest.cpu.write_gpr(RAX, 1, if guest.cpu.flags.is_carry_set() { 0xff } else { 0 });
    Ok(())
}

fn check_bounds(guest: &mut Guest, op: &Op) -> OpResult {
    let size = op.form.get_size();
    let index = guest.read_operand(op, op.form.get_first())?;
    let bounds = guest.read_operand(op, op.form.get_second())?;
    let valid_range = sign_extend(bounds, size)..=sign_extend(bounds >> (8 * size), size);
    if valid_range.contains(&sign_extend(index, size)) {
        Ok(())
    } else {
        Err(guest.raise_exception(BOUND_RANGE))
    }
}
