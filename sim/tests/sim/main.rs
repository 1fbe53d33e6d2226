//! Compares the sim with the host CPU, native runs and computed values. Needs x86-64 Linux and gcc.

mod control;
mod faults;
mod oracle;
mod peak;
mod programs;
mod shadow_stack;
mod support;
mod tiers;
