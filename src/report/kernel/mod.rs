//! The output of `boot` and `decode`.

mod console;
mod text;

pub use console::Console;

use crate::analysis::kernel::{Finding, Stack, Verdict};
use crate::backtrace::Backtrace;
use crate::util::text::Lines;
use anyhow::Result;
use serde::Serialize;
use std::io::Write;

/// The JSON of `stackmon boot`.
#[derive(Serialize)]
pub struct BootReport<'a> {
    pub verdict: Option<Verdict>,
    pub summary: &'a str,
    pub details: &'a [String],
    pub exit_code: Option<u32>,
    pub output: &'a str,
    pub screen: Option<&'a str>,
    pub backtrace: &'a Backtrace,
    pub backtrace_complete: bool,
    pub stacks: &'a [Stack],
    pub reports: &'a [Finding],
}

/// Prints on stderr the text on the `screen`, and the `findings` that are not a pass.
pub fn print_end(findings: &[Finding], screen: Option<&str>) -> Result<()> {
    let mut text = String::new();
    if let Some(screen) = screen {
        text.push_str("\nOn the screen:\n");
        text.extend(screen.lines().map(|line| format!("  | {}\n", Lines(line))));
    }
    let bad = findings.iter().filter(|finding| finding.verdict != Some(Verdict::Pass));
    text.extend(bad.map(|finding| format!("\n{finding}")));
    Ok(anstream::stderr().write_all(text.as_bytes())?)
}
