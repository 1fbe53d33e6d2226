//! The program under gdb: how it moves, and what gdb is told when it stops.

use super::breakpoints::Breakpoints;
use super::registers::Layout;
use crate::analysis::capture::StackCapture;
use crate::analysis::layout::{Detail, Trace, TracePosition};
use crate::report::frames::Drawing;
use crate::runner::Pipes;
use crate::runner::sim::Sim;
use crate::util::size::Size;
use crate::util::text::{Count, print_error};
use anyhow::{Result, bail};
use gdbstub::common::{Signal, Tid};
use gdbstub::stub::MultiThreadStopReason;
use gdbstub::target::ext::breakpoints::WatchKind;
use stackmon_process::Termination;
use stackmon_sim::{Stop, Watch};
use std::time::Instant;

/// How many instructions run between two looks for a Ctrl-C.
const SLICE: u64 = 1 << 22;

pub const THREAD: Tid = Tid::MIN;

type Reason = MultiThreadStopReason<u64>;

pub struct Session<'a> {
    pub sim: Sim<'a>,
    pub layout: Layout,
    pub breakpoints: Breakpoints,
    /// gdb has changed registers or memory, so a replay would be another run.
    pub is_edited: bool,
    pub is_alive: bool,
    pub resume_action: ResumeAction,
    resumed: Instant,
    /// Why the program has stopped, if it cannot simply go on.
    end: Option<Termination>,
    /// Whether the sim could not go on, and printed why.
    pub has_failed: bool,
}

#[derive(Clone, Copy)]
pub enum ResumeAction {
    Continue,
    Step,
    /// A signal is passed to the program, which has no handlers here.
    Die(Signal),
}

impl ResumeAction {
    pub fn with_signal(self, signal: Option<Signal>) -> Self {
        // SIGXCPU is our own way to say that time ran out.
        signal.filter(|&it| it != Signal::SIGXCPU).map_or(self, Self::Die)
    }
}

impl<'a> Session<'a> {
    pub fn new(sim: Sim<'a>) -> Self {
        Self {
            layout: Layout::new(sim.machine.width()),
            sim,
            breakpoints: Breakpoints::default(),
            is_edited: false,
            is_alive: true,
            resume_action: ResumeAction::Continue,
            resumed: Instant::now(),
            end: None,
            has_failed: false,
        }
    }

    pub fn restart(&mut self) -> Result<()> {
        let pipes = Pipes::replaying(&self.sim.pipes.input).passing_output_on();
        self.sim = Sim::new(self.sim.task, pipes)?;
        self.breakpoints.restore(&mut self.sim.machine);
        (self.is_edited, self.is_alive, self.end) = (false, true, None);
        Ok(())
    }

    pub fn prepare_resume(&mut self) {
        self.resumed = Instant::now();
        if let Some(Termination::Fault(_)) = self.end.take() {
            // As on Linux, a fault whose signal is withheld is tried again.
            self.sim.machine.set_registers(&self.sim.machine.registers());
        }
    }

    /// Runs one slice. `None` means that the program is still running.
    pub fn advance(&mut self) -> Option<Reason> {
        let reason = self.next_stop()?;
        self.is_alive = !matches!(reason, Reason::Exited(_) | Reason::Terminated(_));
        Some(reason)
    }

    fn next_stop(&mut self) -> Option<Reason> {
        let stop = match self.resume_action {
            ResumeAction::Die(signal) => return Some(Reason::Terminated(signal)),
            ResumeAction::Step => self.sim.step(),
            ResumeAction::Continue => self.sim.run_slice(SLICE),
        };
        match stop {
            Ok(Stop::Budget) if matches!(self.resume_action, ResumeAction::Step) => {
                Some(stopped_by(Signal::SIGTRAP))
            }
            Ok(Stop::Budget) => (self.resumed.elapsed() > self.sim.task.timeout)
                .then_some(stopped_by(Signal::SIGXCPU)),
            Ok(Stop::Breakpoint) => {
                self.breakpoints.is_hit(&mut self.sim.machine).then_some(Reason::SwBreak(THREAD))
            }
            Ok(Stop::Watchpoint(hit)) => {
                let kind = match hit.watch {
                    Watch::Write => WatchKind::Write,
                    Watch::Read => WatchKind::Read,
                    Watch::Access => WatchKind::ReadWrite,
                };
                Some(Reason::Watch { tid: THREAD, kind, addr: hit.address })
            }
            Ok(Stop::Ended(end)) => {
                self.end = Some(end);
                Some(reason_for(end))
            }
            Err(error) => {
                // The frames that led here are still worth a look.
                print_error(&error);
                self.has_failed = true;
                Some(stopped_by(Signal::SIGILL))
            }
        }
    }

    /// The answer to gdb's `monitor COMMAND`.
    pub fn run_monitor_command(&self, command: &str) -> Result<String> {
        let machine = &self.sim.machine;
        Ok(match command.trim() {
            "frames" if self.is_edited => {
                bail!("gdb has changed this run, so its history is lost; `run` starts it afresh")
            }
            "frames" => {
                let now =
                    TracePosition { instructions: machine.instruction_count(), end: self.end };
                let capture = StackCapture::new(
                    &mut Trace::record_until(&self.sim, now)?,
                    None,
                    Detail::default(),
                );
                Drawing::with_chain(&capture).to_styled_text().to_plain_string()
            }
            "peak" => format!(
                "The stack has peaked at {} of {}, in {} instructions.\n",
                Size(machine.peak().bytes),
                Size(self.sim.task.stack_bytes),
                Count(machine.instruction_count())
            ),
            _ => bail!("the commands are `monitor frames` and `monitor peak`"),
        })
    }
}

pub fn stopped_by(signal: Signal) -> Reason {
    Reason::SignalWithThread { tid: THREAD, signal }
}

/// The signals are those that Linux sends, in gdb's own numbering.
fn reason_for(end: Termination) -> Reason {
    let linux = match end {
        Termination::Exit(status) => return Reason::Exited(status),
        Termination::Fault(fault) => stackmon_process::Signal::for_exception(fault.exception),
        Termination::Signal(signal) => signal,
        Termination::Timeout | Termination::Unsupported(_) => return stopped_by(Signal::SIGKILL),
    };
    stopped_by(match linux.0 {
        7 => Signal::SIGBUS,
        10 => Signal::SIGUSR1,
        12 => Signal::SIGUSR2,
        same @ ..=15 => Signal(same),
        _ => Signal::UNKNOWN,
    })
}
