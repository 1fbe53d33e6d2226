//! Reading and writing an instruction's operands, and noting how deep each write goes.

use super::join::Choices;
use super::state::{RBP, RSP, State, WhichStack};
use super::summary::{PAGE_BYTES, Usage};
use super::value::{Base, Owner, Pointer, Table, Value, low, signed};
use crate::image::{Image, Word};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use std::collections::BTreeSet;

/// Runs instructions on what is known of their operands.
pub(super) struct Machine<'a> {
    pub image: &'a Image<'a>,
    pub choices: Choices,
    pub usage: Usage,
    /// The registers, as bits, whose first values have been put away, and so may be restored unseen.
    pub saved: u16,
    /// Whether this is the ELF's entry, which has no caller and makes the first stack.
    pub is_program_entry: bool,
    /// Whether the return address was copied to a register, and whether to anywhere else.
    pub loads_return_address: bool,
    pub stores_return_address: bool,
    /// `__builtin_setjmp` writes both rsp and a label to memory.
    pub saves_rsp: bool,
    pub stored_code_addresses: BTreeSet<u64>,
}

impl From<Word> for Value {
    fn from(word: Word) -> Self {
        match word {
            Word::Number(number) => Self::Constant(number),
            Word::Linked(slot) => Self::Linked(slot),
        }
    }
}

/// The number of the general register that `register` is part of.
pub(crate) fn number(register: Register) -> Option<usize> {
    register.is_gpr().then(|| register.full_register().number())
}

pub(super) fn is_high_byte(register: Register) -> bool {
    (Register::AH..=Register::BH).contains(&register)
}

/// The size of an operand; for an immediate, that of the first operand.
pub(super) fn operand_bytes(instruction: &Instruction, operand: u32) -> u64 {
    match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size() as u64,
        OpKind::Memory => instruction.memory_size().size() as u64,
        _ if operand > 0 => operand_bytes(instruction, 0),
        _ => instruction.stack_pointer_increment().unsigned_abs().into(),
    }
}

/// The same in bits, as far as a [`Value`] goes.
pub(super) fn operand_bits(instruction: &Instruction, operand: u32) -> u32 {
    operand_bytes(instruction, operand).clamp(1, 8) as u32 * 8
}

impl Machine<'_> {
    pub fn read(&self, state: &State, instruction: &Instruction, operand: u32) -> Value {
        match instruction.op_kind(operand) {
            OpKind::Register => self.read_register(state, instruction.op_register(operand)),
            OpKind::Memory => self.load(state, instruction),
            _ => instruction.try_immediate(operand).map_or(Value::Computed, |number| {
                Value::Constant(low(number, operand_bits(instruction, operand)))
            }),
        }
    }

    fn read_register(&self, state: &State, register: Register) -> Value {
        match number(register) {
            Some(_) if is_high_byte(register) => Value::up_to(0xff),
            Some(number) => self.fitted(state.register(number), register.size() as u64),
            None => Value::Opaque,
        }
    }

    fn fitted(&self, value: Value, bytes: u64) -> Value {
        if bytes >= self.image.word { value } else { value.narrowed(bytes.max(1) as u32 * 8) }
    }

    /// Where the memory operand is, within its segment.
    pub fn address(&self, state: &State, instruction: &Instruction) -> Value {
        self.address_with(state, instruction, |index| index)
    }

    /// The same, with the index register taken for what `adjusted` makes of it.
    fn address_with(
        &self,
        state: &State,
        instruction: &Instruction,
        adjusted: impl Fn(Value) -> Value,
    ) -> Value {
        let displacement = Value::Constant(instruction.memory_displacement64());
        if instruction.is_ip_rel_memory_operand() {
            return displacement;
        }
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let size = [base, index].into_iter().find(|register| register.is_gpr()).map(Register::size);
        let bits = size.map_or(self.image.bits(), |bytes| bytes as u32 * 8);
        let part = |register| match register {
            Register::None => Value::Constant(0),
            _ => self.read_register(state, register),
        };
        let scaled = adjusted(part(index)).times(instruction.memory_index_scale().into(), bits);
        part(base).plus(scaled, bits).plus(displacement, bits)
    }

    /// The slot that the memory operand names. Other registers may have come from a stale slot.
    pub fn slot_of(&self, state: &State, instruction: &Instruction) -> Option<Pointer> {
        let is_frame_register = matches!(number(instruction.memory_base()), Some(RSP | RBP));
        match is_frame_register.then(|| self.address(state, instruction))? {
            Value::Stack(at) if at.is_exact() && !is_thread_local(instruction) => Some(at),
            _ => None,
        }
    }

    fn load(&self, state: &State, instruction: &Instruction) -> Value {
        let bytes = operand_bytes_in_memory(instruction);
        let value = match self.slot_of(state, instruction) {
            Some(at) => state.slot(at, bytes).unwrap_or(Value::Opaque),
            None if is_thread_local(instruction) || !matches!(bytes, 4 | 8) => Value::Opaque,
            None => self.load_from_elsewhere(state, instruction, bytes),
        };
        self.fitted(value, bytes)
    }

    fn load_from_elsewhere(&self, state: &State, instruction: &Instruction, bytes: u64) -> Value {
        // What lies before a table is no part of it, so such an index is only known too roughly.
        let forward = |index| match index {
            Value::Steps(steps) if signed(steps.first, self.image.bits()) < 0 => Value::Computed,
            _ => index,
        };
        match self.address_with(state, instruction, forward) {
            Value::Constant(address) => match self.image.constant(address, bytes) {
                Some(word) => word.into(),
                None if self.image.is_constant(address) => Value::Opaque,
                None => Value::Field { owner: Owner::Global, offset: 0 },
            },
            Value::Steps(steps) => match u8::try_from(steps.stride) {
                Ok(stride) if u64::from(stride) >= bytes && self.image.is_constant(steps.first) => {
                    let (first, reach) = (steps.first, steps.reach);
                    Value::Entry(Table { first, origin: None, reach, stride, bytes: bytes as u8 })
                }
                _ => Value::Opaque,
            },
            _ if instruction.memory_index() != Register::None => Value::Opaque,
            _ => {
                let (owner, inside) = match self.read_register(state, instruction.memory_base()) {
                    Value::Argument(argument) => (Owner::Argument(argument), 0),
                    Value::Field { owner: Owner::Argument(argument), .. } => {
                        (Owner::BehindArgument(argument), 0)
                    }
                    Value::Opaque
                    | Value::Field { .. }
                    | Value::Entry(Table { origin: None, .. }) => (Owner::Unknown, 0),
                    Value::Inside(offset) => (Owner::Unknown, offset),
                    _ => return Value::Opaque,
                };
                let offset = i16::try_from(instruction.memory_displacement32() as i32);
                offset.map_or(Value::Opaque, |offset| Value::Field {
                    owner,
                    offset: inside + i32::from(offset),
                })
            }
        }
    }

    pub fn write(
        &mut self,
        state: &mut State,
        instruction: &Instruction,
        operand: u32,
        value: Value,
    ) {
        match instruction.op_kind(operand) {
            OpKind::Register => {
                self.write_register(
                    state,
                    instruction.op_register(operand),
                    value,
                    instruction.ip(),
                );
            }
            _ => self.store(state, instruction, value),
        }
    }

    pub fn write_register(&mut self, state: &mut State, register: Register, value: Value, ip: u64) {
        self.loads_return_address |= value == Value::ReturnAddress;
        if number(register) == Some(RSP) && (register.size() as u64) < self.image.word {
            // The new rsp comes from the old one, so it is no other stack.
            state.expose(Value::Stack(state.rsp()));
        }
        let value = match register.size() {
            // The rest of the register stays as it was.
            ..4 => Value::Computed,
            bytes => self.fitted(value, bytes as u64),
        };
        match number(register) {
            Some(RSP) => self.load_rsp(state, value, ip),
            Some(number) => state.set_register(number, value),
            None => self.lose_sight_of(state, value),
        }
    }

    /// Writes the memory operand.
    pub fn store(&mut self, state: &mut State, instruction: &Instruction, value: Value) {
        let bytes = operand_bytes_in_memory(instruction);
        match value {
            Value::Stack(_) => self.saves_rsp |= number(instruction.op1_register()) == Some(RSP),
            Value::Constant(address) if self.image.is_code(address) => {
                _ = self.stored_code_addresses.insert(address)
            }
            _ => {}
        }
        if let Some(at) = self.slot_of(state, instruction) {
            state.expose(value);
            self.note_saved(value);
            self.usage.reach(at);
            self.usage.uses_red_zone |= at.base == state.rsp().base && at.depth > state.rsp().depth;
            self.usage.has_lost_pointer |= matches!(value, Value::Stack(_)) && state.is_full();
            return state.set_slot(at, bytes, self.fitted(value, bytes), self.image);
        }
        self.lose_sight_of(state, value);
        if !is_thread_local(instruction) {
            let address = self.address(state, instruction);
            if let Value::Stack(at) = address {
                state.set_slot(at, bytes, Value::Opaque, self.image);
            }
            self.store_somewhere(state, address);
        }
    }

    /// Writes to an `address` that is not a known slot.
    pub fn store_somewhere(&mut self, state: &mut State, address: Value) {
        match address {
            Value::Constant(_) => return,
            Value::Stack(at) => self.usage.reach_roughly(at, state.rsp(), self.image.word),
            _ => self.usage.has_untracked_write = true,
        }
        state.expose(address);
        state.allow_for_stray_write(self.image);
    }

    pub fn lose_sight_of(&mut self, state: &mut State, value: Value) {
        state.expose(value);
        self.note_saved(value);
        self.usage.has_lost_pointer |= matches!(value, Value::Stack(_));
    }

    /// Notes if `instruction` reads a pointer into the frame in a way that [`Self::read`] does not follow.
    pub fn note_untracked_read(&mut self, state: &State, instruction: &Instruction) {
        let Some(operand) = instruction.op_kinds().position(|kind| kind == OpKind::Memory) else {
            if instruction.is_string_instruction()
                && let Value::Stack(source) = state.register(Register::RSI.number())
            {
                self.usage.has_lost_pointer |= state.may_read_pointer(source.dynamic(), 0);
            }
            return;
        };
        let bytes = operand_bytes_in_memory(instruction);
        let is_tracked = match instruction.mnemonic() {
            Mnemonic::Lea | Mnemonic::Nop | Mnemonic::Cmp | Mnemonic::Test => true,
            Mnemonic::Mov if operand == 0 => true,
            Mnemonic::Mov | Mnemonic::Add | Mnemonic::Sub | Mnemonic::Push => {
                self.slot_of(state, instruction).is_some()
            }
            _ => false,
        };
        if !is_tracked
            && bytes >= self.image.word
            && let Value::Stack(at) = self.address(state, instruction)
        {
            self.usage.has_lost_pointer |= state.may_read_pointer(at, bytes);
        }
    }

    fn note_saved(&mut self, value: Value) {
        self.stores_return_address |= value == Value::ReturnAddress;
        if let Value::Argument(register @ ..16) = value {
            self.saved |= 1 << register;
        }
    }

    pub fn push(&mut self, state: &mut State, value: Value, bytes: u64) {
        let rsp = state.rsp().lowered(bytes as i64);
        state.set_rsp(rsp);
        self.usage.reach(rsp);
        state.expose(value);
        self.note_saved(value);
        state.set_slot(rsp, bytes, value, self.image);
    }

    pub fn pop(&mut self, state: &mut State, bytes: u64) -> Value {
        let rsp = state.rsp();
        state.set_rsp(rsp.raised(bytes as i64));
        state.slot(rsp, bytes).unwrap_or(Value::Opaque)
    }

    pub fn load_rsp(&mut self, state: &mut State, value: Value, ip: u64) {
        let old = state.rsp();
        let new = match (value, state.exposed) {
            (Value::Stack(new), _) => {
                if new.base == Base::Entry {
                    state.stack = WhichStack::Callers;
                } else if new.base == Base::Dynamic
                    && (old.base != new.base || new.depth >= old.depth)
                {
                    self.usage.allocas.insert(ip);
                }
                if new.depth - old.depth > PAGE_BYTES && state.stack == WhichStack::Callers {
                    self.usage.note_long_step(ip, (new.depth - old.depth) as u64);
                }
                new
            }
            // It may have been worked out from this frame's own address.
            (Value::Computed | Value::Inside(_) | Value::Steps(_), Some(_)) => {
                self.usage.allocas.insert(ip);
                old.dynamic()
            }
            _ => self.switch_stack(state, value, ip),
        };
        state.set_rsp(new);
        self.usage.reach(new);
    }

    fn switch_stack(&mut self, state: &mut State, top: Value, ip: u64) -> Pointer {
        let is_fixed = matches!(top, Value::Constant(_));
        let is_new = is_fixed || self.is_program_entry;
        state.stack = if is_new { WhichStack::New } else { WhichStack::Resumed };
        self.usage.switch.get_or_insert(ip);
        // The entry's figure leaves out the return address that every other function has.
        let empty = if self.is_program_entry { self.image.word as i64 } else { 0 };
        // An rsp from memory may be one that this function saved.
        let depth = state.exposed.filter(|_| !is_fixed).unwrap_or(empty).max(empty);
        let may_be_below_alloca = !is_new && !self.usage.allocas.is_empty();
        Pointer {
            depth,
            base: if may_be_below_alloca { Base::Dynamic } else { Base::Anchor(ip as u32) },
        }
    }
}

fn operand_bytes_in_memory(instruction: &Instruction) -> u64 {
    match instruction.memory_size().size() {
        // `xsave` writes as much as the CPU has.
        0 => 1 << 16,
        bytes => bytes as u64,
    }
}

fn is_thread_local(instruction: &Instruction) -> bool {
    matches!(instruction.segment_prefix(), Register::FS | Register::GS)
}
