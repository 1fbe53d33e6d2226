//! Pushes, pops and frames.

use crate::access::LinearAddress;
use crate::cpu::{RBP, RSP};
use crate::flags::{DIRECTION, STATUS, TRAP};
use crate::guest::Guest;
use crate::op::{Handlers, Op, OpResult, OperandForm, OperandKind, generic, specialised};
use iced_x86::{Code, Instruction, Mnemonic::*};

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    Some(match instruction.mnemonic() {
        Push if op.form.get_first().kind == OperandKind::Selector => generic!(push_selector()),
        Pop if op.form.get_first().kind == OperandKind::Selector => generic!(pop_selector()),
        Push => specialised!(op, push_operand();
            [4 8] (Register, Absent), [4 8] (Immediate, Absent), [4 8] (Memory, Absent)),
        Pop if op.form.get_first().is_memory() => generic!(pop_to_memory()),
        Pop => specialised!(op, pop_operand(); [4 8] (Register, Absent)),
        Leave if op.code == Code::Leavew => generic!(leave_frame_16_bit()),
        Leave => specialised!(op, leave_frame(); [4 8] (Absent, Absent)),
        Enter if op.code != Code::Enterw_imm16_imm8 => generic!(enter_frame()),
        Pushf => generic!(push_flags(2)),
        Pushfd => generic!(push_flags(4)),
        Pushfq => generic!(push_flags(8)),
        Popf => generic!(pop_flags(2)),
        Popfd => generic!(pop_flags(4)),
        Popfq => generic!(pop_flags(8)),
        Pusha => generic!(push_all(2)),
        Pushad => generic!(push_all(4)),
        Popa => generic!(pop_all(2)),
        Popad => generic!(pop_all(4)),
        _ => return None,
    })
}

/// `pointer` plus `bytes`, wrapped to the address width. A `slot_size` of 4 or 8 implies that
/// width.
#[inline(always)]
pub(super) fn offset_pointer(guest: &Guest, pointer: u64, slot_size: u8, bytes: i64) -> u64 {
    let sum = pointer.wrapping_add_signed(bytes);
    match slot_size {
        8 => sum,
        4 => sum & 0xffff_ffff,
        _ => guest.cpu.width.truncate(sum),
    }
}

/// Pushes the low `size` bytes of `value`, and returns the new rsp.
#[inline(always)]
pub(super) fn push_value(
    guest: &mut Guest,
    op: &Op,
    size: u8,
    value: u64,
    is_fast: bool,
) -> OpResult<u64> {
    let rsp = offset_pointer(guest, guest.cpu.rsp(), size, -i64::from(size));
    // The store updates the peak.
    guest.store_value(op, LinearAddress::new_stack(rsp), size, value.into(), is_fast)?;
    guest.cpu.write_gpr(RSP, 8, rsp);
    Ok(rsp)
}

/// Returns the value at the address `top`, and the rsp after popping it.
#[inline(always)]
fn peek_value(
    guest: &mut Guest,
    op: &Op,
    top: u64,
    size: u8,
    is_fast: bool,
) -> OpResult<(u64, u64)> {
    let value = guest.load_value(op, LinearAddress::new_stack(top), size, is_fast)?;
    Ok((value as u64, offset_pointer(guest, top, size, size.into())))
}

#[inline(always)]
fn push_operand(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let value = guest.read_operand(op, form.get_first())?;
    push_value(guest, op, form.get_size(), value, form.is_fast).map(drop)
}

#[inline(always)]
fn pop_operand(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let (value, rsp) = peek_value(guest, op, guest.cpu.rsp(), form.get_size(), form.is_fast)?;
    guest.set_rsp(op, rsp, form.is_fast)?;
    guest.write_operand(op, form.get_first(), value)
}

fn pop_to_memory(guest: &mut Guest, op: &Op) -> OpResult {
    let size = op.form.get_size();
    let (value, rsp) = peek_value(guest, op, guest.cpu.rsp(), size, false)?;
    // An rsp-relative address uses the value of rsp after the pop.
    let rsp_delta = if op.base == RSP { size.into() } else { 0 };
    let adjusted_op = Op { displacement: op.displacement.wrapping_add(rsp_delta), ..*op };
    guest.write_operand(&adjusted_op, op.form.get_first(), value)?;
    guest.set_rsp(op, rsp, false)
}

fn get_selector_slot_size(guest: &Guest, op: &Op) -> u8 {
    if op.code.op_code().operand_size() == 16 { 2 } else { guest.cpu.width.get_byte_count() as u8 }
}

fn push_selector(guest: &mut Guest, op: &Op) -> OpResult {
    let selector = guest.read_operand(op, op.form.get_first())?;
    push_value(guest, op, get_selector_slot_size(guest, op), selector, false).map(drop)
}

fn pop_selector(guest: &mut Guest, op: &Op) -> OpResult {
    let (selector, rsp) =
        peek_value(guest, op, guest.cpu.rsp(), get_selector_slot_size(guest, op), false)?;
    guest.write_operand(op, op.form.get_first(), selector)?;
    guest.set_rsp(op, rsp, false)
}

#[inline(always)]
fn leave_frame(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let frame = guest.cpu.rbp();
    let (saved, rsp) = peek_value(guest, op, frame, form.get_size(), form.is_fast)?;
    guest.set_rsp(op, rsp, form.is_fast)?;
    guest.cpu.write_gpr(RBP, form.get_size(), saved);
    Ok(())
}

fn leave_frame_16_bit(guest: &mut Guest, op: &Op) -> OpResult {
    leave_frame(guest, op, OperandForm { sizes: [2, 2], ..op.form })
}

fn enter_frame(guest: &mut Guest, op: &Op) -> OpResult {
    let size = op.form.get_size();
    let local_bytes = op.immediate as u16;
    let level = (op.immediate >> 16) as i64 % 32;
    let rsp = guest.cpu.rsp();
    let rbp = guest.cpu.rbp();
    let slot_below = |guest: &Guest, pointer, slots: i64| {
        LinearAddress::new_stack(offset_pointer(guest, pointer, size, -slots * i64::from(size)))
    };
    let frame = slot_below(guest, rsp, 1).address;
    for slot in 0..=level {
        let value = match slot {
            0 => rbp.into(),
            _ if slot == level => frame.into(),
            _ => guest.load_value(op, slot_below(guest, rbp, slot), size, false)?,
        };
        guest.store_value(op, slot_below(guest, frame, slot), size, value, false)?;
    }
    let rsp = offset_pointer(
        guest,
        slot_below(guest, frame, level).address,
        size,
        -i64::from(local_bytes),
    );
    guest.stack.record_access(rsp, op.rip());
    guest.check_write(op, LinearAddress::new_stack(rsp), size.into())?;
    guest.cpu.write_gpr(RBP, size, frame);
    guest.set_rsp(op, rsp, false)
}

fn push_flags(guest: &mut Guest, op: &Op, size: u8) -> OpResult {
    push_value(guest, op, size, guest.cpu.flags.get_rflags(), false).map(drop)
}

fn pop_flags(guest: &mut Guest, op: &Op, size: u8) -> OpResult {
    const INTERRUPTS_AND_IOPL: u64 = 0x3200;
    const NESTED_TASK: u64 = 1 << 14;
    const ALIGNMENT_CHECK: u64 = 1 << 18;
    const HAS_CPUID: u64 = 1 << 21;
    const WRITABLE: u64 = STATUS | TRAP | DIRECTION | NESTED_TASK | ALIGNMENT_CHECK | HAS_CPUID;

    let (bits, rsp) = peek_value(guest, op, guest.cpu.rsp(), size, false)?;
    let popped_mask = crate::cpu::get_mask(size);
    let changed = (bits ^ guest.cpu.flags.get_rflags()) & popped_mask;
    guest.is_privileged |= changed & (INTERRUPTS_AND_IOPL | TRAP | ALIGNMENT_CHECK) != 0;
    if changed & bits & TRAP != 0 {
        guest.trap_after = Some(guest.count_instructions_before(op) + 2);
        guest.exit_requested = true;
    }
    guest.cpu.flags.update_bits(WRITABLE & popped_mask, bits, 0);
    guest.set_rsp(op, rsp, false)
}

fn push_all(guest: &mut Guest, op: &Op, size: u8) -> OpResult {
    let mut top = guest.cpu.rsp();
    for register in 0..8 {
        top = offset_pointer(guest, top, size, -i64::from(size));
        guest.store_value(
            op,
            LinearAddress::new_stack(top),
            size,
            guest.cpu.read_gpr(register, size).into(),
            false,
        )?;
    }
    guest.set_rsp(op, top, false)
}

fn pop_all(guest: &mut Guest, op: &Op, size: u8) -> OpResult {
    let mut values = [0; 8];
    let mut top = guest.cpu.rsp();
    for value in values.iter_mut().rev() {
        (*value, top) = peek_value(guest, op, top, size, false)?;
    }
    (0..).zip(values).for_each(|(register, value)| guest.cpu.write_gpr(register, size, value));
    guest.set_rsp(op, top, false)
}
