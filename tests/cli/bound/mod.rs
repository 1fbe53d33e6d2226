//! `stackmon bound`. Expected figures come from runs in the sim, from the compiler, or from arithmetic.

mod bad_input;
mod callbacks;
mod completeness;
mod control_flow;
mod dynamic_linking;
mod frames;
mod generator;
mod handlers;
#[cfg(feature = "metal")]
mod kernels;
mod known_path;
mod libraries;
mod pitfalls;
mod platform;
mod pointers;
mod settings;
mod soundness;
mod source_keys;
mod trace;

use crate::common::{Finished, Folder, command, finish, test_program};
use iced_x86::{Mnemonic, Register};
use serde_json::Value;
use stackmon_binary::Binary;

/// Builds that the sim can run, over both compilers, both widths, and with and without relocations.
const BUILDS: [&str; 6] = [
    "gcc -O0 -static -no-pie -fno-pie",
    "gcc -O2 -static-pie -fpie",
    "gcc -O2 -m32 -static -fpie",
    "clang -O0 -static-pie -fpie",
    "clang -O2 -static -fno-pie",
    "clang -O2 -m32 -static -fno-pie",
];

/// For a program without std that has its own `_start`.
const RUSTC: &str = "rustc --edition=2024 -Cpanic=abort -Ctarget-feature=+crt-static \
    -Crelocation-model=static -Clink-arg=-nostartfiles";

/// `USE(n)` makes a frame of at least n bytes, whose deepest byte is written.
const PRELUDE: &str = "
#define APART __attribute__((noinline))
#define USE(n) { volatile char room[n]; room[0] = 1; __asm__ volatile(\"\" :: \"m\"(room)); }
static volatile int zero, one = 1;
";

/// A program in a folder of its own, where the command runs.
struct Built {
    folder: Folder,
    title: String,
}

impl Built {
    #[track_caller]
    fn new(compiler: &str, name: &str, source: &str) -> Self {
        let folder = Folder::new();
        folder.build("program", compiler, &folder.write(name, source));
        Self { folder, title: compiler.to_owned() }
    }

    /// Linked with libc.
    #[track_caller]
    fn hosted(compiler: &str, source: &str) -> Self {
        Self::new(&format!("{compiler} -g -w"), "program.c", &format!("{PRELUDE}{source}"))
    }

    /// Linked with a `_start` that only calls `main`.
    #[track_caller]
    fn bare(compiler: &str, source: &str) -> Self {
        Self::hosted(&without_libc(compiler), source)
    }

    #[track_caller]
    fn assembled(flags: &str, source: &str) -> Self {
        let source = format!(".intel_syntax noprefix\n.globl _start\n{source}\n");
        Self::new(&format!("gcc -static -nostdlib {flags}"), "program.s", &source)
    }

    /// One of the Rust programs without std.
    fn rust(name: &str, level: u8) -> Self {
        let compiler = format!("{RUSTC} -Copt-level={level}");
        let source = std::fs::read_to_string(test_program(&format!("bound/{name}"))).unwrap();
        Self::new(&compiler, name, &source)
    }

    fn with_settings(&self, settings: &str) -> &Self {
        self.folder.write("stackmon.toml", settings);
        self
    }

    /// Writes the settings that the text report ends with, and gives them.
    #[track_caller]
    fn accept_proposal(&self) -> String {
        let report = self.bound("").exits(0).stdout;
        let (_, proposal) = report.split_once("put in your own.\n\n").expect(&report);
        self.with_settings(proposal);
        proposal.to_owned()
    }

    fn stackmon(&self, subcommand: &str, options: &str) -> Finished {
        let mut command = command();
        command.current_dir(self.folder.path()).args([subcommand, "program"]);
        finish(command.args(options.split_whitespace()))
    }

    fn bound(&self, options: &str) -> Finished {
        self.stackmon("bound", options)
    }

    /// The JSON of the first entry.
    #[track_caller]
    fn entry(&self, options: &str) -> Value {
        self.bound(&format!("--json {options}")).exits(0).json()["entries"][0].take()
    }

    #[track_caller]
    fn bytes(&self, options: &str) -> u64 {
        let entry = self.entry(options);
        entry["bytes"].as_u64().unwrap_or_else(|| panic!("{}: {}", self.title, entry["unknown"]))
    }

    /// The functions on the path of the first entry, apart from the thunks of 32-bit code.
    #[track_caller]
    fn get_path(&self, options: &str) -> String {
        let entry = self.entry(options);
        let path = strings(&entry["path"], "function").into_iter();
        Vec::from_iter(path.filter(|name| !name.contains("get_pc_thunk"))).join(" ")
    }

    /// Runs the program on the host, and gives the number that it prints.
    #[track_caller]
    fn run_natively(&self) -> u64 {
        let mut program = std::process::Command::new(self.folder.join("program"));
        finish(program.env_remove("LD_BIND_NOW")).exits(0).stdout.parse().unwrap()
    }

    /// The peak of `main` in a run.
    #[track_caller]
    fn peak(&self) -> u64 {
        self.stackmon("run", "--json").json()["entry"]["peak_bytes"].as_u64().unwrap()
    }

    /// How far the bound is above the peak of `main`, which must be at least `min_peak_bytes`.
    #[track_caller]
    fn get_excess(&self, min_peak_bytes: u64) -> u64 {
        let (peak, bound) = (self.peak(), self.bytes(""));
        let holds = min_peak_bytes <= peak && peak <= bound;
        assert!(holds, "{}: peak {peak}, bound {bound}\n{}", self.title, self.bound("").stdout);
        bound - peak
    }

    /// Asserts that the bound is the peak that `main` would have at its worst alignment.
    #[track_caller]
    fn assert_exact(&self, min_peak_bytes: u64) {
        let (excess, expected) = (self.get_excess(min_peak_bytes), self.get_unused_alignment());
        assert_eq!(excess, expected, "{}\n{}", self.title, self.bound("").stdout);
    }

    /// In a 32-bit `main`, gcc aligns esp to 16 bytes, which takes up to 12. It takes those 12 right
    /// after a call that keeps to the ABI, and 4 fewer for each `push` before it.
    fn get_unused_alignment(&self) -> u64 {
        let binary = Binary::parse(std::fs::read(self.folder.join("program")).unwrap()).unwrap();
        let code = binary.decoder_at(binary.symbol_address("main").unwrap()).into_iter();
        let mut pushed_bytes = 0;
        for instruction in code.take(12) {
            match instruction.mnemonic() {
                Mnemonic::Push => pushed_bytes += 4,
                Mnemonic::And if instruction.op0_register() == Register::ESP => {
                    return pushed_bytes % 16;
                }
                Mnemonic::Ret | Mnemonic::Jmp => break,
                _ => {}
            }
        }
        0
    }
}

fn without_libc(compiler: &str) -> String {
    let stub = test_program("bound/no_libc.c");
    format!("{compiler} -nostdlib -fno-stack-protector -U_FORTIFY_SOURCE {stub} -lgcc")
}

/// The values of `key` in a list of objects.
fn strings<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[key].as_str().unwrap()).collect()
}
