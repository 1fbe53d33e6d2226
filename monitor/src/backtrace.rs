//! A backtrace of any depth, stored in a fixed number of frames.

use crate::{Folder, Frame, Memory, Registers, Stop, Width, walk};
use heapless::Vec;
use serde::{Deserialize, Serialize};

const MAX_FRAMES: usize = 40;
/// A run that starts within this many innermost frames is never evicted.
const INNERMOST_FRAMES: usize = 12;
const MAX_CYCLE_FRAMES: usize = 12;

/// The frames of an rbp walk, with recursion folded.
///
/// If the frames exceed the capacity of 40, it stores the innermost frames, the largest recursion
/// and the outermost frames. Omitted frames show as a gap in [`FrameRun::depth`]. Cycles of up to
/// 12 frames are folded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backtrace {
    frames: Vec<Frame, MAX_FRAMES>,
    headers: Vec<RunHeader, MAX_FRAMES>,
    depth: u32,
    stop: Stop,
}

/// A sequence of frames that occurs `repeat_count` times consecutively.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct FrameRun<'a> {
    /// The number of frames between the innermost frame and this run.
    pub depth: u32,
    /// The innermost iteration. The other iterations have the same addresses and sizes.
    pub frames: &'a [Frame],
    /// 1 for a frame outside any recursion.
    pub repeat_count: u32,
}

/// The stored form of a [`FrameRun`], without its frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RunHeader {
    depth: u32,
    cycle_length: u8,
    repeat_count: u32,
}

/// Compares frames without `rsp`, so that the iterations of a recursion are equal.
struct RecursionKey(Frame);

impl PartialEq for RecursionKey {
    fn eq(&self, Self(other): &Self) -> bool {
        Frame { rsp: other.rsp, ..self.0 } == *other
    }
}

impl Backtrace {
    pub(crate) const fn new_empty() -> Self {
        Self { frames: Vec::new(), headers: Vec::new(), depth: 0, stop: Stop::Null }
    }

    /// Walks the frame pointers from `registers` and folds the frames.
    pub fn new(registers: &Registers, width: Width, memory: &impl Memory) -> Self {
        let mut backtrace = Self::new_empty();
        backtrace.capture_frames(registers, width, memory);
        backtrace
    }

    /// Fills `self` in place, because a copy would use about 1.5 KiB of kernel stack.
    pub(crate) fn capture_frames(
        &mut self,
        registers: &Registers,
        width: Width,
        memory: &impl Memory,
    ) {
        // The frame count of the largest run so far. A recursion has at least two frames.
        let mut largest_run_frames = 2;
        let sink = |iteration: &[RecursionKey], repeat_count| {
            self.append_run(iteration, repeat_count as u32, &mut largest_run_frames)
        };
        let mut folder = Folder::<_, _, { 2 * MAX_CYCLE_FRAMES }>::new(sink);
        let stop = walk(registers, width, memory, |frame| folder.push(RecursionKey(frame)));
        folder.finish();
        drop(folder);
        self.stop = stop;
    }

    /// The stored runs, innermost first.
    pub fn iter_runs(&self) -> impl Iterator<Item = FrameRun<'_>> {
        let mut rest = self.frames.as_slice();
        self.headers.iter().map_while(move |&RunHeader { depth, cycle_length, repeat_count }| {
            let frames = rest.split_off(..usize::from(cycle_length))?;
            Some(FrameRun { depth, frames, repeat_count })
        })
    }

    /// The number of frames that the walk visited, including those that are not stored.
    pub const fn depth(&self) -> u32 {
        self.depth
    }

    /// Why the walk ended.
    pub const fn stop(&self) -> Stop {
        self.stop
    }

    fn append_run(
        &mut self,
        iteration: &[RecursionKey],
        repeat_count: u32,
        largest_run_frames: &mut u32,
    ) {
        let header =
            RunHeader { depth: self.depth, cycle_length: iteration.len() as u8, repeat_count };
        *largest_run_frames = header.get_frame_count().max(*largest_run_frames);
        self.depth = self.depth.saturating_add(header.get_frame_count());
        while self.frames.len() + iteration.len() > MAX_FRAMES {
            if !self.evict_run(*largest_run_frames) {
                return;
            }
        }
        // The loop made space for the frames, and there are never more headers than frames.
        _ = self.headers.push(header);
        for RecursionKey(frame) in iteration {
            _ = self.frames.push(*frame);
        }
    }

    /// Removes the first run that is neither among the innermost frames nor the largest recursion.
    /// Returns false if there is none.
    fn evict_run(&mut self, largest_run_frames: u32) -> bool {
        let mut start = 0;
        let mut has_skipped_largest = false;
        for (index, header) in self.headers.iter().enumerate() {
            let end = start + usize::from(header.cycle_length);
            if header.get_frame_count() == largest_run_frames && !has_skipped_largest {
                has_skipped_largest = true;
            } else if start >= INNERMOST_FRAMES {
                self.frames.drain(start..end);
                self.headers.remove(index);
                return true;
            }
            start = end;
        }
        false
    }
}

impl RunHeader {
    fn get_frame_count(self) -> u32 {
        self.repeat_count.saturating_mul(self.cycle_length.into())
    }
}

impl FrameRun<'_> {
    /// The depth of the first frame after this run.
    pub const fn get_end_depth(&self) -> u32 {
        self.depth.saturating_add(self.repeat_count.saturating_mul(self.frames.len() as u32))
    }

    /// The stack bytes that one iteration uses.
    pub fn get_iteration_bytes(&self) -> u64 {
        self.frames.iter().map(|frame| u64::from(frame.bytes)).sum()
    }
}
