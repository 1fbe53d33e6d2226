//! Resolves the value of `--at` or `--from` to a position in the run.

use crate::analysis::run::{Outcome, Scope, SimAnalysis, analyse_run};
use crate::runner::sim::Sim;
use crate::util::text::Count;
use anyhow::{Result, bail};
use stackmon_binary::Binary;
use stackmon_process::Termination;
use stackmon_sim::Stop;
use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

/// How many instructions run between two looks at the peak.
const SLICE: u64 = 1 << 18;

/// The value of `--at` or `--from`.
#[derive(Clone, Debug)]
pub enum LocationSpec {
    /// After this function's prologue.
    Function(String),
    /// Before the first instruction of this line.
    Line(PathBuf, u32),
    /// Before the instruction there.
    Address(u64),
    /// Where the stack is deepest under `main`.
    Peak,
    /// Where the run ends.
    End,
}

/// A point in a run.
#[derive(Clone, Copy, Debug)]
pub struct TracePosition {
    /// How many instructions have run.
    pub instructions: u64,
    /// Why there are no more, if this is the end.
    pub end: Option<Termination>,
}

impl FromStr for LocationSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let lower = text.to_ascii_lowercase();
        let line = text.rsplit_once(':').and_then(|(file, line)| Some((file, line.parse().ok()?)));
        Ok(match (lower.as_str(), lower.strip_prefix("0x"), line) {
            ("@peak", ..) => Self::Peak,
            ("@end", ..) => Self::End,
            (_, Some(digits), _) if let Ok(address) = u64::from_str_radix(digits, 16) => {
                Self::Address(address)
            }
            (.., Some((file, line))) if !file.is_empty() && line > 0 => {
                Self::Line(file.trim_start_matches("./").into(), line)
            }
            _ if text
                .starts_with(|first: char| !first.is_ascii_digit() && !"@:".contains(first))
                && line.is_none() =>
            {
                Self::Function(text.to_owned())
            }
            _ => {
                return Err("give FUNCTION, FILE:LINE, an address such as 0x401000, @peak or @end");
            }
        })
    }
}

impl fmt::Display for LocationSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Function(name) => f.write_str(name),
            Self::Line(file, line) => write!(f, "{}:{line}", file.display()),
            Self::Address(address) => write!(f, "{address:#x}"),
            Self::Peak => f.write_str("@peak"),
            Self::End => f.write_str("@end"),
        }
    }
}

impl LocationSpec {
    /// Runs `sim` from its start, at least as far as the `hit`th arrival.
    pub fn find_position(&self, sim: &mut Sim, hit: u64) -> Result<TracePosition> {
        match self {
            Self::Peak | Self::End if hit > 1 => bail!("a run has only one {self}; drop --hit"),
            Self::Peak => TracePosition::peak_and_end(sim)?.0.find_exact_position(sim),
            Self::End => {
                let end = Some(sim.finish()?);
                Ok(TracePosition { instructions: sim.machine.instruction_count(), end })
            }
            _ => self.run_to_hit(sim, hit),
        }
    }

    fn run_to_hit(&self, sim: &mut Sim, hit: u64) -> Result<TracePosition> {
        let addresses = self.resolve_addresses(&sim.task.program.binary)?;
        addresses.iter().for_each(|&address| sim.machine.add_breakpoint(address));
        for arrivals in 0..hit {
            // Stops that follow each other closely leave the sim no pause to look at the clock.
            let is_late = arrivals % 1024 == 1023 && sim.is_out_of_time();
            let stop = if is_late { Stop::Ended(Termination::Timeout) } else { sim.resume()? };
            let Stop::Ended(end) = stop else { continue };
            let (how, fix) = match (Outcome::from_run(&sim.capture_run(end)), arrivals) {
                (Outcome::Timeout, _) => ("ran out of time", "raise --timeout"),
                (_, 0) => ("ended", "choose a place that it passes, or @end"),
                _ => ("ended", "lower --hit"),
            };
            let times = match arrivals {
                0 => format!("without reaching {self}"),
                1 => format!("after reaching {self} once"),
                _ => format!("after reaching {self} {} times", Count(arrivals)),
            };
            bail!("{} {how} {times}; {fix}", sim.task.program.name);
        }
        addresses.iter().for_each(|&address| _ = sim.machine.remove_breakpoint(address));
        Ok(TracePosition { instructions: sim.machine.instruction_count(), end: None })
    }

    fn resolve_addresses(&self, binary: &Binary) -> Result<BTreeSet<u64>> {
        let (found, problem) = match self {
            Self::Function(name) => {
                let own =
                    binary.functions_named(name).into_iter().map(|found| binary.body_of(found));
                let is_named = |function: &str| {
                    function
                        .strip_suffix(name.as_str())
                        .is_some_and(|rest| rest.is_empty() || rest.ends_with("::"))
                };
                let inlined =
                    binary.functions().iter().flat_map(|function| binary.inlined_calls(function));
                let inlined =
                    inlined.filter(|call| is_named(&call.function)).filter_map(|call| call.address);
                (
                    own.chain(inlined).collect(),
                    "no function has that name, or none of its code is left",
                )
            }
            Self::Line(file, line) => (
                BTreeSet::from_iter(binary.addresses_of_line(file, *line)),
                "no code is at or soon after that line; check the file's name, and build with -g",
            ),
            &Self::Address(address) => (
                binary.instruction_at(address).map(|_| address).into_iter().collect(),
                "the program has no code there",
            ),
            Self::Peak | Self::End => unreachable!("they are found by running"),
        };
        if found.is_empty() {
            bail!("cannot stop at `{self}`: {problem}");
        }
        Ok(found)
    }
}

/// The instructions among which the peak was first reached.
#[derive(Clone, Copy, Debug)]
pub struct NearPeak {
    start: u64,
    bytes: u64,
}

impl TracePosition {
    /// Runs `sim` to its end. A crash is what to look at, and in any other run the peak.
    pub fn find_crash_or_peak<'a>(sim: &'a mut Sim) -> Result<(Self, SimAnalysis<'a>)> {
        let (peak, end) = Self::peak_and_end(sim)?;
        let analysis = analyse_run(sim, Scope::Main)?;
        let has_crashed =
            !matches!(Outcome::from_run(&analysis.run), Outcome::Exit | Outcome::Timeout);
        Ok((if has_crashed { end } else { peak.find_exact_position(analysis.sim)? }, analysis))
    }

    fn peak_and_end(sim: &mut Sim) -> Result<(NearPeak, Self)> {
        measure_main(sim);
        let mut peak = NearPeak { start: 0, bytes: 0 };
        loop {
            let start = sim.machine.instruction_count();
            let stop = sim.run_slice(SLICE)?;
            let bytes = peak_bytes(sim);
            if bytes > peak.bytes {
                peak = NearPeak { start, bytes };
            }
            let end = match stop {
                Stop::Ended(end) => end,
                _ if sim.is_out_of_time() => Termination::Timeout,
                _ => continue,
            };
            return Ok((
                peak,
                Self { instructions: sim.machine.instruction_count(), end: Some(end) },
            ));
        }
    }
}

impl NearPeak {
    fn find_exact_position(self, sim: &Sim) -> Result<TracePosition> {
        let mut sim = sim.replay()?;
        measure_main(&mut sim);
        sim.run_to(self.start)?;
        let mut end = None;
        while end.is_none() && peak_bytes(&sim) < self.bytes {
            if let Stop::Ended(how) = sim.step()? {
                end = Some(how);
            }
        }
        Ok(TracePosition { instructions: sim.machine.instruction_count(), end })
    }
}

/// libc's start-up goes deeper than most small programs do. Without a `main`, the entry stands in.
fn measure_main(sim: &mut Sim) {
    let binary = &sim.task.program.binary;
    sim.machine.measure(binary.main_function().map_or(binary.entry(), |main| main.addresses.start));
}

fn peak_bytes(sim: &Sim) -> u64 {
    sim.machine.measured_peak_bytes().unwrap_or(0)
}
