//! The numbers of the supported system calls, from Linux's `syscall_64.tbl` and `syscall_32.tbl`.

use super::Convention;

/// A supported system call. Calls that are emulated identically share a variant.
#[derive(Clone, Copy, Debug)]
pub(super) enum SyscallKind {
    ArchPrctl,
    Brk,
    ClockGetres,
    ClockGetres64,
    ClockGettime,
    ClockGettime64,
    ClockNanosleep,
    ClockNanosleep64,
    Clone,
    Close,
    Dup,
    Dup2,
    Exit,
    Fcntl,
    Fstat,
    Fstatat,
    Futex,
    Getrandom,
    Getrlimit,
    Gettimeofday,
    Ioctl,
    Kill,
    Madvise,
    Mmap,
    Mprotect,
    Mremap,
    Munmap,
    Nanosleep,
    Open,
    OpenAt,
    Poll,
    Prlimit,
    ProcessId,
    Read,
    Readlink,
    ReadlinkAt,
    Readv,
    SchedGetaffinity,
    Seek,
    Setrlimit,
    SetThreadArea,
    Sigaction,
    Sigaltstack,
    Sigprocmask,
    /// With a mask of 32 bits, which i386's `swapcontext` still uses.
    Sigprocmask32,
    Statx,
    Sysinfo,
    Tgkill,
    Time,
    Uname,
    UserId,
    Write,
    Writev,
    /// Any other call that takes a path.
    OtherPathCall,
    /// A call that has an effect only if there is a second thread.
    NoOp,
    /// A call that libc probes for, and does not need.
    Optional,
}

pub(super) fn find_syscall(convention: Convention, number: u32) -> Option<SyscallKind> {
    use Convention::{Int80, Syscall};
    Some(match (convention, number) {
        (Syscall, 0) | (Int80, 3) => SyscallKind::Read,
        (Syscall, 1) | (Int80, 4) => SyscallKind::Write,
        (Syscall, 19) | (Int80, 145) => SyscallKind::Readv,
        (Syscall, 20) | (Int80, 146) => SyscallKind::Writev,
        (Syscall, 3) | (Int80, 6) => SyscallKind::Close,
        (Syscall, 32) | (Int80, 41) => SyscallKind::Dup,
        (Syscall, 33) | (Int80, 63) => SyscallKind::Dup2,
        (Syscall, 72) | (Int80, 55 | 221) => SyscallKind::Fcntl,
        (Syscall, 7) | (Int80, 168) => SyscallKind::Poll,
        // lseek, _llseek
        (Syscall, 8) | (Int80, 19 | 140) => SyscallKind::Seek,
        (Syscall, 16) | (Int80, 54) => SyscallKind::Ioctl,
        (Syscall, 5) | (Int80, 197) => SyscallKind::Fstat,
        (Syscall, 262) | (Int80, 300) => SyscallKind::Fstatat,
        (Syscall, 332) | (Int80, 383) => SyscallKind::Statx,
        (Syscall, 2) | (Int80, 5) => SyscallKind::Open,
        (Syscall, 257) | (Int80, 295) => SyscallKind::OpenAt,
        (Syscall, 89) | (Int80, 85) => SyscallKind::Readlink,
        (Syscall, 267) | (Int80, 305) => SyscallKind::ReadlinkAt,
        // stat, lstat, access, faccessat
        (Syscall, 4 | 6 | 21 | 269) | (Int80, 195 | 196 | 33 | 307) => SyscallKind::OtherPathCall,

        (Syscall, 12) | (Int80, 45) => SyscallKind::Brk,
        // mmap, mmap2
        (Syscall, 9) | (Int80, 192) => SyscallKind::Mmap,
        (Syscall, 11) | (Int80, 91) => SyscallKind::Munmap,
        (Syscall, 10) | (Int80, 125) => SyscallKind::Mprotect,
        (Syscall, 25) | (Int80, 163) => SyscallKind::Mremap,
        (Syscall, 28) | (Int80, 219) => SyscallKind::Madvise,

        (Syscall, 201) | (Int80, 13) => SyscallKind::Time,
        (Syscall, 96) | (Int80, 78) => SyscallKind::Gettimeofday,
        (Syscall, 228) | (Int80, 265) => SyscallKind::ClockGettime,
        (Int80, 403) => SyscallKind::ClockGettime64,
        (Syscall, 229) | (Int80, 266) => SyscallKind::ClockGetres,
        (Int80, 406) => SyscallKind::ClockGetres64,
        (Syscall, 35) | (Int80, 162) => SyscallKind::Nanosleep,
        (Syscall, 230) | (Int80, 267) => SyscallKind::ClockNanosleep,
        (Int80, 407) => SyscallKind::ClockNanosleep64,
        (Syscall, 318) | (Int80, 355) => SyscallKind::Getrandom,

        (Syscall, 13) | (Int80, 174) => SyscallKind::Sigaction,
        (Syscall, 14) | (Int80, 175) => SyscallKind::Sigprocmask,
        (Int80, 126) => SyscallKind::Sigprocmask32,
        (Syscall, 131) | (Int80, 186) => SyscallKind::Sigaltstack,
        // kill, tkill
        (Syscall, 62 | 200) | (Int80, 37 | 238) => SyscallKind::Kill,
        (Syscall, 234) | (Int80, 270) => SyscallKind::Tgkill,

        // exit, exit_group
        (Syscall, 60 | 231) | (Int80, 1 | 252) => SyscallKind::Exit,
        // clone, fork, vfork, clone3
        (Syscall, 56 | 57 | 58 | 435) | (Int80, 120 | 2 | 190 | 435) => SyscallKind::Clone,
        // getpid, gettid, set_tid_address
        (Syscall, 39 | 186 | 218) | (Int80, 20 | 224 | 258) => SyscallKind::ProcessId,
        // getuid, getgid, geteuid, getegid
        (Syscall, 102 | 104 | 107 | 108) | (Int80, 199..=202) => SyscallKind::UserId,
        (Syscall, 158) | (Int80, 384) => SyscallKind::ArchPrctl,
        (Int80, 243) => SyscallKind::SetThreadArea,
        (Syscall, 97) | (Int80, 191) => SyscallKind::Getrlimit,
        (Syscall, 160) | (Int80, 75) => SyscallKind::Setrlimit,
        (Syscall, 302) | (Int80, 340) => SyscallKind::Prlimit,
        (Syscall, 204) | (Int80, 242) => SyscallKind::SchedGetaffinity,
        (Syscall, 99) | (Int80, 116) => SyscallKind::Sysinfo,
        (Syscall, 63) | (Int80, 122) => SyscallKind::Uname,
        (Syscall, 202) | (Int80, 240 | 422) => SyscallKind::Futex,
        // sched_yield, set_robust_list
        (Syscall, 24 | 273) | (Int80, 158 | 311) => SyscallKind::NoOp,
        // rseq
        (Syscall, 334) | (Int80, 386) => SyscallKind::Optional,
        _ => return None,
    })
}
