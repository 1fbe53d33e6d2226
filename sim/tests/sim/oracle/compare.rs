//! Compares the states of the CPU and the sim after one step.

use super::cases::Case;
use super::engines::{DATA, State};
use super::tolerances::{Vendor, faults_in_any_order, is_within_tolerance};
use iced_x86::{Mnemonic, RflagsBits};
use stackmon_sim::Machine;
use std::fmt::Debug;

const TRAP_AND_RESUME: u64 = 0x1_0100;

fn compare_values<T: PartialEq + Debug>(name: &str, cpu: T, sim: T) -> Result<(), String> {
    if cpu == sim { Ok(()) } else { Err(format!("{name}: CPU {cpu:x?}, sim {sim:x?}")) }
}

fn read_fxsave_word(state: &State, offset: usize) -> u16 {
    u16::from_le_bytes([state.fxsave[offset], state.fxsave[offset + 1]])
}

/// The register at `index` in the sequence st(0) to st(7), xmm0 to xmm15.
pub fn read_fxsave_register(state: &State, index: usize) -> u128 {
    u128::from_le_bytes(state.fxsave[32..].as_chunks().0[index])
}

/// Describes the instruction and the initial state of `case`, and the CPU's result `cpu`.
pub fn describe_case(Case { instruction, state, .. }: &Case, cpu: &State) -> String {
    let registers =
        [instruction.op0_register(), instruction.op1_register()].map(|register| match register {
            _ if register.is_xmm() => read_fxsave_register(state, 8 + register.number()),
            _ if register.is_st() => read_fxsave_register(state, register.number()),
            _ if register.is_gpr() => {
                state.registers.general[register.full_register().number()].into()
            }
            _ => 0,
        });
    format!(
        "`{instruction}` {:02x?} fault {:x?} operands {registers:x?} st {:x?} \
         cw sw tags mxcsr {:x?} rax rcx {:x?} -> {:x?}",
        &state.code[..instruction.len()],
        cpu.fault.map(|fault| (fault.exception.0, fault.address)),
        [0, 1].map(|index| read_fxsave_register(state, index)),
        [0, 2, 4, 24].map(|offset| read_fxsave_word(state, offset)),
        &state.registers.general[..2],
        read_fxsave_register(cpu, 0),
    )
}

pub fn compare_states(
    case: &Case,
    cpu: &State,
    sim: &State,
    machine: &Machine,
    vendor: Vendor,
) -> Result<(), String> {
    let instruction = &case.instruction;
    if cpu.fault.is_some() && sim.fault.is_some() && faults_in_any_order(instruction, vendor) {
        return compare_values("rip", cpu.registers.rip, sim.registers.rip);
    }
    compare_values("fault", cpu.fault, sim.fault)?;
    compare_values("rip", cpu.registers.rip, sim.registers.rip)?;
    for (number, (cpu, sim)) in cpu.registers.general.iter().zip(&sim.registers.general).enumerate()
    {
        compare_values("register", (number, cpu), (number, sim))?;
    }
    let undefined_mask = |flags: &[(u32, u64)]| -> u64 {
        flags
            .iter()
            .filter(|(bit, _)| instruction.rflags_undefined() & bit != 0)
            .map(|(_, flag)| flag)
            .sum()
    };
    // The sim marks flags as undefined after these only for QEMU's sake. On a real CPU they are
    // defined.
    let is_fcomi = matches!(
        instruction.mnemonic(),
        Mnemonic::Fcomi | Mnemonic::Fcomip | Mnemonic::Fucomi | Mnemonic::Fucomip
    );
    let undefined = if is_fcomi { 0 } else { machine.undefined_flags() };
    let may_be_undefined = undefined_mask(&[
        (RflagsBits::CF, 1),
        (RflagsBits::PF, 4),
        (RflagsBits::AF, 0x10),
        (RflagsBits::ZF, 0x40),
        (RflagsBits::SF, 0x80),
        (RflagsBits::OF, 0x800),
    ]);
    // The decoder omits the flags that are undefined when a count reaches the operand's size.
    let undefined_by_count = match instruction.mnemonic() {
        Mnemonic::Shl | Mnemonic::Sal | Mnemonic::Shr => 1,
        Mnemonic::Rcl | Mnemonic::Rcr => 0x800,
        _ => 0,
    };
    compare_values("undefined flags", 0, undefined & !may_be_undefined & !undefined_by_count)?;
    let defined = !(undefined | TRAP_AND_RESUME);
    compare_values("flags", cpu.registers.rflags & defined, sim.registers.rflags & defined)?;

    for index in 0..16 + if machine.width().get_bit_count() == 64 { 8 } else { 0 } {
        let cpu = read_fxsave_register(cpu, index);
        let sim = read_fxsave_register(sim, index);
        if !(machine.last_was_inexact() && is_within_tolerance(index, cpu, sim, vendor)) {
            compare_values("x87 or SSE register", (index, cpu), (index, sim))?;
        }
    }
    let conditions = [
        (RflagsBits::C0, 0x100),
        (RflagsBits::C1, 0x200),
        (RflagsBits::C2, 0x400),
        (RflagsBits::C3, 0x4000),
    ];
    // An approximate result may round in either direction. Vendors also differ on C1 after `fcomi`.
    let is_c1_undefined = machine.last_was_inexact()
        || vendor != Vendor::Amd && instruction.rflags_written() & RflagsBits::ZF != 0;
    let are_exceptions_undefined = machine.last_was_inexact() && vendor != Vendor::Amd;
    let defined = !(undefined_mask(&conditions) as u16
        | (u16::from(is_c1_undefined) * 0x200)
        | (u16::from(are_exceptions_undefined) * 0x3f));
    compare_values(
        "status word",
        read_fxsave_word(cpu, 2) & defined,
        read_fxsave_word(sim, 2) & defined,
    )?;
    compare_values(
        "control word, tags and MXCSR",
        [0, 4, 24].map(|offset| read_fxsave_word(cpu, offset)),
        [0, 4, 24].map(|offset| read_fxsave_word(sim, offset)),
    )?;
    // Some AMD CPUs have one more MXCSR bit, and report it in this byte of the image.
    let is_fxsave = matches!(instruction.mnemonic(), Mnemonic::Fxsave | Mnemonic::Fxsave64);
    let differs = |&offset: &usize| {
        cpu.data[offset] != sim.data[offset]
            && !(is_fxsave && offset >= 2 && cpu.data[offset - 2..=offset] == [0xff, 0xff, 2])
    };
    if cpu.data != sim.data
        && let Some(offset) = (0..cpu.data.len()).find(differs)
    {
        let range = offset..cpu.data.len().min(offset + 16);
        compare_values(
            &format!("memory at {:#x}", DATA.start + offset as u64),
            &cpu.data[range.clone()],
            &sim.data[range],
        )?;
    }
    Ok(())
}
