//! Guarded stacks in static memory, which need no frame allocator.

use super::{Error, PAGE_BYTES, Stack, to_virtual_address};
use crate::Extent;
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU64};
use x86_64::instructions::tlb;
use x86_64::registers::control::{Cr3, Cr4, Cr4Flags};
use x86_64::structures::paging::PageTableFlags;

/// The physical memory offset with its lowest bit set, or 0 if it has not been set.
static PHYSICAL_MEMORY_OFFSET: AtomicU64 = AtomicU64::new(0);

/// Sets the virtual address at which all physical memory is mapped.
/// [`static_stack!`](crate::static_stack) needs it to access the page tables. Limine calls it the
/// HHDM offset. `entry_point!` sets it automatically.
///
/// # Safety
/// From now on, each page table must be writable at `offset` plus its physical address.
pub unsafe fn set_physical_memory_offset(offset: u64) {
    PHYSICAL_MEMORY_OFFSET.store(offset | 1, SeqCst);
}

/// Creates a painted [`Stack`] in static memory, and unmaps the page below it as its guard.
///
/// Each use of the macro has memory for one stack, and fails if it runs twice.
///
/// ```no_run
/// let stack = stackmon::static_stack!("network", 16 * 1024)?;
/// # Ok::<_, stackmon::Error>(())
/// ```
#[macro_export]
macro_rules! static_stack {
    ($name:expr, $bytes:expr) => {{
        static STACKMON_STACK: $crate::StaticStack<{ $bytes as usize }> =
            $crate::StaticStack::new();
        static IS_TAKEN: ::core::sync::atomic::AtomicBool =
            ::core::sync::atomic::AtomicBool::new(false);
        STACKMON_STACK.take_stack($name, &IS_TAKEN)
    }};
}

/// The memory of a [`static_stack!`]. The `IS_TAKEN` flag is a separate static, because alignment
/// would make a field take a whole page.
#[doc(hidden)]
#[repr(C, align(4096))]
pub struct StaticStack<const BYTES: usize> {
    guard: UnsafeCell<MaybeUninit<[u8; PAGE_BYTES as usize]>>,
    stack: UnsafeCell<MaybeUninit<[u8; BYTES]>>,
}

// SAFETY: the memory is only accessed through the single `Stack` that `take_stack` creates.
unsafe impl<const BYTES: usize> Sync for StaticStack<BYTES> {}

impl<const BYTES: usize> StaticStack<BYTES> {
    #[expect(clippy::new_without_default, reason = "it is only used to initialise a static")]
    pub const fn new() -> Self {
        Self {
            guard: UnsafeCell::new(MaybeUninit::uninit()),
            stack: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }

    pub fn take_stack(&'static self, name: &str, is_taken: &AtomicBool) -> Result<Stack, Error> {
        if is_taken.swap(true, SeqCst) {
            return Err(Error::InUse);
        }
        // SAFETY: nothing else uses this static, whose first page is the guard.
        unsafe { create_guarded_stack(name, self.stack.get() as u64, BYTES as u64) }
    }
}

unsafe fn create_guarded_stack(name: &str, low: u64, bytes: u64) -> Result<Stack, Error> {
    let guard = low - PAGE_BYTES;
    if PHYSICAL_MEMORY_OFFSET.load(SeqCst) == 0 {
        return Err(Error::NoPageTables);
    }
    if let Some((entry, PAGE_BYTES)) = find_page_entry(guard) {
        // Some mappers treat any non-zero entry as a mapping, so the whole entry is cleared.
        entry.store(0, SeqCst);
        tlb::flush(to_virtual_address(guard));
    }
    let extent = Extent { low, high: low + bytes, guard_bytes: PAGE_BYTES };
    // SAFETY: the caller passes static memory that nothing else uses.
    unsafe { adopt_and_paint(name, extent) }
}

/// # Safety
/// As for [`Stack::adopt`] and [`Stack::paint`].
pub(super) unsafe fn adopt_and_paint(name: &str, extent: Extent) -> Result<Stack, Error> {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let mut stack = Stack::adopt(name, extent, is_mapped)?;
        stack.paint();
        Ok(stack)
    }
}

pub(super) fn is_mapped(address: u64) -> bool {
    find_page_entry(address).is_some()
}

/// Returns the page-table entry that maps `address`, and its page size. It reads individual entries
/// atomically, because the kernel's mapper may hold `&mut` references to the tables.
fn find_page_entry(address: u64) -> Option<(&'static AtomicU64, u64)> {
    const FRAME_ADDRESS_MASK: u64 = 0x000f_ffff_ffff_f000;
    let offset = PHYSICAL_MEMORY_OFFSET.load(SeqCst).checked_sub(1)?;
    let mut table = Cr3::read_raw().0.start_address().as_u64();
    let mut shift = if Cr4::read().contains(Cr4Flags::L5_PAGING) { 48 } else { 39 };
    loop {
        let entry_address = offset + table + (address >> shift & 511) * 8;
        // SAFETY: guaranteed by the caller of `set_physical_memory_offset`.
        let entry = unsafe { AtomicU64::from_ptr(entry_address as *mut u64) };
        let value = entry.load(SeqCst);
        if value & PageTableFlags::PRESENT.bits() == 0 {
            return None;
        } else if shift == 12 || value & PageTableFlags::HUGE_PAGE.bits() != 0 {
            return Some((entry, 1 << shift));
        }
        table = value & FRAME_ADDRESS_MASK;
        shift -= 9;
    }
}
