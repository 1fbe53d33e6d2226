//! Overwritten frames are named with their writer, and nothing else is.

use crate::common::{Folder, functions, stackmon};
use serde_json::Value;

/// The kind, the victim and the writer's line of each finding.
fn findings(report: &Value) -> Vec<(&str, &str, u64)> {
    let each = report["findings"].as_array().unwrap().iter().map(|finding| {
        let mut frames =
            finding["writer"].as_array().unwrap().iter().map(|group| &group["frames"][0]);
        let line = frames.find_map(|frame| frame["line"].as_u64()).unwrap();
        (finding["kind"].as_str().unwrap(), finding["function"].as_str().unwrap(), line)
    });
    each.collect()
}

fn run(lines: &[&str], flags: &str) -> Value {
    let folder = Folder::new();
    let source = folder.write("damage.c", lines.join("\n"));
    stackmon(["run", "--json", "--cflags", flags, &source]).json()
}

#[test]
fn the_writer_is_found_long_after_the_write() {
    for width in ["-m64", "-m32"] {
        let report = run(
            &[
                "static void poke(void **slot) { *slot = (void *)0x1234; }",
                "static void idle(void) { for (volatile int i = 0; i < 1000; i++); }",
                "static void victim(int turn) { if (turn == 7) poke((void **)__builtin_frame_address(0) + 1); idle(); }",
                "int main(void) { for (int turn = 0; turn < 10; turn++) victim(turn); }",
            ],
            width,
        );
        assert_eq!(findings(&report), [("return-address-overwritten", "victim", 1)]);
        assert_eq!(functions(&report["backtrace"])[..3], ["poke", "victim", "main"]);
        assert_eq!(report["backtrace_before_damage"], true);
        assert_eq!(report["fault"]["address"], "0x1234");
    }
}

#[test]
fn a_frame_pointer_alone_is_named_though_the_crash_comes_in_the_caller() {
    let report = run(
        &[
            "static void victim(void) { *(long *)__builtin_frame_address(0) = 0x4141; }",
            "static int caller(void) { int local = 1; victim(); return local; }",
            "int main(void) { return caller(); }",
        ],
        "-O0",
    );
    assert_eq!(findings(&report), [("frame-pointer-overwritten", "victim", 1)]);
}

#[test]
fn a_frame_that_never_returns_is_still_examined() {
    let lines = [
        "#include <string.h>",
        "static void victim(const char *text) { char buffer[8]; strcpy(buffer, text); }",
        "int main(void) { victim(\"0123456789012345678901234567890123456789\"); }",
    ];
    let report = run(&lines, "-fstack-protector-all");
    assert_eq!(report["outcome"], "abort");
    let both =
        ["return-address-overwritten", "frame-pointer-overwritten"].map(|kind| (kind, "victim", 2));
    assert_eq!(findings(&report), both);
}

#[test]
fn input_that_overruns_a_buffer_is_replayed() {
    let folder = Folder::new();
    let source = folder.write(
        "reads.c",
        "#include <unistd.h>\nint main(void) { char line[8]; read(0, line, 99); }",
    );
    let input = std::fs::File::open(folder.write("input", [b'A'; 64])).unwrap();
    let run = crate::common::finish(crate::common::command().args(["run", &source]).stdin(input));
    run.exits(1)
        .says(&["the return address of main was overwritten in read, called from main, reads.c:2"]);
}

#[test]
fn a_word_that_is_put_back_is_no_finding() {
    let report = run(
        &[
            "int main(void) {",
            "    void *volatile *slot = (void **)__builtin_frame_address(0) + 1, *old = *slot;",
            "    *slot = 0;",
            "    *slot = old;",
            "}",
        ],
        "-O0",
    );
    assert_eq!((findings(&report), &report["exit_code"]), (vec![], &0.into()));
}

#[test]
fn an_overrun_in_gccs_realigned_main_is_named() {
    let lines = [
        "#include <string.h>",
        "int main(int argc, char **argv) {",
        "    char buffer[8];",
        "    memset(buffer, 'A', (char *)__builtin_frame_address(0) + 8 - buffer);",
        "}",
    ];
    let both =
        ["return-address-overwritten", "frame-pointer-overwritten"].map(|kind| (kind, "main", 4));
    assert_eq!(findings(&run(&lines, "-m32")), both);
}

#[test]
fn metals_report_holds_nothing_that_the_sim_found() {
    let directory = Folder::new();
    let source = directory.write(
        "exits.c",
        "#include <stdlib.h>
         void victim(void) { ((void **)__builtin_frame_address(0))[1] = 0; exit(0); }
         int main(void) { victim(); }",
    );
    let metal = stackmon(["run", "--on=metal", "--json", &source]).exits(1).json();
    for key in ["findings", "silent_overflow", "switched_stacks", "unflushed_stdout"] {
        assert_eq!(metal.get(key), Some(&Value::Null), "{key}");
    }
    // The unwinder cannot pass the overwritten return address.
    assert_eq!(functions(&metal["backtrace"]).last().unwrap(), "victim");
    assert_eq!([&metal["backtrace_complete"], &metal["backtrace_before_damage"]], [false, false]);
    assert_eq!(findings(&metal["sim"]), [("return-address-overwritten", "victim", 2)]);

    let text = stackmon(["run", "--on=metal", &source]).exits(1).stderr;
    let (from_sim, from_metal) = text.split_once("On metal:").unwrap();
    assert!(from_sim.contains("the return address of victim was overwritten"), "{text}");
    assert!(from_metal.starts_with("\nexit 0"), "{text}");
}

#[test]
fn a_frame_that_longjmp_abandons_is_still_examined() {
    for flags in ["-m64", "-m32", "-O2"] {
        for (index, kind) in [(1, "return-address-overwritten"), (0, "frame-pointer-overwritten")] {
            let lines = [
                "#include <setjmp.h>",
                "#define NOINLINE __attribute__((noinline))",
                "jmp_buf target; NOINLINE void fail(void) { longjmp(target, 1); }",
                "NOINLINE void victim(void) { ((volatile long *)__builtin_frame_address(0))[INDEX] = 7; fail(); }",
                "NOINLINE void caller(void) { victim(); }",
                "int main(void) { if (!setjmp(target)) caller(); return 0; }",
            ];
            let report = run(&lines, &format!("{flags} -DINDEX={index}"));
            assert_eq!(findings(&report), [(kind, "victim", 4)], "{flags}");
            assert_eq!(report["exit_code"], 0);
        }
    }
}
