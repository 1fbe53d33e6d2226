//! Port 0xf4, to which a kernel writes its exit code. The first write ends the boot.
//!
//! QEMU's `isa-debug-exit` does not ensure that. In QEMU 10 it only requests a shutdown, so the
//! guest runs on, and can print, crash or write another code. The port is therefore the transmit
//! register of a UART whose `logfile` is a full pipe. QEMU sends the byte to our socket and then blocks on the pipe
//! while it holds its global lock, so no CPU reaches a device again.

use crate::qemu::get_descriptor_path;
use rustix::pipe::fcntl_getpipe_size;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

/// The value for QEMU's `-device`, before the id of the character device.
/// `isa-debugcon` would ignore a write of more than one byte.
pub const DEVICE: &str = "isa-serial,index=3,iobase=0xf4,chardev=";

/// The host's side of the port.
pub struct ExitPort {
    exit_code: Arc<OnceLock<u8>>,
    full_pipe: PipeWriter,
    /// Without a reader, QEMU's write would fail and not block.
    _pipe_reader: PipeReader,
}

impl ExitPort {
    pub fn new() -> io::Result<Self> {
        let (pipe_reader, mut full_pipe) = io::pipe()?;
        full_pipe.write_all(&vec![0; fcntl_getpipe_size(&full_pipe)?])?;
        Ok(Self { exit_code: Arc::default(), full_pipe, _pipe_reader: pipe_reader })
    }

    /// What to append to the `-chardev` of the port.
    pub fn get_chardev_options(&self) -> String {
        format!(",logfile={}", get_descriptor_path(&self.full_pipe))
    }

    /// Waits in the background for the first byte on `socket`. The blocked QEMU answers no more
    /// requests, so `qmp_socket` is then shut down, which ends any wait for a reply.
    pub fn start_listening(&self, mut socket: UnixStream, qmp_socket: UnixStream) {
        let exit_code = Arc::clone(&self.exit_code);
        std::thread::spawn(move || {
            let mut byte = [0];
            socket.read_exact(&mut byte)?;
            exit_code.get_or_init(|| byte[0]);
            qmp_socket.shutdown(Shutdown::Both)
        });
    }

    /// The low byte of the kernel's first write, if there has been one.
    pub fn get_exit_code(&self) -> Option<u8> {
        self.exit_code.get().copied()
    }
}
