//! The allow-list: the guest instructions that the host CPU may execute directly.
//!
//! Each accesses only its explicit operands, fixed integer registers other than rsp, r10 and r11,
//! the status flags and the MXCSR flags, and gives the same result on every CPU.

use crate::instructions::find_missing_feature;
use iced_x86::{Instruction, Mnemonic::*, OpKind, Register};

/// Whether `instruction` has no effect that the guest can observe. `cld` has none, because the
/// direction flag is always clear in translated code.
pub(super) fn is_hint(instruction: &Instruction) -> bool {
    #[rustfmt::skip]
    return matches!(instruction.mnemonic(),
        Nop | Endbr64 | Cld | Pause | Lfence | Mfence | Sfence
        | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2);
}

/// Whether `instruction` can be executed directly, once its registers and address are rewritten.
pub(super) fn is_allowed(instruction: &Instruction) -> bool {
    let has_allowed_operands = (0..instruction.op_count()).all(|index| {
        let register = instruction.op_register(index);
        match instruction.op_kind(index) {
            OpKind::Register => register.is_gpr() || register.is_xmm(),
            OpKind::Memory => true,
            _ => instruction.try_immediate(index).is_ok(),
        }
    });
    has_allowed_operands && is_listed(instruction) && find_missing_feature(instruction).is_none()
}

#[rustfmt::skip]
fn is_listed(instruction: &Instruction) -> bool {
    let first = instruction.op0_register();
    let is_in_memory = first == Register::None;
    match instruction.mnemonic() {
        // CPUs differ on the 16-bit forms.
        Bswap | Movsxd | Shld | Shrd => first.size() >= 4,
        // A bit index in a register can address memory far from the operand.
        Bt | Bts | Btr | Btc => !is_in_memory || instruction.op1_kind() != OpKind::Register,
        // With a memory operand it locks the bus, which some hosts throttle.
        Xchg => !is_in_memory,
        Cmpxchg | Xadd => is_in_memory,

        Mov | Movzx | Movsx | Movnti | Lea | Cbw | Cwde | Cdqe | Cwd | Cdq | Cqo
        | Add | Adc | Sub | Sbb | And | Or | Xor | Cmp | Test | Inc | Dec | Neg | Not
        | Mul | Imul | Div | Idiv | Shl | Sal | Shr | Sar | Rol | Ror | Bsf | Bsr | Clc | Stc | Cmc
        | Cmovo | Cmovno | Cmovb | Cmovae | Cmove | Cmovne | Cmovbe | Cmova
        | Cmovs | Cmovns | Cmovp | Cmovnp | Cmovl | Cmovge | Cmovle | Cmovg
        | Seto | Setno | Setb | Setae | Sete | Setne | Setbe | Seta
        | Sets | Setns | Setp | Setnp | Setl | Setge | Setle | Setg

        | Movd | Movq | Movss | Movsd | Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu
        | Movlps | Movlpd | Movhps | Movhpd | Movhlps | Movlhps | Movntps | Movntpd | Movntdq
        | Movmskps | Movmskpd | Pmovmskb | Pextrw | Pinsrw | Stmxcsr
        | Pshufd | Pshuflw | Pshufhw | Shufps | Shufpd | Unpcklps | Unpcklpd | Unpckhps | Unpckhpd
        | Punpcklbw | Punpcklwd | Punpckldq | Punpcklqdq
        | Punpckhbw | Punpckhwd | Punpckhdq | Punpckhqdq | Packsswb | Packssdw | Packuswb

        | Pand | Pandn | Por | Pxor | Andps | Andpd | Andnps | Andnpd | Orps | Orpd | Xorps | Xorpd
        | Paddb | Paddw | Paddd | Paddq | Paddsb | Paddsw | Paddusb | Paddusw
        | Psubb | Psubw | Psubd | Psubq | Psubsb | Psubsw | Psubusb | Psubusw
        | Pcmpeqb | Pcmpeqw | Pcmpeqd | Pcmpgtb | Pcmpgtw | Pcmpgtd
        | Pminub | Pmaxub | Pminsw | Pmaxsw | Pavgb | Pavgw | Psadbw
        | Pmullw | Pmulhw | Pmulhuw | Pmuludq | Pmaddwd
        | Psllw | Pslld | Psllq | Pslldq | Psrlw | Psrld | Psrlq | Psrldq | Psraw | Psrad

        | Addss | Addsd | Addps | Addpd | Subss | Subsd | Subps | Subpd
        | Mulss | Mulsd | Mulps | Mulpd | Divss | Divsd | Divps | Divpd
        | Minss | Minsd | Minps | Minpd | Maxss | Maxsd | Maxps | Maxpd
        | Cmpss | Cmpsd | Cmpps | Cmppd | Sqrtss | Sqrtsd | Sqrtps | Sqrtpd
        | Comiss | Comisd | Ucomiss | Ucomisd
        | Cvtss2sd | Cvtsd2ss | Cvtps2pd | Cvtpd2ps | Cvtsi2ss | Cvtsi2sd
        | Cvtss2si | Cvtsd2si | Cvttss2si | Cvttsd2si
        | Cvtdq2ps | Cvtdq2pd | Cvtps2dq | Cvttps2dq | Cvtpd2dq | Cvttpd2dq => true,
        _ => false,
    }
}
