//! The dispatcher: the loop that runs blocks and handles the events between them.

use crate::blocks::{BlockCache, MAX_BLOCK_LENGTH};
use crate::cpu::Segment;
use crate::guest::Guest;
use crate::op::{BlockExit, HandlerExit, Op};
use crate::{Error, Machine, Stop, decode, instructions};
use stackmon::Exception;
use stackmon_process::{Convention, Effect, Streams, Termination};

/// Which of `Machine::run`, `run_slice` and `step` is running.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RunMode {
    Exact,
    /// Returns early after an instruction that can be slow.
    Slice,
    Step,
}

impl Machine {
    /// Runs until the instruction count reaches `deadline`, or something else stops it.
    pub(crate) fn run_until(
        &mut self,
        streams: &mut dyn Streams,
        deadline: u64,
        mode: RunMode,
    ) -> Result<Stop, Error> {
        let is_single_step = mode == RunMode::Step;
        let mut was_slow = false;
        loop {
            if let Some(stop) = self.handle_pending_events() {
                return Ok(stop);
            }
            if self.guest.instruction_count >= deadline || was_slow && mode == RunMode::Slice {
                return Ok(Stop::Budget);
            }
            let deadline = deadline.min(self.guest.trap_after.unwrap_or(u64::MAX));
            let interpreter_deadline = if is_single_step {
                deadline
            } else {
                self.jit.run_hot_code(&mut self.guest, &self.blocks.stop_addresses, deadline)
            };
            match self.run_blocks(interpreter_deadline, is_single_step) {
                LoopExit::Continue => {}
                LoopExit::Breakpoint => return Ok(Stop::Breakpoint),
                LoopExit::FetchFault => self.termination = self.guest.fault.map(Termination::Fault),
                LoopExit::Exited(reason, op) => {
                    self.handle_block_exit(reason, &op, deadline, streams)?;
                    was_slow = matches!(reason, BlockExit::Syscall | BlockExit::Int80)
                        || self.guest.memory.code_is_stale;
                }
            }
        }
    }

    /// Handles the events that the last instruction or the caller left pending: modified code, the
    /// trap flag and watchpoint hits.
    fn handle_pending_events(&mut self) -> Option<Stop> {
        let guest = &mut self.guest;
        guest.exit_requested = false;
        if guest.memory.code_is_stale {
            self.blocks.clear(&mut guest.memory);
        }
        if self.termination.is_none() && guest.trap_after == Some(guest.instruction_count) {
            guest.raise_exception(Exception::DEBUG);
            self.termination = guest.fault.map(Termination::Fault);
        }
        let hit = guest.watchpoints.hit.take();
        self.termination.map(Stop::Ended).or(hit.map(Stop::Watchpoint))
    }

    /// Runs one block with all checks, and then the hot loop.
    fn run_blocks(&mut self, deadline: u64, is_single_step: bool) -> LoopExit {
        let lookup = self.blocks.find_block(&mut self.guest, is_single_step);
        if !lookup.is_ok_and(|block| !block.is_at_stop_address) && self.handle_stop_address() {
            return LoopExit::Breakpoint;
        }
        let Ok(block) = lookup else { return LoopExit::FetchFault };
        let guest = &mut *self.guest;
        let ops = self.blocks.get_ops(block);
        let budget = (deadline - guest.instruction_count).min(ops.len() as u64);
        let mut exit = run_ops(guest, &ops[..budget as usize]);
        if exit.is_none() && !is_single_step {
            exit = run_cached_blocks(guest, &self.blocks, deadline);
        }
        exit.map_or(LoopExit::Continue, |(reason, op)| LoopExit::Exited(reason, *op))
    }

    /// Records an entry into the measured function, and returns whether a breakpoint stops the run
    /// at rip.
    fn handle_stop_address(&mut self) -> bool {
        let guest = &mut self.guest;
        let stop_addresses = &self.blocks.stop_addresses;
        if stop_addresses.measured.contains(&guest.cpu.rip) {
            guest.stack.enter_measured(guest.cpu.rip, guest.cpu.rsp(), guest.cpu.width);
        }
        let position = Some((guest.instruction_count, guest.cpu.rip));
        stop_addresses.breakpoints.contains(&guest.cpu.rip)
            && std::mem::replace(&mut self.skipped_breakpoint, position) != position
    }

    /// Makes the next run ignore a breakpoint at the current rip.
    pub(crate) fn skip_breakpoint(&mut self) {
        self.skipped_breakpoint = Some((self.guest.instruction_count, self.guest.cpu.rip));
    }

    /// Completes `op`, which exited its block for `reason` and has been counted.
    fn handle_block_exit(
        &mut self,
        reason: BlockExit,
        op: &Op,
        deadline: u64,
        streams: &mut dyn Streams,
    ) -> Result<(), Error> {
        let guest = &mut self.guest;
        let target = std::mem::replace(&mut guest.cpu.rip, op.get_next_rip());
        match reason {
            BlockExit::PendingEvent => guest.cpu.rip = target,
            BlockExit::Jump | BlockExit::SlowPath => {
                unreachable!("handlers and the hot loop consume these exits")
            }
            BlockExit::Syscall => self.handle_system_call(Convention::Syscall, op, streams),
            BlockExit::Int80 => self.handle_system_call(Convention::Int80, op, streams),
            BlockExit::Trap => self.termination = guest.fault.map(Termination::Fault),
            BlockExit::Repeat => {
                guest.cpu.rip = op.rip();
                let budget =
                    if guest.exit_requested { 0 } else { deadline - guest.instruction_count };
                guest.instruction_count += instructions::repeat_in_bulk(guest, op, budget);
                self.skip_breakpoint();
            }
            BlockExit::Fault | BlockExit::Unsupported => {
                guest.cpu.rip = op.rip();
                guest.instruction_count -= 1;
                if let (BlockExit::Unsupported, Ok(instruction)) =
                    (reason, guest.fetch_instruction())
                {
                    return Err(decode::create_unsupported_error(&instruction));
                }
                self.termination = guest.fault.map(Termination::Fault);
            }
        }
        Ok(())
    }

    fn handle_system_call(&mut self, convention: Convention, op: &Op, streams: &mut dyn Streams) {
        let guest = &mut self.guest;
        let mut registers = guest.cpu.get_registers();
        guest.memory.write_log = Some(Vec::new());
        let effect = self.process.handle_syscall(
            convention,
            &mut registers,
            &mut guest.memory,
            &mut DynStreams(streams),
        );
        guest.cpu.set_registers(&registers);
        for range in guest.memory.write_log.take().into_iter().flatten() {
            guest.record_write(op.rip(), range);
        }
        match effect {
            Effect::None => {}
            Effect::FsBase(base) => guest.cpu.segment_bases[Segment::Fs as usize] = base,
            Effect::GsBase(base) => guest.cpu.segment_bases[Segment::Gs as usize] = base,
            Effect::ThreadArea(base) => guest.set_thread_area(base),
            Effect::Terminate(termination) => self.termination = Some(termination),
        }
    }
}

/// Runs and counts `ops`. Returns the exit reason and the op that exited, unless the reason is a
/// jump.
#[inline(always)]
fn run_ops<'a>(guest: &mut Guest, ops: &'a [Op]) -> Option<(BlockExit, &'a Op)> {
    let mut rest = ops.iter();
    let first = rest.next()?;
    let HandlerExit { reason, position } = (first.handler)(guest, first, rest);
    guest.instruction_count = guest.instruction_count.wrapping_add(u64::from(position) + 1);
    (reason != BlockExit::Jump).then(|| (reason, &ops[usize::from(position)]))
}

/// The hot loop: runs blocks while the next one is cached, is not at a stop address and fits the
/// budget.
#[inline(never)]
fn run_cached_blocks<'a>(
    guest: &mut Guest,
    blocks: &'a BlockCache,
    deadline: u64,
) -> Option<(BlockExit, &'a Op)> {
    let last_start = deadline.saturating_sub(MAX_BLOCK_LENGTH.into());
    while guest.instruction_count < last_start {
        if let Some(exit) = run_ops(guest, blocks.find_recent_ops(guest.cpu.rip)?) {
            return Some(exit);
        }
    }
    None
}

/// Why `run_blocks` returned.
enum LoopExit {
    Continue,
    Breakpoint,
    /// Fetching the instruction at rip faulted.
    FetchFault,
    Exited(BlockExit, Op),
}

/// Erases the caller's `Streams` type, so that the dispatcher is compiled once, in this crate, with
/// optimisation.
struct DynStreams<'a>(&'a mut dyn Streams);

impl Streams for DynStreams<'_> {
    fn read(&mut self, max_bytes: usize) -> &[u8] {
        self.0.read(max_bytes)
    }

    fn write(&mut self, stream: stackmon_process::Stream, bytes: &[u8]) {
        self.0.write(stream, bytes);
    }
}
