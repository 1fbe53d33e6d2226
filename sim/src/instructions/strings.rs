//! String instructions. A handler runs one iteration, and exits its block if more remain.

use super::arithmetic::AluOperation;
use crate::access::LinearAddress;
use crate::cpu::{RAX, RCX, RDI, RSI, Segment};
use crate::flags::DIRECTION;
use crate::guest::Guest;
use crate::memory::{FAST_READ, FAST_WRITE};
use crate::op::{BlockExit, Handlers, Op, OpResult, generic};
use iced_x86::{ConditionCode, Instruction, Mnemonic};
use stackmon_process::Memory;
use stackmon_process::layout::PAGE_BYTES;

#[derive(Clone, Copy, PartialEq)]
enum StringOp {
    Move,
    Store,
    Load,
    Compare,
    Scan,
}

fn classify_mnemonic(mnemonic: Mnemonic) -> Option<StringOp> {
    use Mnemonic::*;
    Some(match mnemonic {
        Movsb | Movsw | Movsd | Movsq => StringOp::Move,
        Stosb | Stosw | Stosd | Stosq => StringOp::Store,
        Lodsb | Lodsw | Lodsd | Lodsq => StringOp::Load,
        Cmpsb | Cmpsw | Cmpsd | Cmpsq => StringOp::Compare,
        Scasb | Scasw | Scasd | Scasq => StringOp::Scan,
        _ => return None,
    })
}

pub(super) fn select_handlers(instruction: &Instruction, _: &Op) -> Option<Handlers> {
    if !instruction.is_string_instruction() {
        return None;
    }
    Some(match classify_mnemonic(instruction.mnemonic())? {
        StringOp::Move => generic!(run_iteration(StringOp::Move)),
        StringOp::Store => generic!(run_iteration(StringOp::Store)),
        StringOp::Load => generic!(run_iteration(StringOp::Load)),
        StringOp::Compare => generic!(run_iteration(StringOp::Compare)),
        StringOp::Scan => generic!(run_iteration(StringOp::Scan)),
    })
}

fn locate_source(guest: &mut Guest, op: &Op) -> OpResult<LinearAddress> {
    guest.locate_in_segment(op.segment, guest.cpu.read_gpr(RSI, op.get_address_size()))
}

fn locate_destination(guest: &mut Guest, op: &Op) -> OpResult<LinearAddress> {
    guest.locate_in_segment(Segment::Es, guest.cpu.read_gpr(RDI, op.get_address_size()))
}

impl StringOp {
    fn reads_source(self) -> bool {
        matches!(self, Self::Move | Self::Load | Self::Compare)
    }
}

fn run_iteration(guest: &mut Guest, op: &Op, operation: StringOp) -> OpResult {
    let size = op.form.get_size();
    let has_rep_prefix = op.condition != ConditionCode::None;
    if has_rep_prefix && guest.cpu.read_gpr(RCX, op.get_address_size()) == 0 {
        return Ok(());
    }
    let value = if operation.reads_source() {
        locate_source(guest, op).and_then(|location| guest.load_value(op, location, size, false))?
            as u64
    } else {
        guest.cpu.read_gpr(RAX, size)
    };
    let mut continues = has_rep_prefix;
    match operation {
        StringOp::Load => guest.cpu.write_gpr(RAX, size, value),
        StringOp::Move | StringOp::Store => {
            let location = locate_destination(guest, op)?;
            guest.store_value(op, location, size, value.into(), false)?;
        }
        StringOp::Compare | StringOp::Scan => {
            let location = locate_destination(guest, op)?;
            let other = guest.load_value(op, location, size, false)? as u64;
            let flags = &mut guest.cpu.flags;
            AluOperation::Subtract.compute_result(value, other, flags).set_flags(flags, size);
            continues &= flags.evaluate_condition(op.condition);
        }
    }
    advance_registers(guest, op, operation, 1);
    if continues && guest.cpu.read_gpr(RCX, op.get_address_size()) != 0 {
        Err(BlockExit::Repeat)
    } else {
        Ok(())
    }
}

fn advance_registers(guest: &mut Guest, op: &Op, operation: StringOp, count: u64) {
    let byte_count = count * u64::from(op.form.get_size());
    let distance = if guest.cpu.flags.is_control_set(DIRECTION) {
        byte_count.wrapping_neg()
    } else {
        byte_count
    };
    let mut add = |register, amount| {
        guest.cpu.write_gpr(
            register,
            op.get_address_size(),
            guest.cpu.read_gpr(register, 8).wrapping_add(amount),
        );
    };
    if operation.reads_source() {
        add(RSI, distance);
    }
    if operation != StringOp::Load {
        add(RDI, distance);
    }
    if op.condition != ConditionCode::None {
        add(RCX, count.wrapping_neg());
    }
}

/// Runs up to `budget` iterations of a forward copy or fill in one operation, as long as they stay
/// in fast-path pages. Returns the number of iterations. The last iteration is left to the handler.
pub(crate) fn repeat_in_bulk(guest: &mut Guest, op: &Op, budget: u64) -> u64 {
    let Some(operation @ (StringOp::Move | StringOp::Store)) =
        classify_mnemonic(op.code.mnemonic())
    else {
        return 0;
    };
    let Ok(LinearAddress { address: destination, .. }) = locate_destination(guest, op) else {
        return 0;
    };
    let source = if operation == StringOp::Move {
        locate_source(guest, op).map_or(0, |location| location.address)
    } else {
        destination
    };
    let size = u64::from(op.form.get_size());
    let max_bytes = PAGE_BYTES - (destination % PAGE_BYTES).max(source % PAGE_BYTES);
    // An overlapping copy must not read bytes that this operation writes.
    let max_bytes =
        if destination > source { max_bytes.min(destination - source) } else { max_bytes };
    let count =
        budget.min(max_bytes / size).min(guest.cpu.read_gpr(RCX, op.get_address_size()) - 1);
    let byte_count = count * size;
    if count == 0
        || op.get_address_size() == 2
        || guest.cpu.flags.is_control_set(DIRECTION)
        || !guest.memory.is_access_allowed(source, byte_count, FAST_READ)
        || !guest.memory.is_access_allowed(destination, byte_count, FAST_WRITE)
    {
        return 0;
    }
    if operation == StringOp::Move {
        guest.memory.copy_fast(source..source + byte_count, destination);
    } else {
        let pattern = guest.cpu.read_gpr(RAX, 8).to_le_bytes();
        let filled = guest.memory.get_bytes_mut(destination..destination + byte_count);
        let pattern = &pattern[..size as usize];
        if pattern.iter().all(|&byte| byte == pattern[0]) {
            filled.fill(pattern[0]);
        } else {
            filled.iter_mut().zip(pattern.iter().cycle()).for_each(|(slot, byte)| *slot = *byte);
        }
    }
    guest.record_write(op.rip(), destination..destination + byte_count);
    advance_registers(guest, op, operation, count);
    count
}
