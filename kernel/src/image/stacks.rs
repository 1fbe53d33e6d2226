//! The guarded stack on which the monitor handles faults.

#![expect(unsafe_code)]

use crate::memory::get_top_level_table;
use core::ops::Range;
use stackmon::{Extent, FAULT_STACK_BYTES, Stack};
use stackmon_kernel::map::{KERNEL_AREA, KERNEL_FRAMES, PHYSICAL_MEMORY_OFFSET};
use stackmon_process::layout::PAGE_BYTES;
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageTableFlags as Flags, PhysFrame, Size4KiB,
    Translate,
};
use x86_64::{PhysAddr, VirtAddr};

struct KernelMapper {
    table: OffsetPageTable<'static>,
    frames: FrameRange,
}

struct FrameRange(Range<u64>);

/// # Safety
/// Call this only once.
pub unsafe fn map_fault_stack() -> Stack {
    // SAFETY: all RAM is mapped at `PHYSICAL_MEMORY_OFFSET`, and the reference to the table ends with this
    // call.
    let table = unsafe {
        OffsetPageTable::new(get_top_level_table(), VirtAddr::new(PHYSICAL_MEMORY_OFFSET))
    };
    // The bootloader allocates from the start of `KERNEL_AREA`, so its end is free.
    let high = KERNEL_AREA.end - PAGE_BYTES;
    let extent = Extent { low: high - FAULT_STACK_BYTES, high, guard_bytes: PAGE_BYTES };
    Stack::map("faults", extent, &mut KernelMapper { table, frames: FrameRange(KERNEL_FRAMES) })
        .expect("the fault stack's addresses are unmapped")
}

// SAFETY: the memory map reserves these frames, and each is allocated once.
unsafe impl FrameAllocator<Size4KiB> for FrameRange {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        let last_byte = self.0.nth(PAGE_BYTES as usize - 1)?;
        Some(PhysFrame::containing_address(PhysAddr::new(last_byte)))
    }
}

// SAFETY: each page gets a frame of its own, and is never unmapped.
unsafe impl stackmon::Mapper for KernelMapper {
    fn is_mapped(&self, address: u64) -> bool {
        self.table.translate_addr(VirtAddr::new(address)).is_some()
    }

    fn map(&mut self, page: u64) -> bool {
        let page = Page::containing_address(VirtAddr::new(page));
        let flags = Flags::PRESENT | Flags::WRITABLE | Flags::NO_EXECUTE;
        let Some(frame) = self.frames.allocate_frame() else { return false };
        // SAFETY: the frame is newly allocated.
        unsafe { self.table.map_to(page, frame, flags, &mut self.frames) }
            .map(|mapping| mapping.flush())
            .is_ok()
    }
}
