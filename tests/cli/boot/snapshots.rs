//! The text and JSON of `boot` and `decode`, as in the top-level `snapshots` module.

use super::support::*;
use crate::common::{Finished, Folder, stackmon};
use insta::assert_snapshot;

/// Replaces each run of characters that follows `prefix` and satisfies `is_variable` with "…".
fn redact(text: &str, prefix: &str, is_variable: impl Fn(char) -> bool) -> String {
    let mut parts = text.split(prefix);
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |all, part| all + prefix + "…" + part.trim_start_matches(&is_variable))
}

/// Both outputs, without paths, numbers and padding. Those depend on the checkout, the load address
/// and the monitor's source, and the other modules test them.
fn format_outputs(text: Finished, json: Finished) -> String {
    let output = format!("{}{}\n{}", text.stdout, text.stderr, json.stdout);
    let output = redact(&output, "0x", |c| c.is_ascii_hexdigit());
    let output = redact(&output, r#""file":""#, |c| c != '"');
    let mut characters = Vec::from_iter(output.replace(|c: char| c.is_ascii_digit(), "#").chars());
    characters.dedup_by(|next, previous| next == previous && "# ".contains(*next));
    String::from_iter(characters).replace("#,#", "#")
}

#[test]
fn boot_overflow() {
    let [text, json] =
        [&[&*stock()][..], &["--json", &stock()]].map(|arguments| boot(arguments, b"r").exits(1));
    assert_snapshot!(format_outputs(text, json));
}

#[test]
fn decode_overflow() {
    let directory = Folder::new();
    let log = directory.write("serial.log", capture_serial_log("recurse"));
    let arguments = ["decode", &monitored("scenarios"), &log, "--json"];
    let [text, json] = [&arguments[..3], &arguments].map(|it| stackmon(it).exits(0));
    assert_snapshot!(format_outputs(text, json));
}
