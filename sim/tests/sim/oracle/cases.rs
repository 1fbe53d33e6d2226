//! Generates random encodings of an instruction form, and initial states to run them in.

use super::engines::{CODE, DATA, DATA_BYTES, State};
use super::values::{perturb_low_bits, random_extended, random_integer, random_vector};
use fastrand::Rng;
use iced_x86::{
    Code, ConstantOffsets, Decoder, DecoderOptions, Instruction, MandatoryPrefix, MemorySize,
    Mnemonic, OpCodeTableKind, OpKind, Register,
};
use stackmon::{Registers, Width};

pub struct Case {
    pub instruction: Instruction,
    pub state: State,
    /// The first 8 bytes of the value that the instruction pops, or else of its last operand.
    pub operand: u64,
}

/// Generates a case of the form `code`. Returns `None` if no encoding decodes to it at `width`.
pub fn generate_case(rng: &mut Rng, code: Code, width: Width) -> Option<Case> {
    let mut bytes = (0..3000)
        .map(|_| random_encoding(rng, code, width))
        .find(|bytes| decode_instruction(bytes, width).0.code() == code)?;
    let (instruction, offsets) = decode_instruction(&bytes, width);
    let mut general = [0; 16];
    let count = if width == Width::Bits64 { 16 } else { 8 };
    let shared = random_integer(rng);
    general[..count].fill_with(|| if rng.u8(..6) == 0 { shared } else { random_integer(rng) });
    let target = random_address(rng);
    if instruction.is_string_instruction()
        || matches!(instruction.op0_kind(), OpKind::MemorySegRDI | OpKind::MemorySegEDI)
    {
        general[6] = random_address(rng);
        general[7] = target;
    }
    if instruction.is_stack_instruction() {
        general[4] = random_address(rng);
        general[5] = random_address(rng);
    }
    if instruction.op_kinds().any(|kind| kind == OpKind::Memory) && rng.u8(..24) != 0 {
        set_operand_address(&instruction, offsets, target, &mut general, &mut bytes);
    }
    let general = general.map(|value| width.truncate(value));

    let fxsave = random_fpu_image(rng, instruction.memory_size());
    let mut data = vec![0x5a; DATA_BYTES];
    for address in [general[4], general[5], general[6], target] {
        let value = if rng.u8(..8) == 0 {
            shared.into()
        } else {
            random_vector(rng, instruction.memory_size())
        };
        let contents = match instruction.mnemonic() {
            Mnemonic::Fxrstor | Mnemonic::Fxrstor64 => {
                random_fpu_image(rng, MemorySize::Unknown).to_vec()
            }
            Mnemonic::Frstor | Mnemonic::Fldenv => (0..108).map(|_| rng.u8(..)).collect(),
            _ => value.to_le_bytes().to_vec(),
        };
        let destination = data.iter_mut().skip(address.wrapping_sub(DATA.start) as usize);
        destination.zip(contents).for_each(|(slot, byte)| *slot = byte);
    }
    // Random status flags and direction, with the trap flag set.
    let registers = Registers { general, rip: CODE, rflags: rng.u64(..) & 0xcd5 | 0x302 };
    let instruction = decode_instruction(&bytes, width).0;
    let value = |register: Register| {
        if register.is_gpr() { general[register.full_register().number()] } else { 0 }
    };
    let last = instruction.op_count().saturating_sub(1);
    let read = |address: u64| {
        let byte = |offset: u64| {
            data.get(address.wrapping_add(offset).wrapping_sub(DATA.start) as usize).copied()
        };
        u64::from_le_bytes(std::array::from_fn(|offset| byte(offset as u64).unwrap_or(0)))
    };
    let operand = match instruction.op_kind(last) {
        _ if instruction.is_stack_instruction() => read(general[4]),
        OpKind::Memory => instruction
            .virtual_address(last, 0, |register, _, _| Some(value(register)))
            .map_or(0, read),
        _ => value(instruction.op_register(last)),
    };
    Some(Case {
        instruction,
        state: State { registers, fault: None, fxsave, code: bytes, data },
        operand,
    })
}

fn decode_instruction(bytes: &[u8], width: Width) -> (Instruction, ConstantOffsets) {
    let mut decoder = Decoder::with_ip(width.get_bit_count(), bytes, CODE, DecoderOptions::AMD);
    let instruction = decoder.decode();
    (instruction, decoder.get_constant_offsets(&instruction))
}

fn random_encoding(rng: &mut Rng, code: Code, width: Width) -> [u8; 16] {
    let form = code.op_code();
    let mut bytes = Vec::new();
    let repeats = form.can_use_rep_prefix() && rng.bool();
    let prefixes = [
        (rng.choice([0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65]).unwrap(), rng.u8(..24) == 0),
        (0x67, rng.u8(..if form.address_size() == 0 { 24 } else { 2 }) == 0),
        (0x66, form.operand_size() == 16 || form.mandatory_prefix() == MandatoryPrefix::P66),
        (0xf0, form.can_use_lock_prefix() && rng.u8(..8) == 0),
        (0xf3, form.mandatory_prefix() == MandatoryPrefix::PF3 || repeats),
        (
            0xf2,
            form.mandatory_prefix() == MandatoryPrefix::PF2
                || repeats && form.can_use_repne_prefix() && rng.bool(),
        ),
        (rng.u8(0x40..0x50), width == Width::Bits64 && rng.bool()),
        (0x0f, form.table() != OpCodeTableKind::Normal),
        (0x38, form.table() == OpCodeTableKind::T0F38),
        (0x3a, form.table() == OpCodeTableKind::T0F3A),
        ((form.op_code() >> 8) as u8, form.op_code_len() == 2),
    ];
    bytes.extend(prefixes.into_iter().filter_map(|(byte, is_present)| is_present.then_some(byte)));
    bytes.push(form.op_code() as u8 | if rng.u8(..4) == 0 { 0 } else { rng.u8(..8) });
    match rng.u8(..5) {
        0 => {}
        1 | 2 => bytes.push(rng.u8(0xc0..)),
        _ => bytes.push(rng.u8(..0xc0)),
    }
    bytes.extend([random_integer(rng), random_integer(rng)].map(u64::to_le_bytes).as_flattened());
    bytes[..16].try_into().unwrap()
}

/// Usually an aligned address well inside the data. Otherwise an address near a page boundary, or
/// any value.
fn random_address(rng: &mut Rng) -> u64 {
    match rng.u8(..24) {
        0 => random_integer(rng),
        1..4 => (DATA.start + rng.u64(..3) * 4096).wrapping_add_signed(rng.i64(-16..8)),
        4..6 => rng.u64(DATA),
        _ => DATA.start + 1024 + 16 * rng.u64(..256),
    }
}

/// Changes the base register, or else the displacement, so that the memory operand is at `target`.
fn set_operand_address(
    instruction: &Instruction,
    offsets: ConstantOffsets,
    target: u64,
    general: &mut [u64; 16],
    bytes: &mut [u8],
) {
    let number = |register: Register| register.is_gpr().then(|| register.full_register().number());
    let base = number(instruction.memory_base());
    let mut current = instruction.memory_displacement64();
    if let Some(index) = number(instruction.memory_index()) {
        general[index] &= if base.is_some() && instruction.memory_index() != Register::AL {
            u64::MAX
        } else {
            0xff
        };
        current = current
            .wrapping_add(general[index].wrapping_mul(instruction.memory_index_scale().into()));
    }
    let difference = target.wrapping_sub(current);
    if let Some(base) = base {
        general[base] = difference;
    } else {
        let field = &mut bytes[offsets.displacement_offset()..][..offsets.displacement_size()];
        let old = field.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        field.copy_from_slice(&old.wrapping_add(difference).to_le_bytes()[..field.len()]);
    }
}

fn random_fpu_image(rng: &mut Rng, contents: MemorySize) -> [u8; 512] {
    let masks = if rng.u8(..4) == 0 { rng.u16(..64) } else { 63 };
    // Often the default modes, for which the specialised handlers run.
    let modes = if rng.bool() { rng.u16(..) } else { 0x300 };
    let flags =
        if rng.u8(..24) == 0 { rng.u16(..64) } else { rng.u16(..64) & rng.u16(..64) & masks };
    let top = rng.u16(..8);
    let pending = if flags & !masks == 0 { 0 } else { 0x8080 };
    let mut image = [0; 512];
    image[0..2].copy_from_slice(&(modes & 0xf00 | 0x40 | masks).to_le_bytes());
    image[2..4]
        .copy_from_slice(&(rng.u16(..) & 0x4700 | top << 11 | flags | pending).to_le_bytes());
    image[4] = if rng.u8(..8) == 0 { rng.u8(..) } else { 0x7f_u8.rotate_left(top.into()) };
    let inexact = if rng.bool() { 0x20 } else { 0 };
    image[24..26].copy_from_slice(&(modes & 0xe040 | masks << 7 | flags | inexact).to_le_bytes());
    let shared = [random_extended(rng), random_vector(rng, contents)];
    for (index, slot) in image[32..416].as_chunks_mut().0.iter_mut().enumerate() {
        let is_mmx = contents.is_packed() && rng.bool();
        let value = match index {
            _ if rng.u8(..4) == 0 => perturb_low_bits(rng, shared[usize::from(index >= 8)]),
            0..8 if is_mmx => random_vector(rng, contents) & ((1 << 80) - 1),
            0..8 => random_extended(rng),
            _ => random_vector(rng, contents),
        };
        *slot = value.to_le_bytes();
    }
    image
}
