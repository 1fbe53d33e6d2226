//! Names the bytes of one frame.

use super::slot_map::SlotMap;
use super::view::View;
use super::{Frame, Role, Site, Variable, format_number};
use crate::backtrace::short_name;
use crate::runner::register_name;
use crate::util::text::Address;
use stackmon::{Registers, Width};
use stackmon_binary::variables::{self as dwarf, FrameView, Home, Piece, Values};
use stackmon_process::Memory;
use stackmon_process::layout::RED_ZONE_BYTES;
use std::ops::Range;

/// What decides how one frame is drawn.
pub struct Plan<'a> {
    pub view: &'a View<'a>,
    /// The instruction that it is running.
    pub address: u64,
    pub site: &'a Site,
    /// `None` if nothing describes them.
    pub variables: Option<Vec<dwarf::Variable>>,
    /// The end of the arguments that it passed to its callee, which are drawn with the callee.
    pub callee_end: u64,
    pub shows_all: bool,
    pub value_characters: usize,
}

impl Plan<'_> {
    pub fn build_frame(&self) -> Frame {
        let (view, top) = (self.view, self.view.top());
        let saved = self.saved_registers();
        let has_frame_pointer = saved.contains(&(view.rbp(), Registers::RBP));
        let (base_register, base) = if has_frame_pointer {
            (register_name(Registers::RBP, view.width()), view.rbp())
        } else if self.rsp() == view.rsp() {
            (register_name(Registers::RSP, view.width()), view.rsp())
        } else {
            ("top".to_owned(), top)
        };
        let inlined = self.site.places.iter().rev().filter(|place| place.inlined);
        let mut frame = Frame {
            function: self.site.function.clone(),
            inlined: inlined.filter_map(|place| place.function.clone()).collect(),
            file: self.site.get_place().file.clone(),
            line: self.site.get_place().line,
            address: Address(
                view.pending_call().map_or(view.trace.registers().rip, |call| call.return_address),
            ),
            top: Address(top),
            bytes: top - self.rsp(),
            base_register,
            base: Address(base),
            slots: Vec::new(),
            variables: Vec::new(),
        };

        let mut slot_map =
            SlotMap::new(view, self.get_low_address()..self.get_high_address(), self.shows_all);
        self.claim_linkage(&mut slot_map, &saved);
        let (in_scope, others): (Vec<_>, Vec<_>) =
            self.iter_variables().partition(|it| it.in_scope);
        for variable in in_scope {
            let in_frame = add_variable_slots(&mut slot_map, variable);
            frame.variables.push(self.describe_variable(variable, &frame, in_frame));
        }
        for variable in others {
            add_variable_slots(&mut slot_map, variable);
        }
        let mut overruns = view.trace.overruns.borrow_mut();
        overruns.detect(view, &mut slot_map.arrays);
        frame.slots = slot_map.finish(self.variables.is_some());
        overruns.mark_slots(&view.trace.write_history, &mut frame.slots);
        frame
    }

    fn iter_variables(&self) -> impl Iterator<Item = &dwarf::Variable> {
        self.variables.iter().flatten()
    }

    /// A frame that is partly on another stack, or at a wild rsp, has only its return address here.
    fn rsp(&self) -> u64 {
        let (view, top) = (self.view, self.view.top());
        let machine = &view.trace.sim.machine;
        let is_contiguous = view.rsp() <= top
            && if view.is_on_other_stack() {
                machine.memory().get_readable_bytes(view.rsp(), top - view.rsp()).is_some()
            } else {
                view.rsp() >= machine.process().layout().get_guard_range().start
            };
        if is_contiguous { view.rsp() } else { view.get_call().map_or(top, |call| call.slot) }
    }

    fn get_low_address(&self) -> u64 {
        let (view, rsp) = (self.view, self.rsp());
        if view.pending_call().is_some() || view.width() == Width::Bits32 {
            return rsp.max(self.callee_end).min(view.top());
        }
        let stored = view.get_activation().and_then(|own| own.red_zone_low).map(u64::from);
        let is_leaf = view.trace.code.is_in_body_of_leaf(self.address);
        let declared =
            self.iter_variables().filter(|_| is_leaf).filter_map(dwarf::Variable::address);
        let red_zone = rsp.saturating_sub(RED_ZONE_BYTES)..rsp;
        declared.chain(stored).filter(|at| red_zone.contains(at)).min().unwrap_or(rsp)
    }

    /// The end of the arguments that lie above the return address.
    fn get_high_address(&self) -> u64 {
        let (view, top, word) = (self.view, self.view.top(), self.view.width().get_byte_count());
        let Some(caller) = view.depth.checked_sub(1) else { return top };
        let limit =
            view.trace.get_frame_top(caller).saturating_sub(if caller > 0 { word } else { 0 });
        let read =
            view.get_activation().map(|own| own.arguments_end.into()).filter(|&end| end <= limit);
        let mut end = top.max(read.unwrap_or(top));
        let parameters =
            self.iter_variables().filter(|it| it.is_parameter && it.inlined_from.is_none());
        let mut homes: Vec<_> =
            parameters.filter_map(|it| Some((it.address()?, it.of_type.bytes))).collect();
        homes.sort_unstable();
        for (start, bytes) in homes {
            // One that lies farther off was passed by reference, and is the caller's.
            if (top..=end.next_multiple_of(16)).contains(&start)
                && start.saturating_add(bytes) <= limit
            {
                end = end.max(start + bytes);
            }
        }
        top + (end - top).next_multiple_of(word)
    }

    /// Each slot that holds a register of the caller, with that register's index.
    fn saved_registers(&self) -> Vec<(u64, usize)> {
        let (view, own) = (self.view, self.view.get_activation());
        let seen = own.iter().flat_map(|own| &own.saved);
        let mut saved: Vec<_> = seen.map(|&(slot, index)| (slot.into(), index.into())).collect();
        // A frame whose writes were not recorded shows its frame pointer by where rbp points.
        let is_unrecorded =
            own.is_none_or(|own| own.start_time.is_none()) || view.is_on_other_stack();
        if is_unrecorded
            && saved.is_empty()
            && view
                .get_call()
                .is_some_and(|call| call.slot - view.width().get_byte_count() == view.rbp())
        {
            saved.push((view.rbp(), Registers::RBP));
        }
        saved
    }

    /// The words that the call, the prologue and the stack protector put there.
    fn claim_linkage(&self, slot_map: &mut SlotMap, saved: &[(u64, usize)]) {
        let (view, own, word) =
            (self.view, self.view.get_activation(), self.view.width().get_byte_count());
        let mut claim = |address: u64, role, name: String, expected: Option<u64>| {
            let slot = slot_map.add_slot(address..address + word, role, name)?;
            let found = view.read_word(address)?;
            slot.expected = expected.filter(|&expected| expected != found).map(Address);
            slot.value = match (role, slot.expected) {
                (Role::ReturnAddress, None) => {
                    match &view.trace.code.get_site(found - 1).get_place().function {
                        Some(caller) => format!("{found:#x} in {}", short_name(caller)),
                        None => format!("{found:#x}"),
                    }
                }
                (Role::SavedRegister, _) => format_number(found, word),
                _ => format!("{found:#x}"),
            };
            Some(())
        };
        let Some(call) = view.get_call() else { return };
        claim(
            call.slot,
            Role::ReturnAddress,
            "return address".to_owned(),
            Some(call.return_address),
        );
        for &(slot, index) in saved {
            let name = format!("saved {}", register_name(index, view.width()));
            match index {
                Registers::RBP => {
                    claim(slot, Role::SavedFramePointer, name, Some(call.frame_pointer))
                }
                _ => claim(
                    slot,
                    Role::SavedRegister,
                    name,
                    own.and_then(|own| own.at_call.get(index)),
                ),
            };
        }
        if let Some((slot, secret)) = own.and_then(|own| own.canary_slot.zip(own.secret)) {
            claim(slot.into(), Role::Canary, "canary".to_owned(), Some(secret));
        }
    }

    fn describe_variable(
        &self,
        variable: &dwarf::Variable,
        frame: &Frame,
        in_frame: bool,
    ) -> Variable {
        let view = self.view;
        // Below the frame, the bytes are someone else's leftovers.
        let dead = view.trace.sim.machine.process().layout().get_guard_range().start
            ..self.get_low_address();
        let has_no_room = variable.address().is_some_and(|address| dead.contains(&address));
        let home = |piece: &Piece| match piece.home {
            Home::Memory(_) if has_no_room && self.rsp() != view.rsp() => {
                "not known at this point".to_owned()
            }
            Home::Memory(_) if has_no_room => "no slot at this point".to_owned(),
            Home::Memory(address) if in_frame => frame.offset_of(address),
            Home::Memory(address) => format!("{address:#x}"),
            Home::Register(name, _) => name.to_owned(),
            Home::Computed(_) => "computed".to_owned(),
            Home::OptimisedAway => "optimised away".to_owned(),
            Home::Unknown => "not known at this point".to_owned(),
        };
        let values = Values {
            binary: view.trace.code.binary,
            frame: view,
            most_characters: self.value_characters,
        };
        Variable {
            name: variable.name.to_string(),
            inlined_from: variable.inlined_from.as_deref().map(str::to_owned),
            parameter: variable.is_parameter,
            type_name: variable.of_type.name.clone(),
            value: if has_no_room { "<unknown>".to_owned() } else { variable.value(&values) },
            location: variable.pieces.iter().map(home).collect::<Vec<_>>().join(", "),
            in_frame,
            has_room: !has_no_room,
        }
    }
}

/// Records the overruns of the arrays among `variables`, in the frame `view`, without drawing it.
pub fn detect_overruns(view: &View, variables: &[dwarf::Variable]) {
    let mut slot_map = SlotMap::new(view, view.trace.stack().clone(), false);
    let (in_scope, others): (Vec<_>, Vec<_>) = variables.iter().partition(|it| it.in_scope);
    for variable in in_scope.into_iter().chain(others) {
        add_variable_slots(&mut slot_map, variable);
    }
    view.trace.overruns.borrow_mut().detect(view, &mut slot_map.arrays);
}

/// Gives a variable its rows, and says whether they show all of it.
fn add_variable_slots(slot_map: &mut SlotMap, variable: &dwarf::Variable) -> bool {
    let role = if variable.is_parameter { Role::Argument } else { Role::Local };
    let name = match &variable.inlined_from {
        Some(function) => format!("{function}'s {}", variable.name),
        None => variable.name.to_string(),
    };
    if let Some(address) = variable.address() {
        return slot_map.add_variable(address, &variable.of_type, role, name);
    }
    for Piece { offsets: Range { start, end }, home } in &variable.pieces {
        if let &Home::Memory(address) = home {
            let name = format!("{name} (bytes {start}..{})", end.saturating_sub(1));
            slot_map.add_slot(address..address.saturating_add(end - start), role, name);
        }
    }
    false
}
