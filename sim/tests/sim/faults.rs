//! Faults, unsupported instructions, and the instructions that follow the sim's CPU model instead
//! of the host's.

use crate::support::{TestRun, WIDTHS, make_page_fault};
use iced_x86::Mnemonic;
use stackmon::{Exception, Fault, Width};
use stackmon_process::Termination;
use stackmon_sim::{Error, InexactInstruction, Stop};

fn make_fault(exception: Exception) -> Termination {
    Termination::Fault(Fault { exception, address: None })
}

#[test]
fn addresses_above_4_gib_never_wrap() {
    for access in ["mov cl, [rax]", "mov [rax], cl", "jmp rax"] {
        let mut run =
            TestRun::from_asm(Width::Bits64, &format!("lea rax, _start; bts rax, 32; {access}"));
        assert_eq!(run.run_to_end(), make_page_fault(run.get_address("_start") + (1 << 32)));
    }
}

#[test]
fn an_instruction_that_crosses_into_an_unmapped_page_faults_there() {
    let mut run =
        TestRun::from_asm(Width::Bits64, "jmp last; .balign 4096; .skip 4094; last: .byte 0xb8, 0");
    assert_eq!(run.run_to_end(), make_page_fault(run.get_address("last") + 2));
    assert_eq!((run.get_rip(), run.machine.instruction_count()), (run.get_address("last"), 1));
    assert_eq!(run.single_step(), Stop::Ended(make_page_fault(run.get_address("last") + 2)));
}

#[test]
fn the_stack_is_not_executable() {
    let mut run = TestRun::from_asm(Width::Bits64, "jmp rsp");
    assert_eq!(run.run_to_end(), make_page_fault(run.get_register(4)));
}

#[test]
fn invalid_encodings_raise_invalid_opcode() {
    for code in ["ud2", ".byte 0x06", ".byte 0xf0, 0x90"] {
        let mut run = TestRun::from_asm(Width::Bits64, &format!("nop; faulting: {code}"));
        assert_eq!(
            (run.run_to_end(), run.get_rip()),
            (make_fault(Exception::INVALID_OPCODE), run.get_address("faulting"))
        );
    }
}

#[test]
fn an_unsupported_instruction_is_reported_with_its_extension() {
    let cases = [
        ("vpaddd ymm0, ymm1, ymm2", Some("AVX2")),
        ("pmulld xmm0, xmm1", Some("SSE4.1")),
        ("popcnt eax, ecx", Some("POPCNT")),
        ("iretq", None),
    ];
    for (code, extension) in cases {
        let mut run = TestRun::from_asm(Width::Bits64, &format!("nop; faulting: {code}"));
        let Err(Error::Unsupported { address, text, feature }) =
            run.machine.run(&mut run.output, 9)
        else {
            panic!("{code} ran");
        };
        assert_eq!(
            (address, &*text, feature.as_deref()),
            (run.get_address("faulting"), code, extension)
        );
        assert_eq!((run.get_rip(), run.machine.instruction_count()), (address, 1));
    }
}

#[test]
fn privileged_instructions_fault_and_are_flagged() {
    for width in WIDTHS {
        for code in [
            "hlt",
            "cli",
            "out 0xf4, al",
            "mov AX, cr3",
            "int 0x21",
            "lgdt [SP]",
            "wrmsr",
            "rep insb",
        ] {
            let mut run = TestRun::from_asm(width, code);
            assert_eq!(run.run_to_end(), make_fault(Exception::GENERAL_PROTECTION), "{code}");
            assert!(run.machine.hit_privileged_instruction(), "{code}");
        }
        for (code, is_privileged) in
            [("push 2; popf", true), ("mov eax, cs", true), ("pushf; popf", false)]
        {
            let run = TestRun::from_asm(width, &format!("{code}; EXIT")).run_to_success();
            assert_eq!(run.machine.hit_privileged_instruction(), is_privileged, "{code}");
        }
    }
}

#[test]
fn the_programs_own_trap_flag_stops_it_one_instruction_later() {
    let mut run = TestRun::from_asm(Width::Bits64, "push 0x302; popf; nop; stop_point: nop; EXIT");
    assert_eq!(
        (run.run_to_end(), run.get_rip()),
        (make_fault(Exception::DEBUG), run.get_address("stop_point"))
    );
}

#[test]
fn tzcnt_and_lzcnt_run_as_bsf_and_bsr() {
    for width in WIDTHS {
        let code =
            "mov edx, 77; tzcnt edx, ecx; mov ecx, 0x50; lzcnt esi, ecx; tzcnt edi, ecx; EXIT";
        let run = TestRun::from_asm(width, code).run_to_success();
        assert_eq!([2, 6, 7].map(|number| run.get_register(number)), [77, 6, 4]);
    }
}

#[test]
fn cpuid_reports_the_modelled_vendor() {
    for width in WIDTHS {
        let mut run = TestRun::from_asm(width, "cpuid");
        run.single_step();
        let vendor = [3, 2, 1].map(|number| (run.get_register(number) as u32).to_le_bytes());
        assert_eq!(vendor.as_flattened(), b"AuthenticAMD");
    }
}

#[test]
fn syscall_leaves_its_return_address_in_rcx() {
    let run = TestRun::from_asm(Width::Bits64, "mov eax, 9999; syscall; after: mov rdx, rax; EXIT")
        .run_to_success();
    const ENOSYS: i64 = 38;
    assert_eq!(
        (run.get_register(1), run.get_register(2) as i64),
        (run.get_address("after"), -ENOSYS)
    );
}

#[test]
fn inexact_instructions_are_recorded() {
    let code = "fld1; fsqrt; first: rdtsc; nop; fsin; rcpss xmm0, xmm0; nop";
    let mut run = TestRun::from_asm(Width::Bits64, code);
    for inexact in [false, false, true, false, true, true, false] {
        run.single_step();
        assert_eq!(run.machine.last_was_inexact(), inexact);
    }
    assert_eq!(
        run.machine.first_inexact(),
        Some(InexactInstruction { address: run.get_address("first"), mnemonic: Mnemonic::Rdtsc })
    );
    assert_eq!(run.get_register(0), 2, "one tick for each instruction");
}

/// Runs `code` once without stopping and once by single steps, and returns rax for each.
fn run_and_step_for_rax(code: &str) -> [u64; 2] {
    [false, true].map(|is_stepped| {
        let mut run = TestRun::from_asm(Width::Bits64, &format!("{code}; mov rdx, rax; EXIT"));
        while is_stepped && run.single_step() == Stop::Budget {}
        run.run_to_success().get_register(2)
    })
}

#[test]
fn a_memory_shift_by_zero_preserves_the_carry() {
    // The value is 0b10, and the carry is set before the shift.
    for (count, expected) in [(0, 2 + 1), (1, 4), (63, 1), (64, 2 + 1), (255, 1)] {
        let code = format!("push 2; mov cl, {count}; stc; shl qword ptr [rsp], cl; adc rax, [rsp]");
        assert_eq!(run_and_step_for_rax(&code), [expected; 2], "{count}");
    }
}

#[test]
fn negating_one_borrows() {
    assert_eq!(run_and_step_for_rax("mov ecx, 1; neg rcx; sbb rax, rax"), [u64::MAX; 2]);
}

#[test]
fn flags_stay_undefined_until_they_are_written() {
    let mut run = TestRun::from_asm(
        Width::Bits64,
        "mov cl, 1; div cl; mov al, 0; inc eax; clc; and eax, eax",
    );
    for undefined in [0, 0x8d5, 0x8d5, 1, 0, 0x10] {
        run.single_step();
        assert_eq!(run.machine.undefined_flags(), undefined);
    }
}
