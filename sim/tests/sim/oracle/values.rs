//! Random values that are biased towards edge cases.

use fastrand::Rng;
use iced_x86::MemorySize;

pub fn random_integer(rng: &mut Rng) -> u64 {
    let near = |rng: &mut Rng, edge: u64| edge.wrapping_add_signed(rng.i64(-2..=2));
    match rng.u8(..12) {
        0 => 0,
        1 => near(rng, 0),
        2 => rng.u64(..70),
        3 | 4 => {
            let edge = 1 << rng.choice([7, 8, 15, 16, 31, 32, 47, 63]).unwrap();
            near(rng, edge)
        }
        5 => u64::MAX << rng.u32(..64),
        6 => rng.u64(..) >> rng.u32(..64),
        7 => (rng.i64(..) >> rng.u32(..64)) as u64,
        8 => u64::from_le_bytes(
            [(); 8].map(|()| rng.choice([0, 1, 0x2b, 0x7f, 0x80, 0xff]).unwrap()),
        ),
        _ => rng.u64(..),
    }
}

/// A float with the given field sizes. With 64 `fraction_bits`, the top one is the explicit leading
/// bit.
fn random_float(rng: &mut Rng, exponent_bits: u32, fraction_bits: u32) -> u128 {
    let bias = (1 << (exponent_bits - 1)) - 1;
    let max = (1 << exponent_bits) - 1;
    let exponent: i32 = match rng.u8(..16) {
        0 | 1 => 0,
        2 => max,
        3 => rng.i32(1..4),
        4 => max - rng.i32(1..4),
        5 => rng.i32(..).rem_euclid(max),
        6 => rng.choice([bias / 2, bias + bias / 2]).unwrap() + rng.i32(-2..3),
        // The limits of integers and of narrower floats.
        7 => {
            bias + rng.choice([15, 31, 59, 63, 127, -127, -149, 1023, -1023, -1074]).unwrap()
                + rng.i32(-1..2)
        }
        8 | 9 => bias + rng.i32(-70..70),
        _ => bias + rng.i32(-3..4),
    };
    let exponent = exponent.clamp(0, max) as u128;
    let mut fraction = match rng.u8(..8) {
        0 | 1 => 0,
        2 => u64::MAX << rng.u32(..64),
        3 => rng.u64(..) << rng.u32(..64),
        4 => random_integer(rng).rotate_left(64 - fraction_bits),
        _ => rng.u64(..),
    } >> (64 - fraction_bits);
    if fraction_bits == 64 && rng.u8(..32) != 0 {
        fraction = fraction & u64::MAX >> 1 | u64::from(exponent != 0) << 63;
    }
    (u128::from(rng.bool()) << exponent_bits | exponent) << fraction_bits | u128::from(fraction)
}

pub fn random_extended(rng: &mut Rng) -> u128 {
    random_float(rng, 15, 64)
}

/// Sixteen bytes for an operand of the type `contents`.
pub fn random_vector(rng: &mut Rng, contents: MemorySize) -> u128 {
    let lanes = |bits: u32, lane: &mut dyn FnMut() -> u128| {
        (0..128 / bits).map(|index| lane() << (index * bits)).sum()
    };
    match contents.element_type() {
        MemorySize::Float32 => lanes(32, &mut || random_float(rng, 8, 23)),
        MemorySize::Float64 => lanes(64, &mut || random_float(rng, 11, 52)),
        MemorySize::Float80 => random_extended(rng),
        MemorySize::Bcd => lanes(4, &mut || rng.u128(..10)),
        _ => {
            let bits = rng.choice([8, 16, 32, 64, 64]).unwrap();
            lanes(bits, &mut || (random_integer(rng) & u64::MAX >> (64 - bits)).into())
        }
    }
}

/// `value`, or a value that differs from it only in its low bits.
pub fn perturb_low_bits(rng: &mut Rng, value: u128) -> u128 {
    value ^ rng.choice([0, 0, 1, 3, 0x400]).unwrap()
}
