//! Overflows are reported as such, and nothing else is.

use crate::common::{Folder, finish, function_runs, functions, stackmon, test_program};
use serde_json::{Value, json};
use std::process::Command;

/// Checks programs that have `body` after `_start` and a stack of 4 KiB, which ends at 0xf0000000.
fn check_assembly(bodies: &[&str]) -> Vec<Value> {
    let folder = Folder::new();
    let sources = bodies.iter().enumerate().map(|(index, body)| {
        let text = format!(".intel_syntax noprefix\n.globl _start\n_start: {body}\nud2\n");
        folder.write(&format!("{index}.s"), text)
    });
    let options = ["check", "--json", "--stack=4K"].map(String::from);
    stackmon(options.into_iter().chain(sources)).exits(0).json_lines()
}

#[test]
fn a_stack_of_64_kib_holds_4096_frames_of_16_bytes() {
    let result =
        stackmon(["check", "--json", "--stack=64K", &test_program("endless.s")]).exits(0).json();
    for report in [&result["metal"], &result["sim"]] {
        assert_eq!(report["outcome"], "overflow");
        assert_eq!(function_runs(&report["backtrace"]), [("a".into(), 4096), ("_start".into(), 1)]);
        assert_eq!(report["fault"]["address"], "0xeffffff8");
        assert_eq!(report["touched_bytes"], 65536);
    }
    assert_eq!(result["metal"]["fault"]["handler"], "double-fault");
    assert_eq!(result["metal"]["walk"]["frames"], 4097);
    assert_eq!(result["compared"]["walked_frames"], 4096);
    assert_eq!(
        [&result["metal"]["peak_bytes"], &result["sim"]["peak_bytes"]],
        [&json!(null), &json!(65544)]
    );
}

#[test]
fn half_a_million_frames_make_one_screen() {
    for engine in ["sim", "metal"] {
        let run = stackmon(["run", "--on", engine, &test_program("endless.s")]).exits(1);
        assert!(run.stderr.lines().count() <= 24, "{}", run.stderr);
        run.says(&["stack overflow", "(8 MiB)", "524,288 times", "_start", "recursion: a → a"]);
    }
}

#[test]
fn a_recursion_with_no_pattern_still_makes_one_screen() {
    let folder = Folder::new();
    let source = folder.write(
        "wander.c",
        "static unsigned state = 1; int left(void), right(void);
         static int coin(void) { return (state = state * 1103515245 + 12345) >> 30 & 1; }
         int left(void) { return (coin() ? left() : right()) + 1; }
         int right(void) { return (coin() ? left() : right()) + 2; }
         int main(void) { return left(); }",
    );
    let run = stackmon(["run", &source]).exits(1);
    assert!(run.stderr.lines().count() <= 40, "{}", run.stderr);
    run.says(&["more frames", "main", "recursion among"]);
}

#[test]
fn only_running_out_of_stack_is_an_overflow() {
    let cases = [
        // A red zone that reaches the guard while rsp is still inside, with and without room for
        // an exception frame.
        ("sub rsp, 4000\nmov qword ptr [rsp - 128], 1", "overflow", "0xefffffe0", "page-fault"),
        (
            "sub rsp, 4064\nmov qword ptr [rsp - 8], 7\nmov qword ptr [rsp - 64], 1",
            "overflow",
            "0xefffffe0",
            "double-fault",
        ),
        ("sub rsp, 0x1000000\npush rax", "overflow", "0xef000ff8", "double-fault"),
        ("std\ndec rsp\n1: push rax\njmp 1b", "overflow", "0xefffffff", "double-fault"),
        ("mov qword ptr [rsp - 8], 7\nmov rax, [0]", "fault", "0x0", "page-fault"),
        ("sub rsp, 4064\nmov qword ptr [rsp - 8], 7\nmov rax, [0]", "fault", "0x0", "page-fault"),
        ("mov byte ptr [rsp - 5000], 1", "fault", "0xeffffc78", "page-fault"),
        ("mov ebp, 0x41414141\nleave", "fault", "0x41414141", "page-fault"),
    ];
    let results = check_assembly(&cases.map(|(body, ..)| body));
    for ((body, outcome, address, handler), result) in cases.into_iter().zip(results) {
        for report in [&result["metal"], &result["sim"]] {
            assert_eq!(
                [&report["outcome"], &report["fault"]["address"]],
                [outcome, address],
                "{body}"
            );
            assert_eq!(report["fault"]["stray"], body.contains("5000"), "{body}");
        }
        assert_eq!(result["metal"]["fault"]["handler"], handler, "{body}");
    }
}

#[test]
fn the_engines_agree_where_qemu_differs_from_a_cpu() {
    let wild = "mov rbp, 0x4141414141414141\n";
    let endings = ["push rbp\nret", "jmp rbp", "call rbp", "leave", "mov rax, [rbp]"];
    let bodies = endings.map(|ending| format!("{wild}{ending}"));
    let kinds = check_assembly(&bodies.each_ref().map(String::as_str));
    let kinds: Vec<_> = kinds.iter().map(|result| &result["sim"]["fault"]["kind"]).collect();
    let [general, stack] = ["general-protection-fault", "stack-segment-fault"];
    assert_eq!(kinds, [general, general, general, stack, stack]);
}

#[test]
fn touched_reads_low_where_peak_does_not() {
    let exit = "mov eax, 60\nxor edi, edi\nsyscall";
    let results = check_assembly(&[
        &format!("sub rsp, 2048\nmov qword ptr [rsp + 2016], 0\n{exit}"),
        &format!("mov byte ptr [rsp - 4096], 0\n{exit}"),
    ]);
    for (result, [touched, peak]) in results.iter().zip([[32, 2048], [4096, 4096]]) {
        assert_eq!(
            [&result["metal"]["touched_bytes"], &result["sim"]["peak_bytes"]],
            [touched, peak]
        );
    }
}

#[test]
fn a_huge_local_is_blamed_with_and_without_stack_probes() {
    let folder = Folder::new();
    let source = folder.write(
        "huge.c",
        "int fill(void) { volatile char all[65536]; all[0] = 1; return all[0]; }
         int main(void) { return fill(); }",
    );
    for flags in ["--cflags=-O0", "--cflags=-fstack-clash-protection"] {
        let result = stackmon(["check", "--json", "--stack=16K", flags, &source]).exits(0).json();
        assert_eq!(result["metal"]["outcome"], "overflow");
        assert_eq!(functions(&result["metal"]["backtrace"])[..2], ["fill", "main"]);
        stackmon(["run", "--stack=16K", flags, &source])
            .exits(1)
            .says(&["One frame is too large: fill"]);
    }
}

#[test]
fn a_budget_holds_the_entrys_peak_to_the_byte() {
    // main takes 32 bytes, and `add` 16 and 8 of the red zone.
    stackmon(["run", "demo:add", "--budget=56"]).exits(0).says(&["within budget"]);
    stackmon(["run", "demo:add", "--budget=55"]).exits(1).says(&["over budget: main took 56 B"]);
    let report = stackmon(["run", "demo:add", "--entry=add", "--json"]).exits(0).json();
    assert_eq!(report["entry"]["peak_bytes"], 24);
    assert_eq!(functions(&report["entry"]["peak_backtrace"])[..2], ["add", "main"]);
    stackmon(["run", "demo:add", "--entry=qsort_r", "--budget=1M"])
        .exits(1)
        .says(&["never called"]);
}

#[test]
fn output_that_a_crash_kept_in_libcs_buffer_is_shown() {
    let folder = Folder::new();
    let text = "#include <stdio.h>\nint main(void) { puts(\"one\"); puts(\"two\"); return *(volatile int *)0; }";
    for width in ["-m64", "-m32"] {
        let run = stackmon(["run", width, &folder.write("lost.c", text)]).exits(1);
        assert_eq!(
            run.says(&["null pointer", "8 B of output were never flushed", "\"two\""]).stdout,
            ""
        );
    }
}

#[test]
fn a_frame_that_jumps_the_whole_guard_is_still_an_overflow() {
    let folder = Folder::new();
    let text = "int fill(long n) { volatile char all[BYTES]; all[0] = 1; return all[n - 1]; }
        int main(int count, char **words) { return fill(count * SIZE); }";
    let source = folder.write("vast.c", text);
    let mut programs = Vec::new();
    for (compiler, bytes, size) in [
        ("gcc -O0", "SIZE", 400_000_000_u64),
        ("gcc -O1 -fno-inline -fomit-frame-pointer", "SIZE", 400_000_000),
        ("gcc -O1 -fno-inline -fomit-frame-pointer -m32", "SIZE", 2_000_000_000),
        ("gcc -O0", "n", 40_000_000_000),
        ("clang -O0", "n", 3_000_000_000),
    ] {
        let compiler = format!("{compiler} -g -static -DBYTES={bytes} -DSIZE={size}");
        programs.push((folder.build(&programs.len().to_string(), &compiler, &source), size));
    }
    let paths = programs.iter().map(|(path, _)| path.as_str());
    let results = stackmon(["check", "--json"].into_iter().chain(paths)).exits(0).json_lines();
    for ((path, size), result) in programs.iter().zip(results) {
        for report in [&result["sim"], &result["metal"]] {
            assert_eq!(report["outcome"], "overflow", "{path}");
            assert_eq!(function_runs(&report["backtrace"])[0].0, "fill", "{path}");
        }
        let peak = result["sim"]["entry"]["peak_bytes"].as_u64().unwrap();
        assert!((*size..size + 256).contains(&peak), "{path}: {peak}");
    }
}

#[test]
fn a_vast_frame_is_a_finding_even_if_no_access_faults() {
    let folder = Folder::new();
    let text = ".globl _start\n_start: sub $500000000, %rsp\nmov $60, %eax\nsyscall\n";
    let report = stackmon(["run", "--json", &folder.write("vast.s", text)]).exits(1).json();
    assert_eq!(report["peak_bytes"], 500_000_000);
    let text = "#include <stdlib.h>
        int fill(void) { volatile char all[300 << 20]; return all[0] = 0; }
        int main(void) { return !malloc(100 << 20) || fill(); }";
    stackmon(["run", &folder.write("lands_in_the_heap.c", text)]).exits(1).says(&[
        "silent stack overflow",
        "later, exit 0",
        "fill",
    ]);
    // clang allocates a variable-length array with a `mov` to rsp, as a stack switch does.
    let text = "#include <stdlib.h>
        int fill(long size) { volatile char all[size]; return all[0] = 0; }
        int main(int count, char **words) { void *volatile heap = malloc(100 << 20); return fill(count * 300L << 20); }";
    let source = folder.write("variable_length.c", text);
    for flags in ["-O0", "-O2", "-m32"] {
        let report = stackmon(["run", "--json", "--cc=clang", flags, &source]).exits(1).json();
        assert_eq!([&report["silent_overflow"], &report["switched_stacks"]], [true, false]);
    }
}

#[test]
fn a_budget_covers_the_entrys_clones() {
    let folder = Folder::new();
    let text = "#include <stdio.h>\n#include <string.h>
        __attribute__((noinline)) int parse(int kind, const char *text) {
            if (kind != 7) return 0;
            char copy[4000];
            return puts(strcpy(copy, text)) < 0;
        }
        int (*volatile unknown)(int, const char *) = parse;
        int main(int count, char **words) {
            for (int i = 0; i < count; i++) parse(7, words[0]);
            return unknown(0, 0);
        }";
    let program = folder.build("cloned", "gcc -O3 -static", &folder.write("cloned.c", text));
    assert!(finish(Command::new("nm").arg(&program)).stdout.contains(" parse."));
    stackmon(["run", &program, "--entry=parse", "--budget=4000"]).exits(1).says(&["over budget"]);
}

#[test]
fn a_run_that_cannot_test_a_budget_fails_it() {
    let folder = Folder::new();
    let text = "#include <ucontext.h>
        ucontext_t home, away; char stack[1 << 16];
        void work(void) { volatile char all[30000]; all[0] = 1; }
        int main(void) {
            getcontext(&away);
            away.uc_stack = (stack_t){ stack, 0, sizeof stack }, away.uc_link = &home;
            makecontext(&away, work, 0);
            return swapcontext(&home, &away);
        }";
    stackmon(["run", &folder.write("coroutine.c", text), "--entry=work", "--budget=1K"])
        .exits(1)
        .says(&["budget not tested", "switches stacks"]);
    let crash = folder.write("crash.c", "int main(void) { __builtin_trap(); }");
    stackmon(["run", &crash, "--budget=1K"]).exits(1).says(&["budget not tested", "cut short"]);
}

#[test]
fn a_program_cannot_take_its_stack_from_the_fault_handler() {
    let folder = Folder::new();
    let text = "#include <sys/mman.h>
        int deeper(int n) { return deeper(n + 1) + 1; }
        int main(int count, char **words) {
            char *page = (char *)((long)&count - 16384 & -4096);
            return mprotect(page, 4096, PROT_NONE) + munmap(page, 4096) + deeper(0);
        }";
    let source = folder.write("own_guard.c", text);
    stackmon(["check", "--stack=64K", &source])
        .exits(0)
        .says(&["stack overflow", "mprotect (errno 1), munmap (errno 1)"]);
}
