//! A kernel's findings and stacks as text.

use crate::analysis::kernel::{Finding, Stack, Verdict};
use crate::util::style::{Style, styled};
use crate::util::text::{Count, Lines, Plain};
use std::fmt::{self, Display};

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (style, label) = match self.verdict {
            None => (Style::Strong, "backtrace:"),
            Some(Verdict::Pass) => (Style::Strong, "pass:"),
            Some(Verdict::Fail) => (Style::Bad, "fail:"),
            Some(Verdict::Panic) => (Style::Bad, "panic:"),
            Some(Verdict::Overflow) => (Style::Bad, "stack overflow:"),
            Some(Verdict::Fault) => (Style::Bad, "fault:"),
            Some(Verdict::TripleFault) => (Style::Bad, "triple fault:"),
            Some(Verdict::Halted) => (Style::Bad, "halted:"),
            Some(Verdict::Timeout) => (Style::Bad, "timeout:"),
            Some(Verdict::QemuError) => (Style::Bad, "QEMU error:"),
        };
        writeln!(f, "{} {}", styled(style, label), Plain(&self.summary))?;
        self.details.iter().try_for_each(|detail| writeln!(f, "  {}", Lines(detail)))?;
        if self.backtrace.get_depth() > 0 {
            write!(f, "\n{}", self.backtrace)?;
        }
        self.advice.as_ref().map_or(Ok(()), |advice| writeln!(f, "\n  {advice}"))
    }
}

/// Its row in the table of stacks.
impl Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [size, touched, margin] = [Some(self.bytes), self.touched_bytes, self.margin_bytes]
            .map(|bytes| bytes.map_or("-".to_owned(), |bytes| format!("{} B", Count(bytes))));
        let name = Plain(self.name.as_deref().unwrap_or_default());
        write!(f, "{name:24} {size:>11} {touched:>11} {margin:>11}")?;
        if self.canary_broken {
            write!(f, "  {}", styled(Style::Bad, "canary broken"))
        } else {
            Ok(())
        }
    }
}

pub(super) fn format_stack_heading() -> impl Display {
    let [name, size, touched, margin] = ["stack", "size", "touched", "margin"];
    let note = styled(Style::Faint, "touched is the deepest byte written, and can read low");
    format!("{name:24} {size:>11} {touched:>11} {margin:>11}  {note}")
}
