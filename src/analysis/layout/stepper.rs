//! A run as steps of the user's code. A call to a library is one step.

use super::result::describe_result;
use super::step_description::Facts;
use super::view::View;
use super::{Detail, LayoutBuilder, Site, StackLayout, Trace, step_description};
use anyhow::Result;
use iced_x86::Mnemonic;
use serde::Serialize;
use stackmon_process::Termination;
use stackmon_sim::Stop;
use std::ops::Range;
use std::rc::Rc;

/// The most separate writes of one step that are kept.
const MAX_WRITES: usize = 64;

/// Steps through a trace.
pub struct Stepper<'a> {
    /// The run.
    pub trace: Trace<'a>,
    /// The frames now.
    pub stack_layout: StackLayout,
    layout_builder: LayoutBuilder<'a>,
    enters_libraries: bool,
}

/// What one step did.
pub struct Step {
    /// The instruction that it began with.
    pub site: Rc<Site>,
    /// In words. Names from the program stand between backticks.
    pub sentence: String,
    /// The register that it set, if `sentence` is about a read or about no stack access.
    pub register_change: Option<RegisterChange>,
    /// Which of several steps is the one to tell of.
    pub importance: Importance,
    /// What it wrote to the stack, apart from frames that it also ended.
    pub writes: Vec<Range<u64>>,
    /// The lowest rsp or write.
    pub lowest: u64,
    /// The same, leaving out what a library's own frames took.
    pub own_lowest: u64,
    /// Why it is the last, if it is.
    pub end: Option<Termination>,
}

/// The new value of a general register.
#[derive(Serialize)]
pub struct RegisterChange {
    /// Its index in `Registers::general`.
    pub index: usize,
    /// As wide as the instruction's operand, and at least 32 bits.
    pub name: String,
    /// As [`format_number`](super::format_number) formats it.
    pub value: String,
}

impl Step {
    /// The sentence, with the register change.
    pub fn format_sentence(&self) -> String {
        match &self.register_change {
            Some(RegisterChange { name, value, .. }) => {
                format!("{}; {name} is now {value}.", self.sentence.trim_end_matches('.'))
            }
            None => self.sentence.clone(),
        }
    }
}

/// How much a step matters to the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Importance {
    Nothing,
    Read,
    Write,
    Call,
    Damage,
}

impl<'a> Stepper<'a> {
    /// Begins where `trace` is.
    pub fn new(mut trace: Trace<'a>, detail: Detail) -> Self {
        let mut layout_builder = LayoutBuilder::new(trace.sim.task.program, detail);
        let stack_layout = layout_builder.build_layout(&mut trace, None);
        Self { trace, stack_layout, layout_builder, enters_libraries: detail.libraries }
    }

    /// Takes a step. Inside a library it gives up once `limit` instructions have run in all.
    pub fn advance(&mut self, limit: u64) -> Result<Step> {
        let trace = &mut self.trace;
        let (before, depth) = (*trace.registers(), trace.get_depth());
        let site = trace.code.get_site(before.rip);
        let floor = trace.sim.machine.process().layout().get_guard_range().start;
        let (mut writes, mut lowest) = (Vec::<Range<u64>>::new(), u64::MAX);
        let (mut instructions, mut library) = (0, None);
        let mut min_depth = depth;
        let mut has_returned = false;
        let return_address = trace.calls.last().map(|call| call.return_address);
        let result = if site.instruction.mnemonic() == Mnemonic::Ret {
            let view = View::new(trace, depth);
            describe_result(&view, self.layout_builder.variables.get_result(&view))
        } else {
            None
        };
        let end = loop {
            let stop = trace.step()?;
            if min_depth == depth && trace.get_depth() < depth {
                has_returned = return_address == Some(trace.registers().rip);
            }
            min_depth = min_depth.min(trace.get_depth());
            instructions += 1;
            let rsp = trace.registers().rsp();
            lowest = lowest.min(if rsp >= floor { rsp } else { before.rsp() });
            for written in trace.sim.machine.last_writes() {
                if trace.stack().contains(&written.start) {
                    lowest = lowest.min(written.start);
                    if instructions == 1 || written.end > before.rsp() {
                        add_write(&mut writes, written);
                    }
                }
            }
            if let Stop::Ended(end) = stop {
                break Some(end);
            }
            let next = trace.code.get_site(trace.registers().rip);
            if self.enters_libraries
                || !next.is_library
                || trace.sim.machine.instruction_count() >= limit
            {
                break None;
            }
            // The linker's stub has no name, and the function behind it has.
            if library.is_none() && next.places[0].function.is_some() {
                library = Some(next.function.clone());
            }
        };
        if site.instruction.mnemonic() == Mnemonic::Call && instructions > 1 {
            writes.iter_mut().for_each(|written| written.start = written.start.max(before.rsp()));
            writes.retain(|written| !written.is_empty());
        }
        // What runs after `main` has returned is no part of its depth.
        if site.instruction.mnemonic() == Mnemonic::Ret && matches!(end, Some(Termination::Exit(_)))
        {
            lowest = before.rsp();
        }
        let own_lowest = if instructions == 1 { lowest } else { before.rsp().max(lowest) };

        let stack_layout = self.layout_builder.build_layout(trace, None);
        let earlier = std::mem::replace(&mut self.stack_layout, stack_layout);
        let facts = Facts {
            trace: &self.trace,
            site: &site,
            before: &before,
            depth_before: depth,
            min_depth,
            has_returned,
            result,
            library: library.map(|name| (name, instructions - 1)),
            writes: &writes,
            earlier: &earlier,
            later: &self.stack_layout,
        };
        let (sentence, importance) = match end {
            Some(_) => step_description::describe_last_step(&facts),
            None => step_description::describe_step(&facts),
        };
        let register_change =
            if importance <= Importance::Read { facts.get_register_change() } else { None };
        Ok(Step { site, sentence, register_change, importance, writes, lowest, own_lowest, end })
    }
}

fn add_write(writes: &mut Vec<Range<u64>>, new: &Range<u64>) {
    let touches = |old: &Range<u64>| old.start <= new.end && new.start <= old.end;
    match writes
        .iter()
        .rposition(touches)
        .or((writes.len() == MAX_WRITES).then_some(MAX_WRITES - 1))
    {
        Some(index) => super::extend_range(&mut writes[index], new),
        None => writes.push(new.clone()),
    }
}
