//! A program's input and output, on the host.

use stackmon_process::{Input, Replay, Stream, Streams};
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

/// A pipe holds this much on Linux, so no read returns more.
const PIPE_BYTES: usize = 64 << 10;

/// Input that can be given again, read for read.
#[derive(Clone, Debug, Default)]
pub struct Recording {
    bytes: Vec<u8>,
    read_lengths: Vec<u8>,
}

/// The far end of a program's pipes. It keeps all that goes through them.
#[derive(Default)]
pub struct Pipes {
    /// The input so far.
    pub input: Recording,
    /// What the program wrote to descriptor 1.
    pub stdout: Vec<u8>,
    /// What it wrote to descriptor 2.
    pub stderr: Vec<u8>,
    replay: Replay,
    reads_our_stdin: bool,
    passes_output_on: bool,
    /// How long others kept the program waiting, which no time-out should count.
    pub(super) waited: Duration,
    /// Why our own stdin, stdout or stderr failed.
    pub(super) error: Option<io::Error>,
}

impl Recording {
    /// Input that is all there from the start.
    pub fn of_file(bytes: Vec<u8>) -> Self {
        Self { bytes, read_lengths: Vec::new() }
    }

    /// As the engines take it.
    pub fn as_input(&self) -> Input<'_> {
        Input { bytes: &self.bytes, read_lengths: &self.read_lengths }
    }
}

impl Pipes {
    /// Gives the program `input`.
    pub fn replaying(input: &Recording) -> Self {
        Self { input: input.clone(), ..Self::default() }
    }

    /// Reads our own stdin, but only when the program asks.
    pub fn from_our_stdin() -> Self {
        Self { reads_our_stdin: true, ..Self::default() }
    }

    /// Also writes the output to our own stdout and stderr, as it comes.
    pub fn passing_output_on(self) -> Self {
        Self { passes_output_on: true, ..self }
    }

    fn wait_for<T: Default>(&mut self, transfer: impl FnOnce() -> io::Result<T>) -> T {
        let start = Instant::now();
        let result = transfer();
        self.waited += start.elapsed();
        result.map_err(|error| self.error.get_or_insert(error)).unwrap_or_default()
    }
}

impl Streams for Pipes {
    fn read(&mut self, most: usize) -> &[u8] {
        if self.reads_our_stdin {
            let mut buffer = vec![0; most.min(PIPE_BYTES)];
            let length =
                if most == 0 { 0 } else { self.wait_for(|| io::stdin().read(&mut buffer)) };
            self.input.bytes.extend(&buffer[..length]);
            self.input.read_lengths.extend((length as u32).to_le_bytes());
        }
        self.replay.read(self.input.as_input(), most)
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Stdout => self.stdout.extend(bytes),
            Stream::Stderr => self.stderr.extend(bytes),
        }
        if self.passes_output_on {
            self.wait_for(|| pass_on(stream, bytes));
        }
    }
}

/// Writes a program's output, unchanged, where it would have gone without us.
fn pass_on(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    match stream {
        Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    }
}
