//! Boots a `bootloader_api` kernel through the boot stage, with no disk image.

use super::MemoryFile;
use anyhow::Result;
use stackmon_stage::{KERNEL_FILE, RAMDISK_FILE};
use std::process::Command;

const STAGE: &[u8] = include_bytes!(env!("STACKMON_STAGE"));

/// Makes `command` boot the ELF file `kernel`, under a BIOS or under UEFI firmware. An empty
/// `ramdisk` counts as none. The returned files must stay open until QEMU has started.
pub fn add_boot_stage(
    command: &mut Command,
    kernel: &[u8],
    ramdisk: &[u8],
) -> Result<Vec<MemoryFile>> {
    let stage = MemoryFile::from_bytes(STAGE)?;
    command.args(["-kernel", &stage.get_path()]);
    let mut files = vec![stage, add_fw_cfg_file(command, KERNEL_FILE, kernel)?];
    if !ramdisk.is_empty() {
        files.push(add_fw_cfg_file(command, RAMDISK_FILE, ramdisk)?);
    }
    Ok(files)
}

/// Gives the guest `contents` as the fw_cfg file `name`. The returned file must stay open until
/// QEMU has started.
pub fn add_fw_cfg_file(command: &mut Command, name: &str, contents: &[u8]) -> Result<MemoryFile> {
    let file = MemoryFile::from_bytes(contents)?;
    command.args(["-fw_cfg", &format!("name={name},file={}", file.get_path())]);
    Ok(file)
}
