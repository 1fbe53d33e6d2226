//! `stackmon bound`.

use super::Status;
use super::options::BuildOptions;
use crate::analysis::bound::{Baseline, Limits, SettingsFile, analyse_entries};
use crate::report::bound::Report;
use crate::runner::program::Elf;
use crate::util::size::Size;
use crate::util::text::print_json;
use anyhow::{Context, Result};
use stackmon_binary::Binary;
use std::io::Write;
use std::path::PathBuf;

/// Find the most stack that a program can need, without running it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon bound ./firmware.elf --budget 16K
  stackmon bound -O2 parser.c --entry parse --stack 64K
  stackmon bound ./kernel --json > old.json; stackmon bound ./kernel --baseline old.json")]
pub struct Options {
    /// Any linked ELF, source files (.c, .cpp, .s, .S, .rs), or demo:NAME
    #[arg(required = true)]
    program: Vec<PathBuf>,
    /// A function to bound, by name or address [default: those of the settings, else main with the
    /// constructors and exit handlers, else the ELF's entry]
    #[arg(long, value_name = "FUNCTION")]
    entry: Vec<String>,
    /// Exit 1 if an entry can need more, or has no bound [default: the budgets of the settings]
    #[arg(long, value_name = "SIZE")]
    budget: Option<Size>,
    /// The stack in which turns of a recursion are counted
    #[arg(long, value_name = "SIZE", default_value = "8MiB")]
    stack: Size,
    /// Entries, budgets and what the code does not show [default: the nearest stackmon.toml, here or
    /// in a parent directory]
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Show what has changed since this output of --json
    #[arg(long, value_name = "OLD.json")]
    baseline: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    build: BuildOptions,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    let file = SettingsFile::find(options.settings.as_deref())?;
    let baseline = options.baseline.as_deref().map(Baseline::read).transpose()?;
    let Elf { name, bytes, .. } = Elf::obtain(&options.program, &options.build.to_build())?;
    let cannot = || match &file.name {
        Some(settings) => format!("cannot bound {name} with {settings}"),
        None => format!("cannot bound {name}"),
    };
    let binary = Binary::parse(bytes).with_context(|| format!("cannot bound {name}"))?;

    let limits =
        Limits { budget: options.budget, stack: options.stack, baseline: baseline.as_ref() };
    let entries = analyse_entries(&binary, &file, &options.entry, &limits).with_context(cannot)?;
    let report =
        Report { entries, program: name, settings: file.name, stack_bytes: options.stack.0 };

    if options.json {
        print_json(&report)?;
    } else {
        anstream::stdout().write_all(report.to_string().as_bytes())?;
    }
    Ok(Status::from_success(
        report.entries.iter().all(|entry| entry.budget.is_none_or(|budget| budget.within)),
    ))
}
