//! Arithmetic and logic on vectors of integers.

use super::lanes::{Lane, build_vector, get_lane};
use super::{Inputs, combine_generic, combine_operands};
use crate::op::{Handlers, Op, generic, specialised};
use iced_x86::{Instruction, Mnemonic::*};

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    macro_rules! common_forms {
        ($function:expr) => {
            specialised!(op, combine_operands($function); [16] (Xmm, Xmm), [16] (Xmm, Memory))
        };
    }
    macro_rules! lanewise {
        ($lane:ty, $function:expr) => {
            generic!(combine_generic(|v| v.zip_lanes::<$lane>($function)))
        };
    }
    macro_rules! shift {
        ($lane:ty, $method:ident) => {
            generic!(
                combine_generic(|v| v.zip_lanes::<$lane>(|a, _| a.$method(get_shift_count(v))))
            )
        };
    }
    Some(match instruction.mnemonic() {
        Pand | Andps | Andpd => common_forms!(|v| v.a & v.b),
        Pandn | Andnps | Andnpd => common_forms!(|v| !v.a & v.b),
        Por | Orps | Orpd => common_forms!(|v| v.a | v.b),
        Pxor | Xorps | Xorpd => common_forms!(|v| v.a ^ v.b),
        Paddb => lanewise!(u8, u8::wrapping_add),
        Paddw => lanewise!(u16, u16::wrapping_add),
        Paddd => common_forms!(|v| v.zip_lanes(u32::wrapping_add)),
        Paddq => common_forms!(|v| v.zip_lanes(u64::wrapping_add)),
        Psubb => lanewise!(u8, u8::wrapping_sub),
        Psubw => lanewise!(u16, u16::wrapping_sub),
        Psubd => lanewise!(u32, u32::wrapping_sub),
        Psubq => lanewise!(u64, u64::wrapping_sub),
        Paddsb => lanewise!(i8, i8::saturating_add),
        Paddsw => lanewise!(i16, i16::saturating_add),
        Paddusb => lanewise!(u8, u8::saturating_add),
        Paddusw => lanewise!(u16, u16::saturating_add),
        Psubsb => lanewise!(i8, i8::saturating_sub),
        Psubsw => lanewise!(i16, i16::saturating_sub),
        Psubusb => lanewise!(u8, u8::saturating_sub),
        Psubusw => lanewise!(u16, u16::saturating_sub),
        Pcmpeqb => common_forms!(|v| v.zip_lanes::<i8>(|a, b| -i8::from(a == b))),
        Pcmpeqw => lanewise!(i16, |a, b| -i16::from(a == b)),
        Pcmpeqd => lanewise!(i32, |a, b| -i32::from(a == b)),
        Pcmpgtb => lanewise!(i8, |a, b| -i8::from(a > b)),
        Pcmpgtw => lanewise!(i16, |a, b| -i16::from(a > b)),
        Pcmpgtd => lanewise!(i32, |a, b| -i32::from(a > b)),
        Pminub => common_forms!(|v| v.zip_lanes(u8::min)),
        Pmaxub => lanewise!(u8, u8::max),
        Pminsw => lanewise!(i16, i16::min),
        Pmaxsw => lanewise!(i16, i16::max),
        Pavgb => lanewise!(u8, |a, b| (a | b) - ((a ^ b) >> 1)),
        Pavgw => lanewise!(u16, |a, b| (a | b) - ((a ^ b) >> 1)),
        Pmullw => lanewise!(u16, u16::wrapping_mul),
        Pmulhw => lanewise!(i16, |a, b| ((i32::from(a) * i32::from(b)) >> 16) as i16),
        Pmulhuw => lanewise!(u16, |a, b| ((u32::from(a) * u32::from(b)) >> 16) as u16),
        Pmuludq => lanewise!(u64, |a, b| u64::from(a as u32) * u64::from(b as u32)),
        Pmaddwd => lanewise!(i32, |a, b| {
            (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a >> 16) * (b >> 16))
        }),
        Psadbw => lanewise!(u64, |a, b| {
            let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            pairs.map(|(a, b)| u64::from(a.abs_diff(b))).sum()
        }),
        Psllw => shift!(u16, unbounded_shl),
        Pslld => shift!(u32, unbounded_shl),
        Psllq => shift!(u64, unbounded_shl),
        Psrlw => shift!(u16, unbounded_shr),
        Psrld => shift!(u32, unbounded_shr),
        Psrlq => shift!(u64, unbounded_shr),
        Psraw => shift!(i16, unbounded_shr),
        Psrad => shift!(i32, unbounded_shr),
        Pslldq => generic!(combine_generic(|v| v.a.unbounded_shl(8 * v.immediate))),
        Psrldq => generic!(combine_generic(|v| v.a.unbounded_shr(8 * v.immediate))),
        Packsswb => {
            generic!(combine_generic(|v| pack_lanes(v, |wide: i16| wide.clamp(-0x80, 0x7f) as i8)))
        }
        Packuswb => {
            generic!(combine_generic(|v| pack_lanes(v, |wide: i16| wide.clamp(0, 0xff) as u8)))
        }
        Packssdw => {
            generic!(combine_generic(
                |v| pack_lanes(v, |wide: i32| wide.clamp(-0x8000, 0x7fff) as i16)
            ))
        }
        _ => return None,
    })
}

fn get_shift_count(v: Inputs) -> u32 {
    (v.b as u64).min(64) as u32
}

fn pack_lanes<Wide: Lane, Narrow: Lane>(v: Inputs, narrow: impl Fn(Wide) -> Narrow) -> u128 {
    let count = v.count_lanes::<Wide>();
    build_vector(|index| narrow(get_lane(if index < count { v.a } else { v.b }, index % count)))
}
