//! The x87 transcendentals: special cases and range reduction.

use super::Class::{Finite, Infinite, Zero};
use super::series::{self, LN_2, PI};
use super::{FloatContext, PRECISION, Real};

/// The CPU reduces angles with only these 66 bits of pi / 2.
const HALF_PI_OF_X87: Real = Real::new_finite(0, PI.significand & u128::MAX << 62);

impl FloatContext {
    /// The sine and cosine of an angle below 2^63.
    pub fn compute_sincos(&mut self, angle: Real) -> (Real, Real) {
        let mut cosine = None;
        let sine = self.with_operand_checks(angle, angle, |context| {
            if angle.class == Infinite {
                return context.raise_invalid();
            }
            if angle.class == Zero {
                cosine = Some(Real::ONE);
                return angle;
            }
            context.raised |= PRECISION;
            let (reduced_angle, quadrant) =
                angle.with_sign(false).reduce_modulo(HALF_PI_OF_X87, true);
            let s = series::compute_sine(reduced_angle);
            let c = series::compute_cosine(reduced_angle);
            let by_quadrant = [s, c, -s, -c];
            cosine = Some(by_quadrant[(quadrant as usize + 1) % 4]);
            if angle.is_negative {
                -by_quadrant[quadrant as usize % 4]
            } else {
                by_quadrant[quadrant as usize % 4]
            }
        });
        (sine, cosine.unwrap_or(sine))
    }

    /// 2^x - 1. The manuals define it for x from -1 to 1. Real CPUs return a larger x unchanged.
    pub fn compute_exp2m1(&mut self, x: Real) -> Real {
        self.with_operand_checks(x, x, |context| {
            context.raised |= u16::from(x.class == Finite) * PRECISION;
            match (x.class, x.compare_magnitude(Real::ONE)) {
                (Infinite, _) if x.is_negative => -Real::ONE,
                (Finite, order) if order.is_lt() => series::compute_expm1(x * LN_2),
                (Finite, order) if order.is_eq() && x.is_negative => x.scale_exponent(-1),
                _ => x,
            }
        })
    }

    /// y * log2(x).
    pub fn compute_yl2x(&mut self, y: Real, x: Real) -> Real {
        self.with_operand_checks(y, x, |context| context.multiply_by_log2(y, x))
    }

    /// y * log2(1 + x).
    pub fn compute_yl2xp1(&mut self, y: Real, x: Real) -> Real {
        self.with_operand_checks(y, x, |context| match x.class {
            Zero => context.compute_product(y, x),
            Finite if x.exponent < -1 => context.multiply_inexactly(y, series::compute_log2p1(x)),
            Finite => context.multiply_by_log2(y, x + Real::ONE),
            _ => context.multiply_by_log2(y, x),
        })
    }

    fn multiply_by_log2(&mut self, y: Real, x: Real) -> Real {
        match x.class {
            Zero if y.class == Finite => self.raise_zero_divide(!y.is_negative),
            Zero => self.compute_product(y, -Real::INFINITY),
            _ if x.is_negative => self.raise_invalid(),
            Infinite => self.compute_product(y, x),
            _ => {
                // Factors out the power of two that leaves a value from 0.75 to 1.5.
                let power = x.exponent + i32::from(x.significand >> 126 == 3);
                let fraction = series::compute_log2p1(x.scale_exponent(-power) - Real::ONE);
                self.multiply_inexactly(y, Real::from_integer(power.into()) + fraction)
            }
        }
    }

    fn multiply_inexactly(&mut self, a: Real, b: Real) -> Real {
        let product = self.compute_product(a, b);
        self.raised |= u16::from(product.class == Finite) * PRECISION;
        product
    }

    /// atan2(y, x): the angle of the point (x, y).
    pub fn compute_atan2(&mut self, y: Real, x: Real) -> Real {
        self.with_operand_checks(y, x, |context| {
            let height = y.with_sign(false);
            let width = x.with_sign(false);
            let acute = match (y.class, x.class) {
                (Infinite, Infinite) => PI.scale_exponent(-2),
                (Zero, _) | (_, Infinite) => Real::ZERO,
                (Infinite, _) | (_, Zero) => PI.scale_exponent(-1),
                _ if height.compare_magnitude(width).is_le() => {
                    series::compute_arctangent(height / width)
                }
                _ => PI.scale_exponent(-1) - series::compute_arctangent(width / height),
            };
            let angle = if x.is_negative { PI - acute } else { acute };
            context.raised |= u16::from(angle.class == Finite) * PRECISION;
            angle.with_sign(y.is_negative)
        })
    }
}
