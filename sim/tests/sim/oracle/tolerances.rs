//! The cases in which the manuals allow CPUs to differ, and so the sim may differ from the host.

use super::cases::Case;
use super::compare::read_fxsave_register;
use iced_x86::{
    Code, CodeSize, CpuidFeature, FlowControl, Instruction, Mnemonic, OpKind, Register,
};

/// The vendor of the host's CPU. The sim models an AMD CPU, so what another vendor's CPU cannot
/// check is left to the [recording](super::recording).
#[derive(Clone, Copy, PartialEq)]
pub enum Vendor {
    Amd,
    Other,
}

impl Vendor {
    pub fn from_host() -> Self {
        let is_amd = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("AuthenticAMD");
        if is_amd { Self::Amd } else { Self::Other }
    }
}

/// The tolerance of the x87 transcendentals, in ulps.
const X87_TOLERANCE_ULPS: u128 = 1;
/// A relative error of 1.5 * 2^-12 in single precision, in ulps.
const RECIPROCAL_TOLERANCE_ULPS: u32 = 3 << 11;

/// Whether the case has no unique correct result, or must not run on the host.
pub fn is_unsuitable(Case { instruction, state, operand }: &Case) -> bool {
    let bytes = &state.code[..instruction.len()];
    match instruction.mnemonic() {
        Mnemonic::Int => instruction.immediate8() == 0x80,
        // After a load of ss, the trap flag skips one instruction. Linux stores the CPU number in
        // GDT entry 15.
        Mnemonic::Mov | Mnemonic::Pop if instruction.op0_register().is_segment_register() => {
            *operand as u16 | 3 == 0x7b
                || instruction.op0_register() == Register::SS && *operand as u16 == 0x2b
        }
        // Some AMD CPUs have one more MXCSR bit.
        Mnemonic::Ldmxcsr => *operand as u32 >> 16 == 2,
        // With REX.B, AMD runs it as `xchg`.
        Mnemonic::Pause => bytes[bytes.len() - 2] & 0xf1 == 0x41,
        Mnemonic::Shld | Mnemonic::Shrd if instruction.op1_register().is_gpr16() => {
            let by_cl = instruction.op2_kind() == OpKind::Register;
            (if by_cl { state.registers.general[1] } else { instruction.immediate(2) }) & 31 > 16
        }
        // `fyl2xp1` is defined only near zero.
        Mnemonic::Fyl2xp1 => {
            (0x3ffd..=0x7fff).contains(&(read_fxsave_register(state, 0) >> 64 & 0x7fff))
        }
        _ => false,
    }
}

/// Whether another vendor's CPU may differ from an AMD CPU in this case.
pub fn depends_on_vendor(Case { instruction, state, .. }: &Case) -> bool {
    let code = instruction.code();
    let prefixes = &state.code[..instruction.len()];
    let is_64_bit = instruction.code_size() == CodeSize::Code64;
    let is_x87 = code
        .cpuid_features()
        .iter()
        .any(|feature| matches!(feature, CpuidFeature::FPU | CpuidFeature::FPU387));
    let x87_is_unmasked = is_x87 && state.fxsave[0] & 0x3f != 0x3f;
    x87_is_unmasked
        || is_64_bit && instruction.flow_control() != FlowControl::Next && prefixes.contains(&0x66)
        || is_64_bit && instruction.is_string_instruction() && prefixes.contains(&0x67)
        || code.op_code().op_code() == 0x0d && code.mnemonic() == Mnemonic::Reservednop
        || code.mnemonic() == Mnemonic::Push && instruction.op0_register().is_segment_register()
        || code.mnemonic() == Mnemonic::F2xm1
            && read_fxsave_register(state, 0) >> 64 & 0x7fff >= 0x3fff
        || [Code::Movsxd_r16_rm16, Code::Bswap_r16, Code::Fstpnce_sti].contains(&code)
}

/// Whether the instruction makes several accesses or checks whose order depends on the CPU.
pub fn faults_in_any_order(instruction: &Instruction, vendor: Vendor) -> bool {
    use Mnemonic::*;
    vendor != Vendor::Amd
        || instruction.memory_size().size() > 16
        || instruction.segment_prefix() == Register::CS
        || instruction.mnemonic() == Bound
        || instruction.code() == Code::Call_rm64
        || instruction.code() == Code::Cmpsd_m32_m32
        || [Cmpsb, Cmpsw, Cmpsq, Pusha, Pushad, Popa, Popad, Fldenv, Fnstenv, Maskmovq, Maskmovdqu]
            .contains(&instruction.mnemonic())
}

/// Whether two results of an approximate instruction agree. A `register` below 8 is an x87
/// register.
pub fn is_within_tolerance(register: usize, cpu: u128, sim: u128, vendor: Vendor) -> bool {
    if register < 8 {
        // Without the leading bit, adjacent values are adjacent integers.
        let rank = |bits: u128| bits >> 64 << 63 | bits & u128::from(u64::MAX >> 1);
        return rank(cpu).abs_diff(rank(sim))
            <= X87_TOLERANCE_ULPS + u128::from(vendor != Vendor::Amd);
    }
    // A result just below the smallest normal number is flushed to zero.
    let rank = |bits: u128| {
        if bits as u32 & 0x7fff_ffff == 0 { bits as u32 | 1 << 23 } else { bits as u32 }
    };
    [0, 32, 64, 96]
        .iter()
        .all(|shift| rank(cpu >> shift).abs_diff(rank(sim >> shift)) <= RECIPROCAL_TOLERANCE_ULPS)
}
