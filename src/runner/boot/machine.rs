//! Starts QEMU for someone's kernel, with sockets to its ports and its monitor.

use super::exit_port::ExitPort;
use super::image::option_path;
use super::{BootConfig, exit_port, image};
use crate::qemu;
use crate::qemu::{MemoryFile, Qemu, QmpClient};
use crate::runner::kernel_file::Kernel;
use crate::util::file::read_file;
use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use stackmon::record::{ARGUMENTS_FILE, MAX_ARGUMENT_BYTES};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

/// Where Debian, Fedora, Arch and QEMU's own install put the firmware.
const OVMF_PATHS: [&str; 6] = [
    "/usr/share/OVMF/OVMF_CODE_4M.fd",
    "/usr/share/OVMF/OVMF_CODE.fd",
    "/usr/share/edk2/ovmf/OVMF_CODE.fd",
    "/usr/share/edk2/x64/OVMF_CODE.4m.fd",
    "/usr/share/qemu/edk2-x86_64-code.fd",
    "/usr/local/share/qemu/edk2-x86_64-code.fd",
];

/// A QEMU that waits for `cont`, or for gdb.
pub struct Machine {
    pub qemu: Qemu,
    pub qmp: QmpClient,
    /// COM1 and the debug port, 0xe9.
    pub ports: [UnixStream; 2],
    pub exit_port: ExitPort,
    reset_log: Option<MemoryFile>,
    /// QEMU opens these by their paths.
    _files: Vec<MemoryFile>,
}

impl Machine {
    pub fn start(config: &BootConfig, kernel: &Kernel) -> Result<Self> {
        let mut command = qemu::command();
        command.args(["-vga", "std", "-S", "-no-shutdown", "-accel", &config.accel]);
        if !config.display {
            command.args(["-display", "none"]);
        }
        if let Some(port) = config.gdb {
            command.args(["-gdb", &format!("tcp:127.0.0.1:{port}")]);
        }
        let mut files = add_boot_source(&mut command, config, kernel)?;
        files.extend(add_arguments(&mut command, &config.arguments)?);

        let mut extra = Vec::new();
        for text in &config.qemu {
            extra.extend(
                shlex::split(text).with_context(|| format!("a quote is open in --qemu {text}"))?,
            );
        }
        let is_log_free = !extra.iter().any(|word| matches!(word.as_str(), "-d" | "-D"));
        let reset_log =
            (is_log_free && config.accel.starts_with("tcg")).then(MemoryFile::new).transpose()?;
        if let Some(log) = &reset_log {
            command.args(["-d", "cpu_reset", "-D", &log.get_path()]);
        }

        let mut qemus_ends = Vec::new();
        let mut connect =
            |command: &mut Command, id: &str, chardev_options: &str, [option, value]: [&str; 2]| {
                let (ours, theirs) = UnixStream::pair()?;
                fcntl_setfd(&theirs, FdFlags::empty())?;
                let socket =
                    format!("socket,id=stackmon-{id},fd={}{chardev_options}", theirs.as_raw_fd());
                command.args(["-chardev", &socket, option, &format!("{value}stackmon-{id}")]);
                qemus_ends.push(theirs);
                io::Result::Ok(ours)
            };
        let qmp = QmpClient::new(connect(
            &mut command,
            "control",
            "",
            ["-mon", "mode=control,chardev="],
        )?)?;
        let ports = [
            connect(&mut command, "serial", "", ["-serial", "chardev:"])?,
            connect(&mut command, "debug", "", ["-device", "isa-debugcon,chardev="])?,
        ];
        command.args(extra).stdin(Stdio::null());
        // Last, so that it hides a device of the user's at that port, and renumbers no UART.
        let exit_port = ExitPort::new()?;
        let exit_socket = connect(
            &mut command,
            "exit",
            &exit_port.get_chardev_options(),
            ["-device", exit_port::DEVICE],
        )?;
        exit_port.start_listening(exit_socket, qmp.socket.try_clone()?);
        // With `--json`, stdout is ours alone.
        command.stdout(io::stderr());
        let qemu = Qemu::start(&mut command)?;

        Ok(Self { qemu, qmp, ports, exit_port, reset_log, _files: files })
    }

    /// Sends our standard input to COM1 from now on.
    pub fn forward_input(&self) -> io::Result<()> {
        let mut serial = self.ports[0].try_clone()?;
        std::thread::spawn(move || io::copy(&mut io::stdin(), &mut serial));
        Ok(())
    }

    pub fn can_tell_a_reboot(&self) -> bool {
        self.reset_log.is_some()
    }

    /// QEMU tells a triple fault from a reboot only in its log, and only when it emulates the CPU.
    pub fn was_reset_on_purpose(&self) -> bool {
        let log = self.reset_log.as_ref().and_then(|log| log.read_contents().ok());
        log.is_some_and(|log| !String::from_utf8_lossy(&log).contains("Triple fault"))
    }
}

fn add_boot_source(
    command: &mut Command,
    config: &BootConfig,
    kernel: &Kernel,
) -> Result<Vec<MemoryFile>> {
    if config.uefi {
        let usual = || OVMF_PATHS.iter().map(Path::new).find(|path| path.is_file());
        let ovmf = config.ovmf.as_deref().or_else(usual).filter(|path| path.is_file()).context(
            "cannot find the UEFI firmware; install it (on Debian: apt install ovmf), or name it with --ovmf",
        )?;
        let drive = format!("if=pflash,format=raw,readonly=on,file={}", option_path(ovmf)?);
        command.args(["-drive", &drive]);
    }
    if let Some(path) = &config.image {
        command.args(["-drive", &image::drive_option(path)?]);
        return Ok(Vec::new());
    }
    let ramdisk = config.ramdisk.as_deref().map(read_file).transpose().context("--ramdisk")?;
    qemu::add_boot_stage(command, &image::get_loadable_file(kernel)?, &ramdisk.unwrap_or_default())
}

fn add_arguments(command: &mut Command, arguments: &[String]) -> Result<Option<MemoryFile>> {
    if arguments.is_empty() {
        return Ok(None);
    }
    let lines = arguments.join("\n") + "\n";
    ensure!(
        lines.len() <= MAX_ARGUMENT_BYTES && !arguments.iter().any(|word| word.contains('\n')),
        "a kernel's arguments may take {MAX_ARGUMENT_BYTES} bytes and hold no line break; shorten them"
    );
    qemu::add_fw_cfg_file(command, ARGUMENTS_FILE, lines.as_bytes()).map(Some)
}
