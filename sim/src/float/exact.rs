//! Arithmetic on finite numbers and zeros, before rounding.
//!
//! With 64-bit significands, each result rounds as the exact result would. With wider significands
//! it is accurate to about 120 bits, which the power series rely on.

use super::{Class, LEADING_BIT, Real};
use std::cmp::Ordering;
use std::ops::{Add, Div, Mul, Neg, Sub};

/// Shifts `value` right by `count`, and sets the lowest (sticky) bit if any set bit is shifted out.
#[inline(always)]
pub(super) fn shift_sticky(value: u128, count: u32) -> u128 {
    let kept = value.unbounded_shr(count);
    kept | u128::from(kept.unbounded_shl(count) != value)
}

#[inline(always)]
fn split_halves(value: u128) -> (u128, u128) {
    (value >> 64, u128::from(value as u64))
}

impl Real {
    /// Multiplies by 2^`power`.
    #[inline(always)]
    pub fn scale_exponent(self, power: i32) -> Self {
        Self { exponent: self.exponent + power, is_denormal: false, ..self }
    }

    /// Compares absolute values. Either may be infinite.
    #[inline(always)]
    pub(super) fn compare_magnitude(self, other: Self) -> Ordering {
        let key = |real: Self| match real.class {
            Class::Zero => (i32::MIN, 0),
            Class::Finite => (real.exponent, real.significand),
            _ => (i32::MAX, 0),
        };
        key(self).cmp(&key(other))
    }

    /// The square root of a positive number with at most 64 significant bits.
    pub(super) fn compute_sqrt(self) -> Self {
        let square = if self.exponent & 1 == 0 { self.significand >> 1 } else { self.significand };
        let root = square.isqrt();
        let remainder = square - root * root;
        let fraction = u128::from(remainder > root) << 63 | u128::from(remainder != 0);
        Self::new_finite(self.exponent >> 1, root << 64 | fraction)
    }

    /// Divides by the top 64 bits of `divisor`.
    #[inline(always)]
    fn divide_short(self, divisor: Self) -> Self {
        let dividend = shift_sticky(self.significand, 1);
        let divisor_high = (divisor.significand | LEADING_BIT) >> 64;
        let high = dividend / divisor_high;
        let remainder = (dividend - high * divisor_high) << 64;
        let low = remainder / divisor_high;
        let significand = high << 64 | low | u128::from(low * divisor_high != remainder);
        Self::new_normalised(
            self.is_negative != divisor.is_negative,
            self.exponent - divisor.exponent,
            significand,
        )
    }
}

impl Neg for Real {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self.with_sign(!self.is_negative)
    }
}

impl Add for Real {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        let (large, small) =
            if self.compare_magnitude(other).is_ge() { (self, other) } else { (other, self) };
        if small.class == Class::Zero {
            return large;
        }
        let a = shift_sticky(large.significand, 1);
        let b = shift_sticky(small.significand, large.exponent.abs_diff(small.exponent) + 1);
        let sum = if large.is_negative == small.is_negative { a + b } else { a - b };
        Self::new_normalised(large.is_negative, large.exponent + 1, sum)
    }
}

impl Sub for Real {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl Mul for Real {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        let (a, a_low) = split_halves(self.significand);
        let (b, b_low) = split_halves(other.significand);
        let product = a * b + ((a * b_low) >> 64) + ((a_low * b) >> 64);
        Self::new_normalised(
            self.is_negative != other.is_negative,
            self.exponent + other.exponent + 1,
            product,
        )
    }
}

impl Div for Real {
    type Output = Self;

    #[inline(always)]
    fn div(self, divisor: Self) -> Self {
        let estimate = self.divide_short(divisor);
        match split_halves(divisor.significand) {
            (_, 0) => estimate,
            _ => estimate + (self - estimate * divisor).divide_short(divisor),
        }
    }
}
