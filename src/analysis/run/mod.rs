//! Runs a program in the sim to its end, and finds its peaks and its defects.

mod entry;
mod measurement;
mod unflushed;

pub use entry::Entry;
pub use measurement::{OutsideCall, Scope};

use super::corruption::{Damage, Finding};
use crate::backtrace::{Backtrace, describe_address};
use crate::runner::Run;
use crate::runner::sim::Sim;
use anyhow::Result;
use measurement::{Measurement, is_outside_main, measure_peaks};
use serde::Serialize;
use stackmon::Diagnosis;
use stackmon_process::Termination;
use stackmon_sim::Peak;

/// A finished run in the sim, and what only the sim can find in it.
pub struct SimAnalysis<'a> {
    /// The sim, at the end of the run.
    pub sim: &'a Sim<'a>,
    /// The final state.
    pub run: Run<&'a [u8]>,
    /// The peak of the whole program.
    pub peak_bytes: u64,
    /// The calls that were live at that peak. `None` after an overflow.
    pub peak_backtrace: Option<Backtrace>,
    /// Whether that peak was reached before or after `main`.
    pub is_peak_outside_main: bool,
    /// The function that was measured separately.
    pub entry: Option<Entry>,
    /// Only with [`Scope::ProgramCode`].
    pub deepest_call_outside_main: Option<OutsideCall>,
    /// The overwritten return addresses and frame pointers.
    pub findings: Vec<Finding>,
    /// Whether a frame reached past the stack's end without a fault.
    pub has_silent_overflow: bool,
    /// Whether the program ran on a stack of its own.
    pub has_switched_stacks: bool,
    /// The program's handler for the fault that ended the run.
    pub skipped_handler: Option<SkippedHandler>,
    /// The output that was still in libc's buffer.
    pub unflushed_stdout: String,
}

/// Runs `sim` to its end, and measures `scope` separately. If a frame was overwritten, it replays
/// the run to find the write.
pub fn analyse_run<'a>(sim: &'a mut Sim, scope: Scope) -> Result<SimAnalysis<'a>> {
    let binary = &sim.task.program.binary;
    let mut entry = Entry::find(binary, scope.get_function_name())?;
    let Measurement { end, entry_peak, outside_peak } = measure_peaks(sim, entry.as_mut(), scope)?;
    let run = sim.borrow_run(end);
    let findings = Damage::in_run(sim)
        .map(|damage| damage.collect_findings(sim))
        .transpose()?
        .unwrap_or_default();
    // An overwritten frame can load rsp with any value.
    let has_switched_stacks = sim.has_switched_stacks() && findings.is_empty();
    // After an overflow, a path would only repeat the backtrace.
    let has_paths = run.diagnosis != Diagnosis::Overflow
        && !(has_switched_stacks && sim.has_unreliable_shadow_stack());
    let get_path =
        |peak: &Peak| has_paths.then(|| sim.backtrace_of(&peak.calls, peak.rip, peak.address));
    if let Some((entry, peak)) = entry.as_mut().zip(entry_peak) {
        entry.peak_bytes = Some(peak.bytes);
        entry.peak_backtrace = get_path(&peak);
    }
    let peak = sim.machine.peak();
    let peak_backtrace = get_path(&peak);
    let is_peak_outside_main =
        peak_backtrace.as_ref().is_some_and(|path| is_outside_main(binary, &peak, path));
    let has_silent_overflow =
        run.diagnosis != Diagnosis::Overflow && peak.bytes > sim.task.stack_bytes;
    Ok(SimAnalysis {
        sim,
        peak_bytes: peak.bytes,
        peak_backtrace,
        is_peak_outside_main,
        entry,
        deepest_call_outside_main: outside_peak.map(|peak| OutsideCall::new(binary, &peak)),
        findings,
        has_silent_overflow,
        has_switched_stacks,
        skipped_handler: SkippedHandler::find(sim, run.end),
        unflushed_stdout: unflushed::read_stdout_buffer(sim).unwrap_or_default(),
        run,
    })
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// By itself, with any code.
    Exit,
    /// Its stack ran out.
    Overflow,
    /// In any other CPU exception.
    Fault,
    /// By a signal that it sent itself.
    Abort,
    /// Its time ran out.
    Timeout,
}

/// The program's own handler for the fault, which would have run on Linux.
#[derive(Clone, Debug, Serialize)]
pub struct SkippedHandler {
    /// Such as "SIGSEGV".
    pub signal: String,
    /// Its name and place.
    pub function: String,
}

impl Outcome {
    /// How `run` ended.
    pub fn from_run<B>(run: &Run<B>) -> Self {
        match run.end {
            Termination::Exit(_) => Self::Exit,
            Termination::Signal(_) | Termination::Unsupported(_) => Self::Abort,
            Termination::Fault(_) if run.diagnosis == Diagnosis::Overflow => Self::Overflow,
            Termination::Fault(_) => Self::Fault,
            Termination::Timeout => Self::Timeout,
        }
    }
}

impl SkippedHandler {
    fn find(sim: &Sim, end: Termination) -> Option<Self> {
        let Termination::Fault(fault) = end else { return None };
        let (signal, address) = sim.machine.process().find_signal_handler(fault.exception)?;
        let function = describe_address(&sim.task.program.binary, address);
        Some(Self { signal: signal.to_string(), function })
    }
}
