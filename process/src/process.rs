//! The loader, and the operating-system state of a running program.

use crate::cpu::INITIAL_RFLAGS;
use crate::layout::{MAX_ARGUMENT_BYTES, MAX_STACK_BYTES, PROGRAM_AREA, get_covering_pages};
use crate::mappings::Mappings;
use crate::syscalls::{Descriptors, DeterministicState, Signals};
use crate::{
    Executable, Job, Layout, Memory, Protection, Segment, UnsupportedSyscall, initial_stack,
};
use core::ops::Range;
use stackmon::{PAINT, Registers, Width};

/// Why a job cannot start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoadError {
    /// The stack size is invalid.
    #[error("a stack size of {0} bytes is invalid; give a multiple of 16, from 16 bytes to {max} GiB", max = MAX_STACK_BYTES >> 30)]
    StackSize(u64),
    /// The segment at this address is outside [`PROGRAM_AREA`].
    #[error(
        "the program's segment at {0:#x} does not fit between {start:#x} and {end:#x}; \
         link it at the default address, and allocate huge arrays with malloc",
        start = PROGRAM_AREA.start, end = PROGRAM_AREA.end
    )]
    SegmentAddress(u64),
    /// The arguments are too long.
    #[error("the program's arguments take more than {} KiB; pass that much data with --stdin", MAX_ARGUMENT_BYTES >> 10)]
    Arguments,
}

/// The operating-system state of one run.
#[derive(Clone)]
pub struct Process {
    pub(crate) width: Width,
    pub(crate) layout: Layout,
    stack_end: u64,
    executable: Executable,
    pub(crate) mappings: Mappings,
    /// From the end of the program to the current `brk`.
    pub(crate) heap: Range<u64>,
    pub(crate) descriptors: Descriptors,
    pub(crate) signals: Signals,
    pub(crate) deterministic_state: DeterministicState,
    pub(crate) unsupported_syscalls:
        heapless::Vec<UnsupportedSyscall, { UnsupportedSyscall::MAX_RECORDED }>,
}

impl Process {
    /// Loads `job` into `memory`, which must be in its initial state, and paints the stack. Returns
    /// the process and its initial registers.
    ///
    /// The vector and x87 registers start as after a reset: zero, with every exception masked.
    pub fn load_job(job: &Job, memory: &mut impl Memory) -> Result<(Self, Registers), LoadError> {
        let mut process = Self {
            width: job.image.width,
            layout: Layout::new(job.stack_bytes)?,
            stack_end: 0,
            executable: job.image.executable,
            mappings: Mappings::default(),
            heap: PROGRAM_AREA.start..PROGRAM_AREA.start,
            descriptors: Descriptors::default(),
            signals: Signals::default(),
            deterministic_state: DeterministicState::default(),
            unsupported_syscalls: heapless::Vec::new(),
        };
        for segment in &job.image.segments {
            process
                .load_segment(segment, memory)
                .ok_or(LoadError::SegmentAddress(segment.address))?;
        }
        process.build_stack(job, memory).ok_or(LoadError::Arguments)?;

        let mut registers =
            Registers { rip: job.image.entry, rflags: INITIAL_RFLAGS, ..Registers::default() };
        registers.general[Registers::RSP] = process.layout.stack_start;
        Ok((process, registers))
    }

    /// The address range of the stack.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The end of the arguments and environment, which lie above the stack's start.
    pub fn stack_end(&self) -> u64 {
        self.stack_end
    }

    /// The mapped address ranges, in ascending order.
    pub fn iter_mappings(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.mappings.iter()
    }

    /// The first few distinct system calls that failed here and might have succeeded on Linux.
    pub fn unsupported_syscalls(&self) -> &[UnsupportedSyscall] {
        &self.unsupported_syscalls
    }

    /// The permissions that pages get when the program requests `requested`.
    pub(crate) fn get_effective_protection(&self, requested: Protection) -> Protection {
        let is_implied = requested.read && self.executable == Executable::Readable;
        Protection { execute: requested.execute || is_implied, ..requested }
    }

    fn load_segment(&mut self, segment: &Segment, memory: &mut impl Memory) -> Option<()> {
        let length = segment.contents.len() as u64;
        let pages = get_covering_pages(segment.address, segment.memory_bytes.max(length))
            .filter(|pages| PROGRAM_AREA.start <= pages.start && pages.end <= PROGRAM_AREA.end)?;
        let heap_start = self.heap.start.max(pages.end);
        self.heap = heap_start..heap_start;
        self.mappings
            .map_pages(memory, pages, self.get_effective_protection(segment.protection))
            .ok()?;
        memory
            .get_bytes_mut(segment.address..segment.address + length)
            .copy_from_slice(segment.contents);
        Some(())
    }

    fn build_stack(&mut self, job: &Job, memory: &mut impl Memory) -> Option<()> {
        if job.arguments.len() > MAX_ARGUMENT_BYTES {
            return None;
        }
        let Layout { stack_low, stack_start } = self.layout;
        let end = stack_start + initial_stack::iter_bytes(job, stack_start).count() as u64;
        self.stack_end = end;
        let protection = Protection::new(true, true, self.executable != Executable::Marked);
        self.mappings
            .map_pages(memory, get_covering_pages(stack_low, end - stack_low)?, protection)
            .ok()?;
        memory.get_bytes_mut(self.layout.get_stack_range()).fill(PAINT);
        let initial_stack_bytes = memory.get_bytes_mut(stack_start..end);
        initial_stack_bytes
            .iter_mut()
            .zip(initial_stack::iter_bytes(job, stack_start))
            .for_each(|(destination, byte)| *destination = byte);
        Some(())
    }
}
