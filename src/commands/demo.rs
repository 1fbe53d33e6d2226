//! `stackmon demo`.

use super::Status;
use super::options::EngineOption;
use crate::analysis::capture::StackCapturer;
use crate::lessons::{LessonBuilder, check_output_paths, print_overview, write_lessons};
use crate::runner::program::demos::{DEMOS, find_demo};
use anyhow::Result;
use std::io::Write;
use std::path::PathBuf;

const DEFAULT_ENGINE: EngineOption =
    if cfg!(feature = "metal") { EngineOption::Metal } else { EngineOption::Sim };

/// Run the demos on a real guarded stack and in the sim (the default), or teach their lessons
#[derive(Default, clap::Args)]
#[command(after_help = "Examples:
  stackmon demo
  stackmon demo --list
  stackmon demo infinite overrun
  stackmon demo --export lessons")]
pub struct Options {
    /// The lessons to teach [default: run every demo, and give each one row]
    name: Vec<String>,
    /// Name the demos, and run none
    #[arg(long, conflicts_with_all = ["name", "json", "export", "on"])]
    list: bool,
    /// `sim` leaves QEMU out [default: metal, which is also compared with the sim]
    #[arg(long, value_name = "ENGINE", value_enum)]
    on: Option<EngineOption>,
    /// Write the lessons, and pages that step through them, to a directory; only unedited pages are
    /// replaced
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "json")]
    export: Option<PathBuf>,
    /// Print one JSON object for each run, as `check` does (with `--on sim`, as `run` does)
    #[arg(long)]
    json: bool,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    if options.list {
        for demo in DEMOS {
            writeln!(std::io::stdout(), "{:12}{}", demo.name, demo.summary)?;
        }
        return Ok(Status::Fine);
    }
    let names = options.name.iter().map(|name| name.strip_prefix("demo:").unwrap_or(name));
    let chosen: Vec<_> = names.map(find_demo).collect::<Result<_>>()?;
    let demos = if chosen.is_empty() { DEMOS.iter().collect() } else { chosen };
    let engine = options.on.unwrap_or(DEFAULT_ENGINE).into();
    if let Some(output_directory) = &options.export {
        check_output_paths(&demos, output_directory)?;
        return write_lessons(&demos, &mut StackCapturer::new(engine)?, output_directory)
            .map(Status::from_success);
    }
    let mut capturer = StackCapturer::new(engine)?;
    if options.json || options.name.is_empty() {
        return print_overview(&demos, &mut capturer, options.json).map(Status::from_success);
    }
    let mut status = Status::Fine;
    for demo in demos {
        let lesson = LessonBuilder::build_lesson(demo, &mut capturer)?;
        anstream::stdout().write_all(lesson.to_string().as_bytes())?;
        status = status.max(Status::from_success(lesson.differences.is_empty()));
    }
    Ok(status)
}
