//! `stackmon run`.

use super::Status;
use super::options::{BuildOptions, EngineOption, LaunchOptions};
use crate::analysis::bound::Bounds;
use crate::analysis::check::Checker;
use crate::analysis::run::{Scope, analyse_run};
use crate::report::run::{Budget, Report, ReportPair};
use crate::runner::program::Program;
use crate::runner::sim::Sim;
use crate::runner::{Engine, Pipes};
use crate::util::size::Size;
use crate::util::text::print_json;
use anyhow::{Result, bail};
use serde::Serialize;
use std::fmt;
use std::io::Write;
use std::path::PathBuf;

/// Run a program once, and report on its stack
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon run tree.c --stack 64K
  stackmon run -O2 parser.c lexer.c --stdin big.txt --entry parse --budget 4K
  stackmon run ./static-program --on metal -- its arguments")]
pub struct Options {
    /// Source files (.c, .cpp, .s, .S, .rs), a static ELF, or demo:NAME
    #[arg(required = true)]
    program: Vec<PathBuf>,
    /// What runs it
    #[arg(long, value_name = "ENGINE", value_enum, default_value_t)]
    on: EngineOption,
    /// The function whose peak is given apart [default: main]
    #[arg(long, value_name = "FUNCTION")]
    entry: Option<String>,
    /// Exit 1 if the entry's peak is larger, or the run cannot test that. Without --entry,
    /// constructors and exit handlers count too
    #[arg(long, value_name = "SIZE")]
    budget: Option<Size>,
    /// Also give the bound, as `stackmon bound` finds it, and exit 1 if the run goes deeper
    #[arg(long)]
    bound: bool,
    /// Print the report, with the program's output in it, as JSON
    #[arg(long)]
    json: bool,
    /// Never run the program's instructions on the host's CPU (slower, with the same results)
    #[arg(long)]
    interpret: bool,
    #[command(flatten)]
    build: BuildOptions,
    #[command(flatten)]
    launch: LaunchOptions,
}

#[derive(Serialize)]
struct Printed<'a, R> {
    #[serde(flatten)]
    report: R,
    budget: Option<&'a Budget>,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    if Engine::from(options.on) != Engine::Sim && options.budget.is_some() {
        bail!("--budget needs the peak, which only the sim knows; drop `--on metal`");
    }
    let Reports { sim, metal } = run_program(options)?;
    let budget = options.budget.map(|size| Budget::new(size, &sim));
    if !options.json {
        let Report { stdout, stderr, .. } = metal.as_ref().unwrap_or(&sim);
        if [stdout, stderr].iter().any(|output| !output.is_empty() && !output.ends_with('\n')) {
            writeln!(std::io::stderr())?;
        }
    }
    match &metal {
        Some(metal) => print_report(ReportPair { metal, sim: &sim }, None, options.json)?,
        None => print_report(&sim, budget.as_ref(), options.json)?,
    }
    let is_clean = sim.is_clean() && metal.as_ref().is_none_or(Report::is_clean);
    Ok(Status::from_success(is_clean && budget.is_none_or(|budget| budget.within)))
}

fn print_report(
    report: impl Serialize + fmt::Display,
    budget: Option<&Budget>,
    is_json: bool,
) -> Result<()> {
    if is_json {
        return print_json(&Printed { report, budget });
    }
    let verdict = budget.map(|budget| format!("\n{budget}\n")).unwrap_or_default();
    Ok(anstream::stderr().write_all(format!("{report}{verdict}").as_bytes())?)
}

/// The sim runs every program, since only it can tell whether one is safe in ring 0.
struct Reports {
    sim: Report,
    metal: Option<Report>,
}

fn run_program(options: &Options) -> Result<Reports> {
    // It boots while the program is built and run in the sim.
    let engine = Engine::from(options.on);
    let checker = (engine == Engine::Metal).then(Checker::start).transpose()?;

    let launch = options.launch.to_launch();
    let program = Program::obtain(&options.program, &options.build.to_build())?;
    let task = launch.task(&program);
    let pipes = match launch.stdin {
        Some(_) => Pipes::replaying(&launch.read_input()?),
        None => Pipes::from_our_stdin(),
    };
    let is_shown = engine == Engine::Sim && !options.json;
    let mut sim = Sim::new(&task, if is_shown { pipes.passing_output_on() } else { pipes })?;
    if options.interpret {
        sim.machine.set_tier(stackmon_sim::Tier::Interpreter);
    }
    let scope = match &options.entry {
        Some(name) => Scope::Function(name),
        None if options.budget.is_some() => Scope::ProgramCode,
        None => Scope::Main,
    };
    let analysis = analyse_run(&mut sim, scope)?;
    let end = analysis.run.end;
    let mut report = Report::from_sim(analysis);
    let bounds =
        options.bound.then(|| Bounds::find(&program.binary, report.entry.as_ref())).transpose()?;
    if let Some(bounds) = bounds {
        report.set_bounds(bounds);
    }

    if let Some(checker) = checker {
        let on_metal = checker.repeat_run(&sim, end)?;
        if !options.json {
            std::io::stdout().write_all(&on_metal.run.stdout)?;
            std::io::stdout().flush()?;
            std::io::stderr().write_all(&on_metal.run.stderr)?;
        }
        let mut metal_report =
            Report::from_metal(&on_metal, &program.binary, options.entry.as_deref())?;
        if let Some(bounds) = bounds {
            metal_report.set_bounds(bounds);
        }
        return Ok(Reports { sim: report, metal: Some(metal_report) });
    }
    Ok(Reports { sim: report, metal: None })
}
