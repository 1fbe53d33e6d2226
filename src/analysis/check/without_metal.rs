//! The `Checker` of a build without QEMU. It has no values, so callers need no `cfg`.

use super::CheckAnalysis;
use crate::analysis::layout::TracePosition;
use crate::runner::sim::Sim;
use crate::runner::{MetalRun, Snapshot};
use anyhow::{Result, bail};
use indicatif::ProgressBar;
use stackmon_process::Termination;

pub enum Checker {}

impl Checker {
    pub fn start() -> Result<Self> {
        bail!("this build cannot drive QEMU; on Linux, install it without --no-default-features")
    }

    pub fn check<'a>(
        &mut self,
        _: &'a mut Sim,
        _: Option<&ProgressBar>,
    ) -> Result<CheckAnalysis<'a>> {
        match *self {}
    }

    pub fn repeat_run(self, _: &Sim, _: Termination) -> Result<MetalRun> {
        match self {}
    }

    pub fn capture_snapshot(&mut self, _: &Sim, _: TracePosition) -> Result<Snapshot> {
        match *self {}
    }
}
