//! Compares a run on metal with the same run in the sim.

#[cfg_attr(not(feature = "metal"), path = "without_metal.rs")]
mod checker;
mod compare;
mod difference;
mod frames;
#[cfg(feature = "metal")]
pub mod lockstep;

pub use checker::Checker;
pub use compare::{Compared, ExpectedState, compare};
pub use difference::Difference;

use super::run::SimAnalysis;
use crate::runner::MetalRun;
use serde::Serialize;

/// One program on both engines.
pub struct CheckAnalysis<'a> {
    /// The run in the sim.
    pub sim: SimAnalysis<'a>,
    /// The run on metal.
    pub metal: MetalRun,
    /// What is equal, or the first difference.
    pub comparison: Result<Compared, Difference>,
}

/// The result of comparing the two engines on one program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Both runs reached their end, and all that was compared is equal.
    Agree,
    /// A value differs.
    Differ,
    /// A run timed out, or a value differs after an instruction whose result depends on the CPU.
    NotComparable,
}

impl CheckAnalysis<'_> {
    /// Classifies `comparison`.
    pub fn get_verdict(&self) -> Verdict {
        match &self.comparison {
            Ok(Compared { final_state: true, .. }) => Verdict::Agree,
            Err(Difference { not_comparable_after: None, .. }) => Verdict::Differ,
            _ => Verdict::NotComparable,
        }
    }
}
