//! However a boot is cut short, it leaves no QEMU and no temporary file.

use super::support::*;
use crate::common::{Folder, command};
use rustix::process::{Pid, Signal, kill_process};
use std::fs;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

/// A boot of a kernel that sends back what it is sent.
struct Echo {
    boot: Child,
    qemu: Pid,
    temporary: Folder,
}

impl Echo {
    /// Returns once a prompt, which has no line end, has come back.
    fn start() -> Self {
        let (folder, temporary) = (Folder::new(), Folder::new());
        let pid_file = folder.join("qemu's pid");
        let qemu = shlex::try_join(["-pidfile", &pid_file]).unwrap();
        let mut boot = command();
        boot.args(["boot", "--timeout", "120", "--qemu", &qemu, &stock()]);
        boot.env("TMPDIR", temporary.path()).stdin(Stdio::piped());
        let mut boot = boot.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        boot.stdin.as_ref().unwrap().write_all(b"w> ").unwrap();
        let mut prompt = [0; 2];
        boot.stdout.as_mut().unwrap().read_exact(&mut prompt).unwrap();
        assert_eq!(&prompt, b"> ");
        let qemu = Pid::from_raw(fs::read_to_string(pid_file).unwrap().trim().parse().unwrap());
        Self { boot, qemu: qemu.unwrap(), temporary }
    }

    /// Gives the status and stderr. QEMU has that pipe open too, so its end shows that both are gone.
    fn end(self) -> (ExitStatus, String) {
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || sender.send(self.boot.wait_with_output().unwrap()));
        let output = receiver.recv_timeout(Duration::from_secs(60)).expect("a process is left");
        assert_eq!(fs::read_dir(self.temporary.path()).unwrap().count(), 0);
        (output.status, String::from_utf8(output.stderr).unwrap())
    }
}

#[test]
fn a_signal_to_the_command_ends_qemu() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let echo = Echo::start();
        kill_process(Pid::from_child(&echo.boot), signal).unwrap();
        let (status, stderr) = echo.end();
        assert_eq!((status.signal(), stderr.as_str()), (Some(signal.as_raw()), ""));
    }
}

/// At SIGTERM, QEMU exits with status 0.
#[test]
fn a_killed_qemu_is_an_error_and_spares_another_boot() {
    for (echo, signal) in [(Echo::start(), Signal::KILL), (Echo::start(), Signal::TERM)] {
        assert!(rustix::process::test_kill_process(echo.qemu).is_ok());
        kill_process(echo.qemu, signal).unwrap();
        let (status, said) = echo.end();
        assert!(status.code() == Some(2) && said.contains("QEMU error"), "{status:?}: {said}");
    }
}

#[test]
fn a_closed_pipe_ends_the_boot_quietly() {
    let mut echo = Echo::start();
    drop(echo.boot.stdout.take());
    echo.boot.stdin.as_ref().unwrap().write_all(b"more\n").unwrap();
    let (status, stderr) = echo.end();
    assert_eq!((status.code(), stderr.as_str()), (Some(2), ""));
}
