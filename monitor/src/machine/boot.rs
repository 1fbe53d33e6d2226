//! Initialises the monitor in kernels that use `bootloader` 0.11.

use super::output::CODE_CHECKSUM;
use super::paging::{adopt_and_paint, is_mapped, set_physical_memory_offset};
use super::{Error, FAULT_STACK_BYTES, PAGE_BYTES};
use super::{load_tables, set_code_range, set_fault_stack};
use crate::Extent;
use crate::record::Build;
use bootloader_api::config::Mapping;
use bootloader_api::{BootInfo, BootloaderConfig};
use core::slice;
use core::sync::atomic::Ordering::SeqCst;

/// Replaces `bootloader_api::entry_point!`, and takes the same arguments.
///
/// Before `main` runs, it registers and paints the boot stack, creates a fault stack and calls
/// [`load_tables`](crate::load_tables). This needs a mapping of physical memory, which it adds to
/// `config` if there is none.
///
/// ```no_run
/// # mod kernel {
/// stackmon::entry_point!(main);
///
/// fn main(_boot_info: &'static mut stackmon::bootloader_api::BootInfo) -> ! {
///     loop {}
/// }
/// # }
/// ```
#[macro_export]
macro_rules! entry_point {
    ($main:path) => {
        $crate::entry_point!(
            $main,
            config = &$crate::bootloader_api::BootloaderConfig::new_default()
        );
    };
    ($main:path, config = $config:expr) => {
        const _: () = {
            #[inline(always)]
            fn stackmon_start(boot_info: &'static mut $crate::bootloader_api::BootInfo) -> ! {
                // SAFETY: this is the kernel's entry point, and `config` maps physical memory.
                unsafe { $crate::start_boot_cpu(boot_info) };
                $main(boot_info)
            }
            $crate::bootloader_api::entry_point!(
                stackmon_start,
                config = &$crate::with_physical_memory($config)
            );
        };
    };
}

#[doc(hidden)]
pub const fn with_physical_memory(config: &BootloaderConfig) -> BootloaderConfig {
    let mut config = *config;
    if config.mappings.physical_memory.is_none() {
        config.mappings.physical_memory = Some(Mapping::Dynamic);
    }
    config
}

/// # Safety
/// This must be the kernel's first call.
#[doc(hidden)]
// Not inlined, so that its locals do not stay in the frame of `_start` while the kernel runs.
#[inline(never)]
pub unsafe fn start_boot_cpu(info: &BootInfo) {
    // SAFETY: guaranteed by the caller.
    if let Err(error) = unsafe { try_start_boot_cpu(info) } {
        panic!("stackmon cannot start: {error}");
    }
}

unsafe fn try_start_boot_cpu(info: &BootInfo) -> Result<(), Error> {
    /// Code without stack probes can skip one page, so all unmapped pages below the stack count as
    /// guard, up to this size.
    const MAX_GUARD_BYTES: u64 = 1 << 20;
    let offset = info.physical_memory_offset.into_option().ok_or(Error::NoPageTables)?;
    let low = info.kernel_stack_bottom;
    // SAFETY: `info` gives the addresses that the bootloader mapped. No other code runs yet.
    unsafe {
        set_physical_memory_offset(offset);
        scan_kernel_elf(offset + info.kernel_addr, info.kernel_image_offset);

        let mut guard_bytes = PAGE_BYTES;
        while guard_bytes < MAX_GUARD_BYTES.min(low) && !is_mapped(low - guard_bytes - 1) {
            guard_bytes += PAGE_BYTES;
        }
        let extent = Extent { low, high: low + info.kernel_stack_len, guard_bytes };
        adopt_and_paint("boot", extent)?.keep();
        set_fault_stack(crate::static_stack!("faults", FAULT_STACK_BYTES)?)?;
        load_tables()
    }
}

/// Records the address range and the checksum of the kernel's executable segments.
///
/// # Safety
/// A valid ELF64 file must lie at `file`.
unsafe fn scan_kernel_elf(file: u64, load_offset: u64) {
    const PT_LOAD: u32 = 1;
    const PF_X: u64 = 1 << 32;
    // SAFETY: only the header and the program headers are read.
    let read_word = |offset: u64| unsafe { ((file + offset) as *const u64).read_unaligned() };
    let e_phoff = read_word(32);
    let e_phentsize = read_word(54) & 0xffff;
    let e_phnum = read_word(56) & 0xffff;
    let mut start = u64::MAX;
    let mut end = 0;
    let mut checksum = 0;
    for header in (0..e_phnum).map(|index| e_phoff + index * e_phentsize) {
        let [type_and_flags, p_offset, p_vaddr, p_filesz] =
            [0, 8, 16, 32].map(|offset| read_word(header + offset));
        if type_and_flags as u32 == PT_LOAD && type_and_flags & PF_X != 0 {
            let address = p_vaddr.wrapping_add(load_offset);
            start = start.min(address);
            end = end.max(address + p_filesz);
            // SAFETY: the segment lies in the file, which nothing writes yet.
            let code =
                unsafe { slice::from_raw_parts((file + p_offset) as *const u8, p_filesz as usize) };
            checksum = Build::add_to_checksum(checksum, code);
        }
    }
    set_code_range(start..end);
    CODE_CHECKSUM.store(checksum, SeqCst);
}
