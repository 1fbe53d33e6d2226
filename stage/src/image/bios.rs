//! The entry under a BIOS, where QEMU starts the stage as a Multiboot kernel.

use crate::files::read_files;
use crate::loader::{MemoryMap, MemoryRegion, Platform, start_kernel};
use bootloader_api::info::{FrameBufferInfo, MemoryRegionKind, PixelFormat};
use bootloader_x86_64_common::RawFrameBufferInfo;
use core::arch::global_asm;
use x86_64::PhysAddr;
use x86_64::registers::control::{Cr4, Cr4Flags};

/// Where `bios.s` leaves the VBE `ModeInfoBlock` of the video mode that it has set.
const MODE_INFO_ADDRESS: u64 = 0xa200;
/// Where the `bootloader` crate loads the kernel's file. The RAM below stays free for the kernel.
const KERNEL_FILE_ADDRESS: u64 = 16 << 20;

global_asm!(
    include_str!("bios.s"),
    mode_info = const MODE_INFO_ADDRESS,
    boot = sym boot_from_bios,
    options(att_syntax),
);

unsafe extern "sysv64" fn boot_from_bios(multiboot_info_address: u64) -> ! {
    // SAFETY: `bios.s` has identity-mapped RAM, and passes the address that QEMU gave it.
    let memory_map = unsafe { read_memory_map(multiboot_info_address) };
    let mut first_free_address = KERNEL_FILE_ADDRESS;
    let allocate = |byte_count: u64| {
        let start = first_free_address;
        first_free_address += byte_count.next_multiple_of(4096);
        let has_space = |region: &MemoryRegion| {
            region.is_usable_by_kernel
                && region.start <= start
                && first_free_address <= region.start + region.byte_count
        };
        memory_map.iter().any(has_space).then_some(start)
    };
    // SAFETY: `allocate` gives only free RAM, each page once, and interrupts are disabled.
    unsafe {
        let files = read_files(allocate);
        start_kernel(Platform {
            files,
            memory_map,
            first_free_address,
            framebuffer: read_framebuffer_info(),
            rsdp_address: find_rsdp(),
            cr4: Cr4::read() - Cr4Flags::OSFXSR,
        })
    }
}

/// Reads the `T` at `address`, which must be identity-mapped.
unsafe fn read_physical<T>(address: u64) -> T {
    // SAFETY: the caller's promise. Only integers and arrays of them are read.
    unsafe { (address as *const T).read_unaligned() }
}

/// The BIOS's E820 map, from the fields `mmap_length` and `mmap_addr` (Multiboot, section 3.3).
unsafe fn read_memory_map(multiboot_info_address: u64) -> MemoryMap {
    const E820_RAM: u32 = 1;
    // SAFETY: QEMU's option ROM fills in the map, in low memory.
    unsafe {
        let [length, start] = read_physical::<[u32; 2]>(multiboot_info_address + 44).map(u64::from);
        let get_next_entry =
            |&entry: &u64| Some(entry + 4 + u64::from(read_physical::<u32>(entry)));
        core::iter::successors(Some(start), get_next_entry)
            .take_while(|&entry| entry < start + length)
            .map(|entry| {
                let e820_type = read_physical(entry + 20);
                MemoryRegion {
                    start: read_physical(entry + 4),
                    byte_count: read_physical(entry + 12),
                    kind: match e820_type {
                        E820_RAM => MemoryRegionKind::Usable,
                        other => MemoryRegionKind::UnknownBios(other),
                    },
                    is_usable_by_kernel: e820_type == E820_RAM,
                }
            })
            .collect()
    }
}

/// `None` if the machine has no video BIOS or no suitable mode.
unsafe fn read_framebuffer_info() -> Option<RawFrameBufferInfo> {
    // SAFETY: the block is in low memory.
    let block: [u8; 44] = unsafe { read_physical(MODE_INFO_ADDRESS) };
    let get_word =
        |offset: usize| usize::from(u16::from_le_bytes([block[offset], block[offset + 1]]));
    let mode_attributes = get_word(0);
    if mode_attributes == 0 {
        return None;
    }
    let bytes_per_scan_line = get_word(16);
    let height = get_word(20);
    let bytes_per_pixel = usize::from(block[25] / 8);
    let pixel_format = match [block[32], block[34], block[36]] {
        [0, 8, 16] => PixelFormat::Rgb,
        [16, 8, 0] => PixelFormat::Bgr,
        [red_position, green_position, blue_position] => {
            PixelFormat::Unknown { red_position, green_position, blue_position }
        }
    };
    Some(RawFrameBufferInfo {
        addr: PhysAddr::new((get_word(42) << 16 | get_word(40)) as u64),
        info: FrameBufferInfo {
            byte_len: height * bytes_per_scan_line,
            width: get_word(18),
            height,
            pixel_format,
            bytes_per_pixel,
            stride: bytes_per_scan_line / bytes_per_pixel,
        },
    })
}

/// Searches the BIOS's read-only area, where SeaBIOS puts the RSDP (ACPI, section 5.2.5.1).
unsafe fn find_rsdp() -> Option<u64> {
    (0xe_0000..0xf_fff0).step_by(16).find(|&address| {
        // SAFETY: the area is in low memory.
        let bytes: [u8; 20] = unsafe { read_physical(address) };
        bytes.starts_with(b"RSD PTR ") && bytes.into_iter().fold(0, u8::wrapping_add) == 0
    })
}
