//! `stackmon compare`.

use super::Status;
use super::options::{BuildOptions, LaunchOptions};
use crate::analysis::comparison::analyse_build;
use crate::report::comparison::{Comparison, ComparisonTable, Figures};
use crate::runner::Pipes;
use crate::runner::program::{Elf, build_ahead};
use crate::runner::sim::Sim;
use crate::util::text::print_json;
use anyhow::{Context, Result};
use std::io::Write;
use std::path::PathBuf;

/// Set builds of one program side by side: work done, stack, code, frames and inlining
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon compare tree.c
  stackmon compare demo:inline --flags=-O0 --flags=-O1 --flags='-O1 -DFORCE_INLINE'
  stackmon compare parser.c lexer.c -O2 --flags=-m64 --flags=-m32 --stdin big.txt")]
pub struct Options {
    /// Source files (.c, .cpp, .s, .S, .rs), or demo:NAME
    #[arg(required = true)]
    program: Vec<PathBuf>,
    /// The compiler flags of one build; give it once for each
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, default_values = ["-O0", "-O2"])]
    flags: Vec<String>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    build: BuildOptions,
    #[command(flatten)]
    launch: LaunchOptions,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    let launch = options.launch.to_launch();
    let (input, mut builds) = (launch.read_input()?, Vec::new());
    let build =
        |flags: &String| Elf::obtain(&options.program, &options.build.to_build().with(flags));
    build_ahead(&options.flags, build, |flags, program| {
        let figures = program.and_then(|program| {
            let task = launch.task(&program);
            let mut sim = Sim::new(&task, Pipes::replaying(&input))?;
            Ok(Figures::new(flags, analyse_build(&mut sim)?))
        });
        builds.push(figures.with_context(|| format!("with `{flags}`"))?);
        Ok(())
    })?;
    let comparison = Comparison::new(builds);
    if options.json {
        print_json(&comparison)?;
    } else {
        anstream::stdout().write_all(ComparisonTable(&comparison).to_string().as_bytes())?;
    }
    Ok(Status::from_success(comparison.builds.iter().all(|build| build.report.is_clean())))
}
