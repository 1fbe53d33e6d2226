//! Finds recursion, and the few functions through which all of it passes.

use super::{Id, Node, Step};
use crate::image::Image;
use crate::settings::{Rules, matches_pattern};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, VecDeque};

/// After this many rounds of picking single functions, one limit is asked for all the rest.
const MAX_ROUNDS: usize = 12;

/// Rust's panics and formatting pass through these, so that the same few lines suit every program.
const RUST_KEYS: [&str; 4] =
    ["core::panicking::panic*_fmt", "core::fmt::write", "*::fmt", "*PadAdapter*::write_*"];

/// The graph's nodes in the order in which to add them up: callees first.
pub(crate) struct Plan {
    pub components: Vec<Component>,
    /// For each node, the index of its component.
    pub component_of: Vec<usize>,
    /// For each node, whether it is in a group.
    pub is_counted: Vec<bool>,
}

/// Nodes that can all reach each other.
pub(crate) struct Component {
    /// Every cycle that takes stack passes through one of these.
    pub groups: Vec<Group>,
    /// The other nodes, callees first. Those of one cluster only jump to each other.
    pub clusters: Vec<Vec<Id>>,
}

/// Nodes whose live calls are counted together.
pub(crate) struct Group {
    /// The key in the settings that sets their depth, or would.
    pub key: String,
    pub depth: Option<u64>,
    pub members: Vec<Id>,
}

impl Plan {
    pub fn new(nodes: &[Node], image: &Image, rules: &Rules) -> Self {
        let mut search = Search::new(nodes);
        let mut plan = Self {
            components: Vec::new(),
            component_of: vec![0; nodes.len()],
            is_counted: vec![false; nodes.len()],
        };
        for members in search.components(&Vec::from_iter(0..nodes.len())) {
            members.iter().for_each(|&id| plan.component_of[id] = plan.components.len());
            let component = match takes_stack(nodes, &members) {
                true => Component::cut(members, &mut search, image, rules),
                false => Component { groups: Vec::new(), clusters: vec![members] },
            };
            component
                .groups
                .iter()
                .flat_map(|group| &group.members)
                .for_each(|&id| plan.is_counted[id] = true);
            plan.components.push(component);
        }
        plan
    }

    /// A way with few steps from `start` back to it, that takes stack.
    pub fn short_cycle(&self, nodes: &[Node], start: Id) -> Vec<Step> {
        let mut came_from = FxHashMap::default();
        let mut queue = VecDeque::from([(start, false)]);
        while let Some(at @ (id, has_taken)) = queue.pop_front().filter(|&at| at != (start, true)) {
            for edge in nodes[id]
                .edges
                .iter()
                .filter(|edge| self.component_of[edge.to] == self.component_of[id])
            {
                let next = (edge.to, has_taken || edge.bytes > 0);
                if next != (start, false) && !came_from.contains_key(&next) {
                    came_from.insert(next, (at, Step::along(id, edge, 1)));
                    queue.push_back(next);
                }
            }
        }
        let back =
            std::iter::successors(came_from.get(&(start, true)), |(at, _)| came_from.get(at));
        let mut steps: Vec<_> = back.map(|&(_, step)| step).collect();
        steps.reverse();
        steps
    }
}

impl Component {
    fn cut(mut rest: Vec<Id>, search: &mut Search, image: &Image, rules: &Rules) -> Self {
        let nodes = search.nodes;
        let mut groups = BTreeMap::<_, Vec<Id>>::new();
        rest.retain(|&id| {
            let rule = nodes[id].callee().and_then(|callee| rules.depth(callee));
            rule.map(|(key, depth)| {
                // gcc splits `f.part.0` off `f`. One call in the source then has a frame of each.
                let is_part = nodes[id]
                    .function()
                    .is_some_and(|start| image.symbol(start).contains(".part."));
                groups.entry((key.to_owned(), Some(depth), is_part)).or_default().push(id)
            })
            .is_none()
        });
        for round in 0.. {
            let clusters = search.components(&rest);
            let cyclic = clusters.iter().filter(|cluster| takes_stack(nodes, cluster));
            let picked: Vec<_> = cyclic.map(|cluster| pick(nodes, cluster, image, round)).collect();
            if picked.is_empty() {
                let groups = groups.into_iter().map(|((key, depth, _), members)| Group {
                    key,
                    depth,
                    members,
                });
                return Self { groups: groups.collect(), clusters };
            }
            let gone: FxHashSet<_> =
                picked.iter().flat_map(|(_, members)| members.iter().copied()).collect();
            rest.retain(|id| !gone.contains(id));
            picked.into_iter().for_each(|(key, members)| {
                groups.entry((key, None, false)).or_default().extend(members)
            });
        }
        unreachable!("each round takes out a node")
    }
}

/// Whether some cycle among `members`, which all reach each other, is more than tail calls.
fn takes_stack(nodes: &[Node], members: &[Id]) -> bool {
    let mut edges = members.iter().flat_map(|&id| &nodes[id].edges);
    edges.any(|edge| edge.bytes > 0 && members.binary_search(&edge.to).is_ok())
}

/// The nodes of `cluster` that are best given a depth, and the key that names them.
fn pick(nodes: &[Node], cluster: &[Id], image: &Image, round: usize) -> (String, Vec<Id>) {
    let those = |accepts: &dyn Fn(&Node) -> bool| {
        Vec::from_iter(cluster.iter().copied().filter(|&id| accepts(&nodes[id])))
    };
    if round >= MAX_ROUNDS {
        return ("*".to_owned(), those(&|node| node.callee().is_some()));
    }
    for key in RUST_KEYS {
        let is_rust =
            |start| ["fmt", "4core"].iter().any(|part| image.symbol(start).contains(part));
        let is_named = |start| is_rust(start) && matches_pattern(key, &image.name(start));
        let members = those(&|node| node.function().is_some_and(is_named));
        if !members.is_empty() {
            return (key.to_owned(), members);
        }
    }

    let positions: FxHashMap<Id, usize> = cluster.iter().copied().zip(0..).collect();
    let mut degrees = vec![(0u64, 0u64); cluster.len()];
    for (from, &id) in cluster.iter().enumerate() {
        let mut targets: Vec<_> =
            nodes[id].edges.iter().filter_map(|edge| positions.get(&edge.to).copied()).collect();
        targets.sort_unstable();
        targets.dedup();
        degrees[from].1 = targets.len() as u64;
        targets.into_iter().for_each(|to| degrees[to].0 += 1);
    }
    let candidates = cluster.iter().zip(degrees).filter(|&(&id, _)| nodes[id].callee().is_some());
    let busiest = candidates.rev().max_by_key(|(_, (into, out))| into * out).map(|(id, _)| id);
    let callee =
        busiest.and_then(|&id| nodes[id].callee()).expect("only a callee's edges take stack");
    (callee.name(image), those(&|node| node.callee() == Some(callee)))
}

/// Tarjan's search for strongly connected components, without recursion.
pub(super) struct Search<'a> {
    follows_guesses: bool,
    nodes: &'a [Node<'a>],
    /// For each node: [`Self::NEW`], [`Self::DONE`], or the earliest open node that it reaches.
    earliest: Vec<usize>,
}

impl<'a> Search<'a> {
    const NEW: usize = 0;
    const DONE: usize = usize::MAX;

    fn new(nodes: &'a [Node<'a>]) -> Self {
        Self { nodes, earliest: vec![Self::DONE; nodes.len()], follows_guesses: true }
    }

    pub fn without_guesses(nodes: &'a [Node<'a>]) -> Self {
        Self { follows_guesses: false, ..Self::new(nodes) }
    }

    /// The components of the graph that `among` make alone, callees first, each sorted.
    pub fn components(&mut self, among: &[Id]) -> Vec<Vec<Id>> {
        among.iter().for_each(|&id| self.earliest[id] = Self::NEW);
        let (mut components, mut open, mut path) = (Vec::new(), Vec::new(), Vec::new());
        for &root in among {
            let mut entering = Some(root).filter(|&root| self.earliest[root] == Self::NEW);
            while entering.is_some() || !path.is_empty() {
                if let Some(id) = entering.take() {
                    open.push(id);
                    self.earliest[id] = open.len();
                    path.push((id, open.len(), self.nodes[id].edges.iter().peekable()));
                }
                let Some((id, position, edges)) = path.last_mut() else { break };
                while edges.next_if(|edge| edge.is_guessed && !self.follows_guesses).is_some() {}
                match edges.peek().map(|edge| edge.to) {
                    Some(to) if self.earliest[to] == Self::NEW => entering = Some(to),
                    Some(to) => {
                        self.earliest[*id] = self.earliest[*id].min(self.earliest[to]);
                        edges.next();
                    }
                    None => {
                        if self.earliest[*id] == *position {
                            let mut component = open.split_off(*position - 1);
                            component.iter().for_each(|&member| self.earliest[member] = Self::DONE);
                            component.sort_unstable();
                            components.push(component);
                        }
                        path.pop();
                    }
                }
            }
        }
        components
    }
}
