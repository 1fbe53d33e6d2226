//! The JIT: a trace-based binary translator that runs the guest's 64-bit instructions on the host
//! CPU.
//!
//! Translation rewrites only addresses, stack operations and branches. Translated code never
//! reaches a new peak, ends a call other than by its `ret`, or raises a guest fault. It exits
//! before such an instruction, and the interpreter runs it. This file decides when to enter
//! translated code.

mod allow_list;
mod arena;
mod assembler;
mod branches;
mod cache;
mod context;
mod entry;
mod host;
mod invariants;
mod lowering;
mod mapping;
mod operands;
mod reservation;
mod stack_operations;
mod trace;
mod undefined_flags;

pub(crate) use reservation::Reservation;

use crate::Tier;
use crate::blocks::{MAX_BLOCK_LENGTH, StopAddresses};
use crate::guest::Guest;
use cache::CodeCache;
use entry::{JitEntry, JitExit, MIN_BUDGET};
use stackmon::Width;
use std::io;

/// Translation starts after this many instructions. A shorter program would not recover its cost.
const WARM_UP_INSTRUCTIONS: u64 = 300_000;
/// How many times an address is reached before it is translated.
const HOTNESS_THRESHOLD: u32 = 24;

// Approximate costs, in interpreted instructions.
const LOOKUP_COST: i64 = 8;
const ENTRY_COST: i64 = 30;
const SIGNAL_COST: i64 = 1500;
const MAX_NET_SAVINGS: i64 = 50_000;
/// After a net JIT cost of N instructions, only the interpreter runs for N * `BACKOFF_FACTOR`. This
/// bounds the fraction of time that is wasted.
const BACKOFF_FACTOR: u64 = 16;

#[derive(Default)]
pub(crate) struct Jit {
    pub tier: Tier,
    /// The number of instructions executed in translated code.
    pub instruction_count: u64,
    cache: Option<CodeCache>,
    /// The recent savings of translated code minus its costs, in interpreted instructions.
    net_savings: i64,
    /// The instruction count up to which only the interpreter runs.
    resumes_at: u64,
}

impl Jit {
    /// Runs translated code for as long as possible, but stops short of `deadline`. Returns the
    /// deadline for the interpreter, which must run next.
    pub fn run_hot_code(
        &mut self,
        guest: &mut Guest,
        stop_addresses: &StopAddresses,
        deadline: u64,
    ) -> u64 {
        let resumes_at = match self.tier {
            _ if guest.cpu.width != Width::Bits64 => return deadline,
            Tier::Interpreter => return deadline,
            Tier::Adaptive => self.resumes_at.max(WARM_UP_INSTRUCTIONS),
            Tier::Eager => 0,
        };
        if guest.instruction_count >= resumes_at {
            if self.run_traces(guest, stop_addresses, deadline).is_err() {
                // The host denied a resource, such as executable memory.
                self.tier = Tier::Interpreter;
                self.cache = None;
            }
            let net_cost = self.net_savings.min(0).unsigned_abs();
            self.net_savings = self.net_savings.clamp(0, MAX_NET_SAVINGS);
            let backoff = if self.tier == Tier::Eager { 0 } else { net_cost * BACKOFF_FACTOR };
            self.resumes_at = guest.instruction_count + backoff;
        }
        deadline.min(self.resumes_at.max(resumes_at) + u64::from(MAX_BLOCK_LENGTH))
    }

    fn run_traces(
        &mut self,
        guest: &mut Guest,
        stop_addresses: &StopAddresses,
        deadline: u64,
    ) -> io::Result<()> {
        let is_eager = self.tier == Tier::Eager;
        let hotness_threshold = if is_eager { 0 } else { HOTNESS_THRESHOLD };
        let min_budget = if is_eager { MIN_BUDGET } else { SIGNAL_COST as u64 };
        let mut unlinked = None;
        loop {
            self.net_savings -= LOOKUP_COST;
            let start_count = guest.instruction_count;
            let budget = deadline - guest.instruction_count;
            if budget < min_budget || stop_addresses.contains(guest.cpu.rip) {
                return Ok(());
            }
            let Some(entry) = JitEntry::new(guest) else { return Ok(()) };
            let cache = match &mut self.cache {
                Some(cache) => cache,
                empty => empty.insert(CodeCache::new()?),
            };
            if cache.flush_if_needed(guest)? {
                unlinked = None;
            }
            let invariants = unlinked.map_or(entry.invariants, |(_, invariants)| {
                entry.inherit_invariants(invariants, guest.cpu.rsp())
            });
            let source = unlinked.take().map(|(source, _)| source);
            let Some(trace) =
                cache.find_trace(guest, stop_addresses, invariants, source, hotness_threshold)?
            else {
                return Ok(());
            };
            if let Some(source) = source {
                cache.link_branch(source, trace)?;
            }
            let exit = entry.run_trace(guest, cache, trace, budget)?;
            let executed_count = guest.instruction_count - start_count;
            self.instruction_count += executed_count;
            self.net_savings += executed_count as i64 - ENTRY_COST;
            match exit {
                JitExit::Fault => {
                    self.net_savings -= SIGNAL_COST;
                    return Ok(());
                }
                JitExit::Untranslated => return Ok(()),
                JitExit::Returned if self.net_savings < 0 && !is_eager => return Ok(()),
                JitExit::Returned => {}
                JitExit::Unlinked(source, invariants) => unlinked = Some((source, invariants)),
            }
        }
    }
}
