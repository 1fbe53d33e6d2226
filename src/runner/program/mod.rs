//! From what the user typed as PROGRAM to an ELF file.

mod compile;
pub mod demos;
mod driver;
mod parallel_build;
mod source;

pub use compile::Build;
pub use parallel_build::build_ahead;

use crate::util::file::{read_at_most, read_file};
use anyhow::{Context, Result, bail};
use demos::Demo;
use source::Source;
use stackmon_binary::Binary;
use std::path::{Path, PathBuf};

/// The largest source file that is shown.
const MAX_SOURCE_BYTES: u64 = 2 << 20;

/// A linked file, read or just built.
pub struct Elf {
    /// What the user called it.
    pub name: String,
    /// Its contents.
    pub bytes: Vec<u8>,
    /// The demo that it was built from.
    pub demo: Option<&'static Demo>,
}

/// A static program, at the address where the engines run it.
pub struct Program {
    /// What the user called it.
    pub name: String,
    /// Its code and what is known about it.
    pub binary: Binary,
    /// The demo that it was built from.
    pub demo: Option<&'static Demo>,
}

impl Elf {
    /// Reads one ELF file, or builds one from sources or from `demo:NAME`.
    pub fn obtain(paths: &[PathBuf], build: &Build) -> Result<Self> {
        let [first, rest @ ..] = paths else { bail!("give a program") };
        let name = first.display().to_string();
        if let Some(demo_name) = name.strip_prefix("demo:").filter(|_| rest.is_empty()) {
            let demo = demos::find_demo(demo_name)?;
            let bytes = build.with_defaults(demo.flags).compile(&[Source::from_demo(demo)?])?;
            return Ok(Self { name, bytes, demo: Some(demo) });
        }
        let bytes = if rest.is_empty() && !Source::has_source_extension(first) {
            build.refuse_for_linked_file().with_context(|| name.clone())?;
            read_file(first)?
        } else {
            let sources: Result<Vec<_>> = paths.iter().map(|path| Source::read(path)).collect();
            build.compile(&sources?)?
        };
        Ok(Self { name, bytes, demo: None })
    }

    /// The file as a program that can be run.
    pub fn into_program(self) -> Result<Program> {
        let binary = Binary::parse_program(self.bytes)
            .with_context(|| format!("cannot run {}", self.name))?;
        Ok(Program { name: self.name, binary, demo: self.demo })
    }
}

impl Program {
    /// Reads or builds a program that can be run.
    pub fn obtain(paths: &[PathBuf], build: &Build) -> Result<Self> {
        Elf::obtain(paths, build)?.into_program()
    }

    /// The text of a source file, by the path that the debug information gives.
    pub fn source_text(&self, file: &str) -> Option<String> {
        match self.demo.filter(|demo| Path::new(file).ends_with(demo.file_name())) {
            Some(demo) => Some(demo.source.to_owned()),
            None => {
                // The path is the file's claim, and opening a pipe would wait for ever.
                let path = Some(Path::new(file)).filter(|path| path.is_file())?;
                Some(
                    String::from_utf8_lossy(&read_at_most(path, MAX_SOURCE_BYTES).ok()?)
                        .into_owned(),
                )
            }
        }
    }
}
