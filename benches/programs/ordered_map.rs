//! Counts formatted words in a `BTreeMap`.

use std::collections::BTreeMap;

fn play(mut seed: u32) -> usize {
    let mut counts = BTreeMap::new();
    for _ in 0..2000 {
        seed = seed.wrapping_mul(1664525).wrapping_add(1013904223);
        *counts.entry(format!("word {}", (seed >> 8) % 700)).or_insert(0) += 1;
    }
    counts.iter().map(|(word, count)| word.len() * count).sum()
}

fn main() {
    let rounds = std::env::args().nth(1).map_or(1, |rounds| rounds.parse().unwrap());
    println!("{}", (0..rounds).map(play).sum::<usize>());
}
