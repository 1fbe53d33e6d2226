//! Programs from real compilers do on both engines what they do on the real CPU under Linux.

use crate::common::{CSMITH_FLAGS, Folder, finish, repository_file, stackmon, test_program};
use std::fs::File;
use std::process::Command;

const ARGUMENTS: [&str; 3] = ["two words", "", "é"];

fn check_against_native_runs(folder: &Folder, programs: &[String]) {
    let input = folder.write("input", "the quick brown fox\njumps over a lazy dog\n");
    let paths = programs.iter().map(String::as_str);
    let options = ["--json", "--timeout=100", "--stdin", &input, "--"];
    let results = stackmon(["check"].into_iter().chain(paths).chain(options).chain(ARGUMENTS));
    let results = results.exits(0).json_lines();
    assert_eq!(results.len(), programs.len());
    for (program, result) in programs.iter().zip(results) {
        let native =
            finish(Command::new(program).args(ARGUMENTS).stdin(File::open(&input).unwrap()));
        for report in [&result["sim"], &result["metal"]] {
            assert_eq!(report["stdout"], native.stdout, "{program}");
            assert_eq!(report["stderr"], native.stderr, "{program}");
            assert_eq!(report["exit_code"], native.status.unwrap(), "{program}");
            assert_eq!(report["backtrace_complete"], true, "{program}");
        }
        assert_eq!(result["sim"]["switched_stacks"], false, "{program}");
        assert_eq!(result["sim"]["findings"], serde_json::json!([]), "{program}");
    }
}

fn build_each(folder: &Folder, source: &str, compilers: &[&str]) -> Vec<String> {
    compilers
        .iter()
        .map(|compiler| folder.build(&compiler.replace(' ', "_"), compiler, source))
        .collect()
}

#[test]
fn libc_programs_from_gcc_and_clang() {
    let folder = Folder::new();
    let compilers = [
        "gcc -O0 -static",
        "gcc -O2 -static",
        "gcc -Os -static -m32 -fstack-protector-all",
        "gcc -O3 -static-pie -fstack-protector-all -fstack-clash-protection",
        "gcc -O1 -static-pie -m32",
        "clang -O3 -static",
        "clang -O2 -static -m32",
        "gcc -O2 -static -s",
    ];
    check_against_native_runs(
        &folder,
        &build_each(&folder, &test_program("libc_tour.c"), &compilers),
    );
}

#[test]
fn exceptions_in_both_widths() {
    let folder = Folder::new();
    let compilers = ["g++ -O2 -static -m32", "clang++ -O1 -static", "g++ -O3 -static-pie"];
    let source = repository_file("tests/cases/exception_frames.cpp");
    check_against_native_runs(&folder, &build_each(&folder, &source, &compilers));
}

#[test]
fn random_programs_print_the_native_checksum() {
    let folder = Folder::new();
    let builds = [
        (1, "gcc -O0"),
        (2, "gcc -O3"),
        (3, "clang -O2"),
        (4, "gcc -O2 -m32"),
        (5, "clang -O1 -m32"),
    ];
    let programs = builds.map(|(seed, compiler)| {
        let compiler = format!("{compiler} -static {CSMITH_FLAGS}");
        folder.build(&format!("random{seed}"), &compiler, &folder.csmith(seed))
    });
    check_against_native_runs(&folder, &programs);
}

#[test]
fn both_engines_answer_cpuid_alike() {
    let folder = Folder::new();
    let source = folder.write(
        "cpuid.c",
        r#"#include <cpuid.h>
        #include <stdio.h>
        int main(void) {
            unsigned bases[] = { 0, 0x40000000, 0x80000000, 0xc0000000 }, a, b, c, d;
            for (int base = 0; base < 4; base++)
                for (unsigned leaf = bases[base]; leaf < bases[base] + 40; leaf++)
                    for (unsigned part = 0; part < 2; part++) {
                        __cpuid_count(leaf, part, a, b, c, d);
                        printf("%x.%x: %x %x %x %x\n", leaf, part, a, b, c, d);
                    }
        }"#,
    );
    for width in ["-m64", "-m32"] {
        let result = stackmon(["check", "--json", width, &source]).json();
        let [metal, sim] =
            ["metal", "sim"].map(|engine| result[engine]["stdout"].as_str().unwrap());
        assert_eq!(metal.lines().count(), 320);
        assert_eq!(metal.lines().zip(sim.lines()).find(|(metal, sim)| metal != sim), None);
    }
}

#[test]
fn a_handler_that_linux_would_run_after_a_fault_is_named() {
    let folder = Folder::new();
    let source = folder.write(
        "handled.c",
        "#include <signal.h>\n#include <unistd.h>
        void recover(int number) { _exit(number); }
        int main(int count, char **words) {
            signal(SIGFPE, recover), signal(SIGILL, recover), signal(SIGSEGV, recover);
            if (*words[1] == 'F') return 7 / (count - 2);
            if (*words[1] == 'I') __builtin_trap();
            return *(volatile int *)0;
        }",
    );
    let program = folder.build("handled", "gcc -static", &source);
    for (name, number) in [("FPE", 8), ("ILL", 4), ("SEGV", 11)] {
        finish(Command::new(&program).arg(name)).exits(number);
        stackmon(["run", &program, "--", name]).exits(1).says(&[&format!("SIG{name} (recover)")]);
    }
}

#[test]
fn old_32_bit_programs_may_run_their_data() {
    let folder = Folder::new();
    let text = ".globl _start\n_start: call code\nmov $1, %eax\nmov $7, %ebx\nint $0x80\n.data\ncode: ret\n";
    let program = folder.build("old", "gcc -m32 -static -nostdlib", &folder.write("old.s", text));
    finish(&mut Command::new(&program)).exits(7);
    stackmon(["check", &program]).exits(0).says(&["exit 7"]);
}
