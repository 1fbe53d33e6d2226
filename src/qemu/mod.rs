//! Starts QEMU, and makes sure that it ends.

mod log;
mod memory_file;
mod qmp;
mod stage;

pub use log::{LogDecoder, LogTable};
pub use memory_file::{MemoryFile, get_descriptor_path};
pub use qmp::QmpClient;
pub use stage::{add_boot_stage, add_fw_cfg_file};

use anyhow::{Context, Result};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

const PROGRAM: &str = "qemu-system-x86_64";

/// What a kernel writes to the exit device to say that all went well.
pub const SUCCESS_CODE: u32 = 0x10;

/// A running QEMU. It is killed when this is dropped, or when the thread that started it dies.
pub struct Qemu {
    /// The process.
    pub child: Child,
    messages: MemoryFile,
}

/// A q35 machine with no optional device, which stops at a triple fault.
pub fn command() -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(["-machine", "q35", "-nodefaults", "-no-reboot"]);
    command
}

/// The value that the kernel wrote to an `isa-debug-exit` device. QEMU's own failures also give status 1.
pub fn exit_code(status: ExitStatus) -> Option<u32> {
    status.code().filter(|&code| code > 1 && code % 2 == 1).map(|code| code as u32 >> 1)
}

impl Qemu {
    /// Starts `command`, and keeps its stderr.
    pub fn start(command: &mut Command) -> Result<Self> {
        let messages = MemoryFile::new()?;
        end_with_us(command);
        let child = command.stderr(messages.file().try_clone()?).spawn().with_context(|| {
            format!("cannot start {PROGRAM}; install QEMU (on Debian: apt install qemu-system-x86)")
        })?;
        Ok(Self { child, messages })
    }

    /// What QEMU has said on stderr.
    pub fn read_stderr(&self) -> String {
        let bytes = self.messages.read_contents().unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim_end().to_owned()
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Covers the ways to die that run no destructor, SIGKILL among them.
#[expect(unsafe_code)]
fn end_with_us(command: &mut Command) {
    let us = getpid();
    let ask = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // We may have died before the request was made.
        if getppid() == Some(us) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: between fork and exec, `ask` makes two system calls and neither allocates nor locks.
    unsafe { command.pre_exec(ask) };
}
