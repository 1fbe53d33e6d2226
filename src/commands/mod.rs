//! The subcommands. Each module defines its options, calls the lower layers and prints the result.

mod bound;
mod compare;
mod completions;
mod debug;
mod decode;
mod demo;
mod frames;
#[cfg_attr(not(feature = "metal"), path = "without_metal.rs")]
mod metal;
pub mod options;
mod run;
mod view;

use crate::util::text::print_error;
use anyhow::Result;
use clap::{Parser, Subcommand};
use std::io;
use std::process::ExitCode;

/// Why an x86 stack overflowed, how much stack code needs, and what is in each frame.
#[derive(Parser)]
#[command(
    name = "stackmon",
    version,
    max_term_width = 100,
    after_help = "Examples:
  stackmon run tree.c --stack 64K       why did it overflow?
  stackmon bound firmware.elf           how much stack can it need?
  stackmon view tree.c -o tree.html     what is in each frame?

Exit status: 0 if all is fine, 1 for a finding, 2 if the job could not be done."
)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Options),
    Run(run::Options),
    Bound(bound::Options),
    Frames(frames::Options),
    View(view::Options),
    Debug(debug::Options),
    Compare(compare::Options),
    #[command(flatten)]
    Metal(metal::Command),
    Decode(decode::Options),
    Completions(completions::Options),
}

impl Cli {
    /// Does what was asked.
    pub fn execute(self) -> Result<Status> {
        match self.command.unwrap_or_else(|| Command::Demo(demo::Options::default())) {
            Command::Demo(options) => demo::execute(&options),
            Command::Run(options) => run::execute(&options),
            Command::Bound(options) => bound::execute(&options),
            Command::View(options) => view::execute(&options),
            Command::Debug(options) => debug::execute(&options),
            Command::Compare(options) => compare::execute(&options),
            Command::Frames(options) => frames::execute(&options),
            Command::Metal(command) => command.execute(),
            Command::Decode(options) => decode::execute(&options),
            Command::Completions(options) => completions::execute(&options),
        }
    }
}

/// What a command found, which is also its exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// Nothing is wrong.
    Fine = 0,
    /// Something is wrong with the user's program or kernel.
    Finding = 1,
    /// We could not do the job, and have said why.
    Failed = 2,
}

impl Status {
    /// `Fine` if `is_fine`, else `Finding`.
    pub fn from_success(is_fine: bool) -> Self {
        if is_fine { Self::Fine } else { Self::Finding }
    }
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let status = Cli::parse().execute().unwrap_or_else(|error| {
        if !is_closed_pipe(&error) {
            print_error(&error);
        }
        Status::Failed
    });
    ExitCode::from(status as u8)
}

/// A reader such as `head` has seen enough, which needs no message.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::BrokenPipe)
}
