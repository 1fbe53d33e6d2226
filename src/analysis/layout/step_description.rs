//! One plain sentence on what a step did to the stack.

use super::trace::index_of;
use super::{
    Frame, Importance, RegisterChange, Role, Site, Slot, StackLayout, Trace, format_number,
};
use crate::runner::register_name;
use crate::util::text::Count;
use iced_x86::{Mnemonic, OpKind, Register};
use stackmon::Registers;
use std::ops::Range;

/// The most slots that one sentence names.
const MAX_NAMED: usize = 4;

pub struct Facts<'a> {
    /// After the step.
    pub trace: &'a Trace<'a>,
    pub site: &'a Site,
    pub before: &'a Registers,
    pub depth_before: usize,
    /// The fewest live calls at any point of the step.
    pub min_depth: usize,
    /// Whether the innermost call before the step ended by returning to its return address.
    pub has_returned: bool,
    /// For a `ret`, the function's result: "15 in eax".
    pub result: Option<String>,
    /// The library function that the step ran, and how many instructions that took.
    pub library: Option<(String, u64)>,
    pub writes: &'a [Range<u64>],
    pub earlier: &'a StackLayout,
    pub later: &'a StackLayout,
}

type StepDescription = (String, Importance);

pub fn describe_step(facts: &Facts) -> StepDescription {
    let damage = facts.describe_corruption().map(|sentence| (sentence, Importance::Damage));
    let call = || facts.describe_control_flow().map(|sentence| (sentence, Importance::Call));
    let change =
        || facts.frame_change().or_else(|| facts.describe_store()).map(|s| (s, Importance::Write));
    damage.or_else(call).or_else(change).unwrap_or_else(|| facts.describe_other())
}

/// For a step that ended the run.
pub fn describe_last_step(facts: &Facts) -> StepDescription {
    let (function, instruction) = (&facts.site.function, &facts.site.instruction);
    let sentence = facts.describe_corruption().unwrap_or_else(|| match &facts.library {
        Some(_) if instruction.mnemonic() == Mnemonic::Ret => {
            format!("`{function}` returns{}.", facts.format_result_clause())
        }
        Some((called, _)) => {
            format!(
                "`{function}` {} `{called}`, and the run ends in there.",
                facts.get_transfer_verb()
            )
        }
        None if instruction.mnemonic() == Mnemonic::Ret
            && facts.was_damaged(facts.before.rsp()) =>
        {
            format!(
                "`{function}` cannot return: its return address was overwritten, and `ret` faults."
            )
        }
        None if instruction.is_invalid() => format!("No code is at {:#x}.", facts.before.rip),
        None => {
            let text =
                facts.trace.code.format_instruction(instruction, facts.trace.sim.machine.memory());
            format!("The run ends at `{text}`.")
        }
    });
    (sentence, Importance::Damage)
}

impl Facts<'_> {
    pub(super) fn get_register_name(&self, index: usize) -> String {
        register_name(index, self.trace.sim.machine.width())
    }

    /// Whether the saved word at `address` was wrong before the step.
    pub(super) fn was_damaged(&self, address: u64) -> bool {
        let mut slots = self.earlier.slots_in(address..address.saturating_add(1));
        slots.any(|(_, slot)| slot.expected.is_some())
    }

    pub(super) fn get_written_slots(&self) -> Vec<(&Frame, &Slot)> {
        let mut slots: Vec<_> =
            self.writes.iter().flat_map(|it| self.later.slots_in(it.clone())).collect();
        slots.sort_by_key(|(_, slot)| slot.address.0);
        slots.dedup_by_key(|(_, slot)| slot.address);
        slots
    }

    /// "`x`", "the return address" or "`x` of `main`".
    fn describe_slot(&self, (frame, slot): (&Frame, &Slot)) -> String {
        let noun = match slot.role {
            Role::Argument | Role::Local if !slot.type_name.is_empty() => {
                format!("`{}`", slot.name)
            }
            Role::Local => format!("`{}`", slot.name.split(" (").next().unwrap_or_default()),
            Role::Argument => format!("the argument at {}", frame.offset_of(slot.address.0)),
            Role::Unnamed | Role::Padding if slot.overrun_of.is_some() => "padding".to_owned(),
            Role::Unnamed | Role::Padding => {
                let start = self.writes.first().map_or(0, |written| written.start);
                let at =
                    if slot.get_address_range().contains(&start) { start } else { slot.address.0 };
                format!("the slot at {}", frame.offset_of(at))
            }
            _ => format!("the {}", slot.name),
        };
        let is_innermost = || frame.top.0 == self.trace.get_frame_top(self.trace.get_depth());
        let is_own = if self.site.is_named() {
            frame.function == self.site.function
        } else {
            is_innermost()
        };
        if is_own { noun } else { format!("{noun} of `{}`", frame.function) }
    }

    pub(super) fn describe_slots(&self, slots: &[(&Frame, &Slot)]) -> String {
        let whole_arrays = slots.iter().map(|&(frame, slot)| match slot.name.split_once('[') {
            Some((array, _)) if slots.len() > 1 => {
                self.describe_slot((frame, &Slot { name: array.to_owned(), ..slot.clone() }))
            }
            _ => self.describe_slot((frame, slot)),
        });
        let mut nouns: Vec<_> = whole_arrays.collect();
        nouns.dedup();
        if nouns.len() > MAX_NAMED {
            nouns.splice(MAX_NAMED - 1.., ["more".to_owned()]);
        }
        let last = nouns.pop().unwrap_or_default();
        if nouns.is_empty() { last } else { format!("{} and {last}", nouns.join(", ")) }
    }

    fn describe_corruption(&self) -> Option<String> {
        let mut harmed = self.get_written_slots();
        // A slot may hold bytes of an earlier overrun beside those that this step wrote.
        let overruns = self.trace.overruns.borrow();
        let find_array_name = |slot: &Slot| {
            slot.overrun_of.as_ref()?;
            let Range { start, end } = slot.get_address_range();
            let mut written =
                self.writes.iter().flat_map(|it| it.start.max(start)..it.end.min(end));
            written.find_map(|address| overruns.find_array_name(&self.trace.write_history, address))
        };
        harmed.retain(|(_, slot)| slot.expected.is_some() || find_array_name(slot).is_some());
        let array = harmed.iter().find_map(|(_, slot)| find_array_name(slot));
        let is_named = |(_, slot): &(_, &Slot)| !matches!(slot.role, Role::Unnamed | Role::Padding);
        if harmed.iter().any(is_named) {
            harmed.retain(is_named);
        }
        let culprit = self.library.as_ref().map_or(&self.site.function, |(name, _)| name);
        let victims = (!harmed.is_empty()).then(|| self.describe_slots(&harmed))?;
        Some(match array {
            Some(array) => format!("`{culprit}` ran past `{array}` into {victims}."),
            None => format!("`{culprit}` overwrote {victims}."),
        })
    }

    fn frame_change(&self) -> Option<String> {
        let (after, instruction, function) =
            (self.trace.registers(), &self.site.instruction, &self.site.function);
        let [rsp, rbp] =
            [Registers::RSP, Registers::RBP].map(|index| self.get_register_name(index));
        let moved = Count(after.rsp().abs_diff(self.before.rsp()));
        let is_rbp_set = after.rbp() != self.before.rbp() && after.rbp() == after.rsp();
        Some(match instruction.mnemonic() {
            Mnemonic::Push => {
                let bytes = self.trace.sim.machine.width().get_byte_count();
                let what = match self.get_written_slots().first()? {
                    (_, slot)
                        if matches!(slot.role, Role::SavedFramePointer | Role::SavedRegister) =>
                    {
                        format!("saves the caller's {}", slot.name.trim_start_matches("saved "))
                    }
                    (_, slot) => {
                        let value = stackmon_binary::variables::little_endian(&slot.bytes);
                        format!("stores {}", format_number(value as u64, bytes))
                    }
                };
                format!("`push` lowers {rsp} by {moved}, and then {what} there.")
            }
            Mnemonic::Pop if instruction.op0_kind() == OpKind::Register => {
                let register = self.get_register_name(index_of(instruction.op0_register()));
                format!(
                    "`pop` loads {register} from the top of the stack, and then raises {rsp} by {moved}."
                )
            }
            Mnemonic::Leave if self.was_damaged(self.before.rbp()) => format!(
                "`leave` frees the locals of `{function}`, and loads {rbp} from its overwritten copy."
            ),
            Mnemonic::Leave => format!(
                "`leave` frees the locals of `{function}`, and gives the caller its {rbp} back."
            ),
            _ if is_rbp_set => format!(
                "{rbp} now points at the saved {rbp}, and anchors the frame of `{function}`."
            ),
            _ if after.rsp() < self.before.rsp() => {
                format!("{rsp} drops by {moved}, which reserves bytes and writes nothing.")
            }
            _ if after.rsp() > self.before.rsp() => {
                format!("{rsp} rises by {moved}, which frees bytes and erases nothing.")
            }
            _ => return None,
        })
    }

    fn describe_store(&self) -> Option<String> {
        let (function, written) = (&self.site.function, self.get_written_slots());
        let zone = if written.first()?.1.red_zone { ", in the red zone" } else { "" };
        Some(match written[..] {
            [(_, slot)] if slot.role == Role::Canary => {
                format!("`{function}` puts the canary between its locals and its return address.")
            }
            [(_, slot)] if !slot.value.is_empty() => {
                format!(
                    "`{function}` sets {} to `{}`{zone}.",
                    self.describe_slots(&written),
                    slot.value
                )
            }
            _ => format!("`{function}` writes to {}{zone}.", self.describe_slots(&written)),
        })
    }

    /// The general register that the step's instruction set as its first operand.
    pub fn get_register_change(&self) -> Option<RegisterChange> {
        let instruction = &self.site.instruction;
        let target = instruction.op0_register();
        if instruction.op0_kind() != OpKind::Register || !target.is_gpr() {
            return None;
        }
        let index = index_of(target);
        let value = self.trace.registers().general[index];
        if value == self.before.general[index] && instruction.mnemonic() != Mnemonic::Mov {
            return None;
        }
        let shown = if target.is_gpr64() { target } else { target.full_register32() };
        let name = format!("{shown:?}").to_lowercase();
        Some(RegisterChange { index, name, value: format_number(value, shown.size() as u64) })
    }

    fn describe_other(&self) -> StepDescription {
        let instruction = &self.site.instruction;
        let operand =
            (0..instruction.op_count()).find(|&at| instruction.op_kind(at) == OpKind::Memory);
        let address = operand.and_then(|operand| {
            instruction.virtual_address(operand, 0, |register, _, _| match register {
                Register::FS | Register::GS => None,
                _ if register.is_gpr() => Some(self.before.general[index_of(register)]),
                _ => Some(0),
            })
        });
        let source = address.and_then(|at| self.earlier.slots_in(at..at.saturating_add(1)).next());
        let verb =
            if instruction.mnemonic() == Mnemonic::Lea { "takes the address of" } else { "reads" };
        let (lead, importance) = match source {
            Some(source) => {
                let is_unset =
                    verb == "reads" && source.1.written.iter().all(|&state| state == Some(false));
                let noun = match source.1.name.split_once("[0") {
                    Some((array, rest)) if verb != "reads" && !rest.contains("].") => self
                        .describe_slot((
                            source.0,
                            &Slot { name: array.to_owned(), ..source.1.clone() },
                        )),
                    _ => self.describe_slot(source),
                };
                let warning = if is_unset { ", which was never set" } else { "" };
                (format!("`{}` {verb} {noun}{warning}", self.site.function), Importance::Read)
            }
            None => ("The stack is unchanged".to_owned(), Importance::Nothing),
        };
        (format!("{lead}."), importance)
    }
}
