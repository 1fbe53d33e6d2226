//! The kernel's own mapper.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use stackmon::bootloader_api::BootInfo;
use stackmon::{Extent, Stack};
use x86_64::registers::control::Cr3;
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageTableFlags, PhysFrame, Size4KiB, Translate,
};
use x86_64::{PhysAddr, VirtAddr};

static OFFSET: AtomicU64 = AtomicU64::new(0);
/// The bootloader takes its frames from the bottom of QEMU's 128 MiB.
static NEXT_FRAME: AtomicU64 = AtomicU64::new(64 << 20);
static NEXT_STACK: AtomicU64 = AtomicU64::new(0x4444_0000_0000);

pub struct KernelMapper;

pub fn init_mapper(boot_info: &BootInfo) {
    OFFSET.store(boot_info.physical_memory_offset.into_option().unwrap(), Relaxed);
}

pub fn to_virtual_pointer<T>(address: u64) -> *mut T {
    (OFFSET.load(Relaxed) + address) as *mut T
}

/// Reserves addresses for a stack with a guard of one page, and a much larger unmapped range below
/// it.
pub fn reserve_extent(bytes: u64) -> Extent {
    let low = NEXT_STACK.fetch_add(1 << 32, Relaxed);
    Extent { low, high: low + bytes, guard_bytes: 4096 }
}

pub fn map_stack(name: &str, bytes: u64) -> Stack {
    Stack::map(name, reserve_extent(bytes), &mut KernelMapper).unwrap()
}

fn get_page_tables() -> OffsetPageTable<'static> {
    let root = to_virtual_pointer(Cr3::read().0.start_address().as_u64());
    unsafe { OffsetPageTable::new(&mut *root, VirtAddr::from_ptr(to_virtual_pointer::<u8>(0))) }
}

pub fn map_to(page: u64, frame: u64) -> bool {
    let page = Page::<Size4KiB>::containing_address(VirtAddr::new(page));
    let frame = PhysFrame::containing_address(PhysAddr::new(frame));
    let flags = PageTableFlags::PRESENT | PageTableFlags::WRITABLE;
    unsafe { get_page_tables().map_to(page, frame, flags, &mut KernelMapper) }
        .map(|flush| flush.flush())
        .is_ok()
}

unsafe impl FrameAllocator<Size4KiB> for KernelMapper {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        Some(PhysFrame::containing_address(PhysAddr::new(NEXT_FRAME.fetch_add(4096, Relaxed))))
    }
}

unsafe impl stackmon::Mapper for KernelMapper {
    fn is_mapped(&self, address: u64) -> bool {
        get_page_tables().translate_addr(VirtAddr::new(address)).is_some()
    }

    fn map(&mut self, page: u64) -> bool {
        map_to(page, NEXT_FRAME.fetch_add(4096, Relaxed))
    }
}
