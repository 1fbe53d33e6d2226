//! Compares the call graph with independent witnesses: the calls of a run, and DWARF's call sites.

use crate::frame::{Target, is_vsyscall};
use crate::graph::{Builder, Gap, Id, Kind, Node};
use crate::image::{Image, Word};
use crate::pointers::Mentions;
use crate::settings::{Names, Rules};
use crate::{Error, Settings};
use rustc_hash::{FxHashMap, FxHashSet};
use stackmon_binary::Binary;

/// A call that a run made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObservedCall {
    /// What the innermost live call had called. Tail calls may have led from there to `site`.
    pub caller: u64,
    /// The call instruction.
    pub site: u64,
    /// What it called.
    pub target: u64,
}

/// Those of `calls` that the graph neither has nor reports as unknown. For the calls of a real run,
/// there must be none.
pub fn find_missing_calls(
    binary: &Binary,
    calls: &[ObservedCall],
) -> Result<Vec<ObservedCall>, Error> {
    with_builder(binary, |image, builder| {
        // From the entry first, so that callers pass their callbacks down.
        builder.add_root(binary.entry());
        let mut missing = calls.to_vec();
        // The stub for system calls may be Linux's own, so it is part of its caller's frame.
        missing.retain(|call| !binary.instruction_at(call.site).is_some_and(|it| is_vsyscall(&it)));
        retain_missing(image, builder, &mut missing);

        // What is left must lie beyond something that the graph reports as unknown.
        let callers = FxHashSet::from_iter(missing.iter().map(|call| call.caller));
        let roots =
            FxHashMap::from_iter(callers.into_iter().map(|start| (start, builder.add_root(start))));
        retain_missing(image, builder, &mut missing);
        let sites = list_sites(&builder.nodes);
        missing.retain(|call| {
            sites.contains(&call.site)
                || !has_unknown_jump(image, &builder.nodes, roots[&call.caller])
        });
        missing
    })
}

/// Those of `return_addresses` whose call is in one of `functions` or its cold part, and is neither an
/// edge of the graph, nor explained by an unknown or by a call that never returns.
pub fn find_missing_call_sites(
    binary: &Binary,
    functions: &[u64],
    return_addresses: &[u64],
) -> Result<Vec<u64>, Error> {
    with_builder(binary, |image, builder| {
        let mut missing = Vec::new();
        for &start in functions {
            let (name, summary) = (image.name(start), builder.frames.summary(start));
            let is_excused = summary.has_dead_code
                || !summary.troubles.is_empty()
                || summary.calls.keys().any(|&(_, target)| target == Target::Unknown);
            let is_own = |site: u64| {
                image.extent_at(site).is_some_and(|part| {
                    let first = part.addresses.start;
                    first == start
                        || part.is_cold
                            && !image.has_other_parent(image.symbol(first), start)
                            && image.name(first) == name
                })
            };
            let is_missing = |&address: &u64| {
                is_own(address.wrapping_sub(1))
                    && !summary.calls.keys().any(|&(site, _)| {
                        binary.instruction_at(site).is_some_and(|call| call.next_ip() == address)
                    })
            };
            if !is_excused {
                missing.extend(return_addresses.iter().copied().filter(is_missing));
            }
        }
        missing
    })
}

fn with_builder<T>(
    binary: &Binary,
    inspect: impl FnOnce(&Image, &mut Builder) -> T,
) -> Result<T, Error> {
    let (image, settings) = (Image::new(binary)?, Settings::default());
    let (names, mentions) = (Names::new(&image), Mentions::new(&image));
    let rules = Rules::new(&settings, &names)?;
    Ok(inspect(&image, &mut Builder::new(&image, &mentions, &rules)))
}

fn retain_missing(image: &Image, builder: &Builder, calls: &mut Vec<ObservedCall>) {
    let (mut by_site, mut unknown_sites) =
        (FxHashMap::<u64, Vec<Id>>::default(), FxHashSet::default());
    for node in &builder.nodes {
        for edge in &node.edges {
            edge.site.into_iter().for_each(|site| by_site.entry(site).or_default().push(edge.to));
        }
        let unknown =
            node.gaps.iter().filter(|(_, gap)| matches!(gap, Gap::ComputedCall | Gap::ForeignCall));
        unknown_sites.extend(unknown.map(|&(site, _)| site));
    }
    calls.retain(|call| {
        let kind =
            Target::of(Word::Number(call.target), image).and_then(|target| builder.kind_of(target));
        let mut targets = by_site.get(&call.site).into_iter().flatten();
        !unknown_sites.contains(&call.site)
            && !targets.any(|&to| leads_to(&builder.nodes, to, kind))
    });
}

fn leads_to(nodes: &[Node], id: Id, kind: Option<Kind>) -> bool {
    let node = &nodes[id];
    Some(node.kind) == kind
        || node.callee().is_none() && node.edges.iter().any(|edge| leads_to(nodes, edge.to, kind))
}

fn list_sites(nodes: &[Node]) -> FxHashSet<u64> {
    nodes.iter().flat_map(|node| &node.edges).filter_map(|edge| edge.site).collect()
}

/// Whether `root`, or a function that it jumps to, has a jump whose target is reported as unknown.
fn has_unknown_jump(image: &Image, nodes: &[Node], root: Id) -> bool {
    let is_jump = |site| {
        image
            .binary
            .instruction_at(site)
            .is_none_or(|one| one.mnemonic() != iced_x86::Mnemonic::Call)
    };
    let (mut pending, mut seen) = (vec![root], FxHashSet::default());
    while let Some(id) = pending.pop() {
        let mut gaps = nodes[id].gaps.iter();
        if gaps.any(|&(site, gap)| {
            matches!(gap, Gap::ComputedCall | Gap::ForeignCall | Gap::Code(_)) && is_jump(site)
        }) {
            return true;
        }
        let tail_calls = nodes[id].edges.iter().filter(|edge| edge.bytes == 0);
        pending.extend(tail_calls.map(|edge| edge.to).filter(|&to| seen.insert(to)));
    }
    false
}
