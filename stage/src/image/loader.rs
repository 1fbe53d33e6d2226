//! Maps the kernel with the loader library of the `bootloader` crate, and jumps to it.

use crate::files::Files;
use crate::physical_map::map_physical_memory;
use bootloader_api::BootInfo;
use bootloader_api::info::MemoryRegionKind;
use bootloader_boot_config::BootConfig;
use bootloader_x86_64_common::legacy_memory_region::{LegacyFrameAllocator, LegacyMemoryRegion};
use bootloader_x86_64_common::{
    Kernel, PageTables, RawFrameBufferInfo, SystemInfo, create_boot_info, set_up_mappings,
};
use core::arch::naked_asm;
use x86_64::registers::control::{Cr3, Cr3Flags, Cr4Flags};
use x86_64::structures::paging::{
    FrameAllocator, OffsetPageTable, PageTable, PhysFrame, Size4KiB, Translate,
};
use x86_64::{PhysAddr, VirtAddr};

/// OVMF reports about 130 regions, and SeaBIOS about 10.
const MAX_REGION_COUNT: usize = 512;

pub type MemoryMap = heapless::Vec<MemoryRegion, MAX_REGION_COUNT>;

/// What the firmware has provided.
pub struct Platform {
    pub files: Files,
    pub memory_map: MemoryMap,
    /// The loader allocates frames upward from this physical address.
    pub first_free_address: u64,
    pub framebuffer: Option<RawFrameBufferInfo>,
    pub rsdp_address: Option<u64>,
    /// The value that the kernel starts with.
    pub cr4: Cr4Flags,
}

/// One entry of the firmware's memory map.
#[derive(Clone, Copy, Debug)]
pub struct MemoryRegion {
    pub start: u64,
    pub byte_count: u64,
    pub kind: MemoryRegionKind,
    /// Whether the kernel may use it, even if the stage may not.
    pub is_usable_by_kernel: bool,
}

impl LegacyMemoryRegion for MemoryRegion {
    fn start(&self) -> PhysAddr {
        PhysAddr::new(self.start)
    }

    fn len(&self) -> u64 {
        self.byte_count
    }

    fn kind(&self) -> MemoryRegionKind {
        self.kind
    }

    fn usable_after_bootloader_exit(&self) -> bool {
        self.is_usable_by_kernel
    }
}

/// # Safety
/// Interrupts must be disabled and RAM identity-mapped, and `platform` must describe the machine.
pub unsafe fn start_kernel(mut platform: Platform) -> ! {
    platform.memory_map.sort_unstable_by_key(|region| region.start);
    let mut frame_allocator = LegacyFrameAllocator::new_starting_at(
        PhysFrame::containing_address(PhysAddr::new(platform.first_free_address)),
        platform.memory_map.iter().copied(),
    );
    // SAFETY: the caller's promise.
    let mut page_tables = unsafe { create_page_tables(&mut frame_allocator) };

    let Files { kernel, ramdisk } = platform.files;
    let system_info = SystemInfo {
        framebuffer: platform.framebuffer,
        rsdp_addr: platform.rsdp_address.map(PhysAddr::new),
        ramdisk_addr: ramdisk.map(|bytes| bytes.as_ptr() as u64),
        ramdisk_len: ramdisk.map_or(0, |bytes| bytes.len() as u64),
    };
    let mut kernel = Kernel::parse(kernel);
    // The library reserves addresses by `config`, but maps only what `kernel.config` asks for.
    let config = kernel.config;
    kernel.config.mappings.physical_memory = None;
    let mut mappings = set_up_mappings(
        kernel,
        &mut frame_allocator,
        &mut page_tables,
        system_info.framebuffer.as_ref(),
        &config,
        &system_info,
    );
    // SAFETY: the kernel's table is not active yet.
    mappings.physical_memory_offset = config.mappings.physical_memory.map(|mapping| unsafe {
        map_physical_memory(
            mapping,
            frame_allocator.max_phys_addr().as_u64(),
            &mut mappings.used_entries,
            &mut page_tables.kernel,
            &mut frame_allocator,
        )
    });
    let boot_info = create_boot_info(
        &config,
        &BootConfig::default(),
        frame_allocator,
        &mut page_tables,
        &mut mappings,
        system_info,
    );

    let switch_address = enter_kernel as *const () as u64;
    assert!(
        page_tables.kernel.translate_addr(VirtAddr::new(switch_address))
            == Some(PhysAddr::new(switch_address)),
        "stage.ld did not put enter_kernel in a page that the loader library identity-maps"
    );
    // SAFETY: the library has mapped the kernel, its stack and `boot_info` in that table.
    unsafe {
        enter_kernel(
            boot_info,
            page_tables.kernel_level_4_frame.start_address().as_u64(),
            mappings.stack_top.as_u64(),
            mappings.entry_point.as_u64(),
            platform.cr4.bits(),
        )
    }
}

/// An empty level 4 table for the kernel, and a writable one for the stage, which it activates.
unsafe fn create_page_tables(frame_allocator: &mut impl FrameAllocator<Size4KiB>) -> PageTables {
    /// The library adds the `BootInfo` to the active table, and OVMF's is read-only.
    static mut STAGE_TABLE: PageTable = PageTable::new();
    let get_table = |frame: PhysFrame| frame.start_address().as_u64() as *mut PageTable;
    let stage_frame = PhysFrame::containing_address(PhysAddr::new(&raw mut STAGE_TABLE as u64));
    let kernel_frame = frame_allocator.allocate_frame().expect("frame allocation failed");
    // SAFETY: RAM is identity-mapped, by the first entry of the active table. Nothing else refers
    // to the two new tables.
    unsafe {
        let stage_table = &mut *get_table(stage_frame);
        stage_table[0] = (&*get_table(Cr3::read().0))[0].clone();
        Cr3::write(stage_frame, Cr3Flags::empty());
        let kernel_table = &mut *get_table(kernel_frame);
        kernel_table.zero();
        PageTables {
            bootloader: OffsetPageTable::new(stage_table, VirtAddr::zero()),
            kernel: OffsetPageTable::new(kernel_table, VirtAddr::zero()),
            kernel_level_4_frame: kernel_frame,
        }
    }
}

/// Replaces the library's `switch_to_kernel`. The stage is compiled with SSE, so it can clear the
/// xmm registers and restore CR4 only after its last compiled instruction.
#[unsafe(naked)]
unsafe extern "sysv64" fn enter_kernel(
    boot_info: &'static mut BootInfo,
    cr3: u64,
    stack_top: u64,
    entry_point: u64,
    cr4: u64,
) -> ! {
    naked_asm!(
        ".irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "xorps xmm\\index, xmm\\index",
        ".endr",
        "mov cr4, r8",
        "mov cr3, rsi",
        "mov rsp, rdx",
        // A null frame pointer and a null return address end every backtrace.
        "xor ebp, ebp",
        "push rbp",
        "jmp rcx",
    )
}
