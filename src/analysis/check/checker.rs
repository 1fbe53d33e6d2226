//! Runs one program after another on both engines, with one boot.

use super::compare::{Compared, ExpectedState, as_on_a_real_cpu, compare};
use super::lockstep::lockstep;
use super::{CheckAnalysis, Difference};
use crate::analysis::layout::TracePosition;
use crate::analysis::run::{Scope, analyse_run};
use crate::backtrace::describe_address;
use crate::runner::metal::{Metal, refuse_unfit};
use crate::runner::program::Program;
use crate::runner::sim::Sim;
use crate::runner::{MetalRun, Snapshot};
use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use stackmon_process::Termination;
use stackmon_sim::Stop;

/// Both engines.
pub struct Checker {
    /// `None` after the kernel has failed, until the next program needs it.
    metal: Option<Metal>,
}

impl Checker {
    /// Begins to boot.
    pub fn start() -> Result<Self> {
        Ok(Self { metal: Some(Metal::start()?) })
    }

    /// Runs `sim` to its end, repeats the run on metal, and compares the two. With `stepping`, which
    /// shows its progress, it also compares them after every instruction.
    pub fn check<'a>(
        &mut self,
        sim: &'a mut Sim,
        stepping: Option<&ProgressBar>,
    ) -> Result<CheckAnalysis<'a>> {
        let analysis = analyse_run(sim, Scope::Main)?;
        let sim = analysis.sim;
        let end = analysis.run.end;
        let Program { name, binary, .. } = sim.task.program;
        refuse_unfit(sim, end)?;
        let on_metal = self.on_metal(name, |metal| metal.repeat_run(sim, end))?;

        let frames_incomparable_because = if analysis.has_switched_stacks {
            Some("the program switched stacks")
        } else if !analysis.findings.is_empty() {
            Some("the program overwrote a frame")
        } else {
            None
        };
        let expected = ExpectedState {
            frames_incomparable_because,
            ..ExpectedState::from_sim(sim, sim.capture_run(end))
        };
        let mut comparison = compare(binary, &on_metal, &expected).map_err(|difference| {
            let not_comparable_after = sim.machine.first_inexact().map(|inexact| {
                let place = describe_address(binary, inexact.address);
                format!("`{}` in {place}", format!("{:?}", inexact.mnemonic).to_lowercase())
            });
            Difference { not_comparable_after, ..difference }
        });
        if let Some(progress) = stepping {
            progress.set_length(sim.machine.instruction_count());
            let goes_on = |sim: &Sim| end != Termination::Timeout || !sim.is_out_of_time();
            let mut again = sim.replay()?;
            let steps =
                self.on_metal(name, |metal| lockstep(metal, &mut again, goes_on, progress))?;
            comparison = steps.and_then(|steps| {
                Ok(Compared { lockstep_instructions: Some(steps), ..comparison? })
            });
        }
        Ok(CheckAnalysis { sim: analysis, metal: on_metal, comparison })
    }

    /// Repeats on metal the run that `sim` has finished with `end`, and compares nothing.
    pub fn repeat_run(self, sim: &Sim, end: Termination) -> Result<MetalRun> {
        self.metal.map_or_else(Metal::start, Ok)?.repeat_run(sim, end)
    }

    /// Metal's state at `position`, which `sim` has reached.
    pub fn capture_snapshot(&mut self, sim: &Sim, position: TracePosition) -> Result<Snapshot> {
        let (registers, name) = (sim.machine.registers(), &sim.task.program.name);
        if let Some(end) = position.end.filter(|&end| end != Termination::Timeout) {
            let run = self.on_metal(name, |metal| metal.repeat_run(sim, end))?.run;
            let run = as_on_a_real_cpu(&sim.task.program.binary, &run, &sim.capture_run(end));
            ensure!(run.end == end, "{name} ends otherwise on metal; `stackmon check` shows how");
            return Ok(run.last);
        }
        refuse_unfit(sim, Termination::Timeout)?;
        let (mut again, mut arrival) = (sim.replay()?, 1);
        again.machine.add_breakpoint(registers.rip);
        while again.run_to(position.instructions)? == Stop::Breakpoint
            && again.machine.instruction_count() < position.instructions
        {
            arrival += 1;
        }
        self.on_metal(name, |metal| metal.snapshot_at(sim, registers.rip, arrival))
    }

    /// What the kernel has logged since it last booted.
    pub fn read_log(&self) -> Result<Vec<String>> {
        self.metal.as_ref().map_or(Ok(Vec::new()), Metal::read_log)
    }

    /// A machine on which anything went wrong is not used again.
    fn on_metal<T>(&mut self, name: &str, work: impl FnOnce(&mut Metal) -> Result<T>) -> Result<T> {
        let mut metal = self.metal.take().map_or_else(Metal::start, Ok)?;
        let result = work(&mut metal).with_context(|| format!("cannot run {name} on metal"))?;
        self.metal = Some(metal);
        Ok(result)
    }
}
