//! The programs in tests/cases give the answers that native runs and gdb gave, on both engines.

use crate::common::{Folder, functions, repository_file, stackmon};
use serde_json::Value;

fn check_cases(flags: &str) {
    let expected = std::fs::read(repository_file("tests/cases/expected.json")).unwrap();
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    let is_built_so = |case: &Value| case["builds"].as_array().unwrap().contains(&flags.into());
    let cases: Vec<_> =
        expected.as_object().unwrap().iter().filter(|(_, case)| is_built_so(case)).collect();

    // Only one program reads its input, so all can share a boot.
    let inputs: Vec<_> = cases.iter().filter_map(|(_, case)| case["stdin"].as_str()).collect();
    assert_eq!(inputs.len(), 1);
    let folder = Folder::new();
    let mut arguments = ["check", "--json", "--timeout=100", "--stdin"].map(String::from).to_vec();
    arguments.push(folder.write("input", inputs[0]));
    arguments.extend(flags.split(' ').map(String::from));
    arguments.extend(cases.iter().map(|(name, _)| repository_file(&format!("tests/cases/{name}"))));
    let results = stackmon(arguments).json_lines();

    assert_eq!(results.len(), cases.len());
    for ((name, case), result) in cases.into_iter().zip(results) {
        let difference = &result["first_difference"];
        let is_approximate =
            name == "varargs_libm.c" && difference["not_comparable_after"].is_string();
        assert!(
            result["agree"] == true || is_approximate,
            "{name}: {difference} {}",
            result["error"]
        );
        for engine in ["sim", "metal"] {
            check_answer(&format!("{name} on {engine}"), case, &result[engine]);
        }
        let first_finding = &result["sim"]["findings"][0];
        assert_eq!(
            [&first_finding["kind"], &first_finding["function"]],
            [&case["finding"], &case["victim"]],
            "{name}"
        );
        assert_eq!(result["sim"]["switched_stacks"], false, "{name}");
    }
}

fn check_answer(title: &str, case: &Value, report: &Value) {
    for key in ["outcome", "exit_code", "stdout"].into_iter().filter(|&key| !case[key].is_null()) {
        assert_eq!(report[key], case[key], "{title}: {key}");
    }
    // Metal has only the stack's final bytes, in which the program has overwritten its frames.
    let is_corrupted = report["engine"] == "metal" && case["finding"].is_string();
    assert_eq!(report["backtrace_complete"], !is_corrupted, "{title}");
    if is_corrupted {
        return;
    }
    let mut found = functions(&report["backtrace"]).into_iter();
    for wanted in case["functions"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        let is_it = |name: String| name == wanted || title.contains(".rs") && name.contains(wanted);
        assert!(found.any(is_it), "{title}: no {wanted} in its place");
    }
}

#[test]
fn at_o0() {
    check_cases("-O0");
}

#[test]
fn at_o2() {
    check_cases("-O2");
}

#[test]
fn at_o0_in_32_bits() {
    check_cases("-O0 -m32");
}

#[test]
fn at_o2_in_32_bits() {
    check_cases("-O2 -m32");
}
