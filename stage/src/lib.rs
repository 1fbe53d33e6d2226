//! The boot stage starts a `bootloader_api` kernel in QEMU with no disk image. It asks the firmware
//! for the memory map, a framebuffer and the RSDP, and passes them to the loader library of the
//! `bootloader` crate, which maps the kernel and builds its `BootInfo`.
//!
//! This library is the protocol between the command and the stage; the stage itself is in `image/`.
//! The command gives the stage to QEMU's `-kernel`, and the other files to `-fw_cfg`.

#![no_std]
#![deny(missing_docs)]

/// The name of the fw_cfg file that holds the kernel's ELF file.
pub const KERNEL_FILE: &str = "opt/stackmon/kernel";
/// The name of the optional fw_cfg file that holds the ramdisk.
pub const RAMDISK_FILE: &str = "opt/stackmon/ramdisk";

/// If the stage cannot start the kernel, it halts with this value in rax. rdi then holds the
/// physical address of a UTF-8 message, and rsi its length.
pub const FAILURE_MAGIC: u64 = u64::from_le_bytes(*b"NO-BOOT!");
/// The maximum length of that message.
pub const MAX_MESSAGE_BYTES: usize = 512;
