//! What the analysis found. These are also the keys of the JSON.

use serde::{Serialize, Serializer};

/// The result for one entry.
#[derive(Clone, Debug, Serialize)]
pub struct Bound {
    /// The entry.
    pub function: String,
    /// Other functions that the compiler or the linker merged with it.
    pub merged_with: Vec<String>,
    /// No run takes more, if all that is `assumed` holds. `None` if anything is `unknown`.
    pub bytes: Option<u64>,
    /// What the C library takes from the stack of a thread that starts here, in addition to `bytes`.
    pub thread_reserved_bytes: u64,
    /// The depth of a path of calls that are known to exist.
    pub at_least_bytes: u64,
    /// Outermost first. Its bytes, times their repeats, add up to `bytes`; without a bound, to
    /// `at_least_bytes`.
    pub path: Vec<Frame>,
    /// The cycles that it can reach.
    pub recursion: Vec<Recursion>,
    /// What the figure rests on.
    pub assumed: Vec<Assumption>,
    /// What keeps it from being a bound, nearest to the entry first.
    pub unknown: Vec<Unknown>,
    /// How many more unknowns there are than are listed.
    pub unknown_left_out: usize,
    /// Settings that would settle them, with made-up values.
    pub proposed: Vec<Setting>,
    /// The own frame of every function that it can reach, largest first.
    pub frames: Vec<OwnFrame>,
    /// The largest frames that can jump over a guard page.
    pub unprobed: Vec<Unprobed>,
}

/// An instruction.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Location {
    /// The function that holds it; its address, if it has no name.
    pub function: String,
    /// `None` for what is not in the file.
    #[serde(serialize_with = "hex")]
    pub address: Option<u64>,
    /// Its source file.
    pub file: Option<String>,
    /// Counted from 1.
    pub line: Option<u32>,
}

/// A frame of a path.
#[derive(Clone, Debug, Serialize)]
pub struct Frame {
    /// The call that it is in or, for the last one, its function's start.
    #[serde(flatten)]
    pub location: Location,
    /// What it holds at that point. This is 0 for a tail call.
    pub bytes: u64,
    /// How often it is on the stack.
    pub repeat: u64,
    /// Whether it jumps to the next function, which replaces it.
    pub tail_call: bool,
    /// Whether the call to it is not known to exist, but cannot be ruled out.
    pub guessed: bool,
}

/// A cycle of calls.
#[derive(Clone, Debug, Serialize)]
pub struct Recursion {
    /// Each function once, in the order of the calls.
    pub cycle: Vec<String>,
    /// What one turn adds.
    pub bytes_per_turn: u64,
    /// The key in the settings that limits it, or would.
    pub key: String,
    /// The depth that the settings give.
    pub depth: Option<u64>,
    /// The greatest depth at which the entry still fits in the stack.
    pub turns_that_fit: Option<u64>,
    /// A call through a pointer without which there might be no cycle.
    pub through_pointer: Option<Location>,
}

/// Something that is taken on trust.
#[derive(Clone, Debug, Serialize)]
pub struct Assumption {
    /// `cost`, `alloca`, `calls`, `recursion`, `callbacks`, `signal-frame`, `signal-handler`,
    /// `interrupts`, `preemption`, `pointers`, `formatting`, `table` or `stack-switch`.
    pub kind: &'static str,
    /// The function that it is about, or the key in the settings.
    pub function: Option<String>,
    /// The same as a sentence.
    pub text: String,
}

/// Something that has no bound.
#[derive(Clone, Debug, Serialize)]
pub struct Unknown {
    /// `import`, `indirect-call`, `alloca`, `recursion`, `interrupt` or `code`.
    pub kind: &'static str,
    /// Where it is; for an import, where that is called.
    #[serde(flatten)]
    pub location: Location,
    /// What is wrong there.
    pub reason: String,
    /// What would settle it.
    pub setting: Setting,
}

/// A line of settings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Setting {
    /// Such as `assume`. For `entry`, the value is that entry's `interrupts`.
    pub table: &'static str,
    /// The function.
    pub key: String,
    /// In TOML.
    pub value: String,
}

/// What one function takes, without its callees.
#[derive(Clone, Debug, Serialize)]
pub struct OwnFrame {
    /// Functions of one name are listed once, with their largest frame.
    pub function: String,
    /// With its return address and what it uses of the red zone.
    pub bytes: u64,
    /// How many of them are red zone that it is not seen to write, but may.
    pub red_zone_allowance_bytes: u64,
    /// Whether `alloca` can make it larger than that.
    pub grows: bool,
    /// The same for each function of that name.
    #[serde(skip)]
    pub parts: Vec<FramePart>,
}

/// One of the functions that an [`OwnFrame`] lists under one name.
#[derive(Clone, Debug)]
pub struct FramePart {
    /// Its first instruction.
    pub address: u64,
    /// As [`OwnFrame::bytes`].
    pub bytes: u64,
    /// As [`OwnFrame::grows`].
    pub grows: bool,
}

/// A step down the stack that touches nothing on its way.
#[derive(Clone, Debug, Serialize)]
pub struct Unprobed {
    /// The instruction.
    #[serde(flatten)]
    pub location: Location,
    /// `None` if it is only known at run time.
    pub bytes: Option<u64>,
}

impl Bound {
    /// The `function` of the result for what runs on the stack of `main` before and after it.
    pub const START_AND_EXIT: &str = "(constructors and exit handlers)";
}

impl Setting {
    /// What its lines go under.
    pub fn header(&self) -> String {
        if self.is_entry() { "[[entry]]".to_owned() } else { format!("[{}]", self.table) }
    }

    /// Each `key = value`.
    pub fn lines(&self) -> Vec<String> {
        let Self { key, value, .. } = self;
        let is_bare = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        match (self.is_entry(), is_bare) {
            (true, _) => {
                vec![format!("function = {}", quoted(key)), format!("interrupts = {value}")]
            }
            (false, true) => vec![format!("{key} = {value}")],
            (false, false) => vec![format!("{} = {value}", quoted(key))],
        }
    }

    /// Whether it needs a header of its own.
    pub fn is_entry(&self) -> bool {
        self.table == "entry"
    }
}

/// As a line of TOML that names its table.
impl Serialize for Setting {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let pairs = self.lines().join(", ");
        match self.is_entry() {
            true => serializer.collect_str(&format_args!("entry = [{{ {pairs} }}]")),
            false => serializer.collect_str(&format_args!("{}.{pairs}", self.table)),
        }
    }
}

/// `text` as a string of TOML.
pub(crate) fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_control() => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

fn hex<S: Serializer>(address: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
    address.map(|address| format!("{address:#x}")).serialize(serializer)
}
