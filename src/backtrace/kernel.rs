//! What only a kernel's backtraces have: gaps, interrupts, and frames of the reporting code.

use super::Backtrace;
use crate::util::text::Count;
use stackmon::FrameState;
use stackmon_binary::Place;
use std::fmt::{self, Display};

/// Frames that are missing in the middle.
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    /// The index of the frame that follows them.
    pub before: usize,
    /// How many they are, if they were counted.
    pub frames: Option<u64>,
}

impl Backtrace {
    /// Marks where frames are missing. `gaps` are in the order of the frames.
    pub fn with_gaps(self, gaps: Vec<Gap>) -> Self {
        Self { gaps, ..self }
    }

    /// Drops the outermost place near the start that `is_machinery`, and all inside it. Says whether
    /// there was one.
    pub fn start_outside(&mut self, is_machinery: impl Fn(&Place) -> bool) -> bool {
        const NEAR: usize = 16;
        let near = self.entries.iter().take(NEAR).map(|&entry| self.get_site(entry)).enumerate();
        // An interrupt may arrive inside the same machinery, whose frames are then kept.
        let mut found = near
            .take_while(|(index, site)| *index == 0 || site.state != FrameState::Interrupted)
            .filter_map(|(index, site)| Some((index, site.places.iter().rposition(&is_machinery)?)))
            .collect::<Vec<_>>();
        let Some((mut count, level)) = found.pop() else { return false };
        let mut site = self.get_site(self.entries[count]).clone();
        site.places.drain(..=level);
        if !site.places.is_empty() {
            self.entries[count].site = self.sites.len() as u32;
            self.sites.push(site);
        } else if count + 1 < self.entries.len() {
            count += 1;
        }
        self.entries.drain(..count);
        self.gaps.retain(|gap| gap.before >= count);
        self.gaps.iter_mut().for_each(|gap| gap.before -= count);
        true
    }

    pub(super) fn gap_before(&self, index: usize) -> Option<Gap> {
        Some(self.gaps[self.gaps.binary_search_by_key(&index, |gap| gap.before).ok()?])
    }

    /// Such a gap ends a recursion. A missing caller is part of each iteration of one.
    pub(super) fn get_counted_gap_before(&self, index: usize) -> Option<Gap> {
        self.gap_before(index).filter(|gap| gap.frames.is_some())
    }
}

impl Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.frames {
            Some(count) => write!(f, "… {} frames that the report had no room for", Count(count)),
            None => f.write_str("… its caller is missing, as it has no frame pointer here"),
        }
    }
}
