//! Diagnoses a user's kernel, from the monitor's records or from a paused machine.

mod fatal;
mod finding;
mod frames;
#[cfg(feature = "metal")]
pub mod live;
mod nesting;
mod recorded;

pub use fatal::Fatal;
pub use finding::{Finding, Stack, Verdict};
