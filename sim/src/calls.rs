//! Call records, and the events for which a call path is saved: peaks and corrupted returns.

use crate::CallPath;

/// A call that has not returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Call {
    /// The address that the call pushed.
    pub return_address: u64,
    /// The stack address at which `return_address` is stored.
    pub slot: u64,
    /// The call's destination. After a tail call, a different function owns the frame.
    pub target: u64,
    /// The caller's rbp.
    pub frame_pointer: u64,
}

/// The maximum depth of the stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peak {
    /// The greatest depth of any rsp value or stack write, relative to the rsp at the start of the
    /// measurement.
    pub bytes: u64,
    /// The address at that depth.
    pub address: u64,
    /// The address of the first instruction that reached that depth.
    pub rip: u64,
    /// The live calls as that instruction began, outermost first.
    pub calls: CallPath,
}

/// A `ret` that found a corrupted return address or frame pointer, or a frame with such corruption
/// that a nonlocal exit such as `longjmp` abandoned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedReturn {
    /// The address of the `ret`, or one inside the call that the abandoned frame made.
    pub rip: u64,
    /// The number of instructions executed before `rip`.
    pub instructions: u64,
    /// The value found in the slot of the innermost of `calls`.
    pub return_address: u64,
    /// The value of rbp at the return.
    pub frame_pointer: u64,
    /// The live calls just before the return, outermost first. The last holds the expected values.
    pub calls: CallPath,
}

/// A peak whose call path is not copied, so that infinite recursion takes linear time. The path is
/// the first `live_count` live calls, followed by `ended_calls` in reverse.
pub(crate) struct PeakRecord {
    pub bytes: u64,
    address: u64,
    rip: u64,
    pub live_count: usize,
    ended_calls: CallPath,
}

impl PeakRecord {
    pub fn new(address: u64, rip: u64) -> Self {
        Self { bytes: 0, address, rip, live_count: 0, ended_calls: CallPath::default() }
    }

    /// Records that the instruction at `rip` reached `address` with `live_count` live calls, if
    /// that is a new peak. Depth is measured from `start`.
    pub fn update_depth(&mut self, start: u64, address: u64, rip: u64, live_count: usize) {
        // Signed, since a frame of many gigabytes takes rsp below zero.
        let bytes = (start as i64).saturating_sub(address as i64).max(0) as u64;
        if bytes > self.bytes {
            self.bytes = bytes;
            self.address = address;
            self.rip = rip;
            self.live_count = live_count;
            if !self.ended_calls.is_empty() {
                self.ended_calls = CallPath::default();
            }
        }
    }

    /// Records that `call`, the innermost of `depth` live calls, has ended.
    pub fn record_call_end(&mut self, call: Call, depth: usize) {
        if depth == self.live_count {
            self.live_count -= 1;
            self.ended_calls.push(call);
        }
    }

    pub fn to_peak(&self, calls: &CallPath) -> Peak {
        let calls =
            calls.iter().take(self.live_count).chain(self.ended_calls.iter().rev()).collect();
        Peak { bytes: self.bytes, address: self.address, rip: self.rip, calls }
    }
}
