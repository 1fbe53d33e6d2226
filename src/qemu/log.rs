//! A kernel's defmt log, as lines of text.

use crate::util::text::LineDecoder;
use anyhow::{Context, Result};
use defmt_decoder::{DecodeError, StreamDecoder, Table};

/// The format strings of one kernel.
pub struct LogTable(Table);

/// Turns log bytes into lines, as they arrive.
pub struct LogDecoder<'a> {
    stream: Box<dyn StreamDecoder + Send + Sync + 'a>,
    can_recover: bool,
}

impl LogTable {
    /// Reads the table of an ELF file that logs through defmt.
    pub fn from_elf(kernel: &[u8]) -> Result<Option<Self>> {
        Ok(Table::parse(kernel).context("cannot read the kernel's defmt table")?.map(Self))
    }

    /// A function that decodes the next bytes of a log into lines.
    pub fn to_line_decoder(&self) -> LineDecoder<'_> {
        let mut decoder = self.create_decoder();
        Box::new(move |bytes| decoder.decode_lines(bytes))
    }

    /// A decoder at the start of a log.
    pub fn create_decoder(&self) -> LogDecoder<'_> {
        let can_recover = self.0.encoding().can_recover();
        LogDecoder { stream: self.0.new_stream_decoder(), can_recover }
    }
}

impl LogDecoder<'_> {
    /// The lines that `bytes` complete.
    pub fn decode_lines(&mut self, bytes: &[u8]) -> Vec<String> {
        self.stream.received(bytes);
        let mut lines = Vec::new();
        loop {
            match self.stream.decode() {
                Ok(frame) => lines.push(frame.display(false).to_string()),
                Err(DecodeError::UnexpectedEof) => return lines,
                Err(DecodeError::Malformed) => {
                    lines.push("(a damaged log message)".to_owned());
                    if !self.can_recover {
                        return lines;
                    }
                }
            }
        }
    }
}
