//! Real runs against the analysis: no function goes deeper than its bound, and every call is an edge.

use super::trace::{Limits, Measurement, Trace, Violation, load_program};
use super::{BUILDS, Built, without_libc};
use crate::common::{CSMITH_FLAGS, Folder, repository_file, stackmon, test_program};
use serde_json::Value;
use stackmon_bound::{ObservedCall, Settings};
use std::collections::BTreeMap;
use std::ops::Range;

/// `count` seeds, or as many as `CSMITH_PROGRAMS` asks for.
pub fn seeds(count: u32) -> Range<u32> {
    1..1 + std::env::var("CSMITH_PROGRAMS").map_or(count, |count| count.parse().unwrap())
}

/// Checks a run, and gives the peak and the bound of each function that ran and has a bound.
pub fn check_run(path: &str, flags: &str, input: &str) -> BTreeMap<String, Measurement> {
    let program = load_program(path, flags);
    let trace = Trace::record(&program, &[], input, &Limits::default());
    assert!(!trace.calls.is_empty(), "{path} {flags}");
    let comparison = trace.compare(&program.binary, &Settings::default());
    assert!(comparison.violations.is_empty(), "{path} {flags}: {:#?}", comparison.violations);
    comparison.measurements
}

#[test]
fn a_deeper_peak_and_an_extra_call_are_reported() {
    let source = "APART void leaf(void) USE(300) APART void unused(void) USE(100)
        int main(void) { leaf(); return zero; }";
    let program = load_program(&Built::bare(BUILDS[0], source).folder.join("program"), "");
    let get_address = |name| program.binary.symbol_address(name).unwrap();
    let mut trace = Trace::record(&program, &[], "", &Limits::default());
    let get_violations =
        |trace: &Trace| trace.compare(&program.binary, &Settings::default()).violations;
    assert_eq!(get_violations(&trace), []);

    let peak_bytes = trace.peaks.get_mut(&get_address("leaf")).unwrap();
    let measurement = Measurement { peak_bytes: *peak_bytes + 1, bound_bytes: *peak_bytes };
    *peak_bytes += 1;
    let call = *trace.calls.iter().find(|call| call.target == get_address("leaf")).unwrap();
    trace.calls.insert(ObservedCall { target: get_address("unused"), ..call });
    assert_eq!(
        get_violations(&trace),
        [
            Violation::MissingEdge {
                site: call.site,
                caller: "main".into(),
                callee: "unused".into()
            },
            Violation::PeakAboveBound { function: "leaf".into(), measurement },
        ]
    );
}

#[test]
fn on_the_demos() {
    let demos = std::fs::read_dir(repository_file("demos")).unwrap();
    for path in demos.map(|demo| demo.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let bounded = check_run(&format!("demo:{name}"), "", "");
        assert!(!bounded.is_empty(), "{name}");
    }
}

fn on_the_cases(flags: &str) {
    let cases = std::fs::read(repository_file("tests/cases/expected.json")).unwrap();
    let cases: BTreeMap<String, Value> = serde_json::from_slice(&cases).unwrap();
    for (name, case) in
        cases.iter().filter(|(_, case)| case["builds"].as_array().unwrap().contains(&flags.into()))
    {
        let input = case["stdin"].as_str().unwrap_or_default();
        let bounded = check_run(&repository_file(&format!("tests/cases/{name}")), flags, input);
        assert!(bounded.len() >= 10, "{name}: {bounded:?}");
    }
}

#[test]
fn on_the_cases_at_o0() {
    on_the_cases("-O0");
}

#[test]
fn on_the_cases_at_o2() {
    on_the_cases("-O2");
}

#[test]
fn on_the_cases_at_o0_in_32_bits() {
    on_the_cases("-O0 -m32");
}

#[test]
fn on_the_cases_at_o2_in_32_bits() {
    on_the_cases("-O2 -m32");
}

#[test]
fn on_programs_that_call_through_every_kind_of_pointer() {
    for (name, flags) in [
        ("callbacks.cpp", "-O2 --cc clang++ --cflags=-std=c++17"),
        ("traits.rs", "-O0"),
        ("traits.rs", "-O2"),
    ] {
        let bounded = check_run(&test_program(&format!("bound/{name}")), flags, "");
        assert!(bounded.len() >= 10, "{name} {flags}: {bounded:?}");
    }
}

#[test]
fn on_csmith_programs() {
    let (folder, seeds) = (Folder::new(), seeds(6));
    let mut ratios = Vec::new();
    for seed in seeds.clone() {
        let pick = |choices: &[&'static str], period: u32| {
            choices[(seed / period) as usize % choices.len()]
        };
        let (compiler, level) =
            (pick(&["gcc", "clang"], 1), pick(&["-O0", "-O1", "-O2", "-O3", "-Os"], 1));
        let mode = pick(
            &[
                "-static -fno-pie",
                "-m32 -static -fpie",
                "-static-pie -fpie",
                "-m32 -static -fno-pie",
            ],
            3,
        );
        let compiler = without_libc(&format!("{compiler} {level} {mode} {CSMITH_FLAGS}"));
        let program = folder.build(&format!("seed{seed}"), &compiler, &folder.csmith(seed));
        // A rare one crashes natively too. It shows nothing, and counts as having no bound.
        if stackmon(["run", "--json", "--timeout=0.2", &program]).json()["outcome"] == "fault" {
            println!("seed {seed} crashes");
            continue;
        }
        ratios.extend(check_run(&program, "", "").get("main").map(Measurement::get_ratio));
    }
    ratios.sort_by(f64::total_cmp);
    let (bounded, exact) = (ratios.len(), ratios.partition_point(|&ratio| ratio == 1.0));
    println!(
        "{bounded} of {} have a bound, {exact} exact; median bound / peak {:.3}",
        seeds.len(),
        ratios[bounded / 2]
    );
    assert!(bounded * 100 >= seeds.len() * 95);
}
