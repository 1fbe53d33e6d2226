//! Boots a user's kernel in QEMU, and monitors it until it stops.

mod exit_port;
mod guest;
mod image;
mod machine;
mod probe_boot;
mod watch;

pub use guest::{Cpu, Guest};
pub use machine::Machine;
pub use probe_boot::format_gdb_instructions;
pub use watch::{StopReason, wait_until_stop};

use std::path::PathBuf;
use std::time::Duration;

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// What to boot, and how.
#[derive(Clone)]
pub struct BootConfig {
    /// The kernel's ELF file, with its symbols.
    pub kernel: PathBuf,
    /// For the kernel's tests: name filters, --exact, --skip, --ignored, --list.
    pub arguments: Vec<String>,
    /// Boot this ready disk image or ISO of the kernel, as for bootloader 0.9 or Limine.
    pub image: Option<PathBuf>,
    /// Load this file as the kernel's ramdisk.
    pub ramdisk: Option<PathBuf>,
    /// Boot through UEFI firmware in place of the BIOS.
    pub uefi: bool,
    /// The UEFI firmware, if it is not where distributions put it.
    pub ovmf: Option<PathBuf>,
    /// More arguments for QEMU, split as a shell would.
    pub qemu: Vec<String>,
    /// QEMU's accelerator, such as kvm.
    pub accel: String,
    /// Show the screen in a window, and keep that open after a crash.
    pub display: bool,
    /// Wait for gdb on this local port, and keep QEMU running after a crash.
    pub gdb: Option<u16>,
    /// Stop the kernel after so long.
    pub timeout: Option<Duration>,
}

impl BootConfig {
    /// Cargo leaves its hash in the name of a test's file, and takes it out for `cargo run`.
    pub fn is_test(&self) -> bool {
        let hash = self.kernel.to_str().and_then(|path| path.rsplit_once('-')).map(|(_, end)| end);
        hash.is_some_and(|hash| hash.len() == 16 && hash.bytes().all(|it| it.is_ascii_hexdigit()))
    }

    /// Whether a person is looking at the machine, and so decides when it ends.
    pub fn is_watched(&self) -> bool {
        self.gdb.is_some() || (self.display && !self.is_test())
    }

    fn time_limit(&self) -> Option<Duration> {
        self.timeout.or((self.is_test() && self.gdb.is_none()).then_some(TEST_TIMEOUT))
    }
}
