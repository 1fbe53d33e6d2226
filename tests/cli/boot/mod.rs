//! `stackmon boot` and `stackmon decode`, on real kernels in QEMU.

mod adoption;
mod catching;
mod costs;
mod decode;
mod environment;
mod harness;
mod host_state;
mod interruptions;
mod nesting;
mod other_bootloader;
mod running;
mod snapshots;
mod stock;
pub mod support;
mod walking;
