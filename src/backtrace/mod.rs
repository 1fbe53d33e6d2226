//! Backtraces with names and lines, of any depth.

mod json;
mod kernel;
mod names;
mod overflow_cause;
mod table;

pub use kernel::Gap;
pub use names::short_name;
pub use overflow_cause::OverflowCause;

use crate::util::text::Plain;
use stackmon::{Folder, Frame, FrameState};
use stackmon_binary::{Binary, Function, Place, unwind};
use std::collections::HashMap;
use std::fmt::{self, Display};
use std::ops::Range;

/// Twice the longest cycle that is folded.
const FOLD_WINDOW: usize = 128;

/// Frames, innermost first. It serialises as the `backtrace` list, and prints as a folded table.
#[derive(Clone, Debug, Default)]
pub struct Backtrace {
    /// Recursion has many frames and few addresses, so each address is named once.
    sites: Vec<Site>,
    entries: Vec<Entry>,
    gaps: Vec<Gap>,
    /// [`Binary::get_max_fixed_frame_bytes`] for the sites of the innermost and the largest frame.
    max_fixed_bytes: HashMap<u32, u64>,
    /// Why frames are missing at the outer end, if they are.
    pub incomplete_because: Option<String>,
}

/// An address where frames are stopped.
#[derive(Clone, Debug)]
struct Site {
    address: u64,
    state: FrameState,
    /// The start of the function that owns the frame, or else `address`. Names cannot identify a
    /// function: overloads, destructors and static functions share them.
    function_address: u64,
    is_main: bool,
    /// The inlined functions, and last the one that owns the frame.
    places: Vec<Place>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    site: u32,
    /// 0 if unknown.
    bytes: u32,
}

/// `period` entries from `start` on, which come `repeat` times in a row.
#[derive(Clone, Copy, Debug)]
struct Group {
    start: usize,
    period: usize,
    repeat: usize,
}

impl Backtrace {
    /// Names `frames`, which are taken to be all there are.
    pub fn new(binary: &Binary, frames: impl IntoIterator<Item = Frame>) -> Self {
        let mut backtrace = Self::default();
        let mut known = HashMap::new();
        for Frame { address, bytes, state, .. } in frames {
            let site = *known.entry((address, state as u8)).or_insert_with(|| {
                backtrace.sites.push(Site::new(binary, address, state));
                backtrace.sites.len() as u32 - 1
            });
            backtrace.entries.push(Entry { site, bytes });
        }
        let entries = [backtrace.entries.first().copied(), backtrace.get_largest_entry()];
        for entry in entries.into_iter().flatten() {
            let Site { address, state, .. } = *backtrace.get_site(entry);
            let bytes = binary.get_max_fixed_frame_bytes(get_code_address(address, state));
            backtrace.max_fixed_bytes.extend(bytes.map(|bytes| (entry.site, bytes)));
        }
        backtrace
    }

    /// Whether it reaches the outermost frame.
    pub fn is_complete(&self) -> bool {
        self.incomplete_because.is_none() && self.gaps.iter().all(|gap| gap.frames.is_some())
    }

    /// How many frames it has, from the innermost to `main`.
    pub fn get_depth(&self) -> u64 {
        self.count_up_to_main() as u64
    }

    /// The innermost of the user's functions in the innermost frame or, if that frame is a
    /// library's, its function and the user's code that led there:
    /// "strlen, called from greet, hello.c:4".
    pub fn describe_location(&self) -> String {
        let mut places = self.entries.iter().map(|&entry| {
            let site = self.get_site(entry);
            Described(site, site.get_leading_place())
        });
        let Some(innermost) = places.next() else { return "an unknown place".to_owned() };
        if !is_users(innermost.1)
            && let Some(caller) = places.find(|caller| is_users(caller.1))
        {
            return format!("{innermost}, called from {caller}");
        }
        innermost.to_string()
    }

    /// Whether any frame is in the user's own source files.
    pub fn has_user_frame(&self) -> bool {
        self.sites.iter().flat_map(|site| &site.places).any(is_users)
    }

    /// The size of the innermost frame, if that is known.
    pub fn get_innermost_bytes(&self) -> Option<u64> {
        self.entries.first().map(|entry| entry.bytes.into()).filter(|&bytes| bytes > 0)
    }

    fn get_largest_entry(&self) -> Option<Entry> {
        self.entries.iter().copied().max_by_key(|entry| entry.bytes)
    }

    fn get_site(&self, entry: Entry) -> &Site {
        &self.sites[entry.site as usize]
    }

    fn sum_bytes(&self, entries: Range<usize>) -> u64 {
        self.entries[entries].iter().map(|entry| u64::from(entry.bytes)).sum()
    }

    /// A number for each site, equal where `key` is equal.
    fn classify_sites<'a, K: Eq + std::hash::Hash>(
        &'a self,
        key: impl Fn(&'a Site) -> K,
    ) -> Vec<u32> {
        let mut first = HashMap::new();
        (0..)
            .zip(&self.sites)
            .map(|(index, site)| *first.entry(key(site)).or_insert(index))
            .collect()
    }

    /// Folds the first `count` entries, taking sites of one class as the same.
    fn fold_entries(&self, count: usize, classes: &[u32]) -> Vec<Group> {
        let mut groups = Vec::<Group>::new();
        let mut folder = Folder::<u32, _, FOLD_WINDOW>::new(|turn: &[u32], repeat| {
            let start = groups.last().map_or(0, |last| last.get_entry_range().end);
            groups.push(Group { start, period: turn.len(), repeat: repeat as usize });
        });
        for (index, entry) in self.entries[..count].iter().enumerate() {
            if self.get_counted_gap_before(index).is_some() {
                folder.finish();
            }
            folder.push(classes[entry.site as usize]);
        }
        folder.finish();
        drop(folder);
        groups
    }
}

/// What the unwinder found, in the monitor's terms.
pub fn plain_frame(frame: &unwind::Frame) -> Frame {
    let bytes = frame.top.and_then(|top| u32::try_from(top.checked_sub(frame.rsp)?).ok());
    let state = if frame.is_calling { FrameState::Calling } else { FrameState::Innermost };
    Frame { address: frame.rip, rsp: frame.rsp, bytes: bytes.unwrap_or(0), state }
}

impl Group {
    fn get_entry_range(&self) -> Range<usize> {
        self.start..self.start + self.period * self.repeat
    }

    /// The outermost turn, whose frames are whole even if the innermost was cut short.
    fn get_last_iteration(&self) -> Range<usize> {
        self.get_entry_range().end - self.period..self.get_entry_range().end
    }
}

/// An address inside the running instruction. A return address may be in the next function.
fn get_code_address(address: u64, state: FrameState) -> u64 {
    address.wrapping_sub((state == FrameState::Calling).into())
}

impl Site {
    fn new(binary: &Binary, address: u64, state: FrameState) -> Self {
        let code_address = get_code_address(address, state);
        let function = binary.function_at(code_address);
        let original = function.map(Function::original);
        Self {
            address,
            state,
            function_address: function.map_or(address, |function| function.addresses.start),
            is_main: binary.main_function().is_some_and(|main| Some(main.original()) == original),
            places: binary.places(code_address),
        }
    }

    /// The innermost place in the user's own files, or else the owner of the frame.
    fn get_leading_place(&self) -> &Place {
        let owner = self.places.last().expect("Binary::places is never empty");
        self.places.iter().find(|place| is_users(place)).unwrap_or(owner)
    }

    fn get_function_name(&self, place: &Place) -> String {
        place.function.clone().unwrap_or_else(|| format!("{:#x}", self.address))
    }

    /// The function that owns the frame.
    fn get_owner_name(&self) -> String {
        self.places.last().map(|place| self.get_function_name(place)).unwrap_or_default()
    }
}

/// Libraries come without lines, or with those of system headers and of Rust's own sources.
pub fn is_users(place: &Place) -> bool {
    let libraries = [
        "/rustc/",
        "/rust/deps/",
        "/cargo/registry/",
        "/usr/include/",
        "/usr/lib/",
        "/usr/bin/../",
    ];
    let is_library = |file: &str| {
        libraries.iter().any(|root| file.starts_with(root))
            || ["/lib/rustlib/src/", "/registry/src/"].iter().any(|part| file.contains(part))
    };
    place.file.as_deref().is_some_and(|file| !is_library(file))
}

/// A place's file without its directory, and its line: "tree.c:14". Empty if there is no file.
pub fn file_and_line(place: &Place) -> String {
    let name = place.file.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    match place.line {
        Some(line) => format!("{}:{line}", Plain(name)),
        None => Plain(name).to_string(),
    }
}

/// The function at `address`, the user's rather than one inlined from a library, with its file and line: "walk, tree.c:14".
pub fn describe_address(binary: &Binary, address: u64) -> String {
    let site = Site::new(binary, address, FrameState::Innermost);
    Described(&site, site.get_leading_place()).to_string()
}

/// "walk, tree.c:14".
struct Described<'a>(&'a Site, &'a Place);

impl Display for Described<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(site, place) = self;
        f.write_str(&short_name(&site.get_function_name(place)))?;
        if place.file.is_some() { write!(f, ", {}", file_and_line(place)) } else { Ok(()) }
    }
}

/// `part` of `whole` in percent, rounded down so that 100% means all.
fn get_percentage(part: u64, whole: u64) -> u64 {
    part * 100 / whole.max(1)
}
