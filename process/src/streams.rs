//! Standard input, output and error. To the program each is a pipe.

use serde::{Deserialize, Serialize};

/// The most that a run may read, and the most that it may write to each stream.
pub const MAX_STREAM_BYTES: u64 = 128 << 20;

/// An output stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Descriptor 1.
    Stdout,
    /// Descriptor 2.
    Stderr,
}

/// The engine's end of a program's three pipes.
pub trait Streams {
    /// Reads up to `max_bytes` of input. An empty slice means end of file.
    fn read(&mut self, max_bytes: usize) -> &[u8];
    /// Writes all of `bytes` to `stream`.
    fn write(&mut self, stream: Stream, bytes: &[u8]);
}

/// The recorded input of an earlier run. A read from a pipe can be short, and a program can observe
/// that, so an exact replay also needs the length of each read.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Input<'a> {
    /// All the input.
    #[serde(with = "serde_bytes")]
    pub bytes: &'a [u8],
    /// The lengths of the first reads, as little-endian `u32`s. Later reads are never short before
    /// end of file.
    #[serde(with = "serde_bytes")]
    pub read_lengths: &'a [u8],
}

/// A position in an [`Input`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Replay {
    bytes_read: usize,
    read_count: usize,
}

impl Replay {
    /// Returns the result of the next recorded read, limited to `max_bytes`.
    pub fn read<'a>(&mut self, input: Input<'a>, max_bytes: usize) -> &'a [u8] {
        let recorded = input.read_lengths.as_chunks().0.get(self.read_count);
        let length = recorded
            .map_or(max_bytes, |&length| max_bytes.min(u32::from_le_bytes(length) as usize));
        let rest = &input.bytes[self.bytes_read..];
        let chunk = &rest[..length.min(rest.len())];
        self.bytes_read += chunk.len();
        self.read_count += 1;
        chunk
    }
}
