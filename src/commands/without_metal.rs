//! In a build without QEMU, `check` and `boot` only say why they are unavailable.

use super::Status;
use crate::analysis::check::Checker;
use anyhow::Result;
use std::ffi::OsString;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(alias = "boot", hide = true, disable_help_flag = true)]
    Check {
        #[arg(allow_hyphen_values = true)]
        _arguments: Vec<OsString>,
    },
}

impl Command {
    pub fn execute(self) -> Result<Status> {
        match Checker::start()? {}
    }
}
