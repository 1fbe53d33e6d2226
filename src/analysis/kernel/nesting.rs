//! Recognises a stack that was filled by nested interrupts or exceptions.

use super::frames::Frames;
use crate::backtrace::{Backtrace, short_name};
use crate::util::text::Count;
use stackmon::{Extent, Frame, FrameState};
use stackmon_binary::Binary;

/// Kernels nest a few interrupts on purpose.
const MIN_INTERRUPT_COUNT: usize = 8;

/// Advice for `stack`, if nested interrupts take at least half of it.
pub fn describe_nested_interrupts(binary: &Binary, all: &Frames, stack: Extent) -> Option<String> {
    let frames = &all.frames;
    let is_interrupted_on_stack = |&index: &usize| {
        frames[index].state == FrameState::Interrupted
            && (stack.low..=stack.high).contains(&frames[index].rsp)
    };
    let interrupted: Vec<_> = (1..frames.len()).filter(is_interrupted_on_stack).collect();
    let &outermost = interrupted.last()?;
    let nested_bytes = frames[outermost].rsp.saturating_sub(frames[interrupted[0]].rsp);
    if interrupted.len() < MIN_INTERRUPT_COUNT || nested_bytes < stack.get_byte_count() / 2 {
        return None;
    }

    // The outermost interrupt may have another handler than those that repeat.
    let get_function = |frame: &Frame| binary.function_at(frame.address.wrapping_sub(1));
    let handler_frame = frames[interrupted[interrupted.len() / 2] - 1];
    let handler = get_function(&handler_frame);
    let is_complete = all.gaps.is_empty() && all.incomplete_because.is_none();
    let mut advice = format!(
        "{}{} interrupts or exceptions are nested in the handler {}.\n  It is entered again before \
         it returns: it raises the exception itself, or enables interrupts.",
        if is_complete { "" } else { "At least " },
        Count(interrupted.len() as u64),
        handler.map_or(format!("at {:#x}", handler_frame.address), |it| short_name(&it.name())),
    );
    // If the first one came from user mode, the outermost frames are the handler's too.
    let outer_frames = &frames[outermost..];
    let is_handler = |frame: &Frame| {
        get_function(frame).map(|it| &it.addresses) == handler.map(|it| &it.addresses)
    };
    if is_complete && !outer_frames.iter().any(is_handler) {
        let first = Backtrace::new(binary, outer_frames.iter().take(32).copied());
        advice += &format!("\n  The first one came in {}.", first.describe_location());
    }
    Some(advice)
}
