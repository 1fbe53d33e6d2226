//! The output of `stackmon check`.

use super::run::Report;
use crate::analysis::check::{CheckAnalysis, Compared, Difference, Verdict};
use crate::analysis::run::Outcome;
use crate::util::style::{Style, styled};
use crate::util::text::{Count, Plain};
use anyhow::Result;
use serde::Serialize;
use std::fmt::{self, Display};
use std::io::Write;

/// One program on both engines. The fields are the JSON of `stackmon check`.
#[derive(Serialize)]
#[allow(missing_docs, reason = "docs/commands.md describes the fields")]
pub struct Checked {
    pub program: String,
    pub agree: bool,
    pub verdict: Verdict,
    pub metal: Report,
    pub sim: Report,
    pub first_difference: Option<Difference>,
    pub compared: Option<Compared>,
}

impl Checked {
    /// The report on `analysis`.
    pub fn new(analysis: CheckAnalysis) -> Result<Self> {
        let program = analysis.sim.sim.task.program;
        let verdict = analysis.get_verdict();
        Ok(Self {
            program: program.name.clone(),
            agree: verdict == Verdict::Agree,
            verdict,
            metal: Report::from_metal(&analysis.metal, &program.binary, None)?,
            sim: Report::from_sim(analysis.sim),
            compared: analysis.comparison.clone().ok(),
            first_difference: analysis.comparison.err(),
        })
    }

    /// What metal's handler saw, with the figures that only the sim knows.
    pub fn joint_report(&self) -> Report {
        let mut report = self.sim.clone();
        (report.fault, report.walk) = (self.metal.fault.clone(), self.metal.walk.clone());
        report.registers = self.metal.registers;
        report
    }

    /// Why the verdict is not *agree*.
    pub fn explain_verdict(&self) -> Option<String> {
        if let Some(difference) = &self.first_difference {
            return Some(difference.to_string());
        }
        let engines = match [&self.metal, &self.sim].map(|run| run.outcome == Outcome::Timeout) {
            [false, false] => return None,
            [true, false] => "the run on metal",
            [false, true] => "the run in the sim",
            [true, true] => "both runs",
        };
        Some(format!("{engines} timed out, so no final state was compared; raise --timeout"))
    }
}

impl Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agree => styled(Style::Good, "agree").fmt(f),
            Self::Differ => styled(Style::Bad, "differ").fmt(f),
            Self::NotComparable => styled(Style::Bad, "not comparable").fmt(f),
        }
    }
}

impl Display for Compared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |value: usize| Count(value as u64);
        let mut equal = Vec::new();
        if self.final_state {
            let stack_bytes = Count(self.stack_bytes);
            equal.push(format!("outcome, output, registers, touched, {stack_bytes} stack bytes"));
        } else if self.output_bytes > 0 {
            equal.push(format!("the first {} bytes of output", count(self.output_bytes)));
        }
        if self.walked_frames + self.unwound_frames > 0 {
            equal.push(format!(
                "of {} frames, {} walked by rbp and {} unwound",
                count(self.live_frames),
                count(self.walked_frames),
                count(self.unwound_frames)
            ));
        }
        if let Some(steps) = self.lockstep_instructions {
            equal.push(format!("registers and stores after each of {} instructions", Count(steps)));
        }
        if equal.is_empty() {
            return f.write_str("nothing was compared");
        }
        write!(f, "equal: {}", equal.join("; "))?;
        match self.frames_incomparable_because {
            Some(reason) => write!(f, ". No frame was compared, since {reason}"),
            None => Ok(()),
        }
    }
}

/// Prints `checked` on stdout. If it `is_alone`, the only program, that includes the full report.
pub fn print_checked(checked: &Checked, is_alone: bool) -> Result<()> {
    let mut stdout = anstream::stdout();
    writeln!(
        stdout,
        "{}  {}: {}",
        checked.verdict,
        Plain(&checked.program),
        checked.sim.format_outcome()
    )?;
    if let Some(explanation) = checked.explain_verdict() {
        writeln!(stdout, "  {explanation}")?;
    }
    if let Some(compared) =
        checked.compared.as_ref().filter(|compared| is_alone || !compared.final_state)
    {
        writeln!(stdout, "  {}", styled(Style::Faint, compared))?;
    }
    if (is_alone || checked.sim.bound.is_some()) && checked.agree {
        write!(stdout, "\n{}", checked.joint_report())?;
    } else if !checked.sim.unserved.is_empty() {
        writeln!(stdout, "  {}", checked.sim.unserved)?;
    }
    Ok(())
}
