//! Goes through a function's control flow until what is known at each label stops changing.

use super::Known;
use super::join::{Choices, Join};
use super::operands::Machine;
use super::state::{RAX, State};
use super::summary::{Interruption, Summary, Trouble, Usage};
use super::tables::JumpTable;
use super::value::{Base, Pointer, Value};
use crate::image::{Extent, Image};
use crate::pointers::Mentions;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use stackmon_binary::unwind::{LandingPad, StackRow};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The walk cannot go on until the function at this address has a summary.
pub(super) struct Needs(pub u64);

pub(super) struct Walk<'a> {
    pub image: &'a Image<'a>,
    pub mentions: &'a Mentions<'a>,
    pub start: u64,
    pub extent: Option<Extent>,
    pub machine: Machine<'a>,
    pub summary: Summary,
    pub labels: BTreeMap<u64, Label>,
    pending: BTreeSet<u64>,
    /// Where to go on after [`Needs`].
    paused: Option<(u64, State)>,
    /// Jumps that may go to any label whose address is taken.
    pub open_jumps: BTreeMap<u64, State>,
    /// Whether `open_jumps` or the number of parts has changed since they were sent to their labels.
    pub has_new_open_jumps: bool,
    pub part_count: usize,
    /// By the jump that reads them.
    pub jump_tables: BTreeMap<u64, JumpTable>,
    /// Whether one of them is neither a tail call nor a `switch`.
    pub has_framed_goto: bool,
    /// Whether a jump table was taken to end before its index had to.
    pub has_truncated_table: bool,
    /// The instructions that follow calls which never return.
    pub dead_ends: Vec<u64>,
    /// The bases of rsp in unreached code whose depth is only an upper limit.
    pub estimated_bases: Vec<Base>,
    /// Whether a jump or a table may lead there. If not, it is counted, but changes no other code's values.
    pub may_run_unreached_code: bool,
    pub pads: BTreeMap<u64, Vec<LandingPad>>,
    pub last_described_part: Range<u64>,
    pub rows: BTreeMap<u64, Vec<StackRow>>,
    /// On the second try, unwind rules say which calls do not return, or pop an argument.
    pub consults_rules: bool,
    pub has_local_call: bool,
    has_conflict: bool,
    /// The runs of instructions that have been followed.
    pub followed: Vec<Range<u64>>,
    /// The first state in which rsp is at its deepest.
    pub deepest: Option<State>,
}

pub(super) struct Label {
    /// Boxed, because the map moves its values at each insertion.
    pub state: Box<State>,
    /// How often a loop has come back here with a pointer deeper than before.
    growths: u8,
}

impl<'a> Walk<'a> {
    pub fn new(image: &'a Image<'a>, mentions: &'a Mentions<'a>, start: u64) -> Self {
        let state = State::on_entry(image.word);
        let usage = Usage { bytes: image.word, ..Usage::default() };
        let is_program_entry = Some(start) == image.program_entry;
        Self {
            image,
            mentions,
            start,
            extent: image.extent_at(start),
            machine: Machine {
                image,
                choices: Choices::default(),
                usage,
                saved: 0,
                is_program_entry,
                loads_return_address: false,
                stores_return_address: false,
                saves_rsp: false,
                stored_code_addresses: BTreeSet::new(),
            },
            summary: Summary::default(),
            labels: BTreeMap::from([(start, Label { state: state.into(), growths: 0 })]),
            pending: BTreeSet::from([start]),
            paused: None,
            open_jumps: BTreeMap::new(),
            has_new_open_jumps: false,
            part_count: 0,
            jump_tables: BTreeMap::new(),
            has_framed_goto: false,
            has_truncated_table: false,
            dead_ends: Vec::new(),
            estimated_bases: Vec::new(),
            may_run_unreached_code: false,
            pads: BTreeMap::new(),
            last_described_part: 0..0,
            rows: BTreeMap::new(),
            consults_rules: false,
            has_local_call: false,
            has_conflict: false,
            followed: Vec::new(),
            deepest: None,
        }
    }

    pub fn run(&mut self, known: &Known, fuel: &mut u64) -> Result<(), Needs> {
        let mut info = InstructionInfoFactory::new();
        loop {
            while let Some((address, state)) = self.paused.take().or_else(|| self.next_label()) {
                self.follow(address, state, known, fuel, &mut info)?;
                if *fuel == 0 {
                    self.give_up(self.start, Trouble::TooComplex);
                    return Ok(());
                }
            }
            self.add_folded_tail_calls(known)?;
            self.enter_taken_labels();
            if self.pending.is_empty() {
                self.enter_unreached_code(fuel);
            }
            if !self.pending.is_empty() {
                continue;
            }
            let is_doubtful = self.has_conflict || !self.summary.troubles.is_empty();
            if self.consults_rules || !is_doubtful {
                return Ok(());
            }
            *self =
                Self { consults_rules: true, ..Self::new(self.image, self.mentions, self.start) };
        }
    }

    pub fn finish(self) -> Summary {
        let mut summary = Summary { usage: self.machine.usage, ..self.summary };
        let is_leaf = summary.calls.values().all(|call| call.is_tail);
        let usage = &mut summary.usage;
        let has_red_zone = self.image.word == 8 && (is_leaf || usage.uses_red_zone);
        if has_red_zone && usage.has_lost_pointer && usage.has_untracked_write {
            usage.fill_red_zone(self.deepest.map_or(0, |state| state.rsp().depth));
        }
        if let Some(exit) = &mut summary.exit {
            exit.returns_twice |= self.machine.stores_return_address
                || self.machine.loads_return_address && !exit.is_thunk();
        }
        summary
    }

    fn next_label(&mut self) -> Option<(u64, State)> {
        let address = self.pending.pop_first()?;
        Some((address, State::clone(&self.labels[&address].state)))
    }

    /// Notes that control can go `from` one instruction `to` another.
    pub fn arrive(&mut self, from: u64, to: u64, state: &State) {
        let changed = match self.labels.entry(to) {
            Entry::Vacant(vacant) => {
                vacant.insert(Label { state: state.clone().into(), growths: 0 });
                true
            }
            Entry::Occupied(occupied) => {
                let (label, goes_back) = (occupied.into_mut(), to <= from);
                let is_estimated = |state: &State| self.estimated_bases.contains(&state.rsp().base);
                let mut adopted;
                let mut state = state;
                if is_estimated(state) && state.rsp().base != label.state.rsp().base {
                    if !self.may_run_unreached_code {
                        return;
                    }
                    // The label's own depth is the real one. Only the values on this path are new.
                    adopted = State::clone(&label.state);
                    adopted.forget_values(self.image);
                    state = &adopted;
                }
                self.has_conflict |= label.state.rsp() != state.rsp();
                let mut join = Join::new(self.image, &mut self.machine.choices);
                join.lost_pointer = self.machine.usage.has_lost_pointer || self.image.word == 4;
                join.gives_up_on_growth = goes_back && label.growths >= 2;
                let changed = label.state.absorb(state, &mut join);
                label.growths = label.growths.saturating_add((goes_back && join.saw_growth).into());
                self.machine.usage.has_lost_pointer |= join.lost_pointer;
                let rsp = label.state.rsp();
                if rsp.base == Base::Dynamic && self.machine.usage.allocas.is_empty() {
                    self.machine.usage.allocas.insert(from);
                }
                self.machine.usage.reach(rsp);
                changed
            }
        };
        if changed {
            self.pending.insert(to);
        }
    }

    /// Runs from `address` until control leaves, or reaches a label.
    fn follow(
        &mut self,
        address: u64,
        mut state: State,
        known: &Known,
        fuel: &mut u64,
        info: &mut InstructionInfoFactory,
    ) -> Result<(), Needs> {
        let mut decoder = self.image.binary.decoder_at(address);
        let part = self.part_at(address);
        let end = part.as_ref().map_or(u64::MAX, |part| part.addresses.end);
        let mut next_label = self.label_after(address);
        let (mut instruction, mut last) = (Instruction::default(), Mnemonic::INVALID);
        let run = self.followed.len();
        self.followed.push(address..address);
        while *fuel > 0 {
            *fuel -= 1;
            decoder.decode_out(&mut instruction);
            let (ip, next) = (instruction.ip(), instruction.next_ip());
            if instruction.is_invalid() {
                if !may_be_final(last) {
                    self.give_up(ip, Trouble::NotCode);
                }
                break;
            }
            self.followed[run].end = next;
            self.note_depth(&state);
            if instruction.mnemonic() == Mnemonic::Sti {
                self.summary.interruption.get_or_insert((ip, Interruption::Cpu));
            }
            if instruction.flow_control() == FlowControl::Next {
                self.machine.step(&mut state, &instruction, info);
            } else {
                let label_count = self.labels.len();
                match self.transfer(&mut state, &instruction, known, info) {
                    Ok(true) if self.labels.len() == label_count => {}
                    Ok(true) => next_label = self.label_after(ip),
                    Ok(false) => break,
                    Err(needs) => {
                        self.paused = Some((ip, state));
                        return Err(needs);
                    }
                }
            }
            if !is_padding(&instruction) {
                last = instruction.mnemonic();
            }

            if next >= end {
                let has_size = part.is_some_and(|part| part.has_size);
                let fell = self.fall_off(&state, &instruction, last, has_size, known);
                return fell.inspect_err(|_| self.pending.extend(self.label_at_or_before(address)));
            }
            if next > next_label {
                next_label = self.label_after(next - 1);
            }
            if next == next_label {
                self.arrive(ip, next, &state);
                break;
            }
        }
        Ok(())
    }

    /// Deals with an instruction that may go elsewhere, and says whether the next one can follow it.
    fn transfer(
        &mut self,
        state: &mut State,
        instruction: &Instruction,
        known: &Known,
        info: &mut InstructionInfoFactory,
    ) -> Result<bool, Needs> {
        let (ip, target) = (instruction.ip(), instruction.near_branch_target());
        match (instruction.flow_control(), instruction.mnemonic()) {
            (_, Mnemonic::Call) => return self.call(state, instruction, known),
            (_, Mnemonic::Int3)
            | (FlowControl::XbeginXabortXend, Mnemonic::Xabort | Mnemonic::Xend) => {
                return Ok(true);
            }
            (FlowControl::Call | FlowControl::IndirectCall | FlowControl::Interrupt, _) => {
                return Ok(self.enter_kernel(state, instruction));
            }
            (FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend, _) => {
                if !instruction.is_jcc_short_or_near() {
                    self.machine.step(state, instruction, info);
                    state.comparison = None;
                }
                if state.comparison.is_none() {
                    self.jump(state, ip, target, known)?;
                    return Ok(true);
                }
                let (mut taken, mut opposite) = (state.clone(), *instruction);
                self.machine.learn(&mut taken, instruction.condition_code());
                self.jump(&taken, ip, target, known)?;
                opposite.negate_condition_code();
                self.machine.learn(state, opposite.condition_code());
                return Ok(true);
            }
            (FlowControl::UnconditionalBranch, _) if instruction.is_jmp_far() => {
                self.jump(state, ip, instruction.far_branch32().into(), known)?;
            }
            (FlowControl::UnconditionalBranch, _) => self.jump(state, ip, target, known)?,
            (FlowControl::IndirectBranch, _) => {
                self.jump_through(state, ip, self.destination(state, instruction), known)?;
            }
            (FlowControl::Return, _) => self.leave(state, instruction, known)?,
            _ => {}
        }
        Ok(false)
    }

    /// A system call or a software interrupt. Says whether it comes back.
    pub fn enter_kernel(&mut self, state: &mut State, instruction: &Instruction) -> bool {
        if let Some(depth) = state.exposed {
            let buffer = Pointer { depth, base: Base::Inexact };
            self.machine.store_somewhere(state, Value::Stack(buffer));
            self.machine.usage.has_untracked_write = true;
        }
        let is_int = instruction.mnemonic() == Mnemonic::Int;
        let is_call = |in_64_bits: &[u64], in_32_bits: &[u64]| match state.register(RAX) {
            Value::Constant(number) if instruction.mnemonic() == Mnemonic::Syscall => {
                in_64_bits.contains(&number)
            }
            Value::Constant(number) => {
                (!is_int || instruction.immediate8() == 0x80) && in_32_bits.contains(&number)
            }
            _ => false,
        };
        // Linux's `exit`, `exit_group` and returns from a signal. Hand-written code often ends there.
        let is_unsized = !self.extent.as_ref().is_some_and(|extent| extent.has_size);
        if is_unsized && is_call(&[60, 231, 15], &[1, 252, 119, 173]) {
            return false;
        }
        // `rt_sigaction`, `sigaction` and `signal`.
        if is_call(&[13], &[174, 67, 48]) {
            self.summary.interruption.get_or_insert((instruction.ip(), Interruption::Signal));
        } else if is_int && instruction.immediate8() != 0x80 {
            self.summary.interruption.get_or_insert((instruction.ip(), Interruption::Cpu));
        }
        state.comparison = None;
        state.set_register(RAX, Value::Opaque);
        if instruction.mnemonic() == Mnemonic::Syscall {
            state.set_register(Register::RCX.number(), Value::Opaque);
            state.set_register(Register::R11.number(), Value::Opaque);
        }
        true
    }

    /// Control has reached the end of a function. Hand-written code runs on into the next one, and
    /// compiled code only seems to, after something that does not return.
    fn fall_off(
        &mut self,
        state: &State,
        instruction: &Instruction,
        last: Mnemonic,
        has_size: bool,
        known: &Known,
    ) -> Result<(), Needs> {
        let code = self.image.binary.decoder_at(instruction.next_ip()).into_iter();
        let next = code.take(64).find(|one| !is_padding(one)).map(|one| one.ip());
        let Some(next) = next.filter(|&next| self.image.is_code(next)) else { return Ok(()) };
        let is_compiled = self.image.binary.described_function(instruction.ip()).is_some();
        let is_final = match last {
            Mnemonic::Hlt | Mnemonic::Int3 => true,
            Mnemonic::Call => has_size && (is_compiled || !self.is_balanced(state)),
            _ if may_be_final(last) => has_size,
            _ => is_compiled && !self.is_balanced(state),
        };
        if is_final { Ok(()) } else { self.jump(state, instruction.ip(), next, known) }
    }

    /// The function, or part of one, that holds `address`.
    pub fn part_at(&self, address: u64) -> Option<Extent> {
        let own = self.extent.clone().filter(|own| own.addresses.contains(&address));
        own.or_else(|| self.image.extent_at(address))
    }

    fn label_after(&self, address: u64) -> u64 {
        let later = self.labels.range(address.saturating_add(1)..).next();
        later.map_or(u64::MAX, |(&label, _)| label)
    }

    fn label_at_or_before(&self, address: u64) -> Option<u64> {
        self.labels.range(..=address).next_back().map(|(&label, _)| label)
    }
}

pub(super) fn is_padding(instruction: &Instruction) -> bool {
    let is_bare =
        instruction.memory_displacement64() == 0 && instruction.memory_index() == Register::None;
    match instruction.mnemonic() {
        Mnemonic::Nop => true,
        Mnemonic::Lea => is_bare && instruction.op0_register() == instruction.memory_base(),
        _ => false,
    }
}

/// Whether code can end with such an instruction.
fn may_be_final(mnemonic: Mnemonic) -> bool {
    use Mnemonic::{Call, Hlt, Int, Int3, Syscall};
    matches!(mnemonic, Call | Hlt | Int | Int3 | Syscall)
}
