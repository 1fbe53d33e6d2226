//! Nested interrupts and exceptions fold like any recursion, down to the first one.

use super::support::*;
use crate::common::{Folder, stackmon};

const MAX_REPORT_LINES: usize = 50;

#[test]
fn page_faults_in_their_handler_are_counted_down_to_the_first_fault() {
    let line = line_of("monitored/src/nesting.rs", "line of the first fault");
    let first_fault = format!("came in monitored::nesting::nest_page_faults, nesting.rs:{line}");
    for word in ["nested-page-faults", "nested-page-faults-unmonitored"] {
        let json = scenario(word, "overflow");
        assert_eq!(json["backtrace_complete"], true, "{json:#}");
        assert!(functions(&json).ends_with(&[
            "nest_page_faults",
            "run_scenario",
            "main",
            "_start"
        ]));
        let outer_functions = ["nest_page_faults", "run_scenario", "main", "_start"];
        let outer_bytes: u64 = outer_functions.iter().map(|name| total(&json, name).1).sum();
        // The last fault may have had space for only part of its 80 bytes.
        let fitting_count = ((80 << 10) - outer_bytes) / 80;
        let (count, _) = total(&json, "page_fault_entry");
        assert!((fitting_count..=fitting_count + 1).contains(&count), "{count}, {fitting_count}");

        let text = boot(&[&monitored("scenarios"), word], b"")
            .says(&[
                "times, 80 B a turn",
                "handler monitored::nesting::page_fault_entry",
                &first_fault,
            ])
            .stderr;
        assert!(text.lines().count() <= MAX_REPORT_LINES, "{text}");
    }
}

#[test]
fn timer_interrupts_at_irregular_points_give_a_short_report() {
    let kernel = monitored("scenarios");
    let live = boot(&[&kernel, "nested-timer"], b"").exits(1).says(&[
        "stack overflow",
        "handler monitored::nesting::timer_entry.",
        "called from monitored::nesting::nest_timer_interrupts",
    ]);
    assert!(!live.stderr.contains("is missing") && !live.stderr.contains("stops here"));

    // A record has only the rbp walk, which misses a frame at each interrupt.
    let directory = Folder::new();
    let log = directory.write("serial.log", capture_serial_log("nested-timer"));
    let decoded = stackmon(["decode", &kernel, &log]).exits(0).says(&["on_tick"]);
    for text in [live.stderr, decoded.stdout] {
        assert!(text.lines().count() <= MAX_REPORT_LINES, "{text}");
    }
}
