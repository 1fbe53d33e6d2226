//! System calls on file descriptors. Every descriptor is a pipe; there is no file system.

use super::{EBADF, EFAULT, EINVAL, ENOENT, ENOSYS, ENOTTY, Syscall, SyscallError, SyscallResult};
use crate::memory::check_access;
use crate::{MAX_STREAM_BYTES, Memory, Stream, Streams, Termination, UnsupportedOperation};
use core::ffi::CStr;
use core::mem::replace;
use stackmon::Width;

const MAX_DESCRIPTORS: usize = 16;
/// The mode of a FIFO that its owner may read and write.
const PIPE_MODE: u16 = 0o010_600;
const PIPE_BLOCK_BYTES: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pipe {
    Stdin,
    Stdout,
    Stderr,
}

#[derive(Clone)]
pub(crate) struct Descriptors {
    open: [Option<Pipe>; MAX_DESCRIPTORS],
    transferred_bytes: [u64; 3],
    has_read_executable_link: bool,
    has_opened_maps: bool,
}

impl Default for Descriptors {
    fn default() -> Self {
        let standard = [Pipe::Stdin, Pipe::Stdout, Pipe::Stderr];
        Self {
            open: core::array::from_fn(|index| standard.get(index).copied()),
            transferred_bytes: [0; 3],
            has_read_executable_link: false,
            has_opened_maps: false,
        }
    }
}

impl Descriptors {
    /// Adds `length` to the byte count of `pipe`, and ends the run if that exceeds the limit.
    fn record_transfer(&mut self, pipe: Pipe, length: u64) -> SyscallResult {
        let transferred = &mut self.transferred_bytes[pipe as usize];
        *transferred += length;
        if *transferred > MAX_STREAM_BYTES {
            return Err(SyscallError::Terminate(Termination::Unsupported(
                UnsupportedOperation::StreamLimit,
            )));
        }
        Ok(length)
    }
}

impl<M: Memory, S: Streams> Syscall<'_, M, S> {
    pub(super) fn get_pipe(&self, descriptor: u64) -> Result<Pipe, SyscallError> {
        let slot = self.process.descriptors.open.get(descriptor as u32 as usize);
        slot.copied().flatten().ok_or(EBADF)
    }

    pub(super) fn sys_read(&mut self, descriptor: u64, buffer: u64, length: u64) -> SyscallResult {
        if self.get_pipe(descriptor)? != Pipe::Stdin {
            return Err(EBADF);
        }
        if length == 0 {
            return Ok(0);
        }
        // As on Linux, `buffer` must be writable only for the bytes that are actually read.
        check_access(self.memory, buffer, 1, |page| page.write).ok_or(EFAULT)?;
        let bytes = self.streams.read(length.min(MAX_STREAM_BYTES) as usize);
        self.memory
            .get_writable_bytes(buffer, bytes.len() as u64)
            .ok_or(EFAULT)?
            .copy_from_slice(bytes);
        self.process.descriptors.record_transfer(Pipe::Stdin, bytes.len() as u64)
    }

    pub(super) fn sys_write(&mut self, descriptor: u64, buffer: u64, length: u64) -> SyscallResult {
        let pipe = self.get_pipe(descriptor)?;
        let stream = match pipe {
            Pipe::Stdin => return Err(EBADF),
            Pipe::Stdout => Stream::Stdout,
            Pipe::Stderr => Stream::Stderr,
        };
        let bytes = self.memory.get_readable_bytes(buffer, length).ok_or(EFAULT)?;
        self.process.descriptors.record_transfer(pipe, length)?;
        self.streams.write(stream, bytes);
        Ok(length)
    }

    pub(super) fn transfer_vectored(
        &mut self,
        descriptor: u64,
        vectors: u64,
        count: u64,
        transfer: fn(&mut Self, u64, u64, u64) -> SyscallResult,
    ) -> SyscallResult {
        const IOV_MAX: u64 = 1024;
        if count > IOV_MAX {
            return Err(EINVAL);
        }
        let mut total = 0;
        for index in 0..count {
            let buffer = self.read_word(vectors, 2 * index, self.width)?;
            let length = self.read_word(vectors, 2 * index + 1, self.width)?;
            let transferred = transfer(self, descriptor, buffer, length)?;
            total += transferred;
            if transferred < length {
                break;
            }
        }
        Ok(total)
    }

    pub(super) fn sys_close(&mut self, descriptor: u64) -> SyscallResult {
        self.get_pipe(descriptor)?;
        self.process.descriptors.open[descriptor as u32 as usize] = None;
        Ok(0)
    }

    pub(super) fn sys_dup(&mut self, descriptor: u64, target: Option<u64>) -> SyscallResult {
        const EMFILE: SyscallError = SyscallError::Unsupported(24);
        let pipe = self.get_pipe(descriptor)?;
        let open = &mut self.process.descriptors.open;
        let target = target.map(|target| target as u32 as usize);
        let copy = target.or_else(|| open.iter().position(Option::is_none)).ok_or(EMFILE)?;
        *open.get_mut(copy).ok_or(EMFILE)? = Some(pipe);
        Ok(copy as u64)
    }

    pub(super) fn sys_fcntl(&mut self, descriptor: u64, command: u64) -> SyscallResult {
        const F_GETFD: u32 = 1;
        const F_SETFD: u32 = 2;
        const F_GETFL: u32 = 3;
        let write_only = self.get_pipe(descriptor)? != Pipe::Stdin;
        match command as u32 {
            F_GETFD | F_SETFD => Ok(0),
            F_GETFL => Ok(write_only.into()),
            _ => Err(SyscallError::Unsupported(ENOSYS)),
        }
    }

    pub(super) fn sys_ioctl(&self, descriptor: u64, request: u64) -> SyscallResult {
        const FIONREAD: u32 = 0x541b;
        const FIONBIO: u32 = 0x5421;
        const FIONCLEX: u32 = 0x5450;
        const FIOCLEX: u32 = 0x5451;
        const FIOASYNC: u32 = 0x5452;
        self.get_pipe(descriptor)?;
        Err(match request as u32 {
            // Linux supports these requests on a pipe.
            FIONREAD | FIONBIO | FIONCLEX | FIOCLEX | FIOASYNC => SyscallError::Unsupported(ENOTTY),
            _ => SyscallError::Errno(ENOTTY),
        })
    }

    /// Every open pipe is ready.
    pub(super) fn sys_poll(&mut self, entries: u64, count: u64) -> SyscallResult {
        const POLLIN: u64 = 1;
        const POLLOUT: u64 = 4;
        const POLLNVAL: u64 = 0x20;
        let mut ready_count = 0;
        for entry in (0..u64::from(count as u32)).map(|index| entries.wrapping_add(8 * index)) {
            let descriptor = self.read_word(entry, 0, Width::Bits32)?;
            let requested = self.read_word(entry, 1, Width::Bits32)? & 0xffff;
            let ready_events = match self.get_pipe(descriptor) {
                Ok(Pipe::Stdin) => requested & POLLIN,
                Ok(_) => requested & POLLOUT,
                Err(_) if (descriptor as i32) < 0 => 0,
                Err(_) => POLLNVAL,
            };
            self.write_words(entry + 4, &[requested | ready_events << 16], Width::Bits32)?;
            ready_count += u64::from(ready_events != 0);
        }
        Ok(ready_count)
    }

    /// Fills x86-64's `struct stat`, or i386's `struct stat64`.
    pub(super) fn sys_fstat(&mut self, descriptor: u64, buffer: u64) -> SyscallResult {
        match self.width {
            Width::Bits64 => self.write_pipe_status(descriptor, buffer, 144, 24, 56),
            Width::Bits32 => self.write_pipe_status(descriptor, buffer, 96, 16, 52),
        }
    }

    pub(super) fn sys_statx(&mut self, descriptor: u64, buffer: u64) -> SyscallResult {
        const STATX_BASIC_STATS: u64 = 0x7ff;
        self.write_pipe_status(descriptor, buffer, 256, 28, 4)?;
        self.write_words(buffer, &[STATX_BASIC_STATS], Width::Bits32)
    }

    fn write_pipe_status(
        &mut self,
        descriptor: u64,
        buffer: u64,
        length: u64,
        mode_offset: usize,
        block_size_offset: usize,
    ) -> SyscallResult {
        self.get_pipe(descriptor)?;
        let status = self.get_output_buffer(buffer, length)?;
        status[mode_offset..][..2].copy_from_slice(&PIPE_MODE.to_le_bytes());
        status[block_size_offset..][..4].copy_from_slice(&PIPE_BLOCK_BYTES.to_le_bytes());
        Ok(0)
    }

    /// Only an empty path, which refers to the descriptor itself, is supported.
    pub(super) fn require_empty_path(&self, path: u64) -> Result<(), SyscallError> {
        match self.memory.get_readable_bytes(path, 1).ok_or(EFAULT)? {
            [0] => Ok(()),
            _ => Err(SyscallError::Unsupported(ENOENT)),
        }
    }

    /// Rust's runtime opens `/proc/self/maps` once, with `O_CLOEXEC`, and tolerates a failure. Any
    /// other `open` comes from the program, and is reported as unsupported.
    pub(super) fn reject_open(&mut self, path: u64, flags: u64) -> SyscallError {
        const O_CLOEXEC: u64 = 0o2_000_000;
        let is_runtime_call = flags & O_CLOEXEC != 0
            && self.is_path(path, c"/proc/self/maps")
            && !replace(&mut self.process.descriptors.has_opened_maps, true);
        if is_runtime_call {
            SyscallError::Errno(ENOENT)
        } else {
            SyscallError::Unsupported(ENOENT)
        }
    }

    /// glibc's start-up code reads the link `/proc/self/exe` once, and tolerates a failure.
    pub(super) fn reject_readlink(&mut self, path: u64) -> SyscallError {
        let is_runtime_call = self.is_path(path, c"/proc/self/exe")
            && !replace(&mut self.process.descriptors.has_read_executable_link, true);
        if is_runtime_call {
            SyscallError::Errno(ENOENT)
        } else {
            SyscallError::Unsupported(ENOENT)
        }
    }

    fn is_path(&self, address: u64, path: &CStr) -> bool {
        let expected = path.to_bytes_with_nul();
        self.memory.get_readable_bytes(address, expected.len() as u64) == Some(expected)
    }
}
