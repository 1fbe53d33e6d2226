//! Lazy flags: the last result and its carries are stored, and each flag is computed when it is
//! read.

use crate::cpu::{get_unused_bits, sign_extend};
use iced_x86::ConditionCode;
use std::cmp::Ordering;

pub(crate) const CARRY: u64 = 1;
pub(crate) const PARITY: u64 = 1 << 2;
pub(crate) const AUXILIARY_CARRY: u64 = 1 << 4;
pub(crate) const ZERO: u64 = 1 << 6;
pub(crate) const SIGN: u64 = 1 << 7;
pub(crate) const TRAP: u64 = 1 << 8;
pub(crate) const DIRECTION: u64 = 1 << 10;
pub(crate) const OVERFLOW: u64 = 1 << 11;
pub(crate) const STATUS: u64 = CARRY | PARITY | AUXILIARY_CARRY | ZERO | SIGN | OVERFLOW;

// The bits of `Flags::details`. The top two are the carries out of the result's top two bits.
const CARRY_OUT: u32 = 1 << 31;
const CARRY_INTO_SIGN: u32 = 1 << 30;
const NIBBLE_CARRY: u32 = 1 << 3;
// No result is both zero and negative, or zero with odd parity, but `popf` can set those
// combinations.
const FLIP_SIGN: u32 = 1;
const FLIP_PARITY: u32 = 1 << 1;
const UNDEFINED_SHIFT: u32 = 8;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Flags {
    /// The last result, sign-extended.
    result: i64,
    details: u32,
    /// Every flag that is not in [`STATUS`].
    control: u32,
}

impl Flags {
    pub fn new(bits: u64) -> Self {
        let mut flags = Self { result: 0, details: 0, control: (bits & !STATUS) as u32 };
        flags.set_status(bits, 0);
        flags
    }

    /// The value of rflags.
    pub fn get_rflags(&self) -> u64 {
        let bit = |set: bool, flag: u64| u64::from(set) * flag;
        u64::from(self.control)
            | bit(self.is_carry_set(), CARRY)
            | bit(self.is_parity_set(), PARITY)
            | bit(self.details & NIBBLE_CARRY != 0, AUXILIARY_CARRY)
            | bit(self.is_zero_set(), ZERO)
            | bit(self.is_sign_set(), SIGN)
            | bit(self.is_overflow_set(), OVERFLOW)
    }

    /// The flags whose current value the manuals leave undefined.
    #[inline(always)]
    pub fn get_undefined(&self) -> u64 {
        u64::from(self.details >> UNDEFINED_SHIFT) & STATUS
    }

    #[inline(always)]
    pub fn is_control_set(&self, flag: u64) -> bool {
        u64::from(self.control) & flag != 0
    }

    /// Sets the flags for an addition or subtraction. `carries` holds the carry or borrow out of
    /// each bit.
    #[inline(always)]
    pub fn set_sum(&mut self, result: u64, carries: u64, size: u8) {
        let top = (carries.wrapping_shl(get_unused_bits(size)) >> 32) as u32;
        self.result = sign_extend(result, size);
        self.details = top & (CARRY_OUT | CARRY_INTO_SIGN) | carries as u32 & NIBBLE_CARRY;
    }

    /// Derives SF, ZF and PF from `result`, and marks the flags in `undefined` as undefined.
    #[inline(always)]
    pub fn set_result(
        &mut self,
        result: u64,
        size: u8,
        carry: bool,
        overflow: bool,
        undefined: u64,
    ) {
        self.result = sign_extend(result, size);
        self.details = encode_carries(carry, overflow) | (undefined as u32) << UNDEFINED_SHIFT;
    }

    /// Sets CF and OF, and preserves the other flags. `undefined` may contain only those two.
    #[inline(always)]
    pub fn set_carry_and_overflow(&mut self, carry: bool, overflow: bool, undefined: u64) {
        self.details &=
            !(CARRY_OUT | CARRY_INTO_SIGN | ((CARRY | OVERFLOW) as u32) << UNDEFINED_SHIFT);
        self.details |= encode_carries(carry, overflow) | (undefined as u32) << UNDEFINED_SHIFT;
    }

    /// Restores the carry flag of `previous`.
    #[inline(always)]
    pub fn restore_carry(&mut self, previous: Self) {
        let changed = (self.details ^ previous.details) & CARRY_OUT;
        self.details ^= changed | changed >> 1;
        self.details |= previous.details & (CARRY as u32) << UNDEFINED_SHIFT;
    }

    /// Sets all of [`STATUS`] from `bits`.
    #[inline(always)]
    pub fn set_status(&mut self, bits: u64, undefined: u64) {
        let has = |flag: u64| bits & flag != 0;
        self.set_result(u64::from(!has(ZERO)) << 8, 8, has(CARRY), has(OVERFLOW), undefined);
        self.details |= (u32::from(has(AUXILIARY_CARRY)) * NIBBLE_CARRY)
            | (u32::from(has(SIGN)) * FLIP_SIGN)
            | (u32::from(!has(PARITY)) * FLIP_PARITY);
    }

    /// Copies the flags in `mask` from `bits`, marks those in `undefined` as undefined, and
    /// preserves the others.
    pub fn update_bits(&mut self, mask: u64, bits: u64, undefined: u64) {
        let bits = self.get_rflags() & !mask | bits & mask;
        self.control = (bits & !STATUS) as u32;
        self.set_status(bits, self.get_undefined() & !mask | undefined);
    }

    #[inline(always)]
    pub fn is_carry_set(&self) -> bool {
        self.details & CARRY_OUT != 0
    }

    #[inline(always)]
    pub fn is_zero_set(&self) -> bool {
        self.result == 0
    }

    #[inline(always)]
    fn is_overflow_set(&self) -> bool {
        (self.details ^ self.details << 1) & CARRY_OUT != 0
    }

    #[inline(always)]
    fn is_sign_set(&self) -> bool {
        (self.result < 0) != (self.details & FLIP_SIGN != 0)
    }

    #[inline(always)]
    fn is_parity_set(&self) -> bool {
        (self.result as u8).count_ones().is_multiple_of(2) != (self.details & FLIP_PARITY != 0)
    }

    #[inline(always)]
    pub fn evaluate_condition(&self, condition: ConditionCode) -> bool {
        let less = self.is_sign_set() != self.is_overflow_set();
        match condition {
            ConditionCode::None => true,
            ConditionCode::o => self.is_overflow_set(),
            ConditionCode::no => !self.is_overflow_set(),
            ConditionCode::b => self.is_carry_set(),
            ConditionCode::ae => !self.is_carry_set(),
            ConditionCode::e => self.is_zero_set(),
            ConditionCode::ne => !self.is_zero_set(),
            ConditionCode::be => self.is_carry_set() | self.is_zero_set(),
            ConditionCode::a => !(self.is_carry_set() | self.is_zero_set()),
            ConditionCode::s => self.is_sign_set(),
            ConditionCode::ns => !self.is_sign_set(),
            ConditionCode::p => self.is_parity_set(),
            ConditionCode::np => !self.is_parity_set(),
            ConditionCode::l => less,
            ConditionCode::ge => !less,
            ConditionCode::le => less | self.is_zero_set(),
            ConditionCode::g => !(less | self.is_zero_set()),
        }
    }
}

#[inline(always)]
fn encode_carries(carry: bool, overflow: bool) -> u32 {
    u32::from(carry) << 31 | u32::from(carry != overflow) << 30
}

/// The flags that a floating-point comparison sets. `None` is unordered.
#[inline(always)]
pub(crate) fn encode_comparison(order: Option<Ordering>) -> u64 {
    match order {
        Some(Ordering::Greater) => 0,
        Some(Ordering::Less) => CARRY,
        Some(Ordering::Equal) => ZERO,
        None => ZERO | PARITY | CARRY,
    }
}
