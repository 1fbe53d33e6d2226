//! A program together with all that decides its run.

use super::Recording;
use super::program::Program;
use crate::util::file::read_at_most;
use crate::util::size::Size;
use anyhow::{Context, Result};
use stackmon_process::{Job, MAX_STREAM_BYTES};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// How a program is started.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The stack's size.
    pub stack: Size,
    /// How long one engine may take.
    pub timeout: Duration,
    /// The file that the program reads as its input.
    pub stdin: Option<PathBuf>,
    /// The program's arguments, without its name.
    pub arguments: Vec<OsString>,
}

/// A run that can be repeated exactly.
pub struct Task<'a> {
    /// What runs.
    pub program: &'a Program,
    /// The stack's size.
    pub stack_bytes: u64,
    /// How long one engine may take.
    pub timeout: Duration,
    arguments: Vec<u8>,
}

impl Launch {
    /// No arguments and no input.
    pub fn with_stack(stack_bytes: u64) -> Self {
        let timeout = Duration::from_secs(10);
        Self { stack: Size(stack_bytes), timeout, stdin: None, arguments: Vec::new() }
    }

    /// `program`, started this way.
    pub fn task<'a>(&self, program: &'a Program) -> Task<'a> {
        let own = self.arguments.iter().map(|argument| argument.as_encoded_bytes());
        let all = [program.name.as_bytes()].into_iter().chain(own);
        let arguments = all.flat_map(|argument| [argument, b"\0"]).flatten().copied().collect();
        Task { program, stack_bytes: self.stack.0, timeout: self.timeout, arguments }
    }

    /// What `--stdin` holds, or nothing.
    pub fn read_input(&self) -> Result<Recording> {
        let bytes = self.stdin.as_ref().map(|path| read_at_most(path, MAX_STREAM_BYTES));
        Ok(Recording::of_file(bytes.transpose().context("--stdin")?.unwrap_or_default()))
    }
}

impl Task<'_> {
    /// What an engine loads.
    pub fn to_job(&self) -> Job<'_> {
        let image = self.program.binary.image().expect("a Program has one");
        Job { image, arguments: &self.arguments, stack_bytes: self.stack_bytes }
    }
}
