//! The public interface: one run of one program.

use crate::blocks::BlockCache;
use crate::cpu::Cpu;
use crate::dispatch::RunMode;
use crate::guest::Guest;
use crate::jit::Jit;
use crate::stack::StackTracker;
use crate::{
    CallPath, DamagedReturn, Error, GuestMemory, InexactInstruction, Peak, Stop, Tier, Watch,
};
use stackmon::{Registers, Width};
use stackmon_process::layout::PAGE_BYTES;
use stackmon_process::{Job, Layout, Process, Streams, Termination};
use std::ops::Range;

/// A loaded program and its CPU. The same job and input always give the same run.
///
/// Instructions are counted as the trap flag counts them: each iteration of a `rep` counts as one,
/// and an instruction that faults does not count.
pub struct Machine {
    pub(crate) guest: Box<Guest>,
    pub(crate) blocks: BlockCache,
    pub(crate) jit: Jit,
    pub(crate) process: Process,
    pub(crate) termination: Option<Termination>,
    /// The instruction count and rip at which a breakpoint no longer stops the run.
    pub(crate) skipped_breakpoint: Option<(u64, u64)>,
    last_writes: Vec<Range<u64>>,
}

impl Machine {
    /// Loads `job`, and stops before its first instruction.
    pub fn new(job: &Job) -> Result<Self, Error> {
        let mut memory = GuestMemory::new().map_err(Error::Reserve)?;
        // Painting the stack in 4 KiB pages would take longer than most programs run.
        memory.prefer_huge_pages(Layout::new(job.stack_bytes)?.get_stack_range());
        let (process, registers) = Process::load_job(job, &mut memory)?;
        let stack_end = process.stack_end().next_multiple_of(PAGE_BYTES);
        let stack = StackTracker::new(process.layout(), stack_end, registers.rip);
        let guest = Box::new(Guest::new(Cpu::new(job.image.width, &registers), stack, memory));
        Ok(Self {
            guest,
            blocks: BlockCache::new(),
            jit: Jit::default(),
            process,
            termination: None,
            skipped_breakpoint: None,
            last_writes: Vec::new(),
        })
    }

    /// Selects how [`run`](Self::run) executes instructions. A [`step`](Self::step) is always
    /// interpreted.
    pub fn set_tier(&mut self, tier: Tier) {
        self.jit.tier = tier;
    }

    /// Runs exactly `budget` instructions, unless something stops the run sooner.
    ///
    /// A breakpoint stops the run once each time it is reached, so the run after a
    /// [`Stop::Breakpoint`] continues past it. So does the run after a [`step`](Self::step) that
    /// ended at a breakpoint.
    pub fn run(&mut self, streams: &mut impl Streams, budget: u64) -> Result<Stop, Error> {
        self.last_writes.clear();
        self.run_until(streams, self.guest.instruction_count.saturating_add(budget), RunMode::Exact)
    }

    /// Like [`run`](Self::run), for a caller that enforces a timeout. It may also return
    /// [`Stop::Budget`] early, after an instruction that can be slow: a system call, or a write to
    /// code.
    pub fn run_slice(&mut self, streams: &mut impl Streams, budget: u64) -> Result<Stop, Error> {
        self.last_writes.clear();
        self.run_until(streams, self.guest.instruction_count.saturating_add(budget), RunMode::Slice)
    }

    /// Runs one instruction, or one iteration of a `rep`, and ignores breakpoints. Returns
    /// [`Stop::Budget`] unless the program ends or hits a watchpoint.
    pub fn step(&mut self, streams: &mut impl Streams) -> Result<Stop, Error> {
        self.step_dyn(streams)
    }

    fn step_dyn(&mut self, streams: &mut dyn Streams) -> Result<Stop, Error> {
        self.last_writes.clear();
        self.guest.writes = Some(std::mem::take(&mut self.last_writes));
        self.guest.stack.set_tracks_all_writes(true);
        self.skip_breakpoint();
        let stop = self.run_until(streams, self.guest.instruction_count + 1, RunMode::Step);
        self.skip_breakpoint();
        self.guest.stack.set_tracks_all_writes(false);
        self.last_writes = self.guest.writes.take().unwrap_or_default();
        stop
    }

    /// The ranges that the last [`step`](Self::step) wrote, in order, including the writes of a
    /// system call.
    pub fn last_writes(&self) -> &[Range<u64>] {
        &self.last_writes
    }

    /// Whether the program is 32- or 64-bit.
    pub fn width(&self) -> Width {
        self.guest.cpu.width
    }

    /// The integer registers. After a fault, they have their values from before the faulting
    /// instruction.
    pub fn registers(&self) -> Registers {
        self.guest.cpu.get_registers()
    }

    /// Includes the fault that ended the run in the peak. Call it when the fault is known to be an
    /// overflow, regardless of its distance from the guard.
    pub fn count_fault_in_peak(&mut self) {
        if let Some(Termination::Fault(stackmon::Fault { address: Some(address), .. })) =
            self.termination
        {
            self.guest.stack.record_overflow(address, &self.guest.cpu.get_registers());
        }
    }

    /// Sets the integer registers. Raising rsp ends the calls whose slots lie below it. After a
    /// fault, this lets the program resume.
    pub fn set_registers(&mut self, registers: &Registers) {
        self.termination.take_if(|termination| matches!(termination, Termination::Fault(_)));
        let guest = &mut self.guest;
        guest.cpu.set_registers(registers);
        guest.stack.end_calls_below(guest.cpu.rsp());
        guest.stack.record_access(guest.cpu.rsp(), guest.cpu.rip);
    }

    /// The bits of rflags whose current value the manuals leave undefined. After `fcomi`, this
    /// includes the flags that it clears, because QEMU leaves them unchanged. After translated
    /// code, it may include a flag that another path to the same instruction leaves undefined.
    pub fn undefined_flags(&self) -> u64 {
        self.guest.cpu.flags.get_undefined()
    }

    /// The selectors in es, cs, ss, ds, fs and gs.
    pub fn selectors(&self) -> [u16; 6] {
        self.guest.cpu.selectors
    }

    /// The bases of es, cs, ss, ds, fs and gs.
    pub fn segment_bases(&self) -> [u64; 6] {
        self.guest.cpu.segment_bases
    }

    /// The x87 and SSE registers, as `fxsave` lays them out. Bytes 6 to 23, which describe the last
    /// x87 instruction, are zero.
    pub fn fxsave(&self) -> [u8; 512] {
        self.guest.cpu.fpu.to_image()
    }

    /// Sets the x87 and SSE registers from an [`fxsave`](Self::fxsave) image.
    pub fn fxrstor(&mut self, image: &[u8; 512]) {
        self.guest.cpu.fpu.restore_image(image);
    }

    /// The program's memory.
    pub fn memory(&self) -> &GuestMemory {
        &self.guest.memory
    }

    /// The program's memory. Changes take effect in code too, and neither hit a watchpoint nor
    /// count towards the peak.
    pub fn memory_mut(&mut self) -> &mut GuestMemory {
        &mut self.guest.memory
    }

    /// The emulated operating system's state.
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// The number of instructions executed.
    pub fn instruction_count(&self) -> u64 {
        self.guest.instruction_count
    }

    /// The number of instructions executed in translated code.
    pub fn jit_instruction_count(&self) -> u64 {
        self.jit.instruction_count
    }

    /// The number of calls executed.
    pub fn call_count(&self) -> u64 {
        self.guest.stack.call_count
    }

    /// Whether the program has executed an instruction that behaves differently in ring 0: `hlt`,
    /// port access, an interrupt other than `int3` and `int 0x80`, a read of cs or ss, or a `popf`
    /// that would change IF, IOPL, TF or AC.
    pub fn hit_privileged_instruction(&self) -> bool {
        self.guest.is_privileged
    }

    /// The first executed instruction whose result is approximate, or depends on time or on the CPU
    /// model.
    pub fn first_inexact(&self) -> Option<InexactInstruction> {
        self.guest.first_inexact
    }

    /// Whether the last executed instruction was [inexact](Self::first_inexact).
    pub fn last_was_inexact(&self) -> bool {
        self.guest.inexact_until == Some(self.guest.instruction_count)
    }

    /// Makes [`run`](Self::run) stop before the instruction at `address`.
    pub fn add_breakpoint(&mut self, address: u64) {
        if self.blocks.stop_addresses.breakpoints.insert(address) {
            self.blocks.clear(&mut self.guest.memory);
        }
    }

    /// Removes the breakpoint at `address`, and returns whether it existed.
    pub fn remove_breakpoint(&mut self, address: u64) -> bool {
        self.blocks.stop_addresses.breakpoints.remove(&address)
    }

    /// Stops the run after each instruction that makes an access of the kind `watch` to `range`.
    pub fn add_watchpoint(&mut self, range: Range<u64>, watch: Watch) {
        self.guest.watchpoints.insert(range, watch, &mut self.guest.memory);
    }

    /// Removes the watchpoint for `range` and `watch`, and returns whether it existed.
    pub fn remove_watchpoint(&mut self, range: Range<u64>, watch: Watch) -> bool {
        self.guest.watchpoints.remove(range, watch, &mut self.guest.memory)
    }

    /// The live calls, outermost first.
    pub fn shadow_stack(&self) -> &CallPath {
        self.guest.stack.calls()
    }

    /// The first `ret` that popped a corrupted return address from a live call's slot, or that
    /// returned with a different rbp than the call had. Frames that a nonlocal exit such as
    /// `longjmp` abandons are checked in the same way.
    pub fn first_damaged_return(&self) -> Option<&DamagedReturn> {
        self.guest.damaged_return.as_ref()
    }

    /// Whether a `ret` has popped its address from a slot that no live call wrote, as in a switch
    /// to a coroutine. The shadow stack may lack frames from then on.
    pub fn has_returned_without_call(&self) -> bool {
        self.guest.returned_without_call
    }

    /// Whether rsp has been moved from the stack to other writable memory, even if it came back.
    pub fn has_left_stack(&self) -> bool {
        self.guest.stack.has_switched_stacks
    }

    /// The maximum depth of the stack, relative to the program's initial rsp. After an overflow it
    /// exceeds the stack's size.
    pub fn peak(&self) -> Peak {
        self.guest.stack.get_peak()
    }

    /// Starts to track a separate peak for the function that starts at `address`. Several measured
    /// functions share one peak.
    pub fn measure(&mut self, address: u64) {
        self.measure_all([address]);
    }

    /// [Measures](Self::measure) each of the functions that start at `addresses`.
    pub fn measure_all(&mut self, addresses: impl IntoIterator<Item = u64>) {
        self.blocks.stop_addresses.measured.extend(addresses);
        self.blocks.clear(&mut self.guest.memory);
    }

    /// Whether a [measured](Self::measure) function is running, or one that it called.
    pub fn is_measuring(&self) -> bool {
        self.guest.stack.is_measuring()
    }

    /// Returns the [measured peak](Self::measured_peak), and stops measuring any function.
    pub fn finish_measuring(&mut self) -> Option<Peak> {
        let peak = self.measured_peak();
        self.blocks.stop_addresses.measured.clear();
        self.guest.stack.clear_measured();
        peak
    }

    /// The greatest depth in any outermost activation of the [measured](Self::measure) function,
    /// from the rsp just before its call. `None` if it has not been entered. The path starts at
    /// the program's entry.
    pub fn measured_peak(&self) -> Option<Peak> {
        self.guest.stack.get_measured_peak()
    }

    /// The depth of the [measured peak](Self::measured_peak), without its call path, which is
    /// expensive to copy.
    pub fn measured_peak_bytes(&self) -> Option<u64> {
        self.guest.stack.get_measured_peak_bytes()
    }
}
