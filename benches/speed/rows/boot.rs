//! From the start of `boot` to its verdict, against the usual way to run a kernel.

use super::{QEMU, Section};
use crate::measure::{Clock, Finished, quickest, run, succeed};
use crate::table::{Goal, Pair, Row};
use crate::{Bench, in_checkout, stackmon};
use anyhow::{Context, Result, ensure};
use stackmon::record::ARGUMENTS_FILE;
use stackmon_cli::qemu;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const SECTION: Section = Section { name: "boot", needs: &[QEMU], measure };

const TRIES: u32 = 7;

/// Builds a program of the tests' package `monitored`, unoptimised, as `cargo run` would.
pub fn kernel(name: &str) -> Result<PathBuf> {
    let toolchain =
        succeed(Command::new(in_checkout("tools/get-toolchain")).arg("kernel"), Clock::Wall, 1)?;
    let toolchain = Path::new(toolchain.stdout.trim_end());
    let mut cargo = Command::new(toolchain.join("cargo"));
    cargo.env("RUSTC", toolchain.join("rustc"));
    cargo.current_dir(in_checkout("tests/cli/boot/kernels")).env_remove("CARGO_TARGET_DIR");
    cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Cforce-frame-pointers=yes");
    succeed(cargo.args(["build", "--locked", "--package=monitored"]), Clock::Wall, 1)?;
    Ok(in_checkout("target/tmp/kernels/x86_64-unknown-none/debug").join(name))
}

/// The raw serial log of a boot of `kernel` with the arguments `words`.
pub fn capture_serial_log(kernel: &Path, words: &[&str]) -> Result<String> {
    let mut qemu = qemu::command();
    let _files = qemu::add_boot_stage(&mut qemu, &std::fs::read(kernel)?, &[])?;
    Ok(run_qemu(qemu, words, 1)?.stdout)
}

/// Writes the peer's disk image of `kernel`, stripped.
fn make_disk_image(bench: &Bench, kernel: &Path) -> Result<()> {
    let stripped = bench.scratch("stripped-kernel");
    succeed(Command::new("strip").arg(kernel).arg("-o").arg(&stripped), Clock::Wall, 1)?;
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(in_checkout("benches/disk-image")).env("RUSTC_BOOTSTRAP", "1");
    cargo.args(["run", "--locked", "--"]).args([stripped, bench.scratch("disk")]);
    succeed(&mut cargo, Clock::Wall, 1)
        .context("the peer's image needs `rustup component add rust-src llvm-tools`")?;
    Ok(())
}

/// The quickest of `tries` runs of `qemu`, whose kernel must write the success code.
fn run_qemu(mut qemu: Command, words: &[&str], tries: u32) -> Result<Finished> {
    qemu.args(["-display", "none", "-serial", "stdio", "-no-reboot"]);
    qemu.args(["-device", "isa-debug-exit,iobase=0xf4,iosize=4", "-fw_cfg"]);
    qemu.arg(format!("name={ARGUMENTS_FILE},string={}", words.join("\n")));
    quickest(tries, || {
        let finished = run(&mut qemu, Clock::Wall)?;
        ensure!(finished.status.code() == Some(33), "{qemu:?}: {}", finished.status);
        Ok(finished)
    })
}

fn measure(bench: &mut Bench) -> Result<()> {
    let kernel = kernel("scenarios")?;
    // The peer's time does not include this.
    make_disk_image(bench, &kernel)?;
    let mut pairs = Vec::new();
    // The hook ends QEMU after the report, which the peer needs in order to end at all.
    for (verdict, words) in [("pass", &["exit-hook"][..]), ("overflow", &["exit-hook", "recurse"])]
    {
        let ours = quickest(TRIES, || {
            let finished = run(stackmon(&["boot"]).arg(&kernel).args(words), Clock::Wall)?;
            let has_overflowed = finished.stderr.contains("stack overflow");
            let is_right =
                if verdict == "pass" { finished.status.success() } else { has_overflowed };
            ensure!(is_right, "the verdict is not `{verdict}`: {}", finished.stderr);
            Ok(finished)
        })?;
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.current_dir(bench.scratch("")).args(["-drive", "format=raw,file=disk"]);
        let peer = run_qemu(qemu, words, TRIES)?;
        pairs.push(Pair::new(verdict, ours.cost, peer.cost));
    }
    bench.tables.rows.push(Row {
        what: "`boot`, start to verdict",
        peer: "The kernel, stripped, in the bootloader's default image on QEMU's default machine",
        goal: Goal::Faster(10.0),
        pairs,
    });
    Ok(())
}
