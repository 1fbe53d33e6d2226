//! Running the command, and building programs without it.

use serde_json::Value;
use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// What a finished process did.
#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A folder for one test's files.
pub struct Folder(TempDir);

/// The command, ready for arguments.
pub fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stackmon"));
    command.env_remove("CC").env("NO_COLOR", "1").stdin(Stdio::null());
    command
}

/// Runs the command to its end.
pub fn stackmon<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Finished {
    finish(command().args(arguments))
}

/// Runs any program to its end.
pub fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap_or_else(|error| {
        panic!("{:?} did not start ({error}); run ./setup --tests", command.get_program())
    });
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished {
        status: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// The path of a file in the repository.
pub fn repository_file(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

impl Finished {
    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that stdout or stderr has each of `parts`.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        for part in parts {
            let is_said = self.stdout.contains(part) || self.stderr.contains(part);
            assert!(is_said, "no {part:?} in\nstdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        }
        self
    }

    /// Each line of stdout.
    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// The one line of stdout.
    #[track_caller]
    pub fn json(&self) -> Value {
        let [only] = &self.json_lines()[..] else { panic!("not one line of JSON: {self:#?}") };
        only.clone()
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The path of `name` in here.
    pub fn join(&self, name: &str) -> String {
        self.path().join(name).into_os_string().into_string().unwrap()
    }

    /// Writes a file, and gives its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// Runs `compiler`, such as "gcc -O2 -static", on `source`, and gives the program's path.
    #[track_caller]
    pub fn build(&self, name: &str, compiler: &str, source: &str) -> String {
        let (program, mut words) = (self.join(name), compiler.split_whitespace());
        let mut command = Command::new(words.next().unwrap());
        finish(command.arg(source).args(words).args(["-o", &program])).exits(0);
        program
    }

    /// Writes csmith's random program for `seed`. Build it with [`CSMITH_FLAGS`].
    pub fn csmith(&self, seed: u32) -> String {
        // csmith leaves a file in the folder where it runs.
        let mut csmith = Command::new("csmith");
        let made = finish(csmith.current_dir(self.path()).args(["--seed", &seed.to_string()]));
        self.write(&format!("csmith{seed}.c"), made.exits(0).stdout)
    }
}

/// What a csmith program needs to compile.
pub const CSMITH_FLAGS: &str = "-w -I/usr/include/csmith";

/// A JSON backtrace as runs of one function: `("walk", 682)`. Innermost first.
pub fn function_runs(backtrace: &Value) -> Vec<(String, u64)> {
    let mut runs = Vec::<(String, u64)>::new();
    for group in backtrace.as_array().unwrap() {
        let (frames, repeat) =
            (group["frames"].as_array().unwrap(), group["repeat"].as_u64().unwrap());
        let (turns, each) = if frames.len() == 1 { (1, repeat) } else { (repeat, 1) };
        for frame in (0..turns).flat_map(|_| frames) {
            let name = frame["function"].as_str().unwrap_or("?");
            match runs.last_mut() {
                Some((last, count)) if last == name => *count += each,
                _ => runs.push((name.to_owned(), each)),
            }
        }
    }
    runs
}

/// The functions of a JSON backtrace, innermost first, with direct recursion named once.
pub fn functions(backtrace: &Value) -> Vec<String> {
    function_runs(backtrace).into_iter().map(|(name, _)| name).collect()
}

/// One of the programs that the tests share.
pub fn test_program(name: &str) -> String {
    repository_file(&format!("tests/programs/{name}"))
}
