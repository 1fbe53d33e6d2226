//! Frames from a report alone: unwind rules over its excerpt of the stack, then its rbp walk.

use super::frames::{Frames, Stacks};
use crate::backtrace::Gap;
use stackmon::{Frame, FrameState, Report, Stop, Width};
use stackmon_binary::Binary;
use stackmon_binary::unwind::FramePointer;
use std::collections::HashMap;

/// 128 MiB of the smallest frames. A record of a few bytes can claim any number.
const MAX_FRAMES: usize = 8 << 20;
const ADVICE: &str = "build with `-C force-frame-pointers=yes`, and mind that a RUSTFLAGS variable \
                      overrides .cargo/config.toml";

impl Stacks for Report {
    fn read(&self, address: u64, width: Width) -> Option<u64> {
        let word = self.excerpt.read_word(address & !7)?;
        match address % 8 {
            0 => Some(width.truncate(word)),
            // rsp need not be aligned.
            skew => {
                let next = self.excerpt.read_word((address | 7).checked_add(1)?)?;
                Some(width.truncate(word >> (8 * skew) | next << (64 - 8 * skew)))
            }
        }
    }

    fn is_at_top(&self, address: u64) -> bool {
        // A word that was not copied may be a return address into another stack.
        room_above(self, address)
            .is_some_and(|room| room == 0 || self.excerpt.read_word(address).is_some())
    }
}

/// How far `address` is below the top of the report's stack, if that is 16 bytes at most.
pub fn room_above(report: &Report, address: u64) -> Option<u64> {
    report.stack.as_ref()?.extent.high.checked_sub(address).filter(|&room| room <= 16)
}

impl Frames {
    pub fn from_record(binary: &Binary, report: &Report) -> Self {
        let mut found = Self::unwind(binary, &report.registers, report);
        if found.incomplete_because.is_some() {
            found.go_on_by_walk(binary, report);
        }
        found
    }

    /// Adds the frames of the kernel's walk, as far as the code bears them out.
    fn go_on_by_walk(&mut self, binary: &Binary, report: &Report) {
        let mut known = HashMap::new();
        let mut examine = |frame: &Frame| {
            let is_calling = frame.state == FrameState::Calling;
            *known.entry((frame.address, is_calling)).or_insert_with(|| {
                let is_real = !is_calling || binary.call_before(frame.address).is_some();
                (is_real, binary.frame_pointer_at(frame.address.wrapping_sub(is_calling.into())))
            })
        };
        let Some(&last) = self.frames.last() else { return };
        let top = last.rsp.wrapping_add(last.bytes.into());
        let (mut walk, mut previous) = (iter_walked_frames(report).peekable(), None::<Frame>);
        // Both must have come to the same frame.
        while let Some((_, frame)) = walk.next_if(|(_, frame)| {
            let is_caller =
                last.bytes > 0 && frame.rsp == top && frame.state == FrameState::Calling;
            !is_caller && previous.is_none_or(|it| (it.address, it.rsp) != (last.address, last.rsp))
        }) {
            previous = Some(frame);
        }
        let is_met = previous.is_some_and(|it| (it.address, it.rsp) == (last.address, last.rsp));
        let is_in_step = walk.peek().is_some_and(|(_, next)| next.rsp == top);
        let mut usage = if is_in_step { FramePointer::Kept } else { examine(&last).1 };
        if !is_met && walk.peek().is_none() {
            return self.lacks_frame_pointer(usage);
        }

        for (left_out, frame) in walk {
            if frame.state == FrameState::Calling && usage == FramePointer::Lost {
                return self.lacks_frame_pointer(usage);
            } else if left_out > 0 {
                self.gaps.push(Gap { before: self.frames.len(), frames: Some(left_out) });
            } else if frame.state == FrameState::Calling && usage == FramePointer::Callers {
                self.gaps.push(Gap { before: self.frames.len(), frames: None });
                // The walk counted the missing frames into this one.
                self.frames.last_mut().into_iter().for_each(|frame| frame.bytes = 0);
            }
            let is_real;
            (is_real, usage) = examine(&frame);
            if !is_real {
                self.incomplete_because = Some(format!("{:#x} follows no call", frame.address));
                return;
            } else if self.frames.len() == MAX_FRAMES {
                self.incomplete_because = Some("there are too many frames".to_owned());
                return;
            }
            self.frames.push(frame);
        }
        let stop = report.backtrace.stop();
        let is_all_kept = report.backtrace.iter_runs().last().map(|run| run.get_end_depth());
        self.incomplete_because = match stop {
            _ if is_all_kept != Some(report.backtrace.depth()) => {
                Some("the report had no room for more".to_owned())
            }
            Stop::UserMode => None,
            _ if self.frames.last().is_some_and(|last| is_entry(binary, last)) => None,
            _ if usage != FramePointer::Kept => return self.lacks_frame_pointer(usage),
            Stop::Null => None,
            stop => Some(stop.to_string()),
        };
    }

    fn lacks_frame_pointer(&mut self, usage: FramePointer) {
        let why = match usage {
            FramePointer::Kept => "the chain of frame pointers is broken further in".to_owned(),
            FramePointer::Callers | FramePointer::Lost => {
                format!("this function keeps no frame pointer; {ADVICE}")
            }
        };
        self.incomplete_because = Some(format!("the report holds no more stack, and {why}"));
    }
}

fn is_entry(binary: &Binary, frame: &Frame) -> bool {
    let function = binary.function_at(frame.address.wrapping_sub(1));
    function.is_some_and(|function| function.addresses.start == binary.entry())
}

/// Each frame of the walk, unfolded, with the number that were left out just before it.
fn iter_walked_frames(report: &Report) -> impl Iterator<Item = (u64, Frame)> {
    let mut next = 0;
    let runs = report.backtrace.iter_runs().flat_map(move |run| {
        let mut left_out =
            run.depth.saturating_sub(std::mem::replace(&mut next, run.get_end_depth())).into();
        let shifts = (0..run.repeat_count.into())
            .map(move |turn| run.get_iteration_bytes().wrapping_mul(turn));
        let turns = shifts.flat_map(move |shift| {
            run.frames.iter().map(move |it| Frame { rsp: it.rsp.wrapping_add(shift), ..*it })
        });
        turns
            .take(run.get_end_depth().saturating_sub(run.depth) as usize)
            .map(move |frame| (std::mem::take(&mut left_out), frame))
    });
    runs.take(2 * MAX_FRAMES)
}
