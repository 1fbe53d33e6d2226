//! Rewrites the registers and the address of a guest instruction for the host.

use super::assembler::{Assembler, SCRATCH, STACK_POINTER, emit, field};
use iced_x86::Register::{R8, R9, R10, R11, R12, R13, R14, RSP};
use iced_x86::{Encoder, Instruction, MemoryOperand, Mnemonic, OpKind, Register};

/// The guest registers that are spilled to the context.
pub(super) const SPILLED: [Register; 2] = [R11, R10];

/// The memory operand as a sum of 64-bit registers and a 32-bit displacement, if it has that form.
pub(super) fn flatten_address(instruction: &Instruction, fs_base: u64) -> Option<MemoryOperand> {
    let segment_base = match instruction.segment_prefix() {
        _ if instruction.mnemonic() == Mnemonic::Lea => 0,
        Register::FS => fs_base,
        Register::GS => return None,
        _ => 0,
    };
    let displacement = instruction.memory_displacement64().wrapping_add(segment_base) as i64;
    let base = match instruction.memory_base() {
        Register::RIP => Register::None,
        base => base,
    };
    let index = instruction.memory_index();
    let is_64_bit = |register: Register| register == Register::None || register.is_gpr64();
    let scale = if index == Register::None { 1 } else { instruction.memory_index_scale() };
    let size = if base == Register::None { 8 } else { u32::from(displacement != 0) };
    (is_64_bit(base) && is_64_bit(index) && i32::try_from(displacement).is_ok()).then(|| {
        MemoryOperand::with_base_index_scale_displ_size(base, index, scale, displacement, size)
    })
}

/// The host registers that hold the guest's registers during one instruction.
#[derive(Default)]
pub(super) struct RegisterRenaming {
    /// For each of [`SPILLED`] that the instruction uses, the host register that replaces it.
    replacements: [Option<Register>; 2],
}

impl RegisterRenaming {
    pub fn new(instruction: &Instruction) -> Self {
        let is_used = |candidate: Register| {
            (0..instruction.op_count())
                .map(|index| instruction.op_register(index))
                .chain([instruction.memory_base(), instruction.memory_index()])
                .any(|register| register.full_register() == candidate)
        };
        let mut free = [R8, R9, R12, R13, R14].into_iter().filter(|&register| !is_used(register));
        let mut scratch = Some(SCRATCH);
        let replacement =
            |spilled| is_used(spilled).then(|| scratch.take().or_else(|| free.next()))?;
        Self { replacements: SPILLED.map(replacement) }
    }

    pub fn is_scratch_free(&self) -> bool {
        self.iter_pairs().next().is_none()
    }

    /// The guest register that is temporarily saved in the context, to free a host register.
    pub fn get_borrowed_register(&self) -> Option<Register> {
        self.replacements[1].filter(|&register| register != SCRATCH)
    }

    fn iter_pairs(&self) -> impl Iterator<Item = (Register, Register)> {
        SPILLED.into_iter().zip(self.replacements).filter_map(|(guest, host)| Some((guest, host?)))
    }

    /// Loads the spilled registers for which `is_needed` is true.
    pub fn load_spilled(&self, assembler: &mut Assembler, is_needed: impl Fn(Register) -> bool) {
        for (guest, host) in self.iter_pairs().filter(|&(guest, _)| is_needed(guest)) {
            emit!(assembler, Mov_r64_rm64, host, field!(general, guest.number()));
        }
    }

    /// Stores the spilled registers for which `is_changed` is true, and restores the borrowed one.
    pub fn store_spilled(&self, assembler: &mut Assembler, is_changed: impl Fn(Register) -> bool) {
        for (guest, host) in self.iter_pairs().filter(|&(guest, _)| is_changed(guest)) {
            emit!(assembler, Mov_rm64_r64, field!(general, guest.number()), host);
        }
        if let Some(register) = self.get_borrowed_register() {
            emit!(assembler, Mov_r64_rm64, register, field!(borrowed));
        }
    }

    fn rewrite_register(&self, register: Register) -> Register {
        let full = register.full_register();
        let replacement = self.iter_pairs().find(|&(guest, _)| guest == full).map(|(_, host)| host);
        let Some(host) = replacement.or((full == RSP).then_some(STACK_POINTER)) else {
            return register;
        };
        let r8_of_size = match register.size() {
            1 => Register::R8L,
            2 => Register::R8W,
            4 => Register::R8D,
            _ => R8,
        };
        r8_of_size + (host.number() as u32 - 8)
    }

    pub fn rewrite_address(&self, address: &MemoryOperand) -> MemoryOperand {
        let [base, index] =
            [address.base, address.index].map(|register| self.rewrite_register(register));
        MemoryOperand { base, index, ..*address }
    }

    /// The host version of `instruction`, if it can be encoded. Every prefix but gs is dropped: a
    /// single thread needs no `lock`, and `rep bsf` would run as `tzcnt`.
    pub fn rewrite_instruction(
        &self,
        instruction: &Instruction,
        address: Option<&MemoryOperand>,
        trial_encoder: &mut Encoder,
    ) -> Option<Instruction> {
        let mut host = *instruction;
        host.set_has_lock_prefix(false);
        host.set_has_repe_prefix(false);
        host.set_has_repne_prefix(false);
        host.set_segment_prefix(Register::None);
        for index in 0..host.op_count() {
            if host.op_kind(index) == OpKind::Register {
                host.set_op_register(index, self.rewrite_register(host.op_register(index)));
            }
        }
        if let Some(address) = address.map(|address| self.rewrite_address(address)) {
            host.set_memory_base(address.base);
            host.set_memory_index(address.index);
            host.set_memory_index_scale(address.scale);
            host.set_memory_displacement64(address.displacement as u64);
            host.set_memory_displ_size(address.displ_size);
            if host.mnemonic() != Mnemonic::Lea {
                host.set_segment_prefix(Register::GS);
            }
        }
        trial_encoder.encode(&host, 0).is_ok().then_some(host)
    }
}
