//! `stackmon check`.

use crate::analysis::bound::Bounds;
use crate::analysis::check::Checker;
use crate::commands::Status;
use crate::commands::options::{BuildOptions, LaunchOptions};
use crate::report::check::{Checked, print_checked};
use crate::runner::Pipes;
use crate::runner::program::{Elf, build_ahead};
use crate::runner::sim::Sim;
use crate::util::text::{Count, Plain, print_error, print_json};
use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use std::io::Write;
use std::path::PathBuf;
use std::slice;

/// Run programs on a real guarded stack and in the sim, and compare the two
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon check tree.c
  stackmon check -O2 -m32 tests/*.c
  stackmon check --lockstep demo:mutual --stack 64K")]
pub struct Options {
    /// Source files, static ELFs or demo:NAME; each is a program of its own
    #[arg(required = true)]
    program: Vec<PathBuf>,
    /// Also compare after every instruction
    #[arg(long)]
    lockstep: bool,
    /// Also give the bound, as `stackmon bound` finds it, and exit 1 if a run goes deeper
    #[arg(long)]
    bound: bool,
    /// Print one JSON object for each program
    #[arg(long)]
    json: bool,
    /// Show the kernel's log on stderr at the end
    #[arg(long)]
    kernel_log: bool,
    #[command(flatten)]
    build: BuildOptions,
    #[command(flatten)]
    launch: LaunchOptions,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    let launch = options.launch.to_launch();
    let input = launch.read_input()?;
    let mut checker = Checker::start()?;
    let bars = MultiProgress::new();
    let files = bars.add(progress_bar("{wide_bar} {pos}/{len} programs", options.program.len()));
    let steps = options
        .lockstep
        .then(|| bars.add(progress_bar("{wide_bar} {human_pos} steps, {eta} left", 0)));

    let mut statuses = Vec::new();
    let build = |path: &PathBuf| Elf::obtain(slice::from_ref(path), &options.build.to_build());
    build_ahead(&options.program, build, |path, program| {
        let checked = program.and_then(|program| {
            let task = launch.task(&program);
            let mut sim = Sim::new(&task, Pipes::replaying(&input))?;
            let mut checked = Checked::new(checker.check(&mut sim, steps.as_ref())?)?;
            if options.bound {
                let bounds = Bounds::find(&program.binary, checked.sim.entry.as_ref())?;
                checked.sim.set_bounds(bounds);
                checked.metal.set_bounds(bounds);
            }
            Ok(checked)
        });
        statuses.push(checked.as_ref().map_or(Status::Failed, |checked| {
            Status::from_success(checked.agree && !checked.sim.exceeds_bound())
        }));
        files.inc(1);
        bars.suspend(|| match checked {
            Ok(checked) if options.json => print_json(&checked),
            Ok(checked) => print_checked(&checked, options.program.len() == 1),
            Err(error) => {
                print_error(&error);
                let (program, error) = (path.to_string_lossy(), format!("{error:#}"));
                let failed = json!({ "program": program, "agree": false, "error": error });
                if options.json { print_json(&failed) } else { Ok(()) }
            }
        })
    })?;
    drop((files, steps));

    if options.kernel_log {
        for line in checker.read_log()? {
            writeln!(std::io::stderr(), "kernel: {}", Plain(&line))?;
        }
    }
    if statuses.len() > 1 && !options.json {
        let [agree, differ, failed] =
            [Status::Fine, Status::Finding, Status::Failed].map(|wanted| {
                Count(statuses.iter().filter(|&&status| status == wanted).count() as u64)
            });
        let within_bound = if options.bound { " within their bounds" } else { "" };
        writeln!(
            std::io::stdout(),
            "\n{agree} agree{within_bound}, {differ} do not, {failed} could not be run"
        )?;
    }
    Ok(statuses.into_iter().max().unwrap_or(Status::Fine))
}

fn progress_bar(template: &str, length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    ProgressBar::new(length as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}
