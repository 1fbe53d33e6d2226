//! One function at a time: follows rsp along every path, to find the frame's size and its calls.
//!
//! This is abstract interpretation. It trusts the ABI for the registers that a call preserves, and
//! that no write strays onto a return address or a compiler's spill slot. It reads no debug
//! information. It uses CFI to rule out jump targets, and where rsp comes out in conflict.

mod calls;
mod completeness;
mod join;
mod jumps;
mod operands;
mod parts;
mod recursive_exit;
mod state;
mod step;
mod summary;
mod tables;
#[cfg(test)]
mod tests;
mod value;
mod walk;

pub(crate) use calls::{argument_bits, argument_positions, is_vsyscall};
pub(crate) use operands::number as register_number;
pub(crate) use step::writes;
pub(crate) use summary::{
    Array, Call, Exit, Interruption, PAGE_BYTES, Passed, Summary, Target, Trouble, Usage,
};
pub(crate) use value::Owner;

use crate::image::Image;
use crate::pointers::Mentions;
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::rc::Rc;
use walk::Walk;

/// The summaries of the functions that have been asked for, and of all that those call.
pub(crate) struct Frames<'a> {
    image: &'a Image<'a>,
    mentions: &'a Mentions<'a>,
    known: Known,
    /// Instructions left to interpret, so that a damaged file cannot take for ever.
    fuel: u64,
}

type Known = FxHashMap<u64, Progress>;

enum Progress {
    /// It waits for its callees. If one of them calls it in turn, this says how it returns.
    Paused(OnceCell<Option<Exit>>),
    Done(Rc<Summary>),
}

impl<'a> Frames<'a> {
    pub fn new(image: &'a Image<'a>, mentions: &'a Mentions<'a>) -> Self {
        Self { image, mentions, known: Known::default(), fuel: 2_000_000 + 20 * image.code_bytes() }
    }

    pub fn summary(&mut self, start: u64) -> Rc<Summary> {
        // A walk pauses at a call until its callee is known. Chains of calls can be too long to recurse.
        let (mut paused, mut wanted) = (Vec::new(), Some(start));
        loop {
            if let Some(Progress::Done(summary)) = self.known.get(&start) {
                return summary.clone();
            }
            if let Some(callee) = wanted {
                self.known.insert(callee, Progress::Paused(OnceCell::new()));
                paused.push(Walk::new(self.image, self.mentions, callee));
            }
            let walk = paused.last_mut().expect("the walk of `start` is the last to end");
            wanted = walk.run(&self.known, &mut self.fuel).err().map(|needed| needed.0);
            if let Some(walk) = paused.pop_if(|_| wanted.is_none()) {
                self.known.insert(walk.start, Progress::Done(Rc::new(walk.finish())));
            }
        }
    }
}
