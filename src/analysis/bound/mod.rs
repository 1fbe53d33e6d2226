//! Runs the static analysis under the settings, and compares its bounds with budgets and a baseline.

mod baseline;
mod beside_run;
mod settings;

pub use baseline::{Baseline, Change};
pub use beside_run::Bounds;
pub use settings::SettingsFile;

use crate::util::size::Size;
use anyhow::Result;
use serde::Serialize;
use stackmon_binary::Binary;
use stackmon_bound::Bound;

/// What the bounds are compared with.
pub struct Limits<'a> {
    /// Overrides the budgets of the settings.
    pub budget: Option<Size>,
    /// The stack in which the iterations of a recursion are counted.
    pub stack: Size,
    /// An earlier result.
    pub baseline: Option<&'a Baseline>,
}

/// A bound, and what it is held against.
#[derive(Serialize)]
pub struct CheckedBound {
    #[serde(flatten)]
    pub bound: Bound,
    pub budget: Option<Budget>,
    pub baseline: Option<Change>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Budget {
    pub bytes: u64,
    pub within: bool,
}

/// The bounds of the functions in `names` or, if that is empty, of the default entries.
pub fn analyse_entries(
    binary: &Binary,
    file: &SettingsFile,
    names: &[String],
    limits: &Limits,
) -> Result<Vec<CheckedBound>> {
    let (entries, budgets): (Vec<_>, Vec<_>) = file.entries(names, binary)?.into_iter().unzip();
    let bounds = stackmon_bound::analyse(binary, &entries, &file.settings, Some(limits.stack.0))?;
    let main_name = binary.main_function().map(|function| function.name());
    let main_name = main_name.as_deref();
    let checked_bounds = bounds.into_iter().zip(budgets).flat_map(|(bounds, budget)| {
        let (budget, baseline) = (limits.budget.or(budget), limits.baseline);
        bounds.into_iter().map(move |bound| CheckedBound {
            budget: budget.map(|Size(bytes)| Budget {
                bytes,
                within: bound
                    .bytes
                    .is_some_and(|most| most.saturating_add(bound.thread_reserved_bytes) <= bytes),
            }),
            baseline: baseline.map(|baseline| baseline.change(&bound, main_name)),
            bound,
        })
    });
    let mut entries: Vec<_> = checked_bounds.collect();
    // Last, so that the others keep the indices that they have in the settings.
    entries.sort_by_key(|entry| entry.bound.function == Bound::START_AND_EXIT);
    Ok(entries)
}
