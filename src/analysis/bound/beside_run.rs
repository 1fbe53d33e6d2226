//! The bound, for setting beside the touched and peak figures of a run.

use super::settings::SettingsFile;
use crate::analysis::run::Entry;
use anyhow::{Context, Result};
use serde::Serialize;
use stackmon_binary::Binary;

/// The bounds that go with a run's two peaks. Each is `None` if there is no true bound.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bounds {
    /// From the program's entry.
    pub bytes: Option<u64>,
    /// From the call to the function that the run gives apart.
    pub entry_bytes: Option<u64>,
}

impl Bounds {
    /// Finds them under the settings of the current directory.
    pub fn find(binary: &Binary, entry: Option<&Entry>) -> Result<Self> {
        let file = SettingsFile::find(None)?;
        let starts = [binary.entry()]
            .into_iter()
            .chain(entry.iter().flat_map(|entry| entry.addresses.clone()));
        let entries =
            starts.map(|start| file.entry_at(start, binary)).collect::<Result<Vec<_>>>()?;
        let bounds = stackmon_bound::analyse(binary, &entries, &file.settings, None);
        let bounds = bounds.context("cannot find the bound")?.concat();
        let mut bytes = bounds.iter().map(|bound| bound.bytes);
        let (whole, of_clones) = (bytes.next().flatten(), bytes.collect::<Option<Vec<_>>>());
        Ok(Self { bytes: whole, entry_bytes: of_clones.and_then(|all| all.into_iter().max()) })
    }
}
