//! The kernel's side of the RAM that it shares with the host.

#![expect(unsafe_code)]

use crate::memory::get_physical_slice;
use stackmon_kernel::{Batch, Request, map};
use stackmon_process::{Input, Replay, Stream, Streams};

pub struct SharedMemory {
    pub reply: &'static mut [u8],
}

/// A program's pipes.
pub struct Pipes<'a> {
    input: Input<'a>,
    replay: Replay,
    outputs: [&'a mut [u8]; 2],
    /// The number of bytes written to each of `outputs`.
    pub written_bytes: [u64; 2],
}

impl SharedMemory {
    /// # Safety
    /// Call this only once.
    pub unsafe fn new() -> Self {
        // SAFETY: the memory map reserves this range, and the host only reads it.
        Self { reply: unsafe { get_physical_slice(map::REPLY) } }
    }

    /// Decodes the host's request, and creates the pipes for it.
    pub fn read_request(&mut self) -> (Request<'_>, Pipes<'_>, BatchAccess<'_>) {
        // SAFETY: the memory map reserves these ranges, and `self` is borrowed while they are in
        // use. The host does not access them until the reply.
        let [request, stdout, stderr] = [map::REQUEST, map::STDOUT, map::STDERR]
            .map(|area| unsafe { get_physical_slice::<u8>(area) });
        let request: Request =
            postcard::from_bytes(request).expect("the host writes a valid request");
        let pipes = Pipes {
            input: request.input,
            replay: Replay::default(),
            outputs: [stdout, stderr],
            written_bytes: [0; 2],
        };
        (request, pipes, BatchAccess(self))
    }
}

/// Exclusive access to the [`Batch`].
pub struct BatchAccess<'a>(
    #[expect(dead_code, reason = "it holds the borrow")] &'a mut SharedMemory,
);

impl BatchAccess<'_> {
    /// The host changes the batch between a notification and its next command, so borrow it again
    /// after each command.
    pub fn get_batch(&mut self) -> &mut Batch {
        // SAFETY: the memory map reserves this range, any bytes are a valid `Batch`, and `self` is
        // borrowed.
        unsafe { &mut get_physical_slice(map::BATCH)[0] }
    }
}

impl Streams for Pipes<'_> {
    fn read(&mut self, max_bytes: usize) -> &[u8] {
        self.replay.read(self.input, max_bytes)
    }

    /// `stackmon_process` terminates a program before its output exceeds the buffer.
    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        let output = &mut self.outputs[stream as usize];
        let written_bytes = &mut self.written_bytes[stream as usize];
        output[*written_bytes as usize..][..bytes.len()].copy_from_slice(bytes);
        *written_bytes += bytes.len() as u64;
    }
}
