//! The ways in which compilers and people move rsp and pass control.

use super::trace::{Limits, Trace, load_program};
use super::{BUILDS, Built, PRELUDE, strings};
use crate::common::finish;
use std::process::Command;

#[test]
fn the_red_zone_is_counted() {
    let filled = "APART void leaf(void) { volatile char room[64]; for (int i = 0; i < 64; i++) room[i] = i; }
        int main(void) { leaf(); return 0; }";
    // The start of this array is never named: its users count down from its end, or from its middle.
    let from_end = "APART void leaf(long n) { volatile char room[100], *at = room + 100; while (n--) *--at = 1; }
        int main(void) { leaf(one * 100); return 0; }";
    let from_middle = "APART void leaf(long n) { volatile char room[100]; room[n + 90] = 1; }
        int main(void) { leaf(one * -90); return 0; }";
    for build in BUILDS {
        Built::bare(build, filled).assert_exact(64);
        for source in [from_end, from_middle] {
            let built = Built::bare(build, source);
            if build.contains("-m32") {
                built.assert_exact(100);
                continue;
            }
            let program = load_program(&built.folder.join("program"), "");
            let trace = Trace::record(&program, &[], "", &Limits::default());
            assert_eq!(built.bytes("--entry _start"), trace.rsp_peak_bytes + 128, "{build}");
        }
    }
}

#[test]
fn a_cold_part_belongs_to_its_function_even_when_stripped() {
    let source = "APART __attribute__((cold)) void rare(int n) USE(700)
        APART int work(int n) { USE(100) if (n) { rare(n); rare(n); } return zero; }
        int main(void) { return work(one); }";
    let built = Built::bare(BUILDS[1], source);
    finish(Command::new("nm").arg(built.folder.join("program"))).says(&["work.cold"]);
    built.assert_exact(800);
    assert_eq!(strings(&built.entry("")["path"], "function"), ["main", "work", "rare"]);

    let whole = built.bytes("--entry _start");
    finish(Command::new("strip").arg(built.folder.join("program"))).exits(0);
    assert_eq!(built.bytes(""), whole);
}

#[test]
fn code_after_a_call_that_never_returns_is_not_run_into() {
    // In 32-bit code the arguments stay pushed, so running on would unbalance the loop.
    let source = "__attribute__((noreturn)) void (*volatile stop)(int, int);
        APART __attribute__((noreturn)) void fail(int a, int b) { stop(a, b); }
        APART void halt(int a, int b) { for (;;); }
        APART int step(int n) { USE(500) return n; }
        int main(void) {
            stop = halt;
            for (int i = 0; i < 9; i++) { if (__builtin_expect(step(i) > 20, 1)) fail(i, 2); if (zero) stop(i, 3); }
            return 0;
        }";
    for build in BUILDS {
        Built::bare(build, source).assert_exact(500);
    }
}

#[test]
fn a_callee_that_pops_its_result_pointer_keeps_a_loop_balanced() {
    let source = "struct pair { int a, b, c; };
        APART struct pair make(int n) { USE(200) return (struct pair){n}; }
        struct pair (*volatile maker)(int) = make;
        APART int sum(void) { int sum = 0; for (int i = 0; i < one * 9; i++) sum += make(i).b + maker(i).b; return sum; }
        int main(void) { return sum(); }";
    Built::bare(BUILDS[2], source).assert_exact(200);
    Built::bare(BUILDS[5], source).assert_exact(200);
}

#[test]
fn a_goto_through_a_pointer_reaches_every_label() {
    let source = "APART void deep(void) USE(900)
        APART int run(void) {
            static void *volatile next[] = {&&first, &&last};
            goto *next[zero];
            first: goto *next[one];
            last: deep(); return zero;
        }
        int main(void) { return run(); }";
    for build in BUILDS {
        Built::bare(build, source).assert_exact(900);
    }
}

#[test]
fn a_table_is_not_read_from_before_its_start() {
    // As rustc matches on a niche: the subtraction can go below 0, but the `cmov` undoes that.
    let source = "_start: mov edi, 4; call main; mov eax, 60; syscall
        .globl main, deep
        main: movzx eax, dil; add rax, -2; xor ecx, ecx; cmp dil, 2; cmovb rax, rcx
        jmp [table + 8 * rax]
        1: ret
        2: call deep; ret
        .size main, . - main
        deep: enter 400, 0; leave; ret
        .section .rodata; .quad 1b, 7; table: .quad 1b, 1b, 2b";
    Built::assembled("", source).assert_exact(424);
}

#[test]
fn a_label_that_is_only_entered_from_outside_is_followed() {
    // As with a kernel's fault table, only data names the label.
    let source = "APART void deep(void) USE(900)
        APART int run(void) {
            __asm__ goto(\".pushsection .data; .balign 8; .dc.a %l0; .popsection\" :::: failed);
            return 0;
            failed: deep(); return zero;
        }
        int main(void) { return run(); }";
    for build in BUILDS {
        let built = Built::bare(build, source);
        assert_eq!(
            strings(&built.entry("")["path"], "function"),
            ["main", "run", "deep"],
            "{build}"
        );
    }
}

#[test]
fn calls_through_the_got_and_retpolines_are_followed() {
    let source = "APART void deep(void) USE(900)
        void (*volatile pointer)(void) = deep;
        int main(void) { pointer(); return zero; }";
    Built::bare(
        "gcc -O2 -static -fno-pie -mindirect-branch=thunk -mfunction-return=thunk -fcf-protection=none",
        source,
    )
    .assert_exact(900);
    Built::bare("clang -O2 -static -fno-pie -mretpoline", source).assert_exact(900);

    let built = Built::assembled(
        "-Wl,--no-relax -Wa,-mrelax-relocations=no",
        "_start: call main; mov eax, 60; syscall
         .globl main, deep
         main: call [rip + deep@GOTPCREL]; ret
         deep: sub rsp, 900; add rsp, 900; ret",
    );
    built.assert_exact(916);
}

#[test]
fn an_ifunc_covers_all_that_its_resolver_can_pick() {
    let source = "static void small(void) USE(50)
        static void middle(void) USE(500)
        static void large(void) USE(1500)
        static void *pick(void) { return zero ? small : one ? large : middle; }
        void work(void) __attribute__((ifunc(\"pick\")));
        int main(void) { work(); return zero; }";
    for build in &BUILDS[..3] {
        Built::hosted(build, source).assert_exact(1500);
    }
    assert!(Built::hosted("gcc -O2", source).bytes("") > 1500);
}

#[test]
fn a_landing_pad_is_followed() {
    let source = format!(
        "{PRELUDE} APART void clean_up() USE(3000)
         struct Guard {{ ~Guard() {{ clean_up(); }} }};
         APART void fail() {{ throw 1; }}
         int main() {{ try {{ fail(); }} catch (int) {{ Guard guard; }} }}"
    );
    for compiler in ["g++ -O2", "g++ -O0 -m32", "clang++ -O2"] {
        let built = Built::new(compiler, "program.cpp", &source);
        let entry = built.with_settings("assume.'_*' = 64").entry("");
        assert!(entry["bytes"].as_u64() > Some(3000), "{compiler}: {entry}");
        assert!(strings(&entry["path"], "function").contains(&"clean_up"), "{compiler}");
    }
}

#[test]
fn firmware_at_a_high_address_starts_a_new_stack() {
    let source = "_start: cli; LOAD; call first; 1: hlt; jmp 1b
        first: sub SP, 100; call second; add SP, 100; ret
        second: sub SP, 60; add SP, 60; ret
        .bss; stack_bottom: .skip 256; stack_top:";
    for (flags, sp, load, word) in [
        ("-Wl,-Ttext=0xffffffff80100000", "rsp", "lea rsp, [rip + stack_top]", 8),
        ("-m32 -Wl,-Ttext=0xfff00000", "esp", "mov esp, offset stack_top", 4),
    ] {
        let built = Built::assembled(flags, &source.replace("LOAD", load).replace("SP", sp));
        assert_eq!(built.bytes(""), 160 + 2 * word);
        built.with_settings(
            "[[entry]]\nfunction = '_start'\nbudget = { from = 'stack_bottom', to = 'stack_top' }",
        );
        built.bound("").exits(0).says(&["within budget", "of 256 B", "another stack"]);
    }
}

#[test]
fn hand_written_code_is_followed_or_reported() {
    let main = |body: &str| {
        let start = "_start: call main; mov eax, 60; syscall\n.globl main, deep";
        Built::assembled("", &format!("{start}\nmain: {body}\ndeep: enter 400, 0; leave; ret"))
    };
    for body in
        ["xor eax, eax", "push offset deep; ret", "pushfq; popfq; lea rax, [rip + deep]; jmp rax"]
    {
        main(body).assert_exact(416);
    }
    for body in [
        // The callee does not keep rbx, as the ABI would have it.
        "lea rbx, [rip + 1f]; call set; call rbx; 1: ret; set: lea rbx, [rip + deep]; ret",
        // This loop compares rsp, but is no probe loop.
        "mov rbx, rsp; sub rsp, 80; 1: pop rax; cmp rsp, rbx; je 2f; call deep; jmp 1b; 2: ret",
        // A second entry, inside a function.
        "mov qword ptr [rip + slot], offset inner; call [rip + slot]; ret
         outer: ret; inner: jmp deep; .size outer, . - outer
         .data; slot: .quad outer; .text",
    ] {
        main(body).assert_exact(424);
    }
    for (body, kind) in [
        (
            "lea rbx, [rsp - 80]; 1: push rax; cmp rsp, rbx; je 2f; call deep; jmp 1b; 2: ud2",
            "alloca",
        ),
        ("mov rdi, rsp; mov qword ptr [rdi], offset deep; ret", "code"),
        ("1: push rax; dec edi; jnz 1b; ud2", "alloca"),
        ("push rax; ret", "code"),
        ("add qword ptr [rsp], 2; ret", "code"),
        (".byte 0x06", "code"),
        ("xor rdi, rsi; call rdi; ret", "indirect-call"),
        ("mov eax, 0xfff00000; call rax; ret", "indirect-call"),
    ] {
        let entry = main(body).entry("");
        assert!(entry["bytes"].is_null(), "{body}");
        assert_eq!(strings(&entry["unknown"], "kind"), [kind], "{body}");
    }
    let chained = main("push qword ptr [rip + next]; ret; .data; next: .quad deep; .text");
    chained.bound("").says(&["[calls]\nmain = "]);
    // A listed target is taken to run below the whole frame, here a return address and a push.
    assert_eq!(chained.with_settings("calls.main = ['deep']").get_excess(416), 16);
}

#[test]
fn recursion_is_reported_with_the_turns_that_fit() {
    let source = "int odd(int n);
        APART int even(int n) { USE(40) return n ? odd(n - 1) + zero : 0; }
        APART int odd(int n) { USE(100) return even(n - 1) + zero; }
        int main(void) { return even(one * 18); }";
    for build in [BUILDS[0], BUILDS[4], BUILDS[5]] {
        let built = Built::bare(build, source);
        let peak = built.peak();
        built.bound("--budget 1G").exits(1).says(&["even → odd → even", "[recursion]\neven = "]);
        let deeper = built.with_settings("recursion.even = 11").bytes("");
        let exact = built.with_settings("recursion.even = 10").bytes("");

        built.with_settings("");
        let fitting = |stack| built.entry(&format!("--stack {stack}"))["recursion"][0].take();
        let (recursion, one_less) = (fitting(exact), fitting(exact - 1));
        assert_eq!(recursion["cycle"], serde_json::json!(["even", "odd"]));
        assert_eq!(recursion["bytes_per_turn"], deeper - exact);
        assert_eq!([&recursion["turns_that_fit"], &one_less["turns_that_fit"]], [10, 9], "{build}");
        // The last `even` could call `odd` once more, but in this run it does not.
        assert!((peak..peak + (deeper - exact)).contains(&exact), "{build}: {peak} {exact}");
        built.with_settings("recursion = { even = 10, odd = 9 }").assert_exact(1000);
    }
}

#[test]
fn a_cycle_of_tail_calls_is_no_recursion() {
    let source = "_start: mov edi, 50; call main; mov eax, 60; syscall
        .globl main, pong
        main: sub rsp, 300; add rsp, 300; dec edi; jnz pong; ret
        pong: sub rsp, 600; add rsp, 600; jmp main";
    Built::assembled("", source).assert_exact(608);
}

#[test]
fn a_chain_of_many_calls_is_no_trouble() {
    let chain: String = (0..20_000).map(|n| format!("f{n}: call f{}; ret\n", n + 1)).collect();
    let built = Built::assembled("", &format!("_start: call f0; hlt\n{chain}f20000: ret"));
    assert_eq!(built.bytes(""), 8 * 20_001);
    assert!(built.bound("").stdout.lines().count() < 60);
}
