//! The shadow stack under unusual call and return idioms, and corrupted returns.

use crate::support::{TestRun, WIDTHS};
use stackmon::{Exception, Fault, Width};
use stackmon_process::Termination;
use stackmon_sim::Call;
use std::assert_matches;

#[test]
fn a_call_records_its_slot_target_and_frame_pointer() {
    for width in WIDTHS {
        let run = TestRun::from_asm(width, "mov ebp, 7; call f; return_site: nop; f: EXIT")
            .run_to_success();
        let slot = run.machine.process().layout().stack_start - width.get_byte_count();
        let call = Call {
            return_address: run.get_address("return_site"),
            slot,
            target: run.get_address("f"),
            frame_pointer: 7,
        };
        assert_eq!(
            (run.machine.shadow_stack(), run.machine.call_count()),
            (&[call].into_iter().collect(), 1)
        );
    }
}

#[test]
fn call_and_return_idioms_leave_only_live_calls_and_report_no_corruption() {
    let idioms = [
        "call 1f; 1: pop AX",
        "lea AX, 1f; push AX; ret; 1:",
        "push 1; push 2; call 1f; jmp 2f; 1: ret 2 * W; 2:",
        "call 1f; jmp 2f; 1: pop AX; jmp AX; 2:",
        "call 1f; jmp 2f; 1: pop AX; push AX; ret; 2:",
        "call 1f; jmp 3f; 1: jmp 2f; 2: ret; 3:",
        "mov SI, SP; call 1f; 1: call 2f; 2: mov SP, SI; sub SP, 256",
        // Unwinders that return through the slot of a live call.
        "call 1f; 1: mov SI, SP; call 2f; 2: lea AX, 3f; mov SP, SI; mov [SP], AX; ret; 3:",
        "call 1f; 1: lea AX, 2f; mov [SP], AX; mov CX, SP; mov SP, CX; ret; 2:",
        // gcc's realigned `main`, with its copy of the return address.
        "call 1f; jmp 2f; 1: lea CX, [SP + W]; and SP, -64; push [CX - W]; push BP; mov BP, SP;
         push CX; mov CX, [BP - W]; leave; lea SP, [CX - W]; ret; 2:",
    ];
    for width in WIDTHS {
        for idiom in idioms {
            let run = TestRun::from_asm(width, &format!("call f; f: {idiom}; call g; g: EXIT"))
                .run_to_success();
            assert!(run.has_call_targets(run.machine.shadow_stack(), &["f", "g"]), "{idiom}");
            assert_eq!(run.machine.first_damaged_return(), None, "{idiom}");
        }
    }
}

#[test]
fn the_ebp_pc_thunk_is_not_a_corrupted_return() {
    let run = TestRun::from_asm(Width::Bits32, "call thunk; EXIT; thunk: mov ebp, [esp]; ret")
        .run_to_success();
    assert_eq!(run.machine.first_damaged_return(), None);
}

#[test]
fn an_overwritten_return_address_is_recorded_with_its_call_path() {
    for width in WIDTHS {
        let code = "call f; f: call g; nop; g: lea AX, wrong_target; mov [SP], AX; faulting: ret; wrong_target: EXIT";
        let run = TestRun::from_asm(width, code).run_to_success();
        let corrupted = run.machine.first_damaged_return().unwrap();
        assert_eq!((corrupted.rip, corrupted.instructions), (run.get_address("faulting"), 4));
        assert_eq!(corrupted.return_address, run.get_address("wrong_target"));
        assert!(run.has_call_targets(&corrupted.calls, &["f", "g"]));
    }
}

#[test]
fn the_first_overwritten_frame_pointer_is_recorded() {
    for width in WIDTHS {
        let code = "call f; call f; EXIT; f: push BP; inc byte ptr [SP]; pop BP; ret";
        let run = TestRun::from_asm(width, code).run_to_success();
        let corrupted = run.machine.first_damaged_return().unwrap();
        assert_eq!(
            (corrupted.frame_pointer, corrupted.calls.get(0).unwrap().frame_pointer),
            (1, 0)
        );
    }
}

#[test]
fn a_return_to_a_non_canonical_address_faults_at_the_ret() {
    let code = "call f; f: movabs rax, 0x4141414141414141; mov [rsp], rax; faulting: ret";
    let mut run = TestRun::from_asm(Width::Bits64, code);
    assert_eq!(
        run.run_to_end(),
        Termination::Fault(Fault { exception: Exception::GENERAL_PROTECTION, address: None })
    );
    assert_eq!(
        (run.get_rip(), run.get_register(4)),
        (run.get_address("faulting"), run.machine.shadow_stack().get(0).unwrap().slot)
    );
    assert_eq!(run.machine.first_damaged_return().unwrap().return_address, 0x4141414141414141);
}

#[test]
fn an_invalid_rsp_keeps_the_calls_for_the_backtrace() {
    for width in WIDTHS {
        for rsp in ["-16", "16"] {
            let mut run = TestRun::from_asm(width, &format!("call f; f: mov SP, {rsp}; ret"));
            assert_matches!(run.run_to_end(), Termination::Fault(_));
            assert!(run.has_call_targets(run.machine.shadow_stack(), &["f"]));
            assert_eq!(run.machine.peak().bytes, width.get_byte_count());
        }
    }
}

/// The path is deep enough to be compressed, and irregular: a hash of the counter selects each call
/// site.
#[test]
fn a_compressed_call_path_keeps_every_call_while_live_and_at_the_peak() {
    const DEPTH: u64 = 100_000;
    for width in WIDTHS {
        let mut run = TestRun::from_asm(
            width,
            &format!(
                "mov ecx, {DEPTH}; call f; first: EXIT
                 f: dec ecx; jz bottom; imul ebp, ecx, 0x12345677; test ebp, 0x100000; jz 1f
                 call f; odd: jmp 2f; 1: call f; even: 2: inc ecx; imul ebp, ecx, 0x12345677
                 bottom: ret"
            ),
        )
        .with_stack(1 << 20);
        let top = run.get_register(4);
        let target = run.get_address("f");
        let [first, odd, even] = ["first", "odd", "even"].map(|label| run.get_address(label));
        let expected: Vec<_> = (0..DEPTH)
            .map(|depth| {
                let rbp = if depth == 0 { 0 } else { ((DEPTH - depth) * 0x12345677) as u32 };
                let site = if rbp & 0x100000 == 0 { even } else { odd };
                let return_address = if depth == 0 { first } else { site };
                let slot = top - (depth + 1) * width.get_byte_count();
                Call { return_address, slot, target, frame_pointer: rbp.into() }
            })
            .collect();
        run.run_for(2 + 6 * (DEPTH - 1));
        let shadow_stack = run.machine.shadow_stack();
        assert!(shadow_stack.iter().rev().eq(expected.iter().rev().copied()));
        assert_eq!(
            (shadow_stack.get(1500), shadow_stack.get(expected.len())),
            (Some(expected[1500]), None)
        );
        let run = run.run_to_success();
        assert!(run.machine.shadow_stack().is_empty() && !run.machine.has_returned_without_call());
        assert!(run.machine.peak().calls.iter().eq(expected[..expected.len() - 1].iter().copied()));
    }
}
