//! What one run tells the user. The fields are the JSON of `stackmon run`.

mod bounds;
mod budget;
mod on_metal;
mod text;
mod unserved;
mod walk;

pub use budget::Budget;
pub use on_metal::ReportPair;
pub use unserved::{UnservedCalls, print_unserved_calls};
pub use walk::Walk;

use crate::analysis::bound::Bounds;
use crate::analysis::corruption::Finding;
use crate::analysis::run::{Entry, Outcome, OutsideCall, SimAnalysis, SkippedHandler};
use crate::backtrace::Backtrace;
use crate::runner::{Engine, MetalRun, Run};
use crate::util::text::Address;
use anyhow::Result;
use serde::Serialize;
use stackmon::{Diagnosis, Exception, Width};
use stackmon_binary::Binary;
use stackmon_process::Termination;
use std::fmt;

/// One run on one engine. What the engine cannot know is `None`.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "docs/commands.md describes the fields")]
pub struct Report {
    pub engine: Engine,
    pub outcome: Outcome,
    pub exit_code: Option<u8>,
    pub signal: Option<String>,
    pub stdout: String,
    pub stderr: String,
    pub unflushed_stdout: Option<String>,
    pub fault: Option<Fault>,
    pub skipped_handler: Option<SkippedHandler>,
    pub registers: Pointers,
    pub stack_bytes: u64,
    pub touched_bytes: u64,
    pub peak_bytes: Option<u64>,
    pub peak_backtrace: Option<Backtrace>,
    pub entry: Option<Entry>,
    /// Only with `--bound`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound: Option<Bounds>,
    /// Only with `--bound`.
    #[serde(skip_serializing_if = "Option::is_none")]
    bound_exceeded: Option<bool>,
    pub backtrace: Backtrace,
    pub backtrace_complete: bool,
    pub backtrace_before_damage: bool,
    pub silent_overflow: Option<bool>,
    pub switched_stacks: Option<bool>,
    pub walk: Option<Walk>,
    pub findings: Option<Vec<Finding>>,
    pub unserved: UnservedCalls,
    pub instructions: Option<u64>,
    pub calls: Option<u64>,
    /// Where the run ended, even if `backtrace` is from earlier.
    #[serde(skip)]
    pub location: String,
    /// Only with `--budget` and no `--entry`.
    #[serde(skip)]
    pub deepest_call_outside_main: Option<OutsideCall>,
    #[serde(skip)]
    is_peak_outside_main: bool,
    #[serde(skip)]
    width: Width,
    #[serde(skip)]
    stack_low: u64,
    #[serde(skip)]
    rsp_after_probes: u64,
    #[serde(skip)]
    is_stripped: bool,
}

/// The exception that ended a run.
#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// The first one raised.
    #[serde(serialize_with = "serialize_hyphenated")]
    pub kind: Exception,
    /// What could not be reached.
    pub address: Option<Address>,
    /// The handler that caught it on metal.
    pub handler: Option<String>,
    /// Whether a bad pointer hit the guard while the stack had room.
    pub stray: bool,
    /// If a stack that the program switched to overflowed, the depth of the access on that stack.
    pub other_stack_bytes: Option<u64>,
    /// Whether `address` is in the program's own segments, and so in no guard page.
    #[serde(skip)]
    is_in_image: bool,
}

/// The last values of the registers that say where a program is.
#[derive(Clone, Copy, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Pointers {
    pub rip: Address,
    pub rsp: Address,
    pub rbp: Address,
}

impl Report {
    /// The report on a run in the sim.
    pub fn from_sim(analysis: SimAnalysis) -> Self {
        let sim = analysis.sim;
        let backtrace = sim.get_final_backtrace(analysis.run.end);
        let report = Self {
            silent_overflow: Some(analysis.has_silent_overflow),
            peak_bytes: Some(analysis.peak_bytes),
            peak_backtrace: analysis.peak_backtrace,
            switched_stacks: Some(analysis.has_switched_stacks),
            skipped_handler: analysis.skipped_handler,
            unflushed_stdout: Some(analysis.unflushed_stdout),
            entry: analysis.entry,
            is_peak_outside_main: analysis.is_peak_outside_main,
            deepest_call_outside_main: analysis.deepest_call_outside_main,
            instructions: Some(sim.machine.instruction_count()),
            calls: Some(sim.machine.call_count()),
            ..Self::new(Engine::Sim, &analysis.run, &sim.task.program.binary, backtrace)
        };
        report.with_findings(analysis.findings)
    }

    /// The report on a run on metal, from its own state and `binary` alone. `entry` names the
    /// function that `--entry` selected.
    pub fn from_metal(metal: &MetalRun, binary: &Binary, entry: Option<&str>) -> Result<Self> {
        let mut report =
            Self::new(Engine::Metal, &metal.run, binary, metal.run.last.get_backtrace(binary));
        if let Some((fault, caught)) = report.fault.as_mut().zip(metal.caught) {
            fault.handler = Some(hyphenate(caught.handler));
        }
        report.walk = Some(Walk::new(&metal.walk, binary));
        report.entry = Entry::find(binary, entry)?;
        Ok(report)
    }

    /// Adds `bounds`, and compares them with this run's depths.
    pub fn set_bounds(&mut self, bounds: Bounds) {
        self.bound = Some(bounds);
        self.bound_exceeded = Some(self.find_exceeded_bound().is_some());
    }

    /// The overwritten return addresses and frame pointers. Empty if the engine cannot find them.
    pub fn get_findings(&self) -> &[Finding] {
        self.findings.as_deref().unwrap_or_default()
    }

    /// Whether a frame is known to have reached past the stack's end without a fault.
    pub fn has_silent_overflow(&self) -> bool {
        self.silent_overflow == Some(true)
    }

    /// Whether the program is known to have run on a stack of its own.
    pub fn has_switched_stacks(&self) -> bool {
        self.switched_stacks == Some(true)
    }

    /// Whether the run went deeper than a bound that [`Self::set_bounds`] added.
    pub fn exceeds_bound(&self) -> bool {
        self.bound_exceeded == Some(true)
    }

    /// Whether the program exited 0, and this engine found no defect.
    pub fn is_clean(&self) -> bool {
        self.exit_code == Some(0)
            && self.get_findings().is_empty()
            && !self.has_silent_overflow()
            && !self.exceeds_bound()
    }

    fn new<B: AsRef<[u8]>>(
        engine: Engine,
        run: &Run<B>,
        binary: &Binary,
        backtrace: Backtrace,
    ) -> Self {
        let (registers, layout) = (&run.last.registers, run.last.layout);
        let [rip, rsp, rbp] = [registers.rip, registers.rsp(), registers.rbp()].map(Address);
        let (mut exit_code, mut signal, mut fault) = (None, None, None);
        match run.end {
            Termination::Exit(code) => exit_code = Some(code),
            Termination::Signal(raised) => signal = Some(raised.to_string()),
            Termination::Fault(stackmon::Fault { exception: kind, address }) => {
                let stray = run.diagnosis == Diagnosis::StrayAccess;
                fault = Some(Fault {
                    kind,
                    address: address.map(Address),
                    handler: None,
                    stray,
                    other_stack_bytes: run.last.get_other_stack_overflow_bytes(run.end, binary),
                    is_in_image: address.is_some_and(|it| binary.segment_at(it).is_some()),
                });
            }
            Termination::Timeout | Termination::Unsupported(_) => {}
        }
        Self {
            engine,
            outcome: Outcome::from_run(run),
            exit_code,
            signal,
            stdout: String::from_utf8_lossy(&run.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&run.stderr).into_owned(),
            fault,
            skipped_handler: None,
            registers: Pointers { rip, rsp, rbp },
            stack_bytes: layout.stack_start - layout.stack_low,
            touched_bytes: run.last.touched_bytes,
            peak_bytes: None,
            peak_backtrace: None,
            entry: None,
            bound: None,
            bound_exceeded: None,
            backtrace_complete: backtrace.is_complete(),
            backtrace_before_damage: false,
            location: backtrace.describe_location(),
            backtrace,
            silent_overflow: None,
            switched_stacks: None,
            unflushed_stdout: None,
            walk: None,
            findings: None,
            unserved: UnservedCalls::new(&run.unserved),
            instructions: None,
            calls: None,
            deepest_call_outside_main: None,
            is_peak_outside_main: false,
            width: run.last.width,
            stack_low: layout.stack_low,
            rsp_after_probes: run.last.get_rsp_after_probes(binary),
            is_stripped: binary.functions().is_empty(),
        }
    }

    fn with_findings(mut self, findings: Vec<Finding>) -> Self {
        if let Some(first) = findings.first() {
            self.backtrace = first.writer.clone();
            self.backtrace_complete = first.writer.is_complete();
            self.backtrace_before_damage = true;
        }
        Self { findings: Some(findings), ..self }
    }
}

/// "double fault" as "double-fault".
fn hyphenate(words: impl fmt::Display) -> String {
    words.to_string().replace(' ', "-")
}

fn serialize_hyphenated<S: serde::Serializer>(
    exception: &Exception,
    to: S,
) -> Result<S::Ok, S::Error> {
    to.serialize_str(&hyphenate(exception))
}
