//! The reasons for which a run terminates.

use core::fmt;
use serde::{Deserialize, Serialize};
use stackmon::{Exception, Fault};

/// Why a program terminated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Termination {
    /// The program exited with this status.
    Exit(u8),
    /// The program sent itself a fatal signal, as `abort` does.
    Signal(Signal),
    /// An instruction raised a CPU exception.
    Fault(Fault),
    /// The run exceeded its timeout.
    Timeout,
    /// The program requested an unsupported operation, so the run's result is not meaningful.
    Unsupported(UnsupportedOperation),
}

/// An unsupported request that no errno can represent correctly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum UnsupportedOperation {
    /// The program read or wrote more than [`MAX_STREAM_BYTES`](crate::MAX_STREAM_BYTES).
    #[error(
        "the program read or wrote more than the limit of {} MiB; give it less input or make it print less",
        crate::MAX_STREAM_BYTES >> 20
    )]
    StreamLimit,
    /// The program raised a signal for which it had installed a handler.
    #[error(
        "the program raised {0} to run its own handler, and signals are not delivered; call the handler directly"
    )]
    SignalHandler(Signal),
    /// The program tried to start a thread or a process.
    #[error(
        "the program starts a thread or a process, and only one thread can run; call the thread's function directly"
    )]
    Thread,
}

/// A Linux signal number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal(pub u8);

impl Signal {
    /// The signal that Linux sends to a program that raises `exception`.
    pub fn for_exception(exception: Exception) -> Self {
        const SIGILL: u8 = 4;
        const SIGTRAP: u8 = 5;
        const SIGBUS: u8 = 7;
        const SIGFPE: u8 = 8;
        const SIGSEGV: u8 = 11;
        Self(match exception {
            Exception::INVALID_OPCODE => SIGILL,
            Exception::DEBUG | Exception::BREAKPOINT => SIGTRAP,
            Exception::STACK_SEGMENT => SIGBUS,
            Exception::DIVIDE_ERROR
            | Exception::X87_FLOATING_POINT
            | Exception::SIMD_FLOATING_POINT => SIGFPE,
            _ => SIGSEGV,
        })
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 15] = [
            "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV",
            "USR2", "PIPE", "ALRM", "TERM",
        ];
        match NAMES.get(usize::from(self.0).wrapping_sub(1)) {
            Some(name) => write!(f, "SIG{name}"),
            None => write!(f, "signal {}", self.0),
        }
    }
}
