//! The program's 4 GiB address space. Each page has a fixed frame and a fixed page-table entry, so
//! nothing is allocated, and the host reads program memory without walking page tables.

#![expect(unsafe_code)]

use core::ops::Range;
use core::slice;
use stackmon_kernel::map::{PAGE_TABLES, PHYSICAL_MEMORY_OFFSET, PROGRAM_FRAMES};
use stackmon_process::layout::{ADDRESS_SPACE_BYTES, PAGE_BYTES, get_covering_pages};
use stackmon_process::{Memory, Protection};
use x86_64::PhysAddr;
use x86_64::instructions::tlb;
use x86_64::registers::control::Cr3;
use x86_64::structures::paging::page_table::PageTableEntry;
use x86_64::structures::paging::{PageTable, PageTableFlags as Flags};

const PAGE_COUNT: usize = (ADDRESS_SPACE_BYTES / PAGE_BYTES) as usize;
const ENTRIES_PER_TABLE: usize = 512;

pub struct ProgramMemory {
    /// One entry for each page. The dirty bit, which the kernel also sets, means that the frame may
    /// be non-zero.
    entries: &'static mut [PageTableEntry],
    /// For each page table, whether it has changed since the last reset.
    is_used: [bool; PAGE_COUNT / ENTRIES_PER_TABLE],
}

/// Returns the physical memory at `addresses` as a slice.
///
/// # Safety
/// Nothing else may use them, and any bytes must be a valid `T`.
pub unsafe fn get_physical_slice<T>(addresses: Range<u64>) -> &'static mut [T] {
    let length = (addresses.end - addresses.start) as usize / size_of::<T>();
    // SAFETY: the bootloader maps all RAM at `PHYSICAL_MEMORY_OFFSET`. The caller guarantees the rest.
    unsafe {
        slice::from_raw_parts_mut((PHYSICAL_MEMORY_OFFSET + addresses.start) as *mut T, length)
    }
}

/// Returns the top-level page table.
///
/// # Safety
/// No other reference to it may be alive.
pub unsafe fn get_top_level_table() -> &'static mut PageTable {
    let start = Cr3::read().0.start_address().as_u64();
    // SAFETY: guaranteed by the caller.
    unsafe { &mut get_physical_slice(start..start + PAGE_BYTES)[0] }
}

impl ProgramMemory {
    /// Remaps the lowest addresses, where the bootloader left its GDT and some code.
    ///
    /// # Safety
    /// Call this only once, after loading the kernel's GDT.
    pub unsafe fn new() -> Self {
        // SAFETY: the memory map reserves this range, and QEMU starts with it zeroed.
        let all_entries = unsafe { get_physical_slice::<PageTableEntry>(PAGE_TABLES) };
        let address_of = |index: usize| PhysAddr::new(PAGE_TABLES.start + index as u64 * 8);
        // Three levels of page tables are contiguous. Each entry of a level points to a table of
        // the previous level.
        let mut level = 0..PAGE_COUNT;
        while level.len() > ENTRIES_PER_TABLE {
            let tables = level.clone().step_by(ENTRIES_PER_TABLE);
            level = level.end..level.end + tables.len();
            for (index, table) in level.clone().zip(tables) {
                all_entries[index].set_addr(address_of(table), Flags::PRESENT | Flags::WRITABLE);
            }
        }
        // SAFETY: the kernel is mapped in the upper half, and holds no other reference to the
        // table.
        let top_level_table = unsafe { get_top_level_table() };
        top_level_table[0].set_addr(address_of(level.start), Flags::PRESENT | Flags::WRITABLE);
        tlb::flush_all();
        Self { entries: &mut all_entries[..PAGE_COUNT], is_used: [false; _] }
    }

    /// Zeroes and unmaps the whole address space.
    pub fn unmap_all(&mut self) {
        const TABLE_SPAN_BYTES: u64 = ENTRIES_PER_TABLE as u64 * PAGE_BYTES;
        for table in 0..self.is_used.len() {
            if core::mem::take(&mut self.is_used[table]) {
                let pages = table as u64 * TABLE_SPAN_BYTES..(table as u64 + 1) * TABLE_SPAN_BYTES;
                self.zero_pages(pages.clone());
                self.entries[Self::get_entry_indices(&pages)].fill(PageTableEntry::new());
            }
        }
        tlb::flush_all();
    }

    fn get_entry_indices(pages: &Range<u64>) -> Range<usize> {
        (pages.start / PAGE_BYTES) as usize..(pages.end / PAGE_BYTES) as usize
    }

    fn get_frame_bytes(range: Range<u64>) -> &'static mut [u8] {
        assert!(range.start <= range.end && range.end <= ADDRESS_SPACE_BYTES);
        // SAFETY: only the program uses these frames, and it is not running. Callers tie the slice
        // to a borrow of `self`.
        unsafe { get_physical_slice(PROGRAM_FRAMES + range.start..PROGRAM_FRAMES + range.end) }
    }
}

impl Memory for ProgramMemory {
    fn set_protection(&mut self, pages: Range<u64>, protection: Protection) {
        let mut flags = Flags::empty();
        flags.set(Flags::PRESENT, protection.read);
        flags.set(Flags::WRITABLE, protection.write);
        flags.set(Flags::NO_EXECUTE, !protection.execute);
        for index in Self::get_entry_indices(&pages) {
            self.is_used[index / ENTRIES_PER_TABLE] = true;
            let entry = &mut self.entries[index];
            let frame = PhysAddr::new(PROGRAM_FRAMES + index as u64 * PAGE_BYTES);
            entry.set_addr(frame, flags | entry.flags() & Flags::DIRTY);
        }
        tlb::flush_all();
    }

    fn zero_pages(&mut self, pages: Range<u64>) {
        for index in Self::get_entry_indices(&pages) {
            let entry = &mut self.entries[index];
            if entry.flags().contains(Flags::DIRTY) {
                entry.set_flags(entry.flags() - Flags::DIRTY);
                let start = index as u64 * PAGE_BYTES;
                Self::get_frame_bytes(start..start + PAGE_BYTES).fill(0);
            }
        }
        // The CPU sets a dirty bit again only if it has not cached the entry.
        tlb::flush_all();
    }

    fn get_protection(&self, address: u64) -> Protection {
        match self.entries.get((address / PAGE_BYTES) as usize).map(PageTableEntry::flags) {
            Some(flags) if flags.contains(Flags::PRESENT) => Protection::new(
                true,
                flags.contains(Flags::WRITABLE),
                !flags.contains(Flags::NO_EXECUTE),
            ),
            _ => Protection::NONE,
        }
    }

    fn get_bytes(&self, range: Range<u64>) -> &[u8] {
        Self::get_frame_bytes(range)
    }

    fn get_bytes_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        let pages = get_covering_pages(range.start, range.end - range.start).unwrap_or_default();
        if !range.is_empty() {
            for entry in &mut self.entries[Self::get_entry_indices(&pages)] {
                entry.set_flags(entry.flags() | Flags::DIRTY);
            }
        }
        Self::get_frame_bytes(range)
    }
}
