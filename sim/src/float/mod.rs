//! Software floating point for all three formats, with x86's exceptions and NaN rules.
//!
//! A value is unpacked into a [`Real`]. An operation gives a `Real` that is exact except for a
//! sticky bit, and [`FloatContext::round_and_pack`] converts that to a format. Existing libraries
//! lack what x87 needs: precision control, the direction of the last rounding, and the results of
//! unmasked exceptions.

mod exact;
mod operations;
mod round;
mod series;
mod transcendental;

pub(crate) use operations::Arithmetic;
pub(crate) use series::{LN_2, LOG2_10, LOG2_E, LOG10_2, PI};

pub(crate) const INVALID: u16 = 1;
pub(crate) const DENORMAL: u16 = 1 << 1;
pub(crate) const ZERO_DIVIDE: u16 = 1 << 2;
pub(crate) const OVERFLOW: u16 = 1 << 3;
pub(crate) const UNDERFLOW: u16 = 1 << 4;
pub(crate) const PRECISION: u16 = 1 << 5;
/// The exceptions that the operands raise, before a result is computed.
pub(crate) const PRE_COMPUTATION: u16 = INVALID | DENORMAL | ZERO_DIVIDE;

const LEADING_BIT: u128 = 1 << 127;
const QUIET_BIT: u128 = 1 << 126;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    /// The number of significand bits, including the leading one.
    pub precision: u32,
    exponent_bits: u32,
}

impl Format {
    pub const SINGLE: Self = Self { precision: 24, exponent_bits: 8 };
    pub const DOUBLE: Self = Self { precision: 53, exponent_bits: 11 };
    pub const EXTENDED: Self = Self { precision: 64, exponent_bits: 15 };

    #[inline(always)]
    pub const fn get_total_bits(self) -> u32 {
        1 + self.exponent_bits + self.get_stored_bits()
    }

    /// The number of stored significand bits. Only the extended format stores its leading bit.
    #[inline(always)]
    const fn get_stored_bits(self) -> u32 {
        if self.precision == 64 { 64 } else { self.precision - 1 }
    }

    #[inline(always)]
    const fn get_bias(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    /// Unpacks the value in the low bits of `bits`.
    #[inline(always)]
    pub fn unpack_bits(self, bits: u128) -> Real {
        let is_negative = bits >> (self.get_total_bits() - 1) & 1 != 0;
        let biased_exponent = (bits >> self.get_stored_bits()) as i32 & (2 * self.get_bias() + 1);
        let mut significand = bits << (128 - self.get_stored_bits());
        if self != Self::EXTENDED {
            significand = significand >> 1 | u128::from(biased_exponent != 0) << 127;
        }
        if biased_exponent == 0 {
            let real = Real::new_normalised(is_negative, 1 - self.get_bias(), significand);
            return Real { is_denormal: significand != 0, ..real };
        }
        let class = match significand {
            ..LEADING_BIT => Class::Unsupported,
            _ if biased_exponent <= 2 * self.get_bias() => Class::Finite,
            LEADING_BIT => Class::Infinite,
            _ => Class::Nan,
        };
        Real {
            significand,
            exponent: biased_exponent - self.get_bias(),
            class,
            is_negative,
            is_denormal: false,
        }
    }

    /// Packs a value that is representable in this format. A denormal must have the minimum
    /// exponent and no leading bit.
    #[inline(always)]
    pub fn pack_real(self, real: Real) -> u128 {
        let biased_exponent = match real.class {
            _ if real.significand < LEADING_BIT => 0,
            Class::Finite => real.exponent + self.get_bias(),
            _ => 2 * self.get_bias() + 1,
        };
        let stored =
            real.significand >> (128 - self.precision) & ((1 << self.get_stored_bits()) - 1);
        u128::from(real.is_negative) << (self.get_total_bits() - 1)
            | (biased_exponent as u128) << self.get_stored_bits()
            | stored
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Zero,
    Finite,
    Infinite,
    Nan,
    /// An extended-precision encoding that the 387 and later do not support, or an empty register.
    Unsupported,
}

/// An unpacked value. A finite one is `significand * 2^(exponent - 127)`, with the top bit of the
/// significand set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Real {
    significand: u128,
    pub exponent: i32,
    pub class: Class,
    pub is_negative: bool,
    /// Whether the value was unpacked from a denormal.
    pub is_denormal: bool,
}

impl Real {
    pub const ZERO: Self = Self::from_class(Class::Zero, 0);
    pub const ONE: Self = Self::new_finite(0, LEADING_BIT);
    pub const INFINITY: Self = Self::from_class(Class::Infinite, LEADING_BIT);
    pub const UNSUPPORTED: Self = Self::from_class(Class::Unsupported, 0);
    /// The result of an invalid operation.
    pub const INDEFINITE: Self =
        Self::from_class(Class::Nan, LEADING_BIT | QUIET_BIT).with_sign(true);

    const fn from_class(class: Class, significand: u128) -> Self {
        Self { class, ..Self::new_finite(0, significand) }
    }

    const fn new_finite(exponent: i32, significand: u128) -> Self {
        Self { significand, exponent, class: Class::Finite, is_negative: false, is_denormal: false }
    }

    #[inline(always)]
    fn new_normalised(is_negative: bool, exponent: i32, significand: u128) -> Self {
        match significand.leading_zeros() {
            128 => Self::ZERO,
            zeros => Self::new_finite(exponent - zeros as i32, significand << zeros),
        }
        .with_sign(is_negative)
    }

    #[inline(always)]
    pub fn from_integer(value: i64) -> Self {
        Self::new_normalised(value < 0, 127, value.unsigned_abs().into())
    }

    #[inline(always)]
    pub const fn with_sign(self, is_negative: bool) -> Self {
        Self { is_negative, ..self }
    }

    /// Whether this is a NaN, or an unsupported encoding, which is treated as one.
    #[inline(always)]
    pub fn is_nan(self) -> bool {
        matches!(self.class, Class::Nan | Class::Unsupported)
    }

    #[inline(always)]
    fn is_signalling(self) -> bool {
        self.is_nan() && (self.class == Class::Unsupported || self.significand & QUIET_BIT == 0)
    }
}

/// The rounding modes, in the order of their encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    Nearest,
    Down,
    Up,
    TowardZero,
}

/// The modes that one instruction runs under, and the exceptions that it has raised.
#[derive(Clone, Copy)]
pub(crate) struct FloatContext {
    pub rounding: Rounding,
    pub masked: u16,
    pub raised: u16,
    /// Whether the last rounding was away from zero.
    pub rounded_up: bool,
    is_x87: bool,
    flush_to_zero: bool,
    denormals_are_zero: bool,
}

impl FloatContext {
    #[inline(always)]
    pub fn from_x87_control(control: u16) -> Self {
        Self {
            rounding: match control >> 10 & 3 {
                0 => Rounding::Nearest,
                1 => Rounding::Down,
                2 => Rounding::Up,
                _ => Rounding::TowardZero,
            },
            masked: control & 0x3f,
            raised: 0,
            rounded_up: false,
            is_x87: true,
            flush_to_zero: false,
            denormals_are_zero: false,
        }
    }

    #[inline(always)]
    pub fn from_mxcsr(mxcsr: u32) -> Self {
        let as_control_word = (mxcsr >> 3 & 0xc00 | mxcsr >> 7 & 0x3f) as u16;
        Self {
            is_x87: false,
            flush_to_zero: mxcsr & 1 << 15 != 0,
            denormals_are_zero: mxcsr & 1 << 6 != 0,
            ..Self::from_x87_control(as_control_word)
        }
    }

    /// Runs `cold_path` on a copy of `self`, so that the hot path can keep `self` in registers.
    #[inline(always)]
    fn run_cold_path(&mut self, cold_path: impl FnOnce(&mut Self) -> Real) -> Real {
        let mut copy = *self;
        let result = cold_path(&mut copy);
        self.raised = copy.raised;
        self.rounded_up = copy.rounded_up;
        result
    }

    /// The exceptions that are raised and not masked.
    #[inline(always)]
    pub fn get_unmasked(&self) -> u16 {
        self.raised & !self.masked
    }

    #[inline(always)]
    pub fn unpack_bits(&self, format: Format, bits: u128) -> Real {
        match format.unpack_bits(bits) {
            real if real.is_denormal && self.denormals_are_zero => {
                Real::ZERO.with_sign(real.is_negative)
            }
            real => real,
        }
    }
}
