//! Finds writes that began in an array and went on past its end.

use super::slot_map::Array;
use super::view::View;
use super::write_history::{WriteHistory, WriteRecord};
use super::{Slot, extend_range};
use stackmon_binary::variables::FrameView;
use std::ops::Range;

/// Above this count, the oldest overrun is forgotten.
const MAX_OVERRUNS: usize = 64;
/// An overrun is followed across at most this many bytes that were written again after it.
const MAX_GAP_BYTES: u64 = 64;
/// How many bytes of one slot are searched for a write of an overrun.
const MAX_SEARCHED_BYTES: usize = 4096;

/// The overruns found so far. Each outlives its array's frame, since it may reach the callers'.
#[derive(Default)]
pub struct Overruns {
    all: Vec<Overrun>,
    /// Covers the addresses that were added since the last [`Self::take_changed`].
    changed: Range<u64>,
}

struct Overrun {
    array_name: String,
    /// From the array's end.
    addresses: Range<u64>,
    /// The write to the array's last byte.
    boundary_write: WriteRecord,
    /// The time of the write to the last of `addresses`.
    last_time: u32,
    element_bytes: u64,
    /// The steps between a loop's writes to two elements. 0 for a library call.
    steps_per_element: u32,
}

/// The C library's functions whose writes are known to be one run of bytes, or a few.
enum Copier {
    Block,
    Text,
    Fields,
}

impl Copier {
    fn from_name(function: &str) -> Option<Self> {
        let has = |parts: &[&str]| parts.iter().any(|part| function.contains(part));
        Some(match function {
            _ if has(&["::"]) => return None,
            _ if has(&["memcpy", "mempcpy", "memmove", "memset"]) || function.ends_with("read") => {
                Self::Block
            }
            _ if has(&["cpy", "cat", "gets", "printf"]) => Self::Text,
            _ if has(&["scanf"]) => Self::Fields,
            _ => return None,
        })
    }
}

impl Overruns {
    /// Records the overruns of `arrays`, which are in the frame `view`.
    pub fn detect(&mut self, view: &View, arrays: &mut [Array]) {
        // An overrun also passes through the arrays above its own.
        arrays.sort_by_key(|array| array.end);
        for array in arrays {
            if self.find_array_name(&view.trace.write_history, array.end).is_none()
                && let Some(overrun) = Overrun::detect(view, array)
            {
                extend_range(&mut self.changed, &overrun.addresses);
                self.all.retain(|other| other.addresses.start != overrun.addresses.start);
                if self.all.len() == MAX_OVERRUNS {
                    self.all.remove(0);
                }
                self.all.push(overrun);
            }
        }
    }

    /// Follows each overrun through the bytes that it has written since it was detected.
    pub fn extend(&mut self, write_history: &WriteHistory) {
        for overrun in &mut self.all {
            let old_end = overrun.addresses.end;
            overrun.extend(write_history);
            if overrun.addresses.end > old_end {
                extend_range(&mut self.changed, &(old_end..overrun.addresses.end));
            }
        }
    }

    pub fn take_changed(&mut self) -> Range<u64> {
        std::mem::take(&mut self.changed)
    }

    /// The array whose overrun made the last write to the byte at `address`.
    pub fn find_array_name(&self, write_history: &WriteHistory, address: u64) -> Option<&str> {
        let overrun =
            self.all.iter().find(|overrun| overrun.has_written(write_history, address))?;
        Some(&overrun.array_name)
    }

    /// Sets `overrun_of` in each of `slots` that still holds a byte from an overrun.
    pub fn mark_slots(&self, write_history: &WriteHistory, slots: &mut [Slot]) {
        for overrun in &self.all {
            for slot in slots.iter_mut().filter(|slot| slot.overrun_of.is_none()) {
                let Range { start, end } = slot.get_address_range();
                let shared = start.max(overrun.addresses.start)..end.min(overrun.addresses.end);
                if shared.take(MAX_SEARCHED_BYTES).any(|at| overrun.has_written(write_history, at))
                {
                    slot.overrun_of = Some(overrun.array_name.clone());
                }
            }
        }
    }
}

impl Overrun {
    fn detect(view: &View, array: &Array) -> Option<Self> {
        let last = view.get_write(array.end - 1)?;
        let next = view.get_write(array.end)?;
        if last.origin != next.origin {
            return None;
        }
        // Copying, clearing or looping over a whole struct also runs through its arrays, so those
        // writes count only once they pass the variable's end.
        let mut legal_end = array.variable_end;
        let mut steps_per_element = 0;
        if let Some(called) = &view.get_writer(next).library_call {
            let is_overrun = match Copier::from_name(called)? {
                Copier::Block => true,
                Copier::Text => {
                    legal_end = array.end;
                    is_unterminated(view, array)
                }
                // One call may fill an array and then, rightly, its neighbour.
                Copier::Fields => {
                    legal_end = array.end;
                    let is_one_field =
                        last.instruction == next.instruction || is_zero(view, array.end);
                    is_unterminated(view, array) && is_one_field
                }
            };
            if !is_overrun || next.time != last.time {
                return None;
            }
        } else {
            // One loop keeps its period across the end. Two calls of one helper for two arrays do not.
            let before = view.get_write(array.end - 1 - array.element_bytes)?;
            steps_per_element = last.time.checked_sub(before.time).filter(|&steps| steps > 1)?;
            if before.origin != last.origin
                || next.time.checked_sub(last.time) != Some(steps_per_element)
            {
                return None;
            }
        }
        let mut overrun = Self {
            array_name: array.name.clone(),
            addresses: array.end..legal_end,
            boundary_write: last,
            last_time: next.time,
            element_bytes: array.element_bytes,
            steps_per_element,
        };
        overrun.extend(&view.trace.write_history);
        (overrun.addresses.end > legal_end).then_some(overrun)
    }

    fn extend(&mut self, write_history: &WriteHistory) {
        loop {
            let end = self.addresses.end;
            let mut newer_writes = (end..=end + MAX_GAP_BYTES)
                .map_while(|address| Some((address, write_history.get(address, self.last_time)?)));
            let next_write = newer_writes.find(|&(address, mark)| {
                let element_count = (address - self.addresses.start) / self.element_bytes + 1;
                let expected_time = u64::from(self.boundary_write.time)
                    + element_count * u64::from(self.steps_per_element);
                let is_adjacent_in_loop = address == end && self.steps_per_element > 0;
                mark.origin == self.boundary_write.origin
                    && (is_adjacent_in_loop || u64::from(mark.time) == expected_time)
            });
            let Some((address, mark)) = next_write else { return };
            self.addresses.end = address + 1;
            self.last_time = mark.time;
        }
    }

    fn has_written(&self, write_history: &WriteHistory, address: u64) -> bool {
        self.addresses.contains(&address)
            && write_history.get(address, self.boundary_write.time).is_some_and(|mark| {
                mark.origin == self.boundary_write.origin && mark.time <= self.last_time
            })
    }
}

fn is_unterminated(view: &View, array: &Array) -> bool {
    array.element_bytes == 1 && !is_zero(view, array.end - 1)
}

fn is_zero(view: &View, address: u64) -> bool {
    view.read(address..address + 1).is_some_and(|bytes| bytes == [0])
}
