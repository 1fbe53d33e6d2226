//! `defmt::Format` for the report types that cannot derive it.

use crate::{Backtrace, Report, Usage};
use defmt::{Format, Formatter, write};

impl Format for Report {
    fn format(&self, f: Formatter<'_>) {
        if self.is_overflow() {
            write!(f, "stack overflow: ");
        }
        let [rip, rsp, rbp] = [self.registers.rip, self.registers.rsp(), self.registers.rbp()];
        write!(
            f,
            "{:#x}\n  rip {=u64:#x}, rsp {=u64:#x}, rbp {=u64:#x}",
            self.cause, rip, rsp, rbp
        );
        if let Some(stack) = &self.stack {
            write!(f, "\n  {}", stack);
        }
        write!(f, "\n{}", self.backtrace);
    }
}

impl Format for Usage {
    fn format(&self, f: Formatter<'_>) {
        write!(
            f,
            "stack \"{=str}\": {=u64} B at {=u64:#x}",
            self.name.as_str(),
            self.extent.get_byte_count(),
            self.extent.low
        );
        if let (Some(touched), Some(margin)) = (self.touched_bytes, self.margin_bytes()) {
            write!(f, ", touched {=u64} B (lower bound), margin {=u64} B", touched, margin);
        }
        if self.is_canary_broken {
            write!(f, ", canary broken");
        }
    }
}

impl Format for Backtrace {
    fn format(&self, f: Formatter<'_>) {
        for run in self.iter_runs() {
            write!(f, "  #{=u32} {=u32} x {=[?]:#x}\n", run.depth, run.repeat_count, run.frames);
        }
        write!(f, "  {=u32} frames, then {:#x}", self.depth(), self.stop());
    }
}
