//! Invariants about the registers that are known at translation time. Each one eliminates a
//! run-time check.

use super::reservation::MARGIN;
use iced_x86::{Instruction, MemoryOperand, Mnemonic, OpKind, Register};
use stackmon_process::layout::{ADDRESS_SPACE_BYTES, RED_ZONE_BYTES};

/// The maximum change of rsp that is checked ahead of time. It is much smaller than the guard.
pub(super) const MAX_RSP_STEP: i64 = 1 << 20;

/// Invariants about the stack. They carry over from trace to trace, so one address may have several
/// translations. Regardless of them, rsp lies between `lowest_rsp` and the innermost call's slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct StackInvariants {
    /// The address of the innermost call's slot, minus rsp.
    pub slot: Option<i64>,
    /// rbp minus rsp.
    pub rbp: Option<i64>,
    /// The number of bytes below rsp that can be used without a new peak.
    pub free_bytes: i64,
}

impl StackInvariants {
    pub const AFTER_CALL: Self = Self { slot: Some(0), rbp: None, free_bytes: 0 };

    pub fn from_registers(rsp: u64, rbp: u64, slot: u64, lowest_rsp: u64) -> Self {
        let offset_from_rsp =
            |address: u64| (rsp..=slot).contains(&address).then(|| (address - rsp) as i64);
        let free_bytes = if rsp - lowest_rsp >= RED_ZONE_BYTES { RED_ZONE_BYTES as i64 } else { 0 };
        Self { slot: offset_from_rsp(slot), rbp: offset_from_rsp(rbp), free_bytes }
    }

    /// Whether code translated for `required` is correct and optimal when `self` holds.
    pub fn satisfies_invariants(&self, required: &Self) -> bool {
        self.slot == required.slot
            && self.rbp == required.rbp
            && self.free_bytes >= required.free_bytes
    }

    /// The offset of `address` from rsp, if it is known.
    pub fn get_stack_offset(&self, address: &MemoryOperand) -> Option<i64> {
        let base = match (address.base, address.index) {
            (Register::RSP, Register::None) => 0,
            (Register::RBP, Register::None) => self.rbp?,
            _ => return None,
        };
        Some(base + address.displacement).filter(|offset| offset.abs() <= MAX_RSP_STEP)
    }

    pub fn move_rsp(&mut self, bytes: i64) {
        self.slot = self.slot.map(|slot| slot - bytes);
        self.rbp = self.rbp.map(|rbp| rbp - bytes);
        self.free_bytes += bytes;
    }
}

/// A value-range analysis of the other registers, within one trace.
#[derive(Clone, Copy, Default)]
pub(super) struct RegisterBounds {
    /// An upper bound on the absolute value of each register.
    magnitudes: [Option<u64>; 16],
    /// A displacement from each register at which a write has passed its check.
    checked_writes: [Option<i64>; 16],
}

impl RegisterBounds {
    /// Whether an access at `address` is proved to lie within the guest's memory or its margins.
    pub fn is_within_margins(&self, address: &MemoryOperand, invariants: &StackInvariants) -> bool {
        self.get_address_bound(address, invariants)
            .is_some_and(|bound| bound < MARGIN - ADDRESS_SPACE_BYTES)
    }

    /// Records a successful access, which proves that `address` is below 4 GiB.
    pub fn record_access(
        &mut self,
        address: &MemoryOperand,
        is_write: bool,
        invariants: &StackInvariants,
    ) {
        if address.base == Register::None {
            return;
        }
        let base = address.base.number();
        let offset_bound =
            self.get_address_bound(&MemoryOperand { base: Register::None, ..*address }, invariants);
        let base_bound = offset_bound.map(|bound| bound.saturating_add(ADDRESS_SPACE_BYTES));
        self.magnitudes[base] = self.magnitudes[base].into_iter().chain(base_bound).min();
        if is_write && address.index == Register::None && !self.follows_checked_write(address) {
            self.checked_writes[base] = Some(address.displacement);
        }
    }

    /// Whether a write at `address` is proved either to fault or not to be a new peak.
    pub fn is_write_safe(&self, address: &MemoryOperand, invariants: &StackInvariants) -> bool {
        const BELOW_ANY_GUARD: u64 = 1 << 31;
        self.get_address_bound(address, invariants).is_some_and(|bound| bound <= BELOW_ANY_GUARD)
            || self.follows_checked_write(address)
    }

    /// Whether `address` is just above a checked write. It then either hits the guard or is not a
    /// new peak.
    fn follows_checked_write(&self, address: &MemoryOperand) -> bool {
        address.index == Register::None
            && address.base != Register::None
            && self.checked_writes[address.base.number()].is_some_and(|checked| {
                (checked..checked + MAX_RSP_STEP).contains(&address.displacement)
            })
    }

    /// Records that `register` now holds the value that `source` had under the `previous` bounds.
    pub fn inherit_write(&mut self, register: Register, source: &MemoryOperand, previous: &Self) {
        let checked = previous.checked_writes[source.base.number()];
        self.checked_writes[register.number()] = checked.map(|offset| offset - source.displacement);
    }

    pub fn set_bound(&mut self, register: Register, magnitude: Option<u64>) {
        let number = register.full_register().number();
        self.magnitudes[number] = magnitude;
        self.checked_writes[number] = None;
    }

    /// The register that `instruction` writes and a bound on its absolute value, if one is known.
    pub fn get_result_bound(
        &self,
        instruction: &Instruction,
        address: Option<&MemoryOperand>,
        invariants: &StackInvariants,
    ) -> Option<(Register, u64)> {
        use Mnemonic::*;
        let first = instruction.op0_register();
        let second = || match instruction.op1_kind() {
            OpKind::Register if instruction.op1_register().is_gpr64() => {
                self.get_bound(instruction.op1_register(), invariants)
            }
            _ => instruction.try_immediate(1).ok().map(|value| (value as i64).unsigned_abs()),
        };
        let bits = 8 * first.size() as u64;
        let immediate =
            if instruction.op_count() == 2 { instruction.try_immediate(1).ok() } else { None };
        let mask = immediate.filter(|&mask| bits >= 32 && mask < 1 << 31);
        let count = immediate.filter(|count| bits >= 32 && (1..bits).contains(count));
        let magnitude = match instruction.mnemonic() {
            Cdqe => return Some((Register::RAX, 1 << 31)),
            Movzx if first.size() >= 4 => 1 << 16,
            And if let Some(mask) = mask => mask,
            Shr if let Some(count) = count => u64::MAX >> (64 - bits) >> count,
            Mov | Movsx | Lea | Add | Sub | And | Or | Xor | Inc | Dec | Neg if bits == 32 => {
                1 << 32
            }
            _ if !first.is_gpr64() => return None,
            Movsx | Movsxd => 1 << 31,
            Mov => second()?,
            Lea => self.get_address_bound(address?, invariants)?,
            Add | Sub => self.get_bound(first, invariants)?.checked_add(second()?)?,
            Inc | Dec => self.get_bound(first, invariants)?.checked_add(1)?,
            Shl => self.get_bound(first, invariants)?.checked_mul(1 << count?)?,
            _ => return None,
        };
        Some((first, magnitude))
    }

    fn get_address_bound(
        &self,
        address: &MemoryOperand,
        invariants: &StackInvariants,
    ) -> Option<u64> {
        let scaled =
            self.get_bound(address.index, invariants)?.checked_mul(address.scale.into())?;
        let base = self.get_bound(address.base, invariants)?;
        base.checked_add(scaled)?.checked_add(address.displacement.unsigned_abs())
    }

    fn get_bound(&self, register: Register, invariants: &StackInvariants) -> Option<u64> {
        match (register, invariants.rbp) {
            (Register::None, _) => Some(0),
            (Register::RSP, _) => Some(ADDRESS_SPACE_BYTES),
            (Register::RBP, Some(offset)) => Some(ADDRESS_SPACE_BYTES + offset.unsigned_abs()),
            _ => self.magnitudes[register.number()],
        }
    }
}
