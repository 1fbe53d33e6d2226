//! Compares peaks with computed values.

use crate::support::{STACK_BYTES, TestRun, WIDTHS};
use stackmon::{Exception, Fault, Width};
use stackmon_process::Termination;
use std::assert_matches;

#[test]
fn reserved_bytes_and_the_red_zone_count_but_reads_and_other_stacks_do_not() {
    let cases = [
        ("sub SP, 2048; add SP, 2048", 2048),
        ("lea AX, [SP - 100]; xchg AX, SP", 100),
        ("sub SP, 16; mov byte ptr [SP - 99], 0", 115),
        ("movups [SP - 40], xmm0", 40),
        ("lea DI, [SP - 5000]; mov ecx, 5000; rep stosb", 5000),
        ("lea DI, [SP - 1]; mov ecx, 5000; std; rep stosb", 5000),
        ("mov AX, [SP - 64]", 0),
        ("lea SP, [other + 64]; push 1; .lcomm other, 64", 0),
    ];
    for width in WIDTHS {
        for (code, expected) in cases {
            let run = TestRun::from_asm(width, &format!("{code}; EXIT")).run_to_success();
            assert_eq!(run.machine.peak().bytes, expected, "{code}");
        }
    }
}

#[test]
fn a_system_call_that_writes_below_rsp_counts() {
    let run = TestRun::from_asm(Width::Bits64, "mov eax, 201; lea rdi, [rsp - 72]; syscall; EXIT")
        .run_to_success();
    assert_eq!(run.machine.peak().bytes, 72);
}

#[test]
fn the_call_path_at_the_peak_is_kept_after_its_calls_return() {
    for width in WIDTHS {
        let code = "call f; call h; EXIT; f: call g; call h; ret
                    g: nop; deep: sub SP, 64; add SP, 64; ret; h: push 1; pop AX; ret";
        let run = TestRun::from_asm(width, code).run_to_success();
        let peak = run.machine.peak();
        assert_eq!(
            (peak.bytes, peak.rip),
            (2 * width.get_byte_count() + 64, run.get_address("deep"))
        );
        assert!(run.has_call_targets(&peak.calls, &["f", "g"]));
    }
}

#[test]
fn infinite_recursion_fills_the_stack_exactly() {
    for width in WIDTHS {
        let mut run = TestRun::from_asm(width, "call a; a: push BP; mov BP, SP; call a");
        let address = Some(run.machine.process().layout().stack_low - width.get_byte_count());
        assert_eq!(
            run.run_to_end(),
            Termination::Fault(Fault { exception: Exception::PAGE_FAULT, address })
        );
        assert_eq!(
            run.machine.shadow_stack().len() as u64,
            STACK_BYTES / (2 * width.get_byte_count())
        );
        assert_eq!(run.machine.peak().bytes, STACK_BYTES + width.get_byte_count());
        assert_eq!(&run.machine.peak().calls, run.machine.shadow_stack());
    }
}

#[test]
fn a_fault_below_the_stack_counts_only_if_it_is_an_overflow() {
    let cases = [
        ("sub rsp, 65536; add qword ptr [rsp - 8], 1", STACK_BYTES + 8),
        ("mov byte ptr [rsp - 70000], 0", 0),
        ("push rbp; mov rbp, rsp; sub rsp, 0x20000000; mov [rsp], al", 0x2000_0008),
    ];
    for (code, expected) in cases {
        let mut run = TestRun::from_asm(Width::Bits64, code);
        assert_matches!(run.run_to_end(), Termination::Fault(_));
        assert_eq!(run.machine.peak().bytes, expected, "{code}");
    }
}

#[test]
fn a_function_is_measured_from_its_outermost_activations() {
    for width in WIDTHS {
        // `f` recurses ecx times. The activation that uses the most stack is not the one at the
        // lowest address.
        let code = "sub SP, 4096; mov ecx, 2; call f; add SP, 4096
                    mov ecx, 5; call tail; mov ecx, 1; call f; sub SP, 8192; EXIT
                    tail: jmp f
                    f: push BP; dec ecx; jz 1f; call f; 1: pop BP; ret
                    unused: ret";
        let mut run = TestRun::from_asm(width, code);
        run.machine.measure(run.get_address("f"));
        let run = run.run_to_success();
        let peak = run.machine.measured_peak().unwrap();
        assert_eq!((peak.bytes, peak.rip), (5 * 2 * width.get_byte_count(), run.get_address("f")));
        assert!(run.has_call_targets(&peak.calls, &["tail", "f", "f", "f", "f"]));
        assert_eq!(run.machine.peak().bytes, 8192);

        let mut run = TestRun::from_asm(width, code);
        run.machine.measure(run.get_address("unused"));
        assert_eq!(run.run_to_success().machine.measured_peak(), None);
    }
}

#[test]
fn the_entry_point_has_no_return_address_to_count() {
    let mut run = TestRun::from_asm(Width::Bits64, "push 1; EXIT");
    run.machine.measure(run.get_address("_start"));
    assert_eq!(run.run_to_success().machine.measured_peak().unwrap().bytes, 8);
}

#[test]
fn a_function_that_runs_only_on_another_stack_has_no_peak() {
    let mut run = TestRun::from_asm(
        Width::Bits64,
        "lea rsp, [other]; call f; EXIT; f: push rax; pop rax; ret; .skip 64; other:",
    );
    run.machine.measure(run.get_address("f"));
    assert_eq!(run.run_to_success().machine.measured_peak(), None);
}
