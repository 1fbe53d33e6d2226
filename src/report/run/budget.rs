//! The verdict of `run --budget`.

use super::Report;
use crate::analysis::run::Outcome;
use crate::backtrace::short_name;
use crate::util::size::Size;
use crate::util::style::{Style, styled};
use serde::Serialize;
use std::fmt::{self, Display};

/// A limit, compared with one run. The fields are the JSON under `budget`.
#[derive(Serialize)]
pub struct Budget {
    bytes: u64,
    /// Whether the run stayed within `bytes`, and proves it.
    pub within: bool,
    /// What was compared with `bytes`.
    peak_bytes: Option<u64>,
    /// Why a peak within `bytes` proves nothing.
    untested_because: Option<String>,
    /// What `peak_bytes` is the peak of.
    #[serde(skip)]
    subject: String,
    #[serde(skip)]
    may_miss_inlined_calls: bool,
}

impl Budget {
    /// Compares `bytes` with the peak of the entry in `report`, or of a deeper call outside `main`.
    /// Without an entry, it takes the peak of the whole program.
    pub fn new(Size(bytes): Size, report: &Report) -> Self {
        let (mut subject, mut peak_bytes) = match &report.entry {
            Some(entry) => (short_name(&entry.function), entry.peak_bytes),
            None => ("the program".to_owned(), report.peak_bytes),
        };
        let mut inlined_into = report.entry.as_ref().and_then(|it| it.inlined_into.as_deref());
        // The peak of the whole program covers an inlined call too.
        let is_program_within = report.peak_bytes <= Some(bytes);
        if is_program_within && inlined_into.take().is_some() {
            subject = format!("the whole program, into which {subject} was inlined,");
            peak_bytes = report.peak_bytes;
        }
        let untested_because = find_doubt(report, &subject, peak_bytes, inlined_into);
        if let Some(call) = &report.deepest_call_outside_main
            && Some(call.peak_bytes) > peak_bytes
        {
            subject = format!("{}, which runs outside main,", short_name(&call.function));
            peak_bytes = Some(call.peak_bytes);
        }
        let is_exceeded = peak_bytes > Some(bytes);
        Self {
            bytes,
            within: !is_exceeded && untested_because.is_none(),
            peak_bytes,
            untested_because: if is_exceeded { None } else { untested_because },
            subject,
            may_miss_inlined_calls: !is_program_within
                && report.entry.as_ref().is_some_and(|entry| !entry.has_debug_info),
        }
    }
}

/// Why `subject` may take more than `peak_bytes` on Linux with the same input.
fn find_doubt(
    report: &Report,
    subject: &str,
    peak_bytes: Option<u64>,
    inlined_into: Option<&str>,
) -> Option<String> {
    Some(if report.has_switched_stacks() {
        format!("{subject} cannot be measured in a program that switches stacks")
    } else if !report.unserved.is_empty() {
        format!(
            "{subject} may take another path on Linux, since these system calls failed here: {}",
            report.unserved.format_list()
        )
    } else if let Some(caller) = inlined_into {
        format!(
            "a call to {subject} was inlined into {}, where it has no frame of its own; mark it \
             noinline, or give that caller as --entry",
            short_name(caller)
        )
    } else if peak_bytes.is_none() {
        format!("{subject} was never called")
    } else if report.outcome != Outcome::Exit {
        format!("{subject} may need more, since the run was cut short")
    } else {
        return None;
    })
}

impl Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(reason) = &self.untested_because {
            return write!(f, "{} {reason}", styled(Style::Bad, "budget not tested:"));
        }
        let label = if self.within {
            styled(Style::Good, "within budget:")
        } else {
            styled(Style::Bad, "over budget:")
        };
        let (subject, peak) = (&self.subject, Size(self.peak_bytes.unwrap_or_default()));
        write!(f, "{label} {subject} took {peak} in this run, and may take {}", Size(self.bytes))?;
        if self.within && self.may_miss_inlined_calls {
            write!(
                f,
                "\n  warning: {subject} has no debug information, so calls that were inlined cannot \
                 be found; build with -g"
            )?;
        }
        Ok(())
    }
}
