//! Compares a run's depths with the bounds of `--bound`.

use super::Report;
use crate::backtrace::short_name;
use crate::util::size::Size;
use std::fmt::{self, Display};

impl Report {
    /// The first bound that the run went deeper than, the entry's before the program's.
    pub(super) fn find_exceeded_bound(&self) -> Option<BoundAndDepth> {
        self.pair_bounds_with_depths().rev().find(BoundAndDepth::is_exceeded)
    }

    /// A label, a figure and its meaning for each.
    pub(super) fn format_bound_rows(&self) -> Vec<(String, Option<u64>, String)> {
        let format_row = |pair: BoundAndDepth| {
            let meaning = match pair.bound_bytes {
                None => "there is none; `stackmon bound` says why",
                Some(_) if pair.is_exceeded() => "this run went deeper, so an assumption is false",
                Some(_) => "no run goes deeper; `stackmon bound` says what that assumes",
            };
            let label = pair.function.map_or("bound".to_owned(), |name| format!("bound of {name}"));
            (label, pair.bound_bytes, meaning.to_owned())
        };
        self.pair_bounds_with_depths().map(format_row).collect()
    }

    fn pair_bounds_with_depths(&self) -> impl DoubleEndedIterator<Item = BoundAndDepth> {
        self.bound.into_iter().flat_map(|bounds| {
            let of_program = BoundAndDepth {
                function: None,
                bound_bytes: bounds.bytes,
                // Metal has no peak, and *touched* is a lower limit of it.
                depth_bytes: self.peak_bytes.unwrap_or(self.touched_bytes),
            };
            let of_entry = self.entry.as_ref().map(|entry| BoundAndDepth {
                function: Some(short_name(&entry.function)),
                bound_bytes: bounds.entry_bytes,
                depth_bytes: entry.peak_bytes.unwrap_or(0),
            });
            [of_program].into_iter().chain(of_entry)
        })
    }
}

/// One bound, and the depth that a run is known to have reached from the same start.
pub struct BoundAndDepth {
    /// `None` for the whole program.
    function: Option<String>,
    bound_bytes: Option<u64>,
    depth_bytes: u64,
}

impl BoundAndDepth {
    fn is_exceeded(&self) -> bool {
        self.bound_bytes.is_some_and(|bound_bytes| self.depth_bytes > bound_bytes)
    }
}

impl Display for BoundAndDepth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = self.function.as_deref().unwrap_or("the program");
        write!(f, "{subject} took {} in this run", Size(self.depth_bytes))?;
        match self.bound_bytes {
            Some(bytes) => write!(
                f,
                ", and its bound is {}; `stackmon bound` lists the assumptions to correct",
                Size(bytes)
            ),
            None => Ok(()),
        }
    }
}
