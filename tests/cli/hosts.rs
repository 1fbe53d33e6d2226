//! What people on other hosts and in other shells rely on. `.ci/without-kernel` tests `zig cc`.

use crate::common::{Folder, finish, stackmon};
use std::process::Command;

#[test]
fn a_compiler_for_another_cpu_is_named_as_the_cause() {
    let folder = Folder::new();
    let source = folder.write("empty.c", "int main(void) { return 0; }");
    stackmon(["run", "--cc=clang --target=aarch64-linux-gnu", &source])
        .exits(2)
        .says(&["builds for Aarch64", "zig cc"]);
}

#[test]
fn bash_completes_a_command_and_an_option() {
    let folder = Folder::new();
    let script = folder.write("complete", stackmon(["completions", "bash"]).exits(0).stdout);
    for (typed, completed) in [("stackmon fra", "frames"), ("stackmon run --sta", "--stack")] {
        let complete = "source $0; COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _stackmon stackmon ${COMP_WORDS[-1]} ${COMP_WORDS[-2]}; echo ${COMPREPLY[@]}";
        let offered = finish(Command::new("bash").args(["-c", complete, &script, typed])).exits(0);
        assert_eq!(offered.stdout.trim(), completed);
    }
}

#[test]
fn the_help_of_every_command_has_examples() {
    let help = stackmon(["--help"]).exits(0).says(&["Examples:"]).stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let listed = listed.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let commands: Vec<_> = listed.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"run"), "{help}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        stackmon([command, "--help"]).exits(0).says(&["Examples:", &format!("stackmon {command}")]);
    }
}
