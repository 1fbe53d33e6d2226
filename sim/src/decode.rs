//! Decodes guest code into ops.

use crate::cpu::{Segment, ZERO_REGISTER, get_mask};
use crate::guest::Guest;
use crate::instructions;
use crate::memory::EXECUTE;
use crate::op::{Op, OpResult, OperandForm, OperandKind};
use crate::{Error, GuestMemory};
use iced_x86::{
    CodeSize, ConditionCode, Decoder, DecoderError, DecoderOptions, Formatter, Instruction,
    IntelFormatter, Mnemonic, OpKind, Register,
};
use stackmon::{Exception, Width};
use stackmon_process::Memory;

const MAX_INSTRUCTION_BYTES: u64 = 15;
/// The emulated CPU is an AMD without BMI1 or ABM, so `tzcnt` and `lzcnt` are `bsf` and `bsr`.
const DECODER_OPTIONS: u32 =
    DecoderOptions::AMD | DecoderOptions::NO_MPFX_0FBC | DecoderOptions::NO_MPFX_0FBD;

/// Why no instruction could be fetched.
pub(crate) enum FetchError {
    /// The instruction includes the byte at this address, which is not executable.
    NotExecutable(u64),
    Invalid,
}

pub(crate) fn fetch_instruction(
    memory: &GuestMemory,
    width: Width,
    rip: u64,
) -> Result<Instruction, FetchError> {
    let denied_address = memory.find_denied_address(rip, MAX_INSTRUCTION_BYTES, EXECUTE);
    if denied_address == Some(rip) {
        return Err(FetchError::NotExecutable(rip));
    }
    let bytes = memory.get_bytes(rip..denied_address.unwrap_or(rip + MAX_INSTRUCTION_BYTES));
    let mut decoder = Decoder::with_ip(width.get_bit_count(), bytes, rip, DECODER_OPTIONS);
    let instruction = decoder.decode();
    match (decoder.last_error(), denied_address) {
        (DecoderError::None, _) => Ok(instruction),
        (DecoderError::NoMoreBytes, Some(address)) => Err(FetchError::NotExecutable(address)),
        _ => Err(FetchError::Invalid),
    }
}

impl Guest {
    /// The instruction at rip, or the fault that fetching it raises.
    pub fn fetch_instruction(&mut self) -> OpResult<Instruction> {
        fetch_instruction(&self.memory, self.cpu.width, self.cpu.rip).map_err(|error| match error {
            FetchError::NotExecutable(address) => self.raise_page_fault(address),
            FetchError::Invalid => self.raise_exception(Exception::INVALID_OPCODE),
        })
    }
}

/// The error for an `instruction` that the sim does not implement.
pub(crate) fn create_unsupported_error(instruction: &Instruction) -> Error {
    let mut formatter = IntelFormatter::new();
    formatter.options_mut().set_hex_prefix("0x");
    formatter.options_mut().set_hex_suffix("");
    formatter.options_mut().set_uppercase_hex(false);
    formatter.options_mut().set_space_after_operand_separator(true);
    let mut text = String::new();
    formatter.format(instruction, &mut text);
    let feature = instructions::find_missing_feature(instruction);
    Error::Unsupported { address: instruction.ip(), text, feature }
}

/// Resolves the operands of `instruction` and selects its handlers. `position` is its index in its
/// block.
pub(crate) fn build_op(instruction: &Instruction, position: u8) -> Op {
    let [first, second] = [0, 1].map(|index| decode_operand(instruction, index));
    let size = first.size.or(second.size).unwrap_or_else(|| get_implied_size(instruction));
    let register_or_zero = |register: Register| {
        if register.is_gpr() { register.full_register().number() as u8 } else { ZERO_REGISTER }
    };
    let handlers = instructions::get_unsupported_handlers();
    let mut op = Op {
        handler: handlers.handler,
        generic_handler: handlers.generic_handler,
        immediate: decode_immediate(instruction),
        displacement: instruction.memory_displacement64(),
        address_mask: get_mask(decode_address_size(instruction)),
        address: instruction.ip32(),
        length: instruction.len() as u8,
        position,
        code: instruction.code(),
        form: OperandForm {
            kinds: [first.kind, second.kind],
            sizes: [size, second.size.unwrap_or(size)],
            is_fast: false,
        },
        registers: [first.register, second.register],
        base: register_or_zero(instruction.memory_base()),
        index: register_or_zero(instruction.memory_index()),
        scale: instruction.memory_index_scale() as u8,
        segment: decode_segment(instruction),
        alignment_mask: if needs_alignment(instruction) { 15 } else { 0 },
        condition: decode_condition(instruction),
    };
    let handlers = instructions::select_handlers(instruction, &op).unwrap_or(handlers);
    op.handler = handlers.handler;
    op.generic_handler = handlers.generic_handler;
    op
}

struct DecodedOperand {
    kind: OperandKind,
    register: u8,
    size: Option<u8>,
}

fn decode_operand(instruction: &Instruction, index: u32) -> DecodedOperand {
    let unsized_operand = |kind| DecodedOperand { kind, register: 0, size: None };
    if index >= instruction.op_count() {
        return unsized_operand(OperandKind::Absent);
    }
    match instruction.op_kind(index) {
        OpKind::Register => {
            let is_exchange = matches!(instruction.mnemonic(), Mnemonic::Xchg | Mnemonic::Xadd);
            decode_register(instruction.op_register(index), index == 0 || is_exchange)
        }
        kind if kind == OpKind::Memory || get_string_address_size(kind).is_some() => {
            let is_flat = matches!(decode_segment(instruction), Segment::Ds | Segment::Ss);
            let size = match instruction.mnemonic() {
                // AMD reads four bytes even for a 16-bit destination.
                Mnemonic::Movsxd => Some(4),
                _ => u8::try_from(instruction.memory_size().size()).ok().filter(|&size| size > 0),
            };
            DecodedOperand {
                kind: if is_flat { OperandKind::Memory } else { OperandKind::Segmented },
                register: 0,
                size,
            }
        }
        _ => unsized_operand(OperandKind::Immediate),
    }
}

fn decode_register(register: Register, may_be_written: bool) -> DecodedOperand {
    let kind = match register {
        Register::AH | Register::CH | Register::DH | Register::BH => OperandKind::HighByte,
        _ if register.full_register() == Register::RSP && may_be_written => {
            OperandKind::StackPointer
        }
        _ if register.is_segment_register() => OperandKind::Selector,
        _ if register.is_xmm() => OperandKind::Xmm,
        _ if register.is_mm() => OperandKind::Mmx,
        _ if register.is_st() => OperandKind::X87,
        _ => OperandKind::Register,
    };
    let number = register.full_register().number() as u8;
    DecodedOperand { kind, register: number, size: u8::try_from(register.size()).ok() }
}

/// The operand size of an instruction that has no register or memory operand.
fn get_implied_size(instruction: &Instruction) -> u8 {
    let rsp_delta = instruction.stack_pointer_increment().unsigned_abs();
    match instruction.mnemonic() {
        Mnemonic::Push | Mnemonic::Call => rsp_delta as u8,
        Mnemonic::Ret => (rsp_delta - decode_immediate(instruction) as u32) as u8,
        _ => get_word_size(instruction),
    }
}

fn get_word_size(instruction: &Instruction) -> u8 {
    if instruction.code_size() == CodeSize::Code64 { 8 } else { 4 }
}

fn decode_immediate(instruction: &Instruction) -> u64 {
    match instruction.op0_kind() {
        OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64 => {
            instruction.near_branch_target()
        }
        _ if instruction.mnemonic() == Mnemonic::Enter => {
            u64::from(instruction.immediate16()) | u64::from(instruction.immediate8_2nd()) << 16
        }
        // `Op` has no field for a third register, so `immediate` holds it.
        _ if matches!(instruction.mnemonic(), Mnemonic::Maskmovq | Mnemonic::Maskmovdqu) => {
            instruction.op2_register().number() as u64
        }
        _ => (0..instruction.op_count())
            .find_map(|index| instruction.try_immediate(index).ok())
            .unwrap_or(0),
    }
}

fn get_string_address_size(kind: OpKind) -> Option<u8> {
    match kind {
        OpKind::MemorySegSI | OpKind::MemorySegDI | OpKind::MemoryESDI => Some(2),
        OpKind::MemorySegESI | OpKind::MemorySegEDI | OpKind::MemoryESEDI => Some(4),
        OpKind::MemorySegRSI | OpKind::MemorySegRDI | OpKind::MemoryESRDI => Some(8),
        _ => None,
    }
}

fn decode_address_size(instruction: &Instruction) -> u8 {
    let from_registers = [instruction.memory_base(), instruction.memory_index()]
        .into_iter()
        .find(|&register| register != Register::None)
        .map(|register| register.size().min(8) as u8);
    let from_string = || instruction.op_kinds().find_map(get_string_address_size);
    let from_displacement = || Some(instruction.memory_displ_size() as u8).filter(|&size| size > 1);
    from_registers.or_else(from_string).or_else(from_displacement).unwrap_or(8)
}

fn decode_segment(instruction: &Instruction) -> Segment {
    let encoded = Segment::ALL[instruction.memory_segment().number()];
    let is_on_stack =
        matches!(instruction.memory_base().full_register(), Register::RSP | Register::RBP);
    match encoded {
        Segment::Fs | Segment::Gs => encoded,
        // 64-bit code ignores the other four prefixes.
        _ if get_word_size(instruction) == 8 && is_on_stack => Segment::Ss,
        _ if get_word_size(instruction) == 8 => Segment::Ds,
        _ => encoded,
    }
}

fn needs_alignment(instruction: &Instruction) -> bool {
    use Mnemonic::{Maskmovdqu, Movdqu, Movupd, Movups};
    matches!(instruction.memory_size().size(), 16 | 512)
        && !matches!(instruction.mnemonic(), Movups | Movupd | Movdqu | Maskmovdqu)
}

fn decode_condition(instruction: &Instruction) -> ConditionCode {
    match instruction.is_string_instruction() {
        true if instruction.has_repne_prefix() => ConditionCode::ne,
        true if instruction.has_repe_prefix() => ConditionCode::e,
        _ => instruction.condition_code(),
    }
}
