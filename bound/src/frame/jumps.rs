//! Jumps and returns: which stay in the function, which are tail calls, and which leave it.

use super::Known;
use super::state::{RAX, RSP, State, WhichStack};
use super::summary::{Exit, Target, Trouble};
use super::value::{Base, Reach, Value};
use super::walk::{Needs, Walk};
use iced_x86::{Instruction, Mnemonic};

impl Walk<'_> {
    /// Whether rsp is at the function's return address.
    pub fn is_balanced(&self, state: &State) -> bool {
        let rsp = state.rsp();
        rsp.base == Base::Entry && rsp.depth == self.image.word as i64
    }

    pub fn may_tail_call(&self, state: &State) -> bool {
        self.is_balanced(state) || state.stack != WhichStack::Callers
    }

    /// Where an indirect call or jump goes.
    pub fn destination(&self, state: &State, instruction: &Instruction) -> Value {
        let is_near = instruction.is_call_near_indirect() || instruction.is_jmp_near_indirect();
        if is_near { self.machine.read(state, instruction, 0) } else { Value::Computed }
    }

    pub fn jump(&mut self, state: &State, from: u64, to: u64, known: &Known) -> Result<(), Needs> {
        let is_own = self.extent.as_ref().is_some_and(|own| own.addresses.contains(&to));
        let is_inlined = || {
            let is_function = self.may_tail_call(state) && self.image.is_start(to);
            self.image.is_code(to) && self.image.stub_slot(to).is_none() && !is_function
        };
        if is_own || to == self.start || is_inlined() {
            self.arrive(from, to, state);
        } else {
            self.tail_call(state, from, &Vec::from_iter(self.target_at(to)), known)?;
        }
        Ok(())
    }

    pub fn jump_through(
        &mut self,
        state: &State,
        ip: u64,
        value: Value,
        known: &Known,
    ) -> Result<(), Needs> {
        let arms = match value {
            Value::ReturnAddress => {
                self.returned(state, -state.rsp().depth);
                return Ok(());
            }
            Value::Constant(address) => Some(vec![address]),
            Value::Choice(bits) => Some(self.machine.choices.addresses(bits)),
            Value::Entry(table) => {
                if !matches!(table.reach, Reach::UpTo(_)) && table.origin.is_none() {
                    self.add_open_jump(ip, state);
                }
                match self.read_jump_table(state, ip, table) {
                    Some(arms) if arms.is_complete || !self.may_tail_call(state) => {
                        Some(arms.addresses)
                    }
                    Some(arms) => {
                        arms.addresses
                            .into_iter()
                            .try_for_each(|arm| self.jump(state, ip, arm, known))?;
                        None
                    }
                    None => None,
                }
            }
            // Hand-written code jumps into a row of blocks of one size.
            Value::Steps(steps)
                if self.part_at(steps.first).is_some_and(|part| part.addresses.contains(&ip)) =>
            {
                steps.last().map(|last| (steps.first..=last).step_by(steps.stride.into()).collect())
            }
            _ => None,
        };
        if let Some(arms) = arms {
            return arms.into_iter().try_for_each(|arm| self.jump(state, ip, arm, known));
        }
        if state.stack == WhichStack::Resumed {
            self.returned(state, 0);
            return Ok(());
        }
        let targets = self.targets(value);
        let may_be_label = !matches!(value, Value::Linked(_) | Value::Argument(_));
        if may_be_label {
            self.add_open_jump(ip, state);
        }
        if self.may_tail_call(state) {
            return self.tail_call(state, ip, &targets, known);
        }
        // With the frame still there, this is a `goto` through a pointer.
        self.has_framed_goto |= may_be_label;
        let labels = if may_be_label { self.list_taken_labels(ip) } else { Vec::new() };
        let has_label = labels.into_iter().any(|label| self.may_goto(state, ip, label));
        if !has_label || targets.contains(&Target::Unknown) {
            self.note_calls(state, ip, &[Target::Unknown], true, known)?;
            self.summary.exit =
                Exit::either(self.summary.exit, Some(Exit::standard(self.image.word)));
        }
        Ok(())
    }

    fn add_open_jump(&mut self, ip: u64, state: &State) {
        self.open_jumps.insert(ip, state.clone());
        self.has_new_open_jumps = true;
    }

    /// Makes tail calls of the jumps that cannot be told from one by their table.
    pub fn add_folded_tail_calls(&mut self, known: &Known) -> Result<(), Needs> {
        for (site, table) in self.list_shared_table_jumps() {
            let (state, targets) =
                (self.open_jumps[&site].clone(), self.targets(Value::Entry(table)));
            self.summary.has_goto = true;
            self.tail_call(&state, site, &targets, known)?;
        }
        Ok(())
    }

    /// Sends the open jumps to the labels whose address is taken.
    pub fn enter_taken_labels(&mut self) {
        let Some(&first_site) = self.open_jumps.keys().next() else { return };
        let part_count = self.list_parts().len();
        if !std::mem::take(&mut self.has_new_open_jumps) && part_count == self.part_count {
            return;
        }
        self.part_count = part_count;
        let (mut part, mut labels) = (self.part_at(first_site), self.list_taken_labels(first_site));
        let jumps = self.open_jumps.clone();
        for (&site, state) in &jumps {
            if self.part_at(site) != part {
                (part, labels) = (self.part_at(site), self.list_taken_labels(site));
            }
            for &label in &labels {
                // The jump is a tail call to every function whose address is taken, too.
                let is_tail_call = self.may_tail_call(state) && self.image.is_start(label);
                if !is_tail_call && self.may_goto(state, site, label) {
                    self.summary.has_goto = true;
                    self.arrive(site, label, state);
                }
            }
        }
    }

    fn tail_call(
        &mut self,
        state: &State,
        ip: u64,
        targets: &[Target],
        known: &Known,
    ) -> Result<(), Needs> {
        let Some(exit) = self.note_calls(state, ip, targets, true, known)? else { return Ok(()) };
        if !self.may_tail_call(state) {
            self.give_up(ip, Trouble::Unbalanced);
        }
        let mut after = state.clone();
        self.resume_after(&mut after, exit, Value::ReturnAddress);
        self.returned(&after, exit.popped_bytes);
        self.machine.stores_return_address |= exit.returns_twice;
        Ok(())
    }

    /// Any kind of return instruction.
    pub fn leave(
        &mut self,
        state: &State,
        instruction: &Instruction,
        known: &Known,
    ) -> Result<(), Needs> {
        let (ip, word) = (instruction.ip(), self.image.word);
        let top = state.slot(state.rsp(), word).unwrap_or(Value::Opaque);
        let mut after = state.clone();
        after.set_rsp(state.rsp().raised(instruction.stack_pointer_increment().into()));
        let is_pushed = state.rsp().depth > word as i64;
        match (instruction.mnemonic(), top) {
            (Mnemonic::Ret, Value::ReturnAddress) => self.returned(state, -after.rsp().depth),
            // `push label; ret` is a jump, and so is the far return that reloads cs.
            (_, Value::Constant(address)) if self.image.is_code(address) => {
                self.jump(&after, ip, address, known)?;
            }
            // A retpoline, or the end of a subroutine within the function.
            (Mnemonic::Ret, _) if self.has_local_call && is_pushed && state.rsp().is_exact() => {
                self.jump_through(&after, ip, top, known)?;
            }
            (Mnemonic::Ret, _) if state.stack == WhichStack::Callers => {
                self.give_up(ip, Trouble::Unbalanced);
            }
            (Mnemonic::Ret, _) => self.returned(state, 0),
            (Mnemonic::Retf, _) if is_pushed => {
                self.note_calls(&after, ip, &[Target::Unknown], true, known)?;
                self.returned(state, 0);
            }
            (mnemonic, _) => {
                self.summary.ends_interrupt |=
                    matches!(mnemonic, Mnemonic::Iretd | Mnemonic::Iretq);
                self.returned(state, 0);
            }
        }
        Ok(())
    }

    fn returned(&mut self, state: &State, popped_bytes: i64) {
        let mut exit = Exit { popped_bytes, ..Exit::standard(self.image.word) };
        if state.stack == WhichStack::Callers {
            // Hand-written code may change a register that the ABI tells it to keep.
            exit.preserved &= self.machine.saved | 1 << RSP;
        }
        for number in 0..16 {
            match state.register(number) {
                Value::Argument(same) if usize::from(same) == number => {
                    exit.preserved |= 1 << number
                }
                Value::ReturnAddress => exit.return_address_in = Some(number),
                _ => {}
            }
        }
        self.summary.exit = Exit::either(self.summary.exit, Some(exit));
        match state.register(RAX) {
            Value::Constant(address) if self.image.is_code(address) => {
                self.summary.results.insert(address);
            }
            Value::Choice(bits) => {
                self.summary.results.extend(self.machine.choices.addresses(bits))
            }
            _ => self.summary.has_other_results = true,
        }
    }

    /// Notes that the path at `ip` cannot be followed. Callers must take it to return.
    pub fn give_up(&mut self, ip: u64, trouble: Trouble) {
        self.summary.troubles.insert(ip, trouble);
        self.summary.exit = Exit::either(self.summary.exit, Some(Exit::standard(self.image.word)));
        self.summary.has_other_results = true;
    }
}
