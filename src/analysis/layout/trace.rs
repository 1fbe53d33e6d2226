//! Steps the sim, and learns from what the instructions do.

use super::code::{Code, Site};
use super::frame::detect_overruns;
use super::frame_variables::FrameVariables;
use super::overrun::Overruns;
use super::view::{View, Writers};
use super::write_history::{WriteHistory, WriteRecord};
use super::{TracePosition, extend_range};
use crate::runner::sim::Sim;
use anyhow::Result;
use iced_x86::{Mnemonic, OpKind, Register};
use stackmon::{Registers, Width};
use stackmon_binary::unwind::KnownRegisters;
use stackmon_sim::{Call, Stop};
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

/// How many instructions before a position have their writes recorded. Earlier ones run untraced.
pub const MAX_TRACED: u64 = 4_000_000;
/// How many of the frames that are older than the trace get their registers from the unwinder.
const MAX_UNWOUND: usize = 1024;

/// A run, with the history of its stack.
pub struct Trace<'a> {
    /// The run. Only [`Self::step`] may advance it.
    pub sim: Sim<'a>,
    /// Its instructions.
    pub code: Code<'a>,
    /// The shadow stack, which the sim keeps compressed and slow to index.
    pub(super) calls: Vec<Call>,
    pub(super) write_history: WriteHistory,
    /// The last is the innermost. Outer frames may be too old to have one.
    activations: Vec<Activation>,
    pub(super) dirty_ranges: DirtyRanges,
    pub(super) writers: Writers,
    pub(super) overruns: RefCell<Overruns>,
    /// The innermost frame whose return address was written since [`Self::update_overruns`].
    overwritten_depth: Option<usize>,
    /// Created by the first such write.
    variables: Option<FrameVariables<'a>>,
    /// The address of the system call or trap that ended the run.
    final_address: Option<u64>,
    registers: Registers,
    stack: Range<u64>,
    time: u32,
}

/// What has changed since the last layout.
#[derive(Default)]
pub(super) struct DirtyRanges {
    /// Frames at this depth or deeper have run.
    pub shallowest: usize,
    /// Covers all writes to the stack.
    pub on_stack: Range<u64>,
    pub elsewhere: Range<u64>,
}

/// What a live call has been seen to do.
#[derive(Clone, Default)]
pub(super) struct Activation {
    /// The time of its call. `None` if that was before the trace.
    pub start_time: Option<u32>,
    pub at_call: KnownRegisters,
    /// An `fxsave` image, shared by all calls between which it did not change.
    pub floats_at_call: Option<Rc<[u8; 512]>>,
    /// Slots that hold a register of the caller, with that register's index.
    pub saved: heapless::Vec<(u32, u8), 6, u8>,
    pub secret: Option<u64>,
    pub canary_slot: Option<u32>,
    /// Its lowest store below rsp since it last made a call.
    pub red_zone_low: Option<u32>,
    /// The end of what it has read above its return address.
    pub arguments_end: u32,
    /// Where its latest call should have returned to.
    pub resume: u32,
    /// The user's call that led to it, with the address of that call's return slot.
    library_call: Option<(WriteRecord, u32)>,
}

impl<'a> Trace<'a> {
    /// Repeats the run of `sim` as far as `position`.
    pub fn record_until(sim: &Sim<'a>, position: TracePosition) -> Result<Self> {
        let instructions = position.instructions;
        let mut again = sim.replay()?;
        again.run_to(instructions.saturating_sub(MAX_TRACED))?;
        let mut trace = Self::from_here(again);
        while trace.sim.machine.instruction_count() < instructions {
            if let Stop::Ended(_) = trace.step()? {
                break;
            }
        }
        Ok(trace)
    }

    /// Begins wherever `sim` is, and knows nothing of earlier writes.
    pub fn from_here(sim: Sim<'a>) -> Self {
        let process = sim.machine.process();
        let stack = process.layout().stack_low..process.stack_end();
        let activations = match sim.machine.instruction_count() {
            0 => vec![Activation { start_time: Some(0), ..Activation::default() }],
            _ => unwind_activations(&sim),
        };
        Self {
            code: Code::new(&sim.task.program.binary),
            calls: sim.machine.shadow_stack().iter().collect(),
            write_history: WriteHistory::new(stack.end),
            activations,
            dirty_ranges: DirtyRanges::default(),
            writers: Writers::default(),
            overruns: RefCell::default(),
            overwritten_depth: None,
            variables: None,
            final_address: None,
            registers: sim.machine.registers(),
            stack,
            time: 0,
            sim,
        }
    }

    /// The registers now.
    pub fn registers(&self) -> &Registers {
        &self.registers
    }

    /// The address of the next instruction. After an exit it is that of the last one, since rip has
    /// passed the system call and may be in the next function.
    pub fn get_current_address(&self) -> u64 {
        self.final_address.unwrap_or(self.registers.rip)
    }

    /// An address in the instruction that the frame at `depth` is running, and its site.
    pub(super) fn get_running_site(&self, depth: usize) -> (u64, Rc<Site>) {
        let pending = self.calls.get(depth);
        let mut address =
            pending.map_or(self.get_current_address(), |call| call.return_address - 1);
        if pending.is_none() && self.code.get_site(address).instruction.is_invalid() {
            // A return to an invalid address leaves its caller's frame innermost.
            let resume = self.get_activation(depth).and_then(|own| own.resume.checked_sub(1));
            address = resume.map_or(address, u64::from);
        }
        (address, self.code.get_site(address))
    }

    /// Brings `overruns` up to date. An overrun reaches a caller's frame through a return address, so
    /// the arrays of a frame whose return address was written are checked while they still exist.
    pub(super) fn update_overruns(&mut self) {
        self.overruns.get_mut().extend(&self.write_history);
        let overwritten_depth = self.overwritten_depth.take();
        let Some(depth) = overwritten_depth.filter(|&depth| depth <= self.get_depth()) else {
            return;
        };
        if self
            .overruns
            .get_mut()
            .find_array_name(&self.write_history, self.calls[depth - 1].slot)
            .is_some()
        {
            return;
        }
        let mut variables =
            self.variables.take().unwrap_or_else(|| FrameVariables::new(self.sim.task.program));
        let view = View::new(self, depth);
        detect_overruns(&view, &variables.get_variables(&view).unwrap_or_default());
        self.variables = Some(variables);
    }

    /// The stack's mapping, with the arguments.
    pub fn stack(&self) -> &Range<u64> {
        &self.stack
    }

    /// How many calls are live.
    pub fn get_depth(&self) -> usize {
        self.calls.len()
    }

    pub(super) fn get_activation(&self, depth: usize) -> Option<&Activation> {
        self.activations.get((depth + self.activations.len()).checked_sub(self.get_depth() + 1)?)
    }

    /// Runs one instruction.
    pub fn step(&mut self) -> Result<Stop> {
        let (before, depth) = (self.registers, self.get_depth());
        let (site, top) = (self.code.get_site(before.rip), self.get_frame_top(depth));
        let returns_to = self.calls.last().map(|call| call.return_address);
        if self.overwritten_depth.is_some() && !site.is_library {
            self.update_overruns();
        }
        let stop = self.sim.step()?;
        if matches!(stop, Stop::Ended(_)) && site.instruction.mnemonic() != Mnemonic::Call {
            self.final_address.get_or_insert(before.rip);
        }
        let live = self.sim.machine.shadow_stack();
        self.calls.truncate(live.len());
        self.calls.extend(live.last().filter(|_| live.len() > depth));
        self.registers = self.sim.machine.registers();
        self.time = self.time.saturating_add(1);
        self.note_frame(&site, &before, top);
        self.note_writes(&site, &before, depth, top);

        let now = self.get_depth();
        self.dirty_ranges.shallowest = self.dirty_ranges.shallowest.min(depth).min(now);
        if now > depth {
            self.note_call(&site, &before);
        } else if now < depth {
            self.activations.truncate(self.activations.len().saturating_sub(depth - now));
            if self.activations.is_empty() {
                self.activations.push(Activation::default());
            }
            get_innermost(&mut self.activations).resume = returns_to.unwrap_or_default() as u32;
        }
        Ok(stop)
    }

    /// rsp just before the call that made the frame at `depth`.
    pub(super) fn get_frame_top(&self, depth: usize) -> u64 {
        let machine = &self.sim.machine;
        match depth.checked_sub(1).and_then(|index| self.calls.get(index)) {
            Some(call) => call.slot + machine.width().get_byte_count(),
            None => machine.process().layout().stack_start,
        }
    }

    fn note_frame(&mut self, site: &Site, before: &Registers, top: u64) {
        let (own, instruction) = (get_innermost(&mut self.activations), &site.instruction);
        let rsp = self.registers.rsp();
        if rsp < before.rsp() && !instruction.is_stack_instruction() {
            // New room holds only what finished calls left there.
            let kept = own.red_zone_low.map_or(u64::MAX, u64::from);
            self.write_history.clear(&(rsp..before.rsp().min(kept)));
        } else if rsp > before.rsp() {
            own.saved.retain(|&(slot, _)| u64::from(slot) >= rsp);
        }
        if site.loads_canary() && own.canary_slot.is_none() {
            own.secret = Some(self.registers.general[index_of(instruction.op0_register())]);
        }
        let base = match instruction.memory_base().full_register() {
            Register::RSP => before.rsp(),
            Register::RBP if before.rbp() < top => before.rbp(),
            _ => return,
        };
        let is_plain = instruction.memory_index() == Register::None
            && instruction.mnemonic() != Mnemonic::Lea
            && instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        let address = base.wrapping_add(instruction.memory_displacement64()) as u32;
        if is_plain && u64::from(address) >= top {
            let end = address.saturating_add(instruction.memory_size().size() as u32);
            own.arguments_end = own.arguments_end.max(end);
        }
    }

    fn note_writes(&mut self, site: &Site, before: &Registers, depth: usize, top: u64) {
        let (own, width) = (get_innermost(&mut self.activations), self.sim.machine.width());
        let instruction = before.rip as u32;
        for written in self.sim.machine.last_writes() {
            if !self.stack.contains(&written.start) {
                extend_range(&mut self.dirty_ranges.elsewhere, written);
                continue;
            }
            extend_range(&mut self.dirty_ranges.on_stack, written);
            if written.end > top - width.get_byte_count() {
                let older_calls = &self.calls[..depth.min(self.calls.len())];
                let overwritten_depth = find_overwritten_depth(older_calls, written, width);
                self.overwritten_depth = self.overwritten_depth.max(overwritten_depth);
            }
            let slot = written.start as u32;
            let mut mark = WriteRecord { time: self.time, instruction, origin: instruction };
            if let Some((call, return_slot)) = own.library_call.filter(|_| site.is_library) {
                mark.origin = call.origin;
                mark.time = if slot > return_slot { call.time } else { mark.time };
            }
            self.write_history.set(written, mark);
            if written.start < self.registers.rsp() {
                own.red_zone_low = Some(own.red_zone_low.unwrap_or(slot).min(slot));
            }
            let is_word = written.end - written.start == width.get_byte_count();
            let Some(index) = site.stored_register().filter(|_| is_word).map(index_of) else {
                continue;
            };
            let value = Some(before.general[index]);
            let is_first_save = own.saved.iter().all(|&(_, other)| usize::from(other) != index);
            if own.secret == value && own.canary_slot.is_none() {
                own.canary_slot = Some(slot);
            } else if depth > 0
                && is_preserved(index, width)
                && own.at_call.get(index) == value
                && is_first_save
            {
                // There is room for every preserved register.
                let _ = own.saved.push((slot, index as u8));
            }
        }
    }

    fn note_call(&mut self, site: &Site, before: &Registers) {
        let (caller, instruction) = (get_innermost(&mut self.activations), before.rip as u32);
        caller.red_zone_low = None;
        let call = WriteRecord { time: self.time, instruction, origin: instruction };
        let own_call = Some((call, self.registers.rsp() as u32));
        let library_call = if site.is_library { caller.library_call } else { own_call };
        let at_call = KnownRegisters::all(before, self.sim.machine.width());
        let floats = self.sim.machine.fxsave();
        let unchanged = caller.floats_at_call.clone().filter(|earlier| **earlier == floats);
        let (start_time, floats_at_call) =
            (Some(self.time), unchanged.or_else(|| Some(Rc::new(floats))));
        self.activations.push(Activation {
            start_time,
            at_call,
            floats_at_call,
            library_call,
            ..Activation::default()
        });
    }
}

/// The depth of the innermost frame whose return address shares a byte with `written`.
fn find_overwritten_depth(calls: &[Call], written: &Range<u64>, width: Width) -> Option<usize> {
    let depth = calls.partition_point(|call| call.slot + width.get_byte_count() > written.start);
    (calls[..depth].last()?.slot < written.end).then_some(depth)
}

fn get_innermost(activations: &mut [Activation]) -> &mut Activation {
    activations.last_mut().expect("the running function always has one")
}

/// A general register's index in [`Registers::general`].
pub(super) fn index_of(register: Register) -> usize {
    register.full_register().number() % 16
}

fn is_preserved(index: usize, width: Width) -> bool {
    let all = KnownRegisters::all(&Registers::default(), width);
    all.preserved(width).get(index).is_some()
}

/// The innermost frames of a run that is under way, as far as the unwind rules tell of them.
fn unwind_activations(sim: &Sim) -> Vec<Activation> {
    let snapshot = sim.capture_snapshot();
    let frames: Vec<_> =
        snapshot.create_unwinder(&sim.task.program.binary).take(MAX_UNWOUND).collect();
    let pairs = frames.windows(2).zip(sim.machine.shadow_stack().iter().rev());
    let agreed = pairs.take_while(|(pair, call)| {
        pair[0].top == Some(call.slot + snapshot.width.get_byte_count())
    });
    let activations = agreed.map(|(pair, _)| {
        let rbp_slot = pair[0].rbp_slot.filter(|&slot| slot >= pair[0].rsp);
        let saved = rbp_slot.map(|slot| (slot as u32, Registers::RBP as u8)).into_iter().collect();
        Activation { at_call: pair[1].registers, saved, ..Activation::default() }
    });
    let mut activations: Vec<_> = activations.collect();
    activations.reverse();
    if activations.is_empty() { vec![Activation::default()] } else { activations }
}
