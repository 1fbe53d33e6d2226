//! Each command on one input, and on one ten times as large.

use super::{QEMU, Section, boot};
use crate::measure::{Clock, Tool, succeed};
use crate::programs::{GCC, build};
use crate::table::{Detail, bytes, time};
use crate::{Bench, in_checkout, stackmon};
use anyhow::Result;
use std::fs::File;
use std::io::Write;
use std::process::Command;

pub const SECTION: Section = Section { name: "sizes", needs: &[GCC, QEMU, GDB], measure };

const GDB: Tool = Tool { version_command: &["gdb", "--version"], install: "./setup --tests" };

/// A command, what its size counts, the smaller size, and how to run it at a size.
type Case<'a> = (&'a str, &'a str, u32, &'a dyn Fn(u32) -> Result<Command>);

fn measure(bench: &mut Bench) -> Result<()> {
    let source = in_checkout("benches/sizes/descents.c");
    let descents = |words: &[&str], flags: &[&str], count: u32, depth: u32| {
        let mut command = stackmon(words);
        command.arg(build(bench, source.clone(), 0, flags)?).arg("--timeout=600");
        command.args(["--", &count.to_string(), &depth.to_string()]);
        Ok(command)
    };
    let calls = |words: &[&str], calls: u32| descents(words, &[], calls / 10, 9);
    let deep = |mode, depth| descents(&["run", "--stack=64M"], &[mode], 1, depth);
    let functions = |words: &[&str], count: u32| {
        let source = in_checkout("benches/sizes/functions.S");
        let mut command = stackmon(words);
        command.arg(build(bench, source, 0, &[&format!("-DFUNCTIONS={count}")])?);
        Ok(command)
    };
    let compare = |calls: u32| {
        let mut command = stackmon(&["compare", "--flags=-O0", "--flags=-O2", "--timeout=600"]);
        command.arg(&source).args(["--", &(calls / 10).to_string(), "9"]);
        Ok(command)
    };
    let kernel = boot::kernel("scenarios")?;
    let overflow = boot::capture_serial_log(&kernel, &["exit-hook", "recurse"])?;
    let decode = |reports: u32| {
        let (path, mut command) = (bench.scratch("serial.log"), stackmon(&["decode"]));
        let mut log = File::create(&path)?;
        (0..reports).try_for_each(|_| log.write_all(overflow.as_bytes()))?;
        command.arg(&kernel).arg(path);
        Ok(command)
    };
    let page = format!("--output={}", bench.scratch("page.html").display());
    let debug = ["debug", "--batch", "--ex=break finish", "--ex=continue", "--ex=continue"];
    let cases: &[Case] = &[
        ("`run`", "calls", 10_000_000, &|size| calls(&["run"], size)),
        ("`run`", "live calls of 48 bytes", 100_000, &|size| deep("-m64", size)),
        ("`run`, 32-bit", "live calls of 48 bytes", 100_000, &|size| deep("-m32", size)),
        ("`run`", "functions", 20_000, &|size| functions(&["run", "--timeout=600"], size)),
        ("`bound`", "functions", 2000, &|size| functions(&["bound"], size)),
        ("`frames`", "calls before", 100_000, &|size| calls(&["frames", "--at=finish"], size)),
        ("`view`", "calls", 1000, &|size| calls(&["view", &page], size)),
        ("`view`", "live calls of 48 bytes", 15_000, &|size| {
            descents(&["view", &page], &[], 1, size)
        }),
        ("`debug`, `continue`", "calls", 10_000_000, &|size| calls(&debug, size)),
        ("`compare`, two builds", "calls", 100_000, &compare),
        ("`decode`", "overflow reports", 100, &decode),
        ("`check --lockstep`", "calls", 10_000, &|size| calls(&["check", "--lockstep"], size)),
    ];
    let lines = cases.iter().map(line).collect::<Result<_>>()?;
    bench.tables.details.push(Detail {
        title: "Each command at two sizes",
        columns: &["Command", "Input", "Time", "At 10×", "Peak memory", "At 10×"],
        lines,
    });
    Ok(())
}

fn line(&(name, unit, size, command): &Case) -> Result<Vec<String>> {
    eprintln!("  {name}: {unit}");
    let cost = |size| anyhow::Ok(succeed(&mut command(size)?, Clock::Wall, 2)?.cost);
    let (small, large) = (cost(size)?, cost(10 * size)?);
    let input = match size {
        1_000_000.. => format!("{} million {unit}", size / 1_000_000),
        1000.. => format!("{},{:03} {unit}", size / 1000, size % 1000),
        _ => format!("{size} {unit}"),
    };
    let costs = [time(small.seconds), time(large.seconds), bytes(small.bytes), bytes(large.bytes)];
    Ok([name.to_owned(), input].into_iter().chain(costs).collect())
}
