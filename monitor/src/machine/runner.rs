//! The kernel's interface to `stackmon boot`: arguments and the exit code.

use super::{fw_cfg, read_cpuid};
use crate::record::{ARGUMENTS_FILE, MAX_ARGUMENT_BYTES};
use qemu_exit::{QEMUExit, X86};

/// Exits QEMU with the verdict `pass` or `fail`. On a real machine, it writes to port 0xf4 and
/// halts.
pub fn exit_qemu(has_passed: bool) -> ! {
    x86_64::instructions::interrupts::disable();
    // SAFETY: `stackmon boot` puts the exit device at this port.
    let device = unsafe { X86::new(0xf4, 0x10 << 1 | 1) };
    if has_passed { device.exit_success() } else { device.exit(0x11) }
}

/// The arguments after KERNEL on the command line of `stackmon boot`, one on each line. Without
/// that runner, the string is empty.
///
/// ```no_run
/// let is_verbose = stackmon::arguments().lines().any(|word| word == "verbose");
/// ```
pub fn arguments() -> heapless::String<MAX_ARGUMENT_BYTES> {
    const HAS_HYPERVISOR: u32 = 1 << 31;
    let mut bytes = heapless::Vec::new();
    // On a real machine the ports may belong to any device.
    if read_cpuid(1).ecx & HAS_HYPERVISOR != 0 {
        // SAFETY: this is a virtual machine.
        if let Some(file) = unsafe { fw_cfg::open_file(ARGUMENTS_FILE) } {
            bytes.extend(file.read_bytes().take(MAX_ARGUMENT_BYTES));
        }
    }
    heapless::String::from_utf8(bytes).unwrap_or_default()
}
