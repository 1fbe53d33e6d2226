//! Which frames filled a stack that overflowed.

use super::{Backtrace, Entry, Group, get_percentage, is_users, short_name};
use crate::util::size::Size;
use crate::util::text::Count;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;

/// The most functions that a sentence names.
const MAX_NAMED: usize = 6;
/// An inner recursion with fewer iterations is taken for ordinary nesting, and not mentioned.
const MIN_INNER_ITERATIONS: usize = 8;
/// A recursion that halves its input, as sorting does, never exceeds this depth.
const MAX_LOGARITHMIC_DEPTH: usize = 64;

/// What overflowed a stack. It prints as a sentence or two.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OverflowCause {
    /// Functions that call each other in a fixed order.
    Cycle(Recursion),
    /// Functions that recur in no fixed order.
    Recursion(Recursion),
    /// One frame.
    Frame(LargeFrame),
    /// Nothing takes half. These functions take the most.
    Several(Vec<(String, Size)>),
}

/// Recursive calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recursion {
    /// In the order of the calls for a cycle, and else largest share first.
    functions: Vec<String>,
    /// For a recursion with no fixed order, the number of frames.
    iteration_count: usize,
    /// A sentence on another suspect, where one backtrace cannot tell which is at fault.
    other_suspect: Option<String>,
}

/// A frame that takes most of the stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LargeFrame {
    function: String,
    bytes: u64,
    /// Whether `bytes` is only a lower limit.
    is_partial: bool,
    /// Whether most of it was allocated at run time.
    is_dynamic: bool,
    /// As in [`Recursion`].
    other_suspect: Option<String>,
}

#[derive(Clone, Copy, Default)]
struct Share {
    frames: usize,
    bytes: u64,
}

impl Backtrace {
    /// What overflowed a stack of `stack_bytes`, unless too few frames are known to tell.
    pub fn find_overflow_cause(&self, stack_bytes: u64) -> Option<OverflowCause> {
        let all = self.entries.len();
        let total_bytes = self.sum_bytes(0..all).max(stack_bytes);
        let (largest, entries) = self.find_largest_user(all, total_bytes)?;

        // The largest user may have stopped growing before it called a recursion that does not.
        let inner = self.find_largest_user(entries.start, self.sum_bytes(0..entries.start));
        let Some((mut inner, _)) = inner else { return Some(largest) };
        let inner_count = inner.get_iteration_count();
        if inner_count < MIN_INNER_ITERATIONS {
            return Some(largest);
        }
        if inner_count > largest.get_iteration_count().max(MAX_LOGARITHMIC_DEPTH) {
            inner.set_other_suspect(format!(
                "It was {} iterations deep when the stack ran out. Outside it, {} takes {}% of \
                 the stack.",
                Count(inner_count as u64),
                largest.describe_briefly(),
                get_percentage(self.sum_bytes(entries), total_bytes),
            ));
            return Some(inner);
        }
        let mut largest = largest;
        largest.set_other_suspect(format!(
            "When the stack ran out, {} was running too.",
            inner.describe_briefly()
        ));
        Some(largest)
    }

    /// Blames the innermost frame, which has no size here but is known to take `min_bytes`.
    pub fn get_innermost_frame_cause(&self, min_bytes: u64) -> Option<OverflowCause> {
        let frame = self.describe_frame(*self.entries.first()?, min_bytes);
        Some(OverflowCause::Frame(LargeFrame { is_partial: true, ..frame }))
    }

    /// What takes most of `total_bytes` among the innermost `count` entries, and its entries.
    fn find_largest_user(
        &self,
        count: usize,
        total_bytes: u64,
    ) -> Option<(OverflowCause, Range<usize>)> {
        let is_most = |bytes| get_percentage(bytes, total_bytes) >= 50;

        let entries = self.entries[..count].iter().enumerate();
        let (index, &largest) = entries.max_by_key(|(_, entry)| entry.bytes)?;
        if is_most(largest.bytes.into()) {
            let frame = self.describe_frame(largest, largest.bytes.into());
            return Some((OverflowCause::Frame(frame), index..index + 1));
        }
        let groups = self.fold_entries(count, &self.function_classes());
        if let Some(group) =
            groups.iter().find(|group| is_most(self.sum_bytes(group.get_entry_range())))
        {
            let cycle = Recursion::new(self.get_cycle_functions(group), group.repeat);
            return Some((OverflowCause::Cycle(cycle), group.get_entry_range()));
        }
        let shares = self.get_shares(count);
        let recurring = || shares.iter().filter(|(_, share)| share.frames > 2);
        if is_most(recurring().map(|(_, share)| share.bytes).sum()) {
            let functions = recurring().map(|(name, _)| name.clone()).collect();
            let frame_count = recurring().map(|(_, share)| share.frames).sum();
            return Some((
                OverflowCause::Recursion(Recursion::new(functions, frame_count)),
                0..count,
            ));
        }
        let largest = shares.into_iter().take(3).map(|(name, share)| (name, Size(share.bytes)));
        is_most(self.sum_bytes(0..count))
            .then(|| (OverflowCause::Several(largest.collect()), 0..count))
    }

    fn describe_frame(&self, entry: Entry, bytes: u64) -> LargeFrame {
        let fixed_bytes = self.max_fixed_bytes.get(&entry.site);
        LargeFrame {
            function: self.get_site(entry).get_owner_name(),
            bytes,
            is_partial: false,
            other_suspect: None,
            is_dynamic: fixed_bytes.is_some_and(|&fixed_bytes| bytes / 2 > fixed_bytes),
        }
    }

    /// The functions of one iteration in the order of their calls, from one of the user's.
    /// Functions that were inlined from a library are left out.
    fn get_cycle_functions(&self, group: &Group) -> Vec<String> {
        let sites =
            self.entries[group.get_last_iteration()].iter().map(|&entry| self.get_site(entry));
        let mut places: Vec<_> = sites
            .flat_map(|site| site.places.iter().map(move |place| (site, place)))
            .filter(|(_, place)| !place.inlined || is_users(place))
            .rev()
            .collect();
        let first_of_user = places.iter().position(|(_, place)| is_users(place));
        places.rotate_left(first_of_user.unwrap_or(0));
        places.into_iter().map(|(site, place)| site.get_function_name(place)).collect()
    }

    /// What each function's frames among the innermost `count` add up to, largest first.
    fn get_shares(&self, count: usize) -> Vec<(String, Share)> {
        let mut of_site = vec![Share::default(); self.sites.len()];
        for entry in &self.entries[..count] {
            of_site[entry.site as usize].add(Share { frames: 1, bytes: entry.bytes.into() });
        }
        let mut of_function = BTreeMap::<_, Share>::new();
        for (site, share) in self.sites.iter().zip(of_site) {
            of_function
                .entry((site.get_owner_name(), site.function_address))
                .or_default()
                .add(share);
        }
        let mut shares: Vec<_> =
            of_function.into_iter().map(|((name, _), share)| (name, share)).collect();
        shares.sort_by_key(|(_, share)| std::cmp::Reverse(share.bytes));
        shares
    }
}

impl Share {
    fn add(&mut self, other: Self) {
        self.frames += other.frames;
        self.bytes += other.bytes;
    }
}

impl Recursion {
    fn new(functions: Vec<String>, iteration_count: usize) -> Self {
        Self { functions, iteration_count, other_suspect: None }
    }

    fn format_functions(&self, separator: &str) -> String {
        let shown = self.functions.iter().take(MAX_NAMED).map(|name| short_name(name));
        let more = (self.functions.len() > MAX_NAMED).then(|| "…".to_owned());
        shown.chain(more).collect::<Vec<_>>().join(separator)
    }

    /// "walk → visit → walk".
    fn format_cycle(&self) -> String {
        format!("{} → {}", self.format_functions(" → "), short_name(&self.functions[0]))
    }
}

impl OverflowCause {
    /// 0 for anything but a recursion.
    fn get_iteration_count(&self) -> usize {
        match self {
            Self::Cycle(recursion) | Self::Recursion(recursion) => recursion.iteration_count,
            Self::Frame(_) | Self::Several(_) => 0,
        }
    }

    fn set_other_suspect(&mut self, sentence: String) {
        match self {
            Self::Cycle(Recursion { other_suspect, .. })
            | Self::Recursion(Recursion { other_suspect, .. })
            | Self::Frame(LargeFrame { other_suspect, .. }) => *other_suspect = Some(sentence),
            Self::Several(_) => {}
        }
    }

    /// A noun phrase.
    fn describe_briefly(&self) -> String {
        let count = Count(self.get_iteration_count() as u64);
        match self {
            Self::Cycle(cycle) => {
                format!("the recursion {} ({count} iterations)", cycle.format_cycle())
            }
            Self::Recursion(recursion) => {
                format!("a recursion among {} ({count} frames)", recursion.format_functions(", "))
            }
            Self::Frame(frame) => {
                format!("one frame of {} ({})", short_name(&frame.function), Size(frame.bytes))
            }
            Self::Several(_) => "the call path".to_owned(),
        }
    }
}

impl Display for OverflowCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let other_suspect = match self {
            Self::Cycle(cycle) => {
                write!(f, "Endless or too deep recursion: {}.", cycle.format_cycle())?;
                &cycle.other_suspect
            }
            Self::Recursion(recursion) => {
                let functions = recursion.format_functions(", ");
                write!(f, "Endless or too deep recursion among {functions}.")?;
                &recursion.other_suspect
            }
            Self::Frame(frame) => {
                frame.fmt(f)?;
                &frame.other_suspect
            }
            Self::Several(largest) => {
                let each =
                    largest.iter().map(|(name, size)| format!("{} ({size})", short_name(name)));
                let each = each.collect::<Vec<_>>().join(", ");
                return write!(
                    f,
                    "The stack is too small for this call path. The largest users: {each}."
                );
            }
        };
        other_suspect.iter().try_for_each(|sentence| write!(f, "\n  {sentence}"))
    }
}

impl Display for LargeFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let function = short_name(&self.function);
        let qualifier = if self.is_partial { "more than " } else { "" };
        write!(f, "One frame is too large: {function} takes {qualifier}{}", Size(self.bytes))?;
        f.write_str(if self.is_dynamic {
            ", allocated at run time by alloca or a variable-length array.\n  Limit the size, or use \
             the heap. In a loop, alloca accumulates until the function returns."
        } else {
            ". Make its big locals static, or put them on the heap."
        })
    }
}
