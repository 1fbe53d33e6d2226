//! Copies the kernel and the ramdisk from QEMU's fw_cfg device into RAM.

use core::arch::asm;
use core::slice;
use stackmon::fw_cfg;
use stackmon_stage::{KERNEL_FILE, RAMDISK_FILE};

/// The contents of the files, each page-aligned. Their addresses are physical.
pub struct Files {
    pub kernel: &'static [u8],
    pub ramdisk: Option<&'static [u8]>,
}

/// `FWCfgDmaAccess` of QEMU's docs/specs/fw_cfg.rst. All fields are big-endian.
#[repr(C)]
struct DmaAccess {
    control: u32,
    length: u32,
    address: u64,
}

/// Reads each file to the address that `allocate` gives for its size.
///
/// # Safety
/// Each such address must be page-aligned, and start identity-mapped RAM that nothing else uses.
pub unsafe fn read_files(mut allocate: impl FnMut(u64) -> Option<u64>) -> Files {
    let mut read_file = |name: &str, description: &str| {
        // SAFETY: the stage runs only in QEMU.
        let byte_count = unsafe { fw_cfg::open_file(name) }?.byte_count();
        let Some(address) = allocate(byte_count.into()) else {
            panic!("the {description} of {byte_count} bytes does not fit in the machine's RAM")
        };
        // SAFETY: the caller's promise.
        unsafe {
            read_selected_file(address, byte_count);
            Some(slice::from_raw_parts(address as *const u8, byte_count as usize))
        }
    };
    let kernel = read_file(KERNEL_FILE, "kernel").expect("the command passes a kernel");
    Files { kernel, ramdisk: read_file(RAMDISK_FILE, "ramdisk") }
}

/// The data port moves about a megabyte per second, so this uses DMA, which is synchronous.
unsafe fn read_selected_file(address: u64, byte_count: u32) {
    const DMA_ADDRESS_HIGH_PORT: u16 = 0x514;
    const READ: u32 = 1 << 1;
    let mut access =
        DmaAccess { control: READ.to_be(), length: byte_count.to_be(), address: address.to_be() };
    let access_address = &raw mut access as u64;
    // The write of the low half starts the transfer.
    for (port_offset, half) in [(0, access_address >> 32), (4, access_address)] {
        // SAFETY: the device writes `access.control` and the memory that the caller provides.
        unsafe {
            asm!("out dx, eax", in("dx") DMA_ADDRESS_HIGH_PORT + port_offset, in("eax") (half as u32).to_be());
        }
    }
    assert!(access.control == 0, "QEMU's fw_cfg device did not complete a DMA transfer");
}
