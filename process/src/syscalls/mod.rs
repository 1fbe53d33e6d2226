//! Linux system calls, for a single thread with three pipes and no file system.

mod deterministic;
mod io;
mod memory;
mod numbers;
mod signals;
mod thread;

pub(crate) use {deterministic::DeterministicState, io::Descriptors, signals::Signals};

use crate::cpu::INITIAL_RFLAGS;
use crate::{Memory, Process, Streams, Termination, UnsupportedOperation};
use numbers::SyscallKind;
use serde::{Deserialize, Serialize};
use stackmon::{Registers, Width};

/// The instruction that made a system call. It determines the numbering and the argument registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Convention {
    /// `syscall`: the x86-64 calls.
    Syscall,
    /// `int 0x80`: the i386 calls, even from 64-bit code.
    Int80,
}

/// What the engine must do after a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Continue execution.
    None,
    /// Set the base of fs.
    FsBase(u64),
    /// Set the base of gs.
    GsBase(u64),
    /// Make [`Effect::THREAD_AREA_SELECTOR`] a flat, writable data segment with this base.
    ThreadArea(u32),
    /// End the run.
    Terminate(Termination),
}

impl Effect {
    /// The selector that 32-bit libc loads into gs: entry 12 of the GDT, as on x86-64 Linux.
    pub const THREAD_AREA_SELECTOR: u16 = 12 << 3 | 3;
}

/// A system call that failed because it needs a Linux facility that is not emulated, such as files
/// or more memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnsupportedSyscall {
    /// The system call table that `number` belongs to.
    pub convention: Convention,
    /// The system call number.
    pub number: u32,
    /// The error number that the call returned.
    pub errno: u16,
    /// If the call set `RLIMIT_STACK`, the stack size with which it would have succeeded.
    pub required_stack_bytes: Option<u64>,
}

impl UnsupportedSyscall {
    /// The maximum number of distinct unsupported system calls that a run records.
    pub const MAX_RECORDED: usize = 16;
}

/// Why a system call did not succeed.
#[derive(Clone, Copy, Debug)]
enum SyscallError {
    /// Linux would return the same error.
    Errno(u16),
    /// The call might succeed on Linux, so the report lists it.
    Unsupported(u16),
    /// Unsupported: a change of `RLIMIT_STACK` that needs a stack of this size.
    StackLimit(u64),
    /// Unsupported: `brk` beyond `PROGRAM_AREA`. It returns the unchanged break, not an errno.
    HeapLimit,
    Terminate(Termination),
}

const EPERM: u16 = 1;
const ENOENT: u16 = 2;
const ESRCH: SyscallError = SyscallError::Errno(3);
const EBADF: SyscallError = SyscallError::Errno(9);
const EAGAIN: u16 = 11;
const ENOMEM: u16 = 12;
const EFAULT: SyscallError = SyscallError::Errno(14);
const EEXIST: SyscallError = SyscallError::Errno(17);
const EINVAL: SyscallError = SyscallError::Errno(22);
const ENOTTY: u16 = 25;
const ESPIPE: SyscallError = SyscallError::Errno(29);
const ENOSYS: u16 = 38;

type SyscallResult = Result<u64, SyscallError>;

/// The state of one system call in progress.
struct Syscall<'a, M, S> {
    process: &'a mut Process,
    memory: &'a mut M,
    streams: &'a mut S,
    /// The size of `long` and of a pointer.
    width: Width,
    effect: Effect,
}

impl Process {
    /// Executes the system call that `registers` describe. `registers.rip` is already past the
    /// instruction.
    ///
    /// This makes all changes to the integer registers, including those of the `syscall`
    /// instruction itself.
    pub fn handle_syscall(
        &mut self,
        convention: Convention,
        registers: &mut Registers,
        memory: &mut impl Memory,
        streams: &mut impl Streams,
    ) -> Effect {
        const RAX: usize = 0;
        const RCX: usize = 1;
        const R11: usize = 11;
        let (width, argument_registers) = match convention {
            Convention::Syscall => {
                registers.general[RCX] = registers.rip;
                // The CPU copies rflags to r11, including undefined flags. The ABI leaves r11
                // unspecified, and a fixed value keeps both engines' stacks equal when it is
                // spilled.
                registers.general[R11] = INITIAL_RFLAGS;
                (Width::Bits64, [7, 6, 2, 10, 8, 9])
            }
            Convention::Int80 => (Width::Bits32, [3, 1, 2, 6, 7, 5]),
        };
        let number = registers.general[RAX] as u32;
        let arguments = argument_registers.map(|index| width.truncate(registers.general[index]));

        let mut syscall = Syscall { process: self, memory, streams, width, effect: Effect::None };
        let result = match numbers::find_syscall(convention, number) {
            Some(kind) => syscall.dispatch_syscall(kind, arguments),
            None => Err(SyscallError::Unsupported(ENOSYS)),
        };
        let effect = syscall.effect;
        let unsupported =
            |errno| UnsupportedSyscall { convention, number, errno, required_stack_bytes: None };
        let unsupported = match result {
            Err(SyscallError::Unsupported(errno)) => Some(unsupported(errno)),
            Err(SyscallError::HeapLimit) => Some(unsupported(ENOMEM)),
            Err(SyscallError::StackLimit(bytes)) => {
                Some(UnsupportedSyscall { required_stack_bytes: Some(bytes), ..unsupported(EPERM) })
            }
            _ => None,
        };
        if let Some(unsupported) =
            unsupported.filter(|unsupported| !self.unsupported_syscalls.contains(unsupported))
        {
            self.unsupported_syscalls.push(unsupported).ok();
        }
        registers.general[RAX] = self.width.truncate(match result {
            Ok(value) => value,
            Err(SyscallError::Errno(errno) | SyscallError::Unsupported(errno)) => {
                u64::from(errno).wrapping_neg()
            }
            Err(SyscallError::StackLimit(_)) => u64::from(EPERM).wrapping_neg(),
            Err(SyscallError::HeapLimit) => self.heap.end,
            Err(SyscallError::Terminate(end)) => return Effect::Terminate(end),
        });
        effect
    }
}

impl<M: Memory, S: Streams> Syscall<'_, M, S> {
    fn dispatch_syscall(
        &mut self,
        kind: SyscallKind,
        [a, b, c, d, e, _]: [u64; 6],
    ) -> SyscallResult {
        match kind {
            SyscallKind::Read => self.sys_read(a, b, c),
            SyscallKind::Write => self.sys_write(a, b, c),
            SyscallKind::Readv => self.transfer_vectored(a, b, c, Self::sys_read),
            SyscallKind::Writev => self.transfer_vectored(a, b, c, Self::sys_write),
            SyscallKind::Close => self.sys_close(a),
            SyscallKind::Dup => self.sys_dup(a, None),
            SyscallKind::Dup2 => self.sys_dup(a, Some(b)),
            SyscallKind::Fcntl => self.sys_fcntl(a, b),
            SyscallKind::Poll => self.sys_poll(a, b),
            SyscallKind::Seek => self.get_pipe(a).and(Err(ESPIPE)),
            SyscallKind::Ioctl => self.sys_ioctl(a, b),
            SyscallKind::Fstat => self.sys_fstat(a, b),
            SyscallKind::Fstatat => self.require_empty_path(b).and_then(|()| self.sys_fstat(a, c)),
            SyscallKind::Statx => self.require_empty_path(b).and_then(|()| self.sys_statx(a, e)),
            SyscallKind::Open => Err(self.reject_open(a, b)),
            SyscallKind::OpenAt => Err(self.reject_open(b, c)),
            SyscallKind::Readlink => Err(self.reject_readlink(a)),
            SyscallKind::ReadlinkAt => Err(self.reject_readlink(b)),
            SyscallKind::OtherPathCall => Err(SyscallError::Unsupported(ENOENT)),

            SyscallKind::Brk => self.sys_brk(a),
            SyscallKind::Mmap => self.sys_mmap(a, b, c, d),
            SyscallKind::Munmap => self.sys_munmap(a, b),
            SyscallKind::Mprotect => self.sys_mprotect(a, b, c),
            SyscallKind::Mremap => self.sys_mremap(a, b, c, d),
            SyscallKind::Madvise => self.sys_madvise(a, b, c),

            SyscallKind::Time => self.sys_time(a),
            SyscallKind::Gettimeofday => self.sys_gettimeofday(a),
            SyscallKind::ClockGettime => self.sys_clock_gettime(a, b, self.width),
            SyscallKind::ClockGettime64 => self.sys_clock_gettime(a, b, Width::Bits64),
            SyscallKind::ClockGetres => self.sys_clock_getres(b, self.width),
            SyscallKind::ClockGetres64 => self.sys_clock_getres(b, Width::Bits64),
            SyscallKind::Nanosleep => self.sys_clock_nanosleep(0, 0, a, self.width),
            SyscallKind::ClockNanosleep => self.sys_clock_nanosleep(a, b, c, self.width),
            SyscallKind::ClockNanosleep64 => self.sys_clock_nanosleep(a, b, c, Width::Bits64),
            SyscallKind::Getrandom => self.sys_getrandom(a, b),

            SyscallKind::Sigaction => self.sys_sigaction(a, b, c),
            SyscallKind::Sigprocmask => self.sys_sigprocmask(a, b, c, Width::Bits64),
            SyscallKind::Sigprocmask32 => self.sys_sigprocmask(a, b, c, Width::Bits32),
            SyscallKind::Sigaltstack => self.sys_sigaltstack(b),
            SyscallKind::Kill => self.sys_kill(a, b),
            SyscallKind::Tgkill => self.sys_kill(b, c),

            SyscallKind::Exit => Err(SyscallError::Terminate(Termination::Exit(a as u8))),
            SyscallKind::Clone => {
                Err(SyscallError::Terminate(Termination::Unsupported(UnsupportedOperation::Thread)))
            }
            SyscallKind::ProcessId => Ok(thread::PROCESS_ID),
            SyscallKind::UserId => Ok(crate::initial_stack::USER_ID),
            SyscallKind::ArchPrctl => self.sys_arch_prctl(a, b),
            SyscallKind::SetThreadArea => self.sys_set_thread_area(a),
            SyscallKind::Getrlimit => self.sys_prlimit(a, 0, b, self.width),
            SyscallKind::Setrlimit => self.sys_prlimit(a, b, 0, self.width),
            SyscallKind::Prlimit => self.sys_prlimit(b, c, d, Width::Bits64),
            SyscallKind::SchedGetaffinity => self.sys_sched_getaffinity(b, c),
            SyscallKind::Sysinfo => self.sys_sysinfo(a),
            SyscallKind::Uname => self.sys_uname(a),
            SyscallKind::Futex => Self::sys_futex(b),
            SyscallKind::NoOp => Ok(0),
            SyscallKind::Optional => Err(SyscallError::Errno(ENOSYS)),
        }
    }

    /// Reads the `index`th word of an array or structure.
    fn read_word(&self, address: u64, index: u64, width: Width) -> SyscallResult {
        let address = address.wrapping_add(index * width.get_byte_count());
        let bytes =
            self.memory.get_readable_bytes(address, width.get_byte_count()).ok_or(EFAULT)?;
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        Ok(u64::from_le_bytes(word))
    }

    /// Writes consecutive words, and returns 0.
    fn write_words(&mut self, address: u64, words: &[u64], width: Width) -> SyscallResult {
        let bytes = self.get_output_buffer(address, words.len() as u64 * width.get_byte_count())?;
        for (destination, word) in bytes.chunks_mut(width.get_byte_count() as usize).zip(words) {
            destination.copy_from_slice(&word.to_le_bytes()[..destination.len()]);
        }
        Ok(0)
    }

    /// Like [`Self::write_words`], but does nothing if `address` is null.
    fn write_optional_words(&mut self, address: u64, words: &[u64], width: Width) -> SyscallResult {
        if address == 0 { Ok(0) } else { self.write_words(address, words, width) }
    }

    /// Zeroes and returns the output structure at `address`.
    fn get_output_buffer(&mut self, address: u64, length: u64) -> Result<&mut [u8], SyscallError> {
        let bytes = self.memory.get_writable_bytes(address, length).ok_or(EFAULT)?;
        bytes.fill(0);
        Ok(bytes)
    }
}
