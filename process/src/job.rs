//! The parameters of a run, apart from its standard input.

use crate::Protection;
use serde::{Deserialize, Serialize};
use stackmon::Width;

/// The maximum number of loadable segments in a program. Linkers produce two to five.
pub const MAX_SEGMENTS: usize = 32;

/// One program to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job<'a> {
    /// The program.
    #[serde(borrow)]
    pub image: Image<'a>,
    /// The strings of `argv`, its name first, each ending in a zero byte.
    #[serde(with = "serde_bytes")]
    pub arguments: &'a [u8],
    /// The stack's size, a multiple of 16.
    pub stack_bytes: u64,
}

/// The parts of an ELF file that the loader needs. All addresses are run-time addresses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image<'a> {
    /// The mode that the code runs in.
    pub width: Width,
    /// The address of the first instruction.
    pub entry: u64,
    /// The loadable segments, in file order.
    #[serde(borrow)]
    pub segments: heapless::Vec<Segment<'a>, MAX_SEGMENTS>,
    /// libc finds its thread-local data and unwind tables through these.
    pub program_headers: ProgramHeaders,
    /// Which memory is executable besides the pages that are mapped as such.
    pub executable: Executable,
}

/// How Linux interprets a file's `PT_GNU_STACK` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Executable {
    /// Only pages that are mapped as executable.
    Marked,
    /// Also the stack, where nested functions store their trampolines.
    Stack,
    /// All readable pages. This applies to a 32-bit file without that header.
    Readable,
}

/// A loadable segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Segment<'a> {
    /// The address of the segment's first byte.
    pub address: u64,
    /// The size in memory. The bytes after `contents` are zero.
    pub memory_bytes: u64,
    /// The segment's bytes in the file.
    #[serde(with = "serde_bytes")]
    pub contents: &'a [u8],
    /// The page permissions.
    pub protection: Protection,
}

/// Where the ELF program headers are in memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ProgramHeaders {
    /// The address of the first header, or 0 if no segment maps the headers.
    pub address: u64,
    /// The size of one header.
    pub entry_bytes: u16,
    /// The number of headers.
    pub count: u16,
}
