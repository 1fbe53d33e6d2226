//! The output of `stackmon bound`.

mod text;

use crate::analysis::bound::CheckedBound;
use serde::Serialize;

/// The fields are the JSON.
#[derive(Serialize)]
pub struct Report {
    pub program: String,
    /// The file of settings that was read.
    pub settings: Option<String>,
    pub stack_bytes: u64,
    pub entries: Vec<CheckedBound>,
}
