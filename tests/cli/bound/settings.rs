//! Budgets, `stackmon.toml`, baselines, and the bound beside a run.

use super::{BUILDS, Built, strings};
use crate::common::{command, finish};
use serde_json::json;

const SOURCE: &str = "
    APART void parse(void) USE(ROOM)
    APART void print(void) USE(200)
    int main(void) { parse(); print(); return 0; }";

fn with_room(bytes: u64) -> Built {
    Built::bare(&format!("{} -DROOM={bytes}", BUILDS[0]), SOURCE)
}

#[test]
fn a_budget_holds_to_the_byte() {
    let built = with_room(1000);
    let peak = built.peak();
    built
        .bound(&format!("--budget {peak}"))
        .exits(0)
        .says(&["within budget", "parse  program.c:6"]);
    built.bound(&format!("--budget {}", peak - 1)).exits(1).says(&["over budget", "1 B over"]);

    let path = built.entry("")["path"].take();
    assert_eq!(
        path.as_array().unwrap().iter().filter_map(|frame| frame["bytes"].as_u64()).sum::<u64>(),
        peak
    );
}

#[test]
fn each_entry_of_the_settings_has_its_own_budget() {
    let built = with_room(1000);
    built.with_settings("[[entry]]\nfunction = 'print'\nbudget = '1K'\n[[entry]]\nfunction = 'parse'\nbudget = 1000");
    let entries = built.bound("--json").exits(1).json()["entries"].take();
    assert_eq!(strings(&entries, "function"), ["print", "parse"]);
    assert_eq!(entries[0]["budget"], json!({"bytes": 1024, "within": true}));
    assert_eq!(entries[1]["budget"], json!({"bytes": 1000, "within": false}));
    built.bound("--entry print").exits(0);
    built.bound("--entry parse").exits(1);
    built.bound("--budget 2K").exits(0);
}

#[test]
fn the_settings_are_found_in_a_parent_directory_and_a_missing_budget_is_named() {
    let built = with_room(1000);
    let subdirectory = built.folder.path().join("build/debug");
    std::fs::create_dir_all(&subdirectory).unwrap();
    let run_bound =
        || finish(command().current_dir(&subdirectory).args(["bound", "../../program"]));
    run_bound().exits(0).says(&["no budget was tested: there is no --budget"]);
    built.with_settings("");
    run_bound().exits(0).says(&["no budget was tested", "stackmon.toml has none"]);
    built.with_settings("[[entry]]\nfunction = 'main'\nbudget = 100");
    assert!(!run_bound().exits(1).stdout.contains("no budget was tested"));

    // The nearest file wins.
    built.folder.write("build/stackmon.toml", "[[entry]]\nfunction = 'main'\nbudget = '1M'");
    run_bound().exits(0).says(&["within budget"]);
}

#[test]
fn a_merged_function_is_reported_under_the_name_that_was_asked_for() {
    let source = "APART void read_task(void) USE(600) APART void write_task(void) USE(600)
        int main(void) { write_task(); read_task(); return 0; }";
    let built = Built::bare(
        "clang -O2 -static -fno-pie -ffunction-sections -fuse-ld=lld -Wl,--icf=all",
        source,
    );
    for (name, other) in [("write_task", "read_task"), ("read_task", "write_task")] {
        assert_eq!(built.entry(&format!("--entry {name}"))["function"], name);
        assert_eq!(built.get_path(&format!("--entry {name}")), name);
        built.bound(&format!("--entry {name}")).says(&[&format!("merged with that of {other}")]);
    }
}

#[test]
fn an_entry_includes_its_clones() {
    let source = "_start: call parse.constprop.0; hlt
        .globl parse
        parse: ret
        parse.constprop.0: sub rsp, 500; add rsp, 500; ret";
    Built::assembled("", source).bound("--entry parse --budget 100").exits(1).says(&["508 B"]);
}

#[test]
fn an_assumed_cost_replaces_the_code_and_is_printed() {
    let built = with_room(1000);
    let own = built.bytes("") - built.bytes("--entry parse");
    for settings in ["assume.print = '4K'", "\u{feff}[assume]\r\n\"pri*\" = 0x1000 # naïve\r\n"] {
        assert_eq!(built.with_settings(settings).bytes(""), own + 4096);
        built.bound("").says(&["assuming that pri", "takes at most 4096 bytes"]);
    }
}

#[test]
fn a_mistake_in_the_settings_is_an_error_that_names_it() {
    let built = with_room(1000);
    for (settings, complaint) in [
        ("[asume]\nprint = 8", "unknown field `asume`"),
        ("[[entry]]\nfunction = 'main'\nbudgit = 8", "unknown field `budgit`"),
        ("[[entry]]\nfunction = 'mian'", "no function matches `mian`"),
        ("[[entry]]\nfunction = 'main'\ninterrupts = ['timer']", "`timer` (in `interrupts`)"),
        ("[[entry]]\nfunction = 'main'\nbudget = 'big'", "expected a size"),
        (
            "[[entry]]\nfunction = 'main'\nbudget = { from = 'low', to = 'main' }",
            "no symbol is named `low`",
        ),
        ("assume.Parse = 8", "did you mean `parse`?"),
        ("assume.print = -8", "expected a size"),
        ("alloca.'x*' = 8", "no function matches `x*`"),
        ("recursion.main = 0", "nonzero"),
        ("calls.main = ['TARGET']", "no function matches `TARGET`"),
        ("main =", "line 1"),
    ] {
        built.with_settings(settings).bound("").exits(2).says(&["stackmon.toml", complaint]);
    }
    built.with_settings("[[entry]]\nfunction = 'mian'").bound("--entry main").exits(2);
    built.bound("--settings absent.toml").exits(2).says(&["absent.toml"]);
}

#[test]
fn a_baseline_shows_which_functions_grew() {
    let (old, new) = (with_room(1008), with_room(1520));
    new.folder.write("old.json", old.bound("--json").stdout);
    let change = new.entry("--baseline old.json")["baseline"].take();
    let before = old.bytes("--entry parse");
    assert_eq!(
        change["grown"],
        json!([{"function": "parse", "old_bytes": before, "bytes": before + 512}])
    );
    new.bound("--baseline old.json").exits(0).says(&["+512 B  parse"]);
    new.bound("--baseline program.c").exits(2).says(&["not the output of"]);
}

#[test]
fn a_run_can_show_all_three_figures() {
    let built = Built::bare(
        BUILDS[0],
        "APART void idle(void) { volatile char room[2048]; room[2047] = 1; print(); }
        void print(void) {} int main(void) { idle(); return 0; }"
            .replace("APART", "void print(void); APART")
            .as_str(),
    );
    let run = built.stackmon("run", "--bound --json").exits(0).json();
    assert_eq!(
        run["bound"],
        json!({"bytes": run["peak_bytes"], "entry_bytes": run["entry"]["peak_bytes"]})
    );
    assert!(run["peak_bytes"].as_u64() > Some(2048));
    for subcommand in ["run", "check"] {
        built.stackmon(subcommand, "--bound").exits(0).says(&[
            "touched",
            "peak of main",
            "bound of main",
        ]);
    }
    built
        .with_settings("assume.idle = 100")
        .stackmon("run", "--bound")
        .says(&["an assumption is false"]);
}

/// Commit 95b421c wrote the entry of a Rust program as `main`.
#[test]
fn a_baseline_may_call_the_main_of_a_crate_main() {
    let directory = crate::common::Folder::new();
    let source = directory.write("app.rs", "fn main() { std::hint::black_box(&mut [0u8; 4000]); }");
    let frames = [json!({"function": "app::main", "bytes": 8})];
    let entry = json!({"function": "main", "bytes": null, "at_least_bytes": 64, "frames": frames});
    let baseline = directory.write("old.json", json!({"entries": [entry]}).to_string());
    let result = crate::common::stackmon(["bound", "--json", "--baseline", &baseline, &source]);
    let entry = result.exits(0).json()["entries"][0].take();
    assert_eq!(entry["function"], "app::main");
    assert_eq!(entry["baseline"]["at_least_bytes"], 64);
    assert_eq!(entry["baseline"]["grown"][0]["function"], "app::main");
    assert_eq!(entry["baseline"]["grown"][0]["old_bytes"], 8);
}
