//! The function that `--entry` names, or `main`.

use crate::backtrace::Backtrace;
use anyhow::{Result, bail};
use serde::Serialize;
use stackmon_binary::{Binary, Function};
use std::collections::BTreeSet;

/// The function whose stack use is given apart.
#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    /// Its name.
    pub function: String,
    /// From the rsp just before the call to it. `None` on metal, or if it never ran.
    pub peak_bytes: Option<u64>,
    /// The calls that were live then.
    pub peak_backtrace: Option<Backtrace>,
    /// A function in which an inlined copy of it ran. The peak leaves that copy out.
    pub inlined_into: Option<String>,
    /// False if its inlined copies were looked for, and it has no debug information.
    #[serde(skip)]
    pub has_debug_info: bool,
    /// Its first instruction, and that of each of its clones.
    #[serde(skip)]
    pub addresses: Vec<u64>,
}

impl Entry {
    /// The function called `name`, or by default `main` if there is one.
    pub fn find(binary: &Binary, name: Option<&str>) -> Result<Option<Self>> {
        let found = match name {
            Some(name) => binary.functions_named(name),
            None => Vec::from_iter(binary.main_function()),
        };
        // Two static functions may share a symbol, where clones differ in their suffixes.
        let symbols: BTreeSet<_> = found.iter().map(|one| one.symbol.as_str()).collect();
        let are_one = |first: &Function| {
            let clones = binary.with_clones(first);
            symbols.len() == found.len() && found.iter().all(|one| clones.contains(one))
        };
        let function = match (&found[..], name) {
            ([first, ..], _) if are_one(first) => first,
            (_, None) => return Ok(None),
            ([], Some(name)) => bail!(
                "--entry: there is no function called `{name}`; if it was inlined, mark it noinline"
            ),
            (several, Some(name)) if symbols.len() == 1 => {
                bail!("--entry: {} static functions are called `{name}`; rename one", several.len())
            }
            (_, Some(name)) => {
                bail!(
                    "--entry: `{name}` names several functions; give one of {}",
                    Vec::from_iter(symbols).join(", ")
                )
            }
        };
        let addresses =
            binary.with_clones(function).iter().map(|one| one.addresses.start).collect();
        Ok(Some(Self {
            function: function.name(),
            peak_bytes: None,
            peak_backtrace: None,
            inlined_into: None,
            has_debug_info: true,
            addresses,
        }))
    }
}
