//! Sets of addresses, as sorted ranges.

use std::ops::Range;

/// Sorts `ranges`, and makes one of those that overlap or touch.
pub(crate) fn merge_ranges(ranges: &mut Vec<Range<u64>>) {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, range| {
        let overlaps = next.start <= range.end;
        if overlaps {
            range.end = range.end.max(next.end);
        }
        overlaps
    });
}

/// The ranges of `part` that none of the sorted, disjoint `runs` covers.
pub(crate) fn find_gaps(part: &Range<u64>, runs: &[Range<u64>]) -> Vec<Range<u64>> {
    let (mut gaps, mut covered_to) = (Vec::new(), part.start);
    let later = &runs[runs.partition_point(|run| run.end <= part.start)..];
    for run in later.iter().take_while(|run| run.start < part.end) {
        gaps.push(covered_to..run.start);
        covered_to = run.end;
    }
    gaps.push(covered_to..part.end);
    gaps.retain(|gap| !gap.is_empty());
    gaps
}

#[cfg(test)]
mod tests {
    use super::{find_gaps, merge_ranges};

    #[test]
    fn gaps_are_the_part_minus_the_runs() {
        let mut runs = vec![30..35, 8..12, 0..4, 9..10, 35..40, 14..16];
        merge_ranges(&mut runs);
        assert_eq!(find_gaps(&(10..20), &runs), [12..14, 16..20]);
        assert_eq!(find_gaps(&(4..35), &runs), [4..8, 12..14, 16..30]);
        assert_eq!(find_gaps(&(31..39), &runs), []);
    }
}
