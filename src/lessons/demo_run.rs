//! One run of a demo, on both engines or in the sim alone.

use crate::analysis::capture::StackCapturer;
use crate::analysis::run::{Scope, analyse_run};
use crate::report::check::Checked;
use crate::report::run::Report;
use crate::runner::sim::Sim;
use crate::runner::{Pipes, Task};
use anyhow::Result;

pub struct DemoRun {
    /// The sim's figures, with what the kernel's handler saw if the kernel ran it too.
    pub report: Report,
    /// `None` without the kernel.
    pub verdict: Option<String>,
    pub difference: Option<String>,
    pub json: String,
}

impl DemoRun {
    pub fn new(capturer: &mut StackCapturer, task: &Task) -> Result<Self> {
        let mut sim = Sim::new(task, Pipes::default())?;
        if let Some(checker) = capturer.checker() {
            let checked = Checked::new(checker.check(&mut sim, None)?)?;
            return Ok(Self {
                report: checked.joint_report(),
                verdict: Some(checked.verdict.to_string()),
                difference: checked.explain_verdict(),
                json: serde_json::to_string(&checked)?,
            });
        }
        let report = Report::from_sim(analyse_run(&mut sim, Scope::Main)?);
        Ok(Self { json: serde_json::to_string(&report)?, report, verdict: None, difference: None })
    }
}
