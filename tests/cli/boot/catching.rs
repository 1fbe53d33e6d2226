//! Overflows, and faults that only look like them.

use super::support::*;
use crate::common::stackmon;

/// The rows that a kernel can check for itself are in its own tests.
#[test]
fn the_kernels_own_checks_pass() {
    boot(&[&monitored("suite")], b"").exits(0).says(&["ok. 15 passed; 0 failed"]);
}

/// The kernel's own checks show that *touched* counts 48 of these bytes.
#[test]
fn touched_says_that_it_can_read_low_and_the_bound_counts_a_whole_frame() {
    boot(&[&monitored("scenarios"), "stacks"], b"").exits(0).says(&["can read low"]);
    let entry = ["bound", "--json", "--entry", "monitored::code::reserve_2k", &monitored("suite")];
    assert_eq!(stackmon(entry).exits(0).json()["entries"][0]["bytes"], 8 + 8 + 2048);
}

#[test]
fn a_recursion_is_named_with_its_stack_its_line_and_its_callers() {
    let json = scenario("recurse", "overflow");
    assert_eq!(functions(&json), ["recurse", "run_scenario", "main", "_start"]);
    assert_eq!(json["backtrace_complete"], true);
    assert_eq!(
        (&json["stacks"][0]["name"], &json["stacks"][0]["bytes"]),
        (&"boot".into(), &81920.into())
    );
    let frames = frames(&json);
    let visit = frames.iter().position(|frame| function(frame) == "recurse_inlined").unwrap();
    assert_eq!(frames[visit]["inlined"], true);
    assert_eq!(
        frames[visit + 1]["line"],
        line_of("monitored/src/code.rs", "line of the recursion")
    );
}

#[test]
fn output_that_recurses_gives_one_nested_report_and_ends() {
    let json = scenario("recursing-output recurse", "overflow");
    assert_eq!(json["reports"].as_array().unwrap().len(), 1);
    assert_has(&json, "details", "nested fault in");
}

#[test]
fn a_fatal_hook_that_panics_runs_once() {
    let json = scenario("panicking-hook recurse", "overflow");
    let verdicts = json["reports"].as_array().unwrap().iter().map(|report| &report["verdict"]);
    assert!(verdicts.eq(&["overflow", "panic"]), "{json:#}");
}

#[test]
fn a_64k_local_on_a_16k_stack_is_blamed_with_and_without_probes() {
    for (words, name) in [("probed", "probed_64k"), ("unprobed", "unprobed_64k")] {
        let json = scenario(words, "overflow");
        assert_eq!(functions(&json)[0], name);
        assert!((65536..65536 + 64).contains(&total(&json, name).1), "{json:#}");
        assert_eq!(json["stacks"][0]["bytes"], 16384);
    }
}

#[test]
fn a_null_access_is_no_overflow_even_when_it_ends_in_a_double_fault() {
    assert_has(&scenario("null-above-guard", "fault"), "summary", "a null pointer");
    let doubled = scenario("own-tables null-above-guard", "fault");
    assert_has(&doubled, "details", "double-fault handler");
    assert_has(&doubled, "summary", "no room left for an interrupt or exception");
}

#[test]
fn a_double_fault_with_a_stale_cr2_is_no_overflow() {
    assert_has(&scenario("stale-cr2", "fault"), "summary", "double fault in");
}

#[test]
fn a_report_arrives_while_the_logger_is_held() {
    let json = scenario("log recurse-in-logger", "overflow");
    assert_eq!(json["output"], "logged 7 and a\nline\n");
    assert_eq!(functions(&json)[..2], ["recurse", "format"]);
    assert_eq!(json["backtrace_complete"], true);
}

#[test]
fn a_report_can_be_logged_through_defmt() {
    let json = scenario("defmt-hook recurse", "overflow");
    assert_has(&json, "output", "stack overflow: ");
    assert_has(&json, "output", r#"stack \"boot\": 81920 B"#);
}

#[test]
fn the_direction_flag_and_an_odd_rsp_do_not_harm_the_report() {
    let callers = ["run_scenario", "main", "_start"];
    assert_eq!(
        functions(&scenario("direction-flag", "overflow")),
        [&["recurse_with_df"][..], &callers].concat()
    );
    let misaligned = [&["recurse_minimal", "recurse_misaligned"][..], &callers].concat();
    assert_eq!(functions(&scenario("misaligned", "overflow")), misaligned);
}

#[test]
fn a_kernel_keeps_its_page_fault_handler_and_either_fault_shows_an_overflow() {
    for (tables, handler) in [("own-tables", "double-fault"), ("own-tables-with-ist", "page-fault")]
    {
        let json = scenario(&format!("{tables} demand-page recurse"), "overflow");
        assert_eq!(json["output"], "the kernel's handler got 0x555500000000, error code 2\n");
        assert_has(&json, "details", &format!("caught by the {handler} handler"));
        assert_eq!(functions(&json), ["recurse", "run_scenario", "main", "_start"]);
    }
}

#[test]
fn an_escalated_overflow_keeps_its_fault_address() {
    let json = scenario("escalate minimal-frames", "overflow");
    assert_has(&json, "details", "double-fault handler: rsp 0x444400000000");
    assert_has(&json, "details", "fault address 0x4443fffffff8");
}

#[test]
fn a_canary_catches_a_stack_without_a_guard() {
    let json = scenario("canary", "overflow");
    assert_eq!(json["stacks"][0]["name"], "unguarded");
    assert_eq!(json["stacks"][0]["canary_broken"], true);
}

#[test]
fn two_cpus_that_overflow_at_once_both_report() {
    let finished = boot(&["--json", "--qemu", "-smp 2", &monitored("scenarios"), "two-cpus"], b"");
    let json = judged(finished, "overflow");
    let reports = json["reports"].as_array().unwrap().iter();
    let mut found: Vec<_> =
        reports.map(|it| (it["stack"]["name"].as_str().unwrap(), functions(it)[0])).collect();
    found.sort_unstable();
    assert_eq!(found, [("boot", "recurse"), ("second", "recurse_minimal")]);
    assert_eq!(json["output"], "");
}

#[test]
fn another_cpus_tables_leave_the_kernels_page_fault_handler_in_place() {
    let (kernel, words) =
        (monitored("scenarios"), ["own-tables-with-ist", "idle-cpu", "demand-page"]);
    let finished = boot(&[&["--qemu", "-smp 2", &kernel], &words[..]].concat(), b"");
    finished.exits(0).says(&["the kernel's handler got"]);
}
