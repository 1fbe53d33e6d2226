//! The result of `run --on metal`: metal's report, and apart from it that of the sim, which runs
//! every program first and sees defects that a fault handler cannot.

use super::Report;
use crate::analysis::run::Outcome;
use serde::Serialize;
use std::fmt::{self, Display};

/// Serialises as metal's report, with the sim's under the key `sim`.
#[derive(Serialize)]
pub struct ReportPair<'a> {
    /// What metal alone found.
    #[serde(flatten)]
    pub metal: &'a Report,
    /// What the sim alone found.
    pub sim: &'a Report,
}

impl ReportPair<'_> {
    fn has_different_endings(&self) -> bool {
        let Self { metal, sim } = self;
        // Each engine's timeout expires at another instruction, so their output may differ.
        let both_timed_out = [metal.outcome, sim.outcome] == [Outcome::Timeout; 2];
        !both_timed_out
            && (metal.outcome, metal.exit_code, &metal.stdout)
                != (sim.outcome, sim.exit_code, &sim.stdout)
    }
}

impl Display for ReportPair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { metal, sim } = self;
        if !sim.get_findings().is_empty() || sim.has_silent_overflow() || sim.exceeds_bound() {
            write!(f, "In the sim, which sees every write:\n{sim}\nOn metal:\n{metal}")?;
        } else {
            write!(f, "{metal}")?;
            for note in sim.get_sim_only_notes() {
                writeln!(f, "\n  From the sim: {note}")?;
            }
        }
        if self.has_different_endings() {
            writeln!(
                f,
                "\n  It ended otherwise in the sim ({}); `stackmon check` shows the first difference.",
                sim.format_outcome()
            )?;
        }
        Ok(())
    }
}
