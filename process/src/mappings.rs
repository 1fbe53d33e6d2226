//! The set of mapped pages. The engine stores their permissions.

use crate::{Memory, Protection};
use core::ops::Range;

/// Adjacent ranges are merged, so only a heavily fragmented address space approaches this limit.
const MAX_RANGES: usize = 4096;

/// There are too many separate mappings.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TooManyMappings;

/// Sorted ranges that neither overlap nor are adjacent.
#[derive(Clone, Default)]
pub(crate) struct Mappings(heapless::Vec<Range<u64>, MAX_RANGES>);

impl Mappings {
    /// Maps `pages`. Those that were not mapped before are zero.
    pub fn map_pages(
        &mut self,
        memory: &mut impl Memory,
        pages: Range<u64>,
        protection: Protection,
    ) -> Result<(), TooManyMappings> {
        self.insert(pages.clone())?;
        memory.set_protection(pages, protection);
        Ok(())
    }

    pub fn unmap_pages(
        &mut self,
        memory: &mut impl Memory,
        pages: Range<u64>,
    ) -> Result<(), TooManyMappings> {
        self.remove(pages.clone())?;
        memory.zero_pages(pages.clone());
        memory.set_protection(pages, Protection::NONE);
        Ok(())
    }

    pub fn contains(&self, pages: &Range<u64>) -> bool {
        self.0.iter().any(|range| range.start <= pages.start && pages.end <= range.end)
    }

    pub fn is_free(&self, pages: &Range<u64>) -> bool {
        self.0[self.find_overlapping(pages)].is_empty()
    }

    /// Finds the highest free range of `length` bytes in `area`.
    pub fn find_free(&self, area: Range<u64>, length: u64) -> Option<Range<u64>> {
        let mut end = area.end;
        for range in self.0[self.find_overlapping(&area)].iter().rev() {
            if end.saturating_sub(range.end) >= length {
                break;
            }
            end = range.start;
        }
        end.checked_sub(length).filter(|&start| start >= area.start).map(|start| start..end)
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.0.iter().cloned()
    }

    fn find_overlapping(&self, pages: &Range<u64>) -> Range<usize> {
        let first = self.0.partition_point(|range| range.end <= pages.start);
        first..first + self.0[first..].partition_point(|range| range.start < pages.end)
    }

    fn insert(&mut self, pages: Range<u64>) -> Result<(), TooManyMappings> {
        if pages.is_empty() {
            return Ok(());
        }
        let adjacent = self.find_overlapping(&(pages.start.saturating_sub(1)..pages.end + 1));
        let merged = self.0[adjacent.clone()]
            .iter()
            .fold(pages, |merged, range| merged.start.min(range.start)..merged.end.max(range.end));
        self.replace_ranges(adjacent, [merged].into_iter())
    }

    fn remove(&mut self, pages: Range<u64>) -> Result<(), TooManyMappings> {
        let overlap = self.find_overlapping(&pages);
        if pages.is_empty() || overlap.is_empty() {
            return Ok(());
        }
        let rest =
            [self.0[overlap.start].start..pages.start, pages.end..self.0[overlap.end - 1].end];
        self.replace_ranges(overlap, rest.into_iter().filter(|range| !range.is_empty()))
    }

    fn replace_ranges(
        &mut self,
        old: Range<usize>,
        new: impl DoubleEndedIterator<Item = Range<u64>> + Clone,
    ) -> Result<(), TooManyMappings> {
        if self.0.len() - old.len() + new.clone().count() > MAX_RANGES {
            return Err(TooManyMappings);
        }
        self.0.drain(old.clone());
        new.rev().try_for_each(|range| self.0.insert(old.start, range).map_err(|_| TooManyMappings))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn ranges_behave_as_a_bitmap(
            changes in proptest::collection::vec((any::<bool>(), 0..56u64, 0..8u64), 0..40),
            requested in 1..12u64,
        ) {
            let bits = |start: u64, length: u64| ((1u64 << length) - 1) << start;
            let mut mappings = Mappings::default();
            let mut bitmap = 0u64;
            for (add, start, length) in changes {
                if add {
                    mappings.insert(start..start + length).unwrap();
                    bitmap |= bits(start, length);
                } else {
                    mappings.remove(start..start + length).unwrap();
                    bitmap &= !bits(start, length);
                }
            }
            for start in 0..60 {
                let mapped_bits = bitmap & bits(start, 3);
                prop_assert_eq!(mappings.contains(&(start..start + 3)), mapped_bits == bits(start, 3));
                prop_assert_eq!(mappings.is_free(&(start..start + 3)), mapped_bits == 0);
            }
            let highest = (8..=50 - requested).rev().find(|&start| bitmap & bits(start, requested) == 0);
            prop_assert_eq!(mappings.find_free(8..50, requested).map(|free| free.start), highest);
        }
    }
}
