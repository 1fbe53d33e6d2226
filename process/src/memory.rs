//! The interface to the program memory that an engine provides.

use crate::layout::{PAGE_BYTES, get_covering_pages};
use core::ops::Range;
use serde::{Deserialize, Serialize};

/// Page permissions. As in x86 page tables, a page that permits any access is readable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    /// Loads.
    pub read: bool,
    /// Stores.
    pub write: bool,
    /// Instruction fetches.
    pub execute: bool,
}

impl Protection {
    /// Every access faults. Unmapped pages have this.
    pub const NONE: Self = Self::new(false, false, false);
    /// Ordinary data.
    pub const READ_WRITE: Self = Self::new(true, true, false);

    /// `write` and `execute` each imply `read`.
    pub const fn new(read: bool, write: bool, execute: bool) -> Self {
        Self { read: read || write || execute, write, execute }
    }
}

/// A flat 4 GiB address space, initially all zero and all [`Protection::NONE`].
///
/// Callers keep every range inside the address space, and every range of `pages` page-aligned.
pub trait Memory {
    /// Sets the permissions of `pages`, without changing their contents.
    fn set_protection(&mut self, pages: Range<u64>, protection: Protection);
    /// Zeroes `pages`, without changing their permissions.
    fn zero_pages(&mut self, pages: Range<u64>);
    /// The permissions of the page that contains `address`.
    fn get_protection(&self, address: u64) -> Protection;
    /// The bytes of `range`, regardless of their permissions.
    fn get_bytes(&self, range: Range<u64>) -> &[u8];
    /// The bytes of `range`, regardless of their permissions. All of them count as written.
    fn get_bytes_mut(&mut self, range: Range<u64>) -> &mut [u8];

    /// The `length` bytes at any `address`, if the program itself could read them.
    fn get_readable_bytes(&self, address: u64, length: u64) -> Option<&[u8]> {
        check_access(self, address, length, |page| page.read).map(|range| self.get_bytes(range))
    }

    /// The `length` bytes at any `address`, if the program itself could write them.
    fn get_writable_bytes(&mut self, address: u64, length: u64) -> Option<&mut [u8]> {
        check_access(self, address, length, |page| page.write)
            .map(|range| self.get_bytes_mut(range))
    }
}

/// Returns the range of `length` bytes at `address` if `is_permitted` accepts all of its pages.
pub(crate) fn check_access<M: Memory + ?Sized>(
    memory: &M,
    address: u64,
    length: u64,
    is_permitted: fn(Protection) -> bool,
) -> Option<Range<u64>> {
    if length == 0 {
        return Some(0..0);
    }
    get_covering_pages(address, length)?
        .step_by(PAGE_BYTES as usize)
        .all(|page| is_permitted(memory.get_protection(page)))
        .then(|| address..address + length)
}
