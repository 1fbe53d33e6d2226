//! Puts into words what is unknown and what is assumed, and proposes settings.

use super::{Explainer, MAX_LISTED, Reached, Roots};
use crate::frame::{Interruption, Trouble};
use crate::graph::{Assumed, Gap, Group, Id};
use crate::{Assumption, Setting, Unknown, libc};
use std::collections::BTreeSet;

const SOME_COST: &str = "\"16KiB\"";

impl Explainer<'_, '_> {
    /// The first unknowns, and how many more there are. `handlers` is what the entry has yet to say.
    pub(super) fn unknowns(
        &self,
        reached: &[Reached],
        groups: &[&Group],
        handlers: Option<&Setting>,
    ) -> (Vec<Unknown>, usize) {
        let mut seen = BTreeSet::new();
        let gaps = reached
            .iter()
            .flat_map(|one| self.nodes[one.id].gaps.iter().map(move |&gap| (one, gap)));
        // One setting settles every place that lets handlers in, so the nearest stands for all.
        let mut unsaid = handlers;
        let gaps = gaps.filter(|&(_, (_, gap))| is_open(gap, None) || unsaid.take().is_some());
        let gaps: Vec<_> =
            gaps.filter(|(one, (site, _))| seen.insert((self.nodes[one.id].kind, *site))).collect();
        let endless: Vec<_> = groups.iter().filter(|group| group.depth.is_none()).collect();

        let cycles = endless.iter().take(MAX_LISTED).map(|group| {
            let first = self.cycle(group).first().map(|step| (step.node, step.site));
            let (id, site) = first.unwrap_or((group.members[0], None));
            let reason = format!("{} is recursive", self.name(id));
            Unknown {
                kind: "recursion",
                location: self.locate(id, site),
                reason,
                setting: depth_setting(group),
            }
        });
        let listed = gaps
            .iter()
            .take(MAX_LISTED)
            .map(|&(one, (site, gap))| self.unknown(one, site, gap, handlers));
        let mut listed: Vec<_> = listed.chain(cycles).collect();
        let left_out = gaps.len() + endless.len() - listed.len();
        listed.extend(unsaid.map(|handlers| Unknown {
            kind: "interrupt",
            location: self.locate(reached[0].id, None),
            reason: format!("{} is a thread of a program with signal handlers, and no setting says if they use its stack", handlers.key),
            setting: handlers.clone(),
        }));
        (listed, left_out)
    }

    fn unknown(
        &self,
        reached: &Reached,
        site: u64,
        gap: Gap,
        handlers: Option<&Setting>,
    ) -> Unknown {
        let (kind, what) = match gap {
            Gap::Import => ("import", "is in another file"),
            Gap::LazyResolver => (
                "import",
                "runs at the first call of the library's own export, unless that is linked with -z now",
            ),
            Gap::Overridable(_) => ("import", "is weak, so another file may replace it"),
            Gap::ComputedCall => (
                "indirect-call",
                "calls or jumps to an address that it computes, or that is outside the file",
            ),
            Gap::ForeignCall => {
                ("indirect-call", "calls through a pointer that may come from outside the file")
            }
            Gap::Alloca => (
                "alloca",
                "lowers the stack pointer by an amount known only at run time, as alloca does",
            ),
            Gap::Handler(Interruption::Cpu) => (
                "interrupt",
                "lets interrupts in, and no setting says whose handlers use this stack",
            ),
            Gap::Handler(Interruption::Signal) => (
                "interrupt",
                "installs a signal handler, and no setting says if it uses this stack",
            ),
            Gap::Code(Trouble::Unbalanced) => {
                ("code", "does not leave through its own return address")
            }
            Gap::Code(Trouble::NotCode) => ("code", "runs into bytes that are no instruction"),
            Gap::Code(Trouble::UnreadablePads) => {
                ("code", "has a table of landing pads that cannot be read")
            }
            Gap::Code(Trouble::TooComplex) => ("code", "has too many paths to follow"),
        };
        let location = match gap {
            Gap::Import | Gap::LazyResolver => {
                let (id, site) = reached.call.unwrap_or((reached.id, None));
                self.locate(id, site)
            }
            _ => self.locate(reached.id, Some(site)),
        };
        let setting = self.list_settings(reached.id, site, gap, handlers).swap_remove(0);
        let subject = if setting.is_entry() { self.name(reached.id) } else { setting.key.clone() };
        Unknown { kind, location, reason: format!("{subject} {what}"), setting }
    }

    /// The settings, at least one, that resolve `gap` at `site`.
    fn list_settings(
        &self,
        id: Id,
        site: u64,
        gap: Gap,
        handlers: Option<&Setting>,
    ) -> Vec<Setting> {
        let mut keys = Vec::new();
        let (table, value) = match gap {
            Gap::Handler(_) if let Some(handlers) = handlers => return vec![handlers.clone()],
            Gap::ComputedCall | Gap::ForeignCall | Gap::Code(Trouble::Unbalanced) => {
                if let Some(start) = self.nodes[id].function() {
                    keys = self.rules.list_missing_call_keys(self.image, start, site);
                }
                // No function has this name, so the line is refused until it is filled in.
                ("calls", "[\"TARGET\"]")
            }
            Gap::Overridable(start) => {
                keys.push(self.image.name(start));
                ("assume", SOME_COST)
            }
            Gap::Import | Gap::LazyResolver | Gap::Code(_) | Gap::Handler(_) => {
                ("assume", SOME_COST)
            }
            Gap::Alloca => {
                keys.extend(self.image.find_inlined_function(site));
                ("alloca", "\"4KiB\"")
            }
        };
        if keys.is_empty() {
            keys.push(self.name(id));
        }
        keys.into_iter().map(|key| Setting { table, key, value: value.to_owned() }).collect()
    }

    /// The settings that an entry needs. Where code with source lines calls a library without
    /// them, one cost for that call stands for all that is unknown inside.
    pub(super) fn proposals(&self, roots: &Roots, handlers: Option<&Setting>) -> Vec<Setting> {
        let is_unsettled = self.unsettled(handlers);
        let has_line = |start| self.image.binary.has_line(start);
        let has_source = self.nodes[roots.function]
            .function()
            .map_or_else(|| self.image.has_source_lines(), has_line);
        let mut settings = BTreeSet::new();
        if roots.is_thread {
            settings.extend(handlers.cloned());
        }
        let mut entered = Vec::new();
        self.reach(roots, |id| {
            let node = &self.nodes[id];
            if !is_unsettled[self.plan.component_of[id]] {
                return false;
            }
            if has_source && node.function().is_some_and(|start| !has_line(start)) {
                settings.extend(self.list_settings(id, 0, Gap::Import, None));
                return false;
            }
            let open = node.gaps.iter().filter(|&&(_, gap)| is_open(gap, handlers));
            settings
                .extend(open.flat_map(|&(site, gap)| self.list_settings(id, site, gap, handlers)));
            entered.push(Reached { id, call: None });
            true
        });
        let own: BTreeSet<_> = entered.iter().map(|one| one.id).collect();
        let is_endless = |group: &&Group| {
            group.depth.is_none() && self.cycle(group).iter().all(|step| own.contains(&step.node))
        };
        settings.extend(self.groups(&entered).into_iter().filter(is_endless).map(depth_setting));
        settings.into_iter().collect()
    }

    /// For each component, whether anything that it can reach is unknown.
    fn unsettled(&self, handlers: Option<&Setting>) -> Vec<bool> {
        let mut is_unsettled = Vec::new();
        for component in &self.plan.components {
            let counted = component.groups.iter().flat_map(|group| &group.members);
            let mut nodes =
                counted.chain(component.clusters.iter().flatten()).map(|&id| &self.nodes[id]);
            let leads_on = |to: Id| is_unsettled.get(self.plan.component_of[to]) == Some(&true);
            let open = component.groups.iter().any(|group| group.depth.is_none())
                || nodes.any(|node| {
                    node.gaps.iter().any(|&(_, gap)| is_open(gap, handlers))
                        || node.edges.iter().any(|edge| leads_on(edge.to))
                });
            is_unsettled.push(open);
        }
        is_unsettled
    }

    pub(super) fn assumptions(
        &self,
        reached: &[Reached],
        groups: &[&Group],
        of_entry: [Option<Assumed>; 3],
    ) -> Vec<Assumption> {
        let depths = groups
            .iter()
            .filter_map(|group| Some(Assumed::Depth { key: &group.key, depth: group.depth? }));
        let others = reached.iter().flat_map(|one| self.nodes[one.id].assumptions.iter().copied());
        let all: BTreeSet<_> = depths.chain(others).chain(of_entry.into_iter().flatten()).collect();
        all.into_iter().map(|assumed| self.assumption(assumed)).collect()
    }

    fn assumption(&self, assumed: Assumed) -> Assumption {
        let about = |kind, key: &str, text: String| Assumption {
            kind,
            function: Some(key.to_owned()),
            text,
        };
        let general = |kind, text: &str| Assumption { kind, function: None, text: text.to_owned() };
        match assumed {
            Assumed::Cost { key, bytes } => {
                about("cost", key, format!("{key} takes at most {bytes} bytes"))
            }
            Assumed::Alloca { key, bytes } => {
                about("alloca", key, format!("{key} allocates at most {bytes} bytes on the stack"))
            }
            Assumed::Calls { key } => about(
                "calls",
                key,
                format!("{key} calls only the listed functions through pointers"),
            ),
            Assumed::CallsWithInlined { key } => about(
                "calls",
                key,
                format!(
                    "the list for {key} also covers the functions inlined into it; build with -g to tell them apart"
                ),
            ),
            Assumed::Depth { key, depth } => {
                about("recursion", key, format!("{key} is at most {depth} deep"))
            }
            Assumed::CostIncludesResolver => general(
                "cost",
                "the costs of imports include the lazy resolver, which runs at their first call",
            ),
            Assumed::Callbacks => general(
                "callbacks",
                "the costs above include all but the program's own callbacks, which are added",
            ),
            Assumed::LeftOut { key } => about(
                "callbacks",
                key,
                format!("{key}, which never returns, is left out with its callbacks"),
            ),
            Assumed::NotPreempted => general(
                "preemption",
                "no other file preempts the exported functions that this library calls",
            ),
            Assumed::NotInterrupted => general(
                "interrupts",
                "none of the file's signal or interrupt handlers lands on this stack; `interrupts` lists those that do",
            ),
            Assumed::SignalHandler => general(
                "signal-handler",
                "the entry is a signal handler, as the program may make it one; `handler = false` says otherwise",
            ),
            Assumed::SignalFrame => general(
                "signal-frame",
                &format!(
                    "Linux takes at most {} bytes to deliver a signal",
                    libc::SIGNAL_FRAME_BYTES
                ),
            ),
            Assumed::OwnPointers => general(
                "pointers",
                "calls through pointers only reach functions whose address this file takes",
            ),
            Assumed::RustFormatting => general(
                "formatting",
                "pointers to Rust's fmt functions are only used as core::fmt uses them",
            ),
            Assumed::InsideArray(address) => {
                let symbol = self.image.data_symbol_at(address).map_or("", |data| data.symbol);
                general(
                    "table",
                    &format!(
                        "an unchecked index from {} selects from a constant array of functions in the same section",
                        stackmon_binary::demangle(symbol)
                    ),
                )
            }
            Assumed::StackSwitch(site) => {
                let start =
                    self.image.extent_at(site).map_or(site, |extent| extent.addresses.start);
                let name = self.image.name(start);
                about(
                    "stack-switch",
                    &name,
                    format!(
                        "{name} moves to another stack at {site:#x}; its calls there are counted too"
                    ),
                )
            }
        }
    }
}

fn is_open(gap: Gap, handlers: Option<&Setting>) -> bool {
    handlers.is_some() || !matches!(gap, Gap::Handler(_))
}

fn depth_setting(group: &Group) -> Setting {
    let value = match &group.key[..] {
        "*" => "64",
        "core::panicking::panic*_fmt" | "core::str::slice_error_fail" => "2",
        "core::fmt::write" | "*PadAdapter*::write_*" => "4",
        _ => "8",
    };
    Setting { table: "recursion", key: group.key.clone(), value: value.to_owned() }
}
