//! Bit tests, bit scans and instructions that set single flags.

use crate::cpu::{RAX, sign_extend};
use crate::flags::{AUXILIARY_CARRY, CARRY, DIRECTION, OVERFLOW, PARITY, SIGN, STATUS, ZERO};
use crate::guest::Guest;
use crate::op::{Handlers, Op, OpResult, OperandForm, OperandKind, generic, specialised};
use iced_x86::{Instruction, Mnemonic::*};

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    Some(match instruction.mnemonic() {
        Bt => generic!(test_bit(None)),
        Bts => generic!(test_bit(Some(|value, bit| value | bit))),
        Btr => generic!(test_bit(Some(|value, bit| value & !bit))),
        Btc => generic!(test_bit(Some(|value, bit| value ^ bit))),
        Bsf => specialised!(op, scan_bits(true); [4 8] (Register, Register)),
        Bsr => specialised!(op, scan_bits(false); [4 8] (Register, Register)),
        Clc => generic!(set_flag(CARRY, 0)),
        Stc => generic!(set_flag(CARRY, CARRY)),
        Cld => generic!(set_flag(DIRECTION, 0)),
        Std => generic!(set_flag(DIRECTION, DIRECTION)),
        Cmc => generic!(complement_carry()),
        Lahf => generic!(copy_flags_to_ah()),
        Sahf => generic!(copy_ah_to_flags()),
        _ => return None,
    })
}

fn test_bit(guest: &mut Guest, op: &Op, modify: Option<fn(u64, u64) -> u64>) -> OpResult {
    let first = op.form.get_first();
    let second = op.form.get_second();
    let bit_index = sign_extend(guest.read_operand(op, second)?, first.size);
    let bits = 8 * i64::from(first.size);
    let mut op = *op;
    if second.kind != OperandKind::Immediate {
        // A bit index in a register addresses a bit string that starts at the memory operand.
        let bytes = bit_index >> bits.trailing_zeros() << first.size.trailing_zeros();
        op.displacement = op.displacement.wrapping_add_signed(bytes);
    }
    let value = guest.read_operand(&op, first)?;
    let bit = 1 << (bit_index & (bits - 1));
    if let Some(modify) = modify {
        guest.write_operand(&op, first, modify(value, bit))?;
    }
    let flags = &mut guest.cpu.flags;
    let bits = (u64::from(flags.is_zero_set()) * ZERO) | u64::from(value & bit != 0);
    flags.set_status(
        bits,
        flags.get_undefined() & ZERO | OVERFLOW | SIGN | AUXILIARY_CARRY | PARITY,
    );
    Ok(())
}

#[inline(always)]
fn scan_bits(guest: &mut Guest, op: &Op, form: OperandForm, is_forward: bool) -> OpResult {
    let value = guest.read_operand(op, form.get_second())?;
    if let Some(bit_index) = if is_forward { value.lowest_one() } else { value.highest_one() } {
        guest.write_operand(op, form.get_first(), bit_index.into())?;
    }
    guest.cpu.flags.set_result(value, form.get_size(), false, false, STATUS & !ZERO);
    Ok(())
}

fn set_flag(guest: &mut Guest, _: &Op, flag: u64, value: u64) -> OpResult {
    guest.cpu.flags.update_bits(flag, value, 0);
    Ok(())
}

fn complement_carry(guest: &mut Guest, _: &Op) -> OpResult {
    let flags = &mut guest.cpu.flags;
    flags.update_bits(CARRY, !flags.get_rflags(), flags.get_undefined() & CARRY);
    Ok(())
}

fn copy_flags_to_ah(guest: &mut Guest, _: &Op) -> OpResult {
    guest.cpu.write_gpr(RAX, 2, guest.cpu.flags.get_rflags() << 8 | guest.cpu.read_gpr(RAX, 1));
    Ok(())
}

fn copy_ah_to_flags(guest: &mut Guest, op: &Op) -> OpResult {
    set_flag(guest, op, STATUS & !OVERFLOW, guest.cpu.read_gpr(RAX, 2) >> 8)
}
