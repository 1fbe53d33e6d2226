//! `stackmon boot`.

use crate::analysis::kernel::Verdict;
use crate::analysis::kernel::live::{diagnose_stop, with_whole_stack};
use crate::commands::Status;
use crate::qemu::{LogTable, SUCCESS_CODE};
use crate::report::kernel::{BootReport, Console, print_end};
use crate::runner::boot::{
    BootConfig, Guest, Machine, StopReason, format_gdb_instructions, wait_until_stop,
};
use crate::runner::kernel_file::Kernel;
use crate::util::size::{Size, parse_seconds};
use crate::util::text::{Lines, print_json};
use anyhow::Result;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

/// Boot your own kernel in QEMU and explain how it ends; made to be a cargo runner
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon boot target/x86_64-unknown-none/debug/kernel
  stackmon boot --image kernel.iso --qemu '-smp 4 -m 1G' kernel.elf

In .cargo/config.toml:
  [target.x86_64-unknown-none]
  runner = \"stackmon boot\"")]
pub struct Options {
    /// The kernel's ELF file, with its symbols
    kernel: PathBuf,
    /// For the kernel's tests: name filters, --exact, --skip, --ignored, --list
    #[arg(value_name = "TEST ARG", allow_hyphen_values = true)]
    arguments: Vec<String>,
    /// Boot this ready disk image or ISO of the kernel, as for bootloader 0.9 or Limine
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// Load this file as the kernel's ramdisk
    #[arg(long, value_name = "FILE", conflicts_with = "image")]
    ramdisk: Option<PathBuf>,
    /// Boot through UEFI firmware in place of the BIOS
    #[arg(long)]
    uefi: bool,
    /// The UEFI firmware, if it is not where distributions put it
    #[arg(long, value_name = "FILE", env = "OVMF")]
    ovmf: Option<PathBuf>,
    /// More arguments for QEMU, split as a shell would
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true)]
    qemu: Vec<String>,
    /// QEMU's accelerator, such as kvm
    #[arg(long, value_name = "NAME", default_value = "tcg")]
    accel: String,
    /// Show the screen in a window, and keep that open after a crash
    #[arg(long)]
    display: bool,
    /// Wait for gdb on this local port, and keep QEMU running after a crash
    #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true, default_missing_value = "1234")]
    gdb: Option<u16>,
    /// Stop the kernel after so long [default: 60 for a test, else none]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// What the kernel writes to port 0xf4 to pass [default: 0x10]
    #[arg(long, value_name = "CODE", value_parser = parse_code)]
    success_code: Option<u32>,
    /// Print one JSON object and nothing else
    #[arg(long)]
    json: bool,
}

/// Boots the kernel, shows its output and gives the verdict.
pub fn execute(options: &Options) -> Result<Status> {
    let config = options.to_config();
    let kernel = Kernel::read(&config.kernel)?;
    let table = LogTable::from_elf(kernel.binary.file())?;
    let mut console =
        Console::new(&kernel, table.as_ref().map(LogTable::to_line_decoder), options.json);
    let advice =
        options.gdb.map(|port| format_gdb_instructions(&config, &kernel, port)).transpose()?;
    let mut machine = Machine::start(&config, &kernel)?;
    if !config.is_test() {
        machine.forward_input()?;
    }
    if let Some(advice) = advice {
        writeln!(anstream::stderr(), "{}", Lines(&advice))?;
    }
    let stop_reason = wait_until_stop(&mut machine, &mut console, &config)?;
    console.end_line()?;

    let guest = stop_reason.is_paused().then(|| Guest::new(&machine.qmp)).transpose()?;
    let fatal = std::mem::take(&mut console.fatal);
    let mut findings: Vec<_> =
        fatal.into_iter().map(|it| with_whole_stack(it, guest.as_ref())).collect();
    let is_reported = !findings.is_empty();
    if !is_reported {
        let success_code = options.success_code.unwrap_or(SUCCESS_CODE);
        findings.push(diagnose_stop(&stop_reason, success_code, &kernel, &machine, guest.as_ref()));
    }
    let screen = guest.as_ref().and_then(Guest::read_screen_text);
    let first = findings[0].clone();

    if options.json {
        first.stack.iter().for_each(|stack| console.record_stack(stack.clone()));
        findings.into_iter().filter(|_| is_reported).try_for_each(|it| console.add_finding(it))?;
        print_json(&BootReport {
            verdict: first.verdict,
            summary: &first.summary,
            details: &first.details,
            exit_code: stop_reason.exit_code(),
            output: &console.output,
            screen: screen.as_deref(),
            backtrace: &first.backtrace,
            backtrace_complete: first.backtrace_complete,
            stacks: &console.stacks,
            reports: &console.findings,
        })?;
    } else {
        print_end(&findings, screen.as_deref())?;
    }
    if first.verdict != Some(Verdict::QemuError)
        && let messages = machine.qemu.read_stderr()
        && !messages.is_empty()
    {
        writeln!(anstream::stderr(), "{}", Lines(&messages))?;
    }
    if stop_reason.is_paused()
        && config.is_watched()
        && !matches!(stop_reason, StopReason::Timeout(_))
    {
        writeln!(anstream::stderr(), "QEMU is paused and stays open; Ctrl-C ends it.")?;
        machine.qemu.child.wait()?;
    }
    Ok(match first.verdict {
        Some(Verdict::QemuError) => Status::Failed,
        verdict => Status::from_success(verdict == Some(Verdict::Pass)),
    })
}

impl Options {
    fn to_config(&self) -> BootConfig {
        BootConfig {
            kernel: self.kernel.clone(),
            arguments: self.arguments.clone(),
            image: self.image.clone(),
            ramdisk: self.ramdisk.clone(),
            uefi: self.uefi,
            ovmf: self.ovmf.clone(),
            qemu: self.qemu.clone(),
            accel: self.accel.clone(),
            display: self.display,
            gdb: self.gdb,
            timeout: self.timeout,
        }
    }
}

fn parse_code(text: &str) -> Result<u32, &'static str> {
    let code = text.parse::<Size>().ok().and_then(|Size(code)| u8::try_from(code).ok());
    code.map(u32::from).ok_or("give a number from 0 to 0xff")
}
