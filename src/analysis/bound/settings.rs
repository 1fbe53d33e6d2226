//! Reads `stackmon.toml`.

use crate::util::file::read_at_most;
use crate::util::size::Size;
use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use stackmon_binary::Binary;
use stackmon_bound::{Entry, Settings};
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

const DEFAULT_PATH: &str = "stackmon.toml";
const MAX_BYTES: u64 = 16 << 20;

/// What a file of settings says. Without a file, it says nothing.
#[derive(Default)]
pub struct SettingsFile {
    pub name: Option<String>,
    pub settings: Settings,
    entries: Vec<EntryTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    entry: Vec<EntryTable>,
    #[serde(default)]
    recursion: BTreeMap<String, NonZeroU32>,
    #[serde(default)]
    calls: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    alloca: BTreeMap<String, Bytes>,
    #[serde(default)]
    assume: BTreeMap<String, Bytes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct EntryTable {
    function: String,
    budget: Option<Budget>,
    interrupts: Option<Vec<Level>>,
    handler: Option<bool>,
    thread: Option<bool>,
    interrupt_frame: Option<Bytes>,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(
    expecting = "expected a size, such as \"16KiB\", or { from = \"SYMBOL\", to = \"SYMBOL\" }"
)]
enum Budget {
    Size(Bytes),
    Between { from: String, to: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a handler's name, or a list of handlers that never nest")]
enum Level {
    One(String),
    Exclusive(Vec<String>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Written")]
struct Bytes(u64);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a size, such as 4096 or \"16KiB\"")]
enum Written {
    Number(u64),
    Text(String),
}

impl TryFrom<Written> for Bytes {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        match written {
            Written::Number(bytes) => Ok(Self(bytes)),
            Written::Text(text) => text.parse().map(|Size(bytes)| Self(bytes)),
        }
    }
}

impl SettingsFile {
    /// Reads the file at `path` or, without one, the nearest in the current directory or its parents.
    pub fn find(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path.map(Path::to_owned).or_else(find_default_path) else {
            return Ok(Self::default());
        };
        let name = path.display().to_string();
        let text = String::from_utf8(read_at_most(&path, MAX_BYTES)?);
        let text =
            text.map_err(|_| anyhow!("{name} is not UTF-8, as TOML must be; save it as that"))?;
        let document: Document =
            toml::from_str(&text).with_context(|| format!("cannot use {name}"))?;

        let sizes = |table: BTreeMap<_, Bytes>| {
            table.into_iter().map(|(key, bytes)| (key, bytes.0)).collect()
        };
        let depths = document.recursion.into_iter().map(|(key, depth)| (key, depth.get().into()));
        let settings = Settings {
            recursion: depths.collect(),
            calls: document.calls,
            alloca: sizes(document.alloca),
            assume: sizes(document.assume),
        };
        Ok(Self { name: Some(name), settings, entries: document.entry })
    }

    /// The function at `address` as an entry, with what the file says of it.
    pub fn entry_at(&self, address: u64, binary: &Binary) -> Result<Entry> {
        let plain = Entry::at(address);
        let is_it = |table: &&EntryTable| {
            let mut named = binary.functions_named(&table.function).into_iter();
            table.function == plain.function || named.any(|one| one.addresses.start == address)
        };
        let Some(table) = self.entries.iter().find(is_it) else { return Ok(plain) };
        Ok(Entry { function: plain.function, ..table.resolve(binary)?.0 })
    }

    /// The entries to bound, each with its budget: those `asked` for, or else the file's.
    pub fn entries(&self, asked: &[String], binary: &Binary) -> Result<Vec<(Entry, Option<Size>)>> {
        let listed =
            self.entries.iter().map(|table| table.resolve(binary)).collect::<Result<Vec<_>>>()?;
        if asked.is_empty() && listed.is_empty() {
            return Ok(vec![(stackmon_bound::default_entry(binary)?, None)]);
        } else if asked.is_empty() {
            let include =
                |(entry, budget)| (Entry { includes_start_and_exit: true, ..entry }, budget);
            return Ok(listed.into_iter().map(include).collect());
        }
        if !listed.is_empty() {
            stackmon_bound::check_names(
                binary,
                &Vec::from_iter(listed.iter().map(|(entry, _)| entry.clone())),
            )?;
        }
        let mut entries = Vec::new();
        for name in asked {
            let functions = binary.functions_named(name);
            let is_same = |other: &str| {
                other == name || !functions.is_empty() && binary.functions_named(other) == functions
            };
            let count = entries.len();
            entries.extend(listed.iter().filter(|(entry, _)| is_same(&entry.function)).cloned());
            if entries.len() == count {
                entries.push((Entry { function: name.clone(), ..Entry::default() }, None));
            }
        }
        Ok(entries)
    }
}

fn find_default_path() -> Option<PathBuf> {
    if Path::new(DEFAULT_PATH).exists() {
        return Some(DEFAULT_PATH.into());
    }
    let current_directory = std::env::current_dir().ok()?;
    current_directory
        .ancestors()
        .map(|directory| directory.join(DEFAULT_PATH))
        .find(|path| path.exists())
}

impl EntryTable {
    fn resolve(&self, binary: &Binary) -> Result<(Entry, Option<Size>)> {
        let level = |level: &Level| match level {
            Level::One(name) => vec![name.clone()],
            Level::Exclusive(names) => names.clone(),
        };
        let entry = Entry {
            function: self.function.clone(),
            interrupts: self.interrupts.as_ref().map(|levels| levels.iter().map(level).collect()),
            is_handler: self.handler,
            is_thread: self.thread,
            includes_start_and_exit: false,
            interrupt_frame_bytes: self.interrupt_frame.map(|bytes| bytes.0),
        };
        Ok((entry, self.budget.as_ref().map(|budget| budget.size(binary)).transpose()?))
    }
}

impl Budget {
    fn size(&self, binary: &Binary) -> Result<Size> {
        let address = |name: &String| {
            binary.symbol_address(name).with_context(|| {
                format!("no symbol is named `{name}` (in `budget`); check it with `nm`")
            })
        };
        match self {
            Self::Size(bytes) => Ok(Size(bytes.0)),
            Self::Between { from, to } => {
                let bytes = address(from)?.abs_diff(address(to)?);
                ensure!(
                    bytes > 0,
                    "`{from}` and `{to}` (in `budget`) are at one address; name the stack's two ends"
                );
                Ok(Size(bytes))
            }
        }
    }
}
