//! What the kernel's fault handler found by itself, in a line.

use crate::backtrace::short_name;
use crate::util::text::Count;
use serde::Serialize;
use stackmon_binary::{Binary, Function};

/// The kernel's own rbp walk.
#[derive(Clone, Debug, Serialize)]
pub struct Walk {
    /// How many frames it passed.
    pub frames: u32,
    /// Those that it kept, with their names.
    pub summary: String,
    /// Why it has no more.
    pub stop: String,
}

impl Walk {
    pub(super) fn new(walk: &stackmon::Backtrace, binary: &Binary) -> Self {
        const MAX_NAMED_RUNS: usize = 6;
        let get_function = |frame: &stackmon::Frame| {
            let inside = frame.address - u64::from(frame.state == stackmon::FrameState::Calling);
            binary.function_at(inside).ok_or(frame.address)
        };
        // Each part is the functions of one iteration, with their count. A gap has no functions.
        let mut parts = Vec::<(Vec<_>, u32)>::new();
        let mut depth = 0;
        for run in walk.iter_runs().take(MAX_NAMED_RUNS) {
            let functions: Vec<_> = run.frames.iter().map(get_function).collect();
            if run.depth > depth {
                parts.push((Vec::new(), 1));
            }
            match parts.last_mut().filter(|(last, _)| *last == functions) {
                Some((_, repeat)) => *repeat += run.repeat_count,
                None => parts.push((functions, run.repeat_count)),
            }
            depth = run.get_end_depth();
        }
        if walk.depth() > depth {
            parts.push((Vec::new(), 1));
        }
        let format_part = |(functions, repeat): (Vec<Result<&Function, u64>>, u32)| {
            let names = functions.iter().map(|function| match function {
                Ok(function) => short_name(&function.name()),
                Err(address) => format!("{address:#x}"),
            });
            let names = match &names.collect::<Vec<_>>()[..] {
                [] => "…".to_owned(),
                [name] => name.clone(),
                names => format!("({})", names.join(" ← ")),
            };
            match repeat {
                1 => names,
                _ => format!("{names} ×{}", Count(repeat.into())),
            }
        };
        let parts: Vec<_> = parts.into_iter().map(format_part).collect();
        Self { frames: walk.depth(), summary: parts.join(" ← "), stop: walk.stop().to_string() }
    }
}
