//! The check that the control-flow graph is complete. An instruction of the function that no edge
//! reaches must be padding, data, or dead code after a call that never returns. Any other is counted:
//! control gets there by `__builtin_longjmp`, a nested function's `goto`, a patched instruction, a
//! kernel's fault table, or a jump whose targets were underestimated.

use super::state::{State, WhichStack};
use super::value::{Base, Pointer};
use super::walk::{Walk, is_padding};
use crate::ranges::{find_gaps, merge_ranges};
use iced_x86::{FlowControl, Instruction, Mnemonic};
use std::collections::BTreeMap;
use std::ops::Range;

impl Walk<'_> {
    /// Goes on at the first instruction that is neither reached nor explained.
    pub fn enter_unreached_code(&mut self, fuel: &mut u64) {
        let unreached = self.list_unreached_instructions();
        *fuel = fuel.saturating_sub((self.followed.len() + unreached.len()) as u64);
        let named = self.find_named_instruction(&unreached);
        let Some(address) = named.or_else(|| self.find_unexplained_instruction(unreached)) else {
            return;
        };
        let Some(mut state) = self.deepest.clone() else { return };
        state.forget_values(self.image);
        // LLVM gives a block without predecessors the CFI of the function's entry.
        match self.row_at(address).and_then(|row| row.depth) {
            Some(depth) if named.is_some() => state.set_rsp(Pointer { depth, base: Base::Entry }),
            _ if state.rsp().base == Base::Dynamic => {}
            depth => {
                // No label is deeper than the deepest instruction, so this depth is an upper limit.
                let base = Base::Anchor(address as u32);
                state.set_rsp(Pointer { base, depth: state.rsp().depth.max(depth.unwrap_or(0)) });
                state.stack = WhichStack::New;
                self.estimated_bases.push(base);
                self.may_run_unreached_code |=
                    named.is_some() || self.has_truncated_table || !self.open_jumps.is_empty();
            }
        }
        self.arrive(self.start, address, &state);
    }

    /// Keeps the state from which unreached code is entered: that with the whole frame in place.
    pub fn note_depth(&mut self, state: &State) {
        let is_deeper = self.deepest.as_ref().is_none_or(|old| state.rsp().depth > old.rsp().depth);
        if is_deeper && !self.estimated_bases.contains(&state.rsp().base) {
            self.deepest = Some(state.clone());
        }
    }

    /// The instructions of the function's parts that have not been followed, apart from fillers.
    fn list_unreached_instructions(&mut self) -> BTreeMap<u64, Instruction> {
        let parts = self.list_parts();
        merge_ranges(&mut self.followed);
        let mut unreached = BTreeMap::new();
        for gap in parts.iter().flat_map(|part| find_gaps(part, &self.followed)) {
            let code = Vec::from_iter(self.image.binary.decode_range(gap.clone()));
            // Bytes that do not decode are data, which hand-written code keeps among its instructions.
            if !code.iter().any(Instruction::is_invalid)
                && !code.iter().all(|it| is_filler(it, &gap))
            {
                unreached.extend(code.into_iter().map(|one| (one.ip(), one)));
            }
        }
        unreached.retain(|address, _| !self.labels.contains_key(address));
        unreached
    }

    /// The first of `unreached` whose address is taken, or that is a landing pad.
    fn find_named_instruction(&self, unreached: &BTreeMap<u64, Instruction>) -> Option<u64> {
        let is_taken = |&address: &u64| !self.mentions.labels(address..address + 1).is_empty();
        if let Some(label) = unreached.keys().copied().find(is_taken) {
            return Some(label);
        }
        // Without a symbol or CFI, nothing says where the function ends, and so what is unreached.
        if self.extent.is_none() && self.machine.saves_rsp {
            let mut stored = self.machine.stored_code_addresses.iter().copied();
            return stored.find(|address| !self.labels.contains_key(address));
        }
        // With `-fnon-call-exceptions`, a faulting instruction leads to a landing pad too.
        let is_followed = |code: &Range<u64>| {
            self.followed.iter().any(|run| run.start < code.end && code.start < run.end)
        };
        let mut pads = self.pads.values().flatten();
        Some(
            pads.find(|pad| unreached.contains_key(&pad.address) && is_followed(&pad.calls))?
                .address,
        )
    }

    fn find_unexplained_instruction(
        &mut self,
        mut unreached: BTreeMap<u64, Instruction>,
    ) -> Option<u64> {
        // An arm that was cut from its table may happen to follow a call that never returns.
        let mut dead = if self.has_truncated_table { Vec::new() } else { self.dead_ends.clone() };
        while let Some(address) = dead.pop() {
            let Some(instruction) = unreached.remove(&address) else { continue };
            self.summary.has_dead_code = true;
            let (next, target) = (instruction.next_ip(), instruction.near_branch_target());
            match instruction.flow_control() {
                FlowControl::UnconditionalBranch => dead.push(target),
                FlowControl::ConditionalBranch => dead.extend([next, target]),
                FlowControl::Call | FlowControl::IndirectCall => {
                    dead.push(next);
                    dead.extend(self.find_landing_pad(address));
                }
                FlowControl::Return | FlowControl::IndirectBranch => {}
                _ => dead.push(next),
            }
        }
        let is_padding_jump = |one: &Instruction| {
            one.is_jmp_short_or_near() && self.labels.contains_key(&one.near_branch_target())
        };
        let mut remaining = unreached.into_values();
        remaining.find(|one| !is_filler(one, &(0..0)) && !is_padding_jump(one)).map(|one| one.ip())
    }
}

/// Whether assemblers put it in `gap` for alignment, or compilers where control cannot arrive.
fn is_filler(instruction: &Instruction, gap: &Range<u64>) -> bool {
    is_padding(instruction)
        || matches!(instruction.mnemonic(), Mnemonic::Int3 | Mnemonic::Ud2 | Mnemonic::Hlt)
        || instruction.is_jmp_short_or_near() && instruction.near_branch_target() == gap.end
}
