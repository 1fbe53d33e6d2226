//! Emits host code: the exit trampolines and the run-time checks.
//!
//! The guest's registers and flags live in the host's, except that r10 holds the guest's rsp, r11
//! is scratch, and the guest's r10 and r11 are spilled to the context. So no check may change a
//! flag. Each check computes a value in r11 or in an MMX register and reads the probe page at that
//! offset, so that a failed check faults.

use super::arena::CONTEXT_OFFSET;
use super::context::{Context, HostFrame, IndirectKey};
use super::host::PROBE_PAGE;
use iced_x86::Register::{ECX, MM0, MM2, MM3, MM4, MM5, R10, R11, R11D, R11W, RBP, RCX, RIP, RSP};
use iced_x86::{Code, Encoder, Instruction, MemoryOperand, Register};
use std::mem::offset_of;

pub(super) const STACK_POINTER: Register = R10;
pub(super) const SCRATCH: Register = R11;
/// The address that the encoder assumes for the start of the code. It keeps the context's address
/// positive.
const ORIGIN: i64 = 1 << 30;

/// Emits one host instruction. Panics if it cannot be encoded.
macro_rules! emit {
    ($assembler:expr, $code:ident, $first:expr) => {
        $assembler.emit_instruction(iced_x86::Instruction::with1(iced_x86::Code::$code, $first))
    };
    ($assembler:expr, $code:ident, $first:expr, $second:expr) => {
        $assembler.emit_instruction(iced_x86::Instruction::with2(
            iced_x86::Code::$code,
            $first,
            $second,
        ))
    };
}

/// A field of the context, as an operand.
macro_rules! field {
    ($name:ident) => {
        field!($name, 0)
    };
    ($name:ident, $index:expr) => {
        $crate::jit::assembler::make_context_operand(
            std::mem::offset_of!($crate::jit::context::Context, $name) + 8 * $index,
        )
    };
}

pub(super) use {emit, field};

pub(super) fn make_context_operand(offset: usize) -> MemoryOperand {
    make_code_operand(CONTEXT_OFFSET + offset as i64)
}

fn make_code_operand(offset: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ(RIP, ORIGIN + offset)
}

pub(super) fn make_operand(base: Register, displacement: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ(base, displacement)
}

/// The guest's memory at its rsp plus `displacement`.
pub(super) fn make_stack_operand(displacement: i64) -> MemoryOperand {
    to_guest_operand(make_operand(STACK_POINTER, displacement))
}

pub(super) fn to_guest_operand(address: MemoryOperand) -> MemoryOperand {
    MemoryOperand { segment_prefix: Register::GS, ..address }
}

fn make_frame_operand(offset: usize) -> MemoryOperand {
    make_operand(RSP, offset as i64)
}

/// The offsets of the trampolines at the start of the code. The trampoline for a miss in the
/// indirect branch table is at offset 0.
#[derive(Clone, Copy, Default)]
pub(super) struct ExitTrampolines {
    /// Exits translated code. r11 holds the address of the exiting code.
    pub exit: u32,
    /// The host return address of the call that was live on entry.
    pub returned: u32,
}

pub(super) struct Assembler {
    encoder: Encoder,
    start: u32,
    /// The code offset of the next instruction.
    pub offset: u32,
    patches: Vec<(u32, i32)>,
}

impl Assembler {
    pub fn new(start: u32) -> Self {
        Self { encoder: Encoder::new(64), start, offset: start, patches: Vec::new() }
    }

    pub fn emit_instruction(&mut self, instruction: Result<Instruction, iced_x86::IcedError>) {
        let address = (ORIGIN + i64::from(self.offset)) as u64;
        let length = instruction.and_then(|instruction| self.encoder.encode(&instruction, address));
        self.offset += length.expect("the instruction is encodable") as u32;
    }

    /// Replaces the four bytes that end at the offset `end` with `value`.
    pub fn patch_displacement(&mut self, end: u32, value: i32) {
        self.patches.push((end, value));
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        let mut code = self.encoder.take_buffer();
        for (end, value) in self.patches {
            code[(end - self.start - 4) as usize..][..4].copy_from_slice(&value.to_le_bytes());
        }
        code
    }

    pub fn emit_branch(&mut self, code: Code, target: u32) {
        self.emit_instruction(Instruction::with_branch(code, (ORIGIN + i64::from(target)) as u64));
    }

    pub fn emit_trampolines(&mut self) -> ExitTrampolines {
        emit!(self, Lea_r64_m, SCRATCH, make_code_operand(0));
        let exit = self.offset;
        emit!(self, Mov_rm64_r64, field!(host_address), SCRATCH);
        emit!(self, Lea_r64_m, SCRATCH, make_context_operand(0));
        emit!(self, Jmp_rm64, field!(host_rip));
        let trampolines = ExitTrampolines { exit, returned: self.offset };
        self.emit_exit(trampolines);
        trampolines
    }

    /// Emits an exit that reports the current offset.
    pub fn emit_exit(&mut self, trampolines: ExitTrampolines) {
        emit!(self, Lea_r64_m, SCRATCH, make_code_operand(self.offset.into()));
        self.emit_branch(Code::Jmp_rel32_64, trampolines.exit);
    }

    pub fn emit_counter_update(&mut self, instruction_count: i8, is_call: bool) {
        let index = usize::from(is_call) * (super::context::MAX_TRACE_LENGTH + 1);
        let instruction_count =
            usize::try_from(instruction_count).expect("`instruction_count` is not negative");
        emit!(self, Paddq_mm_mmm64, MM0, field!(counter_deltas, index + instruction_count));
    }

    /// Emits a check that faults if r11, which must be below 4 GiB, is above `max`.
    fn emit_probe(&mut self, max: i64) {
        emit!(self, Movzx_r32_rm8, R11D, make_operand(SCRATCH, PROBE_PAGE.end - 1 - max));
    }

    fn emit_sign_probe(&mut self, register: Register) {
        emit!(self, Pmovmskb_r32_mm, R11D, register);
        self.emit_probe(0x7f);
    }

    pub fn check_budget(&mut self) {
        self.emit_sign_probe(MM0);
    }

    /// Emits a check that faults unless r11 is below 4 GiB.
    pub fn check_address(&mut self) {
        emit!(self, Bswap_r64, SCRATCH);
        emit!(self, Mov_r32_rm32, R11D, R11D);
        self.emit_probe(0);
    }

    /// Emits a check that faults unless `address` is below 4 GiB and a write there is not a new
    /// peak. `address` may be r11.
    pub fn check_write(&mut self, address: Register) {
        emit!(self, Movq_mm_rm64, MM2, address);
        emit!(self, Paddd_mm_mmm64, MM2, MM4);
        emit!(self, Pcmpgtd_mm_mmm64, MM2, MM5);
        emit!(self, Pmovmskb_r32_mm, R11D, MM2);
        self.emit_probe(0);
    }

    /// Emits a check that faults if rsp plus a displacement is below `lowest_rsp`. The caller
    /// patches the displacement, which is the last four bytes of the check.
    pub fn check_free_space(&mut self) {
        emit!(self, Mov_r64_rm64, SCRATCH, field!(free_space_bias));
        let probe =
            MemoryOperand::with_base_index_scale_displ_size(SCRATCH, STACK_POINTER, 1, 0, 8);
        emit!(self, Movzx_r32_rm8, R11D, probe);
    }

    /// Emits a check that faults if setting rsp to r11 would be a new peak or would end a call.
    pub fn check_rsp(&mut self) {
        emit!(self, Movq_mm_rm64, MM2, SCRATCH);
        emit!(self, Movq_mm_mmm64, MM3, make_frame_operand(offset_of!(HostFrame, slot)));
        emit!(self, Psubq_mm_mmm64, MM3, MM2);
        emit!(self, Psubq_mm_mmm64, MM2, field!(lowest_rsp));
        emit!(self, Por_mm_mmm64, MM2, MM3);
        self.emit_sign_probe(MM2);
    }

    /// Emits a check that faults unless the return address, rbp and rsp match the innermost call.
    /// With `is_at_slot`, rsp is already known to match.
    pub fn check_return(&mut self, is_at_slot: bool) {
        emit!(self, Movq_mm_mmm64, MM2, make_stack_operand(0));
        emit!(
            self,
            Pcmpeqd_mm_mmm64,
            MM2,
            make_frame_operand(offset_of!(HostFrame, return_address))
        );
        let pairs = [
            (RBP, offset_of!(HostFrame, frame_pointer)),
            (STACK_POINTER, offset_of!(HostFrame, slot)),
        ];
        for &(register, offset) in &pairs[..if is_at_slot { 1 } else { 2 }] {
            emit!(self, Movq_mm_rm64, MM3, register);
            emit!(self, Pcmpeqd_mm_mmm64, MM3, make_frame_operand(offset));
            emit!(self, Pand_mm_mmm64, MM2, MM3);
        }
        emit!(self, Pmovmskb_r32_mm, R11D, MM2);
        emit!(self, Movzx_r32_rm8, R11D, make_operand(SCRATCH, PROBE_PAGE.start - 0xff));
    }

    /// Emits a table lookup that loads r11 with the host address for the context's `target`, under
    /// the invariants with the index `invariants_index`.
    pub fn emit_lookup(&mut self, code_address: u32, invariants_index: u16) {
        let table = i64::from(code_address) + CONTEXT_OFFSET + offset_of!(Context, table) as i64;
        let row = table + 4 * IndirectKey { target: 0, invariants_index }.get_table_index() as i64;
        emit!(self, Mov_rm32_imm32, field!(invariants_index), u32::from(invariants_index));
        emit!(self, Mov_r64_rm64, SCRATCH, field!(target));
        emit!(self, Movzx_r32_rm16, R11D, R11W);
        let entry = MemoryOperand::with_index_scale_displ_size(SCRATCH, 4, row, 8);
        emit!(self, Mov_r32_rm32, R11D, entry);
        emit!(self, Lea_r64_m, SCRATCH, make_operand(SCRATCH, code_address.into()));
    }

    /// Emits a landing pad, the destination of [`Self::emit_lookup`]. It falls through if the
    /// context's target is `target`, and otherwise jumps to the miss trampoline.
    pub fn emit_landing_pad(&mut self, target: u32) {
        const MATCH_OFFSET: u32 = 2 + 3 + 5;
        emit!(self, Mov_r64_rm64, SCRATCH, RCX);
        emit!(self, Mov_r64_rm64, RCX, field!(target));
        emit!(self, Lea_r32_m, ECX, make_operand(RCX, (target.wrapping_neg() as i32).into()));
        self.emit_branch(Code::Jrcxz_rel8_64, self.offset + MATCH_OFFSET);
        emit!(self, Mov_r64_rm64, RCX, SCRATCH);
        self.emit_branch(Code::Jmp_rel32_64, 0);
        emit!(self, Mov_r64_rm64, RCX, SCRATCH);
    }
}
