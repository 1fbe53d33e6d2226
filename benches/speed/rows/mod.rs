//! The sections, in the order of the table. Each is a file that adds its rows.

pub mod boot;
mod check;
mod interpreter;
mod run;
mod sizes;
mod tiny;
mod walk;

use crate::Bench;
use crate::measure::Tool;

pub struct Section {
    /// What picks it on the command line.
    pub name: &'static str,
    pub needs: &'static [Tool],
    pub measure: fn(&mut Bench) -> anyhow::Result<()>,
}

#[rustfmt::skip]
pub const SECTIONS: &[Section] = &[
    run::SECTION,
    interpreter::SECTION,
    tiny::SECTION,
    boot::SECTION,
    check::SECTION,
    walk::SECTION,
    sizes::SECTION,
];

const QEMU: Tool =
    Tool { version_command: &["qemu-system-x86_64", "--version"], install: "./setup" };
const VALGRIND: Tool =
    Tool { version_command: &["valgrind", "--version"], install: "apt install valgrind" };
const MASSIF: &str = "massif `--stacks=yes`";

fn massif() -> std::process::Command {
    let mut command = std::process::Command::new("valgrind");
    command.args(["--tool=massif", "--stacks=yes", "--massif-out-file=/dev/null", "--quiet"]);
    command
}
