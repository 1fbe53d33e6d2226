//! One event in a kernel: an overflow, a fault, a panic or the end of a boot.

use super::frames::{Frames, is_panicking};
use crate::backtrace::Backtrace;
use crate::util::size::Size;
use crate::util::text::Address;
use serde::Serialize;
use stackmon::{CaughtException, Cause, Diagnosis, Fault, Frame, FrameState, Report, Usage};
use stackmon_binary::{Binary, Place};
use stackmon_process::layout::PAGE_BYTES;

/// How a boot ended, or what a report is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Fail,
    Panic,
    Overflow,
    Fault,
    TripleFault,
    Halted,
    Timeout,
    QemuError,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// `None` for a backtrace that the kernel asked for.
    pub verdict: Option<Verdict>,
    /// The answer, in one sentence.
    pub summary: String,
    pub details: Vec<String>,
    pub stack: Option<Stack>,
    pub backtrace: Backtrace,
    pub backtrace_complete: bool,
    /// What filled the stack.
    #[serde(skip)]
    pub advice: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Stack {
    /// `None` for one that was found in the page tables.
    pub name: Option<String>,
    pub low: Address,
    pub bytes: u64,
    pub touched_bytes: Option<u64>,
    pub margin_bytes: Option<u64>,
    pub canary_broken: bool,
}

impl Finding {
    /// One without a backtrace.
    pub fn new(verdict: Verdict, summary: impl Into<String>) -> Self {
        Self {
            verdict: Some(verdict),
            summary: summary.into(),
            details: Vec::new(),
            stack: None,
            backtrace: Backtrace::default(),
            backtrace_complete: false,
            advice: None,
        }
    }

    pub fn with_backtrace(self, backtrace: Backtrace) -> Self {
        Self { backtrace_complete: backtrace.is_complete(), backtrace, ..self }
    }

    /// What the monitor reported. Without the kernel's file, there is no backtrace.
    pub fn from_report(report: &Report, frames: Option<(&Binary, Frames)>) -> Self {
        let diagnosis = match report.cause {
            Cause::Fault(caught) => caught.diagnosis,
            Cause::Canary => Diagnosis::Overflow,
            Cause::Panic | Cause::Request => Diagnosis::Other,
        };
        let advice =
            frames.as_ref().zip(report.stack.as_ref()).and_then(|((binary, frames), stack)| {
                frames.explain_overflow(binary, stack.extent, diagnosis)
            });
        let backtrace = frames.map(|(binary, mut frames)| {
            frames.leave_out_test_runner(binary);
            let mut backtrace = frames.into_backtrace(binary);
            match report.cause {
                Cause::Fault(_) => {}
                Cause::Panic => _ = backtrace.start_outside(is_panicking),
                Cause::Canary | Cause::Request => _ = backtrace.start_outside(is_capturing),
            }
            backtrace
        });
        let raw_place = || format!("{:#x}", report.registers.rip);
        let place = backtrace.as_ref().map_or_else(raw_place, Backtrace::describe_location);
        let stack = report.stack.as_ref().map(Stack::from);
        let subject = stack.as_ref().map_or("a stack".to_owned(), Stack::format_subject);
        let mut finding = match report.cause {
            Cause::Fault(CaughtException { fault, diagnosis, handler, error_code }) => {
                let is_overflow = report.is_overflow() || advice.is_some();
                let verdict = if is_overflow { Verdict::Overflow } else { Verdict::Fault };
                let mut finding =
                    Self::new(verdict, describe_fault(fault, diagnosis, &subject, &place));
                let (rsp, rbp) = (report.registers.rsp(), report.registers.rbp());
                let address = fault.address.map(|at| format!(", fault address {at:#x}"));
                finding.details.push(format!(
                    "caught by the {} handler: rsp {rsp:#x}, rbp {rbp:#x}{}, error code {error_code:#x}",
                    handler.to_string().replace(' ', "-"),
                    address.unwrap_or_default(),
                ));
                if stack.is_none() {
                    let advice =
                        "rsp is on no registered stack, so an overflow cannot be ruled out";
                    finding.details.push(advice.to_owned());
                }
                finding
            }
            Cause::Canary => Self::new(
                Verdict::Overflow,
                format!("{subject} overwrote its canary, which was noticed in {place}"),
            ),
            Cause::Panic => Self::new(Verdict::Panic, format!("in {place}")),
            Cause::Request => {
                Self { verdict: None, ..Self::new(Verdict::Pass, format!("in {place}")) }
            }
        };
        finding.stack = stack;
        finding.advice = advice;
        match backtrace {
            Some(backtrace) => finding.with_backtrace(backtrace),
            None => finding,
        }
    }

    /// A fault in the code that makes or prints a report.
    pub fn from_nested_fault(
        binary: Option<&Binary>,
        was_overflow: bool,
        first_rip: u64,
        rip: u64,
    ) -> Self {
        let alone = |address| {
            let frame = Frame { address, rsp: 0, bytes: 0, state: FrameState::Innermost };
            binary.map(|binary| Backtrace::new(binary, [frame]))
        };
        let place =
            |at| alone(at).map_or(format!("{at:#x}"), |backtrace| backtrace.describe_location());
        let verdict = if was_overflow { Verdict::Overflow } else { Verdict::Fault };
        let mut finding = Self::new(verdict, format!("in {}", place(first_rip)));
        finding.details.push(format!(
            "nested fault in {} while reporting it; look at the kernel's output function and fatal hook",
            place(rip)
        ));
        finding.backtrace = alone(first_rip).unwrap_or_default();
        finding
    }
}

/// The sentence for a fault in `place`, which may concern the stack `subject`.
pub fn describe_fault(fault: Fault, diagnosis: Diagnosis, subject: &str, place: &str) -> String {
    let exception = fault.exception;
    match (diagnosis, fault.address) {
        (Diagnosis::Overflow, _) => format!("{subject} ran into its guard page in {place}"),
        (Diagnosis::ExceptionFrameDoesNotFit, _) => {
            format!("{subject} had no room left for an interrupt or exception that came in {place}")
        }
        (Diagnosis::StrayAccess, _) => {
            format!("a stray access to the guard below {subject}, which had room, in {place}")
        }
        (_, Some(address)) if address < PAGE_BYTES => {
            format!("a null pointer ({exception} at {address:#x}) in {place}")
        }
        (_, Some(address)) => format!("{exception} at {address:#x} in {place}"),
        (_, None) => format!("{exception} in {place}"),
    }
}

fn is_capturing(place: &Place) -> bool {
    place.function.as_deref().is_some_and(|name| name.starts_with("stackmon::machine::capture::"))
}

impl Stack {
    pub fn format_subject(&self) -> String {
        match &self.name {
            Some(name) => format!("stack \"{name}\" ({})", Size(self.bytes)),
            None => format!("the stack at {:#x} ({})", self.low.0, Size(self.bytes)),
        }
    }
}

impl From<&Usage> for Stack {
    fn from(usage: &Usage) -> Self {
        Self {
            name: Some(usage.name.to_string()),
            low: Address(usage.extent.low),
            bytes: usage.extent.get_byte_count(),
            touched_bytes: usage.touched_bytes,
            margin_bytes: usage.margin_bytes(),
            canary_broken: usage.is_canary_broken,
        }
    }
}
