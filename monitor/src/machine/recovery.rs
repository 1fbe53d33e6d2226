//! Runs a closure, and returns a fault in it as a value.

#![expect(clippy::result_large_err, reason = "there is no heap on which to box a report")]

use super::cpu_state::{CpuState, FaultPhase};
use super::registry::PinnedStack;
use super::{Stack, output};
use crate::{Report, Usage};
use core::arch::naked_asm;
use core::ptr;
use core::sync::atomic::Ordering::SeqCst;

/// A recovery point: the state from which execution resumes after a fault, and the fault's report.
#[repr(C)]
pub(super) struct RecoveryPoint {
    /// Written by [`call_with_recovery`].
    rsp: u64,
    /// This CPU's innermost `catch` at the time when this value was created.
    outer: *mut RecoveryPoint,
    pub report: Report,
}

/// Runs `work`, and returns a report if it faults on any stack.
///
/// A panic is also returned if the panic handler calls [`report_panic`](crate::report_panic).
/// Recovery restores rflags, cs and the callee-saved registers. The other segment registers, and
/// the SSE and x87 state, keep their values from the time of the fault.
///
/// ```no_run
/// // SAFETY: the closure holds no lock or resource.
/// let outcome = unsafe { stackmon::catch(|| (0xdead_0000 as *const u8).read_volatile()) };
/// assert_eq!(outcome.unwrap_err().caught().unwrap().fault.address, Some(0xdead_0000));
/// ```
///
/// # Safety
/// The frames between the fault and this call are abandoned, at any instruction, and no destructor
/// runs. Locks stay locked, data stays partially written, pinned values are deallocated without
/// being dropped, and an interrupt whose handler was running is never acknowledged. Later code must
/// not depend on any of these.
///
/// This CPU must not switch to another task meanwhile; [`Stack::measure`] allows that.
pub unsafe fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Report> {
    let mut recovery = RecoveryPoint::new();
    let point = &raw mut recovery;
    let outer = recovery.outer;
    let cpu = CpuState::get_current();
    cpu.inspect(|cpu| cpu.recovery.set(point));
    // SAFETY: guaranteed by the caller.
    let value = unsafe { run_closure(point, 0, work) };
    cpu.inspect(|cpu| cpu.recovery.set(outer));
    value.ok_or(recovery.report)
}

impl Stack {
    /// Paints this stack and runs `work` on it. Returns the result and the stack usage, or the
    /// report of an overflow or any other fault on this stack.
    ///
    /// ```no_run
    /// # fn parse(_: &str) -> u32 { 0 }
    /// # fn example(mut stack: stackmon::Stack) {
    /// // SAFETY: `parse` takes no lock and changes nothing outside its frames.
    /// match unsafe { stack.measure(|| parse("((((1))))")) } {
    ///     Ok((value, usage)) => assert!(usage.touched_bytes < Some(2048)),
    ///     Err(report) => report.print(),
    /// }
    /// # }
    /// ```
    ///
    /// # Safety
    /// The stack must be writable and unused. A fault abandons frames, as under [`catch`].
    pub unsafe fn measure<T>(&mut self, work: impl FnOnce() -> T) -> Result<(T, Usage), Report> {
        let mut recovery = RecoveryPoint::new();
        let point = &raw mut recovery;
        self.0.0.recovery.store(point, SeqCst);
        // SAFETY: guaranteed by the caller.
        let value = unsafe {
            self.reset_paint();
            run_closure(point, self.extent().high, work)
        };
        self.0.0.recovery.store(ptr::null_mut(), SeqCst);
        value.map(|value| (value, self.usage())).ok_or(recovery.report)
    }

    /// Switches to this stack permanently, for example from a boot stack that has no guard. The old
    /// stack's frames are unchanged. If `main` returns, this CPU halts.
    ///
    /// ```no_run
    /// # fn kernel_main() {}
    /// let stack = stackmon::static_stack!("main", 64 * 1024).unwrap();
    /// // SAFETY: the stack is new.
    /// unsafe { stack.switch_to(kernel_main) }
    /// ```
    ///
    /// # Safety
    /// The stack must be writable and unused.
    pub unsafe fn switch_to(self, main: impl FnOnce()) -> ! {
        // SAFETY: guaranteed by the caller.
        unsafe { run_and_halt(self.keep(), main) }
    }
}

impl RecoveryPoint {
    fn new() -> Self {
        let outer = CpuState::get_current().map_or(ptr::null_mut(), |cpu| cpu.recovery.get());
        Self { rsp: 0, outer, report: Report::new_empty() }
    }

    /// Finds the innermost `catch` or `measure` that recovers from a fault on `stack`.
    pub fn find_for_stack(stack: Option<&PinnedStack>) -> Option<*mut Self> {
        let catch_point = CpuState::get_current().map_or(ptr::null_mut(), |cpu| cpu.recovery.get());
        let measure_point = stack.map_or(ptr::null_mut(), |stack| stack.0.recovery.load(SeqCst));
        let contains_catch_point = |stack: &PinnedStack| {
            (stack.as_ref().low..stack.as_ref().high).contains(&(catch_point as u64))
        };
        let is_catch_inside = stack.is_some_and(contains_catch_point);
        Some(if measure_point.is_null() || is_catch_inside { catch_point } else { measure_point })
            .filter(|point| !point.is_null())
    }

    /// # Safety
    /// `point` must come from [`Self::find_for_stack`].
    pub unsafe fn resume_execution(point: *mut Self) -> ! {
        // SAFETY: the call that created `point` has not returned from `call_with_recovery`.
        unsafe {
            if let Some(cpu) = CpuState::get_current() {
                cpu.recovery.set((*point).outer);
                cpu.phase.set(FaultPhase::Running);
            }
            output::release_output();
            restore_registers((*point).rsp)
        }
    }
}

/// Runs `work` on the stack that ends at `top`, and halts if it returns.
pub(super) unsafe fn run_and_halt<T>(top: u64, work: impl FnOnce() -> T) -> ! {
    // SAFETY: the caller guarantees that the stack is unused.
    unsafe { run_closure(ptr::null_mut(), top, work) };
    output::halt_cpu()
}

/// The input and output of a call through [`call_with_recovery`].
struct Job<F, T> {
    work: Option<F>,
    result: Option<T>,
}

/// Runs `work` on the stack that ends at `top`, or on the current stack if `top` is 0. Returns
/// `None` if a fault abandoned it.
unsafe fn run_closure<T, F: FnOnce() -> T>(
    point: *mut RecoveryPoint,
    top: u64,
    work: F,
) -> Option<T> {
    unsafe extern "sysv64" fn run_job<T, F: FnOnce() -> T>(job: *mut ()) {
        // SAFETY: `run_closure` passes its own `job`, and does not access it during the call.
        let job = unsafe { &mut *job.cast::<Job<F, T>>() };
        // `Option::map` would add its frames to every backtrace.
        if let Some(work) = job.work.take() {
            job.result = Some(work());
        }
    }
    let mut job = Job { work: Some(work), result: None::<T> };
    // SAFETY: guaranteed by the caller. To the compiler, `call_with_recovery` returns exactly once.
    unsafe { call_with_recovery((&raw mut job).cast(), run_job::<T, F>, point, top) };
    job.result
}

/// Calls `call(job)`. It pushes an rbp link, so that walks continue from the new stack to the old
/// one.
#[unsafe(naked)]
unsafe extern "sysv64" fn call_with_recovery(
    job: *mut (),
    call: unsafe extern "sysv64" fn(*mut ()),
    point: *mut RecoveryPoint,
    top: u64,
) {
    naked_asm!(
        "push rbp",
        "mov rbp, rsp",
        "pushfq",
        ".irp register, rbx,r12,r13,r14,r15",
        "push \\register",
        ".endr",
        "test rdx, rdx",
        "jz 2f",
        "mov [rdx], rsp",
        "2: test rcx, rcx",
        "cmovnz rsp, rcx",
        "call rsi",
        "leave",
        "ret",
    )
}

/// Returns from the [`call_with_recovery`] that saved `rsp`.
#[unsafe(naked)]
unsafe extern "sysv64" fn restore_registers(rsp: u64) -> ! {
    naked_asm!(
        "mov rsp, rdi",
        ".irp register, r15,r14,r13,r12,rbx",
        "pop \\register",
        ".endr",
        "popfq",
        "pop rbp",
        "ret",
    )
}
