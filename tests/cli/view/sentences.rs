//! What a page says about each step. The expected values come from the programs' sources and the
//! System V ABI.

use crate::common::{Folder, stackmon};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

/// The sentences of the page for `source`, one to a line, without backticks or instruction counts.
fn read_sentences(file_name: &str, source: &str, options: &[&str]) -> String {
    let directory = Folder::new();
    let path = directory.write(file_name, source);
    let html = stackmon(["view", &path, "-o", "/dev/stdout"].iter().chain(options)).exits(0).stdout;
    let data = html.split_once("id=\"data\">").unwrap().1.split_once("</script>").unwrap().0;
    let mut sentences = String::new();
    for block in data.lines().skip(1) {
        let deflated = BASE64_STANDARD.decode(block).unwrap();
        let json = miniz_oxide::inflate::decompress_to_vec(&deflated).unwrap();
        let (table, steps): (Vec<Value>, Vec<Value>) = serde_json::from_slice(&json).unwrap();
        for step in steps {
            let sentence =
                table[step[0].as_u64().unwrap() as usize].as_str().unwrap().replace('`', "");
            sentences +=
                &match sentence.split_once("runs ").zip(sentence.split_once(" instructions")) {
                    Some(((head, _), (_, tail))) => format!("{head}runs N instructions{tail}\n"),
                    None => sentence + "\n",
                };
        }
    }
    sentences
}

#[track_caller]
fn assert_contains_all(sentences: &str, expected: &[&str]) {
    for part in expected {
        assert!(sentences.contains(part), "no {part:?} in:\n{sentences}");
    }
}

#[test]
fn a_result_is_given_by_the_functions_return_type() {
    let source = "struct triple { long a, b, c; };\nint global;\n\
        void set(void) { global = 4; }\n\
        static int ignored(void) { return -7; }\n\
        unsigned largest(void) { return 4294967295u; }\n\
        long long wide(void) { return -5000000000; }\n\
        double half(void) { return 2.5; }\n\
        float tenth(void) { return 0.1f; }\n\
        _Bool yes(void) { return 1; }\n\
        struct triple make(void) { return (struct triple){1, 2, 3}; }\n\
        int main(void) { set(); ignored(); largest(); wide(); half(); tenth(); yes(); make(); }";
    for (flag, wide_register, float_register) in
        [("-m64", "rax", "xmm0"), ("-m32", "edx:eax", "st0")]
    {
        assert_contains_all(
            &read_sentences("a.c", source, &[flag]),
            &[
                "set returns to main: ",
                "ignored returns to main with -7 in eax: ",
                "largest returns to main with 4294967295 in eax: ",
                &format!("wide returns to main with -5000000000 in {wide_register}: "),
                &format!("half returns to main with 2.5 in {float_register}: "),
                &format!("tenth returns to main with 0.1 in {float_register}: "),
                "yes returns to main with true in al: ",
                "make returns to main: ",
                "main returns with 0 in eax.",
            ],
        );
    }
}

#[test]
fn a_result_that_the_optimiser_removed_is_not_given() {
    let source = "volatile int global;\n\
        __attribute__((noinline)) static int unused(void) { global = 1; return 7; }\n\
        int main(void) { unused(); global = 2; }";
    for compiler in ["gcc", "clang"] {
        let sentences = read_sentences("a.c", source, &["-O2", "--cc", compiler]);
        assert_contains_all(&sentences, &["unused returns to main: "]);
    }
}

#[test]
fn in_assembly_a_result_is_given_only_if_the_caller_reads_it() {
    let source = ".intel_syntax noprefix\n.globl _start, scratch, answer\n\
        _start: call scratch\nxor eax, eax\ncall answer\nlea edi, [rax - 42]\nmov eax, 60\nsyscall\n\
        scratch: mov eax, 9\nret\nanswer: mov eax, 42\nret\n";
    assert_contains_all(
        &read_sentences("a.s", source, &[]),
        &["scratch returns to _start: ", "answer returns to _start with 42 in eax: "],
    );
}

#[test]
fn an_exception_is_said_to_discard_frames() {
    let source = "struct Guard { ~Guard() {} };\n\
        void thrower() { throw 1; }\n\
        void cleaner() { Guard guard; thrower(); }\n\
        void plain() { cleaner(); }\n\
        int main() { try { plain(); } catch (int) {} }";
    assert_contains_all(
        &read_sentences("a.cpp", source, &[]),
        &[
            "thrower calls __cxa_throw, which runs N instructions, discards the frame of thrower \
             and transfers control to cleaner, at line 3.",
            "cleaner calls _Unwind_Resume, which runs N instructions, discards the frames of \
             cleaner and its caller and transfers control to main, at line 5.",
        ],
    );
}

#[test]
fn longjmp_is_said_to_discard_frames() {
    let source = "#include <setjmp.h>\njmp_buf target;\n\
        void descend(int n) { if (n) descend(n - 1); else longjmp(target, 1); }\n\
        int main(void) { if (!setjmp(target)) descend(3); }";
    assert_contains_all(
        &read_sentences("a.c", source, &[]),
        &["discards the frames of descend and 3 callers and transfers control to main, at line 4."],
    );
    let sentences = read_sentences("a.c", source, &["--libraries"]);
    assert_contains_all(
        &sentences,
        &[", which discards the frames of ", "jumps into main, at line 4."],
    );
}

#[test]
fn a_switch_of_stacks_is_not_said_to_discard_frames() {
    let source = "#include <ucontext.h>\nucontext_t caller, coroutine; char stack[16384];\n\
        void body(void) { swapcontext(&coroutine, &caller); }\n\
        int main(void) { getcontext(&coroutine); coroutine.uc_stack.ss_sp = stack;\n\
        coroutine.uc_stack.ss_size = sizeof stack; makecontext(&coroutine, body, 0);\n\
        swapcontext(&caller, &coroutine); }";
    for (options, expected) in [
        (&[][..], "switches stacks and transfers control to main, at line 6."),
        (&["--libraries"], "rsp moves to another stack."),
    ] {
        let sentences = read_sentences("a.c", source, options);
        assert_contains_all(&sentences, &[expected]);
        assert!(!sentences.contains("discards"), "{sentences}");
    }
}

#[test]
fn a_tail_call_to_a_library_is_said_to_take_over_the_frame() {
    let source = "#include <stdio.h>\n\
        __attribute__((noinline)) void greet(void) { puts(\"hi\"); }\n\
        int main(void) { greet(); }";
    assert_contains_all(
        &read_sentences("a.c", source, &["-O2"]),
        &[
            "greet jumps to puts, which takes over its frame, runs N instructions and returns to main.",
        ],
    );
}

#[test]
fn an_overrun_into_the_caller_is_blamed_on_its_own_step_only() {
    let source = "#include <string.h>\n\
        void victim(char *text, int n) { char buffer[8]; memset(buffer, 'A', n); text[0] = 'B'; }\n\
        int main(void) { char text[16] = \"\"; victim(text, 40); }";
    let sentences = read_sentences("a.c", source, &[]);
    assert_contains_all(
        &sentences,
        &["memset ran past buffer into the saved rbp, the return address and text of main."],
    );
    assert_eq!(sentences.matches("ran past").count(), 1, "{sentences}");
}
