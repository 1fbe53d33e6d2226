//! Formats reports as plain ASCII with raw addresses, for a serial line without a host that
//! symbolizes them.

use crate::{Backtrace, CaughtException, Cause, Diagnosis, Frame, FrameState, Report, Usage};
use core::fmt::{Display, Formatter, Result};

impl Report {
    fn write_headline(&self, f: &mut Formatter<'_>) -> Result {
        let name = self.stack.as_ref().map_or("", |stack| &stack.name);
        match self.cause {
            Cause::Request => f.write_str("backtrace"),
            Cause::Panic => f.write_str("backtrace of the panic"),
            Cause::Canary => write!(f, "stack overflow: stack \"{name}\" overwrote its canary"),
            Cause::Fault(caught) => match caught.diagnosis {
                Diagnosis::Overflow => {
                    write!(f, "stack overflow: stack \"{name}\" ran into its guard page")
                }
                Diagnosis::StrayAccess => write!(
                    f,
                    "fault: an invalid pointer accessed the guard page of stack \"{name}\", which had free bytes"
                ),
                Diagnosis::ExceptionFrameDoesNotFit => write!(
                    f,
                    "fault: stack \"{name}\" had too few free bytes for an interrupt or exception frame"
                ),
                Diagnosis::Other => f.write_str("fault"),
            },
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        self.write_headline(f)?;
        let [rip, rsp, rbp] = [self.registers.rip, self.registers.rsp(), self.registers.rbp()];
        write!(f, "\n  rip {rip:#x}, rsp {rsp:#x}, rbp {rbp:#x}\n  ")?;
        if let Cause::Fault(CaughtException { fault, error_code, handler, .. }) = &self.cause {
            fault.exception.fmt(f)?;
            if let Some(address) = fault.address {
                write!(f, " at address {address:#x}")?;
            }
            write!(f, ", error code {error_code:#x}, caught by the {handler} handler\n  ")?;
        }
        match &self.stack {
            Some(stack) => stack.fmt(f)?,
            None => f.write_str("rsp is on no registered stack")?,
        }
        f.write_str("\n")?;
        self.backtrace.fmt(f)
    }
}

impl Display for Usage {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(
            f,
            "stack \"{}\": {} B at {:#x}",
            self.name,
            self.extent.get_byte_count(),
            self.extent.low
        )?;
        if let (Some(touched), Some(margin)) = (self.touched_bytes, self.margin_bytes()) {
            write!(f, ", touched {touched} B (lower bound), margin {margin} B")?;
        }
        f.write_str(if self.is_canary_broken { ", canary broken" } else { "" })
    }
}

impl Display for Backtrace {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let mut next_depth = 0;
        for run in self.iter_runs() {
            write_gap(f, next_depth, run.depth)?;
            for (depth, frame) in (u64::from(run.depth)..).zip(run.frames) {
                write_frame(f, depth, frame, run.repeat_count)?;
            }
            next_depth = run.get_end_depth();
        }
        write_gap(f, next_depth, self.depth())?;
        f.write_str(if self.stop().is_regular() { "  end: " } else { "  incomplete: " })?;
        self.stop().fmt(f)
    }
}

fn write_frame(f: &mut Formatter<'_>, depth: u64, frame: &Frame, repeat_count: u32) -> Result {
    if frame.state == FrameState::Interrupted {
        f.write_str("  -- interrupt --\n")?;
    }
    write!(f, "  #{depth:<7} {:#x}", frame.address)?;
    if frame.bytes > 0 {
        write!(f, " {:6} B", frame.bytes)?;
    }
    if repeat_count > 1 {
        write!(f, "  | {repeat_count} times")?;
    }
    f.write_str("\n")
}

fn write_gap(f: &mut Formatter<'_>, start: u32, end: u32) -> Result {
    match end.saturating_sub(start) {
        0 => Ok(()),
        count => writeln!(f, "  ... {count} frames"),
    }
}
