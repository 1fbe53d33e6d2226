//! Generates random functions. They are mostly well-formed, but also fault, use invalid pointers,
//! corrupt their frames and modify their own code.

use fastrand::Rng;
use iced_x86::code_asm::*;
use iced_x86::{
    CpuidFeature, Decoder, DecoderOptions, Encoder, FlowControl, Instruction, Mnemonic, OpKind,
    Register, RflagsBits,
};

pub const FUNCTIONS: u64 = 6;
pub const FUNCTION_BYTES: u64 = 2048;
pub const DATA_BYTES: u64 = 8192;
#[rustfmt::skip]
const REGISTERS: [AsmRegister64; 14] =
    [rax, rcx, rdx, rbx, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];

pub struct Generator {
    pub rng: Rng,
    /// The address of the first function.
    pub code: u64,
    /// The address of the data. The page after the data is unmapped.
    pub data: u64,
}

impl Generator {
    /// Generates the function `function_index`. Function 0 calls function 1 in an infinite loop,
    /// and its frame grows in each iteration.
    pub fn generate_function(&mut self, function_index: u64) -> Result<Vec<u8>, IcedError> {
        let mut asm = CodeAssembler::new(64)?;
        let has_frame = self.rng.bool();
        let local_bytes = 8 * self.rng.i32(-10..20).max(0);
        let saved: Vec<_> = (0..self.rng.u8(..3)).map(|_| self.random_register()).collect();
        if has_frame {
            asm.push(rbp)?;
            asm.mov(rbp, rsp)?;
        }
        saved.iter().try_for_each(|&register| asm.push(register))?;
        asm.sub(rsp, local_bytes)?;
        for _ in 0..self.rng.u8(..24) {
            self.emit_statement(&mut asm, function_index, has_frame)?;
        }
        if function_index == 0 {
            for _ in 0..3 {
                asm.call(self.get_function_address(1))?;
            }
            asm.jmp(self.code)?;
        } else if has_frame && self.rng.bool() {
            asm.leave()?;
        } else {
            asm.add(rsp, local_bytes)?;
            saved.iter().rev().try_for_each(|&register| asm.pop(register))?;
            if has_frame {
                asm.pop(rbp)?;
            }
        }
        match self.rng.u8(..8) {
            0 if function_index + 1 < FUNCTIONS => {
                asm.jmp(self.get_function_address(function_index + 1))?
            }
            _ => asm.ret()?,
        }
        asm.assemble(self.get_function_address(function_index))
    }

    pub fn get_function_address(&self, function: u64) -> u64 {
        self.code + function * FUNCTION_BYTES
    }

    pub fn random_value(&mut self) -> u64 {
        let small_offset = self.rng.i64(-16..16) as u64;
        match self.rng.u8(..8) {
            0 => small_offset,
            1 => self.data + (1 << self.rng.u8(32..64)),
            2 => self.data.wrapping_sub(1 << self.rng.u8(32..48)),
            3 => (self.data + DATA_BYTES).wrapping_add(small_offset),
            4 => f64::to_bits(self.rng.f64() * 100.0),
            5 => self.rng.u32(..).into(),
            _ => self.rng.u64(..),
        }
    }

    fn random_register(&mut self) -> AsmRegister64 {
        // r10 and r11, which the JIT spills, are twice as likely as the others.
        self.rng.choice(REGISTERS.iter().chain(&[r10, r11]).copied().collect::<Vec<_>>()).unwrap()
    }

    fn emit_statement(
        &mut self,
        asm: &mut CodeAssembler,
        function_index: u64,
        has_frame: bool,
    ) -> Result<(), IcedError> {
        let register = self.random_register();
        let other = self.random_register();
        let offset = self.rng.i32(-40..8) * 8;
        let callee_index = self.rng.u64(function_index + 1..=FUNCTIONS).min(FUNCTIONS - 1);
        let callee = self.get_function_address(callee_index);
        let may_call = function_index + 1 < FUNCTIONS;
        let mut label = asm.create_label();
        match self.rng.u8(..100) {
            0..4 if may_call => asm.call(callee),
            4..6 if may_call => asm.mov(register, callee).and(asm.call(register)),
            6 if may_call => {
                asm.mov(qword_ptr(rsp - 64), callee as i32)?;
                asm.lea(register, ptr(rsp - 64)).and(asm.call(qword_ptr(register)))
            }
            7..9 => asm.lea(register, ptr(label)).and(asm.jmp(register)),
            9..17 => {
                let conditions = [
                    CodeAssembler::jl,
                    CodeAssembler::jb,
                    CodeAssembler::je,
                    CodeAssembler::jp,
                    CodeAssembler::jno,
                ];
                let jump: fn(&mut CodeAssembler, CodeLabel) -> _ =
                    self.rng.choice(conditions).unwrap();
                jump(asm, label).and(self.emit_instruction(asm, has_frame))
            }
            17..21 => {
                asm.push(register).and(self.emit_instruction(asm, has_frame)).and(asm.pop(other))
            }
            21 => asm.push(qword_ptr(rsp + offset)).and(asm.push(offset)).and(asm.add(rsp, 16)),
            22 => {
                asm.lea(register, ptr(rsp)).and(asm.sub(rsp, -offset)).and(asm.mov(rsp, register))
            }
            23..26 => {
                asm.lea(register, ptr(rsp + offset))?;
                asm.mov(ptr(register), other).and(asm.mov(ptr(register + self.rng.i32(-9..9)), al))
            }
            26..30 => asm.mov(register, self.random_value()),
            30 => match self.rng.u8(..10) {
                0 => asm.call(label).and(asm.set_label(&mut label)).and(asm.pop(register)),
                1 => asm.pop(register).and(asm.push(register)),
                2 => asm.add(rsp, -offset).and(asm.sub(rsp, -offset)),
                3 => asm.inc(rbp),
                4 => asm.call(register),
                5 => asm.lea(rsp, ptr(rbp + offset)),
                6 => asm.xor(byte_ptr(self.code + self.rng.u64(..FUNCTIONS * FUNCTION_BYTES)), 8),
                _ => {
                    // Modifies the immediate of the `mov` that follows.
                    asm.lea(rax, ptr(label)).and(asm.inc(byte_ptr(rax + 1)))?;
                    asm.set_label(&mut label).and(asm.mov(ecx, 1))
                }
            }
            .map(|()| label = asm.create_label()),
            31..35 => self.emit_counted_loop(asm, has_frame),
            35..37 => self.emit_string_instruction(asm),
            37 => asm.and(ecx, 1).and(asm.jrcxz(label)).and(asm.inc(register)),
            38 => asm.lea(register, ptr(rsp + offset)).and(match self.rng.u8(..3) {
                0 => asm.fnstcw(word_ptr(register)),
                1 => asm.xchg(qword_ptr(register), other),
                _ => asm.xchg(dword_ptr(register), edx),
            }),
            39..41 => {
                // The code for a variable-length array.
                asm.mov(qword_ptr(self.data), rsp).and(asm.and(register, 0x78))?;
                match self.rng.u8(..4) {
                    0 => asm.and(rsp, -16 << self.rng.u8(..6)),
                    1 => asm.neg(register).and(asm.add(rsp, register)),
                    _ => asm.sub(rsp, register),
                }?;
                self.emit_instruction(asm, has_frame).and(asm.mov(rsp, qword_ptr(self.data)))
            }
            41..44 => {
                // An index whose bound is known only from the JIT's value-range analysis.
                match self.rng.u8(..3) {
                    0 => asm.and(register, self.rng.i32(..) >> self.rng.u8(..32)),
                    1 => asm.shr(register, self.rng.u32(..70)),
                    _ => asm.mov(register, rsp).and(asm.and(register, i32::MAX)),
                }?;
                let start = self.rng.choice([self.data as i32, i32::MAX - 300, -64]).unwrap();
                asm.mov(byte_ptr(register * (1 << self.rng.u8(..2)) + start), 1)
            }
            _ => self.emit_instruction(asm, has_frame),
        }?;
        asm.set_label(&mut label)?;
        asm.nop()
    }

    /// Emits a loop that writes through a moving pointer, which may reach a new peak or fault.
    fn emit_counted_loop(
        &mut self,
        asm: &mut CodeAssembler,
        has_frame: bool,
    ) -> Result<(), IcedError> {
        let pointer = self.random_register();
        let mut loop_start = asm.create_label();
        self.emit_pointer(asm, pointer)?;
        asm.mov(dword_ptr(self.data + 8), self.rng.u32(1..12))?;
        asm.set_label(&mut loop_start)?;
        asm.mov(byte_ptr(pointer + self.rng.i32(-2..2)), 7)?;
        asm.add(pointer, self.rng.i32(-24..24))?;
        if self.rng.bool() {
            self.emit_instruction(asm, has_frame)?;
        }
        asm.dec(dword_ptr(self.data + 8)).and(asm.jg(loop_start))
    }

    fn emit_string_instruction(&mut self, asm: &mut CodeAssembler) -> Result<(), IcedError> {
        self.emit_pointer(asm, rsi)
            .and(self.emit_pointer(asm, rdi))
            .and(asm.mov(ecx, self.rng.u32(..6)))?;
        let forms = [
            CodeAssembler::movsb,
            CodeAssembler::movsw,
            CodeAssembler::movsq,
            CodeAssembler::stosb,
            CodeAssembler::stosd,
            CodeAssembler::stosq,
        ];
        let form: fn(&mut CodeAssembler) -> _ = self.rng.choice(forms).unwrap();
        form(if self.rng.bool() { asm.rep() } else { asm })
    }

    /// Points `register` below the stack, or near the end of the data.
    fn emit_pointer(
        &mut self,
        asm: &mut CodeAssembler,
        register: AsmRegister64,
    ) -> Result<(), IcedError> {
        match self.rng.bool() {
            true => asm.lea(register, ptr(rsp - self.rng.i32(48..400))),
            false => asm.mov(register, self.data + DATA_BYTES - self.rng.u64(..400)),
        }
    }

    /// Emits a random baseline instruction that falls through to the next.
    fn emit_instruction(
        &mut self,
        asm: &mut CodeAssembler,
        has_frame: bool,
    ) -> Result<(), IcedError> {
        let mut instruction =
            std::iter::repeat_with(|| self.try_random_instruction()).flatten().next().unwrap();
        if instruction.op_kinds().any(|kind| kind == OpKind::Memory) && self.rng.u8(..40) != 0 {
            let mut retargeted = instruction;
            let [base, index] = [self.random_register(), self.random_register()];
            let offset = self.rng.i64(-8..0) * 16;
            let (base_register, displacement) = match self.rng.u8(..8) {
                0 => (Register::RSP, offset),
                1 if has_frame => (Register::RBP, offset - 32),
                2 => (Register::RIP, self.data as i64 - offset),
                3 => (Register::None, self.data as i64 - offset),
                _ => {
                    asm.mov(base, self.data + 256 + 16 * self.rng.u64(..256))?;
                    (base.into(), offset)
                }
            };
            let has_index = base_register != Register::RIP && self.rng.u8(..3) == 0;
            if has_index {
                asm.and(index, 0x10)?;
            }
            retargeted.set_memory_base(base_register);
            retargeted.set_memory_index(if has_index { index.into() } else { Register::None });
            retargeted.set_memory_index_scale(if has_index { 1 << self.rng.u8(..4) } else { 1 });
            retargeted.set_memory_displacement64(displacement as u64);
            retargeted.set_memory_displ_size(8);
            if Encoder::new(64).encode(&retargeted, self.code).is_ok() {
                instruction = retargeted;
            }
        }
        asm.add_instruction(instruction)?;
        if instruction.rflags_undefined() & !RflagsBits::AF != 0 {
            asm.cmp(self.random_register(), self.random_register())?;
        }
        Ok(())
    }

    fn try_random_instruction(&mut self) -> Option<Instruction> {
        use CpuidFeature::*;
        let rng = &mut self.rng;
        let prefixes = [
            (rng.choice([0xf0, 0x64, 0x65, 0x67, 0x2e])?, rng.u8(..32) == 0),
            (rng.choice([0x66, 0x66, 0xf2, 0xf3])?, rng.bool()),
            (rng.u8(0x40..0x50), rng.u8(..4) != 0),
            (0x0f, rng.bool()),
        ];
        let prefixes =
            prefixes.into_iter().filter_map(|(byte, is_present)| is_present.then_some(byte));
        let opcode = rng.u8(..);
        let in_register = if rng.bool() { 0xc0 } else { 0 };
        let rest = [opcode, rng.u8(..) | in_register].into_iter();
        let bytes: Vec<_> = prefixes.chain(rest).chain(rng.u128(..).to_le_bytes()).collect();
        let mut instruction = Decoder::with_ip(64, &bytes, self.code, DecoderOptions::AMD).decode();
        instruction.set_ip(0);
        let common_features =
            [INTEL8086, INTEL186, INTEL386, INTEL486, X64, CMOV, SSE, SSE2, BMI1, LZCNT];
        let is_common =
            instruction.cpuid_features().iter().all(|feature| common_features.contains(feature))
                && !instruction.is_stack_instruction()
                && !instruction.is_string_instruction()
                && ![Register::RSP, Register::RBP]
                    .contains(&instruction.op0_register().full_register());
        let can_run = instruction.flow_control() == FlowControl::Next
            && !instruction.is_privileged()
            && instruction.mnemonic() != Mnemonic::Std
            && (!instruction.is_ip_rel_memory_operand()
                || instruction.memory_displacement64() < 1 << 30)
            && Encoder::new(64).encode(&instruction, self.code).is_ok();
        (can_run && (is_common || rng.u8(..100) == 0)).then_some(instruction)
    }
}
