//! Budgets, single steps, breakpoints, watchpoints and self-modifying code.

use crate::support::{TestRun, WIDTHS, make_page_fault};
use stackmon::Width;
use stackmon_process::Memory;
use stackmon_sim::{Stop, Watch, WatchHit};
use std::assert_matches;

#[test]
fn a_budget_is_exact() {
    let mut run = TestRun::from_asm(Width::Bits64, "1: inc eax; inc eax; inc eax; inc eax; jmp 1b");
    let mut total = 0;
    for budget in [0, 1, 2, 3, 47, 48, 49, 1000, 100_003] {
        total += budget;
        assert_eq!(run.run_for(budget), Stop::Budget);
        assert_eq!(
            (run.machine.instruction_count(), run.get_register(0)),
            (total, total - total / 5)
        );
    }
}

#[test]
fn each_rep_iteration_counts_towards_the_budget() {
    let code = "lea DI, buffer; mov ecx, 100000; mov eax, 0x01020304; fill: rep stosd
                EXIT; .lcomm buffer, 400004";
    for width in WIDTHS {
        let mut run = TestRun::from_asm(width, code);
        assert_eq!(run.run_for(3 + 12_345), Stop::Budget);
        assert_eq!(
            (run.get_rip(), run.get_register(1)),
            (run.get_address("fill"), 100_000 - 12_345)
        );
        let run = run.run_to_success();
        assert_eq!(run.machine.instruction_count(), 3 + 100_000 + 3);
        let expected = [[4, 3, 2, 1].repeat(100_000), vec![0; 4]].concat();
        assert!(
            run.machine.memory().get_readable_bytes(run.get_address("buffer"), 400_004)
                == Some(&expected)
        );
    }
}

#[test]
fn an_overlapping_copy_repeats_its_first_bytes() {
    let code = "lea rsi, buffer; mov dword ptr [rsi], 0x030201; lea rdi, [rsi + 3]; mov ecx, 29997
                rep movsb; EXIT; .lcomm buffer, 30000";
    let run = TestRun::from_asm(Width::Bits64, code).run_to_success();
    assert!(
        run.machine.memory().get_readable_bytes(run.get_address("buffer"), 30_000)
            == Some(&[1, 2, 3].repeat(10_000))
    );
}

#[test]
fn a_breakpoint_stops_once_per_hit() {
    let code = "mov edx, 3; 1: lea rdi, [rsp - 64]; mov ecx, 9; stop_point: rep stosb; dec edx; jnz 1b; EXIT";
    let mut run = TestRun::from_asm(Width::Bits64, code);
    run.machine.add_breakpoint(run.get_address("_start"));
    assert_eq!((run.run_until_stop(), run.machine.instruction_count()), (Stop::Breakpoint, 0));
    // This decodes the enclosing block before the breakpoint is added.
    run.run_for(1);
    run.machine.add_breakpoint(run.get_address("stop_point"));
    assert_eq!(run.run_for(2), Stop::Budget);
    for remaining in [3, 2] {
        assert_eq!(
            (run.run_until_stop(), run.get_rip(), run.get_register(2)),
            (Stop::Breakpoint, run.get_address("stop_point"), remaining)
        );
    }
    assert!(run.machine.remove_breakpoint(run.get_address("stop_point")));
    run.run_to_success();
}

#[test]
fn a_watchpoint_stops_after_the_access_and_reports_its_instruction() {
    let code = "mov [SP - 2 * W], AX; load: mov al, [SP - 1]; store: mov byte ptr [SP - 1], 1; nop
                calls: call f; nop; f: EXIT";
    for width in WIDTHS {
        let kinds: [(_, &[_]); 3] = [
            (Watch::Write, &["store", "calls"]),
            (Watch::Read, &["load"]),
            (Watch::Access, &["load", "store", "calls"]),
        ];
        for (watch, labels) in kinds {
            let mut run = TestRun::from_asm(width, code);
            let address = run.get_register(4) - 1;
            run.machine.add_watchpoint(address..address + 1, watch);
            for label in labels {
                let hit = WatchHit { instruction: run.get_address(label), address, watch };
                assert_eq!(run.run_until_stop(), Stop::Watchpoint(hit));
                let count = ["", "", "load", "store", "", "calls"]
                    .iter()
                    .position(|candidate| candidate == label);
                assert_eq!(Some(run.machine.instruction_count() as usize), count);
            }
            run.run_to_success();
        }
    }
}

#[test]
fn a_watchpoint_triggers_in_a_rep_and_a_system_call_until_it_is_removed() {
    let code = "lea rdi, buffer; mov ecx, 9000; rep stosb; mov eax, 201; lea rdi, [buffer + 8000]
                time: syscall; mov [rdi], al; EXIT; .lcomm buffer, 9000";
    let mut run = TestRun::from_asm(Width::Bits64, code);
    let address = run.get_address("buffer") + 8000;
    let watch = Watch::Write;
    run.machine.add_watchpoint(address..address + 1, watch);
    assert_matches!(run.run_until_stop(), Stop::Watchpoint(_));
    assert_eq!(run.get_register(1), 999);
    assert_eq!(
        run.run_until_stop(),
        Stop::Watchpoint(WatchHit { instruction: run.get_address("time"), address, watch })
    );
    assert!(run.machine.remove_watchpoint(address..address + 1, watch));
    run.run_to_success();
}

#[test]
fn a_step_lists_its_writes() {
    let mut run =
        TestRun::from_asm(Width::Bits64, "push 201; pop rax; lea rdi, [rsp - 8]; syscall; push 0");
    let slot = run.get_register(4) - 8..run.get_register(4);
    for writes in [true, false, false, true, true] {
        assert_eq!(run.single_step(), Stop::Budget);
        assert_eq!(run.machine.last_writes(), writes.then_some(slot.clone()).as_slice());
    }
}

#[test]
fn self_modifying_code_takes_effect_at_the_next_instruction() {
    for width in WIDTHS {
        let code = "mov ecx, 10; 1: mov [next + 2], cl; next: add edx, 0; loop 1b; EXIT";
        assert_eq!(TestRun::from_asm(width, code).run_to_success().get_register(2), 55);
    }
}

#[test]
fn a_write_through_memory_mut_invalidates_decoded_code() {
    let mut run = TestRun::from_asm(Width::Bits64, "1: mov al, 1; jmp 1b");
    run.run_for(1000);
    let start = run.get_address("_start");
    run.machine.memory_mut().get_bytes_mut(start + 1..start + 2)[0] = 9;
    run.run_for(1000);
    assert_eq!(run.get_register(0), 9);
}

#[test]
fn code_faults_after_losing_execute_permission() {
    let code = "mov eax, 10; lea rdi, _start; and edi, -4096; mov esi, 4096; 1: mov edx, 7
                add edx, ebx; syscall; after: mov eax, 10; sub ebx, 4; jmp 1b";
    let mut run = TestRun::from_asm(Width::Bits64, code);
    assert_eq!(run.run_to_end(), make_page_fault(run.get_address("after")));
}

#[test]
fn more_code_than_the_cache_holds_still_runs() {
    let code =
        "mov ecx, 2; 1: .fill 250000, 2, 0xc2ff; .fill 120000, 4, 0x00ebc2ff; .fill 400000, 1, 0x90
                dec ecx; jnz 1b; EXIT";
    assert_eq!(
        TestRun::from_asm(Width::Bits64, code).run_to_success().get_register(2),
        2 * 370_000
    );
}
