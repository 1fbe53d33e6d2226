//! Files for QEMU that have no name on disk, and so cannot be left behind.

use anyhow::{Context, Result};
use memmap2::MmapMut;
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;

/// A file in memory.
pub struct MemoryFile(File);

impl MemoryFile {
    /// An empty one.
    pub fn new() -> Result<Self> {
        let made = memfd_create("stackmon", MemfdFlags::CLOEXEC);
        Ok(Self(made.context("cannot make a file in memory")?.into()))
    }

    /// One that holds `contents`.
    pub fn from_bytes(contents: &[u8]) -> Result<Self> {
        let file = Self::new()?;
        file.file().write_all(contents).context("cannot write a file in memory")?;
        Ok(file)
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.0
    }

    /// Where QEMU can open it.
    pub fn get_path(&self) -> String {
        get_descriptor_path(&self.0)
    }

    /// Gives it `bytes` zeros, which take no memory until they are used, and maps them.
    #[expect(unsafe_code)]
    pub fn map_sparse(&self, bytes: u64) -> io::Result<MmapMut> {
        self.0.set_len(bytes)?;
        // SAFETY: only our own QEMU shares the file, and never shortens it. Callers read what the
        // guest wrote only while the guest waits for them.
        unsafe { MmapMut::map_mut(&self.0) }
    }

    /// All that it holds.
    pub fn read_contents(&self) -> io::Result<Vec<u8>> {
        fs::read(self.get_path())
    }
}

/// Where another process can open `descriptor`. The path has no comma, so any option of QEMU can
/// hold it.
pub fn get_descriptor_path(descriptor: &impl AsRawFd) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), descriptor.as_raw_fd())
}
