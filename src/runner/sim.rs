//! Runs a program in the emulator.

use super::{Pipes, Run, Snapshot, Task};
use crate::backtrace::Backtrace;
use anyhow::{Context, Result, anyhow, bail};
use stackmon::{Diagnosis, Frame, FrameState};
use stackmon_binary::variables::little_endian;
use stackmon_process::{Memory, Termination};
use stackmon_sim::{Call, CallPath, Error, Machine, Stop};
use std::time::Instant;

/// How many instructions run between two looks at the clock.
const SLICE: u64 = 1 << 21;

/// A program in the sim.
pub struct Sim<'a> {
    /// What it runs.
    pub task: &'a Task<'a>,
    /// The emulated machine.
    pub machine: Machine,
    /// Its input and output.
    pub pipes: Pipes,
    started: Instant,
}

impl<'a> Sim<'a> {
    /// Loads the program, and stops before its first instruction.
    pub fn new(task: &'a Task, pipes: Pipes) -> Result<Self> {
        let machine = Machine::new(&task.to_job()).with_context(|| cannot_run(task))?;
        Ok(Self { task, machine, pipes, started: Instant::now() })
    }

    /// The same run again, from its start.
    pub fn replay(&self) -> Result<Self> {
        Self::new(self.task, Pipes::replaying(&self.pipes.input))
    }

    /// Runs to the next stop, or until `instructions` have run in all. There is no time-out.
    pub fn run_to(&mut self, instructions: u64) -> Result<Stop> {
        let budget = instructions.saturating_sub(self.machine.instruction_count());
        let stop = self.machine.run(&mut self.pipes, budget);
        self.add_error_context(stop)
    }

    /// Runs to the next stop, or for so short a while that a time-out is noticed in time.
    pub fn run_slice(&mut self, most_instructions: u64) -> Result<Stop> {
        let stop = self.machine.run_slice(&mut self.pipes, most_instructions);
        self.add_error_context(stop)
    }

    /// Takes one step, as the trap flag counts them.
    pub fn step(&mut self) -> Result<Stop> {
        let stop = self.machine.step(&mut self.pipes);
        self.add_error_context(stop)
    }

    /// Runs to the next breakpoint, watchpoint or end. Running out of time is an end.
    pub fn resume(&mut self) -> Result<Stop> {
        loop {
            match self.run_slice(SLICE)? {
                Stop::Budget if self.is_out_of_time() => {
                    return Ok(Stop::Ended(Termination::Timeout));
                }
                Stop::Budget => {}
                stop => return Ok(stop),
            }
        }
    }

    /// Runs to the end.
    pub fn finish(&mut self) -> Result<Termination> {
        loop {
            if let Stop::Ended(end) = self.resume()? {
                return Ok(end);
            }
        }
    }

    /// What the program has done, given that it ended so.
    pub fn capture_run(&self, end: Termination) -> Run {
        self.build_run(self.capture_snapshot(), end)
    }

    /// The same without a copy of the stack, which may be very large.
    pub fn borrow_run(&self, end: Termination) -> Run<&[u8]> {
        self.build_run(self.read_state(), end)
    }

    fn build_run<B: AsRef<[u8]>>(&self, mut last: Snapshot<B>, end: Termination) -> Run<B> {
        last.capture_other_stack(&self.task.program.binary, |address| self.read_word(address));
        Run {
            end,
            diagnosis: last.diagnose(end, &self.task.program.binary),
            last,
            stdout: self.pipes.stdout.clone(),
            stderr: self.pipes.stderr.clone(),
            unserved: self.machine.process().unsupported_syscalls().to_vec(),
        }
    }

    /// If `end` is an overflow of the program's first stack, counts the faulting access in the
    /// peaks. The machine does so by itself only for an access in or near the guard.
    pub fn count_overflow_in_peak(&mut self, end: Termination) {
        if !matches!(end, Termination::Fault(_)) {
            return;
        }
        let (run, binary) = (self.borrow_run(end), &self.task.program.binary);
        if run.diagnosis == Diagnosis::Overflow
            && run.last.get_other_stack_overflow_bytes(end, binary).is_none()
        {
            self.machine.count_fault_in_peak();
        }
    }

    /// The present state.
    pub fn capture_snapshot(&self) -> Snapshot {
        self.read_state()
    }

    fn read_state<'s, B: AsRef<[u8]> + From<&'s [u8]>>(&'s self) -> Snapshot<B> {
        let (process, memory) = (self.machine.process(), self.machine.memory());
        let layout = process.layout();
        let touched = stackmon::touched_bytes(
            memory.get_bytes(layout.get_stack_range()).as_chunks().0.iter().copied(),
        );
        let stack = memory.get_bytes(layout.stack_low..process.stack_end());
        let width = self.task.program.binary.width();
        Snapshot::new(width, &self.machine.registers(), layout, touched, stack)
    }

    /// The word of the program's width at `address`, if the program could read it.
    pub fn read_word(&self, address: u64) -> Option<u64> {
        let bytes = self
            .machine
            .memory()
            .get_readable_bytes(address, self.machine.width().get_byte_count())?;
        Some(little_endian(bytes) as u64)
    }

    /// Whether the program has run on a stack of its own making.
    pub fn has_switched_stacks(&self) -> bool {
        self.machine.has_left_stack() || self.has_unreliable_shadow_stack()
    }

    /// Whether the program has switched stacks in a way that one shadow stack cannot follow.
    pub fn has_unreliable_shadow_stack(&self) -> bool {
        let (rsp, layout) = (self.machine.registers().rsp(), self.machine.process().layout());
        let is_elsewhere =
            rsp < layout.get_guard_range().start && self.machine.memory().get_protection(rsp).write;
        is_elsewhere
            || self.machine.has_returned_without_call()
                && self.read_word(self.machine.registers().rip).is_some()
    }

    /// The calls that are live now.
    pub fn get_backtrace(&self) -> Backtrace {
        self.get_backtrace_before(0)
    }

    /// The same for a run that has reached `end`.
    pub fn get_final_backtrace(&self, end: Termination) -> Backtrace {
        self.get_backtrace_before(super::get_final_instruction_bytes(end))
    }

    fn get_backtrace_before(&self, final_instruction_bytes: u64) -> Backtrace {
        let (registers, binary) = (self.machine.registers(), &self.task.program.binary);
        let has_left_stack = self.machine.has_left_stack()
            && registers.rsp() < self.machine.process().layout().get_guard_range().start;
        if has_left_stack || self.has_unreliable_shadow_stack() {
            let mut state = Snapshot { final_instruction_bytes, ..self.read_state::<&[u8]>() };
            state.capture_other_stack(binary, |address| self.read_word(address));
            return state.get_backtrace(binary);
        }
        let rsp = binary.get_rsp_after_probes(&registers, |address| self.read_word(address));
        let rip = registers.rip.wrapping_sub(final_instruction_bytes);
        self.backtrace_of(self.machine.shadow_stack(), rip, rsp)
    }

    /// The frames of a shadow stack, whose innermost function is at `rip` and reaches down to `rsp`.
    pub fn backtrace_of(&self, calls: &CallPath, rip: u64, rsp: u64) -> Backtrace {
        let binary = &self.task.program.binary;
        let layout = self.machine.process().layout();
        let top_of = |call: Call| call.slot + binary.width().get_byte_count();
        let callers =
            calls.iter().rev().map(|call| (call.return_address, top_of(call), FrameState::Calling));
        let tops = calls.iter().rev().map(top_of).chain([layout.stack_start]);
        let frames = [(rip, rsp, FrameState::Innermost)].into_iter().chain(callers).zip(tops);
        Backtrace::new(
            binary,
            frames.map(|((address, rsp, state), top)| {
                // A frame with one end on another stack, or at a wild rsp, has no size.
                let bytes = top.checked_sub(rsp).filter(|_| rsp >= layout.get_guard_range().start);
                Frame { address, rsp, bytes: bytes.map_or(0, |bytes| bytes as u32), state }
            }),
        )
    }

    /// Whether the task's time has run out.
    pub fn is_out_of_time(&self) -> bool {
        self.started.elapsed() > self.task.timeout + self.pipes.waited
    }

    /// Turns what says nothing about the program into an error that says where it happened.
    fn add_error_context(&mut self, stop: Result<Stop, Error>) -> Result<Stop> {
        if let Some(error) = self.pipes.error.take() {
            return Err(anyhow!(error).context("cannot pass on the program's input or output"));
        }
        let cause = match stop {
            Ok(Stop::Ended(Termination::Unsupported(refusal))) => refusal.to_string(),
            Ok(stop) => return Ok(stop),
            Err(ref error @ Error::Unsupported { feature: Some(ref feature), .. }) => format!(
                "{error}, since {feature} is beyond baseline x86-64; rebuild with -march=x86-64 \
                 (32-bit: -march=pentium4; Rust: -C target-cpu=x86-64) and no -m flag for it"
            ),
            Err(error) => error.to_string(),
        };
        bail!("{}: in {}: {cause}", cannot_run(self.task), self.get_backtrace().describe_location())
    }
}

fn cannot_run(task: &Task) -> String {
    format!("cannot run {}", task.program.name)
}
