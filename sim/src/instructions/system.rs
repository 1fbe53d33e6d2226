//! System calls, interrupts, segments, hints and privileged instructions.

use super::exit_block;
use crate::cpu::{CODE32_SELECTOR, CODE64_SELECTOR, DATA_SELECTOR, RAX, RBX, RCX, RDX, Segment};
use crate::guest::Guest;
use crate::op::{BlockExit, Handlers, Op, OpResult, generic};
use iced_x86::{CodeSize, ConditionCode, Instruction, Mnemonic};
use stackmon::{Exception, Width};
use stackmon_process::Effect;

const OVERFLOW_TRAP: Exception = Exception(4);

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    use Mnemonic::*;
    Some(match instruction.mnemonic() {
        // The register form of `prefetch`.
        Reservednop if op.code.op_code().op_code() == 0x0d && !op.form.get_first().is_memory() => {
            generic!(raise_invalid_opcode())
        }
        // Later extensions reuse these hint encodings, which older CPUs execute as `nop`.
        Nop | Reservednop | Endbr32 | Endbr64 | Rdsspd | Rdsspq | Cldemote | Prefetchit0
        | Prefetchit1 | Prefetch | Prefetchw | Prefetchwt1 | Prefetchnta | Prefetcht0
        | Prefetcht1 | Prefetcht2 | Pause | Lfence | Mfence | Sfence => generic!(execute_nop()),
        Clflush => generic!(flush_cache_line()),
        Syscall if instruction.code_size() == CodeSize::Code64 => {
            generic!(exit_block(crate::op::BlockExit::Syscall))
        }
        Int if op.immediate == 0x80 => generic!(exit_block(crate::op::BlockExit::Int80)),
        Int3 => generic!(raise_trap(Exception::BREAKPOINT, false)),
        Int if op.immediate == 3 => generic!(raise_trap(Exception::BREAKPOINT, false)),
        Int if op.immediate == 4 => generic!(raise_trap(OVERFLOW_TRAP, true)),
        Int1 => generic!(raise_trap(Exception::DEBUG, true)),
        Into => generic!(trap_on_overflow()),
        Ud0 | Ud1 | Ud2 => generic!(raise_invalid_opcode()),
        Cpuid => generic!(execute_cpuid()),
        Rdtsc => generic!(read_timestamp()),
        Int | Rdpmc => generic!(raise_privilege_fault()),
        _ if instruction.is_privileged() && super::find_missing_feature(instruction).is_none() => {
            generic!(raise_privilege_fault())
        }
        Rdmsr | Wrmsr => generic!(raise_privilege_fault()),
        _ => return None,
    })
}

#[inline(always)]
fn execute_nop(_: &mut Guest, _: &Op) -> OpResult {
    Ok(())
}

fn flush_cache_line(guest: &mut Guest, op: &Op) -> OpResult {
    guest.read_operand(op, op.form.get_first()).map(drop)
}

fn raise_invalid_opcode(guest: &mut Guest, _: &Op) -> OpResult {
    Err(guest.raise_exception(Exception::INVALID_OPCODE))
}

fn raise_privilege_fault(guest: &mut Guest, _: &Op) -> OpResult {
    guest.is_privileged = true;
    Err(guest.raise_exception(Exception::GENERAL_PROTECTION))
}

fn raise_trap(guest: &mut Guest, _: &Op, exception: Exception, is_privileged: bool) -> OpResult {
    guest.is_privileged |= is_privileged;
    guest.raise_exception(exception);
    Err(BlockExit::Trap)
}

fn trap_on_overflow(guest: &mut Guest, op: &Op) -> OpResult {
    if guest.cpu.flags.evaluate_condition(ConditionCode::o) {
        raise_trap(guest, op, OVERFLOW_TRAP, true)
    } else {
        Ok(())
    }
}

fn execute_cpuid(guest: &mut Guest, _: &Op) -> OpResult {
    let values = stackmon_process::cpu::get_cpuid_leaf(guest.cpu.read_gpr(RAX, 4) as u32);
    for (register, value) in [RAX, RBX, RCX, RDX].into_iter().zip(values) {
        guest.cpu.write_gpr(register, 4, value.into());
    }
    Ok(())
}

/// The counter advances by one for each instruction, so that runs are reproducible.
fn read_timestamp(guest: &mut Guest, op: &Op) -> OpResult {
    let ticks = guest.count_instructions_before(op);
    guest.cpu.write_gpr(RAX, 4, ticks);
    guest.cpu.write_gpr(RDX, 4, ticks >> 32);
    guest.record_inexact(op);
    Ok(())
}

impl Guest {
    pub fn read_selector(&mut self, segment: Segment) -> u16 {
        // Only fs and gs have the same values in ring 0.
        self.is_privileged |= !matches!(segment, Segment::Fs | Segment::Gs);
        self.cpu.selectors[segment as usize]
    }

    /// Loads a segment register. fs and gs accept any selector that Linux provides. The others must
    /// stay flat.
    pub fn load_selector(&mut self, segment: Segment, selector: u16) -> OpResult {
        let is_null = selector < 4;
        let is_tls = selector | 3 == Effect::THREAD_AREA_SELECTOR;
        let is_fs_or_gs = matches!(segment, Segment::Fs | Segment::Gs);
        self.is_privileged |= !(is_fs_or_gs && (is_null || is_tls));
        let base = match selector | 3 {
            _ if segment == Segment::Ss => (selector == DATA_SELECTOR).then_some(0),
            DATA_SELECTOR | CODE32_SELECTOR | CODE64_SELECTOR | 3 => Some(0),
            _ if is_tls => self.cpu.thread_area,
            _ => None,
        };
        let base = base.ok_or_else(|| self.raise_exception(Exception::GENERAL_PROTECTION))?;
        let is_flat = selector | 3 == DATA_SELECTOR || self.cpu.width == Width::Bits64;
        if !(is_flat || is_fs_or_gs && (is_null || is_tls)) {
            return Err(BlockExit::Unsupported);
        }
        self.cpu.selectors[segment as usize] = selector;
        if is_fs_or_gs {
            self.cpu.segment_bases[segment as usize] = base.into();
        }
        Ok(())
    }

    /// Sets the base of the TLS descriptor. Like Linux, reloads the registers that hold its
    /// selector.
    pub fn set_thread_area(&mut self, base: u32) {
        self.cpu.thread_area = Some(base);
        for segment in [Segment::Fs as usize, Segment::Gs as usize] {
            if self.cpu.selectors[segment] == Effect::THREAD_AREA_SELECTOR {
                self.cpu.segment_bases[segment] = base.into();
            }
        }
    }
}
