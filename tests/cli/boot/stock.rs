//! A kernel that knows nothing of stackmon, has no frame pointers, and is loaded at random.

use super::support::*;
use crate::common::{Folder, finish};
use serde_json::Value;
use std::process::Command;

#[track_caller]
fn dies(scenario: &str, verdict: &str) -> Value {
    judged(boot(&["--json", &stock()], scenario.as_bytes()), verdict)
}

#[test]
fn a_triple_fault_after_an_overflow_is_an_overflow() {
    let json = dies("r", "overflow");
    assert_eq!(functions(&json), ["recurse", "main", "_start"]);
    assert_eq!(json["stacks"][0]["bytes"], 64 << 10);
    assert_eq!(json["backtrace_complete"], true);
    let line = line_of("stock/src/main.rs", "line of the recursion");
    assert!(
        frames(&json).iter().any(|frame| function(frame) == "recurse" && frame["line"] == line)
    );
}

#[test]
fn an_overflow_is_found_behind_a_handler_that_prints_to_the_screen_and_halts() {
    let json = dies("R", "overflow");
    let expected =
        ["hlt", "halt_forever", "rust_begin_unwind", "double_fault", "recurse", "main", "_start"];
    assert_eq!(functions(&json), expected);
    assert_has(&json, "screen", r"EXCEPTION: DOUBLE FAULT\nInterruptStackFrame");
    assert_eq!(json["stacks"][0]["bytes"], 64 << 10);
    boot(&[&stock()], b"R")
        .says(&["── interrupt ──", "recursion: stock::recurse → stock::recurse"]);
}

#[test]
fn a_frame_that_is_too_large_is_blamed() {
    boot(&[&stock()], b"B")
        .exits(1)
        .says(&["stack overflow", "stock::use_large_frame takes 262,1"]);
}

#[test]
fn a_null_read_just_above_the_guard_is_no_overflow() {
    for (scenario, verdict) in [("n", "triple-fault"), ("N", "panic")] {
        let json = dies(scenario, verdict);
        assert_has(&json, "summary", "a null pointer (page fault at 0x0) in stock::read_null");
        assert_eq!(json["backtrace_complete"], false);
    }
}

#[test]
fn a_trap_with_an_empty_idt_is_a_triple_fault_and_a_reboot_is_not() {
    assert_eq!(functions(&dies("t", "triple-fault")), ["raise_invalid_opcode", "main", "_start"]);
    assert_has(&dies("k", "halted"), "summary", "reboot");
    boot(&["--qemu", "-d guest_errors", &stock()], b"k")
        .exits(1)
        .says(&["or it asked for a reboot"]);
}

#[test]
fn a_halt_a_spin_and_a_panic_end_the_boot() {
    assert_eq!(functions(&dies("h", "halted")), ["hlt", "halt_forever", "main", "_start"]);
    assert_eq!(functions(&dies("s", "halted")), ["spin_forever", "main", "_start"]);
    let line = line_of("stock/src/main.rs", "as asked");
    assert_has(&dies("p", "panic"), "summary", &format!("in stock::main, main.rs:{line}"));
}

#[test]
fn an_endless_loop_is_a_timeout() {
    // On a busy machine the time can be up before the kernel has started.
    let runs = ["2", "8", "60"].into_iter();
    let mut runs =
        runs.map(|limit| judged(boot(&["--json", "--timeout", limit, &stock()], b"l"), "timeout"));
    assert!(runs.any(|json| functions(&json) == ["count_forever", "main", "_start"]));
}

#[test]
fn without_rules_or_frame_pointers_it_says_which_flag_to_add() {
    let folder = Folder::new();
    let stripped = folder.join("stripped");
    finish(Command::new("strip").args(["-o", &stripped, &stock()])).exits(0);
    boot(&[&stripped], b"r").exits(1).says(&["stack overflow", "-C force-frame-pointers=yes"]);
}
