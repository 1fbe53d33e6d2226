//! Elementary functions of small arguments, by power series, to about 100 bits.

use super::{Class, Real};

pub(crate) const PI: Real = Real::new_finite(1, 0xc90f_daa2_2168_c234_c4c6_628b_80dc_1cd1);
pub(crate) const LN_2: Real = Real::new_finite(-1, 0xb172_17f7_d1cf_79ab_c9e3_b398_03f2_f6af);
pub(crate) const LOG2_E: Real = Real::new_finite(0, 0xb8aa_3b29_5c17_f0bb_be87_fed0_691d_3e88);
pub(crate) const LOG2_10: Real = Real::new_finite(1, 0xd49a_784b_cd1b_8afe_492b_f6ff_4daf_db4c);
pub(crate) const LOG10_2: Real = Real::new_finite(-2, 0x9a20_9a84_fbcf_f798_8f89_59ac_0b7c_9178);

/// Adds `term(1)`, `term(2)` and so on to `first`, until the terms are negligible. `term(1)` is
/// always added, however small, so that the sum rounds in the right direction.
fn sum_series(first: Real, mut term: impl FnMut(i64) -> Real) -> Real {
    let mut total = first;
    for index in 1.. {
        let next = term(index);
        total = total + next;
        if next.class == Class::Zero || next.exponent < total.exponent - 100 {
            break;
        }
    }
    total
}

/// Sums the series in which each term is the previous one times `factor / divisor(index)`.
fn sum_factorial_series(first: Real, factor: Real, divisor: fn(i64) -> i64) -> Real {
    let mut term = first;
    sum_series(first, |index| {
        term = term * factor / Real::from_integer(divisor(index));
        term
    })
}

/// x + x * factor / 3 + x * factor^2 / 5 and so on.
fn sum_odd_series(x: Real, factor: Real) -> Real {
    let mut power = x;
    sum_series(x, |index| {
        power = power * factor;
        power / Real::from_integer(2 * index + 1)
    })
}

pub(super) fn compute_sine(x: Real) -> Real {
    sum_factorial_series(x, -(x * x), |n| 2 * n * (2 * n + 1))
}

pub(super) fn compute_cosine(x: Real) -> Real {
    sum_factorial_series(Real::ONE, -(x * x), |n| (2 * n - 1) * 2 * n)
}

/// e^x - 1.
pub(super) fn compute_expm1(x: Real) -> Real {
    sum_factorial_series(x, x, |n| n + 1)
}

/// log2(1 + x), for x from about -1/2 to 1.
pub(super) fn compute_log2p1(x: Real) -> Real {
    let ratio = x / (x + Real::ONE.scale_exponent(1));
    sum_odd_series(ratio, ratio * ratio) * LOG2_E.scale_exponent(1)
}

/// arctan(x), for x from 0 to 1.
pub(super) fn compute_arctangent(x: Real) -> Real {
    if x.class == Class::Zero || x.exponent < -1 {
        return sum_odd_series(x, -(x * x));
    }
    let reduced = (x - Real::ONE) / (x + Real::ONE);
    PI.scale_exponent(-2) + sum_odd_series(reduced, -(reduced * reduced))
}
