//! The shadow call stack and the peak.
//!
//! A call is live until it returns or rsp rises above its slot. That one rule covers tail calls,
//! `longjmp`, exceptions and `call next; pop`.

use crate::CallPath;
use crate::calls::{Call, Peak, PeakRecord};
use stackmon::{Diagnosis, Fault, Registers, Width};
use stackmon_process::Layout;
use stackmon_process::layout::RED_ZONE_BYTES;

/// The outermost live activation of the measured function.
#[derive(Clone, Copy)]
struct Activation {
    /// The rsp just before its call.
    start: u64,
    /// The number of live calls while it runs, including its own.
    depth: usize,
}

/// The state just after rsp was set above live calls.
#[derive(Clone, Copy)]
struct NonlocalExit {
    rsp: u64,
    call_count: u64,
}

#[repr(C)]
pub(crate) struct StackTracker {
    /// An rsp or a write in the `tracked_length` bytes from this address must be passed to
    /// [`Self::record_access`].
    tracked_start: u64,
    tracked_length: u64,
    /// An rsp above this address must be passed to [`Self::end_calls_below`].
    innermost_slot: u64,
    /// Ending a call at or below this [floor](CallPath::get_pop_floor) needs the slow path, which
    /// updates the peaks.
    pop_floor: usize,
    pub call_count: u64,
    calls: CallPath,

    layout: Layout,
    /// The end of the stack's mapping, above the arguments.
    end: u64,
    /// Every address is tracked, so that no write takes the fast path.
    tracks_all_writes: bool,
    overall: PeakRecord,
    /// The last time that rsp was set above live calls.
    last_nonlocal_exit: Option<NonlocalExit>,
    activation: Option<Activation>,
    measured: Option<PeakRecord>,
    /// rsp has been moved from this stack to other writable memory.
    pub has_switched_stacks: bool,
}

impl StackTracker {
    pub fn new(layout: Layout, end: u64, entry: u64) -> Self {
        let mut stack = Self {
            tracked_start: 0,
            tracked_length: 0,
            innermost_slot: u64::MAX,
            pop_floor: 0,
            call_count: 0,
            calls: CallPath::default(),
            layout,
            end,
            tracks_all_writes: false,
            overall: PeakRecord::new(layout.stack_start, entry),
            last_nonlocal_exit: None,
            activation: None,
            measured: None,
            has_switched_stacks: false,
        };
        stack.update_thresholds();
        stack
    }

    pub fn calls(&self) -> &CallPath {
        &self.calls
    }

    /// The [tracked](Self::is_tracked) addresses, and the end of the stack's mapping.
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    pub fn get_bounds(&self) -> (std::ops::Range<u64>, u64) {
        (self.tracked_start..self.tracked_start + self.tracked_length, self.end)
    }

    pub fn get_peak(&self) -> Peak {
        self.overall.to_peak(&self.calls)
    }

    pub fn get_measured_peak(&self) -> Option<Peak> {
        self.measured.as_ref().map(|record| record.to_peak(&self.calls))
    }

    pub fn get_measured_peak_bytes(&self) -> Option<u64> {
        self.measured.as_ref().map(|record| record.bytes)
    }

    pub fn set_tracks_all_writes(&mut self, is_enabled: bool) {
        self.tracks_all_writes = is_enabled;
        self.update_thresholds();
    }

    /// Whether an access at `address` may be a new peak.
    #[inline(always)]
    pub fn is_tracked(&self, address: u64) -> bool {
        address.wrapping_sub(self.tracked_start) < self.tracked_length
    }

    /// Whether moving rsp from `old_rsp` to `new_rsp` takes it from this stack to below its guard.
    #[inline(always)]
    pub fn jumps_guard(&self, old_rsp: u64, new_rsp: u64) -> bool {
        let guard_start = self.layout.get_guard_range().start;
        (new_rsp as i64) < guard_start as i64 && (guard_start..self.end).contains(&old_rsp)
    }

    /// Whether `address` is in this stack or its guard.
    pub fn contains(&self, address: u64) -> bool {
        (self.layout.get_guard_range().start..self.end).contains(&address)
    }

    /// Whether setting the stack pointer to `rsp` ends a call.
    #[inline(always)]
    pub fn ends_call(&self, rsp: u64) -> bool {
        rsp > self.innermost_slot
    }

    /// Records that the instruction at `rip` wrote to `address` or moved rsp there.
    pub fn record_access(&mut self, address: u64, rip: u64) {
        if self.contains(address) {
            self.record_depth(address, rip);
        }
    }

    /// Records an access at `address` that raised `fault`. It counts towards the peak only if it is
    /// an overflow. In that case, so does an rsp that has jumped the guard.
    pub fn record_fault(
        &mut self,
        fault: Fault,
        address: u64,
        registers: &Registers,
        width: Width,
    ) {
        let is_on_other_stack = self.has_switched_stacks && !self.contains(registers.rsp());
        if !is_on_other_stack
            && self.layout.get_extent().diagnose(fault, registers, width) == Diagnosis::Overflow
        {
            self.record_overflow(address, registers);
        }
    }

    /// Records an overflow whose faulting access was at `address`.
    pub fn record_overflow(&mut self, address: u64, registers: &Registers) {
        let rsp = registers.rsp();
        // If rsp is already in the guard, an access below the red zone is not part of the frame.
        let is_in_red_zone = rsp.wrapping_sub(address) <= RED_ZONE_BYTES;
        self.record_depth(if is_in_red_zone { address } else { rsp }, registers.rip);
    }

    /// Counts `address` as a depth on this stack, even if it is below the guard.
    pub fn record_depth(&mut self, address: u64, rip: u64) {
        self.overall.update_depth(self.layout.stack_start, address, rip, self.calls.len());
        if let (Some(Activation { start, .. }), Some(record)) =
            (self.activation, &mut self.measured)
        {
            record.update_depth(start, address, rip, self.calls.len());
        }
        self.update_thresholds();
    }

    /// Ends the calls whose slots lie below `rsp`. An invalid `rsp` above the stack ends no call,
    /// so that the fault that follows still has a backtrace.
    pub fn end_calls_below(&mut self, rsp: u64) {
        while self.ends_call(rsp) && rsp <= self.end {
            let depth = self.calls.len();
            if let Some(call) = self.calls.pop() {
                self.overall.record_call_end(call, depth);
                self.measured.iter_mut().for_each(|record| record.record_call_end(call, depth));
            }
            self.activation.take_if(|activation| activation.depth == depth);
            self.update_innermost_slot();
            self.update_thresholds();
        }
    }

    /// Records that the stack pointer was set to `rsp`, above live calls, as by `longjmp` or an
    /// unwinder.
    pub fn record_nonlocal_exit(&mut self, rsp: u64) {
        self.last_nonlocal_exit = Some(NonlocalExit { rsp, call_count: self.call_count });
    }

    /// Whether a `ret` from `slot` completes the last nonlocal exit, after at most 16 bytes of
    /// pops.
    pub fn completes_nonlocal_exit(&self, slot: u64) -> bool {
        self.last_nonlocal_exit.is_some_and(|exit| {
            exit.call_count == self.call_count && slot.wrapping_sub(exit.rsp) <= 16
        })
    }

    /// Whether [`Self::push_within_capacity`] may be called.
    #[inline(always)]
    pub fn has_capacity(&self) -> bool {
        self.calls.has_capacity()
    }

    pub fn push(&mut self, call: Call) {
        if !self.has_capacity() {
            self.calls.reserve_capacity();
            self.update_thresholds();
        }
        self.push_within_capacity(call);
    }

    #[inline(always)]
    pub fn push_within_capacity(&mut self, call: Call) {
        self.calls.push_within_capacity(call);
        self.innermost_slot = call.slot;
        self.call_count = self.call_count.wrapping_add(1);
    }

    /// The call that a `ret` returns from when the stack pointer is `rsp`.
    #[inline(always)]
    pub fn get_call_at(&self, rsp: u64) -> Option<Call> {
        self.calls.last().filter(|call| call.slot == rsp)
    }

    /// Ends the innermost call. Returns `None` if that needs [`Self::end_calls_below`].
    #[inline(always)]
    pub fn try_fast_pop(&mut self) -> Option<Call> {
        let ended = self.calls.pop_above(self.pop_floor)?;
        self.update_innermost_slot();
        Some(ended)
    }

    /// Records an entry into the measured function. An entry on another stack is ignored.
    pub fn enter_measured(&mut self, rip: u64, rsp: u64, width: Width) {
        if self.activation.is_none() && self.contains(rsp) {
            let pushed_bytes =
                if self.get_call_at(rsp).is_some() { width.get_byte_count() } else { 0 };
            let start = rsp.saturating_add(pushed_bytes);
            self.activation = Some(Activation { start, depth: self.calls.len() });
            let record = self.measured.get_or_insert_with(|| PeakRecord::new(start, rip));
            record.update_depth(start, rsp, rip, self.calls.len());
            self.update_thresholds();
        }
    }

    pub fn is_measuring(&self) -> bool {
        self.activation.is_some()
    }

    pub fn clear_measured(&mut self) {
        self.activation = None;
        self.measured = None;
        self.update_thresholds();
    }

    #[inline(always)]
    fn update_innermost_slot(&mut self) {
        self.innermost_slot = self.calls.last().map_or(u64::MAX, |call| call.slot);
    }

    fn update_thresholds(&mut self) {
        let mut lowest = self.layout.stack_start.saturating_sub(self.overall.bytes);
        let mut floor_depth = self.overall.live_count;
        if let Some(record) = &self.measured {
            floor_depth = floor_depth.max(record.live_count);
            if let Some(Activation { start, depth }) = self.activation {
                lowest = lowest.max(start.saturating_sub(record.bytes));
                floor_depth = floor_depth.max(depth);
            }
        }
        self.pop_floor = self.calls.get_pop_floor(floor_depth);
        let guard_start = self.layout.get_guard_range().start;
        let tracked = if self.tracks_all_writes { 0..u64::MAX } else { guard_start..lowest };
        self.tracked_start = tracked.start;
        self.tracked_length = tracked.end.saturating_sub(tracked.start);
    }
}
