//! Builds the next programs while the present one runs.

use super::{Elf, Program};
use anyhow::Result;
use std::collections::VecDeque;
use std::num::NonZero;
use std::thread;

/// Hands each item and its program to `consume`, in order. Only a few programs are held at once.
pub fn build_ahead<T: Sync>(
    items: &[T],
    build: impl Fn(&T) -> Result<Elf> + Sync,
    mut consume: impl FnMut(&T, Result<Program>) -> Result<()>,
) -> Result<()> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        let mut builds = items.iter().map(|item| scope.spawn(|| build(item)));
        let mut started: VecDeque<_> = builds.by_ref().take(cores).collect();
        items.iter().try_for_each(|item| {
            let elf = started.pop_front().expect("one is started for each item").join();
            started.extend(builds.next());
            let elf = elf.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            consume(item, elf.and_then(Elf::into_program))
        })
    })
}
