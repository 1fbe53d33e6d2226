//! Backtraces are right, or say where they stop.

use super::support::*;
use serde_json::Value;

fn reports(json: &Value) -> &[Value] {
    json["reports"].as_array().unwrap()
}

#[test]
fn every_instruction_of_a_function_shows_both_its_callers() {
    let json = scenario("own-tables step-framed step-frameless", "pass");
    for (name, instructions) in [("framed_c", 6), ("frameless_c", 5)] {
        let inside: Vec<_> = reports(&json).iter().filter(|it| functions(it)[1] == name).collect();
        assert_eq!(inside.len(), instructions);
        for report in inside {
            let expected =
                ["on_trap", name, "stepped_b", "stepped_a", "run_scenario", "main", "_start"];
            assert_eq!(functions(report), expected);
            assert_eq!(report["backtrace_complete"], true);
        }
    }
}

/// The record has no bytes of the interrupted stack then, so rbp is all there is.
#[test]
fn from_an_ist_stack_a_caller_that_rbp_misses_is_marked() {
    let json = scenario("own-tables-with-ist step-frameless", "pass");
    let inside: Vec<_> =
        reports(&json).iter().filter(|it| functions(it)[1] == "frameless_c").collect();
    assert_eq!(inside.len(), 5);
    for report in inside {
        assert_eq!(
            functions(report),
            ["on_trap", "frameless_c", "stepped_a", "run_scenario", "main", "_start"]
        );
        assert_eq!(report["backtrace_complete"], false);
    }
}

#[test]
fn a_bad_rbp_invents_no_frame() {
    let json = scenario("rbp-1 rbp-unmapped rbp-cycle", "pass");
    let culprits = ["call_with_rbp", "call_with_rbp", "call_with_cycle"];
    assert_eq!(reports(&json).len(), culprits.len());
    for (report, culprit) in reports(&json).iter().zip(culprits) {
        let (truth, found) =
            (["print_in_callback", culprit, "run_scenario", "main", "_start"], functions(report));
        assert!(found.len() >= 3 && truth.starts_with(&found), "{report:#}");
        assert_eq!(report["backtrace_complete"], found == truth);
    }
}

#[test]
fn a_handlers_walk_goes_on_in_the_interrupted_code() {
    for tables in ["own-tables", "own-tables-with-ist"] {
        let json = scenario(&format!("{tables} demand-page breakpoint"), "pass");
        let [with_error_code, without] = reports(&json) else { panic!("{json:#}") };
        assert_eq!(functions(with_error_code), ["on_page_fault", "run_scenario", "main", "_start"]);
        assert_eq!(functions(without), ["on_trap", "run_scenario", "main", "_start"]);
        for (report, interrupted) in
            [(with_error_code, "write_volatile"), (without, "run_scenario")]
        {
            let marked = frames(report).into_iter().find(|frame| frame["interrupted"] == true);
            assert_eq!(marked.map(function), Some(interrupted));
            assert_eq!(report["backtrace_complete"], true);
        }
    }
}

#[test]
fn a_last_call_that_never_returns_belongs_to_its_own_function() {
    let json = scenario("never-returns", "panic");
    assert_eq!(
        functions(&json),
        ["panic_in_callback", "ends_in_call", "run_scenario", "main", "_start"]
    );
}

#[test]
fn another_load_address_gives_the_same_names_and_lines() {
    let [usual, moved] = ["scenarios", "moved"]
        .map(|name| judged(boot(&["--json", &monitored(name), "panic"], b""), "panic"));
    let place = |json, index: usize| {
        ["function", "file", "line"].map(|key| frames(json)[index][key].clone())
    };
    assert_eq!(frames(&moved)[0]["line"], line_of("monitored/src/scenarios.rs", "as asked"));
    assert_eq!([place(&usual, 0), place(&usual, 1)], [place(&moved, 0), place(&moved, 1)]);
    assert!(frames(&moved)[0]["address"].as_str().unwrap().starts_with("0xffff9000"));
    assert!(!frames(&usual)[0]["address"].as_str().unwrap().starts_with("0xffff9000"));
}

/// With the hook QEMU is gone, and the record alone must tell.
#[test]
fn half_a_million_frames_are_counted_exactly_and_fit_on_a_screen() {
    for words in ["minimal-frames", "exit-hook minimal-frames"] {
        let json = scenario(words, "overflow");
        let first_ones =
            frames(&json).into_iter().take_while(|frame| function(frame) != "call_with_recovery");
        let callers = first_ones.filter(|frame| function(frame) != "recurse_minimal");
        let callers_bytes: u64 = callers.filter_map(|frame| frame["bytes"].as_u64()).sum();
        assert_eq!(total(&json, "recurse_minimal").0, ((8 << 20) - callers_bytes) / 16);
        assert!(functions(&json).ends_with(&["run_scenario", "main", "_start"]), "{json:#}");
    }
    let text = boot(&[&monitored("scenarios"), "minimal-frames"], b"").exits(1).stderr;
    assert!(text.lines().count() <= 24, "{text}");
}

#[test]
fn frames_that_a_record_has_no_room_for_are_counted() {
    let [whole, recorded] =
        ["irregular", "exit-hook irregular"].map(|words| scenario(words, "overflow"));
    let runs = recorded["backtrace"].as_array().unwrap().iter();
    let gaps = runs.filter(|run| run["frames"].as_array().unwrap().is_empty());
    let left_out: u64 = gaps.map(|gap| gap["repeat"].as_u64().unwrap()).sum();
    assert!(left_out > 0);
    assert_eq!(
        total(&recorded, "recurse_irregularly").0 + left_out,
        total(&whole, "recurse_irregularly").0
    );
}

#[test]
fn without_frame_pointers_boot_unwinds_and_a_record_names_the_flag() {
    let kernel = scenarios_without_frame_pointers();
    let live = judged(boot(&["--json", &kernel, "recurse"], b""), "overflow");
    assert_eq!(functions(&live), ["recurse", "run_scenario", "main", "_start"]);
    let advice = ["recurse", "the backtrace stops here", "-C force-frame-pointers=yes"];
    boot(&[&kernel, "exit-hook", "recurse"], b"").exits(1).says(&advice);
}
