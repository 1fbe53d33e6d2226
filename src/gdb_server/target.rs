//! gdb's requests, in the terms of the gdbstub crate.

use super::session::{ResumeAction, Session, THREAD};
use crate::util::text::print_error;
use anyhow::{Error, Result, anyhow};
use gdbstub::arch::{Arch, Registers};
use gdbstub::common::{Pid, Signal, Tid};
use gdbstub::target::ext::base::{BaseOps, multithread as thread};
use gdbstub::target::ext::breakpoints::{self, WatchKind};
use gdbstub::target::ext::extended_mode::{self, Args, AttachKind, ShouldTerminate};
use gdbstub::target::ext::monitor_cmd::{self, ConsoleOutput};
use gdbstub::target::ext::section_offsets::{self, Offsets};
use gdbstub::target::ext::target_description_xml_override as description;
use gdbstub::target::{Target, TargetError, TargetResult};
use stackmon_process::Memory;
use stackmon_process::layout::{PAGE_BYTES, get_covering_pages};
use stackmon_sim::Watch;
use std::ops::Range;

/// Both widths. The target description tells gdb which it is.
pub enum X86 {}

/// The bytes of a `g` packet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet {
    rip: u64,
    bytes: Vec<u8>,
}

impl Arch for X86 {
    type Usize = u64;
    type Registers = Packet;
    type BreakpointKind = usize;
    type RegId = ();
}

impl Registers for Packet {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.rip
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        self.bytes.iter().copied().map(Some).for_each(write_byte);
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.bytes = bytes.to_vec();
        Ok(())
    }
}

/// Declares that the session itself has each of these extensions.
macro_rules! supports {
    ($($method:ident: $operations:ty),* $(,)?) => {
        $(fn $method(&mut self) -> Option<$operations> { Some(self) })*
    };
}

impl Target for Session<'_> {
    type Arch = X86;
    type Error = Error;

    fn base_ops(&mut self) -> BaseOps<'_, X86, Error> {
        BaseOps::MultiThread(self)
    }

    supports! {
        support_breakpoints: breakpoints::BreakpointsOps<'_, Self>,
        support_extended_mode: extended_mode::ExtendedModeOps<'_, Self>,
        support_monitor_cmd: monitor_cmd::MonitorCmdOps<'_, Self>,
        support_section_offsets: section_offsets::SectionOffsetsOps<'_, Self>,
        support_target_description_xml_override:
            description::TargetDescriptionXmlOverrideOps<'_, Self>,
    }
}

impl Session<'_> {
    /// The part of `length` bytes at `start` that comes before the first unmapped page.
    fn get_mapped_range(&self, start: u64, length: usize) -> Option<Range<u64>> {
        let memory = self.sim.machine.memory();
        let mut pages = get_covering_pages(start, length as u64)?.step_by(PAGE_BYTES as usize);
        let end = pages.find(|&page| !memory.get_protection(page).read).unwrap_or(u64::MAX);
        (end > start).then(|| start..end.min(start + length as u64))
    }
}

/// There is one thread, but only this trait can tell gdb that it has ended.
impl thread::MultiThreadBase for Session<'_> {
    fn read_registers(&mut self, packet: &mut Packet, _: Tid) -> TargetResult<(), Self> {
        let machine = &self.sim.machine;
        *packet = Packet { rip: machine.registers().rip, bytes: self.layout.read(machine) };
        Ok(())
    }

    fn write_registers(&mut self, packet: &Packet, _: Tid) -> TargetResult<(), Self> {
        self.is_edited = true;
        self.layout.write(&mut self.sim.machine, &packet.bytes).ok_or(TargetError::NonFatal)
    }

    fn read_addrs(&mut self, start: u64, data: &mut [u8], _: Tid) -> TargetResult<usize, Self> {
        let mapped = self.get_mapped_range(start, data.len()).ok_or(TargetError::NonFatal)?;
        let bytes = self.sim.machine.memory().get_bytes(mapped);
        data[..bytes.len()].copy_from_slice(bytes);
        Ok(bytes.len())
    }

    /// As under ptrace, code and constants can be changed too.
    fn write_addrs(&mut self, start: u64, data: &[u8], _: Tid) -> TargetResult<(), Self> {
        if data.is_empty() {
            return Ok(());
        }
        let whole = self
            .get_mapped_range(start, data.len())
            .filter(|it| it.end - start == data.len() as u64);
        let whole = whole.ok_or(TargetError::NonFatal)?;
        self.sim.machine.memory_mut().get_bytes_mut(whole).copy_from_slice(data);
        self.is_edited = true;
        Ok(())
    }

    fn list_active_threads(&mut self, is_active: &mut dyn FnMut(Tid)) -> Result<()> {
        if self.is_alive {
            is_active(THREAD);
        }
        Ok(())
    }

    supports!(support_resume: thread::MultiThreadResumeOps<'_, Self>);
}

impl thread::MultiThreadResume for Session<'_> {
    fn resume(&mut self) -> Result<()> {
        self.prepare_resume();
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<()> {
        self.resume_action = ResumeAction::Continue;
        Ok(())
    }

    fn set_resume_action_continue(&mut self, _: Tid, signal: Option<Signal>) -> Result<()> {
        self.resume_action = ResumeAction::Continue.with_signal(signal);
        Ok(())
    }

    supports! {
        support_single_step: thread::MultiThreadSingleStepOps<'_, Self>,
        support_scheduler_locking: thread::MultiThreadSchedulerLockingOps<'_, Self>,
    }
}

impl thread::MultiThreadSchedulerLocking for Session<'_> {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<()> {
        Ok(())
    }
}

impl thread::MultiThreadSingleStep for Session<'_> {
    fn set_resume_action_step(&mut self, _: Tid, signal: Option<Signal>) -> Result<()> {
        self.resume_action = ResumeAction::Step.with_signal(signal);
        Ok(())
    }
}

impl breakpoints::Breakpoints for Session<'_> {
    supports! {
        support_sw_breakpoint: breakpoints::SwBreakpointOps<'_, Self>,
        support_hw_breakpoint: breakpoints::HwBreakpointOps<'_, Self>,
        support_hw_watchpoint: breakpoints::HwWatchpointOps<'_, Self>,
    }
}

impl breakpoints::SwBreakpoint for Session<'_> {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.breakpoints.add(&mut self.sim.machine, address);
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(self.breakpoints.remove(address))
    }
}

impl breakpoints::HwBreakpoint for Session<'_> {
    fn add_hw_breakpoint(&mut self, address: u64, kind: usize) -> TargetResult<bool, Self> {
        breakpoints::SwBreakpoint::add_sw_breakpoint(self, address, kind)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(self.breakpoints.remove(address))
    }
}

impl breakpoints::HwWatchpoint for Session<'_> {
    fn add_hw_watchpoint(
        &mut self,
        at: u64,
        len: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let (range, watch) = to_watchpoint(at, len, kind).ok_or(TargetError::NonFatal)?;
        self.sim.machine.add_watchpoint(range, watch);
        Ok(true)
    }

    fn remove_hw_watchpoint(
        &mut self,
        at: u64,
        len: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let (range, watch) = to_watchpoint(at, len, kind).ok_or(TargetError::NonFatal)?;
        // One from before a `run` went with the old machine.
        self.sim.machine.remove_watchpoint(range, watch);
        Ok(true)
    }
}

fn to_watchpoint(start: u64, length: u64, kind: WatchKind) -> Option<(Range<u64>, Watch)> {
    let watch = match kind {
        WatchKind::Write => Watch::Write,
        WatchKind::Read => Watch::Read,
        WatchKind::ReadWrite => Watch::Access,
    };
    get_covering_pages(start, length).map(|_| (start..start + length, watch))
}

impl extended_mode::ExtendedMode for Session<'_> {
    fn run(&mut self, _: Option<&[u8]>, mut arguments: Args) -> TargetResult<Pid, Self> {
        if arguments.next().is_some() {
            print_error(&anyhow!("`run` takes no arguments; give them to `debug`, after `--`"));
            return Err(TargetError::NonFatal);
        }
        Session::restart(self).map_err(TargetError::Fatal)?;
        Ok(Pid::MIN)
    }

    fn attach(&mut self, _: Pid) -> TargetResult<(), Self> {
        Err(TargetError::NonFatal)
    }

    fn query_if_attached(&mut self, _: Pid) -> TargetResult<AttachKind, Self> {
        Ok(AttachKind::Run)
    }

    fn kill(&mut self, _: Option<Pid>) -> TargetResult<ShouldTerminate, Self> {
        self.is_alive = false;
        Ok(ShouldTerminate::No)
    }

    fn restart(&mut self) -> Result<()> {
        Session::restart(self)
    }

    supports!(support_current_active_pid: extended_mode::CurrentActivePidOps<'_, Self>);
}

impl extended_mode::CurrentActivePid for Session<'_> {
    fn current_active_pid(&mut self) -> Result<Pid> {
        Ok(Pid::MIN)
    }
}

impl monitor_cmd::MonitorCmd for Session<'_> {
    fn handle_monitor_cmd(&mut self, command: &[u8], mut out: ConsoleOutput) -> Result<()> {
        let answer = self.run_monitor_command(&String::from_utf8_lossy(command));
        // Each piece is one packet, which must fit gdb's buffer.
        for line in answer.unwrap_or_else(|error| format!("{error:#}")).lines() {
            gdbstub::outputln!(out, "{line}");
            out.flush();
        }
        Ok(())
    }
}

impl section_offsets::SectionOffsets for Session<'_> {
    fn get_section_offsets(&mut self) -> Result<Offsets<u64>> {
        let offset = self.sim.task.program.binary.load_offset();
        Ok(Offsets::Sections { text: offset, data: offset, bss: None })
    }
}

impl description::TargetDescriptionXmlOverride for Session<'_> {
    fn target_description_xml(
        &self,
        _: &[u8],
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let xml = self.layout.to_target_xml();
        let rest = xml.as_bytes().get(offset as usize..).unwrap_or_default();
        let length = length.min(rest.len()).min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
        Ok(length)
    }
}
