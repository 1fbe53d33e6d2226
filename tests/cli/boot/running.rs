//! The runner itself: verdicts, options, and what it refuses.

use super::support::*;
use crate::common::{Folder, command, finish};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{fs, net};

#[test]
fn only_the_success_code_passes() {
    let exit = |options: &[&str], code, verdict| {
        let json = judged(boot(&[&["--json", &stock()], options].concat(), &[b'e', code]), verdict);
        assert_eq!(json["exit_code"], code);
    };
    exit(&[], 0x10, "pass");
    exit(&[], 0x11, "fail");
    exit(&[], 0, "fail");
    exit(&[], 0x90, "fail");
    exit(&["--success-code", "0x90"], 0x90, "pass");
    exit(&["--qemu", "-device isa-debug-exit,iobase=0xf4,iosize=4"], 0x10, "pass");
    exit(&["--success-code", "0x21"], 0x21, "pass");
    exit(&["--success-code", "0x21"], 0x10, "fail");
}

#[test]
fn the_first_write_to_the_exit_port_ends_the_boot() {
    // On a QEMU that lets the guest run on, the outcome is a race.
    for _ in 0..4 {
        for (code, verdict) in [(0x10, "pass"), (0x11, "fail")] {
            let json = judged(boot(&["--json", &stock()], &[b'x', code]), verdict);
            assert_eq!(json["exit_code"], code);
            assert_eq!(json["output"], "");
        }
    }
}

#[test]
fn an_acpi_power_off_is_a_halt() {
    assert_has(&judged(boot(&["--json", &stock()], b"o"), "halted"), "summary", "switched off");
}

#[test]
fn the_table_of_stacks_has_every_stack() {
    let json = scenario("own-tables stacks", "pass");
    let stacks = json["stacks"].as_array().unwrap();
    assert!(stacks.iter().map(|stack| &stack["name"]).eq(&["boot", "faults", "interrupts"]));
    let figure = |key: &str| stacks[0][key].as_u64().unwrap();
    assert!(figure("touched_bytes") > 0);
    assert_eq!(figure("touched_bytes") + figure("margin_bytes"), 80 << 10);
    assert_eq!(stacks[2]["touched_bytes"], 0);
}

#[test]
fn a_kernels_escapes_do_not_reach_the_terminal() {
    let mut colourful = command();
    colourful.env_remove("NO_COLOR").env("CLICOLOR_FORCE", "1");
    let output = finish(colourful.args(["boot", &monitored("scenarios"), "print"])).exits(0).stdout;
    assert_eq!(output, "plain \\u{1b}]0;title \x1b[31mred\x1b[0m text\n");
}

#[test]
fn uefi_boots_the_same_kernel() {
    let folder = Folder::new();
    let kernel = folder.write("a:b, é", fs::read(monitored("scenarios")).unwrap());
    let json = judged(boot(&["--json", "--uefi", &kernel, "recurse"], b""), "overflow");
    assert_eq!(functions(&json), ["recurse", "run_scenario", "main", "_start"]);
}

#[test]
fn the_firmware_may_have_any_path() {
    let folder = Folder::new();
    // All that it does is `mov al, 0x10; out 0xf4, al`, at the reset vector.
    let mut code = vec![0; 64 << 10];
    code[0xfff0..][..4].copy_from_slice(b"\xb0\x10\xe6\xf4");
    let firmware = folder.write("a:b, é.fd", code);
    judged(boot(&["--json", "--uefi", "--ovmf", &firmware, &stock()], b""), "pass");
}

#[test]
fn a_loader_that_fails_says_why() {
    // The kernel's 64 KiB of stack become 4 GiB.
    let mut kernel = fs::read(stock()).unwrap();
    let object = object::File::parse(&*kernel).unwrap();
    let section = object::Object::section_by_name(&object, ".bootloader-config").unwrap();
    let start = object::ObjectSection::file_range(&section).unwrap().0 as usize;
    let size = kernel[start..].windows(8).position(|it| it == (64u64 << 10).to_le_bytes()).unwrap();
    kernel[start + size..][..8].copy_from_slice(&(4u64 << 30).to_le_bytes());
    let folder = Folder::new();
    let said = ["the bootloader did not start the kernel", "frame allocation failed", "-m 1G"];
    boot(&[&folder.write("greedy", kernel)], b"").exits(1).says(&said);
}

#[test]
fn what_cannot_boot_is_refused_with_the_fix() {
    let folder = Folder::new();
    let foreign = folder.build("foreign", "gcc -static", &folder.write("a.c", "int main() {}"));
    boot(&[&foreign], b"").exits(2).says(&["bootloader 0.9", "--image"]);
    boot(&[&folder.write("text", "hello")], b"").exits(2).says(&["kernel's ELF file"]);
    boot(&["--image", &stock(), &stock()], b"").exits(2).says(&["no bootable disk image"]);
    boot(&["--uefi", "--ovmf", "missing.fd", &stock()], b"").exits(2).says(&["apt install ovmf"]);
    boot(&["--ramdisk", "missing", &stock()], b"").exits(2).says(&["--ramdisk", "read missing"]);
    boot(&[&stock(), &"x".repeat(2000)], b"").exits(2).says(&["1024 bytes"]);
    finish(command().env("PATH", "").args(["boot", &stock()])).exits(2).says(&["install QEMU"]);
    for option in [["--qemu", "-no-such-option"], ["--accel", "no-such-option"]] {
        let json = judged(boot(&["--json", option[0], option[1], &stock()], b""), "qemu-error");
        assert_has(&json, "details", "no-such-option");
    }
}

fn free_port() -> u16 {
    net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[test]
fn gdb_finds_the_machine_waiting_and_its_symbols_in_place() {
    let port = free_port();
    let mut boot = command();
    boot.args([
        "boot",
        &format!("--gdb={port}"),
        "--timeout=120",
        &monitored("scenarios"),
        "panic",
    ]);
    let mut boot = boot.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stderr, mut advice) = (BufReader::new(boot.stderr.take().unwrap()), String::new());
    stderr.read_line(&mut advice).unwrap();
    let words = shlex::split(advice.split_once(": ").unwrap().1).unwrap();
    let mut gdb = Command::new(&words[0]);
    gdb.args(["-nx", "-batch"]).args(&words[1..]);
    gdb.args(["-ex", "break monitored::scenarios::run_scenario", "-ex", "continue", "-ex", "kill"]);
    finish(&mut gdb)
        .says(&["Breakpoint 1, monitored::scenarios::run_scenario (word=", "scenarios.rs:"]);
    boot.wait().unwrap();
}

#[test]
fn gdb_is_not_given_an_offset_that_aslr_will_change() {
    let port = free_port();
    boot(&[&format!("--gdb={port}"), "--timeout", "0.1", &stock()], b"")
        .says(&["cannot be foreseen"]);
}
