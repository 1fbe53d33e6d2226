//! A frame's variables and result: from DWARF, or for assembly from `# slot` comments.

use super::named_slots;
use super::named_slots::NamedSlot;
use super::view::View;
use crate::runner::program::Program;
use rustc_hash::FxHashMap;
use stackmon_binary::variables::{FrameView, FunctionResult, Variable, Variables};

/// Caches what it has parsed.
pub struct FrameVariables<'a> {
    program: &'a Program,
    dwarf: Variables<'a>,
    /// By the function's start address.
    named_slots: FxHashMap<u64, Vec<NamedSlot>>,
}

impl<'a> FrameVariables<'a> {
    pub fn new(program: &'a Program) -> Self {
        Self { program, dwarf: Variables::new(&program.binary), named_slots: FxHashMap::default() }
    }

    /// The variables of the frame `view`. `None` if nothing describes them.
    pub fn get_variables(&mut self, view: &View) -> Option<Vec<Variable>> {
        let (address, site) = view.trace.get_running_site(view.depth);
        if !site.get_place().is_assembly() {
            return self.dwarf.of(address, view);
        }
        let program = self.program;
        let start = program.binary.function_at(address)?.addresses.start;
        let parse_slots = || {
            let place = program.binary.places(start).pop()?;
            let source = program.source_text(&place.file?)?;
            Some(named_slots::parse(&source, place.line?, program.binary.width()))
        };
        let slots =
            self.named_slots.entry(start).or_insert_with(|| parse_slots().unwrap_or_default());
        (!slots.is_empty()).then(|| slots.iter().map(|slot| slot.to_variable(view.top())).collect())
    }

    /// The result of the frame `view`, which is about to run a `ret`.
    pub fn get_result(&mut self, view: &View) -> FunctionResult {
        let (address, site) = view.trace.get_running_site(view.depth);
        if site.get_place().is_assembly() {
            FunctionResult::Undescribed
        } else {
            self.dwarf.get_result(address, view)
        }
    }
}
