//! What we cannot do ends with status 2, the cause and the fix.

use crate::common::{Finished, Folder, command, finish, repository_file, stackmon, test_program};
use std::fs;
use std::process::Command;

const EMPTY_MAIN: &str = "int main(void) { return 0; }\n";

/// Runs with 8 GiB of addresses, of which the guest reserves 4, and 60 s of CPU time.
fn capped(arguments: &[&str]) -> Finished {
    let limits = ["--as=8589934592", "--cpu=60", env!("CARGO_BIN_EXE_stackmon")];
    finish(Command::new("prlimit").args(limits).args(arguments))
}

#[test]
fn a_missing_tool_is_named() {
    let folder = Folder::new();
    let source = folder.write("empty.c", EMPTY_MAIN);
    let without_tools =
        |arguments: &[&str]| finish(command().args(arguments).env("PATH", folder.path()));
    without_tools(&["run", &source]).exits(2).says(&["compiler `cc`", "apt install gcc"]);
    without_tools(&["check", &source])
        .exits(2)
        .says(&["qemu-system-x86_64", "apt install qemu-system-x86"]);
}

#[test]
fn a_file_that_cannot_run_is_explained() {
    let folder = Folder::new();
    let source = folder.write("empty.c", EMPTY_MAIN);
    let whole = fs::read(folder.build("whole", "gcc -static", &source)).unwrap();
    let mut for_arm = whole.clone();
    for_arm[18] = 183;
    for (path, cause, fix) in [
        (
            folder.write("broken.c", "int main(void) { return }"),
            "broken.c:1",
            "fix what it reports",
        ),
        (folder.build("empty.o", "gcc -c", &source), "object file", "-static"),
        (folder.build("dynamic", "gcc", &source), "dynamically linked", "-static"),
        (folder.build("library", "gcc -shared", &source), "shared library", "-static"),
        (folder.write("half", &whole[..whole.len() / 2]), "truncated", "again"),
        (folder.write("foreign", for_arm), "Aarch64", "build it for x86"),
        (folder.write("notes.txt", "hello"), "not an ELF", "source"),
        (folder.write("wide.c", [0xff, 0xfe, b'i', 0]), "UTF-16", "UTF-8"),
        (folder.write("EITHER.C", EMPTY_MAIN), "C or C++", "rename"),
        (repository_file("demos/birth.s"), "birth.s:", "add -m32"),
        (folder.join("absent.c"), "cannot read", "absent.c"),
        (folder.join(""), "cannot read", "directory"),
        ("demo:absent".to_owned(), "no demo", "infinite"),
    ] {
        stackmon(["run", &path]).exits(2).says(&[cause, fix]);
    }
    stackmon(["run", "-O2", &folder.join("whole")]).exits(2).says(&["already built", "source"]);
    stackmon(["run", &source, "argument"]).exits(2).says(&["argument"]);
    stackmon(["run", &source, "--entry=absent"]).exits(2).says(&["no function called `absent`"]);
}

#[test]
fn a_bad_size_or_time_is_refused() {
    for (option, fix) in [
        ("--stack=lots", "such as 4096"),
        ("--stack=100", "multiple of 16"),
        ("--stack=0", "from 16 bytes"),
        ("--stack=2G", "to 1 GiB"),
        ("--timeout=0", "positive"),
        ("--timeout=nan", "positive"),
    ] {
        stackmon(["run", "demo:add", option]).exits(2).says(&[fix]);
    }
}

#[test]
fn what_the_engines_lack_is_named_with_its_function() {
    let folder = Folder::new();
    let vectors = folder.write(
        "wide.c",
        "double scale(double x) { return x * 3; }\nint main(int n, char **v) { return scale(n); }",
    );
    stackmon(["run", "--cflags=-mavx2", &vectors]).exits(2).says(&[
        "main, wide.c:2",
        "`v",
        "AVX",
        "-march=x86-64",
    ]);
    let threads = folder.write(
        "threads.c",
        "#include <pthread.h>\nvoid *work(void *p) { return p; }\nint main(void) { pthread_t t; pthread_create(&t, 0, work, 0); }",
    );
    stackmon(["run", &threads]).exits(2).says(&["main, threads.c:3", "only one thread"]);
    let files = folder.write(
        "files.c",
        "#include <stdio.h>\nint main(void) { return !fopen(\"/etc/passwd\", \"r\"); }",
    );
    stackmon(["run", &files]).exits(1).says(&["exit 1", "openat (errno 2)"]);
}

#[test]
fn input_past_a_limit_is_refused_within_bounded_memory_and_time() {
    let folder = Folder::new();
    let sparse = folder.join("sparse");
    fs::File::create(&sparse).unwrap().set_len(3 << 30).unwrap();
    capped(&["run", &sparse]).exits(2).says(&["limit of 2 GiB"]);
    capped(&["run", "demo:add", "--stdin", "/dev/zero"]).exits(2).says(&["limit of 128 MiB"]);

    let chatty = "#include <unistd.h>\nchar all[1 << 20]; int main(void) { for (;;) write(1, all, sizeof all); }";
    capped(&["run", "--json", &folder.write("chatty.c", chatty)])
        .exits(2)
        .says(&["limit of 128 MiB"]);
    let vast = "char all[1 << 30]; int main(void) { return all[5]; }";
    capped(&["run", &folder.write("vast.c", vast)]).exits(2).says(&["does not fit", "malloc"]);
    let greedy =
        "#include <stdlib.h>\nint main(void) { int n = 0; while (malloc(1 << 28)) n++; return n; }";
    let report = capped(&["run", "--json", &folder.write("greedy.c", greedy)]).exits(1).json();
    assert!((8..16).contains(&report["exit_code"].as_u64().unwrap()));
    assert!(report["unserved"].to_string().contains("mmap"));
}

#[test]
fn a_file_saved_or_named_another_way_gives_the_same_result() {
    let folder = Folder::new();
    let assembly = fs::read_to_string(test_program("endless.s")).unwrap();
    let rust = "fn main() { println!(\"{}\", 6 * 7); }\n";
    let c = "int f(int n) { return f(n + 1) + 1; }\nint main(void) { return f(0); }\n";
    for (text, plain, odd) in
        [(&*assembly, "a.s", "-é, b.s"), (c, "a.c", "@é, b.c"), (rust, "a.rs", "é, b.RS")]
    {
        folder.write(plain, text);
        folder.write(odd, format!("\u{feff}{}", text.replace('\n', "\r\n")));
        let [clean, other] = [plain, odd].map(|name| {
            let arguments = ["run", "--json", "--stack=64K", &format!("./{name}")];
            let report = finish(command().current_dir(folder.path()).args(arguments)).json();
            let line = &report["backtrace"][0]["frames"][0]["line"];
            [&report["outcome"], &report["stdout"], &report["entry"]["peak_bytes"], line]
                .map(Clone::clone)
        });
        assert_eq!(clean, other, "{odd}");
    }
}

#[test]
fn names_with_terminal_escapes_stay_text() {
    let folder = Folder::new();
    let source = folder.write(
        "\x1b[31m.s",
        ".globl _start, \"\x1b[2J\"\n_start: call \"\x1b[2J\"\n\"\x1b[2J\": ud2\n",
    );
    let run =
        finish(command().args(["run", &source]).env_remove("NO_COLOR").env("CLICOLOR_FORCE", "1"));
    assert!(
        !run.stderr.contains("\x1b[2J") && !run.stderr.contains("\x1b[31m.s"),
        "{:?}",
        run.stderr
    );
    run.exits(1).says(&[r"\u{1b}[2J", r"\u{1b}[31m.s"]);
}
