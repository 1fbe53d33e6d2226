//! Writes reports to the configured output, and halts the CPU after a fatal one.

use super::cpu_state::{CpuState, read_apic_id};
use super::{entry, registry, wait_while};
use crate::record::{Build, Record, TEXT_MARK};
use crate::{Exception, Report, Usage};
use core::fmt::{self, Display, Write};
use core::mem::transmute;
use core::ptr;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicPtr, AtomicU64};
use x86_64::instructions::port::Port;
use x86_64::instructions::{hlt, interrupts};

static OUTPUT: AtomicPtr<()> = AtomicPtr::new(write_to_com1 as *mut ());
static FATAL_HOOK: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
pub(super) static CODE_CHECKSUM: AtomicU64 = AtomicU64::new(0);
/// One more than the id of the CPU that is printing, or 0.
static OUTPUT_OWNER: AtomicU64 = AtomicU64::new(0);

/// Sends the monitor's text to `write` instead of the first serial port.
///
/// `write` is called from fault handlers, so it must not wait for a lock.
///
/// ```no_run
/// # fn draw_without_lock(_: char) {}
/// stackmon::set_output(|text| text.chars().for_each(draw_without_lock));
/// ```
pub fn set_output(write: fn(&str)) {
    OUTPUT.store(write as *mut (), SeqCst);
}

/// Runs `hook` after a fatal report is printed, on the CPU that then halts. It may log the report,
/// stop other CPUs or reboot.
///
/// ```no_run
/// stackmon::set_fatal_hook(|report| {
///     if report.is_overflow() {
///         stackmon::print_stacks();
///     }
/// });
/// ```
pub fn set_fatal_hook(hook: fn(&Report)) {
    FATAL_HOOK.store(hook as *mut (), SeqCst);
}

/// A writer for the monitor's output, which takes no lock: `writeln!(stackmon::Output, "hello")`.
#[derive(Clone, Copy, Debug)]
pub struct Output;

impl Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: only values of this type are stored there.
        let write = unsafe { transmute::<*mut (), fn(&str)>(OUTPUT.load(SeqCst)) };
        write(text);
        Ok(())
    }
}

/// Prints a row for each stack, with its size, *touched* and margin.
pub fn print_stacks() {
    for usage in registry::stacks() {
        print_record(&Record::Stack(&usage), &usage);
    }
}

impl Report {
    /// Prints the report to [`Output`], in the format of [`write_to`](Self::write_to).
    pub fn print(&self) {
        print_record(&self.to_record(false), self);
    }

    /// Writes the report to `out` twice: as a record, which `stackmon boot` and `stackmon decode`
    /// symbolize, and as text.
    ///
    /// ```no_run
    /// fn show(console: &mut impl core::fmt::Write) -> core::fmt::Result {
    ///     stackmon::Report::here().write_to(console)
    /// }
    /// ```
    pub fn write_to(&self, out: &mut dyn Write) -> fmt::Result {
        write_record(out, &self.to_record(false), self)
    }

    fn to_record(&self, is_fatal: bool) -> Record<&Self, &Usage> {
        Record::Report { build: get_build(), is_fatal, report: self }
    }
}

pub(super) fn report_and_halt(report: &Report) -> ! {
    print_record(&report.to_record(true), report);
    // SAFETY: only null and values of this type are stored there.
    let hook = unsafe { transmute::<*mut (), Option<fn(&Report)>>(FATAL_HOOK.load(SeqCst)) };
    // A hook that panics re-enters this function, and must not run again.
    if let Some(hook) = hook
        && CpuState::get_current().is_none_or(|cpu| !cpu.has_run_fatal_hook.replace(true))
    {
        hook(report);
    }
    halt_cpu()
}

/// Reverts to the serial port, because the kernel's output function is the most likely cause of the
/// fault.
pub(super) fn report_nested_fault(first_rip: u64, was_overflow: bool, rip: u64) -> ! {
    let first = if was_overflow { "stack overflow" } else { "fault" };
    set_output(write_to_com1);
    print_record(
        &Record::NestedFault { build: get_build(), was_overflow, first_rip, rip },
        &format_args!("nested fault at {rip:#x} while reporting a {first} at {first_rip:#x}"),
    );
    halt_cpu()
}

pub(super) fn halt_cpu() -> ! {
    interrupts::disable();
    release_output();
    loop {
        hlt();
    }
}

/// Prevents the lines of two CPUs from interleaving. It cannot deadlock: it is re-entrant, and
/// takes over from another CPU after a timeout.
pub(super) fn acquire_output() {
    let this_cpu = u64::from(read_apic_id()) + 1;
    while let Err(owner) = OUTPUT_OWNER.compare_exchange(0, this_cpu, SeqCst, SeqCst) {
        if owner == this_cpu || !wait_while(|| OUTPUT_OWNER.load(SeqCst) == owner) {
            return OUTPUT_OWNER.store(this_cpu, SeqCst);
        }
    }
}

pub(super) fn release_output() {
    _ = OUTPUT_OWNER.compare_exchange(u64::from(read_apic_id()) + 1, 0, SeqCst, SeqCst);
}

fn print_record(record: &Record<&Report, &Usage>, text: &dyn Display) {
    interrupts::without_interrupts(|| {
        acquire_output();
        _ = write_record(&mut Output, record, text);
        release_output();
    });
}

fn write_record(
    out: &mut dyn Write,
    record: &Record<&Report, &Usage>,
    text: &dyn Display,
) -> fmt::Result {
    record.write(out)?;
    fmt::write(&mut PrefixWriter { out, is_mid_line: false }, format_args!("{text}\n"))
}

fn get_build() -> Build {
    let code = entry::get_stub_address(Exception(0));
    let data = &raw const registry::FIRST_SLOTS as u64;
    Build { code, data, checksum: CODE_CHECKSUM.load(SeqCst) }
}

/// Starts each line with [`TEXT_MARK`].
struct PrefixWriter<'a> {
    out: &'a mut dyn Write,
    is_mid_line: bool,
}

impl Write for PrefixWriter<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for line in text.split_inclusive('\n') {
            if !self.is_mid_line {
                self.out.write_str(TEXT_MARK)?;
            }
            self.out.write_str(line)?;
            self.is_mid_line = !line.ends_with('\n');
        }
        Ok(())
    }
}

/// Uses the baud rate that the firmware or the bootloader has set.
fn write_to_com1(text: &str) {
    const DATA: u16 = 0x3f8;
    const LINE_STATUS: u16 = DATA + 5;
    const TRANSMITTER_EMPTY: u8 = 1 << 5;
    // SAFETY: these are the ports of the PC's first UART. If it is absent, they read as all ones.
    let send_byte = |byte: u8| unsafe {
        wait_while(|| Port::<u8>::new(LINE_STATUS).read() & TRANSMITTER_EMPTY == 0);
        Port::new(DATA).write(byte);
    };
    for byte in text.bytes() {
        if byte == b'\n' {
            send_byte(b'\r');
        }
        send_byte(byte);
    }
}
