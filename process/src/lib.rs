//! The Linux process model: the address map, the initial stack, the CPU model and the system calls.
//!
//! The kernel and the sim both run programs through this crate, so they start from the same memory
//! contents and get the same system call results. It needs neither std nor a heap, and depends on
//! no stackmon crate but the monitor.

#![no_std]
#![deny(missing_docs)]

pub mod cpu;
mod initial_stack;
mod job;
pub mod layout;
mod mappings;
mod memory;
mod process;
mod streams;
mod syscalls;
mod termination;

pub use initial_stack::ENVIRONMENT;
pub use job::{Executable, Image, Job, MAX_SEGMENTS, ProgramHeaders, Segment};
pub use layout::Layout;
pub use memory::{Memory, Protection};
pub use process::{LoadError, Process};
pub use streams::{Input, MAX_STREAM_BYTES, Replay, Stream, Streams};
pub use syscalls::{Convention, Effect, UnsupportedSyscall};
pub use termination::{Signal, Termination, UnsupportedOperation};
