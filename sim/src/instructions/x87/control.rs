//! Control and status words, and saving and restoring the x87 and SSE state.

use crate::access::LinearAddress;
use crate::float::{Class, Format};
use crate::fpu::{EXCEPTIONS, Fpu, MXCSR_MASK};
use crate::guest::Guest;
use crate::instructions::vector::get_aligned_address;
use crate::op::{Handlers, Op, OpResult, generic};
use iced_x86::{Instruction, Mnemonic::*};
use stackmon::{Exception, Width};

const REGISTER_BYTES: usize = 10;
const ENVIRONMENT_FIELDS: usize = 7;

pub(super) fn select_handlers(instruction: &Instruction, _: &Op) -> Option<Handlers> {
    Some(match instruction.mnemonic() {
        Wait | Fnop => generic!(execute_wait()),
        Fninit => generic!(modify_fpu(reset_x87)),
        Fnclex => generic!(modify_fpu(|fpu| fpu.status &= !0xff)),
        // These had an effect only on the 8087 or the 287.
        Fneni | Fndisi | Fnsetpm => generic!(modify_fpu(|_| {})),
        Fnstcw => generic!(store_word(|fpu| fpu.control.into())),
        Fnstsw => generic!(store_word(|fpu| fpu.get_status_word().into())),
        Stmxcsr => generic!(store_word(|fpu| fpu.mxcsr.into())),
        Fldcw => generic!(load_control_word()),
        Ldmxcsr => generic!(load_mxcsr()),
        Fnstenv => generic!(save_state(0)),
        Fnsave => generic!(save_state(8)),
        Fldenv => generic!(restore_state(0)),
        Frstor => generic!(restore_state(8)),
        Fxsave | Fxsave64 => generic!(save_image()),
        Fxrstor | Fxrstor64 => generic!(restore_image()),
        _ => return None,
    })
}

fn execute_wait(guest: &mut Guest, _: &Op) -> OpResult {
    guest.deliver_x87_exception()
}

fn modify_fpu(guest: &mut Guest, _: &Op, modify: fn(&mut Fpu)) -> OpResult {
    modify(&mut guest.cpu.fpu);
    Ok(())
}

fn reset_x87(fpu: &mut Fpu) {
    *fpu = Fpu { xmm: fpu.xmm, x87: fpu.x87, mxcsr: fpu.mxcsr, ..Fpu::default() };
}

#[inline(always)]
fn store_word(guest: &mut Guest, op: &Op, word: fn(&Fpu) -> u64) -> OpResult {
    guest.write_operand(op, op.form.get_first(), word(&guest.cpu.fpu))
}

fn load_control_word(guest: &mut Guest, op: &Op) -> OpResult {
    guest.deliver_x87_exception()?;
    let word = guest.read_operand(op, op.form.get_first())?;
    guest.cpu.fpu.set_control_word(word as u16);
    Ok(())
}

fn validate_mxcsr(guest: &mut Guest, value: u32) -> OpResult<u32> {
    if value & !MXCSR_MASK == 0 {
        Ok(value)
    } else {
        Err(guest.raise_exception(Exception::GENERAL_PROTECTION))
    }
}

fn load_mxcsr(guest: &mut Guest, op: &Op) -> OpResult {
    let value = guest.read_operand(op, op.form.get_first())?;
    guest.cpu.fpu.mxcsr = validate_mxcsr(guest, value as u32)?;
    Ok(())
}

/// Two bits for each physical register: valid, zero, special or empty.
fn get_tag_word(fpu: &Fpu) -> u32 {
    let tag = |physical: usize| match Format::EXTENDED.unpack_bits(fpu.x87[physical]) {
        _ if fpu.occupied >> physical & 1 == 0 => 3,
        real if real.class == Class::Zero => 1,
        real if real.class == Class::Finite && !real.is_denormal => 0,
        _ => 2,
    };
    (0..8).map(|physical| tag(physical) << (2 * physical)).sum()
}

/// The size of each environment field: 2 or 4 bytes, depending on the operand size.
fn get_field_bytes(op: &Op, register_count: u8) -> usize {
    (usize::from(op.form.get_size()) - REGISTER_BYTES * usize::from(register_count))
        / ENVIRONMENT_FIELDS
}

/// Stores the environment and the top `register_count` registers. The selectors and the opcode are
/// stored as 0.
fn save_state(guest: &mut Guest, op: &Op, register_count: u8) -> OpResult {
    const RESERVED: u32 = 0xffff_0000;
    let fpu = &guest.cpu.fpu;
    let fields: [u32; ENVIRONMENT_FIELDS] = [
        RESERVED | u32::from(fpu.control),
        RESERVED | u32::from(fpu.get_status_word()),
        RESERVED | get_tag_word(fpu),
        fpu.last_instruction,
        0,
        fpu.last_operand,
        RESERVED,
    ];
    let fields = fields.iter().flat_map(|field| {
        field.to_le_bytes().into_iter().take(get_field_bytes(op, register_count))
    });
    let values = (0..register_count).map(|index| fpu.x87[fpu.to_physical(index)].to_le_bytes());
    let bytes: Vec<u8> =
        fields.chain(values.flat_map(|bytes| bytes.into_iter().take(REGISTER_BYTES))).collect();
    let location = guest.locate_operand(op, op.form.get_first())?;
    guest.store_bytes(op, location, &bytes)?;
    guest.record_inexact(op);
    match register_count {
        0 => guest.cpu.fpu.control |= EXCEPTIONS,
        _ => reset_x87(&mut guest.cpu.fpu),
    }
    Ok(())
}

fn restore_state(guest: &mut Guest, op: &Op, register_count: u8) -> OpResult {
    guest.deliver_x87_exception()?;
    let location = guest.locate_operand(op, op.form.get_first())?;
    let bytes = guest.load_bytes(op, location, op.form.get_size().into())?.to_vec();
    let parse_little_endian =
        |bytes: &[u8]| bytes.iter().rev().fold(0, |value, &byte| value << 8 | u128::from(byte));
    let size = get_field_bytes(op, register_count);
    let field = |index: usize| parse_little_endian(&bytes[index * size..][..size]) as u32;
    let fpu = &mut guest.cpu.fpu;
    fpu.set_control_word(field(0) as u16);
    fpu.set_status_word(field(1) as u16);
    fpu.occupied =
        (0..8).map(|physical| u8::from(field(2) >> (2 * physical) & 3 != 3) << physical).sum();
    fpu.last_instruction = field(3);
    fpu.last_operand = field(5);
    for (index, value) in (0..).zip(bytes[ENVIRONMENT_FIELDS * size..].chunks(REGISTER_BYTES)) {
        fpu.x87[fpu.to_physical(index)] = parse_little_endian(value);
    }
    Ok(())
}

/// The address of the `fxsave` image, and the number of its bytes that the current mode uses.
fn locate_image(guest: &mut Guest, op: &Op) -> OpResult<(LinearAddress, usize)> {
    let xmm_count = if guest.cpu.width == Width::Bits64 { 16 } else { 8 };
    Ok((get_aligned_address(guest, op, op.form.get_first())?, Fpu::get_image_size(xmm_count)))
}

fn save_image(guest: &mut Guest, op: &Op) -> OpResult {
    let (location, length) = locate_image(guest, op)?;
    guest.store_bytes(op, location, &guest.cpu.fpu.to_image()[..length])?;
    guest.record_inexact(op);
    Ok(())
}

fn restore_image(guest: &mut Guest, op: &Op) -> OpResult {
    let (location, length) = locate_image(guest, op)?;
    let image = guest.load_bytes(op, location, length as u64)?.to_vec();
    validate_mxcsr(guest, u32::from_le_bytes([image[24], image[25], image[26], image[27]]))?;
    guest.cpu.fpu.restore_image(&image);
    Ok(())
}
