//! Jumps, calls and returns.

use super::stack::{offset_pointer, push_value};
use crate::access::{LinearAddress, is_canonical};
use crate::cpu::{RCX, RSP};
use crate::guest::Guest;
use crate::op::{
    BlockExit, Handlers, Op, OpResult, OperandForm, OperandKind, conditional, generic, specialised,
};
use crate::{Call, DamagedReturn};
use iced_x86::{Code, ConditionCode, Instruction};
use stackmon::Exception;
use stackmon_process::Memory;

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    let code = instruction.code();
    macro_rules! any_target {
        ($function:ident) => {
            specialised!(op, $function();
                [4 8] (Immediate, Absent), [4 8] (Register, Absent), [4 8] (Memory, Absent))
        };
    }
    Some(if code.is_jcc_short_or_near() {
        conditional!(op, jump_if; [4 8] (Immediate, Absent))
    } else if code.is_jmp_short_or_near() || code.is_jmp_near_indirect() {
        any_target!(execute_jump)
    } else if code.is_call_near() || code.is_call_near_indirect() {
        any_target!(execute_call)
    } else if matches!(code, Code::Retnw | Code::Retnd | Code::Retnq) {
        specialised!(op, execute_return(); [4 8] (Absent, Absent))
    } else if matches!(code, Code::Retnw_imm16 | Code::Retnd_imm16 | Code::Retnq_imm16) {
        specialised!(op, execute_return();)
    } else if code.is_loop() || code.is_loopcc() {
        generic!(execute_loop())
    } else if code.is_jcx_short() {
        generic!(jump_if_counter_zero())
    } else {
        return None;
    })
}

/// A branch to a non-canonical address faults before it has any effect.
#[inline(always)]
fn check_target(guest: &mut Guest, target: u64) -> OpResult<u64> {
    if is_canonical(target) {
        Ok(target)
    } else {
        Err(guest.raise_exception(Exception::GENERAL_PROTECTION))
    }
}

#[inline(always)]
fn read_target(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult<u64> {
    if form.get_first().kind == OperandKind::Immediate {
        return Ok(op.immediate);
    }
    let target = guest.read_operand(op, form.get_first())?;
    check_target(guest, target)
}

#[inline(always)]
fn jump_to(guest: &mut Guest, target: u64) -> OpResult {
    guest.cpu.rip = target;
    Err(BlockExit::Jump)
}

#[inline(always)]
fn execute_jump(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let target = read_target(guest, op, form)?;
    jump_to(guest, target)
}

#[inline(always)]
fn jump_if(guest: &mut Guest, op: &Op, _: OperandForm, condition: ConditionCode) -> OpResult {
    if guest.cpu.flags.evaluate_condition(condition) {
        jump_to(guest, op.immediate)
    } else {
        Ok(())
    }
}

/// The size of the counter: the address size selects cx, ecx or rcx.
fn get_counter_size(op: &Op) -> u8 {
    (op.code.op_code().address_size() / 8) as u8
}

fn execute_loop(guest: &mut Guest, op: &Op) -> OpResult {
    let size = get_counter_size(op);
    let count = guest.cpu.read_gpr(RCX, size).wrapping_sub(1);
    guest.cpu.write_gpr(RCX, size, count);
    if count == 0 { Ok(()) } else { jump_if(guest, op, op.form, op.condition) }
}

fn jump_if_counter_zero(guest: &mut Guest, op: &Op) -> OpResult {
    if guest.cpu.read_gpr(RCX, get_counter_size(op)) == 0 {
        jump_to(guest, op.immediate)
    } else {
        Ok(())
    }
}

#[inline(always)]
fn execute_call(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let target = read_target(guest, op, form)?;
    if form.is_fast && !guest.stack.has_capacity() {
        return Err(BlockExit::SlowPath);
    }
    let return_address = op.get_next_rip();
    let frame_pointer = guest.cpu.rbp();
    let slot = push_value(guest, op, form.get_size(), return_address, form.is_fast)?;
    let call = Call { return_address, slot, target, frame_pointer };
    if form.is_fast {
        guest.stack.push_within_capacity(call)
    } else {
        guest.stack.push(call)
    }
    jump_to(guest, target)
}

#[inline(always)]
fn execute_return(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult {
    let size = form.get_size();
    let slot = guest.cpu.rsp();
    let target = guest.load_value(op, LinearAddress::new_stack(slot), size, form.is_fast)? as u64;
    let matches_call =
        |call: Call| call.return_address == target && call.frame_pointer == guest.cpu.rbp();
    let is_intact = guest.stack.get_call_at(slot).map(matches_call);
    if form.is_fast {
        if is_intact != Some(true) || guest.stack.try_fast_pop().is_none() {
            return Err(BlockExit::SlowPath);
        }
        guest.cpu.write_gpr(RSP, 8, offset_pointer(guest, slot, size, size.into()));
    } else {
        if is_intact == Some(false) {
            record_corrupted_return(guest, op, target);
        }
        check_target(guest, target)?;
        guest.returned_without_call |= is_intact.is_none() && !is_deliberate(guest, op, target);
        guest.set_rsp(
            op,
            offset_pointer(guest, slot, size, i64::from(size) + op.immediate as i64),
            false,
        )?;
    }
    jump_to(guest, target)
}

#[cold]
fn record_corrupted_return(guest: &mut Guest, op: &Op, target: u64) {
    if guest.damaged_return.is_none() && !is_deliberate(guest, op, target) {
        guest.damaged_return = Some(DamagedReturn {
            rip: op.rip(),
            instructions: guest.count_instructions_before(op),
            return_address: target,
            frame_pointer: guest.cpu.rbp(),
            calls: guest.stack.calls().clone(),
        });
    }
}

/// Whether this `ret` ends an idiom in which a compiler or library deliberately changes the return
/// address or rbp.
fn is_deliberate(guest: &Guest, op: &Op, target: u64) -> bool {
    let preceding_bytes =
        |length| guest.memory.get_readable_bytes(op.rip().wrapping_sub(length), length);
    let callee = guest
        .stack
        .calls()
        .last()
        .and_then(|call| preceding_bytes(op.rip().checked_sub(call.target)?));
    // `mov esp, ecx` or `mov rsp, rcx` ends `__builtin_eh_return`, which returns into another
    // frame.
    let is_eh_return = matches!(preceding_bytes(2), Some([0x89, 0xcc]))
        && guest.cpu.read_gpr(RCX, 8) == guest.cpu.rsp();
    // The body of a retpoline is a single `mov [rsp], reg`.
    let is_retpoline = matches!(callee, Some([0x89, _, 0x24] | [0x48 | 0x4c, 0x89, _, 0x24]));
    // The body of `__x86.get_pc_thunk.bp` is a single `mov ebp, [esp]`.
    let is_pc_thunk = matches!(callee, Some([0x8b, 0x2c, 0x24])) && guest.cpu.rbp() == target;
    is_eh_return
        || is_retpoline
        || is_pc_thunk
        || guest.stack.completes_nonlocal_exit(guest.cpu.rsp())
}
