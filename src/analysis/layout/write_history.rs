//! The last write to each byte of the stack.

use std::ops::Range;

const PAGE: u64 = 256;

/// One write. Addresses fit in 32 bits, as all of a program's do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriteRecord {
    /// The step of the trace, from 1. What a library call writes to its callers' frames all has
    /// the time of that call.
    pub time: u32,
    pub instruction: u32,
    /// The user's instruction that led to it: itself, or a call to a library.
    pub origin: u32,
}

/// Pages are counted down from the stack's end, and made when first written.
pub struct WriteHistory {
    end: u64,
    pages: Vec<Option<Box<Page>>>,
}

struct Page {
    /// No record here is later, so a huge array costs one lookup for each page.
    latest: u32,
    write_history: [WriteRecord; PAGE as usize],
}

impl WriteHistory {
    pub fn new(stack_end: u64) -> Self {
        Self { end: stack_end, pages: Vec::new() }
    }

    /// The record at `address`, unless it is older than `since`.
    pub fn get(&self, address: u64, since: u32) -> Option<WriteRecord> {
        let depth = self.end.checked_sub(address)?.checked_sub(1)?;
        let page = self.pages.get((depth / PAGE) as usize)?.as_ref()?;
        Some(page.write_history[(depth % PAGE) as usize]).filter(|mark| mark.time >= since.max(1))
    }

    pub fn set(&mut self, addresses: &Range<u64>, mark: WriteRecord) {
        for (number, within) in self.split_by_page(addresses, u64::MAX) {
            if self.pages.len() <= number {
                self.pages.resize_with(number + 1, || None);
            }
            let blank = || Box::new(Page { latest: 0, write_history: [WriteRecord::default(); _] });
            let page = self.pages[number].get_or_insert_with(blank);
            page.latest = page.latest.max(mark.time);
            page.write_history[within].fill(mark);
        }
    }

    pub fn clear(&mut self, addresses: &Range<u64>) {
        for (number, within) in self.split_by_page(addresses, self.pages.len() as u64) {
            match &mut self.pages[number] {
                Some(page) if within.len() < PAGE as usize => {
                    page.write_history[within].fill(WriteRecord::default())
                }
                whole => *whole = None,
            }
        }
    }

    /// The byte among `addresses` that was written last, unless that was before `since`.
    pub fn get_latest(&self, addresses: &Range<u64>, since: u32) -> Option<(u64, WriteRecord)> {
        let scan = |(number, within, page): (usize, Range<usize>, &Page)| {
            let index = within.rev().max_by_key(|&index| page.write_history[index].time)?;
            Some((self.end - 1 - number as u64 * PAGE - index as u64, page.write_history[index]))
        };
        let spans = self.split_by_page(addresses, self.pages.len() as u64);
        let used = spans.filter_map(|(number, within)| {
            Some((number, within, self.pages[number].as_deref().filter(|p| p.latest >= since)?))
        });
        let (whole, edges): (Vec<_>, Vec<_>) = used.partition(|span| span.1.len() == PAGE as usize);
        let newest = whole.into_iter().rev().max_by_key(|(.., page)| page.latest);
        let found = edges.into_iter().chain(newest).filter_map(scan);
        found
            .max_by_key(|&(at, mark)| (mark.time, at))
            .filter(|(_, mark)| mark.time >= since.max(1))
    }

    /// Each of the first `pages` pages that `addresses` touch, with the indices in it.
    fn split_by_page(
        &self,
        addresses: &Range<u64>,
        pages: u64,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let [start, end] = [addresses.end, addresses.start].map(|at| self.end.saturating_sub(at));
        let numbers = if start < end { start / PAGE..end.div_ceil(PAGE).min(pages) } else { 0..0 };
        numbers.map(move |number| {
            let [from, to] = [start, end].map(|at| at.saturating_sub(number * PAGE).min(PAGE));
            (number as usize, from as usize..to as usize)
        })
    }
}
