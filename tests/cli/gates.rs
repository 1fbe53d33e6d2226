//! `--budget` and `--bound` pass only a run that proves them.

use crate::common::{Folder, command, finish, stackmon};
use std::process::Command;

#[test]
fn a_run_that_exceeds_its_bound_fails() {
    let directory = Folder::new();
    directory.write(
        "deep.s",
        ".globl _start, main, work\n_start: call main\nmov $60, %eax\nxor %edi, %edi\nsyscall\nud2
         main: call work\nret\nwork: sub $2048, %rsp\nmovb $1, (%rsp)\nadd $2048, %rsp\nret\n",
    );
    let run_with_bound = |arguments: &[&str]| {
        finish(command().current_dir(directory.path()).args(arguments).args(["--bound", "deep.s"]))
    };
    // Two return addresses and 2,048 B of locals.
    directory.write("stackmon.toml", "assume.work = 2056");
    assert_eq!(run_with_bound(&["run", "--json"]).exits(0).json()["bound_exceeded"], false);
    directory.write("stackmon.toml", "assume.work = 2055");
    assert_eq!(run_with_bound(&["run", "--json"]).exits(1).json()["bound_exceeded"], true);
    for arguments in [&["run"][..], &["run", "--on=metal"], &["check"]] {
        run_with_bound(arguments)
            .exits(1)
            .says(&["bound exceeded: main took 2,064 B in this run, and its bound is 2,063 B"]);
    }
}

#[test]
fn an_unserved_system_call_fails_a_budget_and_every_command_names_it() {
    let directory = Folder::new();
    let source = directory.write(
        "config.c",
        r#"#include <stdio.h>
        int parse(FILE *file) { char line[100000]; return !fgets(line, sizeof line, file); }
        int main(int count, char **words) {
            FILE *file = fopen(count > 1 ? words[1] : "/proc/self/maps", "r");
            return file ? parse(file) : 0;
        }"#,
    );
    let program = directory.build("config", "gcc -g -static", &source);
    for path in [&source, "/proc/self/maps", "/proc/self/exe"] {
        stackmon(["run", &program, "--budget=4K", "--", path])
            .exits(1)
            .says(&["budget not tested: main may take another path on Linux"]);
    }
    let page = directory.join("page.html");
    for (arguments, status) in [
        (&["run", "--on=metal", &program][..], 0),
        (&["check", &program, &program], 0),
        (&["frames", &program], 0),
        (&["frames", &program, "--at=parse"], 2),
        (&["view", &program, "-o", &page], 0),
        (&["compare", &source, "--flags=-O0"], 0),
        (&["debug", &program, "--batch", "--ex=continue"], 0),
    ] {
        stackmon(arguments).exits(status).says(&["might work on Linux: openat (errno 2)"]);
    }
}

#[test]
fn a_hand_written_stack_switch_fails_a_budget() {
    let directory = Folder::new();
    for switch in [
        "mov %rsp, %rbx; lea top, %rsp",
        "lea top, %rbx; xchg %rbx, %rsp",
        "mov %rsp, %rbx; push $top; pop %rsp",
    ] {
        let text = format!(
            ".globl _start, work\n_start: {switch}; call work; mov %rbx, %rsp
             mov $60, %eax; xor %edi, %edi; syscall
             work: sub $3000, %rsp; movb $1, (%rsp); add $3000, %rsp; ret
             .bss\n.skip 4096\ntop: .skip 16\n"
        );
        let source = directory.write("switch.s", text);
        let report = stackmon(["run", "--json", "--budget=1K", &source]).exits(1).json();
        assert_eq!([&report["switched_stacks"], &report["budget"]["within"]], [true, false]);
    }
}

#[test]
fn an_inlined_call_of_the_entry_fails_a_budget_only_if_it_ran_unmeasured() {
    let directory = Folder::new();
    let source = directory.write(
        "inlined.c",
        "static inline __attribute__((always_inline)) int parse(int size);
        __attribute__((noinline)) int nested(int size) { return parse(size); }
        static inline int parse(int size) {
            volatile char buffer[size];
            buffer[0] = 0;
            return size == 16 ? nested(32) + buffer[0] : buffer[0];
        }
        int (*volatile pointer)(int) = parse;
        int main(int count, char **words) { return pointer(16) + (count > 1 ? parse(50000) : 0); }",
    );
    for compiler in ["gcc -O2", "clang -O0 -m32"] {
        let program = directory.build("inlined", &format!("{compiler} -g -static"), &source);
        let run_with_budget = |budget, arguments: &[&str]| {
            stackmon(["run", &program, "--entry=parse", budget, "--"].iter().chain(arguments))
        };
        run_with_budget("--budget=1K", &[]).exits(0).says(&["within budget: parse took"]);
        run_with_budget("--budget=1K", &["deep"])
            .exits(1)
            .says(&["budget not tested: a call to parse was inlined into main"]);
        run_with_budget("--budget=64K", &["deep"]).exits(0).says(&["the whole program"]);
        finish(Command::new("strip").args(["--strip-debug", &program])).exits(0);
        run_with_budget("--budget=1K", &[]).exits(0).says(&["parse has no debug information"]);
    }
}

#[test]
fn a_budget_covers_code_that_runs_before_and_after_main() {
    let directory = Folder::new();
    let source = directory.write(
        "phases.c",
        "#include <stdlib.h>
        #define USE_STACK(phase) volatile char buffer[PHASE == phase ? 2000 : 1]; buffer[0] = 0;
        __attribute__((constructor)) static void set_up(void) { USE_STACK(1) }
        static void clean_up(void) { USE_STACK(2) }
        __attribute__((destructor)) static void tear_down(void) { USE_STACK(3) }
        int main(void) { return atexit(clean_up); }",
    );
    // 2,000 B is less than libc's start-up takes, so the peak of the program cannot show it.
    for compiler in ["gcc -g -static", "gcc -O1 -m32 -static-pie"] {
        let build =
            |phase| directory.build("phases", &format!("{compiler} -DPHASE={phase}"), &source);
        stackmon(["run", &build(0), "--budget=1K"]).exits(0);
        for (phase, function) in [(1, "set_up"), (2, "clean_up"), (3, "tear_down")] {
            let program = build(phase);
            stackmon(["run", &program, "--budget=2000"])
                .exits(1)
                .says(&[&format!("over budget: {function}, which runs outside main, took 2,0")]);
            stackmon(["run", &program, "--budget=2100"]).exits(0);
            stackmon(["run", &program, "--budget=1K", "--entry=main"]).exits(0);
        }
    }
}
