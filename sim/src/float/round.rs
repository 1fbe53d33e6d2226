//! Rounding: to a format, and to integers.

use super::exact::shift_sticky;
use super::{Class, FloatContext, Format, INVALID, OVERFLOW, PRECISION, Real, Rounding, UNDERFLOW};

/// The bias that x87 adds to the exponent on an unmasked underflow, or subtracts on an unmasked
/// overflow.
const EXPONENT_WRAP: i32 = 24576;

/// A significand rounded to a number of bits.
struct RoundedSignificand {
    /// Right-aligned. Rounding up can make it one bit longer than requested.
    value: u128,
    is_inexact: bool,
    is_rounded_up: bool,
}

impl FloatContext {
    /// Rounds the significand to its top `bits` bits. `bits` is at most 64, and may be zero or
    /// negative.
    #[inline(always)]
    fn round_significand(&self, real: Real, bits: i32) -> RoundedSignificand {
        const HALF: u64 = 1 << 63;
        let aligned = shift_sticky(real.significand, (64 - bits) as u32);
        let value = aligned >> 64;
        let discarded = aligned as u64;
        let is_rounded_up = match self.rounding {
            Rounding::Nearest => discarded | value as u64 & 1 > HALF,
            Rounding::Down => discarded != 0 && real.is_negative,
            Rounding::Up => discarded != 0 && !real.is_negative,
            Rounding::TowardZero => false,
        };
        RoundedSignificand {
            value: value + u128::from(is_rounded_up),
            is_inexact: discarded != 0,
            is_rounded_up,
        }
    }

    #[inline(always)]
    fn record_rounding(&mut self, rounding: &RoundedSignificand) {
        self.raised |= u16::from(rounding.is_inexact) * PRECISION;
        self.rounded_up = rounding.is_rounded_up;
    }

    /// Rounds `real` to `format`, and returns its encoding.
    #[inline(always)]
    pub fn round_and_pack(&mut self, real: Real, format: Format) -> u128 {
        self.round_to_precision(real, format, format.precision)
    }

    /// [`Self::round_and_pack`] with only `precision` significand bits.
    #[inline(always)]
    pub fn round_to_precision(&mut self, real: Real, format: Format, precision: u32) -> u128 {
        if real.class != Class::Finite {
            return format.pack_real(real);
        }
        let rounding = self.round_significand(real, precision as i32);
        let carry = (rounding.value >> precision) as u32;
        let significand = rounding.value << (128 - precision - carry);
        let rounded = Real { significand, exponent: real.exponent + carry as i32, ..real };
        if !(1 - format.get_bias()..=format.get_bias()).contains(&rounded.exponent) {
            return format.pack_real(self.run_cold_path(move |context| {
                context.handle_out_of_range(real, rounded, &rounding, format, precision)
            }));
        }
        self.record_rounding(&rounding);
        format.pack_real(rounded)
    }

    #[cold]
    fn handle_out_of_range(
        &mut self,
        real: Real,
        rounded: Real,
        rounding: &RoundedSignificand,
        format: Format,
        precision: u32,
    ) -> Real {
        let min = 1 - format.get_bias();
        let is_overflow = rounded.exponent > 0;
        let exception = if is_overflow { OVERFLOW } else { UNDERFLOW };
        let extreme =
            if is_overflow { Real::INFINITY } else { Real::ZERO }.with_sign(real.is_negative);
        if self.masked & exception == 0 {
            self.raised |= exception;
            if self.is_x87 && format != Format::EXTENDED {
                return extreme;
            }
            self.record_rounding(rounding);
            let wrapped =
                rounded.scale_exponent(if is_overflow { -EXPONENT_WRAP } else { EXPONENT_WRAP });
            if !self.is_x87 || (min..=format.get_bias()).contains(&wrapped.exponent) {
                return if self.is_x87 { wrapped } else { extreme };
            }
            self.record_rounding(&RoundedSignificand {
                value: 0,
                is_inexact: true,
                is_rounded_up: is_overflow,
            });
            return extreme;
        }
        if is_overflow {
            let overflowed =
                self.round_significand(Real { significand: u128::MAX, ..real }, precision as i32);
            self.raised |= OVERFLOW;
            self.record_rounding(&overflowed);
            let largest = Real::new_finite(format.get_bias(), u128::MAX << (128 - precision));
            return if overflowed.is_rounded_up {
                extreme
            } else {
                largest.with_sign(real.is_negative)
            };
        }
        if self.flush_to_zero {
            self.raised |= UNDERFLOW | PRECISION;
            return extreme;
        }
        let rounding = self.round_significand(real, precision as i32 - (min - real.exponent));
        // A transcendental instruction has already raised the precision exception.
        let is_inexact = rounding.is_inexact || self.is_x87 && self.raised & PRECISION != 0;
        self.raised |= u16::from(is_inexact) * UNDERFLOW;
        self.record_rounding(&rounding);
        Real { significand: rounding.value << (128 - precision), exponent: min, ..real }
    }

    /// Rounds `real` to an integral value in the current rounding mode.
    pub fn round_to_integral(&mut self, real: Real) -> Real {
        if real.class != Class::Finite || real.exponent >= 63 {
            return real;
        }
        let rounding = self.round_significand(real, real.exponent + 1);
        self.record_rounding(&rounding);
        Real::new_normalised(real.is_negative, 127, rounding.value)
    }

    /// Converts `real` to an integer. Raises invalid and returns `None` unless that is in
    /// `min..=max`.
    #[inline(always)]
    pub fn round_to_bounded_integer(&mut self, real: Real, min: i64, max: i64) -> Option<i64> {
        if matches!(real.class, Class::Zero | Class::Finite) && real.exponent < 64 {
            let rounding = self.round_significand(real, real.exponent + 1);
            let value =
                if real.is_negative { -(rounding.value as i128) } else { rounding.value as i128 };
            if (min.into()..=max.into()).contains(&value) {
                self.record_rounding(&rounding);
                return Some(value as i64);
            }
        }
        self.raised |= INVALID;
        None
    }

    /// Converts `real` to an integer of `size` bytes, or to the minimum integer if it does not fit.
    #[inline(always)]
    pub fn round_to_integer(&mut self, real: Real, size: u8) -> i64 {
        let min = i64::MIN >> (64 - 8 * size);
        self.round_to_bounded_integer(real, min, !min).unwrap_or(min)
    }
}
