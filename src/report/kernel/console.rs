//! Shows a kernel's output, with the monitor's records turned into named reports.

use super::text::format_stack_heading;
use crate::analysis::kernel::{Fatal, Finding, Stack};
use crate::runner::kernel_file::Kernel;
use crate::runner::kernel_output::{Event, OutputSink};
use crate::util::style::{Style, styled};
use crate::util::text::{LineDecoder, Lines, Plain};
use anyhow::Result;
use stackmon::record::{Build, Record};
use stackmon_binary::Binary;
use std::fmt::{Display, Write as _};
use std::io::Write;
use std::rc::Rc;

/// JSON holds the last so many bytes of output, at least.
const KEPT_OUTPUT_BYTES: usize = 16 << 20;
const MAX_KEPT: usize = 10_000;

pub struct Console<'a> {
    kernel: &'a Kernel,
    log: Option<LineDecoder<'a>>,
    /// `None` while everything is kept for JSON.
    terminal: Option<anstream::Stdout>,
    is_mid_line: bool,
    is_in_table: bool,
    /// Whether the kernel has left a colour on, which could hide our own text.
    is_coloured: bool,
    /// Whether the monitor's own text is needed, because its record was of no use.
    shows_echo: bool,
    pub output: String,
    pub findings: Vec<Finding>,
    pub stacks: Vec<Stack>,
    pub fatal: Vec<Fatal>,
    /// How many records and log messages were read.
    pub decoded: u64,
    /// Why the latest record that does not fit the kernel's file was refused.
    pub refusal: Option<anyhow::Error>,
}

impl<'a> Console<'a> {
    pub fn new(kernel: &'a Kernel, log: Option<LineDecoder<'a>>, is_json: bool) -> Self {
        Self {
            kernel,
            log,
            terminal: (!is_json).then(anstream::stdout),
            is_mid_line: false,
            is_in_table: false,
            is_coloured: false,
            shows_echo: true,
            output: String::new(),
            findings: Vec::new(),
            stacks: Vec::new(),
            fatal: Vec::new(),
            decoded: 0,
            refusal: None,
        }
    }

    /// Shows a finding, or keeps it for JSON.
    pub fn add_finding(&mut self, finding: Finding) -> Result<()> {
        self.write_block(format_args!("{finding}\n"))?;
        finding.stack.iter().for_each(|stack| self.record_stack(stack.clone()));
        if self.terminal.is_none() && self.findings.len() < MAX_KEPT {
            self.findings.push(finding);
        }
        Ok(())
    }

    /// Ends the open line, and writes out what is buffered.
    pub fn end_line(&mut self) -> Result<()> {
        self.write_block("")?;
        self.flush()
    }

    pub fn record_stack(&mut self, stack: Stack) {
        self.stacks.retain(|other| other.low != stack.low);
        if self.stacks.len() < MAX_KEPT {
            self.stacks.push(stack);
        }
    }

    fn handle_record(&mut self, record: Record) -> Result<()> {
        self.decoded += 1;
        self.shows_echo = false;
        match record {
            Record::Stack(usage) => {
                let stack = Stack::from(&usage);
                if !self.is_in_table {
                    self.write_block(format_args!("{}\n", format_stack_heading()))?;
                }
                self.write_block(format_args!("{stack}\n"))?;
                self.is_in_table = true;
                self.record_stack(stack);
            }
            Record::Report { build, is_fatal, report } => {
                match (self.load_binary(build)?, is_fatal) {
                    (binary, true) => self.fatal.push(Fatal::Report(binary, Box::new(report))),
                    (None, false) => {}
                    (binary, false) => {
                        self.add_finding(Fatal::Report(binary, Box::new(report)).into_finding())?
                    }
                }
            }
            Record::NestedFault { build, was_overflow, first_rip, rip } => {
                let binary = self.load_binary(build)?;
                let finding =
                    Finding::from_nested_fault(binary.as_deref(), was_overflow, first_rip, rip);
                self.fatal.push(Fatal::Nested(Box::new(finding)));
            }
        }
        Ok(())
    }

    fn load_binary(&mut self, build: Build) -> Result<Option<Rc<Binary>>> {
        match self.kernel.loaded_as(build) {
            Ok(binary) => Ok(Some(binary)),
            Err(refusal) => {
                self.shows_echo = true;
                self.write_remark(&format!("no names: {refusal:#}"))?;
                self.refusal = Some(refusal);
                Ok(None)
            }
        }
    }

    fn write_remark(&mut self, remark: &str) -> Result<()> {
        if self.terminal.is_none() {
            return self.write_kernel_text(&format!("({remark})\n"));
        }
        self.write_block(format_args!(
            "{}\n",
            styled(Style::Faint, format_args!("({})", Plain(remark)))
        ))
    }

    fn write_kernel_text(&mut self, text: &str) -> Result<()> {
        (self.is_mid_line, self.is_in_table) = (!text.ends_with('\n'), false);
        match &mut self.terminal {
            Some(terminal) => {
                let safe = with_colours_only(text);
                if let Some((_, last)) = safe.rsplit_once("\x1b[") {
                    self.is_coloured = !last.starts_with("0m");
                }
                terminal.write_all(safe.as_bytes())?
            }
            None => self.output.push_str(text),
        }
        if self.output.len() > 2 * KEPT_OUTPUT_BYTES {
            self.output.drain(..self.output.floor_char_boundary(KEPT_OUTPUT_BYTES));
        }
        Ok(())
    }

    /// Writes our own text, starting on a new line.
    fn write_block(&mut self, block: impl Display) -> Result<()> {
        let Some(terminal) = &mut self.terminal else { return Ok(()) };
        self.is_in_table = false;
        let line_end = if std::mem::take(&mut self.is_mid_line) { "\n" } else { "" };
        let reset = if std::mem::take(&mut self.is_coloured) { "\x1b[0m" } else { "" };
        Ok(terminal.write_all(format!("{reset}{line_end}{block}").as_bytes())?)
    }
}

impl OutputSink for Console<'_> {
    fn has_log(&self) -> bool {
        self.log.is_some()
    }

    fn take(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Echo(_) if !self.shows_echo => Ok(()),
            Event::Text(text) | Event::Echo(text) => self.write_kernel_text(&text),
            Event::Log(bytes) => {
                let lines = self.log.as_mut().map(|log| log(&bytes)).unwrap_or_default();
                self.decoded += lines.len() as u64;
                lines.into_iter().try_for_each(|line| self.write_kernel_text(&(line + "\n")))
            }
            Event::Record(record) => self.handle_record(*record),
            Event::Unreadable(why) => {
                self.shows_echo = true;
                self.write_remark(&format!("a record of the monitor {why}"))
            }
        }
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.terminal.as_mut().map_or(Ok(()), Write::flush)?)
    }

    fn get_fatal_count(&self) -> usize {
        self.fatal.len()
    }
}

/// Keeps a kernel's colours. It drops the sequences with which firmware moves the cursor and clears
/// the screen, and shows every other control character as an escape.
fn with_colours_only(text: &str) -> String {
    let mut parts = text.split("\x1b[");
    let mut safe = Lines(parts.next().unwrap_or_default()).to_string();
    for part in parts {
        let end = part.find(|c: char| !c.is_ascii_digit() && !";=?".contains(c));
        let end = end.filter(|&end| part.as_bytes()[end].is_ascii_alphabetic());
        let (sequence, rest) = part.split_at(end.map_or(0, |end| end + 1));
        if sequence.ends_with('m') && !sequence.contains(['=', '?']) {
            _ = write!(safe, "\x1b[{sequence}");
        }
        _ = write!(safe, "{}", Lines(rest));
    }
    safe
}
