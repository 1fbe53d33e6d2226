//! However the command ends, it leaves no QEMU and no temporary file.

use crate::common::{Folder, command, finish};
use std::fs;
use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const SPIN: &str = "int main(void) { for (;;); }";

/// Waits, for a minute at most, until `find` gives something.
fn eventually<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let wait_and_find = |_| {
        std::thread::sleep(Duration::from_millis(20));
        find()
    };
    (0..3000).find_map(wait_and_find).unwrap_or_else(|| panic!("never: {what}"))
}

fn qemu_of(child: &Child) -> String {
    eventually("QEMU starts", || {
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).ok()?;
        let is_qemu = |pid: &&str| {
            fs::read_to_string(format!("/proc/{pid}/comm"))
                .is_ok_and(|name| name.starts_with("qemu"))
        };
        children.split_whitespace().find(is_qemu).map(str::to_owned)
    })
}

fn is_gone(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

fn kill(signal: &str, pid: &str) {
    finish(Command::new("sh").args(["-c", "kill -s $0 $1", signal, pid])).exits(0);
}

fn start(arguments: &[&str], temporary: &Folder) -> Child {
    let mut command = command();
    command.args(arguments).env("TMPDIR", temporary.path());
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn assert_empty(folder: &Folder) {
    let left: Vec<_> = fs::read_dir(folder.path()).unwrap().collect();
    assert!(left.is_empty(), "{left:?}");
}

#[test]
fn a_signal_to_the_command_ends_qemu() {
    let folder = Folder::new();
    let program = folder.build("spin", "gcc -static", &folder.write("spin.c", SPIN));
    for signal in ["INT", "TERM", "KILL"] {
        let temporary = Folder::new();
        let mut child = start(&["check", "--timeout=100", &program], &temporary);
        let qemu = qemu_of(&child);
        kill(signal, &child.id().to_string());
        assert!(!child.wait().unwrap().success());
        eventually("QEMU ends", || is_gone(&qemu).then_some(()));
        assert_empty(&temporary);
    }
}

#[test]
fn a_killed_qemu_fails_one_program_and_the_next_gets_a_new_one() {
    let (folder, temporary) = (Folder::new(), Folder::new());
    let child =
        start(&["check", "--timeout=2", &folder.write("spin.c", SPIN), "demo:add"], &temporary);
    kill("KILL", &qemu_of(&child));
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("QEMU ended early"));
    assert!(String::from_utf8_lossy(&output.stdout).contains("agree  demo:add"));
    assert_empty(&temporary);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let (folder, temporary) = (Folder::new(), Folder::new());
    let source =
        folder.write("yes.c", "#include <stdio.h>\nint main(void) { for (;;) puts(\"y\"); }");
    let mut child = start(&["run", "--timeout=100", &source], &temporary);
    child.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(2), &b""[..]));
    assert_empty(&temporary);
}

#[test]
fn a_full_disk_is_an_error() {
    let full = fs::File::create("/dev/full").unwrap();
    finish(command().args(["run", "--json", "demo:add"]).stdout(full))
        .exits(2)
        .says(&["No space left"]);
}

#[test]
fn run_does_not_wait_for_input_that_the_program_does_not_read() {
    let mut child = command()
        .args(["run", "demo:add"])
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let _still_open = child.stdin.take();
    assert!(child.wait().unwrap().success());
}
