//! Folds recursion in a stream of frames, in constant memory.

use heapless::Vec;

/// Run-length encodes a stream of items: each run is a slice and its consecutive repeat count.
///
/// An item outside any cycle is passed to the sink alone, with a count of 1. No item is dropped or
/// reordered. The lookahead is `WINDOW` items, so cycles of up to `WINDOW / 2` items are found. An
/// item in a long cycle costs one comparison. The sink receives the items of a cycle's first
/// iteration.
///
/// ```
/// let mut runs = Vec::new();
/// let mut folder = stackmon::Folder::<char, _, 8>::new(|cycle: &[char], repeat_count| {
///     runs.push(format!("{}*{repeat_count}", String::from_iter(cycle)));
/// });
/// "xababababababm".chars().for_each(|frame| folder.push(frame));
/// folder.finish();
/// assert_eq!(runs, ["x*1", "ab*6", "m*1"]);
/// ```
pub struct Folder<T, S, const WINDOW: usize> {
    /// The items not yet passed to the sink. Inside a cycle: its first iteration, followed by the
    /// incomplete current one.
    pending: Vec<T, WINDOW>,
    cycle: Option<Cycle>,
    sink: S,
}

#[derive(Clone, Copy)]
struct Cycle {
    period: usize,
    iteration_count: u64,
}

impl<T: PartialEq, S: FnMut(&[T], u64), const WINDOW: usize> Folder<T, S, WINDOW> {
    /// Creates a folder that passes each run to `sink`.
    pub const fn new(sink: S) -> Self {
        const { assert!(WINDOW >= 2) };
        Self { pending: Vec::new(), cycle: None, sink }
    }

    /// Appends the next item.
    pub fn push(&mut self, item: T) {
        if let Some(cycle) = &mut self.cycle {
            let phase = self.pending.len() - cycle.period;
            if self.pending[phase] != item {
                self.close_cycle();
            } else if phase + 1 == cycle.period {
                cycle.iteration_count += 1;
                return self.pending.truncate(cycle.period);
            }
        }
        let pushed = self.pending.push(item);
        debug_assert!(pushed.is_ok(), "`pending` is never full between calls");
        if self.pending.is_full() {
            self.detect_cycle();
        }
    }

    /// Flushes the pending items to the sink.
    pub fn finish(&mut self) {
        while !self.pending.is_empty() {
            if self.cycle.is_some() { self.close_cycle() } else { self.detect_cycle() }
        }
    }

    /// Folds the start of `pending` with the cycle that covers the most items, so that `aab aab` is
    /// not split into `aa` and a remainder.
    fn detect_cycle(&mut self) {
        let items = self.pending.as_slice();
        let mut period = 1;
        let mut covered_count = 1;
        for candidate in 1..=items.len() / 2 {
            let match_count =
                items.iter().zip(&items[candidate..]).take_while(|(a, b)| a == b).count();
            if match_count >= candidate && candidate + match_count > covered_count {
                period = candidate;
                covered_count = candidate + match_count;
            }
        }
        let may_continue = covered_count == items.len();
        let iteration_count = covered_count / period;
        self.pending.drain(period..iteration_count * period);
        self.cycle = Some(Cycle { period, iteration_count: iteration_count as u64 });
        if !may_continue {
            self.close_cycle();
        }
    }

    fn close_cycle(&mut self) {
        if let Some(Cycle { period, iteration_count }) = self.cycle.take() {
            (self.sink)(&self.pending[..period], iteration_count);
            self.pending.drain(..period);
        }
    }
}
