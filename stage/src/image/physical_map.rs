//! Maps all physical memory, as the loader library would for `mappings.physical_memory`.
//!
//! QEMU's default CPU has a reserved region that ends at 1 TiB. The library walks the tables once
//! for each of those 524,288 pages, which takes a quarter of a boot under emulation.

use bootloader_api::config::Mapping;
use bootloader_x86_64_common::level_4_entries::UsedLevel4Entries;
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageSize, PageTable, PageTableFlags, PhysFrame,
    Size2MiB, Size4KiB,
};
use x86_64::{PhysAddr, VirtAddr};

/// Maps the physical addresses below `byte_count` with 2 MiB pages, and gives the offset.
///
/// # Safety
/// `page_table` must not be active, and the frames of `frame_allocator` must be identity-mapped.
pub unsafe fn map_physical_memory(
    mapping: Mapping,
    byte_count: u64,
    used_entries: &mut UsedLevel4Entries,
    page_table: &mut OffsetPageTable,
    frame_allocator: &mut impl FrameAllocator<Size4KiB>,
) -> VirtAddr {
    const ERROR: &str = "cannot map physical memory";
    let flags = PageTableFlags::PRESENT | PageTableFlags::WRITABLE | PageTableFlags::NO_EXECUTE;
    let offset = match mapping {
        Mapping::FixedAddress(address) => VirtAddr::new(address),
        Mapping::Dynamic => used_entries.get_free_address(byte_count, Size2MiB::SIZE),
    };
    assert!(
        offset.is_aligned(Size2MiB::SIZE),
        "{ERROR} at {offset:#x}, which is not 2 MiB-aligned"
    );

    let mut address = 0;
    while address < byte_count {
        // Mapping the first page of a page directory also creates that directory.
        let page = Page::<Size2MiB>::containing_address(offset + address);
        let frame = PhysFrame::containing_address(PhysAddr::new(address));
        // SAFETY: the caller's promise.
        let directory = unsafe {
            page_table.map_to(page, frame, flags, frame_allocator).expect(ERROR).ignore();
            let level_3_table = page_table.level_4_table()[page.p4_index()].addr().as_u64();
            let level_3_table = &*(level_3_table as *const PageTable);
            &mut *(level_3_table[page.p3_index()].addr().as_u64() as *mut PageTable)
        };
        address += Size2MiB::SIZE;
        for index in usize::from(page.p2_index()) + 1..512 {
            if address >= byte_count {
                break;
            }
            assert!(directory[index].is_unused(), "{ERROR} at {offset:#x} over another mapping");
            directory[index].set_addr(PhysAddr::new(address), flags | PageTableFlags::HUGE_PAGE);
            address += Size2MiB::SIZE;
        }
    }
    offset
}
