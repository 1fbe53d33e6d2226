//! Extra boots that the user does not see, to learn what only the bootloader knows.

use super::guest::Cpu;
use super::machine::Machine;
use super::{BootConfig, TEST_TIMEOUT, watch};
use crate::runner::kernel_file::Kernel;
use crate::runner::kernel_output::{Event, OutputSink};
use anyhow::Result;
use object::{Object, ObjectKind, ObjectSegment};
use stackmon_process::layout::PAGE_BYTES;

/// How to connect gdb, with its symbols where the kernel will run.
pub fn format_gdb_instructions(config: &BootConfig, kernel: &Kernel, port: u16) -> Result<String> {
    let offset = find_load_offset(config, kernel);
    let file = shlex::try_quote(&kernel.name)?;
    let symbols = format!("symbol-file -o {:#x} {file}", offset.unwrap_or(0));
    let target = format!("target remote localhost:{port}");
    let command = shlex::try_join(["gdb", "-e", &kernel.name, "-ex", &symbols, "-ex", &target])?;
    let caveat = match offset {
        Some(_) => "",
        None => "\nthe kernel's load offset cannot be foreseen; put it after -o, or turn off ASLR",
    };
    Ok(format!("waiting for gdb: {command}{caveat}"))
}

/// Boots a copy of the kernel whose first instruction is `hlt`, and looks where that stops.
fn find_load_offset(config: &BootConfig, kernel: &Kernel) -> Option<u64> {
    const HLT: u8 = 0xf4;
    let (object, entry) = (kernel.binary.object(), kernel.binary.entry());
    if object.kind() != ObjectKind::Dynamic {
        return Some(0);
    } else if config.image.is_some() {
        return None;
    }
    let in_file = object.segments().find_map(|segment| {
        let (start, bytes) = segment.file_range();
        entry.checked_sub(segment.address()).filter(|&at| at < bytes)?.checked_add(start)
    })?;
    let mut file = kernel.binary.file().to_vec();
    *file.get_mut(usize::try_from(in_file).ok()?)? = HLT;
    let halting = Kernel::parse(kernel.name.clone(), file).ok()?;

    // With ASLR the second boot gives another answer.
    let [first, second] = [(); 2].map(|()| {
        let machine = boot_until_halt(config, &halting)?;
        let rip = Cpu::read_all(&machine.qmp).ok()?.first()?.registers.rip;
        Some(rip.wrapping_sub(entry).wrapping_sub(1))
    });
    first.filter(|offset| first == second && offset.is_multiple_of(PAGE_BYTES))
}

/// Gives the machine as it ended.
fn boot_until_halt(config: &BootConfig, kernel: &Kernel) -> Option<Machine> {
    let (display, gdb, timeout) = (false, None, Some(TEST_TIMEOUT));
    let config = BootConfig { display, gdb, timeout, ..config.clone() };
    let mut machine = Machine::start(&config, kernel).ok()?;
    watch::wait_until_stop(&mut machine, &mut DiscardOutput, &config).ok()?;
    Some(machine)
}

/// The probed kernel halts at its first instruction, so only the firmware prints.
struct DiscardOutput;

impl OutputSink for DiscardOutput {
    fn has_log(&self) -> bool {
        false
    }

    fn take(&mut self, _: Event) -> Result<()> {
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn get_fatal_count(&self) -> usize {
        0
    }
}
