//! The sentence for a step that calls, returns, jumps to another function or discards frames.

use super::step_description::Facts;
use crate::util::text::Count;
use iced_x86::{FlowControl, Mnemonic};
use stackmon::Registers;
use stackmon_process::Memory;

impl Facts<'_> {
    /// `None` if the step stays in its function and ends no call.
    pub(super) fn describe_control_flow(&self) -> Option<String> {
        let instruction = &self.site.instruction;
        let rip = self.trace.registers().rip;
        let next = self.trace.code.get_site(rip);
        let from = &self.site.function;
        let to = &next.function;
        let rsp = self.get_register_name(Registers::RSP);
        let result = self.format_result_clause();
        Some(match (instruction.mnemonic(), &self.library) {
            (Mnemonic::Ret, Some((library, _))) => {
                format!("`{from}` returns to `{library}`{result}, and `{to}` runs next.")
            }
            (_, Some((library, instruction_count))) => format!(
                "`{from}` {} `{library}`, which {}.",
                self.get_transfer_verb(),
                self.describe_library_effect(*instruction_count)
            ),
            (Mnemonic::Call, _) => format!(
                "`{from}` calls `{to}`: {rsp} drops by {}, and the return address {:#x} is stored there.",
                self.trace.sim.machine.width().get_byte_count(),
                instruction.next_ip()
            ),
            (Mnemonic::Ret, _) if self.was_damaged(self.before.rsp()) => {
                format!("`{from}` returns through its overwritten return address, to {rip:#x}.")
            }
            (Mnemonic::Ret, _) => {
                format!(
                    "`{from}` returns to `{to}`{result}: `ret` takes the return address off the stack."
                )
            }
            _ if self.has_switched_stacks() => format!("{rsp} moves to another stack."),
            // `pop` ends a call in `call next; pop`, which made no frame.
            (mnemonic, _) if self.min_depth < self.depth_before && mnemonic != Mnemonic::Pop => {
                format!(
                    "{rsp} rises by {}, which discards {}.",
                    Count(self.trace.registers().rsp().abs_diff(self.before.rsp())),
                    self.describe_discarded_frames()
                )
            }
            _ if to == from
                || !next.is_named()
                || instruction.flow_control() == FlowControl::Next =>
            {
                return None;
            }
            _ if self.is_at_function_start() => {
                format!(
                    "`{from}` jumps to `{to}`, which takes over its frame and its return address."
                )
            }
            _ => format!("`{from}` jumps into {}.", self.describe_destination()),
        })
    }

    /// " with 15 in eax", or nothing for a function without a result.
    pub(super) fn format_result_clause(&self) -> String {
        self.result.as_ref().map(|result| format!(" with {result}")).unwrap_or_default()
    }

    pub(super) fn get_transfer_verb(&self) -> &'static str {
        if self.site.instruction.mnemonic() == Mnemonic::Call { "calls" } else { "jumps to" }
    }

    /// What a library function did in `instruction_count` instructions, as a verb phrase.
    fn describe_library_effect(&self, instruction_count: u64) -> String {
        let rip = self.trace.registers().rip;
        let next = self.trace.code.get_site(rip);
        let to = &next.function;
        let is_call = self.site.instruction.mnemonic() == Mnemonic::Call;
        // A switch to a coroutine also deepens the shadow stack, and resumes inside a function.
        let has_called = self.trace.get_depth() > self.min_depth
            && (next.is_library || self.is_at_function_start());
        let has_discarded = self.min_depth < self.depth_before;
        let mut effects = vec![format!("runs {} instructions", Count(instruction_count))];
        let written = self.get_written_slots();
        let write_effect =
            (!written.is_empty()).then(|| format!("writes to {}", self.describe_slots(&written)));

        let last_effect = if has_called && !has_discarded {
            return format!("calls `{to}`");
        } else if is_call && !has_discarded && rip == self.site.instruction.next_ip() {
            write_effect.unwrap_or("leaves the live frames as they were".to_owned())
        } else if self.has_returned {
            effects.insert(0, "takes over its frame".to_owned());
            effects.extend(write_effect);
            if has_called || self.min_depth + 1 < self.depth_before {
                format!("returns; `{to}` runs next")
            } else {
                format!("returns to `{to}`")
            }
        } else {
            if self.has_switched_stacks() {
                effects.push("switches stacks".to_owned());
            } else if has_discarded {
                effects.push(format!("discards {}", self.describe_discarded_frames()));
            }
            if has_called {
                format!("calls `{to}`")
            } else {
                format!("transfers control to {}", self.describe_destination())
            }
        };
        format!("{} and {last_effect}", effects.join(", "))
    }

    /// A switch also ends calls in the shadow stack, but their frames are only suspended.
    fn has_switched_stacks(&self) -> bool {
        let memory = self.trace.sim.machine.memory();
        let pointers = [self.before.rsp(), self.trace.registers().rsp()];
        let [was_on_first, is_on_first] = pointers.map(|rsp| self.trace.stack().contains(&rsp));
        let is_writable = |&rsp: &u64| memory.get_protection(rsp.wrapping_sub(1)).write;
        was_on_first != is_on_first && pointers.iter().all(is_writable)
            || self.library.as_ref().is_some_and(|(name, _)| name == "swapcontext")
    }

    fn describe_discarded_frames(&self) -> String {
        let function = &self.site.function;
        match self.depth_before - self.min_depth - 1 {
            0 => format!("the frame of `{function}`"),
            1 => format!("the frames of `{function}` and its caller"),
            caller_count => {
                format!("the frames of `{function}` and {} callers", Count(caller_count as u64))
            }
        }
    }

    /// "`main`, at line 12".
    fn describe_destination(&self) -> String {
        let next = self.trace.code.get_site(self.trace.registers().rip);
        let line = next.get_place().line.map(|line| format!(", at line {line}"));
        format!("`{}`{}", next.function, line.unwrap_or_default())
    }

    fn is_at_function_start(&self) -> bool {
        let rip = self.trace.registers().rip;
        self.trace.code.binary.function_at(rip).is_some_and(|it| it.addresses.start == rip)
    }
}
