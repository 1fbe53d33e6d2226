//! What it costs to run a process.

#![expect(unsafe_code)]

use anyhow::{Context, Result, anyhow, ensure};
use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// The most that was resident in any one process.
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Clock {
    /// User and system time, which other work on the machine hardly changes.
    Cpu,
    /// For processes that wait for each other.
    Wall,
}

pub struct Finished {
    pub cost: Cost,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// An outside program, and how to get it.
pub struct Tool {
    pub version_command: &'static [&'static str],
    pub install: &'static str,
}

impl Tool {
    /// The first line that it prints about itself, without remarks in brackets.
    pub fn version(&self) -> Result<String> {
        let (program, arguments) = (self.version_command[0], &self.version_command[1..]);
        let printed = succeed(Command::new(program).args(arguments), Clock::Wall, 1)
            .map_err(|_| anyhow!("a tool is missing; install it with: {}", self.install))?;
        let line = printed.stdout.lines().next().unwrap_or_default();
        let outside = line.split(['(', ')']).step_by(2).flat_map(str::split_whitespace);
        Ok(outside.filter(|&word| word != "version").collect::<Vec<_>>().join(" "))
    }
}

/// The quickest of `tries` runs, which must all exit with 0.
pub fn succeed(command: &mut Command, clock: Clock, tries: u32) -> Result<Finished> {
    quickest(tries, || {
        let finished = run(command, clock)?;
        ensure!(finished.status.success(), "{command:?}: {}\n{}", finished.status, finished.stderr);
        Ok(finished)
    })
}

/// The quickest of `tries` runs.
pub fn quickest(tries: u32, mut run: impl FnMut() -> Result<Finished>) -> Result<Finished> {
    let all: Vec<_> = (0..tries).map(|_| run()).collect::<Result<_>>()?;
    all.into_iter().min_by(|a, b| a.cost.seconds.total_cmp(&b.cost.seconds)).context("no tries")
}

/// One run, whatever its status.
pub fn run(command: &mut Command, clock: Clock) -> Result<Finished> {
    let mut outputs = [tempfile::tempfile()?, tempfile::tempfile()?];
    command.stdin(Stdio::null()).stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?);
    let start = Instant::now();
    let id = command.spawn().with_context(|| format!("cannot start {command:?}"))?.id() as i32;
    let mut status = 0;
    // SAFETY: `rusage` is plain data, and both pointers are to locals.
    let (waited, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(id, &mut status, 0, &mut usage), usage)
    };
    ensure!(waited == id, std::io::Error::last_os_error());
    let in_seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let seconds = match clock {
        Clock::Cpu => in_seconds(usage.ru_utime) + in_seconds(usage.ru_stime),
        Clock::Wall => start.elapsed().as_secs_f64(),
    };
    let [stdout, stderr] = outputs.each_mut().map(|file| {
        // Linux counts our own peak towards that of each process that we start.
        const MOST_KEPT: u64 = 64 << 10;
        let mut bytes = Vec::new();
        let read = file.rewind().and_then(|()| file.take(MOST_KEPT).read_to_end(&mut bytes));
        read.map(|_| String::from_utf8_lossy(&bytes).into_owned())
    });
    let cost = Cost { seconds, bytes: Some(usage.ru_maxrss as u64 * 1024) };
    Ok(Finished { cost, status: ExitStatus::from_raw(status), stdout: stdout?, stderr: stderr? })
}
