//! The two path searches against an exhaustive one, on small seeded graphs.

use super::{Deepest, Edge, Id, Kind, KnownPaths, Node, Plan, Step};
use crate::image::Image;
use crate::settings::{Callee, Rules};
use crate::tests::build_binary;
use fastrand::Rng;

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const GRAPH_COUNT: u64 = 1000;

fn generate_graph(random: &mut Rng) -> Vec<Node<'static>> {
    let generate_node = |name| {
        let bytes = random.u64(8..100);
        let edges = (0..random.usize(..3)).map(|_| Edge {
            to: random.usize(..NAMES.len()),
            bytes: random.u64(8..=bytes),
            site: None,
            is_guessed: random.u8(..4) == 0,
        });
        let (kind, edges) = (Kind::Callee(Callee::Import(name)), edges.collect());
        Node { kind, bytes, edges, gaps: Vec::new(), assumptions: Vec::new() }
    };
    NAMES.map(generate_node).into()
}

/// The deepest path from `id` that calls each node at most `calls_left` times.
fn search_all_paths(nodes: &[Node], id: Id, calls_left: &mut [u64], follows_guesses: bool) -> u64 {
    calls_left[id] -= 1;
    let mut deepest = nodes[id].bytes;
    for edge in nodes[id].edges.iter().filter(|edge| follows_guesses || !edge.is_guessed) {
        if calls_left[edge.to] > 0 {
            deepest = deepest
                .max(edge.bytes + search_all_paths(nodes, edge.to, calls_left, follows_guesses));
        }
    }
    calls_left[id] += 1;
    deepest
}

fn sum_steps(steps: &[Step]) -> u64 {
    steps.iter().map(|step| step.bytes * step.repeat).sum()
}

fn is_reachable(nodes: &[Node], from: Id, to: Id, max_edges: usize) -> bool {
    let mut known = nodes[from].edges.iter().filter(|edge| !edge.is_guessed);
    from == to || max_edges > 0 && known.any(|edge| is_reachable(nodes, edge.to, to, max_edges - 1))
}

#[test]
fn the_real_depth_lies_between_the_known_path_and_the_bound() {
    let binary = build_binary(&[0xc3]);
    let image = Image::new(&binary).unwrap();
    for seed in 0..GRAPH_COUNT {
        let random = &mut Rng::with_seed(seed);
        let nodes = generate_graph(random);
        let depths = NAMES.map(|name| (name, random.u64(1..4)));
        let rules = Rules::with_depths(&depths);
        let plan = Plan::new(&nodes, &image, &rules);
        let (deepest, known) = (Deepest::new(&nodes, &plan, None), KnownPaths::new(&nodes, &rules));
        for id in 0..nodes.len() {
            let search = |follows_guesses| {
                search_all_paths(&nodes, id, &mut depths.map(|it| it.1), follows_guesses)
            };
            assert!(known.get_bytes(id) <= search(false), "seed {seed}, node {id}");
            assert!(search(true) <= deepest.bytes(id), "seed {seed}, node {id}");
            assert_eq!(sum_steps(&known.get_path(id)), known.get_bytes(id), "seed {seed}");
            assert_eq!(sum_steps(&deepest.path(id)), deepest.bytes(id), "seed {seed}");
        }
    }
}

#[test]
fn the_known_path_covers_each_direct_callee_and_grows_with_a_depth() {
    for seed in 0..GRAPH_COUNT {
        let random = &mut Rng::with_seed(seed);
        let nodes = generate_graph(random);
        let (no_rules, one_rule) =
            (Rules::default(), Rules::with_depths(&[("a", random.u64(1..5))]));
        let (known, with_depth) =
            (KnownPaths::new(&nodes, &no_rules), KnownPaths::new(&nodes, &one_rule));
        for (id, node) in nodes.iter().enumerate() {
            assert!(known.get_bytes(id) <= with_depth.get_bytes(id), "seed {seed}, node {id}");
            for edge in node.edges.iter().filter(|edge| !edge.is_guessed) {
                let is_on_cycle = is_reachable(&nodes, edge.to, id, NAMES.len());
                let callee_bytes = if is_on_cycle {
                    nodes[edge.to].bytes
                } else {
                    edge.bytes + known.get_bytes(edge.to)
                };
                assert!(callee_bytes <= known.get_bytes(id), "seed {seed}, node {id}");
            }
        }
    }
}
