//! The `stackmon` command. It compiles programs, drives QEMU and the sim, analyses the results
//! and renders them. It may use every other crate, and it alone prints or starts processes.
//!
//! Each module is a layer, and may use only the layers that are declared after it.
//! `tests/cli/layers.rs` enforces that, and docs/architecture.md describes the layers.

pub mod commands;

pub mod lessons;

pub mod gdb_server;

pub mod report;

pub mod analysis;

pub mod runner;

#[cfg(feature = "metal")]
pub mod qemu;

pub mod backtrace;

pub mod util;
