//! The HTML page of `stackmon view`. Each step is encoded as soon as it is analysed.

mod blocks;
mod html;
mod index;
mod output;

pub use html::{Escaped, render_document};
pub use output::{check_output_path, write_page};

use super::run::{Report, print_unserved_calls};
use crate::analysis::layout::{Detail, Importance, Stepper, Trace, TracePosition};
use crate::analysis::run::Outcome;
use crate::analysis::window::{StepRange, Window};
use crate::runner::sim::Sim;
use crate::runner::{Pipes, Recording, Task};
use crate::util::text::Count;
use anyhow::Result;
use blocks::Blocks;
use index::Index;

/// A finished page.
pub struct Page {
    /// All of it.
    pub html: String,
    /// How many steps it holds.
    pub steps: u64,
    /// Says which part of the run it holds, unless that is all of it.
    pub notice: Option<String>,
}

impl Page {
    /// Runs `task`, and records the steps in `range`.
    pub fn new(task: &Task, input: &Recording, range: &StepRange, title: &str) -> Result<Self> {
        let mut sim = Sim::new(task, Pipes::replaying(input))?;
        let (focus, analysis) = TracePosition::find_crash_or_peak(&mut sim)?;
        let report = Report::from_sim(analysis);
        print_unserved_calls(&sim)?;
        let window = Window::choose(&sim, focus, range)?;
        let detail = Detail {
            libraries: range.libraries,
            innermost: false,
            start: true,
            value_characters: 48,
            ..Detail::default()
        };
        let start = TracePosition { instructions: window.start, end: None };
        let mut stepper = Stepper::new(Trace::record_until(&sim, start)?, detail);
        let (mut index, mut blocks) = (Index::new(&stepper.trace, window.base), Blocks::default());

        let function = &stepper.trace.code.get_site(stepper.trace.registers().rip).function;
        let opening = match window.is_from_main {
            true => format!("`{function}` is about to run its first instruction."),
            false => format!("The page begins here, in `{function}`."),
        };
        blocks.add(&stepper, &opening, None, &[]);
        index.add(&stepper.trace, [stepper.trace.registers().rsp(); 2], Importance::Nothing);
        let (mut steps, mut has_ended) = (0, false);
        while !has_ended
            && steps < range.steps
            && stepper.trace.sim.machine.instruction_count() < window.limit
        {
            let step = stepper.advance(window.limit)?;
            blocks.add(&stepper, &step.sentence, step.register_change.as_ref(), &step.writes);
            index.add(&stepper.trace, [step.lowest, step.own_lowest], step.importance);
            (steps, has_ended) = (steps + 1, step.end.is_some());
        }

        let notice = (!has_ended || !window.is_from_main).then(|| {
            let (first, last) = (window.start, stepper.trace.sim.machine.instruction_count());
            let focus = match (first..=last).contains(&focus.instructions) {
                true if focus.end.is_some() => ", up to the crash",
                true => ", with the peak",
                false => "",
            };
            let run =
                if report.outcome == Outcome::Timeout { " before its time ran out" } else { "" };
            let [steps, first, last, all] =
                [steps.into(), first, last, sim.machine.instruction_count()].map(Count);
            format!(
                "This page holds a window of {steps} steps{focus}: instructions {first} to {last} \
                 of the {all} that the program ran{run}. --from and --steps choose another."
            )
        });
        let ending = has_ended.then(|| match report.exit_code {
            Some(code) if report.get_findings().is_empty() => {
                format!("The program exits with status {code}.")
            }
            _ => report.format_headline(),
        });
        let has_crashed = has_ended && report.outcome != Outcome::Exit;
        let head = index.finish(&stepper.trace, notice.as_deref(), ending.as_deref(), has_crashed);
        Ok(Self {
            html: html::render_page(title, &head, &blocks.finish()),
            steps: steps.into(),
            notice,
        })
    }
}
