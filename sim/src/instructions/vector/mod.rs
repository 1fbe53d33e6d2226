//! MMX, SSE and SSE2. A register is a `u128` with lane 0 in its low bits.

mod float_lanes;
mod floats;
mod integers;
mod lanes;
mod moves;

use crate::access::LinearAddress;
use crate::guest::Guest;
use crate::op::{Handlers, Op, OpResult, Operand, OperandForm, OperandKind};
use iced_x86::Instruction;
use stackmon::Exception;

/// An MMX write sets the exponent of the x87 register under it.
const MMX_EXPONENT: u128 = 0xffff << 64;

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    [moves::select_handlers, floats::select_handlers, integers::select_handlers]
        .into_iter()
        .find_map(|select_handlers| select_handlers(instruction, op))
}

/// The source operands of an instruction.
#[derive(Clone, Copy)]
struct Inputs {
    /// The destination's old value, if it is a vector register.
    a: u128,
    b: u128,
    /// The size of the vector: 8 for MMX, and otherwise 16.
    bytes: u32,
    immediate: u32,
}

/// Sets the first operand to `function` of both operands.
#[inline(always)]
fn combine_operands(
    guest: &mut Guest,
    op: &Op,
    form: OperandForm,
    function: impl Fn(Inputs) -> u128,
) -> OpResult {
    let inputs = read_inputs(guest, op, form)?;
    write_result(guest, op, form, function(inputs))
}

/// [`combine_operands`] for the less common instructions, which share one generic copy of it.
#[inline(never)]
fn combine_generic(guest: &mut Guest, op: &Op, function: fn(Inputs) -> u128) -> OpResult {
    combine_operands(guest, op, OperandForm { is_fast: false, ..op.form }, function)
}

#[inline(always)]
fn uses_mmx(form: OperandForm) -> bool {
    form.kinds[0] == OperandKind::Mmx || form.kinds[1] == OperandKind::Mmx
}

#[inline(always)]
fn read_inputs(guest: &mut Guest, op: &Op, form: OperandForm) -> OpResult<Inputs> {
    if uses_mmx(form) {
        guest.deliver_x87_exception()?;
    }
    let a = read_vector(guest, form.get_first().kind, op.registers[0]).unwrap_or(0);
    let second = form.get_second();
    let b = match read_vector(guest, second.kind, op.registers[1]) {
        Some(value) => value,
        None if second.is_memory() => {
            let location = get_aligned_address(guest, op, second)?;
            guest.load_value(op, location, second.size, form.is_fast)?
        }
        None if second.kind == OperandKind::Immediate => op.immediate.into(),
        None => guest.read_operand(op, second)?.into(),
    };
    Ok(Inputs { a, b, bytes: if uses_mmx(form) { 8 } else { 16 }, immediate: op.immediate as u32 })
}

#[inline(always)]
fn write_result(guest: &mut Guest, op: &Op, form: OperandForm, value: u128) -> OpResult {
    let first = form.get_first();
    let number = usize::from(op.registers[0]);
    match first.kind {
        OperandKind::Xmm => guest.cpu.fpu.xmm[number & 15] = value,
        OperandKind::Mmx => guest.cpu.fpu.x87[number & 7] = MMX_EXPONENT | u128::from(value as u64),
        OperandKind::Memory | OperandKind::Segmented => {
            let location = get_aligned_address(guest, op, first)?;
            guest.store_value(op, location, first.size, value, form.is_fast)?;
        }
        _ => guest.write_operand(op, first, value as u64)?,
    }
    if uses_mmx(form) {
        enter_mmx(guest);
    }
    Ok(())
}

#[inline(always)]
fn enter_mmx(guest: &mut Guest) {
    guest.cpu.fpu.top = 0;
    guest.cpu.fpu.occupied = 0xff;
}

#[inline(always)]
fn read_vector(guest: &Guest, kind: OperandKind, number: u8) -> Option<u128> {
    match kind {
        OperandKind::Xmm => Some(guest.cpu.fpu.xmm[usize::from(number & 15)]),
        OperandKind::Mmx => Some((guest.cpu.fpu.x87[usize::from(number & 7)] as u64).into()),
        _ => None,
    }
}

#[inline(always)]
pub(super) fn get_aligned_address(
    guest: &mut Guest,
    op: &Op,
    operand: Operand,
) -> OpResult<LinearAddress> {
    let location = guest.locate_operand(op, operand)?;
    match location.address as u8 & op.alignment_mask {
        0 => Ok(location),
        _ => Err(guest.raise_exception(Exception::GENERAL_PROTECTION)),
    }
}
