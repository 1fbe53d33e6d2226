//! Builds a lesson: runs its demo, captures frames, and collects paragraphs and listings.

use super::demo_run::DemoRun;
use super::lesson::{Block, Lesson};
use super::plans::get_plan;
use crate::analysis::capture::{StackCapture, StackCapturer};
use crate::analysis::comparison::analyse_build;
use crate::analysis::layout::{Detail, Frame, LocationSpec, Slot, Stepper, Trace, TracePosition};
use crate::report::comparison::{Comparison, ComparisonTable, Figures};
use crate::report::frames::Drawing;
use crate::report::run::Report;
use crate::runner::program::demos::Demo;
use crate::runner::program::{Program, build_ahead};
use crate::runner::sim::Sim;
use crate::runner::{Launch, Pipes, register_name};
use crate::util::style::{Style, StyledText};
use crate::util::table::{Column, Table};
use anyhow::{Context, Result};
use stackmon::Registers;

pub struct LessonBuilder<'a> {
    capturer: &'a mut StackCapturer,
    lesson: Lesson,
    reports: Vec<Report>,
    /// The variant that the lesson is talking about.
    variant: usize,
    /// What the next captures show.
    pub detail: Detail,
}

/// A place in a demo's run.
#[derive(Clone, Copy)]
pub enum At {
    Start,
    /// Before the first line that has the second text, at or after the line that has the first.
    Line(&'static str, &'static str),
    End,
}

/// A frame that a lesson talks about.
#[derive(Clone, Copy)]
pub struct Subject<'a>(pub &'a Frame);

impl<'a> LessonBuilder<'a> {
    pub fn build_lesson(demo: &'static Demo, capturer: &'a mut StackCapturer) -> Result<Lesson> {
        let (blocks, differences, programs) = Default::default();
        let lesson = Lesson { demo, engine: capturer.engine, blocks, differences, programs };
        let (reports, detail) = Default::default();
        let mut builder = Self { capturer, lesson, reports, variant: 0, detail };
        build_ahead(
            demo.variants,
            |variant| demo.build_variant(variant),
            |variant, program| builder.run_variant(program?, variant.stack_bytes),
        )?;
        get_plan(demo)(&mut builder).with_context(|| {
            format!("cannot teach `{}` from this compiler's code; set CC to gcc", demo.name)
        })?;
        Ok(builder.lesson)
    }

    fn run_variant(&mut self, program: Program, stack_bytes: u64) -> Result<()> {
        let demo_run =
            DemoRun::new(self.capturer, &Launch::with_stack(stack_bytes).task(&program))?;
        self.lesson.differences.extend(demo_run.difference);
        self.lesson.programs.push(program);
        self.reports.push(demo_run.report);
        Ok(())
    }

    /// Goes on with the variant that has this label.
    pub fn select_variant(&mut self, label: &str) {
        let found = self.lesson.demo.variants.iter().position(|variant| variant.label == label);
        self.variant = found.expect("a lesson names only its demo's variants");
    }

    pub fn add_paragraph(&mut self, paragraph: impl Into<String>) {
        self.lesson.blocks.push(Block::Prose(paragraph.into()));
    }

    pub fn add_listing(&mut self, listing: StyledText) {
        self.lesson.blocks.push(Block::Figure(listing));
    }

    pub fn add_drawing(&mut self, capture: &StackCapture) {
        self.add_listing(Drawing::new(capture).to_styled_text());
    }

    /// The whole run.
    pub fn get_report(&self) -> Report {
        self.reports[self.variant].clone()
    }

    /// Shows the report on the run, without the figures at its foot.
    pub fn add_report(&mut self) {
        self.add_listing(self.reports[self.variant].format_diagnosis().indent("  "));
    }

    /// The frames at the first arrival at a place.
    pub fn capture_stack(&mut self, at: At) -> Result<StackCapture> {
        let task = self.get_launch().task(&self.lesson.programs[self.variant]);
        let mut sim = Sim::new(&task, Pipes::default())?;
        let position = at.find_position(self.lesson.demo, &mut sim)?;
        let capture = self.capturer.capture_stack(&sim, position, self.detail)?;
        self.lesson.differences.extend(capture.difference.clone());
        Ok(capture)
    }

    /// Shows each step between two places, with the stack's two pointers after it.
    pub fn add_step_listing(&mut self, from: At, to: At) -> Result<()> {
        let (demo, task) =
            (self.lesson.demo, self.get_launch().task(&self.lesson.programs[self.variant]));
        let mut sim = Sim::new(&task, Pipes::default())?;
        let start = from.find_position(demo, &mut sim.replay()?)?;
        let last = to.find_position(demo, &mut sim)?;
        let limit = last.instructions + u64::from(last.end.is_some());
        let mut stepper = Stepper::new(Trace::record_until(&sim, start)?, Detail::default());
        let [rsp, rbp] =
            [Registers::RSP, Registers::RBP].map(|index| register_name(index, sim.machine.width()));
        let mut rows = vec![["instruction".to_owned(), rsp, rbp, "what it does".to_owned()]];
        while stepper.trace.sim.machine.instruction_count() < limit {
            let step = stepper.advance(limit)?;
            let machine = &stepper.trace.sim.machine;
            let now = TracePosition { instructions: machine.instruction_count(), end: step.end };
            let capture = self.capturer.capture_stack(&sim, now, Detail::default())?;
            self.lesson.differences.extend(capture.difference);
            let [rsp, rbp] =
                [capture.registers.rsp(), capture.registers.rbp()].map(|it| format!("{it:#x}"));
            let text =
                stepper.trace.code.format_instruction(&step.site.instruction, machine.memory());
            rows.push([text, rsp, rbp, step.format_sentence()]);
            if step.end.is_some() {
                break;
            }
        }
        self.add_listing(format_step_table(rows));
        Ok(())
    }

    /// The demo's variants, side by side.
    pub fn compare_variants(&self) -> Result<Comparison> {
        let both = self.lesson.demo.variants.iter().zip(&self.lesson.programs);
        let builds = both.map(|(variant, program)| {
            let task = Launch::with_stack(variant.stack_bytes).task(program);
            let mut sim = Sim::new(&task, Pipes::default())?;
            Ok(Figures::new(variant.label, analyse_build(&mut sim)?))
        });
        Ok(Comparison::new(builds.collect::<Result<_>>()?))
    }

    pub fn add_comparison(&mut self, comparison: &Comparison) {
        self.add_listing(ComparisonTable(comparison).to_styled_text().indent("  "));
    }

    fn get_launch(&self) -> Launch {
        Launch::with_stack(self.lesson.demo.variants[self.variant].stack_bytes)
    }
}

impl At {
    fn find_position(self, demo: &Demo, sim: &mut Sim) -> Result<TracePosition> {
        match self {
            Self::Start => Ok(TracePosition { instructions: 0, end: None }),
            Self::End => LocationSpec::End.find_position(sim, 1),
            Self::Line(anchor, text) => {
                let lines = (1..).zip(demo.source.lines());
                let mut below = lines.skip_while(|(_, line)| !line.contains(anchor));
                let found = below.find(|(_, line)| line.contains(text));
                let (number, _) = found.expect("a lesson quotes only its demo's source");
                LocationSpec::Line(demo.file_name(), number).find_position(sim, 1)
            }
        }
    }
}

impl StackCapture {
    /// The innermost frame of `function`.
    pub(super) fn find_frame(&self, function: &str) -> Result<Subject<'_>> {
        let found = self.stack_layout.iter_frames().find(|frame| frame.function == function);
        found.map(Subject).with_context(|| format!("`{function}` has no frame"))
    }

    /// The low 32 bits of the register with this name, such as "di".
    pub(super) fn read_int_register(&self, register: &str) -> i32 {
        let index = (0..16).find(|&index| register_name(index, self.width).ends_with(register));
        self.registers.general[index.expect("a lesson names only real registers")] as i32
    }
}

impl<'a> Subject<'a> {
    /// For an array, its first row.
    pub fn find_slot(self, name: &str) -> Result<&'a Slot> {
        let is_it = |slot: &&Slot| slot.name == name || slot.name.starts_with(&format!("{name}["));
        let found = self.0.slots.iter().rfind(is_it);
        found.with_context(|| format!("`{}` has no slot for `{name}`", self.0.function))
    }

    /// "rbp-4".
    pub fn format_offset(self, name: &str) -> Result<String> {
        Ok(self.0.offset_of(self.find_slot(name)?.address.0))
    }

    /// "`x` = 5 at rbp-4".
    pub fn describe_slot(self, name: &str) -> Result<String> {
        Ok(format!("`{name}` = {} at {}", self.find_slot(name)?.value, self.format_offset(name)?))
    }

    /// "`00 02 00 00`".
    pub fn format_bytes(self, name: &str) -> Result<String> {
        Ok(format!("`{}`", Vec::from_iter(self.find_slot(name)?.shown_bytes()).join(" ")))
    }
}

/// The first row is the heading, and the last column wraps.
fn format_step_table(rows: Vec<[String; 4]>) -> StyledText {
    const SENTENCE_COLUMNS: usize = 56;
    let mut table = Table::new([Column::left(2).with_styled_gap(); 4]);
    for (index, [text, rsp, rbp, sentence]) in rows.into_iter().enumerate() {
        let sentence = textwrap::fill(&sentence.replace('`', ""), SENTENCE_COLUMNS);
        let style = if index == 0 { Style::Faint } else { Style::Normal };
        table.add_row([text, rsp, rbp, sentence].map(|cell| (style, cell)));
    }
    table.to_styled_text()
}
