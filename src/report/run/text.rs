//! A report for people. It leads with the answer.

use super::{Fault, Report};
use crate::analysis::corruption::{Finding, Kind};
use crate::analysis::run::{Outcome, SkippedHandler};
use crate::backtrace::{OverflowCause, short_name};
use crate::runner::register_name;
use crate::util::size::Size;
use crate::util::style::{Style, StyledText};
use crate::util::table::{Column, Table, WidthLimit};
use crate::util::text::{Address, Count, Plain};
use stackmon::{Exception, Registers};
use stackmon_process::layout::{GUARD_BYTES, PAGE_BYTES};
use std::fmt::{self, Display, Formatter};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut text = self.format_diagnosis();
        self.add_figures(&mut text);
        if let Some(excess) = self.find_exceeded_bound() {
            text.push_normal("\n")
                .push(Style::Bad, "bound exceeded:")
                .push_normal(format_args!(" {excess}\n"));
        }
        text.fmt(f)
    }
}

impl Report {
    /// The report without the table of measurements at its end.
    pub fn format_diagnosis(&self) -> StyledText {
        let mut text = self.format_first_line();
        text.push_normal("\n");
        for Finding { kind, slot: Address(slot), expected, found, .. } in self.get_findings() {
            text.push_normal(format_args!(
                "  the {kind} at {slot:#x} was {:#x} and became {:#x}\n",
                expected.0, found.0
            ));
        }
        if !self.get_findings().is_empty() || self.has_silent_overflow() {
            let (label, ending) = self.describe_termination();
            text.push_normal(format_args!("  later, {label}: {ending}\n"));
        }
        self.add_evidence(&mut text);
        self.add_frames(&mut text);
        for sentence in self.collect_advice() {
            text.push_normal(format_args!("\n  {sentence}\n"));
        }
        text
    }

    fn format_first_line(&self) -> StyledText {
        let (label, sentence) = match self.get_findings().first() {
            Some(first) => (self.format_outcome(), Overwritten(first).to_string()),
            None if self.has_silent_overflow() => (
                self.format_outcome(),
                format!(
                    "a frame reached past the end of stack \"main\" ({}), and no guard caught it",
                    Size(self.stack_bytes)
                ),
            ),
            None => self.describe_termination(),
        };
        let mut text = StyledText::default();
        text.push(if self.is_clean() { Style::Good } else { Style::Bad }, format_args!("{label}:"));
        text.push_normal(format_args!(" {sentence}"));
        text
    }

    /// The report's first line, without colour, for a drawing of the stack as the run left it.
    pub fn format_headline(&self) -> String {
        let line = self.format_first_line().to_plain_string();
        match self.backtrace.get_innermost_bytes() {
            Some(bytes)
                if !self.backtrace_before_damage
                    && self.rsp_after_probes != self.registers.rsp.0 =>
            {
                format!("{line}, with only a part of its frame of {} allocated", Size(bytes))
            }
            _ => line,
        }
    }

    /// How the run ended, in a word or two.
    pub fn format_outcome(&self) -> String {
        match (self.outcome, self.exit_code, &self.fault) {
            _ if !self.get_findings().is_empty() => "stack corruption".to_owned(),
            _ if self.has_silent_overflow() => "silent stack overflow".to_owned(),
            (Outcome::Overflow, ..) => "stack overflow".to_owned(),
            (_, Some(code), _) => format!("exit {code}"),
            (_, _, Some(fault)) => fault.kind.to_string(),
            _ => self.describe_termination().0,
        }
    }

    fn describe_termination(&self) -> (String, String) {
        let (location, stack) = (&self.location, Size(self.stack_bytes));
        let (label, sentence) = match (self.outcome, &self.fault) {
            (_, Some(Fault { other_stack_bytes: Some(bytes), is_in_image, .. })) => {
                let limit = if *is_in_image { "read-only data" } else { "its guard page" };
                let depth = Size(*bytes);
                (
                    "stack overflow",
                    format!(
                        "a stack that the program switched to ran into {limit}, at a depth of \
                         {depth}, in {location}"
                    ),
                )
            }
            (Outcome::Overflow, _) => (
                "stack overflow",
                format!("stack \"main\" ({stack}) ran into its guard page in {location}"),
            ),
            (_, Some(fault)) => ("fault", self.describe_fault(fault)),
            (Outcome::Abort, _) => {
                let signal = self.signal.as_deref().unwrap_or("a signal");
                ("abort", format!("the program raised {signal} in {location}"))
            }
            (Outcome::Timeout, _) => ("timeout", format!("it was still running in {location}")),
            _ => {
                let used = match self.peak_bytes {
                    Some(peak) => format!("the stack peaked at {}", Size(peak)),
                    None => format!("it touched {}", Size(self.touched_bytes)),
                };
                let code = self.exit_code.unwrap_or_default();
                return (format!("exit {code}"), format!("{used} of {stack}"));
            }
        };
        (label.to_owned(), sentence)
    }

    fn describe_fault(&self, fault: &Fault) -> String {
        let (kind, location) = (fault.kind, &self.location);
        match fault.address {
            Some(address) if address == self.registers.rip => {
                format!("a jump or return to {:#x}, where no code may run", address.0)
            }
            Some(Address(address)) if fault.stray => format!(
                "a stray access at {address:#x}, in the guard below stack \"main\", in {location}"
            ),
            Some(Address(address)) if address < PAGE_BYTES => {
                format!("a null pointer ({kind} at {address:#x}) in {location}")
            }
            Some(Address(address)) => format!("{kind} at {address:#x} in {location}"),
            None => format!("{kind} in {location}"),
        }
    }

    fn add_evidence(&self, text: &mut StyledText) {
        let Some(fault) = &self.fault else { return };
        match &fault.handler {
            Some(handler) => text.push_normal(format_args!("  caught by the {handler} handler: ")),
            None => text.push_normal("  caught by the sim: "),
        };
        let [rsp, rbp] = [Registers::RSP, Registers::RBP].map(|at| register_name(at, self.width));
        text.push_normal(format_args!(
            "{rsp} {:#x}, {rbp} {:#x}",
            self.registers.rsp.0, self.registers.rbp.0
        ));
        if let Some(Address(address)) = fault.address {
            let source = if fault.handler.is_some() { " (CR2)" } else { "" };
            text.push_normal(format_args!(", fault address {address:#x}{source}"));
        }
        text.push_normal("\n");
        let Some(walk) = &self.walk else { return };
        let (summary, stop) = (Plain(&walk.summary), &walk.stop);
        text.push_normal(format_args!("  its {rbp} walk: {summary}; then {stop}\n"));
    }

    fn add_frames(&self, text: &mut StyledText) {
        let own_peak = self.entry.as_ref().and_then(|entry| {
            let title = format!("The calls at the peak of {}:", short_name(&entry.function));
            Some((title, entry.peak_backtrace.as_ref()?))
        });
        let peak =
            self.peak_backtrace.as_ref().map(|path| ("The calls at the peak:".to_owned(), path));
        let shown = if self.has_silent_overflow() { peak } else { own_peak.or(peak) };
        if let Some(path) = &self.peak_backtrace
            && self.is_peak_outside_main
            && self.outcome == Outcome::Exit
            && !self.has_silent_overflow()
            && self.entry.as_ref().is_some_and(|entry| entry.peak_backtrace.is_some())
        {
            text.push_normal("\n  The calls at the peak, which is outside main:\n")
                .append(&path.to_styled_text());
        }
        let (title, backtrace) = match (self.backtrace_before_damage, self.outcome, shown) {
            (true, ..) => ("  The calls just before the damage:\n".to_owned(), &self.backtrace),
            (_, Outcome::Exit, Some((title, path))) => (format!("  {title}\n"), path),
            (_, Outcome::Exit, None) => return,
            _ => (String::new(), &self.backtrace),
        };
        text.push_normal(format_args!("\n{title}")).append(&backtrace.to_styled_text());
    }

    fn collect_advice(&self) -> Vec<String> {
        let mut advice = Vec::new();
        match (self.outcome, self.fault.as_ref().map(|fault| (fault.kind, fault.stray))) {
            _ if self.backtrace_before_damage => {}
            (Outcome::Overflow, _) => advice.extend(self.overflow_advice()),
            (Outcome::Timeout, _) => advice.push("If it needs longer, raise --timeout.".into()),
            (_, Some((_, true))) => {
                advice.push("The stack had room, so this is a bad pointer or index.".into());
            }
            (_, Some((Exception::DIVIDE_ERROR, _))) => {
                advice.push("A division by zero, or one whose result does not fit.".into());
            }
            _ => {}
        }
        if self.is_stripped {
            advice.push("The file has no symbols. For names and lines, build it with -g and do not strip it.".into());
        }
        advice.extend(self.get_sim_only_notes());
        if !self.unserved.is_empty() {
            advice.push(self.unserved.to_string());
        }
        advice
    }

    /// Notes on what only the sim observes. Empty for a report from metal.
    pub(super) fn get_sim_only_notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some(SkippedHandler { signal, function }) = &self.skipped_handler
            && self.outcome == Outcome::Fault
        {
            notes.push(format!(
                "On Linux its handler for {signal} ({}) would run next. Here a fault ends the run.",
                Plain(function)
            ));
        }
        if self.has_switched_stacks() {
            notes.push(
                "It switches stacks, as coroutines do. The figures cover only the first stack."
                    .into(),
            );
        }
        if let Some(unflushed) = &self.unflushed_stdout
            && let Some(last_line) = unflushed.lines().last()
        {
            notes.push(format!(
                "{} of output were never flushed, as behind any pipe. Their last line: \"{}\"",
                Size(unflushed.len() as u64),
                Plain(&last_line.chars().take(60).collect::<String>())
            ));
        }
        notes
    }

    fn overflow_advice(&self) -> Option<String> {
        if let Some(Fault { other_stack_bytes: Some(bytes), .. }) = self.fault {
            let cause =
                self.backtrace.find_overflow_cause(bytes).map(|cause| format!("{cause}\n  "));
            return Some(format!(
                "{}The program sets that stack's size itself; --stack does not change it.",
                cause.unwrap_or_default()
            ));
        }
        // The note on unserved calls gives the cause: on Linux the stack would have been larger.
        if self.unserved.get_required_stack_bytes() > Some(self.stack_bytes) {
            return None;
        }
        let get_excess = |rsp| (self.stack_low as i64).saturating_sub(rsp as i64).max(0) as u64;
        let (jump, frame_excess) =
            (get_excess(self.registers.rsp.0), get_excess(self.rsp_after_probes));
        // Such a frame has no size in the backtrace.
        if frame_excess > GUARD_BYTES {
            return Some(self.backtrace.get_innermost_frame_cause(frame_excess)?.to_string());
        }
        let cause = self.backtrace.find_overflow_cause(self.stack_bytes)?;
        Some(match cause {
            OverflowCause::Frame(..) if jump > PAGE_BYTES => format!(
                "{cause}\n  {} jumped {} past the stack's end, which a guard of one page would miss.",
                register_name(Registers::RSP, self.width),
                Size(jump)
            ),
            _ => cause.to_string(),
        })
    }

    fn add_figures(&self, text: &mut StyledText) {
        let touched = "the deepest byte written, which can read low";
        let mut rows = vec![("touched".to_owned(), Some(self.touched_bytes), touched.to_owned())];
        if let Some((peak, instructions)) = self.peak_bytes.zip(self.instructions) {
            let meaning = format!("the deepest point in {} instructions", Count(instructions));
            rows.push(("peak".to_owned(), Some(peak), meaning));
            if let Some(entry) = &self.entry {
                let meaning = match entry.peak_bytes {
                    _ if entry.inlined_into.is_some() => "leaves out a call that was inlined",
                    Some(_) => "counted from the call to it",
                    None if self.has_switched_stacks() => "it was never called on this stack",
                    None => "it was never called",
                };
                let label = format!("peak of {}", short_name(&entry.function));
                rows.push((label, entry.peak_bytes, meaning.to_owned()));
            }
        }
        rows.extend(self.format_bound_rows());
        let mut table = Table::new([
            Column::left(2),
            Column::left(2).with_limit(WidthLimit::Clamp(0)),
            Column::left(2),
        ]);
        for (label, bytes, meaning) in rows {
            let bytes = bytes.map_or("-".to_owned(), |bytes| format!("{} B", Count(bytes)));
            table.add_row([
                (Style::Normal, label),
                (Style::Normal, format!("{bytes:>12}")),
                (Style::Faint, meaning),
            ]);
        }
        text.push_normal("\n").append(&table.to_styled_text());
    }
}

/// "the return address of greet was overwritten in strcpy, called from greet, hello.c:4".
struct Overwritten<'a>(&'a Finding);

impl Display for Overwritten<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Finding { kind, function, writer, .. } = self.0;
        write!(
            f,
            "the {kind} of {} was overwritten in {}",
            short_name(function),
            writer.describe_location()
        )
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReturnAddress => "return address",
            Self::FramePointer => "saved frame pointer",
        })
    }
}
