//! Constant tables of code addresses: those of a `switch`, and arrays of functions.

use super::parts::Membership;
use super::state::State;
use super::summary::{Array, Target};
use super::value::{Reach, Table, signed};
use super::walk::Walk;
use crate::image::Word;
use crate::pointers::list_named_addresses;
use std::ops::Range;

/// More entries than this are not read.
const MAX_ENTRIES: u64 = 1 << 16;

/// A longer table is read once, for the graph, and not at each call through it.
const MAX_LISTED: u64 = 64;

/// Where a jump through a table can go.
pub(super) struct Arms {
    pub addresses: Vec<u64>,
    /// False if the base may have been folded out of an array of functions, which is then a target too.
    pub is_complete: bool,
}

/// A table that holds labels of the function.
pub(super) struct JumpTable {
    table: Table,
    slots: Range<u64>,
    /// Whether a check keeps the index within `slots`.
    is_whole: bool,
}

impl Walk<'_> {
    /// The unchecked jumps that read the same entries as another. The table is one jump's, and the
    /// other may be a tail call through an array whose base was folded onto it.
    pub fn list_shared_table_jumps(&self) -> Vec<(u64, Table)> {
        let is_shared = |site: u64, slots: &Range<u64>| {
            let mut others = self.jump_tables.iter().filter(|&(&other, _)| other != site);
            others.any(|(_, other)| other.slots.start < slots.end && slots.start < other.slots.end)
        };
        let jumps = self.jump_tables.iter().filter(|&(&site, read)| {
            !read.is_whole
                && self.open_jumps.get(&site).is_some_and(|state| self.is_balanced(state))
                && is_shared(site, &read.slots)
        });
        jumps.map(|(&site, read)| (site, read.table)).collect()
    }

    /// Reads `table` for the jump at `site`. `None` if it is no table of labels.
    ///
    /// The index may be unchecked, or checked more loosely than the table is long. The table then
    /// ends at the first entry that provably belongs to something else.
    pub fn read_jump_table(&mut self, state: &State, site: u64, table: Table) -> Option<Arms> {
        let length = self.length(table);
        let is_checked = matches!(table.reach, Reach::UpTo(last) if u64::from(last) + 1 == length);
        let own_end = self.extent.as_ref().filter(|own| own.has_size).map(|own| own.addresses.end);
        let (mut entries, mut is_whole) = (Vec::new(), is_checked);
        let (mut has_labels, mut end) = (false, table.first);
        for index in 0..length {
            let slot = table.first.wrapping_add(index * u64::from(table.stride));
            let address = match self.entry(table, index) {
                Some(Word::Number(address)) if self.image.is_code(address) => address,
                // The entries for cases that cannot happen are null, or point just past some code.
                Some(Word::Number(address)) if address == 0 || self.image.is_code(address - 1) => {
                    continue;
                }
                _ => {
                    is_whole = false;
                    break;
                }
            };
            let membership = match self.get_membership(address) {
                Membership::Possible if index > 0 && self.is_table_of(address, slot) => {
                    Membership::Other
                }
                membership => membership,
            };
            if membership == Membership::Other && (has_labels || !is_checked) {
                is_whole = false;
                break;
            }
            has_labels |= membership == Membership::Own || Some(address) == own_end;
            entries.push((address, membership));
            end = slot.saturating_add(1);
        }
        entries.sort_unstable_by_key(|&(address, _)| address);
        entries.dedup();

        let has_own = entries.iter().any(|&(_, membership)| membership == Membership::Own);
        let is_balanced = self.may_tail_call(state);
        entries.retain(|&(address, membership)| match membership {
            Membership::Own => true,
            _ if has_own && address == self.start => true,
            _ if has_own && Some(address) == own_end => false,
            Membership::Possible => self.may_jump_to(state, site, address),
            Membership::OtherStart => is_whole && (is_balanced || !has_own),
            Membership::Other => is_whole,
        });
        self.has_truncated_table |= !is_whole && !entries.is_empty();
        if has_own {
            self.jump_tables.insert(site, JumpTable { table, slots: table.first..end, is_whole });
        }
        let is_complete = is_whole || has_own || table.origin.is_some();
        let addresses = Vec::from_iter(entries.into_iter().map(|(address, _)| address));
        (!addresses.is_empty()).then_some(Arms { addresses, is_complete })
    }

    /// Whether the function around `label` names `slot`, so that its own table starts there.
    fn is_table_of(&self, label: u64, slot: u64) -> bool {
        let Some(extent) = self.image.extent_at(label).filter(|_| self.mentions.is_named(slot))
        else {
            return false;
        };
        let mut code = self.image.binary.decode_range(extent.addresses);
        code.any(|one| list_named_addresses(self.image, &one).any(|it| it.address == slot))
    }

    /// What a call through `table` can reach. `None` if that may be any function.
    pub fn functions_in(&mut self, table: Table) -> Option<Vec<Target>> {
        let stride = u64::from(table.stride);
        let holds_addresses = table.origin.is_none() && u64::from(table.bytes) == self.image.word;
        // A marker starts a row of variables that the linker gathered, which is no one array.
        let array = self.image.data_symbol_at(table.first).map(|it| &it.addresses);
        let array =
            array.filter(|it| it.end - it.start >= 2 * stride && !self.image.has_label(it.start));
        let length = match table.reach {
            Reach::UpTo(last)
                if array.is_none_or(|it| u64::from(last) * stride < it.end - table.first) =>
            {
                u64::from(last) + 1
            }
            _ if array.is_some() && holds_addresses => {
                return Some(vec![Target::UncheckedArray {
                    base: table.first,
                    stride: table.stride,
                }]);
            }
            _ => return None,
        };
        if length > MAX_LISTED && holds_addresses && self.entry(table, length - 1).is_some() {
            let array = Array { first: table.first, stride: table.stride, length: length as u32 };
            return Some(vec![Target::Array(array)]);
        }
        let is_function = |word: &Word| match *word {
            Word::Number(address) => self.image.may_be_entry(address),
            Word::Linked(_) => true,
        };
        let entries =
            (0..length).map(|index| self.entry(table, index)).collect::<Option<Vec<_>>>()?;
        let mut functions: Vec<_> = entries.into_iter().filter(is_function).collect();
        functions.sort_unstable();
        functions.dedup();
        let targets = functions.iter().filter_map(|&word| Target::of(word, self.image));
        (!functions.is_empty()).then(|| targets.collect())
    }

    /// How many entries a table of labels can have.
    fn length(&self, table: Table) -> u64 {
        let checked = match table.reach {
            Reach::UpTo(last) => u64::from(last) + 1,
            _ => MAX_ENTRIES,
        };
        // The next table's offsets count from that table, and would point at nonsense from this one.
        // The index may be known to start past the first entry.
        let is_own_start = |origin| (-4 * MAX_ENTRIES as i32..=0).contains(&origin);
        let is_relative = table.origin.is_some_and(is_own_start);
        let next = is_relative.then(|| self.mentions.table_after(table.first)).flatten();
        next.map_or(checked, |next| checked.min((next - table.first).div_ceil(table.stride.into())))
    }

    fn entry(&self, table: Table, index: u64) -> Option<Word> {
        let address = table.first.wrapping_add(index * u64::from(table.stride));
        let word = self
            .image
            .initial(address, table.bytes.into())
            .filter(|_| self.image.is_constant(address))?;
        let (Word::Number(offset), Some(origin)) = (word, table.origin) else { return Some(word) };
        let offset = signed(offset, u32::from(table.bytes) * 8).wrapping_add(origin.into());
        Some(Word::Number(self.image.wrap(table.first.wrapping_add_signed(offset))))
    }
}
