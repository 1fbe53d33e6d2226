//! The complete text and JSON of the commands. These tests detect a change of output; the other
//! modules test that it is correct. `INSTA_UPDATE=always cargo test snapshots::` rewrites them.

use crate::common::{Folder, command, finish, test_program};
use insta::assert_snapshot;
use std::fs;

/// Runs each of `command_lines` in `directory`, which gets a copy of freestanding.c as main.c.
/// Returns the command lines with their output and exit status.
fn record_in(directory: &Folder, command_lines: &[&str]) -> String {
    fs::copy(test_program("freestanding.c"), directory.join("main.c")).unwrap();
    let record_line = |line: &&str| {
        let arguments = shlex::split(line).unwrap();
        let finished =
            finish(command().env_remove("OVMF").current_dir(directory.path()).args(arguments));
        let status = finished.status.unwrap();
        format!("$ stackmon {line}\n{}{}[exit {status}]\n\n", finished.stdout, finished.stderr)
    };
    let transcript: String = command_lines.iter().map(record_line).collect();
    transcript.replace(directory.path().to_str().unwrap(), "[directory]")
}

fn record(command_lines: &[&str]) -> String {
    record_in(&Folder::new(), command_lines)
}

#[test]
fn help() {
    let commands = "demo run frames view debug compare check boot decode completions".split(' ');
    let lines: Vec<_> = commands.map(|name| format!("{name} --help")).collect();
    let transcript = record(&Vec::from_iter(lines.iter().map(String::as_str)));
    assert_snapshot!(transcript);
}

#[test]
fn run() {
    let transcript = record(&[
        "run main.c --entry sum_to --budget 64",
        "run main.c --budget 1K --json",
        "run main.c --stack 16K -- r",
        "run main.c --stack 16K --json -- r",
        "run main.c -- w",
        "run main.c --json -- w",
        "run main.c --entry missing",
    ]);
    assert_snapshot!(transcript);
}

#[test]
fn run_on_metal() {
    let transcript =
        record(&["run main.c --on metal --stack 16K -- r", "run main.c --on metal --json -- w"]);
    assert_snapshot!(transcript);
}

#[test]
fn check() {
    let transcript =
        record(&["check main.c --lockstep", "check main.c missing.c --stack 16K --json -- r"]);
    assert_snapshot!(transcript);
}

#[test]
fn frames() {
    let transcript = record(&[
        "frames main.c --at sum_to --hit 2 --on metal",
        "frames main.c --at fill --json",
        "frames main.c -- w",
    ]);
    assert_snapshot!(transcript);
}

#[test]
fn compare() {
    let transcript = record(&["compare main.c --flags=-O0 --flags=-O1", "compare main.c --json"]);
    assert_snapshot!(transcript);
}

#[test]
fn view() {
    let transcript = record(&["view main.c --from sum_to --steps 20 -o main.html"]);
    // The page holds the name of the temporary directory, so its size varies.
    let (before_size, _) = transcript.split_once(" steps, ").unwrap();
    let (_, after_size) = transcript.split_once(" KiB").unwrap();
    assert_snapshot!(format!("{before_size} steps, [size] KiB{after_size}"));
}

#[test]
fn debug() {
    let transcript = record(&["debug main.c --batch --ex 'monitor frames' --ex 'monitor peak'"]);
    assert_snapshot!(transcript);
}

#[test]
fn demo() {
    let transcript = record(&["demo --list", "demo birth", "demo --on sim inline"]);
    assert_snapshot!(transcript);
}

#[test]
fn demo_export() {
    let directory = Folder::new();
    let transcript = record_in(&directory, &["demo --on sim overrun --export lessons"]);
    let page = fs::read_to_string(directory.join("lessons/overrun.html")).unwrap();
    let body = &page[page.find("<nav>").unwrap()..page.rfind("</nav>").unwrap()];
    assert_snapshot!(transcript + body);
}
