//! Vector moves and shuffles.

use super::lanes::{Lane, build_vector, get_lane};
use super::{Inputs, combine_generic, combine_operands, enter_mmx, read_vector, uses_mmx};
use crate::access::LinearAddress;
use crate::guest::Guest;
use crate::op::{Handlers, Op, OpResult, OperandKind, generic, specialised};
use iced_x86::{Instruction, Mnemonic::*};

const LOW_32: u128 = u32::MAX as u128;
const LOW_64: u128 = u64::MAX as u128;

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    let is_store = op.form.get_first().is_memory();
    let is_load = op.form.get_second().is_memory();
    Some(match instruction.mnemonic() {
        Movss if !is_store && !is_load => {
            generic!(combine_generic(|v| v.a & !LOW_32 | v.b & LOW_32))
        }
        Movsd if !is_store && !is_load => {
            generic!(combine_generic(|v| v.a & !LOW_64 | v.b & LOW_64))
        }
        Movlps | Movlpd if is_load => generic!(combine_generic(|v| v.a & !LOW_64 | v.b)),
        Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Movntps | Movntpd | Movntdq
        | Movntq | Movss | Movsd | Movlps | Movlpd => specialised!(op, combine_operands(|v| v.b);
            [16] (Xmm, Xmm), [16] (Xmm, Memory), [16] (Xmm, Memory, 4), [16] (Xmm, Memory, 8),
            [4 8 16] (Memory, Xmm, 16)),
        Movd => specialised!(op, combine_operands(|v| v.b & LOW_32);
            [16] (Xmm, Register, 4), [16] (Xmm, Memory, 4), [4] (Register, Xmm, 16)),
        Movq | Movq2dq | Movdq2q => specialised!(op, combine_operands(|v| v.b & LOW_64);
            [16] (Xmm, Register, 8), [16] (Xmm, Memory, 8), [8] (Register, Xmm, 16), [8] (Memory, Xmm, 16)),
        Movhps | Movhpd if is_store => generic!(combine_generic(|v| v.b >> 64)),
        Movhlps => generic!(combine_generic(|v| v.a & !LOW_64 | v.b >> 64)),
        Movhps | Movhpd | Movlhps | Punpcklqdq | Unpcklpd => {
            generic!(combine_generic(interleave_lanes::<u64, false>))
        }
        Punpckhqdq | Unpckhpd => generic!(combine_generic(interleave_lanes::<u64, true>)),
        Punpckldq | Unpcklps => generic!(combine_generic(interleave_lanes::<u32, false>)),
        Punpckhdq | Unpckhps => generic!(combine_generic(interleave_lanes::<u32, true>)),
        Punpcklwd => generic!(combine_generic(interleave_lanes::<u16, false>)),
        Punpckhwd => generic!(combine_generic(interleave_lanes::<u16, true>)),
        Punpcklbw => generic!(combine_generic(interleave_lanes::<u8, false>)),
        Punpckhbw => generic!(combine_generic(interleave_lanes::<u8, true>)),
        Pshufd => generic!(combine_generic(|v| shuffle_dwords(Inputs { a: v.b, ..v }))),
        Shufps => generic!(combine_generic(shuffle_dwords)),
        Shufpd => generic!(combine_generic(|v| {
            build_vector::<u64>(|index| {
                get_lane([v.a, v.b][index], v.immediate as usize >> index & 1)
            })
        })),
        Pshuflw | Pshufw => generic!(combine_generic(|v| {
            build_vector::<u16>(|index| {
                get_lane(v.b, if index < 4 { v.get_selector(index) } else { index })
            })
        })),
        Pshufhw => generic!(combine_generic(|v| {
            build_vector::<u16>(|index| {
                get_lane(v.b, if index < 4 { index } else { 4 + v.get_selector(index - 4) })
            })
        })),
        Pextrw => generic!(combine_generic(|v| get_lane::<u16>(v.b, select_word(v)).into())),
        Pinsrw => generic!(combine_generic(|v| {
            build_vector(
                |index| if index == select_word(v) { v.b as u16 } else { get_lane(v.a, index) },
            )
        })),
        Pmovmskb => specialised!(op, combine_operands(gather_byte_signs); [4] (Register, Xmm, 16)),
        Movmskps => {
            generic!(combine_generic(|v| (0..4)
                .map(|index| (v.b >> (32 * index + 31) & 1) << index)
                .sum()))
        }
        Movmskpd => generic!(combine_generic(|v| v.b >> 63 & 1 | v.b >> 127 << 1)),
        Maskmovq => generic!(store_masked(OperandKind::Mmx)),
        Maskmovdqu => generic!(store_masked(OperandKind::Xmm)),
        Emms => generic!(leave_mmx()),
        _ => return None,
    })
}

fn interleave_lanes<L: Lane, const HIGH: bool>(v: Inputs) -> u128 {
    let start = if HIGH { v.count_lanes::<L>() / 2 } else { 0 };
    build_vector::<L>(|index| get_lane([v.a, v.b][index % 2], start + index / 2))
}

fn shuffle_dwords(v: Inputs) -> u128 {
    build_vector::<u32>(|index| get_lane([v.a, v.b][index / 2], v.get_selector(index)))
}

fn select_word(v: Inputs) -> usize {
    v.immediate as usize % v.count_lanes::<u16>()
}

#[inline(always)]
fn gather_byte_signs(v: Inputs) -> u128 {
    // The product gathers the top bit of each byte in the top byte.
    let gather =
        |half: u64| (half & 0x8080_8080_8080_8080).wrapping_mul(0x0002_0408_1020_4081) >> 56;
    (gather(v.b as u64) | gather((v.b >> 64) as u64) << 8).into()
}

fn store_masked(guest: &mut Guest, op: &Op, kind: OperandKind) -> OpResult {
    if uses_mmx(op.form) {
        guest.deliver_x87_exception()?;
    }
    let [data, byte_mask] = [op.registers[1], op.immediate as u8]
        .map(|number| read_vector(guest, kind, number).unwrap_or(0).to_le_bytes());
    let location = guest.locate_in_segment(
        op.segment,
        guest.cpu.read_gpr(crate::cpu::RDI, op.get_address_size()),
    )?;
    guest.check_write(op, location, op.form.get_size().into())?;
    for index in (0..16).filter(|&index| byte_mask[index] >= 0x80) {
        guest.store_bytes(
            op,
            LinearAddress { address: location.address + index as u64, ..location },
            &[data[index]],
        )?;
    }
    if uses_mmx(op.form) {
        enter_mmx(guest);
    }
    Ok(())
}

fn leave_mmx(guest: &mut Guest, _: &Op) -> OpResult {
    guest.deliver_x87_exception()?;
    guest.cpu.fpu.top = 0;
    guest.cpu.fpu.occupied = 0;
    Ok(())
}
