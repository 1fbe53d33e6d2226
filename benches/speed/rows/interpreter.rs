//! The interpreter against Unicorn, on programs without a C library, since Unicorn has no kernel.

use super::Section;
use crate::measure::{Clock, Cost, Tool, quickest, run, succeed};
use crate::programs::{GCC, LEVELS, Program};
use crate::table::{Goal, Pair, Row};
use crate::{Bench, in_checkout, stackmon};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::Path;
use std::process::Command;

pub const SECTION: Section = Section { name: "interpreter", needs: &[GCC, UNICORN], measure };

const UNICORN: Tool = Tool {
    version_command: &["python3", "-c", "import unicorn; print('Unicorn', unicorn.__version__)"],
    install: "python3 -m pip install unicorn==2.1.4",
};
const LEAST_INSTRUCTIONS: u64 = 50_000_000;

fn measure(bench: &mut Bench) -> Result<()> {
    let hook = bench.scratch("hook.so");
    let mut gcc = Command::new("gcc");
    gcc.args(["-O2", "-shared", "-fPIC"]).arg(in_checkout("benches/unicorn/hook.c"));
    succeed(gcc.arg("-o").arg(&hook), Clock::Wall, 1)?;
    for (what, mode) in [("`run --interpret`, 64-bit", "-m64"), ("`run`, 32-bit", "-m32")] {
        let mut pairs = Vec::new();
        for program in bench.programs.iter().filter(|program| !program.needs_libc) {
            for level in LEVELS {
                pairs.push(time_build(bench, program, level, mode, &hook)?);
            }
        }
        let (peer, goal) = ("Unicorn with an rsp hook", Goal::Faster(3.0));
        bench.tables.rows.push(Row { what, peer, goal, pairs });
    }
    Ok(())
}

fn time_build(
    bench: &Bench,
    program: &Program,
    level: u8,
    mode: &str,
    hook: &Path,
) -> Result<Pair> {
    let interpret = |rounds: u64, tries| {
        let elf = program.build(
            bench,
            level,
            &[mode, "-nostdlib", "-ffreestanding", &format!("-DROUNDS={rounds}")],
        )?;
        let mut command = stackmon(&["run", "--interpret", "--json", "--timeout=600"]);
        command.arg(&elf);
        let finished = quickest(tries, || run(&mut command, Clock::Cpu))?;
        let report: Value = serde_json::from_str(&finished.stdout).context(finished.stderr)?;
        anyhow::Ok((elf, finished.cost, report))
    };
    let instructions = |report: &Value| report["instructions"].as_u64().context("no count");
    let rounds = (2 * LEAST_INSTRUCTIONS).div_ceil(instructions(&interpret(2, 1)?.2)?);
    let (elf, ours, report) = interpret(rounds, 2)?;

    let mut python = Command::new("python3");
    python.arg(in_checkout("benches/unicorn/run.py")).arg(hook).arg(elf);
    let finished = succeed(&mut python, Clock::Cpu, 1)?;
    let found: Value = serde_json::from_str(&finished.stdout)?;
    let name = format!("{} -O{level}", program.name());
    ensure!(found["exit_code"] == report["exit_code"], "{name} {mode}: {found}, but {report}");
    // Python's start is not held against Unicorn.
    let peer = Cost { seconds: found["seconds"].as_f64().context("no time")?, ..finished.cost };
    let [our_rate, peer_rate] =
        [ours, peer].map(|cost| instructions(&report).unwrap_or(0) as f64 / cost.seconds / 1e6);
    eprintln!("  {name} {mode}: {our_rate:.0} and {peer_rate:.0} million instructions a second");
    Ok(Pair { is_held_out: program.is_held_out, ..Pair::new(name, ours, peer) })
}
