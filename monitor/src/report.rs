//! The data model of a report.

use crate::{Backtrace, Diagnosis, Exception, Fault, Registers, Usage, Width};
use serde::{Deserialize, Serialize};

/// The state of one CPU at a fault, at a panic or on request.
///
/// It prints as text through `Display`, as defmt with that feature, and for the `stackmon` command
/// as a [`Record`](crate::record::Record).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The event that caused the report.
    pub cause: Cause,
    /// The stack that `cause` concerns or, if there is none, the stack in use.
    pub stack: Option<Usage>,
    /// The mode that the code ran in.
    pub width: Width,
    /// After a double fault, the CPU manuals leave rip undefined.
    pub registers: Registers,
    /// The rbp walk from `registers`.
    pub backtrace: Backtrace,
    /// The innermost words of the stack. The host uses them to unwind frames that have no frame
    /// pointer.
    pub excerpt: Excerpt,
}

/// The event that caused a [`Report`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Cause {
    /// The CPU raised an exception.
    Fault(CaughtException),
    /// A stack without a guard has overwritten its canary.
    Canary,
    /// The kernel panicked.
    Panic,
    /// The kernel requested a backtrace.
    Request,
}

/// An exception and the data that its handler collected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct CaughtException {
    /// The first fault. It is a double fault only if no handler of the monitor received the fault
    /// before it.
    pub fault: Fault,
    /// The first fault's error code, or 0 if it has none.
    pub error_code: u64,
    /// The exception whose handler made the report.
    pub handler: Exception,
    /// How the fault relates to [`Report::stack`].
    pub diagnosis: Diagnosis,
}

/// A copy of up to 1 KiB of a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excerpt {
    /// The address of the first word.
    pub address: u64,
    /// The words, from low addresses to high.
    pub words: heapless::Vec<u64, 128>,
}

impl Excerpt {
    /// The word that was at `address`, if it was copied.
    pub fn read_word(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.address).filter(|offset| offset.is_multiple_of(8))?;
        self.words.get(usize::try_from(offset / 8).ok()?).copied()
    }
}

impl Report {
    /// The exception, if one was the cause.
    pub const fn caught(&self) -> Option<CaughtException> {
        match self.cause {
            Cause::Fault(caught) => Some(caught),
            _ => None,
        }
    }

    /// Whether [`stack`](Self::stack) overflowed.
    pub const fn is_overflow(&self) -> bool {
        matches!(
            self.cause,
            Cause::Canary | Cause::Fault(CaughtException { diagnosis: Diagnosis::Overflow, .. })
        )
    }
}
