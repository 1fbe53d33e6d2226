//! Watchpoints. Accesses to a watched page take the slow path, which checks them here.

use crate::GuestMemory;
use crate::memory::{READS_WATCHED, WRITES_WATCHED};
use std::ops::Range;

/// Which accesses a watchpoint stops at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    /// Stores, including those of system calls and those that do not change the value.
    Write,
    /// Loads by instructions.
    Read,
    /// Loads and stores.
    Access,
}

/// An access to watched memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WatchHit {
    /// The address of the accessing instruction.
    pub instruction: u64,
    /// The address of the first watched byte that was accessed.
    pub address: u64,
    /// The kind of the watchpoint.
    pub watch: Watch,
}

#[derive(Default)]
pub(crate) struct Watchpoints {
    entries: Vec<(Range<u64>, Watch)>,
    pub hit: Option<WatchHit>,
}

impl Watchpoints {
    pub fn insert(&mut self, range: Range<u64>, watch: Watch, memory: &mut GuestMemory) {
        memory.update_pages(&range, 0, get_page_bits(watch));
        self.entries.push((range, watch));
    }

    pub fn remove(&mut self, range: Range<u64>, watch: Watch, memory: &mut GuestMemory) -> bool {
        let Some(index) = self.entries.iter().position(|other| *other == (range.clone(), watch))
        else {
            return false;
        };
        self.entries.remove(index);
        memory.update_pages(&range, get_page_bits(Watch::Access), 0);
        for (range, watch) in &self.entries {
            memory.update_pages(range, 0, get_page_bits(*watch));
        }
        true
    }

    /// Records an `access` ([`Watch::Read`] or [`Watch::Write`]) to `bytes` by the instruction at
    /// the address `instruction`. Returns whether the run must stop.
    pub fn check_hit(&mut self, instruction: u64, bytes: &Range<u64>, access: Watch) -> bool {
        self.hit = self.hit.or_else(|| {
            self.entries.iter().find_map(|&(ref range, watch)| {
                let address = range.start.max(bytes.start);
                (address < range.end.min(bytes.end) && [access, Watch::Access].contains(&watch))
                    .then_some(WatchHit { instruction, address, watch })
            })
        });
        self.hit.is_some()
    }
}

fn get_page_bits(watch: Watch) -> u8 {
    match watch {
        Watch::Write => WRITES_WATCHED,
        Watch::Read => READS_WATCHED,
        Watch::Access => READS_WATCHED | WRITES_WATCHED,
    }
}
