//! The monitor must not corrupt the kernel that it runs in.

use super::support::*;
use crate::common::{finish, repository_file};
use std::process::Command;

/// Builds the kernel `vector` with the default toolchain, which has the Linux target.
fn build_vector_kernel(feature: &str) -> String {
    const TARGET: &str = "x86_64-unknown-linux-gnu";
    let target_directory = repository_file(&format!("target/tmp/kernels/{feature}"));
    let rustflags = format!(
        "-Cpanic=abort -Cno-redzone -Ctarget-feature=+crt-static,+{feature} -Clink-arg=-nostdlib \
         -Clink-arg=-Wl,--entry=enable_vector_registers"
    );
    let manifest = repository_file("tests/cli/boot/kernels/vector/Cargo.toml");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--locked", "--release", "--manifest-path", &manifest]);
    cargo.args(["--target", TARGET, "--target-dir", &target_directory]);
    finish(cargo.env("RUSTFLAGS", rustflags)).exits(0);
    format!("{target_directory}/{TARGET}/release/vector")
}

#[test]
fn a_forwarded_page_fault_changes_no_vector_register() {
    for (feature, register_bytes) in [("sse2", 16), ("avx", 32)] {
        let kernel = build_vector_kernel(feature);
        let json = judged(boot(&["--json", "--qemu=-cpu max", &kernel], b""), "pass");
        assert_has(&json, "output", &format!("1 fault, {register_bytes} bytes per register"));
    }
}

#[test]
fn painting_a_stack_spares_the_frames_of_the_task_that_overflows_it() {
    scenario("paint-near-end", "pass");
}
