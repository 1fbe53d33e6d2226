//! The memory map of the machine, whose RAM is shared with the host.
//!
//! The bootloader allocates from the bottom of RAM, and the BIOS from the top of the RAM below 4
//! GiB, so all these ranges lie between the two.

use core::ops::Range;
use stackmon_process::MAX_STREAM_BYTES;
use stackmon_process::layout::ADDRESS_SPACE_BYTES;

const MIB: u64 = 1 << 20;

/// The size of the RAM below 4 GiB. A physical address in it is also its offset in the shared file.
pub const LOW_RAM_BYTES: u64 = 2048 * MIB;
/// The size of all RAM. The low RAM is followed by a linear image of the program's address space.
pub const RAM_BYTES: u64 = LOW_RAM_BYTES + ADDRESS_SPACE_BYTES;
/// The physical address of the program's address space.
pub const PROGRAM_FRAMES: u64 = 1 << 32;

/// The frames for the kernel's stacks.
pub const KERNEL_FRAMES: Range<u64> = 128 * MIB..129 * MIB;
/// The program's page tables.
pub const PAGE_TABLES: Range<u64> = allocate_after(KERNEL_FRAMES, 9 * MIB);
/// A [`Reply`](crate::Reply).
pub const REPLY: Range<u64> = allocate_after(PAGE_TABLES, MIB);
/// A [`Batch`](crate::Batch).
pub const BATCH: Range<u64> = allocate_after(REPLY, size_of::<crate::Batch>() as u64);
/// The program's standard output.
pub const STDOUT: Range<u64> = allocate_after(BATCH, MAX_STREAM_BYTES);
/// The program's standard error.
pub const STDERR: Range<u64> = allocate_after(STDOUT, MAX_STREAM_BYTES);
/// A [`Request`](crate::Request).
pub const REQUEST: Range<u64> = STDERR.end..LOW_RAM_BYTES - 64 * MIB;

/// The kernel's virtual addresses. Programs run in ring 0 and could access them, so the range
/// contains no small negative number, ASCII text or paint value.
pub const KERNEL_AREA: Range<u64> = 0xffff_d300_0000_0000..0xffff_db00_0000_0000;
/// The virtual address at which the kernel maps physical memory.
pub const PHYSICAL_MEMORY_OFFSET: u64 = KERNEL_AREA.start;

const fn allocate_after(previous: Range<u64>, bytes: u64) -> Range<u64> {
    previous.end..previous.end + bytes
}
