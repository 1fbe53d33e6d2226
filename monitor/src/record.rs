//! Encodes reports as checksummed text lines, for transmission over a serial line or through a
//! terminal log.
//!
//! A record is a postcard encoding followed by its checksum, in hex, split into short lines:
//!
//! ```text
//! @stackmon1<0001...   the first line; 1 is the version
//! @stackmon1+8f02...
//! @stackmon1=77e1...   the last line
//! ```
//! Other text may precede the `@` and appear between the lines.

use crate::{Report, Usage};
use core::fmt::{self, Write};
use postcard::ser_flavors::Flavor;
use serde::{Deserialize, Serialize};

/// The prefix of each record line, before the version.
pub const MARK: &str = "@stackmon";
/// The prefix of each line of the human-readable text that follows a record.
pub const TEXT_MARK: &str = "[stackmon] ";
/// The format version. It changes whenever the encoding of any record changes.
pub const VERSION: u8 = 1;
/// The maximum size of a record before hex encoding.
pub const MAX_BYTES: usize = 8192;

/// The fw_cfg file in which `stackmon boot` passes a kernel its arguments, one on each line.
pub const ARGUMENTS_FILE: &str = "opt/stackmon/arguments";
/// The maximum size of [`ARGUMENTS_FILE`].
pub const MAX_ARGUMENT_BYTES: usize = 1024;

const BYTES_PER_LINE: usize = 32;
const FNV_OFFSET_BASIS: u32 = 0x811c_9dc5;

/// One step of FNV-1a, which detects any single changed byte and takes two instructions.
const fn update_checksum(checksum: u32, byte: u8) -> u32 {
    (checksum ^ byte as u32).wrapping_mul(0x0100_0193)
}

/// One message to the host. A kernel writes borrowed values, and the host reads owned ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record<R = Report, U = Usage> {
    /// A report.
    Report {
        /// Identifies the kernel that wrote the record.
        build: Build,
        /// Whether the CPU halts after the report.
        is_fatal: bool,
        /// The report.
        report: R,
    },
    /// One row of the table of stacks.
    Stack(U),
    /// A second fault occurred during a report, and the CPU halts.
    NestedFault {
        /// Identifies the kernel that wrote the record.
        build: Build,
        /// Whether the first report was about an overflow.
        was_overflow: bool,
        /// The rip of the first report.
        first_rip: u64,
        /// The rip of the second fault.
        rip: u64,
    },
}

/// Identifies a kernel build by the run-time addresses of two monitor symbols. `code` gives the
/// load offset. The distance between the two changes with the size of almost any part of the
/// kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    /// The address of [`Self::CODE_SYMBOL`].
    pub code: u64,
    /// The address of [`Self::DATA_SYMBOL`].
    pub data: u64,
    /// The checksum of the ELF file's executable segments, or 0 if the kernel cannot read that
    /// file.
    pub checksum: u64,
}

impl Build {
    /// The monitor's fault entry.
    pub const CODE_SYMBOL: &str = "stackmon_fault_entry";
    /// The monitor's table of stacks.
    pub const DATA_SYMBOL: &str = "STACKMON_STACKS";

    /// Adds the segment `code` to the checksum `sum`, which starts at 0. It processes 8 bytes at a
    /// time, because it runs at every boot.
    pub fn add_to_checksum(mut sum: u64, mut code: &[u8]) -> u64 {
        // A slice pattern compiles to no calls, so the loop is also fast in an unoptimised kernel.
        while let &[a, b, c, d, e, f, g, h, ref rest @ ..] = code {
            let word = u64::from_le_bytes([a, b, c, d, e, f, g, h]);
            sum = (sum.rotate_left(5) ^ word).wrapping_mul(0x100_0000_01b3);
            code = rest;
        }
        sum
    }
}

impl<R: Serialize, U: Serialize> Record<R, U> {
    /// Writes the record's lines to `out`.
    pub fn write(&self, out: &mut dyn Write) -> fmt::Result {
        write!(out, "{MARK}{VERSION}<")?;
        let encoder = LineEncoder { out, checksum: FNV_OFFSET_BASIS, line_byte_count: 0 };
        postcard::serialize_with_flavor(self, encoder).map_err(|_| fmt::Error)
    }
}

impl Record {
    /// Decodes the concatenated bytes of a record's lines. Returns `None` if they are corrupted.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (body, checksum) = bytes.split_last_chunk()?;
        if body.iter().copied().fold(FNV_OFFSET_BASIS, update_checksum)
            != u32::from_be_bytes(*checksum)
        {
            return None;
        }
        postcard::from_bytes(body).ok()
    }
}

/// One line of a record, found in a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line<'a> {
    /// The text that precedes [`MARK`].
    pub before: &'a [u8],
    /// The [`VERSION`] of the monitor that wrote it.
    pub version: u8,
    /// Whether this is the first line of a record.
    pub is_first: bool,
    /// Whether this is the last line of a record.
    pub is_last: bool,
    digits: &'a [u8],
}

impl<'a> Line<'a> {
    /// Searches all of `text` for [`MARK`], ignoring ASCII case.
    pub fn find(text: &'a [u8]) -> Option<Self> {
        let start = text
            .windows(MARK.len())
            .rposition(|window| window.eq_ignore_ascii_case(MARK.as_bytes()))?;
        let [version @ b'0'..=b'9', separator @ (b'<' | b'+' | b'='), rest @ ..] =
            &text[start + MARK.len()..]
        else {
            return None;
        };
        Some(Self {
            before: &text[..start],
            version: version - b'0',
            is_first: *separator == b'<',
            is_last: *separator == b'=',
            digits: rest,
        })
    }

    /// Decodes the record bytes that this line holds.
    pub fn bytes(&self) -> impl Iterator<Item = u8> + use<'a> {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let pairs = self.digits.as_chunks().0.iter().take(BYTES_PER_LINE);
        pairs.map_while(move |&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8))
    }
}

/// Writes postcard's output as hex lines, followed by a last line with the checksum.
struct LineEncoder<'a> {
    out: &'a mut dyn Write,
    checksum: u32,
    /// The number of record bytes on the current line.
    line_byte_count: usize,
}

impl Flavor for LineEncoder<'_> {
    type Output = ();
    type PushError = fmt::Error;
    type FinalizeError = fmt::Error;

    fn try_push(&mut self, byte: u8) -> fmt::Result {
        if self.line_byte_count == BYTES_PER_LINE {
            write!(self.out, "\n{MARK}{VERSION}+")?;
            self.line_byte_count = 0;
        }
        self.checksum = update_checksum(self.checksum, byte);
        self.line_byte_count += 1;
        write!(self.out, "{byte:02x}")
    }

    fn finalize(self) -> fmt::Result {
        writeln!(self.out, "\n{MARK}{VERSION}={:08x}", self.checksum)
    }
}
