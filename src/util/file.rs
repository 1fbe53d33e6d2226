//! Reads the files that the user names, with a size limit.

use super::size::Size;
use anyhow::{Context, Result, bail};
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The largest file that we read.
pub const MAX_FILE_BYTES: u64 = 2 << 30;

/// The whole of a file that the user named.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MAX_FILE_BYTES)
}

/// The whole of a file that the user named, unless it has more than `limit` bytes.
pub fn read_at_most(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let file = File::open(path)?;
        let stated = file.metadata()?.len();
        let mut bytes = Vec::new();
        if stated <= limit {
            bytes.try_reserve_exact(stated as usize)?;
            // A pipe or a device states no length.
            file.take(limit + 1).read_to_end(&mut bytes)?;
        }
        if stated.max(bytes.len() as u64) > limit {
            bail!("it is larger than the limit of {}; give a smaller file", Size(limit));
        }
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
