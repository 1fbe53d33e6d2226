//! The entry under UEFI firmware, where OVMF starts the stage as an EFI application.

use crate::files::read_files;
use crate::loader::{MemoryRegion, Platform, start_kernel};
use bootloader_api::info::{FrameBufferInfo, MemoryRegionKind, PixelFormat};
use bootloader_x86_64_common::{Kernel, RawFrameBufferInfo};
use core::ffi::c_void;
use uefi::Handle;
use uefi::boot::{self, AllocateType, MemoryDescriptor, MemoryType, PAGE_SIZE};
use uefi::mem::memory_map::MemoryMap;
use uefi::proto::console::gop::{self, GraphicsOutput};
use uefi::table::cfg::ConfigTableEntry;
use x86_64::PhysAddr;
use x86_64::instructions::interrupts;
use x86_64::registers::control::Cr4;

#[unsafe(no_mangle)]
unsafe extern "efiapi" fn uefi_entry(image: Handle, system_table: *const c_void) -> ! {
    let allocate = |byte_count: u64| {
        let page_count = (byte_count as usize).div_ceil(PAGE_SIZE);
        let pages =
            boot::allocate_pages(AllocateType::AnyPages, MemoryType::LOADER_DATA, page_count);
        Some(pages.ok()?.as_ptr() as u64)
    };
    // SAFETY: the firmware passes both arguments and identity-maps RAM. No boot service is used
    // after `exit_boot_services`.
    unsafe {
        boot::set_image_handle(image);
        uefi::table::set_system_table(system_table.cast());
        let files = read_files(allocate);
        let framebuffer = set_video_mode(&Kernel::parse(files.kernel));
        let rsdp_address = find_rsdp();
        let memory_map = boot::exit_boot_services(None);
        interrupts::disable();
        start_kernel(Platform {
            files,
            memory_map: memory_map.entries().map(convert_descriptor).collect(),
            first_free_address: 0,
            framebuffer,
            rsdp_address,
            cr4: Cr4::read(),
        })
    }
}

fn convert_descriptor(descriptor: &MemoryDescriptor) -> MemoryRegion {
    MemoryRegion {
        start: descriptor.phys_start,
        byte_count: descriptor.page_count * PAGE_SIZE as u64,
        kind: match descriptor.ty {
            MemoryType::CONVENTIONAL => MemoryRegionKind::Usable,
            other => MemoryRegionKind::UnknownUefi(other.0),
        },
        // The table "Memory Type Usage after ExitBootServices()" of the UEFI specification.
        is_usable_by_kernel: matches!(
            descriptor.ty,
            MemoryType::CONVENTIONAL
                | MemoryType::LOADER_CODE
                | MemoryType::LOADER_DATA
                | MemoryType::BOOT_SERVICES_CODE
                | MemoryType::BOOT_SERVICES_DATA
        ),
    }
}

/// Keeps the firmware's mode, unless the kernel's `BootloaderConfig` has a minimum size. It then
/// sets the last mode that is large enough, as the `bootloader` crate does.
fn set_video_mode(kernel: &Kernel) -> Option<RawFrameBufferInfo> {
    let handle = boot::get_handle_for_protocol::<GraphicsOutput>().ok()?;
    let mut output = boot::open_protocol_exclusive::<GraphicsOutput>(handle).ok()?;
    #[expect(deprecated, reason = "it is the only way for a kernel to ask for a size")]
    let minimum = kernel.config.frame_buffer;
    let is_large_enough = |mode: &gop::Mode| {
        let (width, height) = mode.info().resolution();
        width as u64 >= minimum.minimum_framebuffer_width.unwrap_or(0)
            && height as u64 >= minimum.minimum_framebuffer_height.unwrap_or(0)
    };
    if minimum.minimum_framebuffer_width.or(minimum.minimum_framebuffer_height).is_some()
        && let Some(mode) = output.modes().filter(is_large_enough).last()
    {
        output.set_mode(&mode).expect("the firmware refused a video mode that it lists");
    }

    let mode = output.current_mode_info();
    let pixel_format = match mode.pixel_format() {
        gop::PixelFormat::Rgb => PixelFormat::Rgb,
        gop::PixelFormat::Bgr => PixelFormat::Bgr,
        gop::PixelFormat::Bitmask | gop::PixelFormat::BltOnly => return None,
    };
    let (width, height) = mode.resolution();
    let mut framebuffer = output.frame_buffer();
    Some(RawFrameBufferInfo {
        addr: PhysAddr::new(framebuffer.as_mut_ptr() as u64),
        info: FrameBufferInfo {
            byte_len: framebuffer.size(),
            width,
            height,
            pixel_format,
            bytes_per_pixel: 4,
            stride: mode.stride(),
        },
    })
}

/// Prefers the RSDP of ACPI 2.0 and later.
fn find_rsdp() -> Option<u64> {
    uefi::system::with_config_table(|entries| {
        [ConfigTableEntry::ACPI2_GUID, ConfigTableEntry::ACPI_GUID]
            .into_iter()
            .find_map(|guid| entries.iter().find(|entry| entry.guid == guid))
            .map(|entry| entry.address as u64)
    })
}
