//! Diagnoses a kernel whose machine has stopped in QEMU.

mod crash_analysis;
mod unguarded;

use super::frames::{Frames, Stacks};
use super::recorded::room_above;
use super::{Fatal, Finding, Verdict};
use crate::runner::boot::{Guest, Machine, StopReason};
use crate::runner::kernel_file::Kernel;
use stackmon::{Report, Width};
use stackmon_process::layout::PAGE_BYTES;

/// A paused machine has more of the stack than a record does, so it needs no frame pointers.
pub fn with_whole_stack(fatal: Fatal, guest: Option<&Guest>) -> Finding {
    let (Fatal::Report(Some(binary), report), Some(guest)) = (&fatal, guest) else {
        return fatal.into_finding();
    };
    let mut frames = Frames::unwind(binary, &report.registers, &(guest, &**report));
    if frames.incomplete_because.is_some() {
        let recorded = Frames::from_record(binary, report);
        if recorded.frames.len() > frames.frames.len() {
            frames = recorded;
        }
    }
    Finding::from_report(report, Some((binary, frames)))
}

/// The verdict on a kernel that made no fatal report. `success` is the exit code that passes.
pub fn diagnose_stop(
    stop_reason: &StopReason,
    success: u32,
    kernel: &Kernel,
    machine: &Machine,
    guest: Option<&Guest>,
) -> Finding {
    match (stop_reason, guest) {
        (&StopReason::Exit(code), _) => {
            let wrote = format!("the kernel wrote {code:#x} to the exit device");
            match code == success {
                true => Finding::new(Verdict::Pass, wrote),
                false => Finding::new(Verdict::Fail, format!("{wrote}, and {success:#x} passes")),
            }
        }
        (StopReason::PowerOff, _) => Finding::new(
            Verdict::Halted,
            format!("the machine was switched off; to pass, write {success:#x} to port 0xf4"),
        ),
        (StopReason::Reboot, _) => Finding::new(Verdict::Halted, "the kernel asked for a reboot"),
        (StopReason::Lost(status), _) => Finding {
            details: machine.qemu.read_stderr().lines().map(str::to_owned).collect(),
            ..Finding::new(
                Verdict::QemuError,
                format!("QEMU ended before the kernel did ({status})"),
            )
        },
        (StopReason::Halted, Some(guest)) if let Some(message) = guest.read_boot_stage_error() => {
            let mut details = vec![message];
            if details[0].contains("allocat") || details[0].contains("RAM") {
                details.push("to give the machine more RAM, add --qemu '-m 1G'".to_owned());
            }
            Finding {
                details,
                ..Finding::new(Verdict::Halted, "the bootloader did not start the kernel")
            }
        }
        (_, Some(guest)) => {
            let mut finding = crash_analysis::diagnose_crash(stop_reason, kernel, guest);
            if finding.verdict == Some(Verdict::TripleFault) && !machine.can_tell_a_reboot() {
                let doubt =
                    "or it asked for a reboot, which looks the same with these QEMU options";
                finding.details.push(doubt.to_owned());
            }
            finding
        }
        (_, None) => unreachable!("every other ending leaves the machine paused"),
    }
}

impl Stacks for Guest<'_> {
    fn read(&self, address: u64, width: Width) -> Option<u64> {
        let (mut word, start) = ([0; 8], (address % PAGE_BYTES) as usize);
        let target = &mut word[..width.get_byte_count() as usize];
        match self.read_page(address)?.get(start..start + target.len()) {
            Some(bytes) => target.copy_from_slice(bytes),
            None => target.copy_from_slice(self.read_bytes(address, 8).get(..target.len())?),
        }
        Some(u64::from_le_bytes(word))
    }

    fn is_at_top(&self, address: u64) -> bool {
        self.is_mapped(address.wrapping_sub(8)) && !self.is_mapped(address.wrapping_add(16))
    }
}

/// The report's excerpt comes first, since it is from the right instant and address space.
impl Stacks for (&Guest<'_>, &Report) {
    fn read(&self, address: u64, width: Width) -> Option<u64> {
        self.1.read(address, width).or_else(|| self.0.read(address, width))
    }

    fn is_at_top(&self, address: u64) -> bool {
        room_above(self.1, address).is_some() || self.0.is_at_top(address)
    }
}
