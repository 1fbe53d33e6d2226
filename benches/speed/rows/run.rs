//! `run` on whole 64-bit programs, against the CPU, qemu-user and massif.

use super::{MASSIF, Section, VALGRIND, massif};
use crate::measure::{Clock, Cost, Finished, Tool, succeed};
use crate::programs::{GCC, Kind, LEVELS, Program};
use crate::table::{Detail, Goal, Pair, Row, bytes, time, times};
use crate::{Bench, stackmon};
use anyhow::{Result, ensure};
use std::path::Path;
use std::process::Command;

pub const SECTION: Section = Section { name: "run", needs: &[GCC, VALGRIND, QEMU_USER], measure };

const QEMU_USER: Tool =
    Tool { version_command: &["qemu-x86_64", "--version"], install: "apt install qemu-user" };
const LEAST_NATIVE_SECONDS: f64 = 0.1;
const CALLS: &str = "`run`, call-heavy programs";
const LOOPS: &str = "`run`, loops and memory";

struct Build {
    program: &'static Program,
    name: String,
    ours: Cost,
    native: Cost,
    qemu: Cost,
    massif: Cost,
}

fn measure(bench: &mut Bench) -> Result<()> {
    let mut builds = Vec::new();
    for &program in &bench.programs {
        for level in LEVELS {
            builds.push(time_build(bench, program, level)?);
        }
    }
    let row = |what, kind, peer, goal, cost: fn(&Build) -> Cost| {
        let pairs = builds.iter().filter(|build| build.program.kind == kind).map(|build| Pair {
            is_held_out: build.program.is_held_out,
            ..Pair::new(&build.name, build.ours, cost(build))
        });
        Row { what, peer, goal, pairs: pairs.collect() }
    };
    let (qemu, cpu) = ("`qemu-x86_64`", "The program alone");
    bench.tables.rows.extend([
        row(CALLS, Kind::Calls, MASSIF, Goal::Faster(5.0), |build| build.massif),
        row("", Kind::Calls, qemu, Goal::AlwaysFaster(2.0), |build| build.qemu),
        row("", Kind::Calls, cpu, Goal::Ideal, |build| build.native),
        row(LOOPS, Kind::Loops, MASSIF, Goal::Faster(2.0), |build| build.massif),
        row("", Kind::Loops, cpu, Goal::Ideal, |build| build.native),
    ]);
    bench.tables.details.push(Detail {
        title: "Each program, in multiples of its own time",
        columns: &["Program", "Alone", "`run`", "`qemu-x86_64`", "massif", "Memory of `run`"],
        lines: builds.iter().map(Build::line).collect(),
    });
    Ok(())
}

impl Build {
    fn line(&self) -> Vec<String> {
        let name = self.name.clone() + if self.program.is_held_out { ", held out" } else { "" };
        let [ours, qemu, massif] = [self.ours, self.qemu, self.massif]
            .map(|cost| times(cost.seconds / self.native.seconds));
        vec![name, time(self.native.seconds), ours, qemu, massif, bytes(self.ours.bytes)]
    }
}

fn time_build(bench: &Bench, program: &'static Program, level: u8) -> Result<Build> {
    let (elf, name) = (program.build(bench, level, &[])?, format!("{} -O{level}", program.name()));
    eprintln!("  {name}");
    let (rounds, native) = long_enough_run(&elf)?;
    let cost = |command: &mut Command, tries| {
        let finished = succeed(command.arg(&rounds), Clock::Cpu, tries)?;
        ensure!(finished.stdout == native.stdout, "{command:?} printed another checksum");
        Ok(finished.cost)
    };
    Ok(Build {
        program,
        name,
        ours: cost(stackmon(&["run", "--timeout=600"]).arg(&elf).arg("--"), 3)?,
        qemu: cost(Command::new("qemu-x86_64").arg(&elf), 2)?,
        massif: cost(massif().arg(&elf), 1)?,
        native: native.cost,
    })
}

/// The number of rounds, and the program's run alone.
fn long_enough_run(elf: &Path) -> Result<(String, Finished)> {
    let mut rounds = 4;
    loop {
        let alone = succeed(Command::new(elf).arg(rounds.to_string()), Clock::Cpu, 3)?;
        if alone.cost.seconds >= LEAST_NATIVE_SECONDS {
            return Ok((rounds.to_string(), alone));
        }
        let shortfall = LEAST_NATIVE_SECONDS / alone.cost.seconds.max(1e-3);
        rounds = (rounds as f64 * shortfall * 1.15).ceil() as u64;
    }
}
