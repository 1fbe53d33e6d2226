//! The guest's 4 GiB between two unmapped margins, with host page protections that make the CPU
//! check each access.
//!
//! Before translated code runs, [`Reservation::sync_protections`] gives each host page exactly the
//! fast-path permissions of its guest page. Code that needs more access, or that changes those
//! permissions, first calls [`Reservation::unprotect_pages`].

#![expect(unsafe_code)]

use super::mapping::{HOST_PAGE_BYTES, Mapping, READ_WRITE};
use crate::memory::{FAST_READ, FAST_WRITE};
use stackmon_process::layout::ADDRESS_SPACE_BYTES;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Mutex;

/// An access at any guest address in `-MARGIN..MARGIN` is in the guest's memory or faults.
pub(super) const MARGIN: u64 = 64 << 30;
const GUEST_BYTES: usize = ADDRESS_SPACE_BYTES as usize;
const ALL_PAGES: Range<usize> = 0..GUEST_BYTES / HOST_PAGE_BYTES;
const MAX_UNPROTECTED_RANGES: usize = 64;
/// Linux allows a process 65,530 memory areas (VMAs), and the guest must not exhaust them.
const MAX_AREAS: usize = 2048;

pub(crate) struct Reservation {
    mapping: Mapping,
    /// Zero if the host refused to reserve that much address space.
    margin: usize,
    /// The ranges of page numbers that are readable and writable regardless of the guest's
    /// permissions.
    unprotected: Mutex<Vec<Range<usize>>>,
    /// An upper bound on the number of runs of pages with equal protections.
    area_count: usize,
}

impl Reservation {
    pub fn new() -> io::Result<Self> {
        let with_margin = |margin| {
            let mapping = Mapping::new(0, GUEST_BYTES + 2 * margin)?;
            mapping.set_permissions(margin..margin + GUEST_BYTES, READ_WRITE)?;
            Ok(Self { mapping, margin, unprotected: Mutex::new(vec![ALL_PAGES]), area_count: 0 })
        };
        with_margin(MARGIN as usize).or_else(|_: io::Error| with_margin(0))
    }

    /// Makes the page numbers `pages` readable and writable until the next
    /// [`Self::sync_protections`].
    pub fn unprotect_pages(&self, pages: Range<usize>) {
        let mut unprotected = self.unprotected.lock().expect("the lock is not poisoned");
        if pages.is_empty()
            || unprotected.iter().any(|range| range.start <= pages.start && pages.end <= range.end)
        {
            return;
        }
        if unprotected.len() < MAX_UNPROTECTED_RANGES
            && self.protect_pages(&pages, READ_WRITE).is_ok()
        {
            unprotected.push(pages);
        } else {
            self.protect_pages(&ALL_PAGES, READ_WRITE).expect("merging VMAs allocates none");
            *unprotected = vec![ALL_PAGES];
        }
    }

    /// Protects the unprotected pages again, given the guest's permission byte for each page in
    /// `pages`. After an error, translated code must not run.
    pub fn sync_protections(&mut self, pages: &[u8]) -> io::Result<()> {
        let unprotected = self.unprotected.get_mut().expect("the lock is not poisoned");
        if unprotected.is_empty() {
            return Ok(());
        }
        let mut unprotected = std::mem::take(unprotected);
        if self.area_count > 2 * MAX_AREAS || unprotected.contains(&ALL_PAGES) {
            unprotected = vec![ALL_PAGES];
            self.area_count = 0;
        }
        let runs: Vec<_> = unprotected
            .into_iter()
            .flat_map(|range| split_into_runs(pages, range))
            .take(MAX_AREAS + 1)
            .collect();
        self.area_count += 2 * runs.len();
        let result = if self.margin != 0 && runs.len() <= MAX_AREAS {
            runs.iter().try_for_each(|(run, permissions)| self.protect_pages(run, *permissions))
        } else {
            Err(io::ErrorKind::OutOfMemory.into())
        };
        result.inspect_err(|_| self.unprotect_pages(ALL_PAGES))
    }

    /// Hints that every byte of `range` is about to be written.
    pub fn prefer_huge_pages(&self, range: Range<usize>) {
        self.mapping.prefer_huge_pages(self.margin + range.start..self.margin + range.end);
    }

    /// Returns the memory of `range` to the host, which also zeroes it.
    pub fn release_pages(&mut self, range: &Range<usize>) -> bool {
        self.mapping.release_pages(self.margin + range.start..self.margin + range.end)
    }

    fn protect_pages(&self, pages: &Range<usize>, permissions: libc::c_int) -> io::Result<()> {
        let [start, end] =
            [pages.start, pages.end].map(|page| self.margin + page * HOST_PAGE_BYTES);
        self.mapping.set_permissions(start..end, permissions)
    }
}

/// Splits the page numbers `range` into runs with equal guest permissions, and gives the host
/// protection of each.
fn split_into_runs(
    pages: &[u8],
    mut range: Range<usize>,
) -> impl Iterator<Item = (Range<usize>, libc::c_int)> {
    const STRIDE: usize = 256;
    std::iter::from_fn(move || {
        let rest = &pages[range.clone()];
        let first = *rest.first()?;
        let strides = rest.as_chunks().0.iter().take_while(|&&chunk| chunk == [first; STRIDE]);
        let skipped = strides.count() * STRIDE;
        let length = skipped + rest[skipped..].iter().take_while(|&&page| page == first).count();
        let permissions = match (first & FAST_READ, first & FAST_WRITE) {
            (0, _) => libc::PROT_NONE,
            (_, 0) => libc::PROT_READ,
            _ => READ_WRITE,
        };
        range.start += length;
        Some((range.start - length..range.start, permissions))
    })
}

impl Deref for Reservation {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped for as long as `self` lives. `GuestMemory`, the only user,
        // unprotects a page before any access beyond its fast-path permissions.
        unsafe { std::slice::from_raw_parts(self.mapping.get_pointer(self.margin), GUEST_BYTES) }
    }
}

impl DerefMut for Reservation {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes any other borrow.
        unsafe {
            std::slice::from_raw_parts_mut(self.mapping.get_pointer(self.margin), GUEST_BYTES)
        }
    }
}
