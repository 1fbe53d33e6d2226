//! Serves a program in the sim to gdb, over the remote serial protocol.

mod breakpoints;
mod listener;
mod registers;
mod server;
mod session;
mod target;

pub use listener::GdbListener;
pub use server::serve;
pub use session::Session;

use crate::runner::program::Program;
use anyhow::{Context, Result};
use std::fs;
use std::path::Path;

/// Writes what gdb reads from disk, and gives the arguments that lead it there.
pub fn files_for_gdb(program: &Program, directory: &Path) -> Result<Vec<String>> {
    let write = |name: &Path, contents: &[u8]| {
        let path = directory.join(name);
        fs::create_dir_all(path.parent().unwrap_or(directory))
            .and_then(|()| fs::write(&path, contents))
            .context("cannot write gdb's files; free some space, or set TMPDIR")
            .map(|()| path.display().to_string())
    };
    let mut arguments = vec![write("program".as_ref(), program.binary.file())?];
    if let Some(demo) = program.demo {
        write(&demo.get_path(), demo.source.as_bytes())?;
        arguments.push(format!("--directory={}", directory.display()));
    }
    // There are no shared libraries, and no files to fetch from the target.
    arguments.extend(["-iex", "set sysroot"].map(str::to_owned));
    Ok(arguments)
}

/// The gdb commands that run `program` to the end of the prologue of `main`.
pub fn commands_to_main(program: &Program) -> Vec<String> {
    let binary = &program.binary;
    let body = binary.main_function().map(|main| binary.body_of(main));
    let stop = body.filter(|&body| body != binary.entry());
    stop.map_or(Vec::new(), |body| vec![format!("tbreak *{body:#x}"), "continue".to_owned()])
}
