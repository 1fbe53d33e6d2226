//! Tests that run inside a kernel.

use super::support::*;

fn results(arguments: &[&str], status: i32) -> Vec<String> {
    let output =
        boot(&[&[monitored("outcomes").as_str()], arguments].concat(), b"").exits(status).stdout;
    output.lines().filter(|line| line.starts_with("test ")).map(str::to_owned).collect()
}

#[test]
fn each_way_to_fail_is_explained_and_the_rest_still_run() {
    let finished = boot(&[&monitored("outcomes")], b"").exits(1).says(&[
        "running 10 tests",
        "panic: in outcomes::bad::raises_panic, outcomes.rs:",
        "test bad::overflows_stack ... FAILED\nstack overflow: stack \"test\" (32 KiB)",
        "test bad::raises_fault ... FAILED\nfault: a null pointer",
        "test bad::returns_normally - should panic ... FAILED\nnote: the test returned",
        "panic: in outcomes::bad::panics_instead",
        "its budget is 1024 B",
        "test good::meets_budget ... ok",
        "as expected\nok",
        "test good::overflows_stack - should overflow ... ok",
        "test good::is_slow ... ignored",
        "test result: FAILED. 3 passed; 6 failed; 1 ignored; 0 measured; 0 filtered out",
    ]);
    assert!(!finished.stdout.contains("stackmon::"), "{}", finished.stdout);
}

#[test]
fn filters_reach_the_kernel() {
    let summary = "test result: ok. 1 passed; 0 failed; 0 ignored; 0 measured; 9 filtered out";
    assert_eq!(
        results(&["--exact", "good::meets_budget"], 0),
        ["test good::meets_budget ... ok", summary]
    );
    assert_eq!(results(&["good", "--ignored"], 0), ["test good::is_slow ... ok", summary]);
    assert!(results(&["--frobnicate"], 1).is_empty());
}

#[test]
fn a_test_that_overwrites_its_canary_fails() {
    assert_has(&scenario("over_canary", "fail"), "output", "overwrote the canary");
}
