//! Why a run stops or fails.

use crate::WatchHit;
use stackmon_process::{LoadError, Termination};

/// Why [`Machine::run`](crate::Machine::run) or [`step`](crate::Machine::step) returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The program has ended. Further runs return the same value.
    Ended(Termination),
    /// The instruction budget is exhausted.
    Budget,
    /// The next instruction has a breakpoint.
    Breakpoint,
    /// The last instruction accessed watched memory.
    Watchpoint(WatchHit),
}

/// A failure of the sim. A fault of the guest program is a [`Stop`] instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The program cannot be loaded.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The host refused to reserve the guest's address space.
    #[error("cannot reserve 4 GiB of address space for the program ({0}); raise `ulimit -v`")]
    Reserve(std::io::Error),
    /// The program reached an instruction that the sim does not implement. It was not executed.
    #[error("the instruction `{text}` at {address:#x} is not supported")]
    Unsupported {
        /// The instruction's address.
        address: u64,
        /// The instruction in Intel syntax.
        text: String,
        /// The instruction's extension, such as `AVX2`, if it is not part of baseline x86-64.
        feature: Option<String>,
    },
}
