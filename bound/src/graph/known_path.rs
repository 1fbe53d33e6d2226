//! The deepest path of calls that are known to exist. It is a lower limit of the bound.
//!
//! Guessed edges are left out. In a cycle a path visits each function once, and then goes round as
//! often as the depths in the settings allow.

use super::cycles::Search;
use super::{Edge, Id, Node, Step};
use crate::settings::{Keyed, Rules};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;

/// In a larger component, the members share one order of visits, and no cycle is repeated.
const MAX_SEARCHED_MEMBERS: usize = 32;

pub(crate) struct KnownPaths<'a> {
    nodes: &'a [Node<'a>],
    rules: &'a Rules<'a>,
    component_of: Vec<usize>,
    totals: Vec<u64>,
    /// For each node, the edge that its path starts with. `None` if that ends in its own frame.
    first_edges: Vec<Option<Edge>>,
    /// For each member of a small cycle, its path within the component, and where that goes on.
    routes: FxHashMap<Id, Route>,
}

#[derive(Clone)]
struct Route {
    steps: Vec<Step>,
    next: Option<Id>,
}

/// The depth from a node, and the edge that leads there.
#[derive(Clone, Copy)]
struct Choice {
    bytes: u64,
    edge: Option<Edge>,
}

impl<'a> KnownPaths<'a> {
    pub fn new(nodes: &'a [Node<'a>], rules: &'a Rules<'a>) -> Self {
        let components = Search::without_guesses(nodes).components(&Vec::from_iter(0..nodes.len()));
        let mut paths = Self {
            nodes,
            rules,
            component_of: vec![usize::MAX; nodes.len()],
            totals: vec![0; nodes.len()],
            first_edges: vec![None; nodes.len()],
            routes: FxHashMap::default(),
        };
        for (index, members) in components.iter().enumerate() {
            members.iter().for_each(|&id| paths.component_of[id] = index);
            if paths.list_inner_edges(members[0]).next().is_none() {
                paths.record(members[0], paths.find_exit(members[0]));
            } else if members.len() > MAX_SEARCHED_MEMBERS {
                let choices = paths.choose_edges(&paths.order_by_distance(members));
                choices.into_iter().for_each(|(id, choice)| paths.record(id, choice));
            } else {
                let cycles =
                    Vec::from_iter(members.iter().filter_map(|&id| paths.find_limited_cycle(id)));
                for &id in members {
                    let route = paths.find_route(id, &cycles);
                    let rest = route.next.map_or(0, |next| paths.totals[next]);
                    paths.totals[id] = sum_steps(&route.steps).saturating_add(rest);
                    paths.routes.insert(id, route);
                }
            }
        }
        paths
    }

    pub fn get_bytes(&self, id: Id) -> u64 {
        self.totals[id]
    }

    /// The frames that add up to [`Self::get_bytes`], outermost first.
    pub fn get_path(&self, root: Id) -> Vec<Step> {
        let (mut steps, mut next) = (Vec::new(), Some(root));
        while let Some(id) = next {
            if let Some(route) = self.routes.get(&id) {
                steps.extend(&route.steps);
                next = route.next;
            } else {
                steps.push(self.make_step(id, self.first_edges[id]));
                next = self.first_edges[id].map(|edge| edge.to);
            }
        }
        steps
    }

    fn record(&mut self, id: Id, choice: Choice) {
        self.totals[id] = choice.bytes;
        self.first_edges[id] = choice.edge;
    }

    fn make_step(&self, id: Id, edge: Option<Edge>) -> Step {
        edge.map_or(Step::last(id, &self.nodes[id]), |edge| Step::along(id, &edge, 1))
    }

    fn list_inner_edges(&self, id: Id) -> impl Iterator<Item = Edge> {
        let edges = self.nodes[id].edges.iter().copied();
        edges.filter(move |edge| {
            !edge.is_guessed && self.component_of[edge.to] == self.component_of[id]
        })
    }

    /// The deepest way from `id` that takes no edge within its component.
    fn find_exit(&self, id: Id) -> Choice {
        let mut best = Choice { bytes: self.nodes[id].bytes, edge: None };
        for &edge in self.nodes[id].edges.iter().filter(|edge| !edge.is_guessed) {
            if self.component_of[edge.to] != self.component_of[id] {
                best.consider(edge, self.totals[edge.to]);
            }
        }
        best
    }

    /// The deepest way from each of `order`, over edges that lead to an earlier one.
    fn choose_edges(&self, order: &[Id]) -> FxHashMap<Id, Choice> {
        let mut choices = FxHashMap::<Id, Choice>::default();
        for &id in order {
            let mut best = self.find_exit(id);
            for edge in self.list_inner_edges(id) {
                if let Some(rest) = choices.get(&edge.to) {
                    best.consider(edge, rest.bytes);
                }
            }
            choices.insert(id, best);
        }
        choices
    }

    /// The members by their distance to the one with the deepest exit, so that each path gets there.
    fn order_by_distance(&self, members: &[Id]) -> Vec<Id> {
        let mut callers = FxHashMap::<Id, Vec<Id>>::default();
        // Sorted by kind, because ids depend on the entry.
        let mut sorted = members.to_vec();
        sorted.sort_by_key(|&id| self.nodes[id].kind);
        for &id in &sorted {
            self.list_inner_edges(id).for_each(|edge| callers.entry(edge.to).or_default().push(id));
        }
        let mut order =
            Vec::from_iter(sorted.into_iter().max_by_key(|&id| self.find_exit(id).bytes));
        let mut seen = rustc_hash::FxHashSet::from_iter(order.iter().copied());
        let mut index = 0;
        while let Some(id) = order.get(index) {
            let found = callers.remove(id).unwrap_or_default();
            order.extend(found.into_iter().filter(|&caller| seen.insert(caller)));
            index += 1;
        }
        order
    }

    fn add_postorder(&self, id: Id, seen: &mut Vec<Id>, order: &mut Vec<Id>) {
        seen.push(id);
        for edge in self.list_inner_edges(id) {
            if !seen.contains(&edge.to) {
                self.add_postorder(edge.to, seen, order);
            }
        }
        order.push(id);
    }

    fn find_route(&self, first: Id, cycles: &[Vec<Step>]) -> Route {
        let mut order = Vec::new();
        self.add_postorder(first, &mut Vec::new(), &mut order);
        let choices = self.choose_edges(&order);
        let mut route = Route { steps: Vec::new(), next: Some(first) };
        while let Some(id) = route.next
            && let Some(choice) = choices.get(&id)
        {
            route.steps.push(self.make_step(id, choice.edge));
            route.next = choice.edge.map(|edge| edge.to);
        }
        cycles.iter().for_each(|cycle| self.insert_cycle(&mut route.steps, cycle));
        route
    }

    fn get_depth(&self, id: Id) -> Option<Keyed<'a, u64>> {
        self.rules.depth(self.nodes[id].callee()?)
    }

    /// A shortest cycle through `start`, if the settings give that a depth.
    fn find_limited_cycle(&self, start: Id) -> Option<Vec<Step>> {
        self.get_depth(start)?;
        let (mut steps_to, mut queue) = (FxHashMap::default(), VecDeque::from([start]));
        while !steps_to.contains_key(&start) {
            let id = queue.pop_front()?;
            for edge in self.list_inner_edges(id) {
                if let Entry::Vacant(vacant) = steps_to.entry(edge.to) {
                    vacant.insert(Step::along(id, &edge, 1));
                    queue.push_back(edge.to);
                }
            }
        }
        let previous = |step: &Step| (step.node != start).then(|| steps_to[&step.node]);
        let mut cycle = Vec::from_iter(std::iter::successors(Some(steps_to[&start]), previous));
        cycle.reverse();
        Some(cycle).filter(|cycle| sum_steps(cycle) > 0)
    }

    /// Adds as many iterations of `cycle` to `path` as every depth on the cycle still allows.
    fn insert_cycle(&self, path: &mut Vec<Step>, cycle: &[Step]) {
        let count_calls = |steps: &[Step], key| {
            let counted =
                steps.iter().filter(|step| self.get_depth(step.node).is_some_and(|it| it.0 == key));
            counted.map(|step| step.repeat).fold(0, u64::saturating_add)
        };
        let depths = cycle.iter().filter_map(|step| self.get_depth(step.node));
        let allowed = depths.map(|(key, depth)| {
            depth.saturating_sub(count_calls(path, key)) / count_calls(cycle, key)
        });
        let meeting = path.iter().enumerate().find_map(|(index, step)| {
            Some((index, cycle.iter().position(|other| other.node == step.node)?))
        });
        if let (Some(repeat @ 1..), Some((index, offset))) = (allowed.min(), meeting) {
            let rotated = cycle[offset..].iter().chain(&cycle[..offset]);
            path.splice(index..index, rotated.map(|&step| Step { repeat, ..step }));
        }
    }
}

impl Choice {
    fn consider(&mut self, edge: Edge, bytes_below: u64) {
        let bytes = edge.bytes.saturating_add(bytes_below);
        // On a tie with its own frame, the call explains more.
        if bytes > self.bytes || bytes == self.bytes && self.edge.is_none() {
            *self = Self { bytes, edge: Some(edge) };
        }
    }
}

fn sum_steps(steps: &[Step]) -> u64 {
    steps.iter().map(|step| step.bytes.saturating_mul(step.repeat)).fold(0, u64::saturating_add)
}
