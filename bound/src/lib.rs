//! The worst-case stack use of a linked x86 ELF file, from its machine code alone.
//!
//! `frame` follows rsp through each function, `pointers` finds what indirect calls can reach,
//! `graph` adds up the deepest path, and `explain` says what is unknown or assumed. A figure is
//! only called a bound if nothing is unknown. Each step starts from the conservative answer and
//! narrows it only with a proof, or with an assumption that the report lists. The crate depends on `binary`, and on nothing else
//! of ours.

#![deny(missing_docs)]

mod audit;
mod explain;
mod frame;
mod graph;
mod image;
mod libc;
mod pointers;
mod ranges;
mod report;
mod roots;
mod settings;
#[cfg(test)]
mod tests;

pub use audit::{ObservedCall, find_missing_call_sites, find_missing_calls};
pub use report::{
    Assumption, Bound, Frame, FramePart, Location, OwnFrame, Recursion, Setting, Unknown, Unprobed,
};
pub use settings::{Entry, Settings};

use explain::Explainer;
use graph::{Builder, Deepest, KnownPaths, Plan};
use image::Image;
use pointers::Mentions;
use settings::{Names, Rules};
use stackmon_binary::Binary;

/// Why there is no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    File(#[from] stackmon_binary::Error),
    #[error("no function matches `{name}` (in `{place}`); {}", advice(.similar.as_deref()))]
    NoFunction { name: String, place: &'static str, similar: Option<String> },
    #[error("`{0}` is in another file; give that file, or an entry of this one")]
    Imported(String),
    #[error("it has no `main`, and no code at its entry point; name a function with --entry")]
    NoEntry,
}

fn advice(similar: Option<&str>) -> String {
    match similar {
        Some(name) => format!("did you mean `{name}`?"),
        None => "check the name with `nm -C`: the function may be inlined, or the file stripped"
            .to_owned(),
    }
}

/// Where a program's stack use starts unless the user says otherwise: `main`, or the ELF's entry.
pub fn default_entry(binary: &Binary) -> Result<Entry, Error> {
    let main =
        binary.symbol_address("main").and(binary.main_function()).map(|it| it.addresses.start);
    let is_unset = binary.is_shared_library() && binary.entry() == binary.load_offset();
    let has_entry = !is_unset && binary.instruction_at(binary.entry()).is_some();
    let start = main.or(has_entry.then(|| binary.entry())).ok_or(Error::NoEntry)?;
    Ok(Entry { includes_start_and_exit: true, ..Entry::at(start) })
}

/// Checks that each name in `entries` matches a function, as [`analyse`] would.
pub fn check_names(binary: &Binary, entries: &[Entry]) -> Result<(), Error> {
    let image = Image::new(binary)?;
    let names = Names::new(&image);
    entries.iter().try_for_each(|entry| {
        let mut handlers = entry.interrupts.iter().flatten().flatten();
        names.functions(&entry.function, "entry")?;
        handlers.try_for_each(|handler| names.functions(handler, "interrupts").map(drop))
    })
}

/// For each of `entries`, the bound of each function that its name matches, and then that of
/// [`Bound::START_AND_EXIT`] if the entry includes it.
/// `stack_bytes` only decides how many turns of a recursion are said to fit.
pub fn analyse(
    binary: &Binary,
    entries: &[Entry],
    settings: &Settings,
    stack_bytes: Option<u64>,
) -> Result<Vec<Vec<Bound>>, Error> {
    let image = Image::new(binary)?;
    let (names, mentions) = (Names::new(&image), Mentions::new(&image));
    let rules = Rules::new(settings, &names)?;
    let mut builder = Builder::new(&image, &mentions, &rules);

    let all_roots = roots::add_entries(&mut builder, &image, &names, entries)?;

    let Builder { nodes, frames, pointers, .. } = &mut builder;
    let plan = Plan::new(nodes, &image, &rules);
    let mut explainer = Explainer {
        image: &image,
        rules: &rules,
        frames,
        pointers,
        nodes,
        plan: &plan,
        deepest: Deepest::new(nodes, &plan, None),
        known_paths: KnownPaths::new(nodes, &rules),
        cycles: Default::default(),
        stack_bytes,
    };
    Ok(all_roots
        .iter()
        .map(|roots| roots.iter().map(|roots| explainer.bound(roots)).collect())
        .collect())
}
