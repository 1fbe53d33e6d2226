//! Runs programs under our kernel, in QEMU. One boot serves many.

use super::sim::Sim;
use super::{MetalRun, Recording, Run, Snapshot, Task};
use crate::qemu;
use crate::qemu::{LogTable, MemoryFile, Qemu};
use anyhow::{Context, Result, anyhow, bail};
use memmap2::MmapMut;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use stackmon::Fault;
use stackmon_kernel::{
    Batch, Command, LOG_PORT, Mode, Notification, Reply, Request, StepWatch, map,
};
use stackmon_process::{Layout, Termination, cpu};
use std::io::{Read, Write};
use std::ops::Range;
use std::process::Stdio;
use std::time::Duration;
use zerocopy::FromBytes;

const KERNEL: &[u8] = include_bytes!(env!("STACKMON_KERNEL"));
/// How long the kernel gets for work of its own: booting, loading, or answering a stop.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(60);
/// Far below QEMU's usual speed.
const SLOWEST_INSTRUCTIONS_PER_SECOND: u64 = 10_000_000;

/// A machine with our kernel on it.
pub struct Metal {
    qemu: Qemu,
    ram: MmapMut,
    log: MemoryFile,
    is_booting: bool,
    /// A program that was stopped may have gone further than the sim saw, with all the rights of ring 0.
    is_suspect: bool,
    /// QEMU opens these by our descriptors, at some time after it starts.
    _files: Vec<MemoryFile>,
}

impl Metal {
    /// Starts QEMU, and returns while it boots.
    pub fn start() -> Result<Self> {
        let log = MemoryFile::new()?;
        let ram_file = MemoryFile::new()?;
        let ram =
            ram_file.map_sparse(map::RAM_BYTES).context("cannot reserve the machine's RAM")?;
        let options = [
            ("-accel", "tcg".to_owned()),
            ("-cpu", cpu::QEMU_MODEL.to_owned()),
            ("-display", "none".to_owned()),
            ("-m", format!("{}B", map::RAM_BYTES)),
            ("-machine", "sata=off,smbus=off,i8042=off".to_owned()),
            ("-machine", format!("memory-backend=ram,max-ram-below-4g={}", map::LOW_RAM_BYTES)),
            (
                "-object",
                format!(
                    "memory-backend-file,id=ram,share=on,size={},mem-path={}",
                    map::RAM_BYTES,
                    ram_file.get_path()
                ),
            ),
            ("-device", "isa-debug-exit,iobase=0xf4,iosize=4".to_owned()),
            ("-serial", "stdio".to_owned()),
            ("-chardev", format!("file,id=log,path={}", log.get_path())),
            ("-device", format!("isa-debugcon,chardev=log,iobase={LOG_PORT}")),
        ];
        let mut command = qemu::command();
        for (option, value) in options {
            command.arg(option).arg(value);
        }
        let mut files = qemu::add_boot_stage(&mut command, KERNEL, &[])?;
        files.push(ram_file);
        let qemu = Qemu::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        Ok(Self { qemu, ram, log, is_booting: true, is_suspect: false, _files: files })
    }

    /// Repeats a run that the sim has finished, unless that showed it to be unfit for ring 0.
    pub fn repeat_run(&mut self, sim: &Sim, end: Termination) -> Result<MetalRun> {
        refuse_unfit(sim, end)?;
        // A program that the sim finished in time must not run out of it here.
        let extra = match end {
            Termination::Timeout => 0,
            _ => sim.machine.instruction_count() / SLOWEST_INSTRUCTIONS_PER_SECOND,
        };
        self.run(sim.task, &sim.pipes.input, sim.task.timeout + Duration::from_secs(extra))
    }

    /// Runs a program to its end, with no check that it spares the kernel.
    pub fn run(&mut self, task: &Task, input: &Recording, timeout: Duration) -> Result<MetalRun> {
        self.load_program(task, input, Mode::Continuous)?;
        if self.read_notification_within(timeout)?.is_none() {
            self.is_suspect = true;
            self.stop_program()?;
        }
        self.read_run(task)
    }

    /// The state before the instruction at `address`, when it is reached for the `arrival`th time.
    /// The sim must have come there first, which shows that the way is safe.
    pub fn snapshot_at(&mut self, sim: &Sim, address: u64, arrival: u64) -> Result<Snapshot> {
        self.load_program(sim.task, &sim.pipes.input, Mode::Until { address, hit_count: arrival })?;
        if self.read_notification_within(sim.task.timeout + KERNEL_TIMEOUT)?.is_none() {
            self.stop_program()?;
        }
        let reply = self.read_reply()?;
        if reply.termination.is_some() {
            bail!("metal did not get as far as the sim; `stackmon check --lockstep` shows why");
        }
        self.read_snapshot(sim.task, &reply)
    }

    /// Loads a program for [`Self::take_steps`].
    pub fn begin_lockstep(&mut self, task: &Task, input: &Recording) -> Result<()> {
        self.load_program(task, input, Mode::Lockstep)?;
        self.read_notification().map(drop)
    }

    /// Takes one step for each of `watched`. Also says whether the program has ended.
    pub fn take_steps(&mut self, watched: &[StepWatch]) -> Result<(&Batch, bool)> {
        let batch = self.get_batch();
        batch.requested_count = watched.len() as u64;
        batch.watches[..watched.len()].copy_from_slice(watched);
        self.send_command(Command::Step)?;
        let has_ended = self.read_notification()? == Notification::Done;
        Ok((self.get_batch(), has_ended))
    }

    /// The program's bytes at `addresses`, between two batches of steps.
    pub fn read_program_memory(&self, addresses: Range<u64>) -> &[u8] {
        &self.ram[map::LOW_RAM_BYTES as usize..][to_indices(addresses)]
    }

    /// Changes the program's data between two batches of steps.
    pub fn write_program_memory(&mut self, address: u64, bytes: &[u8]) {
        self.ram[(map::LOW_RAM_BYTES + address) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Ends the program as timed out.
    pub fn stop_program(&mut self) -> Result<()> {
        self.send_command(Command::Stop)?;
        self.read_notification().map(drop)
    }

    /// What the program that has just ended did.
    pub fn read_run(&self, task: &Task) -> Result<MetalRun> {
        let reply = self.read_reply()?;
        let output = |area: Range<u64>, length| self.read_low_ram(area)[..length as usize].to_vec();
        let end = reply.termination.context("the kernel stopped the program before its end")?;
        let mut last = self.read_snapshot(task, &reply)?;
        last.final_instruction_bytes = super::get_final_instruction_bytes(end);
        let word_bytes = last.width.get_byte_count() as usize;
        last.capture_other_stack(&task.program.binary, |address| {
            let memory = self.ram[map::LOW_RAM_BYTES as usize..].get(address as usize..)?;
            Some(stackmon_binary::variables::little_endian(memory.get(..word_bytes)?) as u64)
        });
        let run = Run {
            end,
            diagnosis: last.diagnose(end, &task.program.binary),
            last,
            stdout: output(map::STDOUT, reply.output_bytes[0]),
            stderr: output(map::STDERR, reply.output_bytes[1]),
            unserved: reply.unsupported_syscalls.to_vec(),
        };
        Ok(MetalRun { run, caught: reply.caught, walk: reply.backtrace })
    }

    /// The kernel's defmt log so far.
    pub fn read_log(&self) -> Result<Vec<String>> {
        // The reader needs the file aligned, which included bytes are not.
        let table =
            LogTable::from_elf(&Vec::from(KERNEL))?.context("the kernel has no defmt table")?;
        Ok(table.create_decoder().decode_lines(&self.log.read_contents()?))
    }

    /// Lets the kernel leave QEMU, and gives its [`ExitCode`](stackmon_kernel::ExitCode).
    pub fn quit(mut self) -> Result<u32> {
        self.finish_booting()?;
        self.send_command(Command::Quit)?;
        let status = self.qemu.child.wait()?;
        qemu::exit_code(status).ok_or_else(|| self.diagnose_qemu_exit())
    }

    fn load_program(&mut self, task: &Task, input: &Recording, mode: Mode) -> Result<()> {
        if self.is_suspect {
            *self = Self::start()?;
        }
        self.finish_booting()?;
        let request = Request { job: task.to_job(), input: input.as_input(), mode };
        postcard::to_slice(&request, &mut self.ram[to_indices(map::REQUEST)])
            .context("the program and its input do not fit in the machine's RAM")?;
        self.send_command(Command::Run)
    }

    fn finish_booting(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_booting) {
            self.read_notification().context("the kernel did not boot")?;
        }
        Ok(())
    }

    fn read_reply(&self) -> Result<Reply> {
        postcard::from_bytes(self.read_low_ram(map::REPLY)).context("the kernel's reply is damaged")
    }

    fn read_snapshot(&self, task: &Task, reply: &Reply) -> Result<Snapshot> {
        let layout = Layout::new(task.stack_bytes)?;
        let program_memory = &self.ram[map::LOW_RAM_BYTES as usize..];
        let stack = &program_memory[to_indices(layout.stack_low..reply.stack_end)];
        let width = task.program.binary.width();
        Ok(Snapshot::new(width, &reply.registers, layout, reply.touched_bytes, stack))
    }

    fn read_low_ram(&self, area: Range<u64>) -> &[u8] {
        &self.ram[to_indices(area)]
    }

    fn get_batch(&mut self) -> &mut Batch {
        Batch::mut_from_bytes(&mut self.ram[to_indices(map::BATCH)]).expect("the map makes it fit")
    }

    fn send_command(&mut self, command: Command) -> Result<()> {
        let serial = self.qemu.child.stdin.as_mut().expect("it is piped");
        serial.write_all(&[command as u8]).map_err(|_| self.diagnose_qemu_exit())
    }

    fn read_notification(&mut self) -> Result<Notification> {
        self.read_notification_within(KERNEL_TIMEOUT)?.context("the kernel has stopped answering")
    }

    fn read_notification_within(&mut self, timeout: Duration) -> Result<Option<Notification>> {
        let serial = self.qemu.child.stdout.as_mut().expect("it is piped");
        let (mut watched, timeout) =
            ([PollFd::new(serial, PollFlags::IN)], Timespec::try_from(timeout)?);
        if rustix::io::retry_on_intr(|| poll(&mut watched, Some(&timeout)))? == 0 {
            return Ok(None);
        }
        let mut byte = [0];
        serial.read_exact(&mut byte).map_err(|_| self.diagnose_qemu_exit())?;
        Notification::from_byte(byte[0]).context("the kernel has crashed").map(Some)
    }

    /// Why QEMU has gone.
    fn diagnose_qemu_exit(&mut self) -> anyhow::Error {
        let (status, messages) = (self.qemu.child.wait(), self.qemu.read_stderr());
        match status {
            Ok(status) if qemu::exit_code(status).is_some() => {
                let last = self.read_log().ok().and_then(|mut lines| lines.pop());
                anyhow!("the kernel failed: {}", last.unwrap_or_default())
            }
            // QEMU also leaves with 0 when it is told to terminate, but then it says so.
            Ok(status) if status.success() && !messages.contains("terminating") => {
                anyhow!("the machine was reset by a triple fault")
            }
            Ok(status) => anyhow!("QEMU ended early ({status})\n{messages}"),
            Err(error) => error.into(),
        }
    }
}

/// Ring 0 obeys what Linux would refuse, so such a program could wreck the kernel.
pub fn refuse_unfit(sim: &Sim, end: Termination) -> Result<()> {
    let offence = match end {
        _ if sim.machine.hit_privileged_instruction() => "runs a privileged instruction",
        Termination::Fault(Fault { address: Some(address), .. })
            if map::KERNEL_AREA.contains(&address) =>
        {
            "reaches for the kernel's memory"
        }
        _ => return Ok(()),
    };
    bail!(
        "cannot run {} on metal: it {offence} in {}, which ring 0 would allow; `stackmon run` \
         reports it as Linux would",
        sim.task.program.name,
        sim.get_backtrace().describe_location()
    )
}

fn to_indices(range: Range<u64>) -> Range<usize> {
    range.start as usize..range.end as usize
}
