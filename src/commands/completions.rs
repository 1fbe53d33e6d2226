//! `stackmon completions`.

use super::{Cli, Status};
use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use std::io::Write;

/// Print a script that completes commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(stackmon completions bash)
  stackmon completions fish > ~/.config/fish/completions/stackmon.fish")]
pub struct Options {
    /// The shell that the script is for
    #[arg(ignore_case = true)]
    shell: Shell,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    // Into memory first, because the generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut Cli::command(), "stackmon", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(Status::Fine)
}
