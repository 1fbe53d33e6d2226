//! Finds out what a run, a kernel or a binary means. It may run and replay the sim, and prints nothing.

pub mod bound;
pub mod capture;
pub mod check;
pub mod comparison;
pub mod corruption;
pub mod kernel;
pub mod layout;
pub mod run;
pub mod window;
