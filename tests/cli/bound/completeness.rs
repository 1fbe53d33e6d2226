//! Code that is easy to leave out of a function's control-flow graph.

use super::{Built, PRELUDE, strings, without_libc};
use crate::common::finish;
use std::process::Command;

/// Asserts that the bound is the peak, with symbols and without.
#[track_caller]
fn assert_exact_even_if_stripped(built: &Built, min_peak_bytes: u64) {
    finish(Command::new("nm").arg(built.folder.join("program"))).says(&[".cold"]);
    built.assert_exact(min_peak_bytes);
    let whole_bytes = built.bytes("--entry _start");
    finish(Command::new("strip").arg(built.folder.join("program"))).exits(0);
    assert_eq!(built.bytes(""), whole_bytes, "{}", built.title);
}

#[test]
fn a_jump_table_leads_into_a_cold_part_of_any_name() {
    // The cold part is named after `C2`, and the function after its alias `C1`.
    let source = format!(
        "{PRELUDE} APART __attribute__((cold)) void complain() USE(100)
         APART void deep() USE(9000)
         struct Widget {{ APART Widget(unsigned kind); }};
         Widget::Widget(unsigned kind) {{
             switch (kind) {{
             case 0: zero = 7; break;
             case 1: complain(); CALL_IN_COLD; break;
             case 2: zero = zero * 3; break;
             case 3: zero = zero ^ 5; break;
             case 4: zero = zero + 9; break;
             case 5: CALL_IN_HOT; break;
             default: OTHERWISE;
             }}
             one;
         }}
         int main() {{ Widget widget(one * KIND); return 0; }}"
    );
    for mode in ["-static -fno-pie", "-static-pie -fpie", "-m32 -static -fno-pie"] {
        for arms in [
            "-DKIND=1 -DCALL_IN_COLD=deep() -DCALL_IN_HOT= -DOTHERWISE=__builtin_unreachable()",
            "-DKIND=5 -DCALL_IN_COLD= -DCALL_IN_HOT=deep() -DOTHERWISE=break",
        ] {
            let compiler = without_libc(&format!("gcc -O2 -fno-exceptions {mode} {arms}"));
            assert_exact_even_if_stripped(&Built::new(&compiler, "program.cpp", &source), 9000);
        }
    }
}

#[test]
fn a_computed_goto_leads_into_a_cold_part() {
    let source = "APART __attribute__((cold)) void rare(int n) USE(9000)
        APART int run(void) {
            USE(100)
            STORAGE void *volatile next[] = {&&often, &&seldom, &&never, &&often};
            goto *next[one];
            often: return zero;
            never: __attribute__((cold)); return zero * 3;
            seldom: __attribute__((cold)); rare(zero); return zero + 1;
        }
        int main(void) { return run() - 1; }";
    for build in ["gcc -O3 -static -fno-pie", "gcc -O2 -static-pie -fpie"] {
        // A local table is filled from immediates and from vector constants.
        for storage in ["static", "auto"] {
            assert_exact_even_if_stripped(
                &Built::bare(&format!("{build} -DSTORAGE={storage}"), source),
                9000,
            );
        }
    }
}

#[test]
fn a_function_with_cold_in_its_name_is_a_target() {
    for name in ["task..cold_boot..run", "start.cold_path", "boot.cold"] {
        let source = format!(
            "APART void deep(void) __asm__(\"{name}\"); void deep(void) USE(9000)
             APART void small(void) USE(100)
             void (*volatile hooks[])(void) = {{small, deep}};
             int main(void) {{ hooks[one](); return zero; }}"
        );
        Built::bare("gcc -O2 -static -fno-pie", &source).assert_exact(9000);
    }
}

#[test]
fn the_landing_pad_of_a_faulting_instruction_is_followed() {
    let source = format!(
        "{PRELUDE} APART void clean_up() noexcept USE(9000)
         int *volatile pointer;
         int main() {{ try {{ return *pointer; }} catch (...) {{ clean_up(); }} }}"
    );
    for level in ["-O0", "-O2"] {
        let built =
            Built::new(&format!("g++ {level} -fnon-call-exceptions"), "program.cpp", &source);
        assert_eq!(
            built.with_settings("assume.'_*' = 64").get_path(""),
            "main clean_up",
            "{level}"
        );
    }
}

/// `main`, with `body` as its code and a size, and `deep`, which takes 416 bytes.
fn assemble_main(body: &str) -> Built {
    Built::assembled(
        "",
        &format!(
            "_start: call main; mov eax, 60; syscall
             .globl main, deep, stop
             main: {body}
             .size main, . - main
             deep: enter 400, 0; leave; ret
             stop: jmp stop"
        ),
    )
}

#[test]
fn code_that_nothing_is_seen_to_reach_is_counted() {
    // As in a kernel's fault table, only an offset names the label.
    let built = assemble_main(
        "sub rsp, 24; 1: add rsp, 24; ret
         2: call deep; jmp 1b
         .pushsection .rodata; .long 2b - .; .popsection",
    );
    assert_eq!(built.bytes(""), 8 + 24 + 416);
}

#[test]
fn a_cold_part_is_counted_if_a_table_may_have_been_misread() {
    // The index is 2, which lies past the entry that ends the table.
    let built = assemble_main(
        "mov edi, [rip + index]; push rax; lea rdx, [rip + table]; movsxd rax, dword ptr [rdx + 4 * rdi]
         add rax, rdx; jmp rax
         1: pop rax; ret
         .pushsection .text.unlikely, \"ax\"
         .type main.cold, @function; main.cold: call deep; jmp 1b; .size main.cold, . - main.cold
         .section .rodata; table: .long 1b - table, 0, main.cold - table
         .data; index: .long 2
         .text; .popsection",
    );
    built.assert_exact(16 + 416);
}

#[test]
fn padding_and_code_after_a_call_that_never_returns_are_not() {
    for body in
        ["push rax; call stop; call deep; pop rax; ret", "push rax; call stop; int3; nop; ud2"]
    {
        assert_eq!(assemble_main(body).bytes(""), 8 + 8 + 8, "{body}");
    }
}

#[test]
fn a_call_that_never_returns_is_known_wherever_its_cycle_is_entered() {
    // If `fail` returned, the loop in `unlock` would push without end.
    let source = "_start: call unlock; hlt
        .globl unlock, fail, log
        unlock: enter 16, 0; test edi, edi; jz 2f
        1: push 0; call fail
        2: dec edi; jnz 1b; leave; ret
        .size unlock, . - unlock
        fail: push rax; call log; 1: jmp 1b
        .size fail, . - fail
        log: test edi, edi; jz 1f; call unlock; 1: ret
        .size log, . - log";
    let built = Built::assembled("", source);
    for name in ["_start", "unlock", "fail", "log"] {
        let entry = built.entry(&format!("--entry {name}"));
        assert_eq!(strings(&entry["unknown"], "kind"), ["recursion"], "{name}");
        assert_eq!(
            [&entry["frames"][0]["function"], &entry["frames"][0]["bytes"]],
            [&serde_json::json!("unlock"), &(8 + 8 + 16 + 8).into()],
            "{name}"
        );
    }
}

#[test]
fn a_callee_that_pops_its_arguments_does_not_end_its_caller() {
    let source = "APART __attribute__((stdcall)) void take(int a, int b, int c) { zero = a - a; }
        void __attribute__((stdcall)) (*volatile pointer)(int, int, int) = take;
        APART void deep(void) USE(9000)
        APART void run(void) { for (int i = 0; i < one * 3; i++) pointer(i, 2, 3); deep(); zero; }
        int main(void) { run(); return 0; }";
    for compiler in ["gcc -mpreferred-stack-boundary=2", "clang"] {
        Built::bare(&format!("{compiler} -O2 -m32 -static -fno-pie"), source).assert_exact(9000);
    }
}

#[test]
fn the_receiver_of_a_builtin_longjmp_is_followed_without_symbols_or_cfi() {
    let source = "static void *context[5];
        APART void jump(void) { __builtin_longjmp(context, 1); }
        APART void deep(void) USE(9000)
        APART void run(void) { if (__builtin_setjmp(context)) deep(); else jump(); zero; }
        int main(void) { run(); return 0; }";
    for flags in ["-s", "-s -fno-asynchronous-unwind-tables"] {
        let built =
            Built::bare(&format!("gcc -O2 -static -fno-pie -fcf-protection=none {flags}"), source);
        assert_eq!(
            built.bytes(""),
            built.stackmon("run", "--json").json()["peak_bytes"],
            "{flags}"
        );
    }
}
