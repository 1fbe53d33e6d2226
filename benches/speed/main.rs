//! Holds the command against other tools, side by side, and prints Markdown.
//!
//! `cargo bench` runs everything. `cargo bench -- run tiny` runs those sections, and the names of
//! programs, or `profiled`, narrow the programs. The other tools run as processes of their own.

mod measure;
mod programs;
mod rows;
mod table;

use anyhow::{Result, bail};
use programs::{PROGRAMS, Program};
use std::path::{Path, PathBuf};
use std::process::Command;
use table::Tables;

/// What a section works with.
pub struct Bench {
    /// Those that were asked for.
    pub programs: Vec<&'static Program>,
    pub tables: Tables,
    folder: tempfile::TempDir,
}

impl Bench {
    /// A path that lasts until the benchmark ends.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

/// A file of this checkout.
pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The command under test.
pub fn stackmon(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stackmon"));
    command.args(arguments);
    command
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let is_named = |name: &str| words.iter().any(|word| word == name);
    let known: Vec<_> = (rows::SECTIONS.iter().map(|section| section.name))
        .chain(["profiled"])
        .chain(PROGRAMS.iter().map(Program::name))
        .collect();
    if let Some(word) = words.iter().find(|word| !known.contains(&word.as_str())) {
        bail!("`{word}` is no section or program; give any of: {}", known.join(" "));
    }
    let sections = those_or_all(rows::SECTIONS, |section| is_named(section.name));
    let programs = those_or_all(PROGRAMS, |program| {
        is_named(program.name()) || is_named("profiled") && !program.is_held_out
    });

    let mut versions = Vec::new();
    for tool in sections.iter().flat_map(|section| section.needs) {
        let version = tool.version()?;
        if !versions.contains(&version) {
            versions.push(version);
        }
    }
    let mut bench = Bench { programs, tables: Tables::default(), folder: tempfile::tempdir()? };
    let mut failed = Vec::new();
    for section in sections {
        eprintln!("measuring {}", section.name);
        // What the other sections find is still worth having.
        if let Err(error) = (section.measure)(&mut bench) {
            eprintln!("{}: {error:#}", section.name);
            failed.push(section.name);
        }
    }
    println!("Measured on {}, with {}.\n{}", machine()?, versions.join(", "), bench.tables);
    if !failed.is_empty() {
        bail!("these sections failed: {}", failed.join(" "));
    }
    Ok(())
}

fn those_or_all<T>(all: &[T], is_wanted: impl Fn(&T) -> bool) -> Vec<&T> {
    let takes_all = !all.iter().any(&is_wanted);
    all.iter().filter(|one| takes_all || is_wanted(one)).collect()
}

fn machine() -> Result<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo")?;
    let [name, family, model] = ["model name", "cpu family", "model"].map(|wanted| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == wanted).map_or("unknown", |(_, value)| value.trim())
    });
    let cores = std::thread::available_parallelism()?;
    Ok(format!("{cores} cores of an {name} (family {family}, model {model})"))
}
