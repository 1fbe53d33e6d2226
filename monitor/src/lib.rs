//! Stack overflow reports for x86-64 kernels. It needs neither std nor a heap, and depends on no other
//! stackmon crate.
//!
//! | To | Use |
//! |---|---|
//! | Start on `bootloader` 0.11 | `entry_point!`, with the feature `bootloader_api` |
//! | Start on another bootloader, or on a second CPU | [`set_fault_stack`], then [`load_tables`] |
//! | Keep your own GDT and IDT | [`add_handlers`] |
//! | Make or register a stack | [`static_stack!`], [`Stack`] |
//! | Measure stack usage | [`print_stacks`], [`stacks`] |
//! | Get a backtrace | [`report_panic`], [`print_backtrace`], [`Report::here`] |
//! | Recover from a fault | [`Stack::measure`], [`catch`] |
//! | Run tests in the kernel | [`tests!`], [`run_tests`] |
//! | Redirect reports | [`set_output`], [`set_fatal_hook`], the feature `defmt` |
//!
//! Those need an x86-64 target. [`walk`], [`Chain`], [`Folder`], [`diagnose`] and [`record`] access
//! no hardware, and work on any host.

#![no_std]
#![deny(missing_docs)]

mod backtrace;
mod chain;
mod cpu;
mod diagnosis;
mod fold;
mod interrupt;
#[cfg(feature = "defmt")]
mod log;
#[cfg(target_arch = "x86_64")]
mod machine;
pub mod record;
mod report;
#[cfg(target_arch = "x86_64")]
mod test_filter;
mod text;
mod usage;
mod walk;

pub use backtrace::{Backtrace, FrameRun};
pub use chain::{Chain, FrameLink, Stop};
pub use cpu::{Exception, Fault, Registers, Width};
pub use diagnosis::{Diagnosis, Extent, diagnose};
pub use fold::Folder;
pub use interrupt::InterruptFrame;
#[cfg(target_arch = "x86_64")]
pub use machine::*;
pub use report::{CaughtException, Cause, Excerpt, Report};
pub use usage::{PAINT, StackName, Usage, touched_bytes};
pub use walk::{Frame, FrameState, Memory, walk};

#[cfg(all(doctest, feature = "bootloader_api"))]
#[doc = include_str!("../README.md")]
struct Readme;
