//! The effect of one instruction that does not jump. Whatever is not modelled spoils what it writes.

use super::join::Join;
use super::operands::{Machine, is_high_byte, number, operand_bits, operand_bytes};
use super::state::{Comparison, Place, RAX, RBP, RDX, RSP, State};
use super::summary::PAGE_BYTES;
use super::value::{Base, Pointer, Value, low, signed};
use iced_x86::{
    ConditionCode, Instruction, InstructionInfoFactory, Mnemonic as M, OpAccess, OpKind, Register,
};

pub(crate) fn writes(access: OpAccess) -> bool {
    !matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

impl Machine<'_> {
    pub fn step(
        &mut self,
        state: &mut State,
        instruction: &Instruction,
        info: &mut InstructionInfoFactory,
    ) {
        if state.comparison.is_some() && instruction.rflags_modified() != 0 {
            state.comparison = None;
        }
        let (word, ip) = (self.image.word, instruction.ip());
        if word == 8 && state.exposed.is_some() && !self.usage.has_lost_pointer {
            self.note_untracked_read(state, instruction);
        }
        match instruction.mnemonic() {
            M::Mov | M::Xor | M::Sub | M::And
                if let Some(pointer) = self.align_low_bits(state, instruction) =>
            {
                let register = instruction.op0_register().full_register();
                self.write_register(state, register, Value::Stack(pointer), ip);
            }
            M::Nop | M::Test | M::Endbr32 | M::Endbr64 => {}
            M::Cmp => state.comparison = self.compare(state, instruction),
            M::Push => {
                self.push(state, self.read(state, instruction, 0), pushed_bytes(instruction))
            }
            M::Pop => {
                let value = self.pop(state, pushed_bytes(instruction));
                self.write(state, instruction, 0, value);
            }
            M::Enter => {
                self.push(state, state.register(RBP), word);
                let frame = state.rsp();
                state.set_register(RBP, Value::Stack(frame));
                let rest = pushed_bytes(instruction) as i64 - word as i64;
                self.load_rsp(state, Value::Stack(frame.lowered(rest)), ip);
            }
            M::Leave => {
                match state.register(RBP) {
                    frame @ Value::Stack(_) => self.load_rsp(state, frame, ip),
                    _ => state.set_rsp(state.rsp().inexact()),
                }
                let value = self.pop(state, word);
                state.set_register(RBP, value);
            }
            M::Xchg => {
                let [first, second] = [0, 1].map(|operand| self.read(state, instruction, operand));
                self.write(state, instruction, 0, second);
                self.write(state, instruction, 1, first);
            }
            M::Cdqe => {
                state.set_register(RAX, state.register(RAX).narrowed(32).sign_extended(32, 64))
            }
            // gcc -O0 rounds the size of an `alloca` with a division, even a constant one.
            M::Div
                if let (
                    Value::Constant(dividend),
                    Value::Constant(0),
                    Value::Constant(divisor @ 1..),
                ) = (
                    state.register(RAX),
                    state.register(RDX),
                    self.read(state, instruction, 0),
                ) && operand_bytes(instruction, 0) == word =>
            {
                state.set_register(RAX, Value::Constant(dividend / divisor));
                state.set_register(RDX, Value::Constant(dividend % divisor));
            }
            _ => match self.result(state, instruction) {
                Some(value) => self.write(state, instruction, 0, value),
                None => self.spoil(state, instruction, info),
            },
        }
    }

    /// The new value of the first operand, for an instruction that changes only that and the flags.
    fn result(&mut self, state: &State, instruction: &Instruction) -> Option<Value> {
        let bits = operand_bits(instruction, 0);
        let read = |operand| self.read(state, instruction, operand);
        let constant = |operand| match read(operand) {
            Value::Constant(number) => Some(number),
            _ => None,
        };
        let count = || constant(1).map(|count| count as u32 & if bits == 64 { 63 } else { 31 });
        let is_same_register = instruction.op1_kind() == OpKind::Register
            && instruction.op0_register() == instruction.op1_register();
        Some(match instruction.mnemonic() {
            M::Mov | M::Movzx => read(1),
            M::Movsx | M::Movsxd => read(1).sign_extended(operand_bits(instruction, 1), bits),
            M::Lea => self.address(state, instruction),
            M::Xor | M::Sub if is_same_register => Value::Constant(0),
            // A stack probe, or a fence.
            M::Or | M::Xor if constant(1) == Some(0) => read(0),
            M::Add => read(0).plus(read(1), bits),
            M::Sub => read(0).minus(read(1), bits),
            M::Inc => read(0).plus(Value::Constant(1), bits),
            M::Dec => read(0).minus(Value::Constant(1), bits),
            M::And => match (read(0), constant(1)?) {
                (Value::Stack(pointer), mask) if signed(mask, bits) < 0 => {
                    Value::Stack(self.aligned(pointer, low(!mask, bits), instruction.ip()))
                }
                (value, mask) => value.masked(mask),
            },
            M::Shl | M::Sal if !matches!(read(0), Value::Stack(_)) => {
                read(0).times(1 << count()?, bits)
            }
            M::Shr if !matches!(read(0), Value::Stack(_)) => read(0).shifted_right(count()?),
            M::Imul if instruction.op_count() == 3 => read(1).times(constant(2)?, bits),
            // Compilers park pointers in vector registers.
            M::Movd
            | M::Movq
            | M::Vmovd
            | M::Vmovq
            | M::Pextrd
            | M::Pextrq
            | M::Vpextrd
            | M::Vpextrq
                if instruction.op0_register().is_gpr() =>
            {
                Value::Opaque
            }
            _ if is_conditional_move(instruction) => {
                let (old, new) = (read(0), read(1));
                Join::new(self.image, &mut self.choices).values(old, new)
            }
            _ => return None,
        })
    }

    /// The new value of a pointer into the stack whose low byte or word is masked. gcc aligns to 256
    /// bytes with `mov spl, 0`, and to 64 KiB with `xor sp, sp`.
    fn align_low_bits(&self, state: &State, instruction: &Instruction) -> Option<Pointer> {
        let register = instruction.op0_register();
        if !(register.is_gpr8() || register.is_gpr16()) || is_high_byte(register) {
            return None;
        }
        let Value::Stack(pointer) = state.register(number(register)?) else { return None };
        let mask = match (instruction.mnemonic(), instruction.try_immediate(1)) {
            (M::And, Ok(mask)) | (M::Mov, Ok(mask @ 0)) => mask,
            (M::Xor | M::Sub, _) if instruction.op1_register() == register => 0,
            _ => return None,
        };
        Some(self.aligned(pointer, low(!mask, register.size() as u32 * 8), instruction.ip()))
    }

    /// `pointer` with the bits `cleared` gone. Nothing is assumed of rsp but that it is whole words.
    fn aligned(&self, pointer: Pointer, cleared: u64, ip: u64) -> Pointer {
        let word = self.image.word;
        let is_whole_words = pointer.depth % word as i64 == 0;
        let most = if is_whole_words { cleared & !(word - 1) } else { cleared };
        if most == 0 {
            return pointer;
        }
        let lowered = pointer.lowered(most as i64);
        if lowered.is_exact() {
            Pointer { base: Base::Anchor(ip as u32), ..lowered }
        } else {
            lowered
        }
    }

    fn spoil(
        &mut self,
        state: &mut State,
        instruction: &Instruction,
        info: &mut InstructionInfoFactory,
    ) {
        let info = info.info(instruction);
        let moved = instruction.stack_pointer_increment();
        for operand in 0..instruction.op_count() {
            let access = info.op_access(operand);
            match instruction.op_kind(operand) {
                OpKind::Register if access != OpAccess::Write => {
                    self.lose_sight_of(state, self.read(state, instruction, operand));
                }
                OpKind::Memory if writes(access) => {
                    let is_copy = access == OpAccess::Write || instruction.mnemonic() == M::Cmpxchg;
                    self.store(
                        state,
                        instruction,
                        if is_copy { Value::Opaque } else { Value::Computed },
                    );
                }
                OpKind::MemoryESRDI
                | OpKind::MemoryESEDI
                | OpKind::MemorySegRDI
                | OpKind::MemorySegEDI
                    if writes(access) =>
                {
                    self.store_somewhere(state, state.register(Register::RDI.number()));
                }
                _ => {}
            }
        }
        for used in info.used_registers().iter().filter(|used| writes(used.access())) {
            match number(used.register()).map(|number| (number, state.register(number))) {
                Some((RSP, _)) if moved != 0 => {}
                Some((RSP, rsp)) => {
                    state.expose(rsp);
                    self.load_rsp(state, Value::Computed, instruction.ip());
                }
                Some((number, Value::Stack(pointer))) if instruction.is_string_instruction() => {
                    state.set_register(number, Value::Stack(pointer.inexact()));
                }
                Some((number, _)) => {
                    let is_copy = instruction.mnemonic() == M::Cmpxchg || moved != 0;
                    state.set_register(
                        number,
                        if is_copy { Value::Opaque } else { Value::Computed },
                    );
                }
                None => {}
            }
        }
        if instruction.mnemonic() == M::Pushad {
            self.saved = u16::MAX;
        }
        match moved {
            ..0 => self.push(state, Value::Opaque, moved.unsigned_abs().into()),
            0 => {}
            _ => state.set_rsp(state.rsp().raised(moved.into())),
        }
    }

    fn compare(&mut self, state: &State, instruction: &Instruction) -> Option<Comparison> {
        let is_rsp = |operand| number(instruction.op_register(operand)) == Some(RSP);
        if is_rsp(0) || is_rsp(1) {
            let rsp_is_first = is_rsp(0);
            let Value::Stack(end) = self.read(state, instruction, rsp_is_first.into()) else {
                return None;
            };
            self.usage.has_probe_loop = true;
            return Some(Comparison::WithEnd { end, rsp_is_first });
        }
        let limit = low(instruction.try_immediate(1).ok()?, operand_bits(instruction, 0));
        let place = match instruction.op0_register() {
            Register::None => Place::Slot(self.slot_of(state, instruction)?),
            Register::AH | Register::CH | Register::DH | Register::BH => return None,
            register => Place::Register(number(register)?),
        };
        let bytes = operand_bytes(instruction, 0) as u8;
        Some(Comparison::WithNumber { place, bytes, number: limit.try_into().ok()? })
    }

    /// Adds to `state` that the last comparison came out as `condition`.
    pub fn learn(&mut self, state: &mut State, condition: ConditionCode) {
        use ConditionCode::{a, ae, b, be, e, g, ge, l, le, ne};
        match state.comparison {
            Some(Comparison::WithNumber { place, bytes, number }) => {
                let limit = match condition {
                    be => number,
                    b if number > 0 => number - 1,
                    _ => return,
                };
                self.limit(state, place, bytes, limit);
            }
            Some(Comparison::WithEnd { end, rsp_is_first }) => match (condition, rsp_is_first) {
                (e, _) => {
                    state.set_rsp(end);
                    self.usage.reach(end);
                }
                // A probe loop goes down a page at a time, and has at least one more to go.
                (ne, _) if is_pages_above(state.rsp(), end) => {
                    state.set_rsp(end.raised(PAGE_BYTES).inexact());
                }
                (a | ae | g | ge, true) | (b | be | l | le, false) => state.set_rsp(end.inexact()),
                _ => {}
            },
            None => {}
        }
    }

    fn limit(&self, state: &mut State, place: Place, bytes: u8, limit: u16) {
        match place {
            Place::Register(number) => {
                let old = state.register(number);
                let is_whole =
                    bytes >= 4 || old.largest().is_some_and(|last| last >> (bytes * 8) == 0);
                let is_pointer = matches!(old, Value::Stack(_));
                let new = if is_whole || is_pointer {
                    old.at_most(limit)
                } else {
                    Value::Low { bytes, limit }
                };
                state.set_register(number, new);
            }
            Place::Slot(at) => {
                let old = state.slot(at, bytes.into()).unwrap_or(Value::Opaque);
                state.set_slot(at, bytes.into(), old.at_most(limit), self.image);
            }
        }
    }
}

fn is_pages_above(rsp: Pointer, end: Pointer) -> bool {
    let left = end.depth - rsp.depth;
    end.base == Base::Dynamic || left >= 0 && left % PAGE_BYTES == 0
}

fn pushed_bytes(instruction: &Instruction) -> u64 {
    instruction.stack_pointer_increment().unsigned_abs().into()
}

fn is_conditional_move(instruction: &Instruction) -> bool {
    instruction.condition_code() != ConditionCode::None
        && instruction.op_count() == 2
        && instruction.op0_register().is_gpr()
}
