//! Compares the JIT with the interpreter.

mod flags;
mod generator;
mod limits;
mod programs;
mod random;

use crate::support::TestRun;
use stackmon::{Registers, Width};
use stackmon_process::Memory;
use stackmon_sim::Machine;
use std::fmt::Debug;
use std::ops::Range;

#[track_caller]
pub fn assert_same(reference: &Machine, jit: &Machine, other_memory: Range<u64>, case: &str) {
    if let Err(difference) = find_difference(reference, jit, other_memory) {
        panic!("{case}: {difference}");
    }
}

/// Compares all observable state of two machines, including their stacks and the memory in
/// `other_memory`. Only the flags that the interpreter `reference` reports as undefined are masked.
fn find_difference(
    reference: &Machine,
    jit: &Machine,
    other_memory: Range<u64>,
) -> Result<(), String> {
    let machines = [reference, jit];
    let undefined = reference.undefined_flags();
    let mut registers = machines.map(Machine::registers);
    registers.iter_mut().for_each(|registers| registers.rflags &= !undefined);
    compare_values("registers", registers)?;
    compare_values("undefined flags", [undefined, undefined & jit.undefined_flags()])?;
    compare_values("instructions", machines.map(Machine::instruction_count))?;
    compare_values("calls", machines.map(Machine::call_count))?;
    compare_values("peak", machines.map(Machine::peak))?;
    compare_values("measured peak", machines.map(Machine::measured_peak))?;
    compare_values("inexact instruction", machines.map(Machine::first_inexact))?;
    compare_values("return without a call", machines.map(Machine::has_returned_without_call))?;
    compare_values("shadow stack", machines.map(Machine::shadow_stack))?;
    compare_values("corrupted return", machines.map(Machine::first_damaged_return))?;
    compare_values("x87 and SSE state", machines.map(Machine::fxsave))?;
    let process = reference.process();
    for range in [process.layout().stack_low..process.stack_end(), other_memory] {
        if reference.memory().get_bytes(range.clone()) != jit.memory().get_bytes(range.clone()) {
            return Err(format!("memory in {range:x?}"));
        }
    }
    Ok(())
}

/// Sets `registers`, and makes every flag defined. `set_registers` does so only if rflags changes.
fn set_defined_registers(machine: &mut Machine, registers: &Registers) {
    machine.set_registers(&Registers { rflags: registers.rflags ^ 1, ..*registers });
    machine.set_registers(registers);
}

fn compare_values<T: PartialEq + Debug>(
    name: &str,
    [expected, actual]: [T; 2],
) -> Result<(), String> {
    if expected == actual {
        Ok(())
    } else {
        Err(format!("{name}:\nexpected {expected:x?}\nactual {actual:x?}"))
    }
}

#[test]
fn an_injected_difference_in_registers_counts_or_memory_is_reported() {
    type Injection = fn(&mut TestRun);
    let injections: [(&str, Injection); 4] = [
        ("registers", |run| {
            let mut registers = run.machine.registers();
            registers.general[11] ^= 1 << 63;
            run.machine.set_registers(&registers);
        }),
        ("instructions", |run| _ = run.single_step()),
        ("x87 and SSE state", |run| {
            let mut image = run.machine.fxsave();
            image[415] ^= 1;
            run.machine.fxrstor(&image);
        }),
        ("memory", |run| {
            let address = run.machine.process().layout().stack_low;
            run.machine.memory_mut().get_bytes_mut(address..address + 1)[0] ^= 1;
        }),
    ];
    let start_run = || TestRun::from_asm(Width::Bits64, "jmp _start");
    let reference = start_run();
    for (expected, inject) in injections {
        let mut run = start_run();
        assert_eq!(find_difference(&reference.machine, &run.machine, 0..0), Ok(()));
        inject(&mut run);
        let difference = find_difference(&reference.machine, &run.machine, 0..0).unwrap_err();
        assert!(difference.starts_with(expected), "{difference}");
    }
}
