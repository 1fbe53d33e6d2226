//! System calls for thread state, resource limits and system information.

use super::{EAGAIN, EINVAL, ENOSYS, EPERM, Effect, Syscall, SyscallError, SyscallResult};
use crate::layout::{ADDRESS_SPACE_BYTES, MAX_STACK_BYTES, PAGE_BYTES};
use crate::{Memory, Streams};
use stackmon::Width;

pub(super) const PROCESS_ID: u64 = 100;

impl<M: Memory, S: Streams> Syscall<'_, M, S> {
    pub(super) fn sys_arch_prctl(&mut self, request: u64, base: u64) -> SyscallResult {
        const ARCH_SET_GS: u32 = 0x1001;
        const ARCH_SET_FS: u32 = 0x1002;
        const ARCH_GET_FS: u32 = 0x1003;
        const ARCH_GET_GS: u32 = 0x1004;
        const USER_SPACE_END: u64 = 1 << 47;
        self.effect = match request as u32 {
            _ if self.width == Width::Bits32 => return Err(EINVAL),
            ARCH_SET_FS | ARCH_SET_GS if base >= USER_SPACE_END => {
                return Err(SyscallError::Errno(EPERM));
            }
            ARCH_SET_FS => Effect::FsBase(base),
            ARCH_SET_GS => Effect::GsBase(base),
            ARCH_GET_FS | ARCH_GET_GS => return Err(SyscallError::Unsupported(ENOSYS)),
            _ => return Err(EINVAL),
        };
        Ok(0)
    }

    /// Reads a `struct user_desc`, which starts with the entry's number and the segment's base.
    pub(super) fn sys_set_thread_area(&mut self, descriptor: u64) -> SyscallResult {
        const ANY_ENTRY: u64 = u32::MAX as u64;
        const ENTRY: u64 = Effect::THREAD_AREA_SELECTOR as u64 >> 3;
        if ![ANY_ENTRY, ENTRY].contains(&self.read_word(descriptor, 0, Width::Bits32)?) {
            return Err(EINVAL);
        }
        self.effect = Effect::ThreadArea(self.read_word(descriptor, 1, Width::Bits32)? as u32);
        self.write_words(descriptor, &[ENTRY], Width::Bits32)
    }

    pub(super) fn sys_prlimit(
        &mut self,
        resource: u64,
        new: u64,
        old: u64,
        field_width: Width,
    ) -> SyscallResult {
        const RLIMIT_STACK: u32 = 3;
        const RLIM_INFINITY: u64 = u64::MAX;
        let is_stack = resource as u32 == RLIMIT_STACK;
        let stack_bytes = self.process.layout.get_extent().get_byte_count();
        if new != 0 {
            if !is_stack {
                return Err(SyscallError::Unsupported(EPERM));
            }
            // The stack's size is fixed, so only a limit that equals it can be granted.
            let requested = self.read_word(new, 0, field_width)?;
            let required_bytes = requested.clamp(16, MAX_STACK_BYTES).next_multiple_of(16);
            if required_bytes != stack_bytes {
                return Err(SyscallError::StackLimit(required_bytes));
            }
        }
        // As by default on Linux, the stack has a soft limit and no hard one.
        let soft_limit = if is_stack { stack_bytes } else { RLIM_INFINITY };
        self.write_optional_words(old, &[soft_limit, RLIM_INFINITY], field_width)
    }

    pub(super) fn sys_sched_getaffinity(&mut self, length: u64, mask: u64) -> SyscallResult {
        const ONE_CPU: u64 = 1;
        if length < self.width.get_byte_count() {
            return Err(EINVAL);
        }
        self.write_words(mask, &[ONE_CPU], self.width)?;
        Ok(self.width.get_byte_count())
    }

    /// glibc's `qsort` queries the memory size to choose its algorithm.
    pub(super) fn sys_sysinfo(&mut self, info: u64) -> SyscallResult {
        const PAGE_COUNT: u64 = ADDRESS_SPACE_BYTES / PAGE_BYTES;
        // The fields are: uptime, three load averages, total and free memory, four more sizes, the
        // process count, two more sizes, and the unit of all sizes.
        let words = [0, 0, 0, 0, PAGE_COUNT, PAGE_COUNT, 0, 0, 0, 0, 1, 0, 0, PAGE_BYTES];
        self.write_words(info, &words, self.width)
    }

    pub(super) fn sys_uname(&mut self, names: u64) -> SyscallResult {
        const FIELD_BYTES: usize = 65;
        let fields = ["Linux", "stackmon", "6.1.0", "#1", "x86_64", "(none)"];
        let output = self.get_output_buffer(names, (fields.len() * FIELD_BYTES) as u64)?;
        for (destination, field) in output.chunks_mut(FIELD_BYTES).zip(fields) {
            destination[..field.len()].copy_from_slice(field.as_bytes());
        }
        Ok(0)
    }

    /// There is only one thread, so a wake has no waiter and a wait would never end.
    pub(super) fn sys_futex(operation: u64) -> SyscallResult {
        const FUTEX_WAKE: u64 = 1;
        const FUTEX_WAKE_BITSET: u64 = 10;
        match operation & 0x7f {
            FUTEX_WAKE | FUTEX_WAKE_BITSET => Ok(0),
            _ => Err(SyscallError::Unsupported(EAGAIN)),
        }
    }
}
