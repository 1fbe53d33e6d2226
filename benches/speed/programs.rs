//! The programs in `benches/programs`, and how they are built.

use crate::measure::{Clock, Tool, succeed};
use crate::{Bench, in_checkout};
use anyhow::Result;
use std::path::PathBuf;
use std::process::Command;

pub const GCC: Tool = Tool { version_command: &["gcc", "--version"], install: "./setup" };
pub const LEVELS: [u8; 2] = [0, 2];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Calls,
    Loops,
}

pub struct Program {
    file: &'static str,
    pub kind: Kind,
    pub needs_libc: bool,
    /// Never profile these: they show whether the speed carries over to other code.
    pub is_held_out: bool,
}

pub const PROGRAMS: &[Program] = &[
    calls("expressions.c").held_out(),
    calls("fibonacci.c"),
    calls("library.c").with_libc(),
    calls("merge_sort.c"),
    calls("ordered_map.rs").with_libc().held_out(),
    calls("parser.c").held_out(),
    calls("permutations.c"),
    calls("queens.c"),
    calls("search_tree.c"),
    calls("shapes.rs").with_libc(),
    calls("trees.c").with_libc().held_out(),
    loops("bytecode.c"),
    loops("edit_distance.c").held_out(),
    loops("hash_table.c"),
    loops("heat.c"),
    loops("matrices.c"),
    loops("orbits.c").with_libc().held_out(),
    loops("sieve.c"),
];

const fn calls(file: &'static str) -> Program {
    Program { file, kind: Kind::Calls, needs_libc: false, is_held_out: false }
}

const fn loops(file: &'static str) -> Program {
    Program { kind: Kind::Loops, ..calls(file) }
}

impl Program {
    const fn held_out(self) -> Self {
        Self { is_held_out: true, ..self }
    }

    const fn with_libc(self) -> Self {
        Self { needs_libc: true, ..self }
    }

    pub fn name(&self) -> &'static str {
        self.file.split_once('.').map_or(self.file, |(stem, _)| stem)
    }

    /// The program takes the number of its rounds as an argument, unless `flags` fix that.
    pub fn build(&self, bench: &Bench, level: u8, flags: &[&str]) -> Result<PathBuf> {
        build(bench, in_checkout("benches/programs").join(self.file), level, flags)
    }
}

/// Makes a static ELF with frame pointers, as the command does.
pub fn build(bench: &Bench, source: PathBuf, level: u8, flags: &[&str]) -> Result<PathBuf> {
    let output = bench.scratch(&source.file_stem().unwrap_or_default().to_string_lossy());
    let mut command;
    if source.extension().is_some_and(|extension| extension == "rs") {
        command = Command::new("rustc");
        command.args(["--edition=2021", "-Ctarget-feature=+crt-static"]);
        command.args(["-Crelocation-model=static", "-Cforce-frame-pointers=yes"]);
        command.arg(format!("-Copt-level={level}")).arg(source);
    } else {
        command = Command::new("gcc");
        command.args(["-static", "-fno-pie", "-fno-omit-frame-pointer", "-fno-stack-protector"]);
        command.args(["-fno-stack-clash-protection", "-fcf-protection=none"]);
        command.arg(format!("-O{level}")).arg(source).arg("-lm");
    }
    succeed(command.args(flags).args(["-g", "-o"]).arg(&output), Clock::Wall, 1)?;
    Ok(output)
}
