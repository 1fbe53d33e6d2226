//! Builds the kernels, boots them and reads the verdict.

use crate::common::{Finished, command, finish, repository_file};
use serde_json::Value;
use stackmon::record::ARGUMENTS_FILE;
use stackmon_cli::qemu;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs};

const KERNELS: &str = "tests/cli/boot/kernels";

/// The bin directory of the toolchain that can build for `x86_64-unknown-none`.
fn get_kernel_toolchain() -> &'static Path {
    static DIRECTORY: OnceLock<String> = OnceLock::new();
    Path::new(DIRECTORY.get_or_init(|| {
        let mut script = Command::new(repository_file("tools/get-toolchain"));
        finish(script.arg("kernel")).exits(0).stdout.trim_end().to_owned()
    }))
}

/// Cargo in `folder`, with `stackmon` on the path and the settings that all kernels here share.
pub fn cargo(folder: impl AsRef<Path>) -> Command {
    let ours = Path::new(env!("CARGO_BIN_EXE_stackmon")).parent().unwrap().to_owned();
    let path = env::var_os("PATH").unwrap();
    let directories = [ours, get_kernel_toolchain().to_owned()];
    let mut cargo = Command::new(get_kernel_toolchain().join("cargo"));
    cargo.current_dir(folder).stdin(Stdio::null()).env_remove("RUSTFLAGS").env("NO_COLOR", "1");
    cargo.env(
        "PATH",
        env::join_paths(directories.into_iter().chain(env::split_paths(&path))).unwrap(),
    );
    cargo.env_remove("CARGO_TARGET_DIR").env("RUSTC_BOOTSTRAP", "1");
    cargo.args(["--config", &repository_file(&format!("{KERNELS}/.cargo/config.toml"))]);
    cargo
}

/// Builds a package of the kernels' workspace, and gives the folder with its programs.
pub fn build(package: &str, profile: &str, rustflags: &str) -> String {
    let mut cargo = cargo(repository_file(KERNELS));
    cargo.args(["build", "--locked", "--package", package]);
    finish(cargo.args(["--profile", profile]).env("RUSTFLAGS", rustflags)).exits(0);
    let folder = if profile == "dev" { "debug" } else { profile };
    repository_file(&format!("target/tmp/kernels/x86_64-unknown-none/{folder}"))
}

pub const FRAME_POINTERS: &str = "-Cforce-frame-pointers=yes";

/// A program of the package that uses the monitor.
pub fn monitored(name: &str) -> String {
    static BUILT: OnceLock<String> = OnceLock::new();
    format!("{}/{name}", BUILT.get_or_init(|| build("monitored", "dev", FRAME_POINTERS)))
}

/// A kernel with neither the monitor nor frame pointers.
pub fn stock() -> String {
    get_stock_program("stock")
}

/// A program of the package that has neither.
pub fn get_stock_program(name: &str) -> String {
    static BUILT: OnceLock<String> = OnceLock::new();
    format!("{}/{name}", BUILT.get_or_init(|| build("stock", "plain", "")))
}

/// The monitor's scenarios, in a build without frame pointers.
pub fn scenarios_without_frame_pointers() -> String {
    static BUILT: OnceLock<String> = OnceLock::new();
    format!("{}/scenarios", BUILT.get_or_init(|| build("monitored", "plain", "")))
}

/// Runs `stackmon boot` with `input` for the kernel's serial port. A broken kernel cannot hang it.
pub fn boot(arguments: &[&str], input: &[u8]) -> Finished {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input).and_then(|()| file.rewind()).unwrap();
    let limit = ["--timeout", "120"].into_iter().filter(|_| !arguments.contains(&"--timeout"));
    finish(command().arg("boot").args(limit).args(arguments).stdin(file))
}

/// The JSON for a boot of these scenarios, one after the other.
#[track_caller]
pub fn scenario(words: &str, verdict: &str) -> Value {
    let kernel = monitored("scenarios");
    let arguments: Vec<_> = ["--json", &kernel].into_iter().chain(words.split(' ')).collect();
    judged(boot(&arguments, b""), verdict)
}

/// What plain QEMU's serial port gives for a scenario that ends in a fatal report.
pub fn capture_serial_log(word: &str) -> String {
    let mut qemu = qemu::command();
    let kernel = fs::read(monitored("scenarios")).unwrap();
    let _files = qemu::add_boot_stage(&mut qemu, &kernel, &[]).unwrap();
    qemu.args(["-display", "none", "-serial", "stdio"]);
    qemu.args(["-device", "isa-debug-exit,iobase=0xf4,iosize=4", "-fw_cfg"]);
    finish(qemu.arg(format!("name={ARGUMENTS_FILE},string=exit-hook\n{word}"))).exits(33).stdout
}

/// Asserts the verdict and the exit status that goes with it.
#[track_caller]
pub fn judged(finished: Finished, verdict: &str) -> Value {
    let json = finished.json();
    assert_eq!(json["verdict"], verdict, "{json:#}");
    finished.exits(match verdict {
        "pass" => 0,
        "qemu-error" => 2,
        _ => 1,
    });
    json
}

/// Every frame of a report, with its cycles written once.
pub fn frames(report: &Value) -> Vec<&Value> {
    let runs = report["backtrace"].as_array().unwrap();
    runs.iter().flat_map(|run| run["frames"].as_array().unwrap()).collect()
}

/// The last part of a frame's function name, without type arguments.
pub fn function(frame: &Value) -> &str {
    let name = frame["function"].as_str().unwrap_or("?");
    name.split("::<").next().unwrap().rsplit("::").next().unwrap()
}

/// The functions that have frames of their own, innermost first, each recursion once, and without
/// the helpers of `core` that an overflow may happen to end in.
pub fn functions(report: &Value) -> Vec<&str> {
    let is_own = |frame: &&Value| {
        frame["inlined"] == false
            && !frame["function"].as_str().unwrap_or("?").starts_with("core::")
    };
    let mut names: Vec<_> = frames(report).into_iter().filter(is_own).map(function).collect();
    names.dedup();
    names
}

/// The frames of `name`, counted with their repeats: how many there are, and their bytes.
pub fn total(report: &Value, name: &str) -> (u64, u64) {
    let runs = report["backtrace"].as_array().unwrap().iter();
    let all = runs.flat_map(|run| {
        run["frames"].as_array().unwrap().iter().map(|it| (run["repeat"].as_u64().unwrap(), it))
    });
    all.filter(|(_, frame)| function(frame) == name).fold(
        (0, 0),
        |(count, bytes), (repeat, frame)| {
            (count + repeat, bytes + repeat * frame["bytes"].as_u64().unwrap_or(0))
        },
    )
}

/// The number of the line that holds `text`, in a source file of the kernels.
pub fn line_of(file: &str, text: &str) -> usize {
    let source = fs::read_to_string(repository_file(&format!("{KERNELS}/{file}"))).unwrap();
    source.lines().position(|line| line.contains(text)).unwrap() + 1
}

/// Asserts that the string at `key` has `part` in it.
#[track_caller]
pub fn assert_has(json: &Value, key: &str, part: &str) {
    assert!(json[key].to_string().contains(part), "no {part:?} in {key} of {json:#}");
}
