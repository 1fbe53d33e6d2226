//! Recognises a stack that had no guard and grew over the page tables, so that no virtual address
//! can be read. Limine puts its tables below the stack, and so do many kernels.

use crate::analysis::kernel::finding::{Finding, Verdict};
use crate::analysis::kernel::frames::{Frames, Stacks};
use crate::backtrace::OverflowCause;
use crate::runner::boot::{Cpu, Guest};
use crate::util::size::Size;
use stackmon::Width;
use stackmon_binary::Binary;
use stackmon_process::layout::{PAGE_BYTES, page_floor};
use std::cmp::Reverse;
use std::collections::BTreeSet;

/// A map of all physical memory starts at a multiple of this.
const MAP_ALIGNMENT: u64 = 1 << 30;
const MAX_STACK_BYTES: u64 = 16 << 20;
const MAX_MISPLACED_PAGES: u64 = 3;

/// The physical memory that would lie from rsp up, if the stack is in such a map.
struct Guess {
    rsp: u64,
    bytes: Vec<u8>,
}

/// A wrong guess gives `None`: the frames must lead to the kernel's entry, and lie on a page table.
pub fn diagnose_overflow(binary: &Binary, guest: &Guest, cpu: &Cpu) -> Option<Finding> {
    let (rip, rsp) = (cpu.registers.rip, cpu.registers.rsp());
    let mut stack =
        Guess { rsp, bytes: guest.read_physical_bytes(rsp % MAP_ALIGNMENT, MAX_STACK_BYTES)? };
    let offsets: Vec<_> = likely_offsets(binary, rip, &stack).collect();
    // A word of the stack can pass for a table's entry, and send the last frames to other memory.
    let (binary, frames) = (0..=MAX_MISPLACED_PAGES).find_map(|pages| {
        let count = (pages * PAGE_BYTES).saturating_sub(rsp % PAGE_BYTES);
        let misplaced = guest.read_bytes(rsp, count);
        stack.bytes[..misplaced.len()].copy_from_slice(&misplaced);
        offsets.iter().find_map(|&offset| {
            let binary = binary.loaded_at(offset).ok()?;
            let frames = Frames::unwind(&binary, &cpu.registers, &stack);
            frames.incomplete_because.is_none().then_some((binary, frames))
        })
    })?;
    // A table that is someone's local variable has no frame's end inside it.
    let is_overrun = |&table: &u64| {
        let inside = table + 1..table + PAGE_BYTES;
        frames.frames.iter().any(|frame| inside.contains(&(frame.rsp % MAP_ALIGNMENT)))
    };
    let table =
        [rip, rsp].into_iter().flat_map(|at| tables_for(guest, cpu, at)).find(is_overrun)?;

    let depth = frames.frames.iter().map(|frame| u64::from(frame.bytes)).sum();
    let backtrace = frames.into_backtrace(&binary);
    let summary = format!(
        "a stack without a guard grew to {} and overwrote the page tables in {}",
        Size(depth),
        backtrace.describe_location()
    );
    let detail = format!(
        "that ended in a triple fault: rsp {rsp:#x}, page table at physical address {table:#x}"
    );
    let cause = backtrace
        .find_overflow_cause(0)
        .filter(|it| matches!(it, OverflowCause::Cycle(_) | OverflowCause::Recursion(_)));
    let advice = cause.map(|cause| cause.to_string());
    let finding =
        Finding { details: vec![detail], advice, ..Finding::new(Verdict::Overflow, summary) };
    Some(finding.with_backtrace(backtrace))
}

/// The few load offsets at which rip is in the code and most words of the stack follow a call.
fn likely_offsets(binary: &Binary, rip: u64, stack: &Guess) -> impl Iterator<Item = u64> {
    let code = || binary.segments().iter().filter(|segment| segment.protection.execute);
    let reach = code().map(|it| it.addresses.end - it.addresses.start).sum();
    let words = stack.bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    let mut near = BTreeSet::new();
    for word in words.filter(|word| word.abs_diff(rip) < reach) {
        if near.insert(word) && near.len() == 64 {
            break;
        }
    }
    let pages = code().flat_map(|it| {
        (page_floor(it.addresses.start)..it.addresses.end).step_by(PAGE_BYTES as usize)
    });
    let mut offsets: Vec<_> = pages.map(|page| page_floor(rip).wrapping_sub(page)).collect();
    offsets.sort_by_cached_key(|&offset| {
        let is_return = |word: &&u64| binary.call_before(word.wrapping_sub(offset)).is_some();
        Reverse(near.iter().filter(is_return).count())
    });
    [0].into_iter().chain(offsets.into_iter().take(4))
}

/// The physical address of each table that the CPU reads in order to translate `address`.
fn tables_for(guest: &Guest, cpu: &Cpu, address: u64) -> Vec<u64> {
    const FRAME: u64 = 0x000f_ffff_ffff_f000;
    const PRESENT: u64 = 1;
    const HUGE: u64 = 1 << 7;
    let mut shifts = [48, 39, 30, 21].into_iter().skip((!cpu.has_five_level_paging).into());
    let next = |&table: &u64| {
        let entry = guest.read_physical_bytes(table + (address >> shifts.next()? & 511) * 8, 8)?;
        let entry = u64::from_le_bytes(entry.try_into().ok()?);
        (entry & (PRESENT | HUGE) == PRESENT).then_some(entry & FRAME)
    };
    std::iter::successors(Some(cpu.cr3 & FRAME), next).collect()
}

impl Stacks for Guess {
    fn read(&self, address: u64, width: Width) -> Option<u64> {
        let rest = self.bytes.get(usize::try_from(address.checked_sub(self.rsp)?).ok()?..)?;
        Some(width.truncate(u64::from_le_bytes(*rest.first_chunk()?)))
    }

    fn is_at_top(&self, _: u64) -> bool {
        false
    }
}
