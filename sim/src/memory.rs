//! The guest's 4 GiB address space: one host reservation, and one byte of permissions for each
//! page.

#![expect(unsafe_code)]

use crate::jit::Reservation;
use stackmon_process::layout::{ADDRESS_SPACE_BYTES, PAGE_BYTES};
use stackmon_process::{Memory, Protection};
use std::collections::BTreeMap;
use std::ops::Range;

const PAGE_COUNT: usize = (ADDRESS_SPACE_BYTES / PAGE_BYTES) as usize;

pub(crate) const READ: u8 = 1;
pub(crate) const WRITE: u8 = 1 << 1;
pub(crate) const EXECUTE: u8 = 1 << 2;
/// Some of the page's bytes have been decoded.
const CODE: u8 = 1 << 3;
pub(crate) const READS_WATCHED: u8 = 1 << 4;
pub(crate) const WRITES_WATCHED: u8 = 1 << 5;
/// The access is permitted and needs no watchpoint or code check, so it can take the fast path.
/// These two bits are derived from the others.
pub(crate) const FAST_READ: u8 = 1 << 6;
pub(crate) const FAST_WRITE: u8 = 1 << 7;

/// A program's memory. Use it through [`Memory`].
pub struct GuestMemory {
    bytes: Reservation,
    pages: Box<[u8; PAGE_COUNT]>,
    /// For each [`CODE`] page, a bitmap of the decoded bytes, so that a write to data on that page
    /// invalidates nothing.
    decoded: BTreeMap<usize, Box<[u64; PAGE_BYTES as usize / 64]>>,
    /// Decoded bytes have been modified, or are no longer executable.
    pub(crate) code_is_stale: bool,
    /// The number of times that decoded code has been flushed.
    pub(crate) generation: u64,
    /// While this is `Some`, it collects the ranges that [`Memory::get_bytes_mut`] returns.
    pub(crate) write_log: Option<Vec<Range<u64>>>,
}

impl GuestMemory {
    pub(crate) fn new() -> std::io::Result<Self> {
        let pages = vec![0; PAGE_COUNT].try_into().expect("the length is PAGE_COUNT");
        Ok(Self {
            bytes: Reservation::new()?,
            pages,
            decoded: BTreeMap::new(),
            code_is_stale: false,
            generation: 0,
            write_log: None,
        })
    }

    /// Makes writing all of `range` faster. `range` must start at a page boundary.
    pub(crate) fn prefer_huge_pages(&self, range: Range<u64>) {
        self.bytes.prefer_huge_pages(to_index_range(range));
    }

    /// Whether the `size` bytes at `address` lie in one page that has `permission`.
    #[inline(always)]
    pub(crate) fn is_access_allowed(&self, address: u64, size: u64, permission: u8) -> bool {
        self.get_permissions(address) & permission != 0 && address % PAGE_BYTES + size <= PAGE_BYTES
    }

    /// Reads up to 16 bytes. Returns `None` if the access needs the slow path.
    #[inline(always)]
    pub(crate) fn try_fast_load(&self, address: u64, size: u8) -> Option<u128> {
        if !self.is_access_allowed(address, size.into(), FAST_READ) {
            return None;
        }
        let start = address as usize;
        let size = usize::from(size);
        let mut value = [0; 16];
        // SAFETY: the bytes lie in one page that has permissions, and only pages of the mapping
        // have any.
        value[..size].copy_from_slice(unsafe { self.bytes.get_unchecked(start..start + size) });
        Some(u128::from_le_bytes(value))
    }

    /// Writes up to 16 bytes. Returns `None` if the access needs the slow path.
    #[inline(always)]
    pub(crate) fn try_fast_store(&mut self, address: u64, size: u8, value: u128) -> Option<()> {
        if !self.is_access_allowed(address, size.into(), FAST_WRITE) {
            return None;
        }
        let start = address as usize;
        let size = usize::from(size);
        // SAFETY: as in `try_fast_load`.
        let bytes = unsafe { self.bytes.get_unchecked_mut(start..start + size) };
        bytes.copy_from_slice(&value.to_le_bytes()[..size]);
        Some(())
    }

    /// Copies between ranges for which [`Self::is_access_allowed`] has confirmed the fast-path
    /// permissions.
    pub(crate) fn copy_fast(&mut self, source: Range<u64>, destination: u64) {
        self.bytes.copy_within(to_index_range(source), destination as usize);
    }

    /// The first of the `length` bytes at `address` that lacks `permission`. `length` is at most
    /// one page.
    pub(crate) fn find_denied_address(
        &self,
        address: u64,
        length: u64,
        permission: u8,
    ) -> Option<u64> {
        let last_page = address.wrapping_add(length - 1) & !(PAGE_BYTES - 1);
        [address, last_page]
            .into_iter()
            .find(|&address| self.get_permissions(address) & permission == 0)
    }

    /// Records that the bytes of `range` have been decoded.
    pub(crate) fn mark_decoded(&mut self, range: Range<u64>) {
        for page_index in get_page_indices(&range) {
            self.update_code_page(page_index, 0, CODE);
            let bits = self.decoded.entry(page_index).or_insert_with(|| Box::new([0; _]));
            get_offsets_in_page(&range, page_index)
                .for_each(|offset| bits[offset / 64] |= 1 << (offset % 64));
        }
    }

    /// Records that all decoded code has been flushed.
    pub(crate) fn clear_decoded(&mut self) {
        for page_index in std::mem::take(&mut self.decoded).into_keys() {
            self.update_code_page(page_index, CODE, 0);
        }
        self.code_is_stale = false;
        self.generation += 1;
    }

    /// The whole address space, with host page protections that allow only fast-path accesses.
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    pub(crate) fn get_protected_bytes(&mut self) -> std::io::Result<&mut [u8]> {
        self.bytes.sync_protections(&*self.pages)?;
        Ok(&mut self.bytes)
    }

    /// Clears the `removed` bits of each page that `range` overlaps, then sets the `added` bits.
    pub(crate) fn update_pages(&mut self, range: &Range<u64>, removed: u8, added: u8) {
        self.bytes.unprotect_pages(get_page_indices(range));
        get_page_indices(range).for_each(|page_index| self.update_page(page_index, removed, added));
    }

    #[inline(always)]
    fn get_permissions(&self, address: u64) -> u8 {
        self.pages.get((address / PAGE_BYTES) as usize).copied().unwrap_or(0)
    }

    fn update_code_page(&mut self, page_index: usize, removed: u8, added: u8) {
        let old_permissions = self.pages[page_index];
        self.update_page(page_index, removed, added);
        if (old_permissions ^ self.pages[page_index]) & FAST_WRITE != 0 {
            self.bytes.unprotect_pages(page_index..page_index + 1);
        }
    }

    fn update_page(&mut self, page_index: usize, removed: u8, added: u8) {
        let mut page = self.pages[page_index] & !(removed | FAST_READ | FAST_WRITE) | added;
        if page & (READ | READS_WATCHED) == READ {
            page |= FAST_READ;
        }
        if page & (FAST_READ | WRITE | WRITES_WATCHED | CODE) == FAST_READ | WRITE {
            page |= FAST_WRITE;
        }
        self.pages[page_index] = page;
    }

    fn invalidate_code(&mut self, range: &Range<u64>) {
        self.code_is_stale |= get_page_indices(range).any(|page_index| {
            self.pages[page_index] & CODE != 0 && {
                let bits = &self.decoded[&page_index];
                get_offsets_in_page(range, page_index)
                    .any(|offset| bits[offset / 64] >> (offset % 64) & 1 != 0)
            }
        });
    }

    /// Makes `range` accessible to the host, if any of its pages lacks the fast-path `permission`.
    #[inline]
    fn unprotect_pages(&self, range: &Range<u64>, permission: u8) {
        if self.pages[get_page_indices(range)].iter().any(|page| page & permission == 0) {
            self.bytes.unprotect_pages(get_page_indices(range));
        }
    }

    /// Zeroes `range`. It reads each page first, so that unused pages stay uncommitted.
    fn zero_in_place(&mut self, range: Range<usize>) {
        const ZEROS: [u8; PAGE_BYTES as usize] = [0; _];
        let pages = self.bytes[range].as_chunks_mut().0.iter_mut();
        pages.filter(|page| **page != ZEROS).for_each(|page| *page = ZEROS);
    }
}

impl Memory for GuestMemory {
    fn set_protection(&mut self, pages: Range<u64>, protection: Protection) {
        if !protection.execute {
            self.invalidate_code(&pages);
        }
        let permissions = (u8::from(protection.read) * READ)
            | (u8::from(protection.write) * WRITE)
            | (u8::from(protection.execute) * EXECUTE);
        self.update_pages(&pages, READ | WRITE | EXECUTE, permissions);
    }

    fn zero_pages(&mut self, pages: Range<u64>) {
        // The host releases only whole host pages, which may be larger than the guest's.
        const MAX_HOST_PAGE_BYTES: usize = 64 << 10;
        self.invalidate_code(&pages);
        self.unprotect_pages(&pages, FAST_WRITE);
        let Range { start, end } = to_index_range(pages);
        let offset = self.bytes.as_ptr().addr() % MAX_HOST_PAGE_BYTES;
        let first = (start + offset).next_multiple_of(MAX_HOST_PAGE_BYTES) - offset;
        let host_pages = first..end.saturating_sub((end + offset) % MAX_HOST_PAGE_BYTES);
        if !host_pages.is_empty() && self.bytes.release_pages(&host_pages) {
            self.zero_in_place(start..host_pages.start);
            self.zero_in_place(host_pages.end..end);
        } else {
            self.zero_in_place(start..end);
        }
    }

    fn get_protection(&self, address: u64) -> Protection {
        let has = |permission| self.get_permissions(address) & permission != 0;
        Protection { read: has(READ), write: has(WRITE), execute: has(EXECUTE) }
    }

    fn get_bytes(&self, range: Range<u64>) -> &[u8] {
        self.unprotect_pages(&range, FAST_READ);
        &self.bytes[to_index_range(range)]
    }

    fn get_bytes_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        self.invalidate_code(&range);
        if let Some(write_log) = &mut self.write_log
            && !range.is_empty()
        {
            write_log.push(range.clone());
        }
        self.unprotect_pages(&range, FAST_WRITE);
        &mut self.bytes[to_index_range(range)]
    }
}

fn to_index_range(range: Range<u64>) -> Range<usize> {
    range.start as usize..range.end as usize
}

/// The numbers of the guest pages that `range` overlaps.
fn get_page_indices(range: &Range<u64>) -> Range<usize> {
    if range.is_empty() {
        return 0..0;
    }
    to_index_range(range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES).min(PAGE_COUNT as u64))
}

fn get_offsets_in_page(range: &Range<u64>, page_index: usize) -> Range<usize> {
    let page = page_index as u64 * PAGE_BYTES;
    to_index_range(range.start.saturating_sub(page)..(range.end - page).min(PAGE_BYTES))
}
