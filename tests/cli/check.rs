//! `stackmon check`: batches, lockstep, and what cannot be compared.

use crate::common::{Folder, stackmon, test_program};

#[test]
fn a_batch_uses_one_boot_and_goes_on_past_any_failure() {
    let folder = Folder::new();
    let arguments = [
        "check",
        "--json",
        "--kernel-log",
        "--timeout=1",
        &folder.write("spin.c", "int main(void) { for (;;); }"),
        &folder.write("broken.c", "int main(void) { return }"),
        &folder.write("halt.c", "int main(void) { __asm__(\"hlt\"); }"),
        &test_program("endless.s"),
        &folder.write("fine.c", "int main(void) { return 3; }"),
    ];
    let batch = stackmon(arguments).exits(2);
    let results = batch.json_lines();
    let outcomes: Vec<_> =
        results.iter().map(|result| result["metal"]["outcome"].as_str()).collect();
    assert_eq!(outcomes, [Some("timeout"), None, None, Some("overflow"), Some("exit")]);
    assert_eq!(results[0]["sim"]["outcome"], "timeout");
    assert_eq!(results[0]["compared"]["final_state"], false);
    assert_eq!(batch.stderr.matches("booted").count(), 1);
    batch.says(&["broken.c", "privileged instruction in main, halt.c:1"]);
}

#[test]
fn no_program_sees_what_the_last_one_left() {
    let folder = Folder::new();
    let source = folder.write(
        "litter.c",
        "#include <stdlib.h>
         static char data[1 << 20];
         int main(void) {
             char *heap = calloc(1, 1 << 22);
             int seen = data[999999] | heap[3000000];
             data[999999] = heap[3000000] = 1;
             return seen;
         }",
    );
    let results = stackmon(["check", "--json", &source, &source]).exits(0).json_lines();
    assert_eq!(results[1]["metal"]["exit_code"], 0);
}

#[test]
fn without_libc_the_rbp_walk_finds_every_frame() {
    let folder = Folder::new();
    let source = std::fs::read_to_string(test_program("chain.c")).unwrap();
    let source = folder.write("crash.c", source.replace("x * 3 + sink", "*(volatile int *)0"));
    for width in ["-m64", "-m32"] {
        let result = stackmon(["check", "--json", width, &source]).exits(0).json();
        // leaf, tail, aligned, variable, many, four of recurse, and main.
        assert_eq!(result["compared"]["walked_frames"], 10, "{width}");
        assert_eq!(result["compared"]["unwound_frames"], 10, "{width}");
    }
}

#[test]
fn lockstep_compares_every_instruction_of_a_libc_program() {
    let folder = Folder::new();
    let flags = folder.write(
        "flags.c",
        "#include <x86intrin.h>
         int main(void) { __writeeflags(__readeflags()); return __readeflags() >> 8 & 1; }",
    );
    let (tour, input) = (test_program("libc_tour.c"), folder.write("input", "b a\n"));
    for width in ["-m64", "-m32"] {
        let arguments =
            ["check", "--json", "--lockstep", "-O2", width, "--stdin", &input, &tour, &flags];
        for result in stackmon(arguments).exits(0).json_lines() {
            // The last instruction ends the program, and is compared as its end.
            let all_but_last = result["sim"]["instructions"].as_u64().unwrap() - 1;
            assert_eq!(result["compared"]["lockstep_instructions"], all_but_last);
        }
    }
}

#[test]
fn a_difference_after_reading_the_clock_is_not_comparable() {
    let folder = Folder::new();
    let source = folder.write(
        "cycles.c",
        "#include <stdio.h>\nint main(void) { printf(\"%llu\", __builtin_ia32_rdtsc()); }",
    );
    for mode in ["--timeout=10", "--lockstep"] {
        stackmon(["check", mode, &source]).exits(1).says(&[
            "not comparable",
            "`rdtsc`",
            "cycles.c:2",
        ]);
    }
}

#[test]
fn lockstep_allows_for_what_qemu_is_known_to_get_wrong_in_x87() {
    let folder = Folder::new();
    let source = folder.write(
        "x87.c",
        "#include <fenv.h>
         volatile long double small = 1, large = 2;
         static int round_mode(void) { fenv_t all; fegetenv(&all); fesetenv(&all); return fegetround(); }
         static int wipe(void) { volatile char all[512] = { 0 }; return all[0]; }
         int main(void) { int mode = round_mode(); return mode + wipe() + (small > large); }",
    );
    for width in ["-m64", "-m32"] {
        stackmon(["check", "--lockstep", width, &source]).exits(0).says(&["after each of"]);
    }
}

#[test]
fn lockstep_takes_one_step_for_each_iteration_of_a_string_instruction() {
    let directory = Folder::new();
    let source = directory.write(
        "strings.s",
        ".intel_syntax noprefix\n.globl _start\n_start:
         lea rdi, [rsp - 64]; mov ecx, 3; rep stosq
         rep stosq
         lea rsi, [rsp - 64]; lea rdi, [rsp - 56]; mov ecx, 2; repe cmpsq
         mov ecx, 1; 1: loop 1b
         mov eax, 60; xor edi, edi; syscall\n",
    );
    let result = stackmon(["check", "--json", "--lockstep", &source]).exits(0).json();
    assert_eq!(result["compared"]["lockstep_instructions"], (2 + 3) + 1 + (3 + 2) + 2 + 2);
}

/// The kernel is compiled with SSE, and a program's registers must not show that.
#[test]
fn floating_point_state_survives_system_calls_and_faults() {
    let directory = Folder::new();
    let source = directory.write(
        "state.c",
        r#"#include <fenv.h>
           #include <stdio.h>
           #include <string.h>
           #ifdef __x86_64__
           #define REGISTERS "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
           #define UNAME "mov $63, %%eax; syscall\n"
           #define CLOBBERS , "rcx", "r11"
           #else
           #define REGISTERS "0,1,2,3,4,5,6,7"
           #define UNAME "mov $122, %%eax; int $0x80\n"
           #define CLOBBERS
           #endif
           static char before[256], after[256], system_name[512];
           static double descend(double x) { return descend(x / 3 + 1) * x; }
           int main(int argc, char **argv) {
               fesetround(FE_UPWARD);
               for (int i = 0; i < 32 * sizeof(long); i++) before[i] = i + 1;
               asm volatile(".irp n," REGISTERS "; movups 16*\\n(%0), %%xmm\\n; .endr\n" UNAME
                            ".irp n," REGISTERS "; movups %%xmm\\n, 16*\\n(%1); .endr"
                            :: "S"(before), "d"(after), "D"(system_name), "b"(system_name)
                            : "eax", "memory" CLOBBERS);
               volatile double three = 3;
               printf("%d %s %a\n", memcmp(before, after, 256), system_name, 1 / three);
               fflush(stdout);
               return descend(three);
           }"#,
    );
    for width in ["-m64", "-m32"] {
        // The same program twice, since the first one's fault must leave nothing behind.
        let arguments = ["check", "--json", "--lockstep", "--stack=16K", width, &source, &source];
        for result in stackmon(arguments).exits(0).json_lines() {
            assert_eq!(result["metal"]["stdout"], "0 Linux 0x1.5555555555556p-2\n");
            assert_eq!(result["metal"]["outcome"], "overflow");
        }
    }
}

#[test]
fn runs_that_time_out_never_agree() {
    let directory = Folder::new();
    let source = directory.write("spin.c", "int main(void) { for (volatile long i = 0;; i++); }");
    stackmon(["check", "--timeout=0.2", &source]).exits(1).says(&[
        "not comparable",
        "both runs timed out",
        "nothing was compared",
    ]);
    let result =
        stackmon(["check", "--json", "--lockstep", "--timeout=0.2", &source]).exits(1).json();
    assert_eq!((&result["verdict"], &result["agree"]), (&"not-comparable".into(), &false.into()));
    assert!(result["compared"]["lockstep_instructions"].as_u64().unwrap() > 0);
}

#[test]
fn frames_are_called_equal_only_if_some_were_compared() {
    let directory = Folder::new();
    let no_calls = directory.write("exit.s", ".globl _start\n_start: mov $60, %eax; syscall\n");
    let overwrite = directory
        .write("overwrite.c", "int main(void) { ((void **)__builtin_frame_address(0))[1] = 0; }");
    for source in [&no_calls, &overwrite] {
        let output = stackmon(["check", source]).exits(0).stdout;
        let line = output.lines().find(|line| line.contains("equal:")).unwrap();
        assert!(!line.contains("frames"), "{line}");
        let reason = "No frame was compared, since the program overwrote a frame";
        assert_eq!(line.ends_with(reason), source == &overwrite, "{line}");
    }
}
