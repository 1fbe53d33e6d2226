//! The kernel runs Linux programs in ring 0, each on a monitored stack. This library defines the
//! protocol between the kernel and the host; the kernel itself is in `image/`. It uses `process`
//! and the monitor's public API, and never the sim.
//!
//! The host writes a [`Request`] into shared RAM and sends [`Command::Run`] on the serial port. The
//! kernel writes a [`Reply`] and sends [`Notification::Done`]. The program's memory then stays
//! unchanged until the next request, so that the host can read it.

#![no_std]
#![deny(missing_docs)]

pub mod map;

use serde::{Deserialize, Serialize};
use stackmon::{Backtrace, CaughtException, Registers};
use stackmon_process::{Input, Job, Termination, UnsupportedSyscall};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The I/O port of the defmt log: QEMU's debug console.
pub const LOG_PORT: u16 = 0xe9;

/// One program to run.
#[derive(Serialize, Deserialize)]
pub struct Request<'a> {
    /// The program.
    #[serde(borrow)]
    pub job: Job<'a>,
    /// The program's standard input.
    pub input: Input<'a>,
    /// How to run it.
    pub mode: Mode,
}

/// How the kernel runs a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// At full speed, until it terminates.
    Continuous,
    /// With the trap flag set, one [`Batch`] at a time.
    Lockstep,
    /// Until the instruction at `address` has been reached `hit_count` times.
    Until {
        /// The breakpoint address.
        address: u64,
        /// Counted from 1.
        hit_count: u64,
    },
}

/// The result of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    /// `None` if the program stopped at the breakpoint of [`Mode::Until`].
    pub termination: Option<Termination>,
    /// The exception, if the run ended in a fault.
    pub caught: Option<CaughtException>,
    /// The final registers.
    pub registers: Registers,
    /// The monitor's rbp walk from `registers`.
    pub backtrace: Backtrace,
    /// The depth of the deepest byte that differs from the paint.
    pub touched_bytes: u64,
    /// The end of the stack's mapping, above the arguments.
    pub stack_end: u64,
    /// The number of bytes written to [`map::STDOUT`] and to [`map::STDERR`].
    pub output_bytes: [u64; 2],
    /// The failed system calls that might have succeeded on Linux.
    pub unsupported_syscalls:
        heapless::Vec<UnsupportedSyscall, { UnsupportedSyscall::MAX_RECORDED }>,
}

/// The steps of a lockstep run that the host requests in one round trip.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Batch {
    /// From the host: the number of steps to execute.
    pub requested_count: u64,
    /// From the kernel: the number of steps executed, which is smaller if the program terminated.
    pub completed_count: u64,
    /// From the host: the state to save after each step.
    pub watches: [StepWatch; Batch::MAX_STEPS],
    /// From the kernel: the state after each step.
    pub steps: [Step; Batch::MAX_STEPS],
}

impl Batch {
    /// Large enough to amortise the round trip, and small enough to fit in the host's cache.
    pub const MAX_STEPS: usize = 2048;
}

/// The state, besides the integer registers, that one instruction can change.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct StepWatch {
    /// The address that the instruction stores to, or 0.
    pub store_address: u32,
    /// 1 if the instruction uses the x87 or SSE registers. Saving those takes longer than the step
    /// itself.
    pub uses_vector_registers: u32,
}

/// The state after one instruction.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(16))]
pub struct Step {
    /// The x87 and SSE registers, if [`StepWatch::uses_vector_registers`] is set.
    pub fxsave_area: [u8; 512],
    /// As in [`Registers`].
    pub general: [u64; 16],
    /// The next instruction.
    pub rip: u64,
    /// The flags.
    pub rflags: u64,
    /// The bytes at [`StepWatch::store_address`].
    pub memory: [u8; 16],
}

/// A byte from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Command {
    /// Run the [`Request`].
    Run = b'r',
    /// Execute the steps of the [`Batch`].
    Step = b's',
    /// Terminate the program with a timeout. Ignored if the program has already terminated.
    Stop = b'x',
    /// Exit QEMU with an [`ExitCode`].
    Quit = b'q',
}

impl Command {
    /// Decodes `byte`.
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Run, Self::Step, Self::Stop, Self::Quit]
            .into_iter()
            .find(|&variant| variant as u8 == byte)
    }
}

/// A byte to the host. The values are not ASCII, because the monitor may print text on the same
/// port when the kernel crashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Notification {
    /// The kernel has booted, or has executed all requested steps.
    Waiting = 0xf8,
    /// The [`Reply`] has been written.
    Done = 0xf9,
}

impl Notification {
    /// Decodes `byte`.
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Waiting, Self::Done].into_iter().find(|&variant| variant as u8 == byte)
    }
}

/// The value that the kernel writes to QEMU's exit device. It tells how the last program
/// terminated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ExitCode {
    /// The program did not fault.
    Clean = 0x10,
    /// The kernel itself failed.
    Panic = 0x11,
    /// The program overflowed its stack.
    Overflow = 0x12,
    /// The program raised another fault.
    Fault = 0x13,
}
