//! The process and thread state that translated code needs: the probe page, signal handlers that
//! turn a fault into a JIT exit, and the gs base.

#![expect(unsafe_code)]

use super::mapping::{HOST_PAGE_BYTES, Mapping};
use libc::{SIGBUS, SIGFPE, SIGSEGV, c_int, c_void, sigaction, siginfo_t};
use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;

/// The only readable page between an inaccessible page and 4 inaccessible GiB. Translated code
/// checks a value by reading at that offset, which does not change the flags. The address fits a
/// 32-bit displacement.
pub(super) const PROBE_PAGE: Range<i64> = 0x7000_0000..0x7000_0000 + HOST_PAGE_BYTES as i64;

/// Readable zeros after those 4 GiB, twice the size of the largest stack.
pub(super) const PROBE_AREA: Range<i64> = PROBE_PAGE.end + (4 << 30)..PROBE_PAGE.end + (6 << 30);

const SIGNALS: [c_int; 3] = [SIGSEGV, SIGBUS, SIGFPE];
static PREVIOUS_HANDLERS: OnceLock<[sigaction; 3]> = OnceLock::new();

/// The address range of the translated code that a thread is running.
#[derive(Clone, Copy)]
pub(super) struct ActiveCode {
    pub start: usize,
    pub end: usize,
    /// The address at which a fault resumes, with the faulting address in r11.
    pub exit: usize,
}

thread_local! {
    static ACTIVE_CODE: Cell<Option<ActiveCode>> = const { Cell::new(None) };
    static GS_BASE: Cell<usize> = const { Cell::new(0) };
}

/// Sets up the process on the first call, and returns whether translated code can run in it.
pub(super) fn is_ready() -> bool {
    static PROBES: OnceLock<Option<Mapping>> = OnceLock::new();
    let set_up = || {
        let start = PROBE_PAGE.start as usize - HOST_PAGE_BYTES;
        let mapping = Mapping::new(start, PROBE_AREA.end as usize - start).ok()?;
        for probe in [PROBE_PAGE, PROBE_AREA] {
            let range = probe.start as usize - start..probe.end as usize - start;
            mapping.set_permissions(range, libc::PROT_READ).ok()?;
        }
        (mapping.get_pointer(0).addr() == start && install_handlers()).then_some(mapping)
    };
    PROBES.get_or_init(set_up).is_some()
}

/// Calls `enter` with the gs base at `memory`, and with faults in `code` turned into JIT exits.
pub(super) fn run_in_guest(code: ActiveCode, memory: *mut u8, enter: impl FnOnce()) {
    const ARCH_SET_GS: c_int = 0x1001;
    if GS_BASE.replace(memory.addr()) != memory.addr() {
        // SAFETY: the set is plain data, and nothing else in a 64-bit Linux process uses gs.
        let result = unsafe {
            // A fault whose signal is blocked would kill the process.
            let mut set = std::mem::zeroed();
            for signal in SIGNALS {
                libc::sigaddset(&mut set, signal);
            }
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
            libc::syscall(libc::SYS_arch_prctl, ARCH_SET_GS, memory)
        };
        assert_eq!(result, 0, "ARCH_SET_GS accepts any user address");
    }
    ACTIVE_CODE.set(Some(code));
    enter();
    ACTIVE_CODE.set(None);
}

fn install_handlers() -> bool {
    // SAFETY: `sigaction` is plain data, and `handle_fault` has the signature that SA_SIGINFO
    // requires.
    unsafe {
        let mut action: sigaction = std::mem::zeroed();
        PREVIOUS_HANDLERS.get_or_init(|| {
            SIGNALS.map(|signal| {
                let mut previous = action;
                sigaction(signal, std::ptr::null(), &mut previous);
                previous
            })
        });
        action.sa_sigaction = handle_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        SIGNALS.iter().all(|&signal| sigaction(signal, &action, std::ptr::null_mut()) == 0)
    }
}

/// # Safety
/// Only the kernel calls this.
unsafe extern "C" fn handle_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both pointers, and they are valid until the handler returns.
    let was_sent = unsafe { (*info).si_code } <= 0;
    // SAFETY: as above.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    let rip = registers[libc::REG_RIP as usize];
    if let Some(code) = ACTIVE_CODE.get()
        && (code.start..code.end).contains(&(rip as usize))
        && !was_sent
    {
        registers[libc::REG_R11 as usize] = rip;
        registers[libc::REG_RIP as usize] = code.exit as i64;
        return;
    }
    let mut previous = PREVIOUS_HANDLERS.get().into_iter().flatten().zip(SIGNALS);
    if let Some((action, _)) = previous.find(|&(_, number)| number == signal) {
        // SAFETY: both calls are async-signal-safe. On return the fault recurs and reaches the
        // previous handler.
        unsafe {
            sigaction(signal, action, std::ptr::null_mut());
            if was_sent {
                libc::raise(signal);
            }
        }
    }
}
