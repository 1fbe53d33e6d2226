//! One entry into translated code: copies the guest's state to the context, runs, and copies it
//! back.

#![expect(unsafe_code)]

use super::arena::MAX_FRAMES;
use super::cache::{BranchSource, CodeCache, TraceEntry};
use super::context::{HostFrame, IndirectKey, MAX_TRACE_LENGTH};
use super::invariants::StackInvariants;
use super::trace::ExitReason;
use super::undefined_flags::{FlagState, Node};
use crate::Call;
use crate::flags::{DIRECTION, STATUS};
use crate::guest::Guest;
use iced_x86::Register;
use stackmon_process::layout::GUARD_BYTES;
use std::io;

/// The minimum instruction budget for an entry. It leaves at least one instruction for the
/// interpreter.
pub(super) const MIN_BUDGET: u64 = MAX_TRACE_LENGTH as u64 + 1;
/// The budget occupies 31 bits of the counters.
const MAX_BUDGET: u64 = 1 << 30;
/// How far rsp may decrease in one entry. A call takes 8 bytes, so this allows half of
/// [`MAX_FRAMES`].
const MAX_RSP_DECREASE: u64 = MAX_FRAMES * 8 / 2;

/// Why translated code exited.
pub(super) enum JitExit {
    /// A check or the instruction at rip faulted.
    Fault,
    /// The instruction at rip has no translation, so the interpreter must run it.
    Untranslated,
    /// The call that was live on entry has returned.
    Returned,
    /// A branch to rip, at which these invariants hold, is not linked yet.
    Unlinked(BranchSource, StackInvariants),
}

/// The limits of one entry, for a guest state that translated code supports.
pub(super) struct JitEntry {
    floor: u64,
    lowest_rsp: u64,
    /// The innermost call, or a sentinel just past the end of the stack, where no `ret` can read.
    call: Call,
    pub invariants: StackInvariants,
}

impl JitEntry {
    pub fn new(guest: &Guest) -> Option<Self> {
        const EXCEPTION_MASKS: u32 = 0x1f80;
        let cpu = &guest.cpu;
        let (tracked, end) = guest.stack.get_bounds();
        let sentinel = Call { return_address: 0, slot: end, target: 0, frame_pointer: 0 };
        let call = guest.stack.calls().last().unwrap_or(sentinel);
        // No free-space check may reach below the guard, where it would succeed.
        let above_guard = tracked.start + GUARD_BYTES;
        let is_supported = (tracked.end.max(above_guard)..=call.slot).contains(&cpu.rsp())
            && call.slot <= end
            && cpu.fpu.mxcsr & EXCEPTION_MASKS == EXCEPTION_MASKS
            && !cpu.flags.is_control_set(DIRECTION);
        is_supported.then(|| {
            let lowest_rsp = tracked.end.max(cpu.rsp() - MAX_RSP_DECREASE);
            let invariants =
                StackInvariants::from_registers(cpu.rsp(), cpu.rbp(), call.slot, lowest_rsp);
            Self { floor: tracked.start, lowest_rsp, call, invariants }
        })
    }

    /// Weakens `invariants`, which a previous entry proved under other limits, to fit this entry.
    pub fn inherit_invariants(&self, invariants: StackInvariants, rsp: u64) -> StackInvariants {
        StackInvariants {
            free_bytes: invariants.free_bytes.min((rsp - self.lowest_rsp) as i64),
            ..invariants
        }
    }

    /// Runs fewer than `budget` instructions from `trace`, which `cache` must have found for this
    /// entry's invariants.
    pub fn run_trace(
        self,
        guest: &mut Guest,
        cache: &mut CodeCache,
        trace: TraceEntry,
        budget: u64,
    ) -> io::Result<JitExit> {
        let cpu = &mut guest.cpu;
        let trampolines = cache.tables.trampolines;
        // The program may pop a large frame and fill its space with calls. Each call is also an
        // instruction, so the budget bounds their number.
        let is_frame_large = self.call.slot - self.lowest_rsp > MAX_FRAMES * 8;
        let entry_budget = budget.min(if is_frame_large { MAX_FRAMES } else { MAX_BUDGET });
        let entry_budget = entry_budget - MIN_BUDGET;
        cache.tables.flag_graph.add_undefined(trace.flag_node, cpu.flags.get_undefined());
        let context = cache.arena.context_mut();
        context.general.copy_from_slice(&cpu.general[..16]);
        context.xmm = cpu.fpu.xmm;
        context.mxcsr = cpu.fpu.mxcsr;
        context.rflags = cpu.flags.get_rflags() & STATUS;
        context.counters = entry_budget << 32;
        context.x87_control = cpu.fpu.control;
        context.set_limits(self.floor, self.lowest_rsp);
        let Call { return_address, slot, target, frame_pointer } = self.call;
        let host_return_address = cache.arena.get_host_address(trampolines.returned);
        let bottom = HostFrame { host_return_address, return_address, slot, target, frame_pointer };

        let memory = guest.memory.get_protected_bytes()?;
        // SAFETY: the trace's invariants hold, the limits bound the number of frames, and the
        // memory's protections have just been synchronised.
        let (code_offset, frames) =
            unsafe { cache.arena.run_code(trace.offset, trampolines.exit, bottom, memory) };

        let new_frames = frames.iter().rev().skip(1);
        let calls_before = guest.stack.call_count;
        for &HostFrame { return_address, slot, target, frame_pointer, .. } in new_frames {
            let target = u64::from(target as u32);
            guest.stack.push(Call { return_address, slot, target, frame_pointer });
        }
        let site = (code_offset > trampolines.returned).then(|| cache.get_exit_site(code_offset));
        let context = cache.arena.context_mut();
        if let Some(site) = site
            && site.borrowed != Register::None
        {
            context.general[site.borrowed.number()] = context.borrowed;
        }
        let executed_count = entry_budget
            .wrapping_sub((context.counters as i64 >> 32) as u64)
            .wrapping_add_signed(site.map_or(0, |site| site.uncounted.into()));
        guest.instruction_count += executed_count;
        guest.stack.call_count = calls_before + u64::from(context.counters as u32);
        cpu.general[..16].copy_from_slice(&context.general);
        cpu.fpu.xmm = context.xmm;
        cpu.fpu.mxcsr = context.mxcsr;
        if executed_count != 0 {
            let flags = match site {
                Some(site) => site.flags,
                None if code_offset == trampolines.returned => FlagState::new(Node::RETURN),
                None => FlagState::new(Node::INDIRECT),
            };
            cpu.flags.set_status(context.rflags, cache.tables.flag_graph.get_undefined(flags));
        }

        Ok(match site {
            Some(site) => {
                cpu.rip = site.rip.into();
                match site.reason {
                    ExitReason::Fault => JitExit::Fault,
                    ExitReason::Untranslated => JitExit::Untranslated,
                    ExitReason::Edge(index) => {
                        let invariants = cache.tables.edges[index as usize].invariants;
                        JitExit::Unlinked(BranchSource::Direct(index), invariants)
                    }
                }
            }
            None if code_offset == trampolines.returned => {
                guest.stack.end_calls_below(cpu.rsp());
                cpu.rip = return_address;
                JitExit::Returned
            }
            None => {
                let key = IndirectKey {
                    target: context.target as u32,
                    invariants_index: context.invariants_index as u16,
                };
                let invariants =
                    cache.tables.indirect_invariants[usize::from(key.invariants_index)];
                cpu.rip = key.target.into();
                JitExit::Unlinked(BranchSource::Indirect(key), invariants)
            }
        })
    }
}
