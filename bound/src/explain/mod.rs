//! From the graph to the report on one entry.

mod doubts;
mod handlers;

use crate::frame::{Frames, PAGE_BYTES};
use crate::graph::{
    Assumed, Deepest, Gap, Group, Id, Kind, KnownPaths, LazyPointers, Node, Plan, Step, Trial,
};
use crate::image::Image;
use crate::libc;
use crate::roots::Roots;
use crate::settings::{Callee, Rules, list_merged_functions};
use crate::{Bound, Frame, FramePart, Location, OwnFrame, Recursion, Unprobed};
use rustc_hash::FxHashMap;
use stackmon_binary::Place;
use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Lists that need source lines stop at this length.
const MAX_LISTED: usize = 50;

/// Counting the turns that fit takes two passes over the graph, so a large one gets few counts.
const MAX_FITTED: usize = 8;
const LARGE_GRAPH_NODES: usize = 5000;

pub(crate) struct Explainer<'a, 'b> {
    pub image: &'a Image<'a>,
    pub rules: &'a Rules<'a>,
    pub frames: &'b mut Frames<'a>,
    pub pointers: &'b LazyPointers<'a>,
    pub nodes: &'b [Node<'a>],
    pub plan: &'b Plan,
    pub deepest: Deepest<'b>,
    pub known_paths: KnownPaths<'b>,
    /// By the node that they start at. Several parts of a report need each.
    pub cycles: RefCell<FxHashMap<Id, Vec<Step>>>,
    pub stack_bytes: Option<u64>,
}

/// A node that an entry can reach, and the first call that was found to lead there.
#[derive(Clone, Copy)]
struct Reached {
    id: Id,
    call: Option<(Id, Option<u64>)>,
}

impl<'b> Explainer<'_, 'b> {
    pub fn bound(&mut self, roots: &Roots) -> Bound {
        let reached = self.reach(roots, |_| true);
        let start = self.nodes[roots.function].function();
        let is_handler = roots.is_handler
            || start.is_some_and(|start| self.frames.summary(start).ends_interrupt);
        let arrival = self.arrival(roots, &reached, is_handler);
        let groups = self.groups(&reached);
        let handlers = self.handlers_setting(roots, &reached);
        let (unknown, unknown_left_out) = self.unknowns(&reached, &groups, handlers.as_ref());

        let first_bytes = is_handler.then_some(arrival.first_bytes);
        let build_path = |get_bytes: &dyn Fn(Id) -> u64, get_steps: &dyn Fn(Id) -> Vec<Step>| {
            self.build_path(roots, first_bytes, &arrival.frame, get_bytes, get_steps)
        };
        let mut path =
            build_path(&|id| self.known_paths.get_bytes(id), &|id| self.known_paths.get_path(id));
        let known_bytes = total(&path);
        let known_roots_bytes = sum_roots(roots, |id| self.known_paths.get_bytes(id));
        if unknown.is_empty() {
            path = build_path(&|id| self.deepest.bytes(id), &|id| self.deepest.path(id));
        }
        let bytes = unknown.is_empty().then(|| total(&path));
        // A known path can break the depth that a pattern gives to several functions at once.
        let at_least_bytes = known_bytes.min(bytes.unwrap_or(u64::MAX));
        let thread_reserved_bytes = match roots.is_thread {
            true => {
                self.image.binary.thread_local_bytes().saturating_add(libc::THREAD_OVERHEAD_BYTES)
            }
            false => 0,
        };
        let beside = known_bytes.saturating_sub(known_roots_bytes);
        let beside = beside.saturating_add(thread_reserved_bytes);
        let function = roots.name.clone().unwrap_or_else(|| self.name(roots.function));
        let mut merged_with = Vec::new();
        if let Some(start) = start
            && !roots.entry.function.starts_with("0x")
        {
            merged_with = list_merged_functions(self.image, start);
            merged_with.retain(|name| *name != function);
        }
        let inferred_role = (roots.is_handler && roots.entry.is_handler.is_none())
            .then_some(Assumed::SignalHandler);
        let uninterrupted =
            (roots.unlisted_handlers.is_some() && handlers.is_none() && !is_handler)
                .then_some(Assumed::NotInterrupted);
        Bound {
            function,
            merged_with,
            bytes,
            thread_reserved_bytes,
            at_least_bytes,
            path,
            recursion: groups
                .iter()
                .take(MAX_LISTED)
                .enumerate()
                .map(|(index, group)| Recursion {
                    turns_that_fit: (index < MAX_FITTED || self.nodes.len() < LARGE_GRAPH_NODES)
                        .then(|| self.turns_that_fit(group, roots, beside))
                        .flatten(),
                    ..self.recursion(group)
                })
                .collect(),
            assumed: self.assumptions(
                &reached,
                &groups,
                [arrival.assumed, inferred_role, uninterrupted],
            ),
            proposed: if unknown.is_empty() {
                Vec::new()
            } else {
                self.proposals(roots, handlers.as_ref())
            },
            unknown,
            unknown_left_out,
            frames: self.own_frames(&reached),
            unprobed: self.unprobed(&reached),
        }
    }

    /// All that the roots lead to, nearest first, without going on from nodes that `enters` refuses.
    fn reach(&self, roots: &Roots, mut enters: impl FnMut(Id) -> bool) -> Vec<Reached> {
        let mut is_seen = vec![false; self.nodes.len()];
        let mut is_new = |id: Id| !std::mem::replace(&mut is_seen[id], true);
        let first = [roots.function].into_iter().chain(roots.interrupts.concat());
        let mut reached: Vec<_> =
            first.filter(|&id| is_new(id)).map(|id| Reached { id, call: None }).collect();
        let mut next = 0;
        while let Some(&Reached { id, call }) = reached.get(next) {
            next += 1;
            if !enters(id) {
                continue;
            }
            for edge in self.nodes[id].edges.iter().filter(|edge| is_new(edge.to)) {
                let call =
                    if self.nodes[id].callee().is_some() { Some((id, edge.site)) } else { call };
                reached.push(Reached { id: edge.to, call });
            }
        }
        reached
    }

    /// The recursions among `reached`, one for each key.
    fn groups(&self, reached: &[Reached]) -> Vec<&'b Group> {
        let (mut components, mut keys) = (BTreeSet::new(), BTreeSet::new());
        let plan = self.plan;
        let indices = reached.iter().map(|one| plan.component_of[one.id]);
        let recursive = indices
            .filter(|&index| !plan.components[index].groups.is_empty() && components.insert(index));
        recursive
            .flat_map(|index| &plan.components[index].groups)
            .filter(|group| keys.insert((&group.key, group.depth)))
            .collect()
    }

    /// The frames of the path from `roots` that `get_steps` gives, with the deepest handler of each
    /// level on top. `first_bytes` is the interrupt frame that the stack starts with, if it does.
    fn build_path(
        &self,
        roots: &Roots,
        first_bytes: Option<u64>,
        interrupt_frame: &Frame,
        get_bytes: &dyn Fn(Id) -> u64,
        get_steps: &dyn Fn(Id) -> Vec<Step>,
    ) -> Vec<Frame> {
        let mut own = self.describe(&get_steps(roots.function));
        if let (Some(name), Some(first)) = (&roots.name, own.first_mut()) {
            first.location.function.clone_from(name);
        }
        let start = self.nodes[roots.function].function();
        if first_bytes.is_none() && start.is_some() && start == self.image.program_entry {
            // Nothing called it, so there is no return address.
            let word = self.image.word;
            let first = own.iter_mut().find(|frame| frame.bytes >= word && frame.repeat == 1);
            first.into_iter().for_each(|frame| frame.bytes -= word);
        }
        let mut path =
            Vec::from_iter(first_bytes.map(|bytes| Frame { bytes, ..interrupt_frame.clone() }));
        path.extend(own);
        for level in &roots.interrupts {
            if let Some(&handler) = level.iter().max_by_key(|&&id| get_bytes(id)) {
                path.push(interrupt_frame.clone());
                path.extend(self.describe(&get_steps(handler)));
            }
        }
        path
    }

    fn describe(&self, steps: &[Step]) -> Vec<Frame> {
        let (mut frames, mut is_guessed) = (Vec::new(), false);
        for step in steps {
            if self.nodes[step.node].callee().is_some() {
                frames.push(Frame {
                    location: self.locate(step.node, step.site),
                    bytes: step.bytes,
                    repeat: step.repeat,
                    tail_call: step.bytes == 0 && step.site.is_some(),
                    guessed: std::mem::take(&mut is_guessed),
                });
            }
            is_guessed |= step.is_guessed;
        }
        frames
    }

    /// One cycle through `group`: the longest, if that is known.
    fn cycle(&self, group: &Group) -> Vec<Step> {
        let start = self.deepest.longest(group);
        let (steps, end) = self.deepest.turn(start, 1);
        let closes = self.nodes[end].kind == self.nodes[start].kind
            && steps.iter().any(|step| step.bytes > 0);
        if closes {
            return steps;
        }
        self.cycles
            .borrow_mut()
            .entry(start)
            .or_insert_with(|| self.plan.short_cycle(self.nodes, start))
            .clone()
    }

    fn recursion(&self, group: &Group) -> Recursion {
        let steps = self.cycle(group);
        let is_callee = |step: &&Step| self.nodes[step.node].callee().is_some();
        let guessed = steps.iter().filter(is_callee).find(|step| step.is_guessed);

        Recursion {
            cycle: steps.iter().filter(is_callee).map(|step| self.name(step.node)).collect(),
            bytes_per_turn: steps.iter().map(|step| step.bytes).fold(0, u64::saturating_add),
            key: group.key.clone(),
            depth: group.depth,
            turns_that_fit: None,
            through_pointer: guessed.map(|step| self.locate_in_source(step.node, step.site)),
        }
    }

    fn turns_that_fit(&self, group: &Group, roots: &Roots, bytes_beside: u64) -> Option<u64> {
        // At a depth this great, the deepest path surely goes through the recursion.
        const TRIAL: u64 = 1 << 32;
        let room = i128::from(self.stack_bytes?) - i128::from(bytes_beside);
        let cycle = self.cycle(group);
        let others = &self.plan.components[self.plan.component_of[group.members[0]]].groups;
        let passed = others
            .iter()
            .filter(|other| cycle.iter().any(|step| other.members.contains(&step.node)));
        let passed_keys = &Vec::from_iter(passed.map(|other| &other.key[..]));
        let [shallow, deep] = [TRIAL, TRIAL + 1].map(|depth| {
            let trial = Trial { key: &group.key, depth, passed_keys };
            let deepest = Deepest::new(self.nodes, self.plan, Some(trial));
            i128::from(sum_roots(roots, |id| deepest.bytes(id)))
        });
        let spare_turns = (room - shallow).checked_div_euclid(deep - shallow)?;
        Some((spare_turns + i128::from(TRIAL)).try_into().unwrap_or(0))
    }

    fn own_frames(&mut self, reached: &[Reached]) -> Vec<OwnFrame> {
        let mut largest = BTreeMap::<String, OwnFrame>::new();
        for node in reached.iter().map(|one| &self.nodes[one.id]) {
            let Some(start) = node.function() else { continue };
            let uncalled =
                if Some(start) == self.image.program_entry { self.image.word } else { 0 };
            let frame = largest.entry(self.image.name(start)).or_insert_with_key(|name| OwnFrame {
                function: name.clone(),
                bytes: 0,
                red_zone_allowance_bytes: 0,
                grows: false,
                parts: Vec::new(),
            });
            let part = FramePart {
                address: start,
                bytes: node.bytes.saturating_sub(uncalled),
                grows: node.gaps.iter().any(|&(_, gap)| gap == Gap::Alloca),
            };
            frame.grows |= part.grows;
            if part.bytes > frame.bytes {
                frame.bytes = part.bytes;
                let usage = &self.frames.summary(start).usage;
                frame.red_zone_allowance_bytes =
                    if usage.bytes == node.bytes { usage.red_zone_allowance_bytes } else { 0 };
            }
            frame.parts.push(part);
        }
        let mut frames = Vec::from_iter(largest.into_values());
        frames.sort_by_key(|frame| Reverse(frame.bytes));
        frames
    }

    fn unprobed(&mut self, reached: &[Reached]) -> Vec<Unprobed> {
        let functions: BTreeMap<_, _> = reached
            .iter()
            .filter_map(|one| Some((self.nodes[one.id].function()?, one.id)))
            .collect();
        let mut steps = Vec::new();
        for (start, id) in functions {
            let (summary, node) = (self.frames.summary(start), &self.nodes[id]);
            let usage = &summary.usage;
            let may_be_large = node.gaps.iter().any(|&(_, gap)| gap == Gap::Alloca)
                || node.bytes > PAGE_BYTES as u64;
            let alloca = usage.allocas.first().filter(|_| may_be_large).map(|&site| (site, None));
            let step = usage.long_step.map(|(site, bytes)| (site, Some(bytes))).or(alloca);
            steps.extend(
                step.filter(|_| !usage.has_probe_loop).map(|(site, bytes)| (id, site, bytes)),
            );
        }
        steps.sort_by_key(|&(.., bytes)| Reverse(bytes));
        let listed = steps.into_iter().take(MAX_LISTED);
        listed
            .map(|(id, site, bytes)| Unprobed { location: self.locate(id, Some(site)), bytes })
            .collect()
    }

    fn name(&self, id: Id) -> String {
        match self.nodes[id].kind {
            Kind::Callee(callee) => callee.name(self.image),
            Kind::Ifunc(resolver) => Callee::Function(resolver).name(self.image),
            Kind::StartAndExit => Bound::START_AND_EXIT.to_owned(),
            _ => "(a pointer)".to_owned(),
        }
    }

    /// The instruction at `site` of a node, or else its start.
    fn locate(&self, id: Id, site: Option<u64>) -> Location {
        let address = site.or(self.nodes[id].function());
        let place =
            address.and_then(|address| self.image.binary.places(address).pop()).unwrap_or_default();
        Location { function: self.name(id), address, file: place.file, line: place.line }
    }

    /// The same, but in the function that was inlined there, if one was. Settings name that one.
    fn locate_in_source(&self, id: Id, site: Option<u64>) -> Location {
        let innermost = site.and_then(|site| self.image.binary.places(site).into_iter().next());
        match innermost {
            Some(Place { function: Some(function), file, line, inlined: true }) => {
                Location { function, address: site, file, line }
            }
            _ => self.locate(id, site),
        }
    }
}

/// The depth of the entry's function, plus that of the deepest handler of each level.
fn sum_roots(roots: &Roots, get_bytes: impl Fn(Id) -> u64) -> u64 {
    let levels =
        roots.interrupts.iter().filter_map(|level| level.iter().map(|&id| get_bytes(id)).max());
    levels.fold(get_bytes(roots.function), u64::saturating_add)
}

fn total(path: &[Frame]) -> u64 {
    path.iter().map(|frame| frame.bytes.saturating_mul(frame.repeat)).fold(0, u64::saturating_add)
}
