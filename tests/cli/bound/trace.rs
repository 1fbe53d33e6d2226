//! Records the calls and the peaks of a run in the sim, and compares them with the analysis.

use clap::Parser;
use stackmon_binary::Binary;
use stackmon_bound::{Entry, ObservedCall, Settings};
use stackmon_cli::commands::options::BuildOptions;
use stackmon_cli::runner::program::Program;
use stackmon_cli::runner::sim::Sim;
use stackmon_cli::runner::{Launch, Pipes, Recording};
use stackmon_process::Termination;
use stackmon_sim::Stop;
use std::collections::{BTreeMap, BTreeSet};

/// The limits of a run.
pub struct Limits {
    pub stack_bytes: u64,
    /// Some programs never end. What they have done by then must still be within the bound.
    pub max_steps: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { stack_bytes: 256 << 10, max_steps: 2_000_000 }
    }
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    build: BuildOptions,
}

/// What a run showed.
#[derive(Default)]
pub struct Trace {
    pub calls: BTreeSet<ObservedCall>,
    /// By function, the most bytes that one call of it took.
    pub peaks: BTreeMap<u64, u64>,
    /// The greatest depth of rsp itself, without the writes below it.
    pub rsp_peak_bytes: u64,
    /// How the run ended, if it did.
    pub end: Option<Termination>,
    live_calls: Vec<LiveCall>,
}

struct LiveCall {
    target: u64,
    frame_top: u64,
    lowest_address: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Measurement {
    pub peak_bytes: u64,
    pub bound_bytes: u64,
}

/// A way in which a run contradicts the analysis.
#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    MissingEdge {
        site: u64,
        caller: String,
        callee: String,
    },
    /// DWARF has a call that returns here, in a function that ran, and the graph does not.
    MissingCallSite {
        return_address: u64,
        caller: String,
    },
    PeakAboveBound {
        function: String,
        measurement: Measurement,
    },
}

pub struct Comparison {
    pub violations: Vec<Violation>,
    /// By name, each function that ran and has a bound.
    pub measurements: BTreeMap<String, Measurement>,
}

/// Reads the linked file at `path`, or builds the source there with stackmon's `flags`.
pub fn load_program(path: &str, flags: &str) -> Program {
    let build =
        Flags::parse_from(["test"].into_iter().chain(flags.split_whitespace())).build.to_build();
    Program::obtain(&[path.into()], &build).unwrap()
}

impl Measurement {
    pub fn get_ratio(&self) -> f64 {
        self.bound_bytes as f64 / self.peak_bytes as f64
    }
}

impl Trace {
    pub fn record(program: &Program, arguments: &[String], input: &str, limits: &Limits) -> Self {
        let arguments = arguments.iter().map(Into::into).collect();
        let task = Launch { arguments, ..Launch::with_stack(limits.stack_bytes) }.task(program);
        let binary = &program.binary;
        let mut sim = Sim::new(&task, Pipes::replaying(&Recording::of_file(input.into()))).unwrap();
        let top = sim.machine.registers().rsp();
        let first = LiveCall { target: binary.entry(), frame_top: top, lowest_address: top };
        let mut trace = Self { live_calls: vec![first], ..Self::default() };
        for _ in 0..limits.max_steps {
            let (site, call_count) = (sim.machine.registers().rip, sim.machine.call_count());
            if let Stop::Ended(end) = sim.step().unwrap() {
                trace.end = Some(end);
            }
            // A corrupted frame leads where no analysis can follow.
            if trace.end.is_some() || sim.machine.first_damaged_return().is_some() {
                break;
            }
            let machine = &sim.machine;
            let is_call = machine.call_count() > call_count;
            trace.truncate_live_calls(machine.shadow_stack().len() + usize::from(!is_call));
            if is_call
                && let Some(call) = machine.shadow_stack().last()
                && call.target != call.return_address
            {
                let caller = trace.live_calls.last().unwrap().target;
                trace.calls.insert(ObservedCall { caller, site, target: call.target });
                trace.live_calls.push(LiveCall {
                    target: call.target,
                    frame_top: call.slot + binary.width().get_byte_count(),
                    lowest_address: call.slot,
                });
            }
            trace.rsp_peak_bytes =
                trace.rsp_peak_bytes.max(top.saturating_sub(machine.registers().rsp()));
            let written = machine.last_writes().iter().map(|range| range.start);
            let lowest = &mut trace.live_calls.last_mut().unwrap().lowest_address;
            let on_stack = written.filter(|&address| address > top - task.stack_bytes);
            *lowest = on_stack.fold(machine.registers().rsp().min(*lowest), u64::min);
        }
        trace.truncate_live_calls(0);
        // A call to a label within the function, as for finding the GOT, is a push and a jump.
        let is_label = |&target: &u64| {
            let named = binary.function_at(target).map(|function| function.addresses.clone());
            named
                .or_else(|| binary.described_function(target))
                .is_some_and(|code| code.start != target)
        };
        trace.calls.retain(|call| !is_label(&call.target));
        trace.peaks.retain(|target, _| !is_label(target));
        trace
    }

    fn truncate_live_calls(&mut self, count: usize) {
        while self.live_calls.len() > count {
            let call = self.live_calls.pop().unwrap();
            let peak = self.peaks.entry(call.target).or_default();
            *peak = (*peak).max(call.frame_top - call.lowest_address);
            if let Some(caller) = self.live_calls.last_mut() {
                caller.lowest_address = caller.lowest_address.min(call.lowest_address);
            }
        }
    }

    /// Looks for calls that are no edge of the graph, and for peaks above the bound under `settings`.
    pub fn compare(&self, binary: &Binary, settings: &Settings) -> Comparison {
        let get_name = |address| {
            binary.function_at(address).map_or(format!("{address:#x}"), |function| function.name())
        };
        let calls = Vec::from_iter(self.calls.iter().copied());
        let missing = stackmon_bound::find_missing_calls(binary, &calls).unwrap();
        let mut violations =
            Vec::from_iter(missing.into_iter().map(|ObservedCall { site, target, .. }| {
                Violation::MissingEdge { site, caller: get_name(site), callee: get_name(target) }
            }));

        let entries: Vec<_> = self.peaks.keys().copied().map(Entry::at).collect();
        let bounds = stackmon_bound::analyse(binary, &entries, settings, None).unwrap().concat();
        let mut measurements = BTreeMap::new();
        for (bound, &peak_bytes) in bounds.into_iter().zip(self.peaks.values()) {
            let Some(bound_bytes) = bound.bytes else { continue };
            let measurement = Measurement { peak_bytes, bound_bytes };
            if peak_bytes > bound_bytes {
                let function = bound.function.clone();
                violations.push(Violation::PeakAboveBound { function, measurement });
            }
            measurements.insert(bound.function, measurement);
        }
        Comparison { violations, measurements }
    }
}
