//! Lowers data-movement instructions that are not on the allow-list to `mov` and `lea`.

use super::assembler::{emit, field, make_operand, to_guest_operand};
use super::operands::RegisterRenaming;
use super::trace::TraceBuilder;
use iced_x86::Register::{AL, AX, EAX, R11, R11D, R11L, R11W, RAX, RCX, RDI, RSI, RSP};
use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};

/// The opcodes and registers that move a value of one size.
struct MoveOpcodes {
    load: Code,
    store: Code,
    scratch: Register,
    accumulator: Register,
}

impl MoveOpcodes {
    fn from_instruction(instruction: &Instruction) -> Self {
        use Code::*;
        match instruction.memory_size().size() {
            1 => Self { load: Mov_r8_rm8, store: Mov_rm8_r8, scratch: R11L, accumulator: AL },
            2 => Self { load: Mov_r16_rm16, store: Mov_rm16_r16, scratch: R11W, accumulator: AX },
            4 => Self { load: Mov_r32_rm32, store: Mov_rm32_r32, scratch: R11D, accumulator: EAX },
            _ => Self { load: Mov_r64_rm64, store: Mov_rm64_r64, scratch: R11, accumulator: RAX },
        }
    }
}

impl TraceBuilder<'_> {
    pub fn lower_instruction(&mut self, instruction: &Instruction) -> Option<()> {
        use Code::*;
        match instruction.code() {
            Movsb_m8_m8 | Movsw_m16_m16 | Movsd_m32_m32 | Movsq_m64_m64 => {
                self.lower_string_instruction(instruction, true)
            }
            Stosb_m8_AL | Stosw_m16_AX | Stosd_m32_EAX | Stosq_m64_RAX => {
                self.lower_string_instruction(instruction, false)
            }
            Xchg_rm32_r32 | Xchg_rm64_r64 => self.lower_exchange(instruction),
            // The C library reads the rounding mode this way for every number that it converts.
            Fnstcw_m2byte => {
                let address = self.prepare_write(instruction)?;
                emit!(self.code, Movzx_r32_rm16, R11D, field!(x87_control));
                emit!(self.code, Mov_rm16_r16, address, R11W);
                Some(())
            }
            _ => None,
        }
    }

    /// Lowers one iteration of `movs` or `stos`. With `rep`, the instruction then branches to
    /// itself.
    fn lower_string_instruction(
        &mut self,
        instruction: &Instruction,
        has_source: bool,
    ) -> Option<()> {
        let element_bytes = instruction.memory_size().size();
        let has_rep_prefix = instruction.has_rep_prefix();
        // Byte-wise repetitions tend to be long, and the interpreter runs them a page at a time.
        if instruction.op0_kind() != OpKind::MemoryESRDI
            || instruction.has_segment_prefix()
            || instruction.has_repne_prefix()
            || has_rep_prefix && element_bytes == 1
        {
            return None;
        }
        if has_rep_prefix {
            self.emit_rcx_branch(true, instruction.next_ip32(), self.uncounted + 1);
        }
        let MoveOpcodes { load, store, scratch, accumulator } =
            MoveOpcodes::from_instruction(instruction);
        let renaming = RegisterRenaming::default();
        let source = make_operand(RSI, 0);
        let destination = make_operand(RDI, 0);
        self.prepare_access(&renaming, Some(&destination), true);
        if has_source {
            self.prepare_access(&renaming, Some(&source), false);
            self.code.emit_instruction(Instruction::with2(load, scratch, to_guest_operand(source)));
        }
        let value = if has_source { scratch } else { accumulator };
        self.code.emit_instruction(Instruction::with2(store, to_guest_operand(destination), value));
        self.add_to_register(RDI, element_bytes as i64);
        if has_source {
            self.add_to_register(RSI, element_bytes as i64);
        }
        if has_rep_prefix {
            self.add_to_register(RCX, -1);
            self.emit_rcx_branch(false, self.rip, self.uncounted + 1);
        }
        Some(())
    }

    fn add_to_register(&mut self, register: Register, amount: i64) {
        let sum = Instruction::with2(Code::Lea_r64_m, register, make_operand(register, amount));
        self.emit_reencoded(&sum.expect("valid operands"), false).expect("allow-listed");
    }

    /// Lowers `xchg` with memory. The host's `xchg` would lock the bus, which some hosts throttle.
    fn lower_exchange(&mut self, instruction: &Instruction) -> Option<()> {
        let register = instruction.op1_register();
        if register.full_register() == RSP {
            return None;
        }
        let MoveOpcodes { load, store, scratch, .. } = MoveOpcodes::from_instruction(instruction);
        let address = self.prepare_write(instruction)?;
        self.code.emit_instruction(Instruction::with2(load, scratch, address));
        self.code.emit_instruction(Instruction::with2(store, address, register));
        self.code.emit_instruction(Instruction::with2(load, register, scratch));
        self.invalidate_register(register);
        Some(())
    }

    /// Emits the check for a write to the memory operand, and returns the host operand. Returns
    /// `None` if the instruction needs r11.
    fn prepare_write(&mut self, instruction: &Instruction) -> Option<MemoryOperand> {
        let renaming = RegisterRenaming::new(instruction);
        if !renaming.is_scratch_free() {
            return None;
        }
        let address = self.get_memory_operand(instruction)??;
        self.prepare_access(&renaming, Some(&address), true);
        Some(to_guest_operand(renaming.rewrite_address(&address)))
    }
}
