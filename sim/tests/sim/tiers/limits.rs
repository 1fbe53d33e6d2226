//! Translated code must respect the guest's address space and page permissions, code modifications,
//! budgets and breakpoints.

use crate::support::{TestRun, make_page_fault};
use stackmon::Width;
use stackmon_process::Memory;
use stackmon_sim::{Stop, Tier, Watch};
use std::assert_matches;

fn load_with_eager_jit(code: &str) -> TestRun {
    let mut run = TestRun::from_asm(Width::Bits64, code);
    run.machine.set_tier(Tier::Eager);
    run
}

#[test]
fn an_address_above_the_guest_faults_and_never_wraps_or_reaches_the_host() {
    let host_value = Box::new(7u64);
    for access in ["mov rax, [rbx]", "mov [rbx], rbx", "push [rbx]", "call [rbx]", "jmp rbx"] {
        let mut run =
            load_with_eager_jit(&format!("nop; {access}; EXIT; .balign 4096; data: .quad _start"));
        let base = run.machine.memory().get_bytes(0..0).as_ptr().addr() as u64;
        let start = run.machine.registers();
        let host = (&raw const *host_value).addr() as u64;
        let distances = [1 << 32, 65 << 30, 1 << 40, (1u64 << 32).wrapping_neg()];
        let wrapped = distances.map(|distance| run.get_address("data").wrapping_add(distance));
        for address in wrapped.into_iter().chain([host, host.wrapping_sub(base)]) {
            let mut registers = start;
            let count_before = run.machine.jit_instruction_count();
            registers.general[3] = address;
            run.machine.set_registers(&registers);
            assert_eq!(run.run_to_end(), make_page_fault(address), "{access}");
            assert!(run.machine.jit_instruction_count() > count_before);
        }
    }
    assert_eq!(*std::hint::black_box(host_value), 7);
}

#[test]
fn a_page_that_loses_its_permissions_faults_in_translated_code() {
    for (protection, access) in [(1, "inc qword ptr [rbx]"), (0, "mov rax, [rbx]"), (3, "call rbx")]
    {
        let mut run = load_with_eager_jit(&format!(
            "lea rbx, [page]; again: {access}; mov eax, 10; mov rdi, rbx; mov esi, 4096
             mov edx, {protection}; syscall; jmp again; .balign 4096; page: ret; .skip 4095"
        ));
        assert_eq!(run.run_to_end(), make_page_fault(run.get_address("page")), "{access}");
        assert!(run.machine.jit_instruction_count() > 0);
    }
}

#[test]
fn a_write_to_translated_code_takes_effect_at_the_next_instruction() {
    let run = load_with_eager_jit(
        "xor esi, esi; mov ecx, 100
         again: mov [patched + 1], ecx; patched: mov edx, 0; add esi, edx; dec ecx; jnz again; EXIT",
    );
    assert_eq!(run.run_to_success().get_register(6), 5050);
}

#[test]
fn encodings_that_the_host_extends_keep_their_baseline_meaning() {
    let run = load_with_eager_jit(
        "mov edx, 1; lzcnt esi, edx; xor edx, edx; mov edi, 5; tzcnt edi, edx; EXIT",
    );
    let run = run.run_to_success();
    assert_eq!([run.get_register(6), run.get_register(7)], [0, 5]);
    assert!(run.machine.jit_instruction_count() >= 5);
}

#[test]
fn every_kind_of_infinite_loop_stops_exactly_at_its_budget() {
    for code in ["jmp _start", "lea rax, [_start]; jmp rax", "call 1f; jmp _start; 1: ret"] {
        let mut run = TestRun::from_asm(Width::Bits64, code);
        assert_eq!(run.run_for(5_000_001), Stop::Budget);
        assert_eq!(run.machine.instruction_count(), 5_000_001);
        assert!(run.machine.jit_instruction_count() > 4_000_000, "{code}");
    }
}

#[test]
fn breakpoints_and_watchpoints_stop_code_that_is_already_translated() {
    let mut run = load_with_eager_jit(
        "inc rax; stop_point: mov [data], rax; jmp _start; .balign 4096; data: .quad 0",
    );
    run.run_for(3000);
    run.machine.add_breakpoint(run.get_address("stop_point"));
    assert_eq!((run.run_until_stop(), run.get_register(0)), (Stop::Breakpoint, 1001));
    run.machine.remove_breakpoint(run.get_address("stop_point"));
    run.run_for(3000);
    run.machine.add_watchpoint(run.get_address("data")..run.get_address("data") + 8, Watch::Write);
    assert_matches!(run.run_until_stop(), Stop::Watchpoint(_));
    assert_eq!(run.get_register(0), 2001);
}

/// The second recursion is not a new peak, so all its calls run in translated code.
#[test]
fn recursion_deeper_than_the_hosts_stack_keeps_every_call() {
    let mut run = TestRun::from_asm(
        Width::Bits64,
        "mov ecx, 500000; call recurse; mov ecx, 499999; call recurse; EXIT
         recurse: dec ecx; jz 1f; call recurse; 1: ret",
    )
    .with_stack(8 << 20);
    let first_recursion_length = 2 + 4 * 500_000 - 1;
    let budget = first_recursion_length + 2 + 3 * 499_998;
    assert_eq!(run.run_for(budget), Stop::Budget);
    let machine = run.machine;
    assert_eq!((machine.shadow_stack().len(), machine.call_count()), (499_999, 999_999));
    assert_eq!(machine.peak().bytes, 8 * 500_000);
    assert!(machine.jit_instruction_count() > 1_000_000);
}

/// The second call of `work` enters translated code at the bottom of a large frame, and pops that
/// frame there.
#[test]
fn calls_that_fill_a_large_frame_do_not_overflow_the_hosts_stack() {
    let mut run = TestRun::from_asm(
        Width::Bits64,
        "mov edi, 2; call work; mov edi, 400000; call work; EXIT
         work: mov rbx, rsp; sub rsp, 0x700000; fnop; mov ecx, 100; 1: dec ecx; jnz 1b
         mov rsp, rbx; call recurse; ret
         recurse: dec edi; jz 1f; call recurse; 1: ret",
    )
    .with_stack(8 << 20);
    run.machine.set_tier(Tier::Eager);
    let machine = run.run_to_success().machine;
    assert_eq!(machine.call_count(), 2 + 2 + 400_000);
    assert!(!machine.has_returned_without_call() && machine.first_damaged_return().is_none());
    assert!(machine.jit_instruction_count() > 1_000_000);
}

#[test]
fn a_slice_ends_after_a_system_call_or_a_write_to_code() {
    for (code, expected) in [("mov eax, 39; syscall", 2), ("or byte ptr [_start], 0", 1)] {
        let mut run = load_with_eager_jit(&format!("{code}; jmp _start"));
        assert_eq!(run.machine.run_slice(&mut run.output, 1000).unwrap(), Stop::Budget);
        assert_eq!(run.machine.instruction_count(), expected);
    }
}

#[test]
fn no_page_of_the_process_is_writable_and_executable() {
    let mut run = load_with_eager_jit("jmp _start");
    run.run_for(1000);
    assert!(run.machine.jit_instruction_count() > 0);
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains(" rwx"));
}
