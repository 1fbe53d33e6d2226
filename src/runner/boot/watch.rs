//! Passes on a running kernel's output, until it ends in one way or another.

use super::BootConfig;
use super::guest::{Cpu, Guest};
use super::machine::Machine;
use crate::qemu;
use crate::qemu::QmpClient;
use crate::runner::kernel_output::{OutputSink, Stream};
use anyhow::Result;
use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{self, Read};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// After output stops, the CPUs are looked at soon, and then less and less often.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(40);
/// How long the fatal hook and other CPUs get after a fatal report, unless all CPUs halt sooner.
const GRACE: Duration = Duration::from_secs(3);

pub enum StopReason {
    /// The kernel wrote this to the exit device.
    Exit(u32),
    PowerOff,
    Reboot,
    /// QEMU failed or was killed.
    Lost(ExitStatus),
    TripleFault,
    /// No CPU will ever run again, or one has made a fatal report.
    Halted,
    Timeout(Duration),
}

impl StopReason {
    /// Whether the machine is still there to be looked at.
    pub fn is_paused(&self) -> bool {
        matches!(self, Self::TripleFault | Self::Halted | Self::Timeout(_))
    }

    pub fn exit_code(&self) -> Option<u32> {
        if let Self::Exit(code) = *self { Some(code) } else { None }
    }
}

struct Watch<'a> {
    machine: &'a mut Machine,
    sink: &'a mut dyn OutputSink,
    streams: [Stream; 2],
    has_started: bool,
}

pub fn wait_until_stop(
    machine: &mut Machine,
    sink: &mut dyn OutputSink,
    config: &BootConfig,
) -> Result<StopReason> {
    let streams = [(); 2].map(|()| Stream::new(sink.has_log()));
    let mut watch = Watch { machine, sink, streams, has_started: false };
    let stop_reason = match watch.poll_until_stop(config)? {
        Ok(stop_reason) => stop_reason,
        Err(_) => watch.diagnose_qemu_exit()?,
    };
    while watch.forward_output(Duration::ZERO)?.has_output {}
    for event in watch.streams.iter_mut().flat_map(Stream::finish) {
        watch.sink.take(event)?;
    }
    Ok(stop_reason)
}

#[derive(Default)]
struct Activity {
    has_output: bool,
    has_event: bool,
}

impl Watch<'_> {
    /// The inner error means that QEMU no longer answers.
    fn poll_until_stop(&mut self, config: &BootConfig) -> Result<io::Result<StopReason>> {
        if let Err(gone) = self.start_machine(config) {
            return Ok(Err(gone));
        }
        let start = Instant::now();
        let (mut wait, mut earlier, mut fatal) = (MAX_POLL_INTERVAL, Vec::new(), (0, start));
        loop {
            let activity = self.forward_output(wait)?;
            if self.sink.get_fatal_count() > fatal.0 {
                fatal = (self.sink.get_fatal_count(), Instant::now());
            }
            let limit = config.time_limit().filter(|&limit| start.elapsed() >= limit);
            let is_over = fatal.0 > 0 && fatal.1.elapsed() >= GRACE;
            let qmp = &self.machine.qmp;
            let stop_reason = if limit.is_some() || is_over {
                qmp.send_command("stop")
                    .map(|()| Some(limit.map_or(StopReason::Halted, StopReason::Timeout)))
            } else if activity.has_event {
                qmp.send_command("query-status").map(|()| None)
            } else if activity.has_output {
                (wait, earlier) = (MIN_POLL_INTERVAL, Vec::new());
                continue;
            } else {
                wait = MAX_POLL_INTERVAL.min(wait * 2);
                let may_stop = config.gdb.is_none();
                has_halted(qmp, &mut earlier, may_stop).map(|it| it.then_some(StopReason::Halted))
            };
            if let Some(stop_reason) =
                stop_reason.and_then(|it| Ok(self.get_shutdown_cause()?.or(it))).transpose()
            {
                return Ok(stop_reason);
            }
        }
    }

    fn start_machine(&mut self, config: &BootConfig) -> io::Result<()> {
        self.machine.qmp.send_command("qmp_capabilities")?;
        self.has_started = true;
        if config.gdb.is_none() { self.machine.qmp.send_command("cont") } else { Ok(()) }
    }

    fn get_shutdown_cause(&self) -> io::Result<Option<StopReason>> {
        let qmp = &self.machine.qmp;
        Ok(match qmp.shutdown_reason().as_deref() {
            Some("guest-reset") if self.machine.was_reset_on_purpose() => Some(StopReason::Reboot),
            Some("guest-reset") => Some(StopReason::TripleFault),
            // In QEMU 10, an `isa-debug-exit` at another port only pauses the machine and sets the status.
            Some(_) => {
                qmp.send_command("quit")?;
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            None => None,
        })
    }

    fn diagnose_qemu_exit(&mut self) -> Result<StopReason> {
        let child = &mut self.machine.qemu.child;
        if let Some(code) = self.machine.exit_port.get_exit_code() {
            child.kill()?;
            return Ok(StopReason::Exit(code.into()));
        }
        // It closes its sockets before it exits, and a frozen one never does.
        let start = Instant::now();
        while child.try_wait()?.is_none() && start.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(Duration::from_millis(1));
        }
        child.kill()?;
        let status = child.wait()?;
        let is_by_guest = self.machine.qmp.shutdown_reason().as_deref() == Some("guest-shutdown");
        let is_silent = self.has_started && self.machine.qemu.read_stderr().is_empty();
        Ok(match (qemu::exit_code(status), status.code()) {
            (Some(code), _) => StopReason::Exit(code),
            // QEMU's own failures have this status too, but it explains those.
            (_, Some(1)) if is_silent => StopReason::Exit(0),
            (_, Some(0)) if is_by_guest => StopReason::PowerOff,
            _ => StopReason::Lost(status),
        })
    }

    /// Waits for output or for a message of QEMU's, and shows the output.
    fn forward_output(&mut self, wait: Duration) -> Result<Activity> {
        let Machine { ports: [serial, debug], qmp, .. } = &*self.machine;
        let mut ready = [serial, debug, &qmp.socket].map(|it| PollFd::new(it, PollFlags::IN));
        rustix::io::retry_on_intr(|| {
            poll(&mut ready, Some(&Timespec::try_from(wait).unwrap_or_default()))
        })?;
        let [ports @ .., has_event] = ready.map(|socket| !socket.revents().is_empty());

        let mut activity = Activity { has_event, ..Default::default() };
        for ((mut port, stream), is_ready) in
            [serial, debug].into_iter().zip(&mut self.streams).zip(ports)
        {
            let mut bytes = [0; 16 << 10];
            let count = if is_ready { port.read(&mut bytes).unwrap_or(0) } else { 0 };
            activity.has_output |= count > 0;
            let events = if count > 0 {
                stream.feed(&bytes[..count])
            } else if ports == [false; 2] {
                stream.pause()
            } else {
                Vec::new()
            };
            events.into_iter().try_for_each(|event| self.sink.take(event))?;
        }
        if activity.has_output && !has_event {
            // QEMU sends byte by byte. Waking for each would take a core from it.
            std::thread::sleep(Duration::from_micros(200));
        } else {
            self.sink.flush()?;
        }
        Ok(activity)
    }
}

/// Whether every CPU has had interrupts off, and stood still, since the look that gave `earlier`.
/// If so, the machine is left paused.
fn has_halted(qmp: &QmpClient, earlier: &mut Vec<Cpu>, may_stop: bool) -> io::Result<bool> {
    let cpus = Cpu::read_all(qmp)?;
    let is_still = std::mem::replace(earlier, cpus.clone()) == cpus;
    let is_suspect = |cpu: &Cpu| !cpu.takes_interrupts() && (may_stop || cpu.is_halted);
    if cpus.is_empty() || !is_still || !cpus.iter().all(is_suspect) {
        return Ok(false);
    }
    qmp.send_command("stop")?;
    let guest = Guest::new(qmp).map_err(io::Error::other)?;
    let is_dead =
        |cpu: &Cpu| !cpu.takes_interrupts() && (cpu.is_halted || is_in_empty_loop(cpu, &guest));
    let has_halted = Cpu::read_all(qmp)?.iter().all(is_dead);
    if !has_halted && qmp.shutdown_reason().is_none() {
        qmp.send_command("cont")?;
    }
    Ok(has_halted)
}

/// `loop {}`, with or without `pause`.
fn is_in_empty_loop(cpu: &Cpu, guest: &Guest) -> bool {
    guest.select_cpu(cpu);
    let (mut rip, mut seen) = (cpu.registers.rip, Vec::new());
    while !seen.contains(&rip) && seen.len() < 16 {
        seen.push(rip);
        let bytes = guest.read_bytes(rip, 15);
        let instruction =
            Decoder::with_ip(cpu.width.get_bit_count(), &bytes, rip, DecoderOptions::NONE).decode();
        rip = match instruction.mnemonic() {
            Mnemonic::Nop | Mnemonic::Pause | Mnemonic::Cli | Mnemonic::Hlt => {
                instruction.next_ip()
            }
            _ if instruction.is_jmp_short_or_near() => instruction.near_branch_target(),
            _ => return false,
        };
    }
    seen.contains(&rip)
}
