//! Which part of a run a page holds.

use super::layout::{Code, LocationSpec, TracePosition};
use crate::runner::sim::Sim;
use anyhow::Result;
use stackmon_sim::Stop;
use std::collections::VecDeque;

/// The most instructions on each side of the crash or peak, those inside libraries included.
const MAX_REACH: u64 = 30_000_000;

/// The steps that the user asked for.
pub struct StepRange {
    /// The maximum number of steps.
    pub steps: u32,
    /// Where they begin. By default at `main`, or before the crash or the peak.
    pub from: Option<LocationSpec>,
    /// Which arrival at `from` is meant, from 1.
    pub hit: u64,
    /// Whether the instructions of libraries count as steps.
    pub libraries: bool,
}

impl StepRange {
    /// From `main`, over libraries.
    pub fn at_most(steps: u32) -> Self {
        Self { steps, from: None, hit: 1, libraries: false }
    }
}

/// A [`StepRange`], resolved to instruction counts.
pub struct Window {
    /// How many instructions have run before the first step.
    pub start: u64,
    /// No step begins after this many.
    pub limit: u64,
    pub is_from_main: bool,
    /// Where depths count from: rsp just before the call to `main`.
    pub base: u64,
}

impl Window {
    /// `ended` has run to its end, and `focus` is its crash or peak.
    pub fn choose(ended: &Sim, focus: TracePosition, range: &StepRange) -> Result<Self> {
        let all = ended.machine.instruction_count();
        let (main, base) = start_of_main(ended)?;
        let steps = u64::from(range.steps);
        let start = match &range.from {
            Some(location_spec) => {
                location_spec.find_position(&mut ended.replay()?, range.hit)?.instructions
            }
            None if all - main < steps => main,
            None => {
                // Most steps are one instruction, so a short look back is usually enough.
                let mut starts = VecDeque::new();
                let mut from = main;
                for reach in [4 * steps, MAX_REACH] {
                    from = focus.instructions.saturating_sub(reach).max(main);
                    starts = last_steps(ended, from, focus, range)?;
                    if from == main || starts.len() as u64 == steps {
                        break;
                    }
                }
                starts.front().copied().unwrap_or(from)
            }
        };
        let farthest = if range.from.is_some() { start } else { focus.instructions.max(start) };
        // One more than have run, because an instruction that faults is not counted.
        let limit = (all + 1).min(farthest + MAX_REACH);
        Ok(Self { start, limit, is_from_main: start == main, base })
    }
}

/// The instruction count and the frame's top when `main` begins, or else when the program does.
fn start_of_main(ended: &Sim) -> Result<(u64, u64)> {
    let mut sim = ended.replay()?;
    let at_entry = (0, sim.machine.registers().rsp());
    let Some(main) = sim.task.program.binary.main_function() else { return Ok(at_entry) };
    sim.machine.add_breakpoint(main.addresses.start);
    Ok(match sim.run_to(ended.machine.instruction_count())? {
        Stop::Breakpoint => (
            sim.machine.instruction_count(),
            sim.machine.registers().rsp() + sim.machine.width().get_byte_count(),
        ),
        _ => at_entry,
    })
}

/// Where each step begins, for as many as fit, ending a little after `focus`.
fn last_steps(
    ended: &Sim,
    from: u64,
    focus: TracePosition,
    range: &StepRange,
) -> Result<VecDeque<u64>> {
    let (mut sim, code) = (ended.replay()?, Code::new(&ended.task.program.binary));
    let limit = ended.machine.instruction_count().min(focus.instructions + MAX_REACH);
    let (mut starts, mut steps_after) = (VecDeque::new(), 0);
    sim.run_to(from)?;
    while let now = sim.machine.instruction_count()
        && now <= limit
    {
        if range.libraries || !code.get_site(sim.machine.registers().rip).is_library {
            steps_after += u32::from(now > focus.instructions);
            if steps_after > range.steps / 10 {
                break;
            }
            if starts.len() == range.steps as usize {
                starts.pop_front();
            }
            starts.push_back(now);
        }
        if let Stop::Ended(_) = sim.step()? {
            break;
        }
    }
    Ok(starts)
}
