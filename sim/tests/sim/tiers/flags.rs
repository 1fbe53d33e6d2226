//! The status flags after a JIT exit: which are reported as undefined, and that they are compared.

use super::assert_same;
use crate::support::TestRun;
use stackmon::Width;
use stackmon_sim::Tier;

const CF: u64 = 1;
const PF: u64 = 1 << 2;
const AF: u64 = 1 << 4;
const ZF: u64 = 1 << 6;
const SF: u64 = 1 << 7;
const OF: u64 = 1 << 11;

/// Runs `body` in a loop, in the interpreter and in the JIT, until the load after it faults. `body`
/// may use the functions `multiply` and `identity`.
fn run_until_fault(body: &str) -> [TestRun; 2] {
    let code = format!(
        "lea rbx, [data]; mov ecx, 3
         again: {body}; mov al, [rbx]; lea rbx, [rbx + 16]; jmp again
         multiply: imul esi, ecx; ret
         identity: ret
         .balign 4096; data: .skip 4096"
    );
    let reference = TestRun::from_asm(Width::Bits64, &code);
    let jit = TestRun::from_asm(Width::Bits64, &code);
    let runs = [(reference, Tier::Interpreter), (jit, Tier::Eager)].map(|(mut run, tier)| {
        run.machine.set_tier(tier);
        run.run_to_end();
        run
    });
    assert!(runs[1].machine.jit_instruction_count() > 500, "{body}");
    runs
}

/// The expected masks are from the "Flags Affected" section of each instruction in Intel's manual.
#[test]
fn only_flags_that_the_manuals_leave_undefined_are_masked_after_a_jit_exit() {
    for (body, expected) in [
        ("nop", 0),
        ("add esi, ecx", 0),
        ("test esi, ecx", AF),
        ("imul esi, ecx", SF | ZF | AF | PF),
        ("imul esi, ecx; cmp esi, ecx", 0),
        ("bsf esi, ecx; inc esi", CF),
        ("shl esi, 1", AF),
        ("shl esi, cl", AF | OF),
        ("shl sil, 9", CF | AF | OF),
        (
            "imul esi, ecx; mov ecx, 0; rol esi, cl; clc; jc again; rol esi, 2",
            SF | ZF | AF | PF | OF,
        ),
        // The instruction that sets the flags is in another trace than the exit.
        ("cmp ecx, 3; je 1f; ud2; 1: nop", 0),
        ("test ecx, ecx; jnz 1f; ud2; 1: nop", AF),
        ("call multiply", SF | ZF | AF | PF),
        ("test esi, ecx; call identity", AF),
        ("cmp esi, ecx; call identity", 0),
        ("test esi, ecx; lea rdx, [1f]; jmp rdx; 1: nop", AF),
    ] {
        let [reference, jit] = run_until_fault(body);
        assert_eq!(jit.machine.undefined_flags(), expected, "{body}");
        assert_same(&reference.machine, &jit.machine, 0..0, body);
    }
}

#[test]
fn a_difference_in_any_defined_flag_after_a_jit_exit_is_reported() {
    let [reference, mut jit] = run_until_fault("add esi, ecx");
    let original = jit.machine.registers();
    for flag in [CF, PF, AF, ZF, SF, OF] {
        jit.machine
            .set_registers(&stackmon::Registers { rflags: original.rflags ^ flag, ..original });
        let difference = super::find_difference(&reference.machine, &jit.machine, 0..0);
        assert!(difference.unwrap_err().starts_with("registers"), "{flag:#x}");
    }
}

#[test]
fn an_undefined_flag_that_the_jit_marks_as_defined_is_reported() {
    let [reference, mut jit] = run_until_fault("test esi, ecx");
    let registers = jit.machine.registers();
    super::set_defined_registers(&mut jit.machine, &registers);
    let difference = super::find_difference(&reference.machine, &jit.machine, 0..0);
    assert!(difference.unwrap_err().starts_with("undefined flags"));
}
