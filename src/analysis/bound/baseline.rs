//! Compares a bound with an earlier one.

use crate::util::file::read_at_most;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use stackmon_bound::Bound;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

const MAX_BYTES: u64 = 256 << 20;

/// What is needed of an earlier run's JSON.
#[derive(Deserialize)]
pub struct Baseline {
    entries: Vec<OldEntry>,
}

#[derive(Deserialize)]
struct OldEntry {
    function: String,
    bytes: Option<u64>,
    at_least_bytes: u64,
    frames: Vec<OldFrame>,
}

#[derive(Deserialize)]
struct OldFrame {
    function: String,
    bytes: u64,
}

/// How an entry differs from the baseline. The figures are the old ones, and null if it is new.
#[derive(Serialize)]
pub struct Change {
    pub bytes: Option<u64>,
    pub at_least_bytes: Option<u64>,
    /// Most growth first.
    pub grown: Vec<Growth>,
}

#[derive(Serialize)]
pub struct Growth {
    pub function: String,
    /// `None` if the entry did not reach it.
    pub old_bytes: Option<u64>,
    pub bytes: u64,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = read_at_most(path, MAX_BYTES)?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        serde_json::from_slice(json).with_context(|| {
            format!("{} is not the output of `stackmon bound --json`", path.display())
        })
    }

    /// `main_name` is the name of the program's `main`, such as `app::main` in Rust. A baseline may
    /// have that entry as `main`.
    pub fn change(&self, new: &Bound, main_name: Option<&str>) -> Change {
        let has_name = self.entries.iter().any(|old| old.function == new.function);
        let name =
            if !has_name && main_name == Some(&new.function) { "main" } else { &new.function };
        let same = self.entries.iter().filter(|old| old.function == name);
        let Some(old) = same.min_by_key(|old| old.at_least_bytes.abs_diff(new.at_least_bytes))
        else {
            return Change { bytes: None, at_least_bytes: None, grown: Vec::new() };
        };
        let old_frames: HashMap<_, _> =
            old.frames.iter().map(|frame| (&frame.function, frame.bytes)).collect();
        let all = new.frames.iter().map(|frame| Growth {
            function: frame.function.clone(),
            old_bytes: old_frames.get(&frame.function).copied(),
            bytes: frame.bytes,
        });
        let mut grown: Vec<_> = all.filter(|one| one.old_bytes < Some(one.bytes)).collect();
        grown.sort_by_key(|one| Reverse(one.bytes - one.old_bytes.unwrap_or(0)));
        Change { bytes: old.bytes, at_least_bytes: Some(old.at_least_bytes), grown }
    }
}
