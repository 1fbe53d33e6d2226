//! Host memory whose page permissions can change.

#![expect(unsafe_code)]

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, c_int};
use std::io;
use std::ops::Range;

pub(super) const HOST_PAGE_BYTES: usize = 4096;
pub(super) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// Private anonymous pages, initially zero and inaccessible.
pub(super) struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: a `Mapping` owns its pages, as a `Box` does, and exposes only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `length` bytes, at the address `hint` if that range is free and elsewhere otherwise.
    pub fn new(hint: usize, length: usize) -> io::Result<Self> {
        Self::with_flags(hint, length, 0)
    }

    /// Maps `length` bytes below 2 GiB, where every address fits a 32-bit displacement.
    pub fn new_below_2_gib(length: usize) -> io::Result<Self> {
        let mapping = Self::with_flags(0, length, libc::MAP_32BIT)?;
        let is_low = i32::try_from(mapping.get_pointer(length).addr()).is_ok();
        is_low.then_some(mapping).ok_or(io::ErrorKind::Unsupported.into())
    }

    fn with_flags(hint: usize, length: usize, flags: c_int) -> io::Result<Self> {
        let flags = flags | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: without MAP_FIXED this replaces nothing.
        match unsafe { libc::mmap(hint as _, length, PROT_NONE, flags, -1, 0) } {
            MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.cast(), length }),
        }
    }

    #[inline(always)]
    pub fn get_pointer(&self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    /// Sets the `permissions` of each page that `range` overlaps.
    pub fn set_permissions(&self, range: Range<usize>, permissions: c_int) -> io::Result<()> {
        assert!(range.start <= range.end && range.end <= self.length);
        let start = range.start / HOST_PAGE_BYTES * HOST_PAGE_BYTES;
        // SAFETY: `self` owns the pages. An access without permission faults and corrupts nothing.
        match unsafe {
            libc::mprotect(self.get_pointer(start).cast(), range.end - start, permissions)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Requests huge pages for `range`. The host may ignore the request.
    pub fn prefer_huge_pages(&self, range: Range<usize>) {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: `self` owns the pages, and the advice does not change their contents.
        unsafe {
            libc::madvise(self.get_pointer(range.start).cast(), range.len(), libc::MADV_HUGEPAGE)
        };
    }

    /// Returns the pages of `range` to the host, which zeroes them. Returns whether that succeeded.
    pub fn release_pages(&mut self, range: Range<usize>) -> bool {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: `self` owns the pages, and `&mut self` excludes any borrow of them.
        unsafe {
            libc::madvise(self.get_pointer(range.start).cast(), range.len(), libc::MADV_DONTNEED)
                == 0
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `self` owns the pages, and no borrow of them outlives it.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
