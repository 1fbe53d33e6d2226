//! The frames at one step, with every byte named. `frames`, `view` and the lessons all draw this.
//!
//! A [`Trace`] steps the sim and records each write. A [`LayoutBuilder`] joins that with the debug
//! information into a [`StackLayout`]. A [`Stepper`] describes what each step did.

mod code;
mod control_flow;
mod first_stack;
mod frame;
mod frame_variables;
mod layout_builder;
mod named_slots;
mod overrun;
mod result;
mod slot_map;
mod step_description;
mod stepper;
mod trace;
mod trace_position;
mod view;
mod write_history;

pub use code::{Code, Site};
pub use layout_builder::{Detail, LayoutBuilder};
pub use stepper::{Importance, RegisterChange, Step, Stepper};
pub use trace::{MAX_TRACED, Trace};
pub use trace_position::{LocationSpec, TracePosition};

use crate::backtrace::{file_and_line, short_name};
use crate::util::size::Size;
use crate::util::text::{Address, Count};
use serde::{Serialize, Serializer};
use stackmon_binary::Place;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

/// The stack at one step.
#[derive(Clone, Debug)]
pub struct StackLayout {
    /// From high addresses to low, so the innermost frame is last.
    pub parts: Vec<Part>,
}

/// A stretch of the stack.
#[derive(Clone, Debug)]
pub enum Part {
    /// What the loader put above the first frame.
    Start(Rc<[Slot]>),
    /// One frame, and how many calls it has made that have not returned.
    Frame(u64, Rc<Frame>),
    /// Frames that are only counted.
    Folded(Folded),
}

/// Frames in a row that would take more room than they are worth.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Folded {
    pub kind: FoldKind,
    pub count: u64,
    pub top: Address,
    pub bytes: u64,
    /// Each once, outermost first.
    pub functions: Vec<String>,
}

/// Why frames are folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FoldKind {
    /// They led to `main`.
    StartUp,
    /// They are not the user's code.
    Library,
    /// There are too many.
    Deep,
}

/// One call that has not returned, with the arguments that were passed to it on the stack.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Frame {
    pub function: String,
    pub inlined: Vec<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub address: Address,
    pub top: Address,
    pub bytes: u64,
    pub base_register: String,
    pub base: Address,
    /// From high addresses to low, with no gap.
    pub slots: Vec<Slot>,
    pub variables: Vec<Variable>,
}

/// A few bytes that have one meaning: a row of the drawing.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Slot {
    pub address: Address,
    pub size: u64,
    pub role: Role,
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    pub value: String,
    /// Empty if the slot is too long to show. With `repeat`, those of one turn.
    #[serde(serialize_with = "spaced_hex")]
    pub bytes: Vec<u8>,
    pub repeat: u64,
    /// One for each of `bytes`, or one for all. `None` if the trace began too late to tell.
    pub written: Vec<Option<bool>>,
    #[serde(serialize_with = "serialize_shared")]
    pub writer: Option<Rc<Writer>>,
    pub red_zone: bool,
    pub expected: Option<Address>,
    pub overrun_of: Option<String>,
}

/// What a slot is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "docs/frames.md describes the roles")]
pub enum Role {
    Argument,
    ReturnAddress,
    SavedFramePointer,
    SavedRegister,
    Canary,
    Local,
    Unnamed,
    Padding,
    Argv,
    Environment,
    Auxiliary,
}

/// The instruction that last wrote to a slot.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Writer {
    pub address: Address,
    pub instruction: String,
    pub function: String,
    pub library_call: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// A parameter or local that is in scope, wherever it is kept.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Variable {
    pub name: String,
    pub inlined_from: Option<String>,
    pub parameter: bool,
    #[serde(rename = "type")]
    pub type_name: String,
    pub value: String,
    pub location: String,
    pub in_frame: bool,
    /// False before the prologue has made its slot, and after the epilogue has freed it.
    #[serde(skip)]
    pub has_room: bool,
}

impl StackLayout {
    /// The frames that are drawn, innermost first.
    pub fn iter_frames(&self) -> impl Iterator<Item = &Frame> {
        self.parts.iter().rev().filter_map(|part| match part {
            Part::Frame(_, frame) => Some(&**frame),
            _ => None,
        })
    }

    /// The slots of frames that share a byte with `addresses`, lowest first.
    pub fn slots_in(&self, addresses: Range<u64>) -> impl Iterator<Item = (&Frame, &Slot)> {
        let all =
            self.iter_frames().flat_map(|frame| frame.slots.iter().rev().map(move |s| (frame, s)));
        all.filter(move |(_, slot)| overlaps(&slot.get_address_range(), &addresses))
    }
}

impl Frame {
    /// "add.c:5, 16 B", with what is inlined there.
    pub fn format_subtitle(&self) -> String {
        let place = Place { file: self.file.clone(), line: self.line, ..Place::default() };
        let inlined = self.inlined.iter().map(|function| format!("in inlined {function}"));
        let mut size = Size(self.bytes).to_string();
        let end = self.slots.first().map_or(0, |slot| slot.get_address_range().end);
        if end > self.top.0 {
            size += &format!(" and {} of arguments", Size(end - self.top.0));
        }
        let parts = inlined.chain([file_and_line(&place), size]).filter(|part| !part.is_empty());
        parts.collect::<Vec<_>>().join(", ")
    }

    /// "rbp-4".
    pub fn offset_of(&self, address: u64) -> String {
        format!("{}{:+}", self.base_register, address.wrapping_sub(self.base.0) as i64)
    }
}

impl Slot {
    /// Where it is.
    pub fn get_address_range(&self) -> Range<u64> {
        self.address.0..self.address.0 + self.size
    }

    /// "x: int", or "return address".
    pub fn format_label(&self) -> String {
        match self.type_name.as_str() {
            "" => self.name.clone(),
            type_name => format!("{}: {type_name}", self.name),
        }
    }

    /// Each byte in hex, or ".." if it has not been written.
    pub fn shown_bytes(&self) -> impl Iterator<Item = String> {
        self.bytes.iter().zip(&self.written).map(|(byte, written)| match written {
            Some(false) => "..".to_owned(),
            _ => format!("{byte:02x}"),
        })
    }

    /// What `bytes` alone do not say of its size: "×49", or "(4,000 B)".
    pub fn format_extent(&self) -> Option<String> {
        match self.bytes[..] {
            [] => Some(format!("({})", Size(self.size))),
            _ => (self.repeat > 1).then(|| format!("×{}", self.repeat)),
        }
    }

    /// What went wrong here, if anything did.
    pub fn describe_corruption(&self) -> Option<String> {
        match (&self.expected, &self.overrun_of) {
            (Some(Address(expected)), _) => Some(format!("overwritten, was {expected:#x}")),
            (_, Some(array)) => Some(format!("overrun from {array}")),
            _ => None,
        }
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, type_name, value, location, .. } = self;
        if let Some(function) = &self.inlined_from {
            write!(f, "{function}'s ")?;
        }
        match value.starts_with('<') {
            true => write!(f, "{name}: {type_name} ({location})"),
            false => write!(f, "{name}: {type_name} = {value} ({location})"),
        }
    }
}

impl Writer {
    /// "line 10: push rbp", or "line 14: strcpy".
    pub fn format_summary(&self) -> String {
        let what = self.library_call.as_deref().map_or(self.instruction.clone(), short_name);
        match self.line {
            Some(line) => format!("line {line}: {what}"),
            None => format!("{}: {what}", short_name(&self.function)),
        }
    }
}

impl Folded {
    /// "680 more frames of walk, visit".
    pub fn format_title(&self) -> String {
        const MAX_NAMED: usize = 4;
        let kind = match self.kind {
            FoldKind::StartUp => "start-up",
            FoldKind::Library => "library",
            FoldKind::Deep => "more",
        };
        let names = self.functions.iter().map(|name| short_name(name)).take(MAX_NAMED);
        let names: Vec<_> =
            names.chain((self.functions.len() > MAX_NAMED).then(|| "…".to_owned())).collect();
        let (count, plural) = (Count(self.count), if self.count == 1 { "" } else { "s" });
        format!("{count} {kind} frame{plural}: {}", names.join(", "))
    }
}

fn overlaps(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// Widens `hull` to cover `more` too.
fn extend_range(hull: &mut Range<u64>, more: &Range<u64>) {
    *hull = if hull.is_empty() {
        more.clone()
    } else {
        hull.start.min(more.start)..hull.end.max(more.end)
    };
}

fn serialize_shared<S: Serializer>(
    writer: &Option<Rc<Writer>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    writer.as_deref().serialize(serializer)
}

fn spaced_hex<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    let each: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    serializer.serialize_str(&each.join(" "))
}

/// A register or an unnamed word: small numbers in decimal, and the rest in hex.
pub fn format_number(value: u64, bytes: u64) -> String {
    let unused = 64 - 8 * bytes.clamp(1, 8);
    match (value << unused) as i64 >> unused {
        small @ -65_536..=1_000_000 if bytes > 1 => small.to_string(),
        _ => format!("{:#x}", value << unused >> unused),
    }
}
