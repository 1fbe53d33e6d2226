//! `stackmon debug`.

use super::Status;
use super::options::{BuildOptions, LaunchOptions};
use crate::gdb_server::{GdbListener, Session, commands_to_main, files_for_gdb, serve};
use crate::report::run::print_unserved_calls;
use crate::runner::Pipes;
use crate::runner::program::Program;
use crate::runner::sim::Sim;
use crate::util::scratch::{Foreground, TempDirectory};
use anyhow::{Result, anyhow, bail};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

/// Open gdb on the program, running in the sim
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon debug demo:nested
  stackmon debug tree.c --stack 64K --batch --ex continue --ex 'backtrace 5'
  stackmon debug ./static-program --listen 1234

In gdb, `monitor frames` draws the stack byte by byte, and `monitor peak` gives its depth so far.
A `continue` that outlasts --timeout stops with SIGXCPU, and can be continued.")]
pub struct Options {
    /// Source files (.c, .cpp, .s, .S, .rs), a static ELF, or demo:NAME
    #[arg(required = true)]
    program: Vec<PathBuf>,
    /// A command for gdb to run once it has reached `main`; may be repeated
    #[arg(long, value_name = "COMMAND")]
    ex: Vec<String>,
    /// Leave gdb after those commands
    #[arg(long)]
    batch: bool,
    /// The gdb to start
    #[arg(long, value_name = "FILE", default_value = "gdb")]
    gdb: PathBuf,
    /// Start no gdb, and wait for one on this port of 127.0.0.1 (0 picks a free one), which any
    /// user of this machine can connect to
    #[arg(long, value_name = "PORT", conflicts_with_all = ["ex", "batch", "gdb"])]
    listen: Option<u16>,
    #[command(flatten)]
    build: BuildOptions,
    #[command(flatten)]
    launch: LaunchOptions,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    let launch = options.launch.to_launch();
    let program = Program::obtain(&options.program, &options.build.to_build())?;
    let task = launch.task(&program);
    let pipes = Pipes::replaying(&launch.read_input()?).passing_output_on();
    let mut session = Session::new(Sim::new(&task, pipes)?);

    let directory = TempDirectory::new()?;
    let listener = match options.listen {
        Some(port) => GdbListener::on_loopback(port)?,
        None if cfg!(unix) => GdbListener::in_directory(directory.path())?,
        // Elsewhere gdb knows no such sockets.
        None => GdbListener::on_loopback(0)?,
    };
    let mut arguments = files_for_gdb(&program, directory.path())?;
    let target = format!("target extended-remote {}", listener.address);
    arguments.extend(["-ex".to_owned(), target]);

    if options.listen.is_some() {
        let command = shlex::try_join(arguments.iter().map(String::as_str))?;
        writeln!(std::io::stderr(), "waiting for: gdb {command}")?;
        serve(&mut session, listener.accept()?)?;
        print_unserved_calls(&session.sim)?;
        return Ok(get_status(&session));
    }

    let mut command = Command::new(&options.gdb);
    command.arg("-q").args(options.batch.then_some("-batch")).args(arguments);
    let commands = commands_to_main(&program).into_iter().chain(options.ex.iter().cloned());
    command.args(commands.flat_map(|command| ["-ex".to_owned(), command]));
    let mut gdb = Foreground::start(&mut command).map_err(|error| {
        anyhow!(
            "`{}` did not start ({error}); install gdb (on Debian: apt install gdb), or name one \
             with --gdb",
            options.gdb.display()
        )
    })?;
    serve(&mut session, listener.accept_from(&mut gdb.child)?)?;
    let status = gdb.child.wait()?;
    print_unserved_calls(&session.sim)?;
    if !status.success() {
        bail!("gdb failed ({status}); its own message is above");
    }
    Ok(get_status(&session))
}

fn get_status(session: &Session) -> Status {
    if session.has_failed { Status::Failed } else { Status::Fine }
}
