//! Builds the kernel and the boot stage, so that the command can carry them.
//!
//! Both are compiled for the Linux target, against its prebuilt `core` and without libc. A stock
//! toolchain has no bare-metal target, and rustup cannot always download one.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Firmware interrupts run on the stack of the boot stage, and would overwrite a red zone.
const RUSTFLAGS: [&str; 3] =
    ["-Cforce-frame-pointers=yes", "-Cno-redzone=yes", "-Ctarget-feature=+crt-static"];
/// These dependencies of the boot stage use unstable features. No crate of ours does.
const UNSTABLE_CRATES: &str = "bootloader_x86_64_common,usize_conversions,x86_64";

fn main() {
    for input in
        ["build.rs", "Cargo.lock", "Cargo.toml", "kernel", "monitor/src", "process/src", "stage"]
    {
        println!("cargo::rerun-if-changed={input}");
    }
    if env::var_os("CARGO_FEATURE_METAL").is_none() {
        return;
    }
    assert!(
        env::var("HOST").is_ok_and(|host| host == TARGET),
        "the commands that drive QEMU need a toolchain for {TARGET}; build the rest with \
         --no-default-features"
    );
    // Beside the profile's other output, so that `check`, `clippy` and `build` share one build.
    let out_directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let build_directory = out_directory.ancestors().find(|path| path.ends_with("build"));
    let target_directory = build_directory.unwrap_or(&out_directory).with_file_name("guest");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets it"))
        .args(["build", "--package=stackmon-kernel", "--package=stackmon-stage"])
        .args(["--features=image", "--profile=kernel", "--target", TARGET, "--target-dir"])
        .arg(&target_directory)
        // A build directory from the user's configuration would be the one that is locked now.
        .env("CARGO_BUILD_BUILD_DIR", &target_directory)
        .env("RUSTC_BOOTSTRAP", UNSTABLE_CRATES)
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
        .env("DEFMT_LOG", "info")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "the kernel or the boot stage did not build; run ./setup, or build without them: \
         --no-default-features"
    );
    let output_directory = target_directory.join(TARGET).join("kernel");
    println!("cargo::rustc-env=STACKMON_KERNEL={}", output_directory.join("kernel").display());
    println!("cargo::rustc-env=STACKMON_STAGE={}", output_directory.join("stage").display());
}
