//! A backtrace as JSON. Only frames with equal addresses are folded, so nothing is lost.

use super::{Backtrace, Group};
use crate::util::text::Address;
use serde::{Serialize, Serializer};
use stackmon::FrameState;

#[derive(Serialize)]
struct Repeated<'a> {
    repeat: usize,
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct Frame<'a> {
    function: Option<&'a str>,
    address: Address,
    file: Option<&'a str>,
    line: Option<u32>,
    inlined: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    interrupted: bool,
    bytes: Option<u32>,
}

impl Serialize for Backtrace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let groups = self.fold_entries(
            self.entries.len(),
            &self.classify_sites(|site| (site.address, site.state == FrameState::Interrupted)),
        );
        serializer.collect_seq(groups.iter().flat_map(|group| {
            // Frames that a kernel's report counted and left out.
            let left_out = self.gap_before(group.start).and_then(|gap| gap.frames);
            let gap = left_out.map(|count| Repeated { repeat: count as usize, frames: Vec::new() });
            gap.into_iter().chain([self.repeated(group)])
        }))
    }
}

impl Backtrace {
    fn repeated(&self, group: &Group) -> Repeated<'_> {
        let mut frames = Vec::new();
        for (phase, &entry) in self.entries[group.get_last_iteration()].iter().enumerate() {
            let site = self.get_site(entry);
            let mut turns =
                self.entries[group.get_entry_range()].iter().skip(phase).step_by(group.period);
            let has_one_size = entry.bytes > 0 && turns.all(|other| other.bytes == entry.bytes);
            frames.extend(site.places.iter().map(|place| Frame {
                function: place.function.as_deref(),
                address: Address(site.address),
                file: place.file.as_deref(),
                line: place.line,
                inlined: place.inlined,
                interrupted: site.state == FrameState::Interrupted,
                bytes: (has_one_size && !place.inlined).then_some(entry.bytes),
            }));
        }
        Repeated { repeat: group.repeat, frames }
    }
}
