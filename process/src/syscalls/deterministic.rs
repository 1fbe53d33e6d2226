//! Deterministic clocks and random bytes.

use super::{EINVAL, Syscall, SyscallResult};
use crate::{Memory, Streams};
use stackmon::Width;

const NANOSECONDS_PER_SECOND: u64 = 1_000_000_000;
/// How far the clock advances at each read.
const TICK_NANOSECONDS: u64 = 1_000_000;
/// The wall-clock time at the start of a run: 2024-01-01 00:00 UTC.
const START_NANOSECONDS: u64 = 1_704_067_200 * NANOSECONDS_PER_SECOND;
const CLOCK_REALTIME: u64 = 0;

#[derive(Clone, Default)]
pub(crate) struct DeterministicState {
    elapsed_nanoseconds: u64,
    random_state: u64,
}

impl DeterministicState {
    fn read_clock(&mut self, clock: u64) -> [u64; 2] {
        self.elapsed_nanoseconds = self.elapsed_nanoseconds.saturating_add(TICK_NANOSECONDS);
        let now = get_clock_origin(clock).saturating_add(self.elapsed_nanoseconds);
        [now / NANOSECONDS_PER_SECOND, now % NANOSECONDS_PER_SECOND]
    }

    /// The top byte of a 64-bit linear congruential generator, with Knuth's MMIX constants.
    fn next_random_byte(&mut self) -> u8 {
        self.random_state = self
            .random_state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.random_state >> 56) as u8
    }
}

/// The value of `clock` at the start of a run. Real-time clocks count from 1970, and the others
/// from 0.
fn get_clock_origin(clock: u64) -> u64 {
    const CLOCK_REALTIME_COARSE: u64 = 5;
    match u64::from(clock as u32) {
        CLOCK_REALTIME | CLOCK_REALTIME_COARSE => START_NANOSECONDS,
        _ => 0,
    }
}

impl<M: Memory, S: Streams> Syscall<'_, M, S> {
    pub(super) fn sys_time(&mut self, output_address: u64) -> SyscallResult {
        let [seconds, _] = self.process.deterministic_state.read_clock(CLOCK_REALTIME);
        self.write_optional_words(output_address, &[seconds], self.width)?;
        Ok(seconds)
    }

    pub(super) fn sys_gettimeofday(&mut self, time: u64) -> SyscallResult {
        let [seconds, nanoseconds] = self.process.deterministic_state.read_clock(CLOCK_REALTIME);
        self.write_optional_words(time, &[seconds, nanoseconds / 1000], self.width)
    }

    pub(super) fn sys_clock_gettime(
        &mut self,
        clock: u64,
        time: u64,
        field_width: Width,
    ) -> SyscallResult {
        let now = self.process.deterministic_state.read_clock(clock);
        self.write_words(time, &now, field_width)
    }

    pub(super) fn sys_clock_getres(
        &mut self,
        resolution: u64,
        field_width: Width,
    ) -> SyscallResult {
        self.write_optional_words(resolution, &[0, TICK_NANOSECONDS], field_width)
    }

    /// Advances the clock and returns immediately.
    pub(super) fn sys_clock_nanosleep(
        &mut self,
        clock: u64,
        flags: u64,
        time: u64,
        field_width: Width,
    ) -> SyscallResult {
        const TIMER_ABSTIME: u64 = 1;
        // A 32-bit program leaves the upper half of a 64-bit `tv_nsec` as padding.
        let nanoseconds = self.width.truncate(self.read_word(time, 1, field_width)?);
        if nanoseconds >= NANOSECONDS_PER_SECOND {
            return Err(EINVAL);
        }
        let seconds = self.read_word(time, 0, field_width)?;
        let time = seconds.saturating_mul(NANOSECONDS_PER_SECOND).saturating_add(nanoseconds);
        let elapsed = &mut self.process.deterministic_state.elapsed_nanoseconds;
        *elapsed = match flags & TIMER_ABSTIME {
            0 => elapsed.saturating_add(time),
            _ => time.saturating_sub(get_clock_origin(clock)).max(*elapsed),
        };
        Ok(0)
    }

    pub(super) fn sys_getrandom(&mut self, buffer: u64, length: u64) -> SyscallResult {
        let bytes = self.memory.get_writable_bytes(buffer, length).ok_or(super::EFAULT)?;
        bytes.fill_with(|| self.process.deterministic_state.next_random_byte());
        Ok(length)
    }
}
