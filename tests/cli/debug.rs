//! `stackmon debug`, with real gdb. Where it can, a test gives gdb the same commands natively.

use crate::common::{Finished, Folder, command, finish, repository_file, stackmon};
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

fn debug(program: &[&str], commands: &[&str]) -> Finished {
    let commands = commands.iter().flat_map(|command| ["--ex", command]);
    finish(command().args(["debug", "--batch"]).args(commands).args(program))
}

/// What gdb printed after the command `echo BEGIN`.
fn transcript(said: &Finished) -> Vec<&str> {
    let lines = said.stdout.lines().skip_while(|line| !line.contains("BEGIN"));
    lines.filter(|line| !line.starts_with("[Inferior")).collect()
}

fn is_as_native(compiler: &str, source: &str, commands: &[&str]) -> Finished {
    let folder = Folder::new();
    let program = folder.build("program", &format!("{compiler} -g"), source);
    let commands = [&["echo BEGIN\\n"], commands].concat();
    let natively = ["tbreak main", "run"].iter().chain(&commands).flat_map(|it| ["-ex", it]);
    let native = finish(Command::new("gdb").args(["-batch", &program]).args(natively)).exits(0);
    let ours = debug(&[&program], &commands).exits(0);
    assert_eq!(transcript(&ours), transcript(&native), "{compiler}: {}", ours.stderr);
    ours
}

#[test]
fn breakpoints_frames_and_watchpoints_are_as_on_the_native_run() {
    #[rustfmt::skip]
    let commands = [
        "hbreak third", "continue", "backtrace", "up", "up", "print value", "down", "frame 3",
        "set variable chained = 0", "watch chained", "frame 0", "finish", "continue", "delete",
        "break factorial if n == 1", "continue", "backtrace", "delete", "print factorial(5)",
        "rwatch n", "continue", "delete", "step", "stepi", "next", "continue",
    ];
    for compiler in ["gcc -static", "gcc -static -m32"] {
        is_as_native(compiler, &repository_file("demos/nested.c"), &commands).says(&[
            "in second (value=1)",
            "New value = 6",
            "in factorial (n=3)",
            "= 120",
            "exited normally",
        ]);
    }
}

#[test]
fn floats_and_position_independent_code_are_as_on_the_native_run() {
    let folder = Folder::new();
    let source = "double half(double x) { return x / 2; }\n\
                  long double third(long double x) { return x / 3; }\n\
                  int main(void) {\n  return half(5) + third(1.5);\n}\n";
    let commands = [
        "set print address off",
        "step",
        "finish",
        "print half(9)",
        "print third(6)",
        "print $fctrl",
        "print $mxcsr + 0",
    ];
    for compiler in ["gcc -static-pie", "gcc -static -m32"] {
        is_as_native(compiler, &folder.write("floats.c", source), &commands)
            .says(&["= 2.5\n", "= 4.5\n", "= 2\n"]);
    }
}

#[test]
fn crashes_arrive_as_linuxs_signals() {
    let folder = Folder::new();
    for (statement, signal) in [
        ("*(volatile int *)0 = 1", "SIGSEGV"),
        ("zero = zero / (zero * argc)", "SIGFPE"),
        ("__builtin_trap()", "SIGILL"),
        ("__builtin_abort()", "SIGABRT"),
    ] {
        let source = format!("volatile int zero;\nint main(int argc) {{\n{statement};\n}}\n");
        is_as_native("gcc -static", &folder.write("crash.c", source), &["continue", "continue"])
            .says(&[&format!("received signal {signal}"), &format!("with signal {signal}")]);
    }
}

#[test]
fn an_overflow_can_be_walked_and_a_demo_has_its_source() {
    let commands = ["continue", "backtrace -1", "frame 1", "monitor peak"];
    debug(&["demo:infinite", "--stack", "16K"], &commands).exits(0).says(&[
        "SIGSEGV",
        "in main () at demos/infinite.c:10",
        "5\t    return a();",
        "of 16 KiB",
    ]);
}

#[test]
fn gdb_can_change_the_run_and_start_it_again() {
    let commands = [
        "break add.c:13",
        "next",
        "set variable x = 100",
        "continue",
        "monitor frames",
        "print u",
        "run",
        "print u",
        "monitor frames",
    ];
    let said = debug(&["demo:add"], &commands).exits(0);
    said.says(&["$1 = 110", "its history is lost", "$2 = 15", "0f 00 00 00"]);
}

#[test]
fn arguments_input_and_output_pass_through() {
    let folder = Folder::new();
    let source = "#include <stdio.h>\n\
                  int main(int c, char **v) { printf(\"%s %c\\n\", v[1], getchar()); return 3; }";
    let (source, input) = (folder.write("é cho.c", source), folder.write("input", "Z"));
    debug(&[&source, "--stdin", &input, "--", "a b"], &["continue"])
        .exits(0)
        .says(&["a b Z\n", "exited with code 03"]);
}

#[test]
fn an_endless_continue_stops_at_the_timeout() {
    let folder = Folder::new();
    let source = folder.write("spin.c", "volatile int n; int main(void) { for (n = 1;;) n++; }");
    let commands = ["continue", "continue", "print 6 * 7"];
    let said = debug(&[&source, "--timeout", "0.1"], &commands).exits(0);
    assert_eq!(said.says(&["= 42"]).stdout.matches("received signal SIGXCPU").count(), 2);
}

#[test]
fn ctrl_c_stops_the_program_and_not_the_session() {
    use std::os::unix::process::CommandExt;
    let folder = Folder::new();
    let source = "#include <unistd.h>\nint main(void) { write(1, \"spinning\\n\", 9); for (;;); }";
    let mut debug = command();
    debug.args(["debug", &folder.write("spin.c", source), "--timeout", "100", "--batch"]);
    debug.args(["--ex", "continue", "--ex", "print 6 * 7"]).process_group(0);
    let mut child = debug.stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    output.by_ref().lines().find(|line| line.as_ref().unwrap() == "spinning").unwrap().unwrap();
    // A terminal sends it to the whole group.
    finish(Command::new("sh").args(["-c", &format!("kill -INT -{}", child.id())])).exits(0);
    let rest = std::io::read_to_string(output).unwrap();
    assert!(child.wait().unwrap().success());
    assert!(rest.contains("received signal SIGINT") && rest.contains("= 42"), "{rest}");
}

#[test]
fn listen_serves_a_gdb_that_the_user_starts() {
    let mut server = command();
    server.args(["debug", "demo:add", "--listen", "0"]).stderr(Stdio::piped());
    let (mut server, mut line) = (server.spawn().unwrap(), String::new());
    BufReader::new(server.stderr.take().unwrap()).read_line(&mut line).unwrap();
    let gdb = line.trim().strip_prefix("waiting for: ").unwrap();
    assert!(gdb.contains("127.0.0.1:"), "{gdb}");
    let script = format!("{gdb} -batch -ex 'break add' -ex continue");
    finish(Command::new("sh").args(["-c", &script])).exits(0).says(&["add (a=5, b=10)"]);
    assert!(server.wait().unwrap().success());
}

#[test]
fn a_gdb_that_does_not_work_is_named() {
    stackmon(["debug", "demo:add", "--gdb", "no-such-gdb"]).exits(2).says(&["apt install gdb"]);
    stackmon(["debug", "demo:add", "--gdb", "true"]).exits(2).says(&["before it connected"]);
    debug(&["demo:add"], &["print no_such_name"]).exits(2).says(&["No symbol", "gdb failed"]);
}
