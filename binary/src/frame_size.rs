//! What a function's instructions say about the size of its frame.

use crate::Binary;
use crate::unwind::KnownRegisters;
use iced_x86::{
    ConditionCode, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};
use stackmon::Registers;
use stackmon_process::layout::{PAGE_BYTES, RED_ZONE_BYTES};

/// More than the longest unrolled sequence of probes that gcc or LLVM emits.
const MAX_PROBE_INSTRUCTIONS: usize = 64;

/// Whether `instruction` touches the stack in the way that gcc's and LLVM's probes do.
pub(crate) fn is_stack_probe(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Or | Mnemonic::Xor)
        && instruction.op0_kind() == OpKind::Memory
        && instruction.memory_base().full_register() == Register::RSP
        && instruction.try_immediate(1).is_ok_and(|value| value == 0)
}

impl Binary {
    /// The rsp that the innermost frame has once it is fully allocated. With stack probes a frame
    /// grows one page at a time, so an overflow stops it at a probe with only a part allocated.
    /// At any other instruction this is the present rsp.
    /// `read_word` gives the word of the binary's width at an address.
    pub fn get_rsp_after_probes(
        &self,
        registers: &Registers,
        read_word: impl Fn(u64) -> Option<u64>,
    ) -> u64 {
        let rsp = self.width().truncate(registers.rsp());
        if !self.instruction_at(registers.rip).is_some_and(|it| is_stack_probe(&it)) {
            return rsp;
        }
        self.evaluate_probes(registers, &read_word).unwrap_or(rsp)
    }

    /// The size of the fixed frame of the function that is stopped at the stack probe at `address`,
    /// from its prologue alone. This serves where the registers at the probe are not all known.
    pub fn get_probed_frame_bytes(&self, address: u64) -> Option<u64> {
        /// Any address from which a frame of up to 2 GiB can be subtracted.
        const CFA: u64 = 0xf000_0000;
        self.instruction_at(address).filter(is_stack_probe)?;
        let mut registers = Registers::default();
        let mut rsp = CFA - self.width().get_byte_count();
        for instruction in self.decode_range(self.function_at(address)?.addresses.clone()) {
            registers.rip = instruction.ip();
            match (instruction.mnemonic(), instruction.op0_register().full_register()) {
                (Mnemonic::Push, _) => rsp -= self.width().get_byte_count(),
                (Mnemonic::Endbr32 | Mnemonic::Endbr64, _) | (Mnemonic::Mov, Register::RBP) => {}
                _ => break,
            }
        }
        registers.general[Registers::RSP] = rsp;
        CFA.checked_sub(self.evaluate_probes(&registers, &|_| None)?)
    }

    /// Evaluates the rest of a probe sequence, and skips a loop by setting rsp to its limit.
    fn evaluate_probes(
        &self,
        start: &Registers,
        read_word: &dyn Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        // Signed, since a frame of many gigabytes takes rsp below zero.
        let is_at_or_below = |address: u64, rsp: u64| address as i64 <= rsp as i64;
        let mut registers = KnownRegisters::all(start, self.width());
        let (mut rip, mut is_at_limit) = (start.rip, false);
        let mut info = InstructionInfoFactory::new();
        for _ in 0..MAX_PROBE_INSTRUCTIONS {
            let instruction = self.instruction_at(rip)?;
            let rsp = registers.get(Registers::RSP)?;
            rip = instruction.next_ip();
            match instruction.flow_control() {
                FlowControl::Next if instruction.stack_pointer_increment() == 0 => {}
                FlowControl::UnconditionalBranch => rip = instruction.near_branch_target(),
                FlowControl::ConditionalBranch if is_at_limit => {
                    use ConditionCode::{ae, be, e, ge, le};
                    if matches!(instruction.condition_code(), e | ae | be | ge | le) {
                        rip = instruction.near_branch_target();
                    }
                }
                _ => break,
            }
            if instruction.rflags_modified() != 0 {
                is_at_limit = false;
            }
            let operands = [0, 1].map(|index| instruction.op_register(index).full_register());
            if let (Mnemonic::Cmp, [Register::RSP, limit] | [limit, Register::RSP]) =
                (instruction.mnemonic(), operands)
                && limit.is_gpr()
            {
                let limit = registers.get(limit.number())?;
                if is_at_or_below(limit, rsp) {
                    registers.set(Registers::RSP, Some(limit));
                }
                is_at_limit = true;
                continue;
            }
            let result = evaluate_result(&instruction, &registers, read_word);
            if operands[0] == Register::RSP {
                let Some(new_rsp) = result.filter(|&new_rsp| is_at_or_below(new_rsp, rsp)) else {
                    break;
                };
                // The step that is not a whole page is the remainder, and the last.
                if rsp.wrapping_sub(new_rsp) != PAGE_BYTES {
                    return Some(new_rsp);
                }
            }
            for used in info.info(&instruction).used_registers() {
                let register = used.register().full_register();
                let is_written = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
                match register {
                    _ if !is_written || !register.is_gpr() => {}
                    _ if register == operands[0] => registers.set(register.number(), result),
                    Register::RSP => return Some(rsp),
                    _ => registers.set(register.number(), None),
                }
            }
        }
        registers.get(Registers::RSP)
    }

    /// An upper limit of the frame of the function at `address`, if each of its instructions runs
    /// once and subtracts only constants from rsp. A larger frame has grown at run time.
    pub fn get_max_fixed_frame_bytes(&self, address: u64) -> Option<u64> {
        let parts: Vec<_> = match self.function_at(address) {
            Some(function) => self.get_parts(function).map(|it| it.addresses.clone()).collect(),
            None => vec![self.described_function(address)?],
        };
        let instructions = parts.into_iter().flat_map(|part| self.decode_range(part));
        let mut bytes = self.width().get_byte_count() + RED_ZONE_BYTES;
        // Registers that hold a copy of rsp, from which a probe loop's limit is subtracted.
        let mut rsp_copy = Register::None;
        for instruction in instructions {
            let [first, second] =
                [0, 1].map(|index| instruction.op_register(index).full_register());
            let immediate =
                instruction.try_immediate(1).ok().map(|value| match instruction.op1_kind() {
                    OpKind::Immediate32 => i64::from(value as i32),
                    _ => value as i64,
                });
            let is_stack_pointer = first == Register::RSP || first.is_gpr() && first == rsp_copy;
            let decrement = match (instruction.mnemonic(), immediate) {
                (Mnemonic::Sub, Some(value)) if is_stack_pointer => value,
                (Mnemonic::Add | Mnemonic::And, Some(value)) if is_stack_pointer => {
                    value.saturating_neg()
                }
                (Mnemonic::Lea, _)
                    if instruction.memory_base().full_register() == Register::RSP =>
                {
                    -i64::from(instruction.memory_displacement32() as i32)
                }
                // A frame of 2 GiB or more takes its size from a register.
                (Mnemonic::Mov, Some(value))
                    if (1 << 31..1 << 40).contains(&value.unsigned_abs()) =>
                {
                    value.abs()
                }
                (Mnemonic::Mov, _) if second == Register::RSP => {
                    rsp_copy = first;
                    0
                }
                _ => -i64::from(instruction.stack_pointer_increment()),
            };
            bytes = bytes.saturating_add(decrement.max(0) as u64);
        }
        Some(bytes)
    }
}

/// The value that `instruction` leaves in its first operand, for the arithmetic that probes use.
fn evaluate_result(
    instruction: &Instruction,
    registers: &KnownRegisters,
    read_word: &dyn Fn(u64) -> Option<u64>,
) -> Option<u64> {
    let read_register = |register: Register| match register {
        _ if register.is_gpr64() || register.is_gpr32() => {
            registers.get(register.full_register().number())
        }
        _ => None,
    };
    let destination = instruction.op0_register();
    let get_address = || {
        instruction.virtual_address(1, 0, |register, _, _| match register {
            Register::DS | Register::SS => Some(0),
            _ => read_register(register),
        })
    };
    let get_source = || match instruction.op1_kind() {
        OpKind::Memory => read_word(get_address()?),
        OpKind::Register => read_register(instruction.op1_register()),
        _ => instruction.try_immediate(1).ok(),
    };
    let result = match instruction.mnemonic() {
        Mnemonic::Mov => get_source()?,
        Mnemonic::Add => read_register(destination)?.wrapping_add(get_source()?),
        Mnemonic::Sub => read_register(destination)?.wrapping_sub(get_source()?),
        Mnemonic::And => read_register(destination)? & get_source()?,
        Mnemonic::Lea => get_address()?,
        _ => return None,
    };
    match destination.size() {
        8 => Some(result),
        4 => Some(u64::from(result as u32)),
        _ => None,
    }
}
