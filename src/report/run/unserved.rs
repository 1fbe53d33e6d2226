//! System calls that failed here and might work on Linux, after which a run may take another path.

use crate::runner::sim::Sim;
use crate::util::size::Size;
use anyhow::Result;
use serde::Serialize;
use stackmon_process::{Convention, UnsupportedSyscall};
use std::fmt::{self, Display};
use std::io::Write;

/// The unserved system calls of one run. It prints as a note that names them.
#[derive(Clone, Debug, Serialize)]
pub struct UnservedCalls(Vec<UnservedCall>);

#[derive(Clone, Debug, Serialize)]
struct UnservedCall {
    /// Its name, or else its number.
    name: String,
    /// What it returned.
    errno: u16,
    /// If it set the stack limit, the `--stack` with which it would have succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    required_stack_bytes: Option<u64>,
}

impl UnservedCalls {
    /// Names `calls`.
    pub fn new(calls: &[UnsupportedSyscall]) -> Self {
        Self(calls.iter().map(UnservedCall::new).collect())
    }

    /// Whether every system call was served.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The largest stack limit that the program tried to set.
    pub fn get_required_stack_bytes(&self) -> Option<u64> {
        self.0.iter().filter_map(|call| call.required_stack_bytes).max()
    }

    /// "openat (errno 2), socket (errno 38)".
    pub fn format_list(&self) -> String {
        let calls = self.0.iter().map(|call| format!("{} (errno {})", call.name, call.errno));
        calls.collect::<Vec<_>>().join(", ")
    }
}

impl UnservedCall {
    fn new(
        &UnsupportedSyscall { convention, number, errno, required_stack_bytes }: &UnsupportedSyscall,
    ) -> Self {
        let name = match convention {
            Convention::Syscall => syscall_numbers::x86_64::sys_call_name(number as _),
            Convention::Int80 => syscall_numbers::x86::sys_call_name(number as _),
        };
        Self {
            name: name.map_or_else(|| format!("number {number}"), str::to_owned),
            errno,
            required_stack_bytes,
        }
    }
}

impl Display for UnservedCalls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Linux's numbers, whatever the host is.
        const ENOENT: u16 = 2;
        const ENOSYS: u16 = 38;
        write!(
            f,
            "These system calls failed here, and might work on Linux: {}.",
            self.format_list()
        )?;
        if self.0.iter().any(|call| matches!(call.errno, ENOENT | ENOSYS)) {
            f.write_str(" Programs get no files, network or threads.")?;
        }
        match self.get_required_stack_bytes().map(Size) {
            Some(size) => write!(
                f,
                "\n  The program set its stack limit with setrlimit, but the stack's size is fixed at \
                 the start here. Run it with --stack {}.",
                size.to_string().replace([' ', ','], "")
            ),
            None => Ok(()),
        }
    }
}

/// Names on stderr the system calls that `sim` has not served so far, if there are any.
pub fn print_unserved_calls(sim: &Sim) -> Result<()> {
    let calls = UnservedCalls::new(sim.machine.process().unsupported_syscalls());
    if !calls.is_empty() {
        writeln!(std::io::stderr(), "{calls}")?;
    }
    Ok(())
}
