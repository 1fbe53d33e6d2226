//! Which code belongs to a function. Any code may, until a symbol or the CFI proves otherwise.

use super::state::State;
use super::value::Base;
use super::walk::Walk;
use crate::image::Extent;
use std::ops::Range;

/// How a code address relates to the function that is being analysed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Membership {
    /// Inside the function, or inside code that it is known to run.
    Own,
    /// In code that may be one of its cold parts.
    Possible,
    /// The start of another function, or of a part of one.
    OtherStart,
    /// Inside another function.
    Other,
}

impl Walk<'_> {
    /// The function itself, the cold parts that control has reached, and those that a jump with
    /// unproven targets may reach.
    pub fn list_parts(&self) -> Vec<Range<u64>> {
        let own =
            self.extent.iter().filter(|own| own.has_size && own.addresses.start == self.start);
        let mut parts = Vec::from_iter(own.map(|own| own.addresses.clone()));
        if self.has_truncated_table || !self.open_jumps.is_empty() {
            parts.extend(self.image.list_named_cold_parts(self.start));
        }
        let mut next = self.labels.keys().next().copied();
        while let Some(label) = next {
            let extent = self.part_at(label);
            let end =
                extent.as_ref().map_or(label, |it| it.addresses.end).max(label.saturating_add(1));
            if let Some(extent) =
                extent.filter(|it| it.has_size && Some(it) != self.extent.as_ref())
            {
                let start = extent.addresses.start;
                let is_part = extent.is_cold
                    || self.image.symbol(start).is_empty()
                        && (self.labels.contains_key(&start)
                            || self.image.starts_with_frame(start));
                if is_part && !parts.contains(&extent.addresses) {
                    parts.push(extent.addresses);
                }
            }
            next =
                self.labels.range(end..).next().map(|(&label, _)| label).filter(|&it| it > label);
        }
        parts
    }

    pub fn get_membership(&self, address: u64) -> Membership {
        let Some(extent) = self.part_at(address) else { return Membership::Possible };
        let Extent { addresses, has_size, is_cold } = extent;
        if address != self.start && self.labels.range(addresses.clone()).next().is_some() {
            return Membership::Own;
        }
        let is_start = address == addresses.start;
        let is_possible = match self.image.symbol(address) {
            "" => address != self.start,
            symbol if is_cold => !self.image.has_other_parent(symbol, self.start),
            // A label without a size is no proof of where the function ends.
            _ => !has_size && !is_start,
        };
        match (is_possible, is_start) {
            (true, _) => Membership::Possible,
            (false, true) => Membership::OtherStart,
            (false, false) => Membership::Other,
        }
    }

    /// Whether the jump at `site` may go to `label`. Compiled code has one depth at each instruction,
    /// so another depth proves that it does not.
    pub fn may_jump_to(&mut self, state: &State, site: u64, label: u64) -> bool {
        let rsp = state.rsp();
        let [at_site, at_label] = [site, label].map(|ip| self.row_at(ip).map(|row| row.depth));
        match (at_site, at_label) {
            (Some(None), Some(at_label)) => at_label.is_none(),
            // The CFI only counts where it agrees with the code.
            (Some(Some(depth)), Some(at_label)) if depth == rsp.depth => at_label == Some(depth),
            _ => true,
        }
    }

    /// The same for a label that is only known to have its address taken.
    pub fn may_goto(&mut self, state: &State, site: u64, label: u64) -> bool {
        let rsp = state.rsp();
        let known_rsp = self.labels.get(&label).map(|known| known.state.rsp());
        // After the epilogue, a jump cannot return into the frame.
        let is_in_frame =
            known_rsp.is_some_and(|known| known.is_exact() && known.depth > rsp.depth);
        !(rsp.base == Base::Entry && self.is_balanced(state) && is_in_frame)
            && self.may_jump_to(state, site, label)
    }

    /// The instructions, whose address some code or data holds, that may be labels of this function.
    pub fn list_taken_labels(&self, site: u64) -> Vec<u64> {
        let mut parts = self.list_parts();
        parts
            .extend(self.part_at(site).map(|part| part.addresses).filter(|it| !parts.contains(it)));
        // A cold part may have no other way in than such a label.
        if self.has_framed_goto {
            for cold in self.mentions.get_anonymous_cold_parts() {
                if cold.parent.is_none_or(|parent| parts.iter().any(|part| part.start == parent)) {
                    parts.push(cold.addresses.clone());
                }
            }
        }
        let mut candidates =
            Vec::from_iter(parts.into_iter().flat_map(|part| self.mentions.labels(part)).copied());
        candidates.retain(|&label| label != self.start);
        candidates.sort_unstable();
        candidates.dedup();

        // A number in data can equal an address by chance, but then seldom that of an instruction.
        let mut labels = Vec::new();
        let mut rest = &candidates[..];
        while let Some(&first) = rest.first() {
            let part = self.part_at(first).map_or(first..first + 1, |part| part.addresses);
            let inside;
            (inside, rest) = rest.split_at(rest.partition_point(|&label| label < part.end).max(1));
            let starts = self.image.binary.decoder_at(part.start).into_iter().map(|one| one.ip());
            let starts = starts.take_while(|start| Some(start) <= inside.last());
            labels.extend(starts.filter(|start| inside.binary_search(start).is_ok()));
        }
        labels
    }
}
