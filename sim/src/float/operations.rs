//! The basic operations, with their special cases.

use super::Class::{self, Finite, Infinite, Zero};
use super::{DENORMAL, FloatContext, INVALID, QUIET_BIT, Real, Rounding, ZERO_DIVIDE};
use std::cmp::Ordering;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// The result of one step of `fprem`.
pub(crate) struct Remainder {
    pub remainder: Real,
    /// The quotient's low bits, or `None` if more steps are needed.
    pub quotient: Option<u8>,
}

impl FloatContext {
    #[inline(always)]
    pub fn raise_invalid(&mut self) -> Real {
        self.raised |= INVALID;
        Real::INDEFINITE
    }

    #[inline(always)]
    pub fn raise_zero_divide(&mut self, is_negative: bool) -> Real {
        self.raised |= ZERO_DIVIDE;
        Real::INFINITY.with_sign(is_negative)
    }

    /// Runs `operation`, unless an operand is a NaN. A denormal operand raises its exception only
    /// if the operation raises neither invalid nor zero-divide.
    #[inline(always)]
    pub fn with_operand_checks(
        &mut self,
        a: Real,
        b: Real,
        operation: impl FnOnce(&mut Self) -> Real,
    ) -> Real {
        if a.is_nan() || b.is_nan() {
            return self.run_cold_path(move |context| context.propagate_nan(a, b));
        }
        let previous = std::mem::take(&mut self.raised);
        let result = operation(self);
        if (a.is_denormal || b.is_denormal) && self.raised & (INVALID | ZERO_DIVIDE) == 0 {
            self.raised |= DENORMAL;
        }
        self.raised |= previous;
        result
    }

    /// Applies the operand checks for a conversion of `real` to another format.
    #[inline(always)]
    pub fn check_conversion(&mut self, real: Real) -> Real {
        self.with_operand_checks(real, real, |_| real)
    }

    #[cold]
    fn propagate_nan(&mut self, a: Real, b: Real) -> Real {
        if a.class == Class::Unsupported || b.class == Class::Unsupported {
            return self.raise_invalid();
        }
        self.raised |= u16::from(a.is_signalling() || b.is_signalling()) * INVALID;
        let rank = |real: Real| (real.is_nan(), real.significand, !real.is_negative);
        let is_a_chosen = if self.is_x87 { rank(a) >= rank(b) } else { a.is_nan() };
        let chosen = if is_a_chosen { a } else { b };
        Real { significand: chosen.significand | QUIET_BIT, ..chosen }
    }

    #[inline(always)]
    pub fn compute_arithmetic(&mut self, operation: Arithmetic, a: Real, b: Real) -> Real {
        self.with_operand_checks(
            a,
            b,
            #[inline(always)]
            |context| match operation {
                Arithmetic::Add => context.compute_sum(a, b),
                Arithmetic::Subtract => context.compute_sum(a, -b),
                Arithmetic::Multiply => context.compute_product(a, b),
                Arithmetic::Divide => context.compute_quotient(a, b),
            },
        )
    }

    #[inline(always)]
    fn compute_sum(&mut self, a: Real, b: Real) -> Real {
        let has_opposite_signs = a.is_negative != b.is_negative;
        match (a.class, b.class) {
            (Infinite, Infinite) if has_opposite_signs => self.raise_invalid(),
            (Infinite, _) => a,
            (_, Infinite) => b,
            _ => match a + b {
                sum if sum.class == Zero && has_opposite_signs => {
                    sum.with_sign(self.rounding == Rounding::Down)
                }
                sum => sum,
            },
        }
    }

    #[inline(always)]
    pub(super) fn compute_product(&mut self, a: Real, b: Real) -> Real {
        match (a.class, b.class) {
            (Infinite, Zero) | (Zero, Infinite) => self.raise_invalid(),
            (Infinite, _) | (_, Infinite) => {
                Real::INFINITY.with_sign(a.is_negative != b.is_negative)
            }
            _ => a * b,
        }
    }

    #[inline(always)]
    fn compute_quotient(&mut self, a: Real, b: Real) -> Real {
        let is_negative = a.is_negative != b.is_negative;
        match (a.class, b.class) {
            (Infinite, Infinite) | (Zero, Zero) => self.raise_invalid(),
            (Infinite, _) => Real::INFINITY.with_sign(is_negative),
            (_, Infinite) => Real::ZERO.with_sign(is_negative),
            (_, Zero) => self.raise_zero_divide(is_negative),
            _ => a / b,
        }
    }

    pub fn compute_sqrt(&mut self, real: Real) -> Real {
        self.with_operand_checks(real, real, |context| match real.class {
            Zero => real,
            _ if real.is_negative => context.raise_invalid(),
            Finite => real.compute_sqrt(),
            _ => real,
        })
    }

    /// Compares `a` with `b`, and returns `None` if they are unordered. A signalling NaN raises
    /// invalid. With `is_signalling`, so does a quiet NaN.
    #[inline(always)]
    pub fn compare_values(&mut self, a: Real, b: Real, is_signalling: bool) -> Option<Ordering> {
        if a.is_nan() || b.is_nan() {
            self.raised |=
                u16::from(is_signalling || a.is_signalling() || b.is_signalling()) * INVALID;
            return None;
        }
        self.raised |= u16::from(a.is_denormal || b.is_denormal) * DENORMAL;
        Some(match (a.is_negative, b.is_negative) {
            _ if a.class == Zero && b.class == Zero => Ordering::Equal,
            (false, false) => a.compare_magnitude(b),
            (true, true) => b.compare_magnitude(a),
            (a_negative, b_negative) => b_negative.cmp(&a_negative),
        })
    }

    /// `a` * 2^trunc(`b`).
    pub fn compute_scale(&mut self, a: Real, b: Real) -> Real {
        self.with_operand_checks(a, b, |context| match (a.class, b.class) {
            (_, Infinite) => {
                context.compute_product(a, if b.is_negative { Real::ZERO } else { Real::INFINITY })
            }
            (Finite, Finite) if b.exponent >= 0 => {
                // Any power above 2^17 is out of range, even after the exponent bias of an unmasked
                // exception.
                let power = (b.significand >> (127 - b.exponent.min(17))) as i32;
                a.scale_exponent(if b.is_negative { -power } else { power })
            }
            _ => a,
        })
    }

    /// One step of `a` modulo `b`. The quotient is rounded to nearest if `rounds_to_nearest`, and
    /// truncated otherwise.
    pub fn compute_remainder(&mut self, a: Real, b: Real, rounds_to_nearest: bool) -> Remainder {
        let mut quotient = Some(0);
        let remainder = self.with_operand_checks(a, b, |context| match (a.class, b.class) {
            (Infinite, _) | (_, Zero) => context.raise_invalid(),
            (Finite, Finite) if a.exponent - b.exponent >= 64 => {
                // Intel and AMD both reduce the exponent difference by 32 to 63, to a multiple of
                // 32.
                quotient = None;
                let remaining_exponent = (a.exponent - b.exponent) / 32 * 32 - 32;
                a.reduce_modulo(b.scale_exponent(remaining_exponent), false).0
            }
            (Finite, Finite) => {
                let (remainder, integer_quotient) = a.reduce_modulo(b, rounds_to_nearest);
                quotient = Some(integer_quotient as u8);
                remainder
            }
            _ => a,
        });
        Remainder { remainder, quotient }
    }
}

impl Real {
    /// The exact remainder and the magnitude of the quotient, which must be below 2^64. `divisor`
    /// may have up to 96 significant bits.
    pub(super) fn reduce_modulo(self, divisor: Self, rounds_to_nearest: bool) -> (Self, u64) {
        // Both values are in units of half an ulp of the divisor.
        let Ok(mut bits) = u32::try_from(self.exponent - divisor.exponent + 1) else {
            return (self, 0);
        };
        let mut remainder = self.significand >> 32;
        let modulus = divisor.significand >> 31;
        let mut quotient = 0u64;
        while bits > 0 {
            let step = bits.min(30);
            quotient = quotient << step | ((remainder << step) / modulus) as u64;
            remainder = (remainder << step) % modulus;
            bits -= step;
        }
        let rounds_up = rounds_to_nearest && (2 * remainder) | u128::from(quotient & 1) > modulus;
        let remainder = if rounds_up { modulus - remainder } else { remainder };
        let remainder =
            Self::new_normalised(self.is_negative != rounds_up, divisor.exponent + 31, remainder);
        (remainder, quotient.wrapping_add(rounds_up.into()))
    }
}
