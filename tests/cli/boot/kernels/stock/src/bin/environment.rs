//! Prints what a `bootloader_api` kernel gets at its entry, as lines of `key value`.

#![no_std]
#![no_main]

use bootloader_api::config::{BootloaderConfig, Mapping};
use bootloader_api::info::MemoryRegionKind;
use bootloader_api::{BootInfo, entry_point};
use core::fmt::{self, Write};
use core::slice;
use x86_64::VirtAddr;
use x86_64::instructions::port::Port;
use x86_64::instructions::segmentation::{CS, DS, ES, FS, GS, SS, Segment};
use x86_64::instructions::{hlt, interrupts, tables};
use x86_64::registers::control::{Cr0, Cr3, Cr4, Efer};
use x86_64::structures::paging::{OffsetPageTable, Translate};

/// It is not at the start of a page directory.
const PHYSICAL_MEMORY: u64 = 0xffff_c000_0060_0000;
const RECURSIVE_INDEX: u64 = 0o773;
const CONFIG: BootloaderConfig = {
    let mut config = BootloaderConfig::new_default();
    config.kernel_stack_size = 24 << 10;
    config.mappings.kernel_stack = Mapping::FixedAddress(0xffff_9000_0000_0000);
    config.mappings.boot_info = Mapping::FixedAddress(0xffff_a000_0000_0000);
    config.mappings.framebuffer = Mapping::FixedAddress(0xffff_b000_0000_0000);
    config.mappings.physical_memory = Some(Mapping::FixedAddress(PHYSICAL_MEMORY));
    config.mappings.ramdisk_memory = Mapping::FixedAddress(0xffff_d000_0000_0000);
    config.mappings.page_table_recursive =
        Some(Mapping::FixedAddress(0xffff << 48 | RECURSIVE_INDEX << 39));
    config
};
entry_point!(main, config = &CONFIG);

struct DebugPort;

impl Write for DebugPort {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| unsafe { Port::new(0xe9).write(byte) });
        Ok(())
    }
}

macro_rules! print_line {
    ($($argument:tt)*) => { _ = writeln!(DebugPort, $($argument)*) };
}

fn main(boot_info: &'static mut BootInfo) -> ! {
    print_cpu_state();
    print_line!("boot_info {boot_info:p}");
    print_line!("stack {:#x} {}", boot_info.kernel_stack_bottom, boot_info.kernel_stack_len);
    print_memory_map(boot_info);

    let recursive_table = 0xffff << 48 | (RECURSIVE_INDEX * 0o001_001_001_001) << 12;
    let physical_table = PHYSICAL_MEMORY + Cr3::read().0.start_address().as_u64();
    let is_same_table = read_bytes(recursive_table, 4096) == read_bytes(physical_table, 4096);
    print_line!("recursive_mapping {is_same_table}");

    print_physical_map(boot_info, physical_table);

    if let Some(address) = boot_info.rsdp_addr.into_option() {
        let rsdp = read_bytes(PHYSICAL_MEMORY + address, 20);
        let rsdt = u32::from_le_bytes(rsdp[16..].try_into().unwrap());
        let rsdt_signature = read_bytes(PHYSICAL_MEMORY + u64::from(rsdt), 4);
        print_line!("acpi {}{}", rsdp[..8].escape_ascii(), rsdt_signature.escape_ascii());
    }
    if let Some(address) = boot_info.ramdisk_addr.into_option() {
        let (words, _) = read_bytes(address, boot_info.ramdisk_len).as_chunks();
        let checksum =
            words.iter().fold(0, |sum: u64, &word| sum.rotate_left(1) ^ u64::from_le_bytes(word));
        print_line!("ramdisk {address:#x} {} {checksum:#x}", boot_info.ramdisk_len);
    }
    if let Some(framebuffer) = boot_info.framebuffer.as_mut() {
        let info = framebuffer.info();
        // The Bochs VBE registers XRES, YRES and BPP say what the adapter really displays.
        let adapter = [1u16, 2, 3].map(|index| unsafe {
            Port::new(0x1ce).write(index);
            Port::<u16>::new(0x1cf).read()
        });
        print_line!("adapter {adapter:?}");
        print_line!("framebuffer {:?}", [info.width, info.height, info.bytes_per_pixel * 8]);
        print_line!("pixel_format {:?}", info.pixel_format);
        let last_byte = &raw mut framebuffer.buffer_mut()[info.byte_len - 1];
        unsafe { last_byte.write_volatile(0x5a) };
        print_line!("last_pixel_byte {last_byte:p} {:#x}", unsafe { last_byte.read_volatile() });
    }
    exit_qemu(0x10)
}

fn print_cpu_state() {
    print_line!("control {:#x} {:#x} {:#x}", Cr0::read_raw(), Cr4::read_raw(), Efer::read_raw());
    let selectors =
        [CS::get_reg(), SS::get_reg(), DS::get_reg(), ES::get_reg(), FS::get_reg(), GS::get_reg()];
    print_line!("selectors {:?}", selectors.map(|selector| selector.0));
    print_line!("table_limits {:?}", [tables::sgdt().limit, tables::sidt().limit]);
    print_line!("interrupts {}", interrupts::are_enabled());
}

fn print_memory_map(boot_info: &BootInfo) {
    let is_ram = |kind| matches!(kind, MemoryRegionKind::Usable | MemoryRegionKind::Bootloader);
    let regions = || boot_info.memory_regions.iter();
    let ram = regions().filter(|region| is_ram(region.kind));
    print_line!("ram_bytes {}", ram.map(|region| region.end - region.start).sum::<u64>());
    for region in regions() {
        print_line!("region {:#x} {:#x} {:?}", region.start, region.end, region.kind);
        // A page table or file that lay in a usable region would not survive this.
        if region.kind == MemoryRegionKind::Usable && region.start < 32 << 20 {
            let byte_count = region.end.min(32 << 20) - region.start;
            unsafe {
                ((PHYSICAL_MEMORY + region.start) as *mut u8).write_bytes(0xcc, byte_count as usize)
            };
        }
    }
}

/// Samples the map of physical memory, and probes both sides of each end.
fn print_physical_map(boot_info: &BootInfo, level_4_table: u64) {
    let page_table = unsafe {
        OffsetPageTable::new(&mut *(level_4_table as *mut _), VirtAddr::new(PHYSICAL_MEMORY))
    };
    let translate = |address: u64| {
        let physical =
            page_table.translate_addr(VirtAddr::new(PHYSICAL_MEMORY.wrapping_add(address)));
        physical.map(|physical| physical.as_u64())
    };
    let end = boot_info.memory_regions.iter().map(|region| region.end).max().unwrap();
    let mut samples = (0..end).step_by(509 << 21).chain([end - 1]);
    let is_linear = samples.all(|address| translate(address) == Some(address));
    print_line!("physical_map {is_linear} {:?}", [u64::MAX, end].map(translate));
}

fn read_bytes(address: u64, byte_count: u64) -> &'static [u8] {
    unsafe { slice::from_raw_parts(address as *const u8, byte_count as usize) }
}

fn exit_qemu(code: u32) -> ! {
    unsafe { Port::new(0xf4).write(code) };
    loop {
        hlt();
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    print_line!("{info}");
    exit_qemu(0x11)
}
