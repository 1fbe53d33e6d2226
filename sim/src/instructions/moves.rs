//! Integer moves, extensions and exchanges.

use crate::cpu::{RAX, RDX, sign_extend};
use crate::guest::Guest;
use crate::op::{Handlers, Op, OpResult, OperandForm, conditional, generic, specialised};
use iced_x86::{ConditionCode, Instruction, Mnemonic::*};

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    Some(match instruction.mnemonic() {
        Mov | Movzx | Movnti => specialised!(op, move_value(false);
            [1 2 4 8] (Register, Register), [1 2 4 8] (Register, Memory), [1 4 8] (Register, Immediate),
            [1 2 4 8] (Memory, Register), [1 2 4 8] (Memory, Immediate), [4 8] (StackPointer, Register),
            [4] (Register, Register, 1), [4] (Register, Register, 2), [4] (Register, HighByte, 1),
            [4] (Register, Memory, 1), [4] (Register, Memory, 2)),
        Movsx | Movsxd => specialised!(op, move_value(true);
            [4 8] (Register, Register, 1), [4 8] (Register, Register, 2), [8] (Register, Register, 4),
            [4 8] (Register, Memory, 1), [4 8] (Register, Memory, 2), [8] (Register, Memory, 4)),
        Lea => specialised!(op, load_address();
            [4 8] (Register, Memory), [4 8] (StackPointer, Memory)),
        Cmovo | Cmovno | Cmovb | Cmovae | Cmove | Cmovne | Cmovbe | Cmova | Cmovs | Cmovns
        | Cmovp | Cmovnp | Cmovl | Cmovge | Cmovle | Cmovg => {
            conditional!(op, move_if; [4 8] (Register, Register), [4] (Register, Memory))
        }
        Seto | Setno | Setb | Setae | Sete | Setne | Setbe | Seta | Sets | Setns | Setp | Setnp
        | Setl | Setge | Setle | Setg => conditional!(op, set_if; [1] (Register, Absent)),
        Xchg => specialised!(op, exchange_operands(); [4 8] (Register, Register)),
        Bswap => specialised!(op, swap_bytes(); [4 8] (Register, Absent)),
        Cbw => generic!(sign_extend_accumulator(2)),
        Cwde => generic!(sign_extend_accumulator(4)),
        Cdqe => generic!(sign_extend_accumulator(8)),
        Cwd => generic!(sign_extend_into_rdx(2)),
        Cdq => generic!(sign_extend_into_rdx(4)),
        Cqo => generic!(sign_extend_into_rdx(8)),
        Xlatb => generic!(translate_byte()),
        _ => return None,
    })
}

#[inline(always)]
fn move_value(guest: &mut Guest, op: &Op, form: OperandForm, extend_sign: bool) -> OpResult {
    let value = guest.read_operand(op, form.get_second())?;
    let value = if extend_sign { sign_extend(value, form.get_second().size) as u64 } else { value };
    guest.write_operand(op, form.get_first(), value)
}

#[inline(always)]
fn load_address(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    guest.write_operand(op, form.get_first(), guest.get_effective_address(op))
}

/// `cmov` reads the source and writes the destination even if `condition` is false.
#[inline(always)]
fn move_if(guest: &mut Guest, op: &Op, form: OperandForm, condition: ConditionCode) -> OpResult {
    let old = guest.read_operand(op, form.get_first())?;
    let new = guest.read_operand(op, form.get_second())?;
    let value =
        std::hint::select_unpredictable(guest.cpu.flags.evaluate_condition(condition), new, old);
    guest.write_operand(op, form.get_first(), value)
}

#[inline(always)]
fn set_if(guest: &mut Guest, op: &Op, form: OperandForm, condition: ConditionCode) -> OpResult {
    guest.write_operand(op, form.get_first(), guest.cpu.flags.evaluate_condition(condition).into())
}

#[inline(always)]
fn exchange_operands(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let a = guest.read_operand(op, form.get_first())?;
    let b = guest.read_operand(op, form.get_second())?;
    guest.write_operand(op, form.get_first(), b)?;
    guest.write_operand(op, form.get_second(), a)
}

/// The manuals leave the 16-bit form undefined. Real CPUs produce zero.
#[inline(always)]
fn swap_bytes(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let swapped = guest.read_operand(op, form.get_first())?.swap_bytes();
    guest.write_operand(
        op,
        form.get_first(),
        if form.get_size() == 8 { swapped } else { swapped >> 32 },
    )
}

#[inline(always)]
fn sign_extend_accumulator(guest: &mut Guest, _: &Op, size: u8) -> OpResult {
    guest.cpu.write_gpr(RAX, size, sign_extend(guest.cpu.read_gpr(RAX, 8), size / 2) as u64);
    Ok(())
}

#[inline(always)]
fn sign_extend_into_rdx(guest: &mut Guest, _: &Op, size: u8) -> OpResult {
    guest.cpu.write_gpr(RDX, size, (sign_extend(guest.cpu.read_gpr(RAX, 8), size) >> 63) as u64);
    Ok(())
}

fn translate_byte(guest: &mut Guest, op: &Op) -> OpResult {
    let offset =
        guest.cpu.read_gpr(op.base, 8).wrapping_add(guest.cpu.read_gpr(RAX, 1)) & op.address_mask;
    let location = guest.locate_in_segment(op.segment, offset)?;
    let byte = guest.load_value(op, location, 1, false)?;
    guest.cpu.write_gpr(RAX, 1, byte as u64);
    Ok(())
}
