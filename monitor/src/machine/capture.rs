//! Captures reports from live registers and stacks.

use super::output::{self, Output};
use super::recovery::RecoveryPoint;
use super::registry::{self, PinnedStack};
use crate::{Backtrace, Cause, Diagnosis, Excerpt, Extent, Memory, Registers, Report, Width};
use core::arch::asm;
use core::cell::Cell;
use core::fmt::Write;
use core::ops::Range;
use core::panic::PanicInfo;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;
use x86_64::instructions::interrupts::without_interrupts;

static CODE_START: AtomicU64 = AtomicU64::new(0);
static CODE_END: AtomicU64 = AtomicU64::new(0);

/// Sets the address range that contains all code, so that a walk stops at an invalid return
/// address. Without it, only the host can detect one. An empty range clears the setting.
///
/// ```no_run
/// // The range comes from the kernel's linker script.
/// stackmon::set_code_range(0xffff_ffff_8000_0000..0xffff_ffff_8020_0000);
/// ```
pub fn set_code_range(code: Range<u64>) {
    CODE_START.store(code.start, SeqCst);
    CODE_END.store(code.end, SeqCst);
}

/// Prints the caller's backtrace and returns. It also works in interrupt handlers.
///
/// ```no_run
/// fn on_watchdog_interrupt() {
///     stackmon::print_backtrace();
/// }
/// ```
#[inline(always)]
pub fn print_backtrace() {
    // Not inlined, so that the 3 KiB report does not enlarge the caller's frame.
    #[inline(never)]
    fn print_report(registers: &Registers) {
        let mut report = Report::new_empty();
        report.capture_on_request(registers, Width::Bits64);
        report.print();
    }
    print_report(&capture_registers());
}

/// The body of a panic handler: prints the message and a backtrace, and halts this CPU. Under
/// [`catch`](crate::catch) or [`Stack::measure`](crate::Stack::measure) it prints the message, and
/// that call returns the report.
///
/// ```no_run
/// // #[panic_handler]
/// fn panic(info: &core::panic::PanicInfo) -> ! {
///     stackmon::report_panic(info)
/// }
/// ```
#[inline(always)]
pub fn report_panic(info: &PanicInfo) -> ! {
    // Not inlined, so that the panic handler's frame in the backtrace stays small.
    #[inline(never)]
    fn deliver_panic(info: &PanicInfo, registers: &Registers) -> ! {
        x86_64::instructions::interrupts::disable();
        output::acquire_output();
        _ = writeln!(Output, "{info}");
        deliver_report(
            Cause::Panic,
            registers,
            Width::Bits64,
            registry::find_stack(registers.rsp()),
        )
    }
    deliver_panic(info, &capture_registers())
}

/// Reports an overflow, as a fault would, if any stack's canary was overwritten. Call it on every
/// task switch or timer tick. The backtrace is that of the caller, not that of the write.
///
/// ```no_run
/// fn on_timer_interrupt() {
///     stackmon::check_canaries();
/// }
/// ```
#[inline(always)]
pub fn check_canaries() {
    // Not inlined, so that the frame of the kernel's interrupt handler stays small.
    #[inline(never)]
    fn check_stacks(registers: &Registers) {
        without_interrupts(|| {
            if let Some(stack) = registry::iter_live_stacks().find(PinnedStack::is_canary_broken) {
                deliver_report(Cause::Canary, registers, Width::Bits64, Some(stack));
            }
        });
    }
    check_stacks(&capture_registers());
}

/// Returns a report from the pending `catch` or `measure`. If there is none, prints the report and
/// halts.
pub(super) fn deliver_report(
    cause: Cause,
    registers: &Registers,
    width: Width,
    stack: Option<PinnedStack>,
) -> ! {
    // Not inlined, so that only a fatal report takes 3 KiB of the current stack.
    #[inline(never)]
    fn report_and_halt(
        cause: Cause,
        registers: &Registers,
        width: Width,
        stack: Option<PinnedStack>,
    ) -> ! {
        let mut report = Report::new_empty();
        report.capture_state(cause, registers, width, stack);
        output::report_and_halt(&report)
    }
    // A stray access concerns one stack, but the code that made it may run on another.
    let current_stack = registry::find_stack(registers.rsp());
    let is_overflow_fault =
        matches!(cause, Cause::Fault(caught) if caught.diagnosis == Diagnosis::Overflow);
    let faulting_stack =
        if current_stack.is_none() && is_overflow_fault { &stack } else { &current_stack };
    let recovery_point = RecoveryPoint::find_for_stack(faulting_stack.as_ref());
    drop(current_stack);
    let Some(point) = recovery_point else { report_and_halt(cause, registers, width, stack) };
    // SAFETY: the call that owns the report is still active, and its caller permits abandoning
    // frames.
    unsafe {
        (*point).report.capture_state(cause, registers, width, stack);
        RecoveryPoint::resume_execution(point)
    }
}

impl Report {
    /// Captures the caller's backtrace. The value takes about 3 KiB.
    ///
    /// ```no_run
    /// let report = stackmon::Report::here();
    /// if report.backtrace.depth() > 100 {
    ///     report.print();
    /// }
    /// ```
    #[inline(always)]
    pub fn here() -> Self {
        Self::from_registers(&capture_registers(), Width::Bits64)
    }

    /// Captures the backtrace of suspended code, such as a task that is switched out. Only rip, rsp
    /// and rbp are used, and only registered stacks are read.
    ///
    /// ```no_run
    /// use stackmon::{Registers, Report, Width};
    ///
    /// fn show_task(rip: u64, rsp: u64, rbp: u64) {
    ///     let mut registers = Registers { rip, ..Registers::default() };
    ///     registers.general[Registers::RSP] = rsp;
    ///     registers.general[Registers::RBP] = rbp;
    ///     Report::from_registers(&registers, Width::Bits64).print();
    /// }
    /// ```
    pub fn from_registers(registers: &Registers, width: Width) -> Self {
        let mut report = Self::new_empty();
        report.capture_on_request(registers, width);
        report
    }

    pub(super) fn new_empty() -> Self {
        Self {
            cause: Cause::Request,
            stack: None,
            width: Width::Bits64,
            registers: Registers::default(),
            backtrace: Backtrace::new_empty(),
            excerpt: Excerpt::default(),
        }
    }

    fn capture_on_request(&mut self, registers: &Registers, width: Width) {
        without_interrupts(|| {
            let stack = registry::find_stack(width.truncate(registers.rsp()));
            self.capture_state(Cause::Request, registers, width, stack);
        });
    }

    // Not inlined, so that the walk's stack memory is released before the report is printed.
    #[inline(never)]
    fn capture_state(
        &mut self,
        cause: Cause,
        registers: &Registers,
        width: Width,
        stack: Option<PinnedStack>,
    ) {
        self.cause = cause;
        self.registers = *registers;
        self.width = width;
        self.stack = stack.as_ref().map(PinnedStack::measure_usage);
        self.backtrace.capture_frames(registers, width, &RegisteredStacks::default());

        let rsp = width.truncate(registers.rsp());
        let is_overflow_fault = matches!(cause, Cause::Fault(_)) && self.is_overflow();
        if let Some(stack) = if is_overflow_fault { stack } else { registry::find_stack(rsp) } {
            self.excerpt.address = (rsp & !7).max(stack.as_ref().low);
            let words = stack.read_words(self.excerpt.address, stack.as_ref().high);
            let capacity = self.excerpt.words.capacity() - self.excerpt.words.len();
            self.excerpt.words.extend(words.take(capacity).map(u64::from_le_bytes));
        }
    }
}

/// Reads the registered stacks for a walk.
#[derive(Default)]
struct RegisteredStacks {
    /// Keeps the selected stack mapped.
    stack: Cell<Option<PinnedStack>>,
    low: Cell<u64>,
    high: Cell<u64>,
}

impl Memory for RegisteredStacks {
    fn stack_at(&self, address: u64) -> Option<Range<u64>> {
        let stack = registry::find_stack(address)?;
        let Extent { low, high, .. } = *stack.as_ref();
        self.stack.set(Some(stack));
        self.low.set(low);
        self.high.set(high);
        Some(low..high)
    }

    #[inline]
    fn read(&self, address: u64, width: Width) -> Option<u64> {
        if !(self.low.get()..self.high.get()).contains(&address) {
            return None;
        }
        // SAFETY: the aligned word is inside the pinned stack, whose ends are also aligned.
        let word = unsafe { ((address & !7) as *const u64).read_volatile() };
        Some(width.truncate(word >> (8 * (address & 7))))
    }

    fn get_code_range(&self) -> Option<Range<u64>> {
        Some(CODE_START.load(SeqCst)..CODE_END.load(SeqCst)).filter(|code| !code.is_empty())
    }
}

/// Inlined, so that the walk starts in the caller's own frame.
#[inline(always)]
fn capture_registers() -> Registers {
    let mut registers = Registers::default();
    // SAFETY: it only reads registers.
    unsafe {
        asm!(
            "2: lea {}, [rip + 2b]",
            "mov {}, rsp",
            "mov {}, rbp",
            out(reg_abcd) registers.rip,
            out(reg_abcd) registers.general[Registers::RSP],
            out(reg_abcd) registers.general[Registers::RBP],
            options(nomem, preserves_flags),
        );
    }
    registers
}
