//! Signals that a program sends to itself. They can terminate it, but no handler is ever run.

use super::thread::PROCESS_ID;
use super::{EINVAL, ESRCH, Syscall, SyscallError, SyscallResult};
use crate::{Memory, Process, Signal, Streams, Termination, UnsupportedOperation};
use stackmon::{Exception, Width};

const SIGNAL_COUNT: usize = 64;
const SIG_DFL: u64 = 0;
const SIG_IGN: u64 = 1;
/// SIGKILL and SIGSTOP.
const UNCATCHABLE: u64 = get_signal_bit(9) | get_signal_bit(19);
/// SIGCHLD, SIGCONT, SIGURG and SIGWINCH.
const IGNORED_BY_DEFAULT: u64 =
    get_signal_bit(17) | get_signal_bit(18) | get_signal_bit(23) | get_signal_bit(28);

const fn get_signal_bit(signal: u32) -> u64 {
    1 << (signal - 1)
}

#[derive(Clone)]
pub(crate) struct Signals {
    /// Each `struct sigaction` as words, the handler first.
    actions: [[u64; 5]; SIGNAL_COUNT],
    blocked: u64,
    pending: u64,
}

impl Default for Signals {
    fn default() -> Self {
        Self { actions: [[SIG_DFL; 5]; SIGNAL_COUNT], blocked: 0, pending: 0 }
    }
}

impl Signals {
    fn deliver_pending(&mut self) -> SyscallResult {
        for number in 1..=SIGNAL_COUNT as u32 {
            if self.pending & !self.blocked & get_signal_bit(number) == 0 {
                continue;
            }
            self.pending &= !get_signal_bit(number);
            let signal = Signal(number as u8);
            match self.actions[number as usize - 1][0] {
                SIG_IGN => {}
                SIG_DFL if IGNORED_BY_DEFAULT & get_signal_bit(number) != 0 => {}
                SIG_DFL => return Err(SyscallError::Terminate(Termination::Signal(signal))),
                _ => {
                    return Err(SyscallError::Terminate(Termination::Unsupported(
                        UnsupportedOperation::SignalHandler(signal),
                    )));
                }
            }
        }
        Ok(0)
    }
}

impl Process {
    /// The signal that Linux sends for `exception` and the address of the program's handler, if it
    /// has one.
    pub fn find_signal_handler(&self, exception: Exception) -> Option<(Signal, u64)> {
        let signal = Signal::for_exception(exception);
        let handler = self.signals.actions[usize::from(signal.0) - 1][0];
        // A fault that the program blocks or ignores kills it.
        let is_handled =
            handler > SIG_IGN && self.signals.blocked & get_signal_bit(signal.0.into()) == 0;
        is_handled.then_some((signal, handler))
    }
}

fn validate_signal(signal: u64) -> Result<u32, SyscallError> {
    Some(signal as u32).filter(|signal| (1..=SIGNAL_COUNT as u32).contains(signal)).ok_or(EINVAL)
}

impl<M: Memory, S: Streams> Syscall<'_, M, S> {
    pub(super) fn sys_sigaction(&mut self, signal: u64, new: u64, old: u64) -> SyscallResult {
        let signal = validate_signal(signal)?;
        // Handler, flags and restorer, then a mask of 64 bits.
        let word_count = 3 + 8 / self.width.get_byte_count() as usize;
        let previous = self.process.signals.actions[signal as usize - 1];
        if new != 0 {
            if UNCATCHABLE & get_signal_bit(signal) != 0 {
                return Err(EINVAL);
            }
            for index in 0..word_count {
                self.process.signals.actions[signal as usize - 1][index] =
                    self.read_word(new, index as u64, self.width)?;
            }
        }
        self.write_optional_words(old, &previous[..word_count], self.width)
    }

    pub(super) fn sys_sigprocmask(
        &mut self,
        how: u64,
        new: u64,
        old: u64,
        mask: Width,
    ) -> SyscallResult {
        const SIG_BLOCK: u32 = 0;
        const SIG_UNBLOCK: u32 = 1;
        const SIG_SETMASK: u32 = 2;
        let previous = self.process.signals.blocked;
        if new != 0 {
            let set = self.read_word(new, 0, mask)? & !UNCATCHABLE;
            self.process.signals.blocked = match how as u32 {
                SIG_BLOCK => previous | set,
                SIG_UNBLOCK => previous & !set,
                SIG_SETMASK => previous & !mask.truncate(u64::MAX) | set,
                _ => return Err(EINVAL),
            };
        }
        self.write_optional_words(old, &[previous], mask)?;
        self.process.signals.deliver_pending()
    }

    /// No handler is ever run, so the alternate signal stack is always disabled.
    pub(super) fn sys_sigaltstack(&mut self, old: u64) -> SyscallResult {
        const SS_DISABLE: u64 = 2;
        self.write_optional_words(old, &[0, SS_DISABLE, 0], self.width)
    }

    pub(super) fn sys_kill(&mut self, target: u64, signal: u64) -> SyscallResult {
        const OWN_GROUP: u64 = 0;
        if ![OWN_GROUP, PROCESS_ID].contains(&u64::from(target as u32)) {
            return Err(ESRCH);
        }
        if signal as u32 != 0 {
            self.process.signals.pending |= get_signal_bit(validate_signal(signal)?);
        }
        self.process.signals.deliver_pending()
    }
}
