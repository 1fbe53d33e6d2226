//! Tests of the `stackmon` command, run as a user runs it. One binary, because linking is slow.

mod backtraces;
mod bad_input;
#[cfg(feature = "metal")]
mod boot;
mod bound;
mod cases;
mod check;
mod common;
mod compare;
mod corruption;
mod damaged;
mod debug;
mod demos;
mod diagnosis;
mod docs;
mod frames;
mod gates;
mod hosts;
mod layers;
mod lessons;
mod metal;
mod native;
mod overflow;
mod processes;
mod snapshots;
mod variables;
mod view;
