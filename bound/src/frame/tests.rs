//! The abstract operations against concrete arithmetic: a result must cover every concrete result.

use super::join::{Choices, Join};
use super::value::{Reach, Steps, Value, low};
use crate::image::Image;
use crate::tests::build_binary;
use fastrand::Rng;

const CASE_COUNT: usize = 20_000;

/// An abstract number, and one of the numbers that it stands for.
fn generate_value(random: &mut Rng) -> (Value, u64) {
    let first = match random.u8(..4) {
        0 => random.u64(..),
        1 => random.u64(..300).wrapping_neg(),
        _ => random.u64(..300),
    };
    match random.u8(..6) {
        0 => (Value::Opaque, random.u64(..)),
        1 | 2 => (Value::Constant(first), first),
        _ => {
            let (stride, last) = (random.choice([1, 2, 4, 8, 24]).unwrap(), random.u16(..300));
            let number = first.wrapping_add(u64::from(stride) * u64::from(random.u16(..=last)));
            (Value::Steps(Steps { first, stride, reach: Reach::UpTo(last) }), number)
        }
    }
}

fn covers(value: Value, number: u64) -> bool {
    match value {
        Value::Constant(constant) => constant == number,
        Value::Steps(Steps { first, stride, reach }) => {
            let distance = number.wrapping_sub(first);
            match reach {
                Reach::UpTo(last) => {
                    distance.is_multiple_of(stride.into())
                        && distance / u64::from(stride) <= last.into()
                }
                Reach::Upward => distance.is_multiple_of(stride.into()),
                // Modulo 2^64, only the stride's factors of 2 remain.
                Reach::Anywhere => distance.trailing_zeros() >= stride.trailing_zeros(),
            }
        }
        Value::Opaque | Value::Computed | Value::Inside(_) => true,
        _ => false,
    }
}

#[test]
fn the_check_sees_a_number_that_is_not_covered() {
    let steps = Value::Steps(Steps { first: 4, stride: 8, reach: Reach::UpTo(2) });
    assert_eq!(
        [0, 4, 5, 20, 28].map(|number| covers(steps, number)),
        [false, true, false, true, false]
    );
}

#[test]
fn arithmetic_covers_the_concrete_result() {
    let random = &mut Rng::with_seed(1);
    for _ in 0..CASE_COUNT {
        let [(left, a), (right, b)] = [(); 2].map(|()| generate_value(random));
        let (factor, count, mask) = (random.u64(1..40), random.u32(..8), random.u64(..5000));
        let mut results = vec![
            ("plus", left.plus(right, 64), a.wrapping_add(b)),
            ("minus", left.minus(right, 64), a.wrapping_sub(b)),
            ("times", left.times(factor, 64), a.wrapping_mul(factor)),
            ("shifted_right", left.shifted_right(count), a >> count),
            ("masked", left.masked(mask), a & mask),
            ("narrowed to 8", left.narrowed(8), low(a, 8)),
            ("narrowed to 32", left.narrowed(32), low(a, 32)),
        ];
        if a <= mask {
            results.push(("at_most", left.at_most(mask as u16), a));
        }
        for (operation, value, number) in results {
            assert!(
                covers(value, number),
                "{operation} of {left:?} = {a} and {right:?} = {b}: {value:?}"
            );
        }
    }
}

#[test]
fn a_join_covers_both_sides() {
    let binary = build_binary(&[0xc3]);
    let (image, random) = (Image::new(&binary).unwrap(), &mut Rng::with_seed(2));
    for _ in 0..CASE_COUNT {
        let [(left, a), (right, b)] = [(); 2].map(|()| generate_value(random));
        let joined = Join::new(&image, &mut Choices::default()).values(left, right);
        assert!(
            covers(joined, a) && covers(joined, b),
            "{left:?} = {a}, {right:?} = {b}: {joined:?}"
        );
    }
}
