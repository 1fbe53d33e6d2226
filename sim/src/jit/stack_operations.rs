//! Translates instructions that change rsp.

use super::assembler::{
    SCRATCH, STACK_POINTER, emit, field, make_operand, make_stack_operand, to_guest_operand,
};
use super::invariants::{MAX_RSP_STEP, StackInvariants};
use super::operands::SPILLED;
use super::trace::TraceBuilder;
use iced_x86::Register::{MM2, MM3, RBP, RSP};
use iced_x86::{Code, Instruction, MemoryOperand, Mnemonic, OpKind, Register};

impl TraceBuilder<'_> {
    pub fn translate_stack_operation(&mut self, instruction: &Instruction) -> Option<()> {
        let first = instruction.op0_register();
        match instruction.code() {
            Code::Push_r64 => self.translate_push(
                Instruction::with2(Code::Mov_rm64_r64, make_operand(RSP, -8), first).ok()?,
            ),
            Code::Pushq_imm8 | Code::Pushq_imm32 => {
                let value = instruction.immediate(0) as i32;
                self.translate_push(
                    Instruction::with2(Code::Mov_rm64_imm32, make_operand(RSP, -8), value).ok()?,
                )
            }
            Code::Push_rm64 => {
                self.load_operand(instruction, 0)?;
                emit!(self.code, Mov_rm64_r64, field!(target), SCRATCH);
                self.require_free_bytes(8);
                emit!(self.code, Mov_r64_rm64, SCRATCH, field!(target));
                emit!(self.code, Mov_rm64_r64, make_stack_operand(-8), SCRATCH);
                self.move_rsp(-8);
                Some(())
            }
            Code::Pop_r64 if first != RSP => {
                self.check_rsp_move(8)?;
                let load = Instruction::with2(Code::Mov_r64_rm64, first, make_operand(RSP, 0));
                self.emit_reencoded(&load.expect("valid operands"), false).expect("allow-listed");
                self.move_rsp(8);
                Some(())
            }
            Code::Leaveq => self.set_rsp(make_operand(RBP, 8), true),
            _ if first != RSP => None,
            Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => self.add_to_rsp(instruction, 1),
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => self.add_to_rsp(instruction, -1),
            _ => (self.get_copied_address(instruction))
                .and_then(|source| self.set_rsp(source, false))
                .or_else(|| self.translate_dynamic_rsp(instruction)),
        }
    }

    /// Translates a dynamic change of rsp, as for `alloca` or alignment. The new value is computed
    /// and checked first, without changing the flags.
    fn translate_dynamic_rsp(&mut self, instruction: &Instruction) -> Option<()> {
        let rsp_plus_scratch = |displacement| MemoryOperand {
            displacement,
            displ_size: 1,
            ..MemoryOperand::with_base_index(STACK_POINTER, SCRATCH)
        };
        match instruction.code() {
            Code::Mov_r64_rm64 | Code::Mov_rm64_r64 => self.load_operand(instruction, 1)?,
            Code::Add_r64_rm64 | Code::Add_rm64_r64 => {
                self.load_operand(instruction, 1)?;
                emit!(self.code, Lea_r64_m, SCRATCH, rsp_plus_scratch(0));
            }
            Code::Sub_r64_rm64 | Code::Sub_rm64_r64 => {
                self.load_operand(instruction, 1)?;
                emit!(self.code, Not_rm64, SCRATCH);
                emit!(self.code, Lea_r64_m, SCRATCH, rsp_plus_scratch(1));
            }
            Code::And_rm64_imm8 | Code::And_rm64_imm32 => {
                emit!(self.code, Mov_r64_imm64, SCRATCH, instruction.immediate(1));
                emit!(self.code, Movq_mm_rm64, MM2, SCRATCH);
                emit!(self.code, Movq_mm_rm64, MM3, STACK_POINTER);
                emit!(self.code, Pand_mm_mmm64, MM2, MM3);
                emit!(self.code, Movq_rm64_mm, SCRATCH, MM2);
            }
            _ => return None,
        }
        self.code.check_rsp();
        self.emit_reencoded(instruction, true).expect("allow-listed");
        self.invariants = StackInvariants::default();
        self.last_check = None;
        Some(())
    }

    /// The value that `instruction` writes to a 64-bit register, if it is a register plus a
    /// constant.
    pub fn get_copied_address(&self, instruction: &Instruction) -> Option<MemoryOperand> {
        let source = match instruction.mnemonic() {
            _ if !instruction.op0_register().is_gpr64() => return None,
            Mnemonic::Lea => self.get_memory_operand(instruction)??,
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => {
                make_operand(instruction.op1_register(), 0)
            }
            // If rbp is a loop counter, tracking it would translate the loop once for each
            // iteration.
            Mnemonic::Add if instruction.op0_register() != RBP => {
                make_operand(instruction.op0_register(), instruction.try_immediate(1).ok()? as i64)
            }
            _ => return None,
        };
        (source.base.is_gpr64() && source.index == Register::None).then_some(source)
    }

    fn translate_push(&mut self, store: Instruction) -> Option<()> {
        self.emit_reencoded(&store, false)?;
        self.move_rsp(-8);
        Some(())
    }

    fn add_to_rsp(&mut self, instruction: &Instruction, sign: i64) -> Option<()> {
        let bytes = sign * instruction.immediate(1) as i64;
        self.check_rsp_move(bytes)?;
        self.emit_reencoded(instruction, true).expect("allow-listed");
        self.record_rsp_move(bytes);
        Some(())
    }

    /// Sets rsp to the address `source`. With `pops_rbp`, this translates `leave`.
    fn set_rsp(&mut self, source: MemoryOperand, pops_rbp: bool) -> Option<()> {
        let known_delta = self.invariants.get_stack_offset(&source);
        if let Some(bytes) = known_delta {
            self.check_rsp_move(bytes)?;
        } else if source.base == RSP || SPILLED.contains(&source.base) {
            return None;
        } else {
            emit!(self.code, Lea_r64_m, SCRATCH, source);
            self.code.check_rsp();
        }
        if pops_rbp {
            emit!(self.code, Mov_r64_rm64, SCRATCH, to_guest_operand(make_operand(RBP, 0)));
        }
        if let Some(bytes) = known_delta {
            self.move_rsp(bytes);
        } else {
            emit!(self.code, Lea_r64_m, STACK_POINTER, source);
            self.bounds.set_bound(RSP, None);
            self.invariants = StackInvariants::default();
            self.last_check = None;
        }
        if pops_rbp {
            emit!(self.code, Mov_r64_rm64, RBP, SCRATCH);
            self.invalidate_register(RBP);
        }
        Some(())
    }

    /// Emits a check, if one is needed, that adding `bytes` to rsp is not a new peak and ends no
    /// call.
    fn check_rsp_move(&mut self, bytes: i64) -> Option<()> {
        match self.invariants.slot {
            _ if bytes.abs() > MAX_RSP_STEP => return None,
            _ if bytes <= 0 => self.require_free_bytes(-bytes),
            Some(slot) if bytes > slot => return None,
            Some(_) => {}
            None => {
                emit!(self.code, Lea_r64_m, SCRATCH, make_operand(STACK_POINTER, bytes));
                self.code.check_rsp();
            }
        }
        Some(())
    }

    pub fn move_rsp(&mut self, bytes: i64) {
        emit!(self.code, Lea_r64_m, STACK_POINTER, make_operand(STACK_POINTER, bytes));
        self.record_rsp_move(bytes);
    }

    fn record_rsp_move(&mut self, bytes: i64) {
        self.invariants.move_rsp(bytes);
        self.bounds.set_bound(RSP, None);
        if let Some(check) = &mut self.last_check {
            check.rsp_delta += bytes;
        }
    }
}
