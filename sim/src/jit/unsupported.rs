//! A stub for the JIT, on hosts other than x86-64 Linux.

use crate::Tier;
use crate::blocks::StopAddresses;
use crate::guest::Guest;
use memmap2::{MmapMut, MmapOptions};
use stackmon_process::layout::ADDRESS_SPACE_BYTES;
use std::ops::{Deref, DerefMut, Range};

#[derive(Default)]
pub(crate) struct Jit {
    pub tier: Tier,
    pub instruction_count: u64,
}

impl Jit {
    pub fn run_hot_code(&mut self, _: &mut Guest, _: &StopAddresses, deadline: u64) -> u64 {
        deadline
    }
}

pub(crate) struct Reservation(MmapMut);

impl Reservation {
    pub fn new() -> std::io::Result<Self> {
        MmapOptions::new().len(ADDRESS_SPACE_BYTES as usize).no_reserve_swap().map_anon().map(Self)
    }

    pub fn unprotect_pages(&self, _: Range<usize>) {}

    pub fn prefer_huge_pages(&self, _: Range<usize>) {}

    #[cfg(target_os = "linux")]
    #[expect(unsafe_code)]
    pub fn release_pages(&mut self, range: &Range<usize>) -> bool {
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the mapping is private and anonymous, and `&mut self` rules out any borrow of it.
        unsafe { self.0.unchecked_advise_range(advice, range.start, range.len()) }.is_ok()
    }

    #[cfg(not(target_os = "linux"))]
    pub fn release_pages(&mut self, _: &Range<usize>) -> bool {
        false
    }
}

impl Deref for Reservation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Reservation {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
