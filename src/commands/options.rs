//! Options that several commands share, and their conversion to the runner's types.

use crate::runner::program::Build;
use crate::runner::{Engine, Launch};
use crate::util::size::{Size, parse_seconds};
use stackmon_process::Layout;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// As on Linux.
const DEFAULT_STACK: Size = Size(8 << 20);

/// The value of `--on`.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum EngineOption {
    /// The emulator, which also knows every call and the exact peak
    #[default]
    Sim,
    /// A real guarded stack under our kernel, in QEMU
    #[cfg_attr(not(feature = "metal"), value(skip))]
    Metal,
}

/// How sources become a program.
#[derive(clap::Args)]
#[command(next_help_heading = "Building sources")]
pub struct BuildOptions {
    /// Optimisation level [default: 0]
    #[arg(short = 'O', value_name = "LEVEL", overrides_with = "level",
          value_parser = ["0", "1", "2", "3", "s", "z", "g", "fast"])]
    level: Option<String>,
    /// Build 32-bit or 64-bit code, as in -m32 [default: 64]
    #[arg(short = 'm', value_name = "BITS", overrides_with = "bits", value_parser = ["32", "64"])]
    bits: Option<String>,
    /// The C compiler, which also builds C++ and assembly [default: $CC, else cc; zig cc on hosts
    /// other than x86-64 Linux]
    #[arg(long, value_name = "COMMAND")]
    cc: Option<String>,
    /// More flags for the compiler, or for rustc
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    cflags: Vec<String>,
}

/// How a program is started.
#[derive(clap::Args)]
#[command(next_help_heading = "Running")]
pub struct LaunchOptions {
    /// The stack's size, such as 4096, 64K or 0x4000
    #[arg(long, value_name = "SIZE", default_value_t = DEFAULT_STACK, value_parser = parse_stack)]
    stack: Size,
    /// End a run that takes longer
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = parse_seconds)]
    timeout: Duration,
    /// A file for the program to read as its input
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// The program's own arguments
    #[arg(last = true, value_name = "ARG")]
    arguments: Vec<OsString>,
}

impl From<EngineOption> for Engine {
    fn from(option: EngineOption) -> Self {
        match option {
            EngineOption::Sim => Self::Sim,
            EngineOption::Metal => Self::Metal,
        }
    }
}

impl BuildOptions {
    pub fn to_build(&self) -> Build {
        Build {
            level: self.level.clone(),
            bits: self.bits.clone(),
            cc: self.cc.clone(),
            cflags: self.cflags.clone(),
            defaults: "",
        }
    }
}

impl LaunchOptions {
    pub fn to_launch(&self) -> Launch {
        Launch {
            stack: self.stack,
            timeout: self.timeout,
            stdin: self.stdin.clone(),
            arguments: self.arguments.clone(),
        }
    }
}

fn parse_stack(text: &str) -> Result<Size, String> {
    let size: Size = text.parse()?;
    Layout::new(size.0).map(|_| size).map_err(|error| error.to_string())
}
