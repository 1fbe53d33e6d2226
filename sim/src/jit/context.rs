//! The data that translated code shares with Rust.

use super::host::PROBE_AREA;

/// The maximum number of instructions between two budget checks.
pub(super) const MAX_TRACE_LENGTH: usize = 64;

/// The key that an indirect branch looks up.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct IndirectKey {
    pub target: u32,
    /// The index of the invariants that hold at the branch.
    pub invariants_index: u16,
}

impl IndirectKey {
    /// The key's index in [`Context::table`]. Keys with the same target never collide.
    pub fn get_table_index(self) -> usize {
        usize::from(self.target as u16) + usize::from(self.invariants_index.wrapping_mul(0x9e37))
    }
}

/// A guest call, as stored on the host stack.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct HostFrame {
    pub host_return_address: u64,
    pub return_address: u64,
    pub slot: u64,
    /// Only the low 32 bits are valid.
    pub target: u64,
    pub frame_pointer: u64,
}

/// The guest's state and the limits of one JIT entry. All zeros is a valid value.
#[repr(C)]
pub(super) struct Context {
    pub xmm: [u128; 16],
    /// While translated code runs, only r10 and r11 are current here.
    pub general: [u64; 16],
    pub rflags: u64,
    pub mxcsr: u32,
    pub host_mxcsr: u32,
    /// Kept in mm0: the remaining instruction budget in the high half, and the number of calls in
    /// the low half.
    pub counters: u64,
    /// `counter_deltas[calls][instructions]` is the value to add to [`Self::counters`] for those
    /// counts.
    pub counter_deltas: [[u64; MAX_TRACE_LENGTH + 1]; 2],
    /// The lowest value that rsp may take in translated code.
    pub lowest_rsp: u64,
    /// Added to [`Self::lowest_rsp`], it gives the start of the probe area.
    pub free_space_bias: u64,
    /// Kept in mm4 and mm5. A write fails its check if either half of its address, plus that half
    /// of the bias, is greater than that half of the limit, in a signed comparison.
    pub write_bias: u64,
    pub write_limit: u64,
    /// The saved value of the register that an instruction borrows.
    pub borrowed: u64,
    /// The target of an indirect branch, and the index of its invariants.
    pub target: u64,
    pub invariants_index: u32,
    pub x87_control: u16,
    /// On entry, the address of the code to run. On exit, the address of the code that exited.
    pub host_address: u64,
    /// The address of the innermost [`HostFrame`].
    pub frames: u64,
    pub host_rsp: u64,
    pub host_rip: u64,
    /// For each [`IndirectKey`], the offset of the landing pad that checks the full target. Zero is
    /// a miss.
    pub table: [u32; 2 << 16],
}

impl Context {
    pub fn fill_counter_deltas(&mut self) {
        for (calls, counter_deltas) in (0..).zip(&mut self.counter_deltas) {
            for (instructions, delta) in (0..).zip(counter_deltas) {
                *delta = u64::wrapping_sub(calls, instructions << 32);
            }
        }
    }

    /// Makes the checks reject writes at or above 4 GiB, and writes in `floor..lowest_rsp`.
    pub fn set_limits(&mut self, floor: u64, lowest_rsp: u64) {
        const SIGN: u32 = 1 << 31;
        let join_halves = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        self.lowest_rsp = lowest_rsp;
        self.free_space_bias = PROBE_AREA.start as u64 - lowest_rsp;
        self.write_bias = join_halves(SIGN, SIGN.wrapping_sub(lowest_rsp as u32));
        self.write_limit = join_halves(SIGN, !((lowest_rsp - floor) as u32) ^ SIGN);
    }
}
