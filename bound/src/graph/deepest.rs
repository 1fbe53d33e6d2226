//! The longest path, with each recursion at its full depth.
//!
//! Within a component, a path is a series of turns, each from one counted node to the next, and then
//! a way out. Each group is charged its longest turn for each call that it may have live, but the
//! last. That is exact for one group, and an upper bound for several.

use super::cycles::{Component, Group};
use super::{Edge, Id, Node, Plan};

pub(crate) struct Deepest<'a> {
    nodes: &'a [Node<'a>],
    plan: &'a Plan,
    trial: Option<Trial<'a>>,
    totals: Vec<u64>,
    /// The deepest way that meets no further counted node of the component.
    ways_out: Vec<Way>,
    /// The longest way to the next counted node of the component.
    turns: Vec<Option<Way>>,
}

/// A depth to use for one cycle in place of the plan's.
#[derive(Clone, Copy)]
pub(crate) struct Trial<'a> {
    pub key: &'a str,
    pub depth: u64,
    /// The keys of the other groups that each iteration of the cycle passes through.
    pub passed_keys: &'a [&'a str],
}

#[derive(Clone, Copy, Default)]
struct Way {
    bytes: u64,
    /// `None` if it ends in this node's own frame.
    edge: Option<Edge>,
    /// For a turn, the counted node where it ends.
    end: Id,
}

/// One frame of a path.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub node: Id,
    pub bytes: u64,
    pub site: Option<u64>,
    pub repeat: u64,
    /// Whether the call that it makes is only one that cannot be ruled out.
    pub is_guessed: bool,
}

impl Step {
    pub fn along(node: Id, edge: &Edge, repeat: u64) -> Self {
        Self { node, bytes: edge.bytes, site: edge.site, repeat, is_guessed: edge.is_guessed }
    }

    /// The innermost frame.
    pub fn last(id: Id, node: &Node) -> Self {
        Self { node: id, bytes: node.bytes, site: None, repeat: 1, is_guessed: false }
    }
}

/// The turns that a path takes in a component, by their first node, and the node that it leaves from.
struct Rounds {
    turns: Vec<(Id, u64)>,
    last: Id,
}

/// A group's member with the longest turn, and the one with the deepest way out.
struct Leaders {
    turning: Id,
    leaving: Id,
}

impl<'a> Deepest<'a> {
    pub fn new(nodes: &'a [Node<'a>], plan: &'a Plan, trial: Option<Trial<'a>>) -> Self {
        let ways_out =
            nodes.iter().map(|node| Way { bytes: node.bytes, ..Way::default() }).collect();
        let mut all = Self {
            nodes,
            plan,
            trial,
            totals: vec![0; nodes.len()],
            ways_out,
            turns: vec![None; nodes.len()],
        };
        for component in &plan.components {
            for cluster in &component.clusters {
                while cluster.iter().rev().filter(|&&id| all.relax(id)).count() > 0
                    && cluster.len() > 1
                {}
            }
            let counted = component.groups.iter().flat_map(|group| &group.members);
            for &id in counted.clone() {
                all.relax(id);
            }
            let leaders = all.leaders(component);
            let rounds = all.rounds(component, &leaders, None);
            let inside = rounds.as_ref().map(|rounds| all.bytes_of(rounds));
            for (index, group) in component.groups.iter().enumerate() {
                let rest = all
                    .rounds(component, &leaders, Some(index))
                    .map(|rounds| all.bytes_of(&rounds));
                group.members.iter().for_each(|&id| all.add_up(id, |_| rest));
            }
            for &id in component.clusters.iter().flatten() {
                // While a depth is unknown, the path goes as far as it can without a second turn.
                all.add_up(id, |way_out| inside.or(Some(way_out)));
            }
        }
        all
    }

    /// Sets the total of `id`. `rest` gives what can follow its turn, from the way out at that turn's end.
    fn add_up(&mut self, id: Id, rest: impl Fn(u64) -> Option<u64>) {
        let turning = self.turns[id]
            .and_then(|turn| Some(rest(self.ways_out[turn.end].bytes)?.saturating_add(turn.bytes)));
        self.totals[id] = self.ways_out[id].bytes.max(turning.unwrap_or(0));
    }

    pub fn bytes(&self, id: Id) -> u64 {
        self.totals[id]
    }

    /// Lengthens the ways from `id` by what is known of its callees, and says whether any grew.
    fn relax(&mut self, id: Id) -> bool {
        let mut grew = false;
        for &edge in &self.nodes[id].edges {
            let (out, turn) = match self.plan.component_of[edge.to] == self.plan.component_of[id] {
                false => (Some((self.totals[edge.to], 0)), None),
                true if self.plan.is_counted[edge.to] => (None, Some((0, edge.to))),
                true => (
                    Some((self.ways_out[edge.to].bytes, 0)),
                    self.turns[edge.to].map(|turn| (turn.bytes, turn.end)),
                ),
            };
            let way = |(rest, end): (u64, Id)| Way {
                bytes: rest.saturating_add(edge.bytes),
                edge: Some(edge),
                end,
            };
            let old = self.ways_out[id];
            // On a tie with its own frame, the call explains more.
            let is_deeper = |new: &Way| {
                new.bytes > old.bytes
                    || new.bytes == old.bytes && old.edge.is_none() && edge.bytes > 0
            };
            if let Some(deeper) = out.map(way).filter(is_deeper) {
                (self.ways_out[id], grew) = (deeper, true);
            }
            if let Some(longer) =
                turn.map(way).filter(|new| self.turns[id].is_none_or(|old| new.bytes > old.bytes))
            {
                (self.turns[id], grew) = (Some(longer), true);
            }
        }
        grew
    }

    fn turn_bytes(&self, id: Id) -> u64 {
        self.turns[id].map_or(0, |turn| turn.bytes)
    }

    /// The member with the longest turn.
    pub fn longest(&self, group: &Group) -> Id {
        group.members.iter().copied().max_by_key(|&id| self.turn_bytes(id)).unwrap_or_default()
    }

    fn leaders(&self, component: &Component) -> Vec<Leaders> {
        let of = |group: &Group| {
            let leaving = group.members.iter().copied().max_by_key(|&id| self.ways_out[id].bytes);
            Leaders { turning: self.longest(group), leaving: leaving.unwrap_or_default() }
        };
        component.groups.iter().map(of).collect()
    }

    /// The most that can follow an arrival at a counted node, when one call of the group `used` is
    /// already live. `None` if a depth is unknown, or no further call is allowed.
    fn rounds(
        &self,
        component: &Component,
        leaders: &[Leaders],
        used: Option<usize>,
    ) -> Option<Rounds> {
        let mut turns = Vec::new();
        for (index, group) in component.groups.iter().enumerate() {
            let depth = match self.trial {
                Some(trial) if trial.key == group.key => trial.depth,
                Some(trial) if trial.passed_keys.contains(&&group.key[..]) => {
                    trial.depth.saturating_add(group.depth.unwrap_or(1))
                }
                Some(_) => group.depth.unwrap_or(1),
                None => group.depth?,
            };
            turns
                .push((leaders[index].turning, depth.saturating_sub((used == Some(index)).into())));
        }
        let allowed = leaders.iter().enumerate().filter(|&(index, _)| turns[index].1 > 0);
        let members = allowed.map(|(index, leaders)| (index, leaders.leaving));
        let (index, last) = members.max_by_key(|&(index, id)| {
            i128::from(self.ways_out[id].bytes) - i128::from(self.turn_bytes(turns[index].0))
        })?;
        turns[index].1 -= 1;
        Some(Rounds { turns, last })
    }

    fn bytes_of(&self, rounds: &Rounds) -> u64 {
        let turns =
            rounds.turns.iter().map(|&(id, count)| self.turn_bytes(id).saturating_mul(count));
        turns.fold(self.ways_out[rounds.last].bytes, u64::saturating_add)
    }

    /// The longest way from `start` to the next counted node, and that node.
    pub fn turn(&self, start: Id, repeat: u64) -> (Vec<Step>, Id) {
        let (mut steps, mut id) = (Vec::new(), start);
        while let Some(edge) = self.turns[id].and_then(|turn| turn.edge) {
            steps.push(Step::along(id, &edge, repeat));
            id = edge.to;
            if self.plan.is_counted[id] {
                break;
            }
        }
        (steps, id)
    }

    /// The frames that add up to [`Self::bytes`], outermost first.
    pub fn path(&self, root: Id) -> Vec<Step> {
        let (mut steps, mut id, mut component) = (Vec::new(), root, None);
        loop {
            let index = self.plan.component_of[id];
            if component.replace(index) != Some(index) && self.totals[id] > self.ways_out[id].bytes
            {
                let component = &self.plan.components[index];
                let used = component.groups.iter().position(|group| group.members.contains(&id));
                let end = self.turns[id].map_or(id, |turn| turn.end);
                let Rounds { mut turns, last } = self
                    .rounds(component, &self.leaders(component), used)
                    .unwrap_or(Rounds { turns: Vec::new(), last: end });
                match turns.iter().position(|&(start, _)| start == id) {
                    Some(same) => {
                        turns[same].1 += 1;
                        turns.swap(0, same);
                    }
                    None => turns.insert(0, (id, 1)),
                }
                for (start, count) in turns.into_iter().filter(|&(_, count)| count > 0) {
                    steps.extend(self.turn(start, count).0);
                }
                id = last;
            }
            let Some(edge) = self.ways_out[id].edge else {
                steps.push(Step::last(id, &self.nodes[id]));
                return steps;
            };
            steps.push(Step::along(id, &edge, 1));
            id = edge.to;
        }
    }
}
