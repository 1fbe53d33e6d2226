//! The subcommands that need QEMU.

mod boot;
mod check;

use super::Status;
use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    Check(check::Options),
    Boot(boot::Options),
}

impl Command {
    pub fn execute(self) -> Result<Status> {
        match self {
            Self::Check(options) => check::execute(&options),
            Self::Boot(options) => boot::execute(&options),
        }
    }
}
