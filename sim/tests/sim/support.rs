//! Builds test programs and loads them into the sim.

use stackmon::{Exception, Fault, Width};
use stackmon_binary::Binary;
use stackmon_process::{Job, Stream, Streams, Termination};
use stackmon_sim::{Machine, Stop};
use std::path::{Path, PathBuf};
use std::process::Command;

pub const WIDTHS: [Width; 2] = [Width::Bits64, Width::Bits32];

/// Streams that provide no input and capture standard output.
#[derive(Default)]
pub struct CapturedOutput(pub Vec<u8>);

impl Streams for CapturedOutput {
    fn read(&mut self, _: usize) -> &[u8] {
        &[]
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        if stream == Stream::Stdout {
            self.0.extend(bytes);
        }
    }
}

pub fn get_source_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name)
}

/// Runs the compiler `command` with a temporary file as its `-o` argument, and returns that file.
pub fn build_program(command: &mut Command) -> tempfile::TempPath {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let output = command.arg("-o").arg(&path).output().expect("run ./setup --tests");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    path
}

pub fn create_gcc_command(width: Width) -> Command {
    let mut command = Command::new("gcc");
    command.args([
        "-static",
        "-fno-pie",
        "-fno-stack-protector",
        &format!("-m{}", width.get_bit_count()),
    ]);
    command
}

pub fn make_page_fault(address: u64) -> Termination {
    Termination::Fault(Fault { exception: Exception::PAGE_FAULT, address: Some(address) })
}

pub const STACK_BYTES: u64 = 64 << 10;

/// A program in the sim.
pub struct TestRun {
    pub binary: Binary,
    pub machine: Machine,
    pub output: CapturedOutput,
}

pub fn create_machine(binary: &Binary, stack_bytes: u64) -> Machine {
    Machine::new(&Job { image: binary.image().unwrap(), arguments: b"test\0", stack_bytes })
        .unwrap()
}

impl TestRun {
    pub fn from_file(path: &Path, stack_bytes: u64) -> Self {
        let binary = Binary::parse_program(std::fs::read(path).unwrap()).unwrap();
        Self {
            machine: create_machine(&binary, stack_bytes),
            binary,
            output: CapturedOutput::default(),
        }
    }

    /// Assembles `code`, in Intel syntax, into a writable section and loads it. The macros `SP`,
    /// `BP`, `AX`, `CX`, `SI` and `DI` are those registers at `width`, `W` is the word size in
    /// bytes, and `EXIT` exits with status 0.
    pub fn from_asm(width: Width, code: &str) -> Self {
        let file = tempfile::Builder::new().suffix(".S").tempfile().unwrap();
        let prefix = if width == Width::Bits64 { 'r' } else { 'e' };
        let names = ["SP", "BP", "AX", "CX", "SI", "DI"];
        let text = format!(".intel_syntax noprefix\n.globl _start\n_start: {code}\n");
        std::fs::write(&file, text).unwrap();
        let program = build_program(
            create_gcc_command(width)
                .args(names.map(|name| format!("-D{name}={prefix}{}", name.to_lowercase())))
                .arg(format!("-DW={}", width.get_byte_count()))
                .args([
                    "-DEXIT=mov eax, 1; mov ebx, 0; int 0x80",
                    "-nostdlib",
                    "-Wl,-N,-z,noexecstack",
                ])
                .arg(file.path()),
        );
        Self::from_file(&program, STACK_BYTES)
    }

    /// Reloads the program with a stack of `stack_bytes`.
    pub fn with_stack(mut self, stack_bytes: u64) -> Self {
        self.machine = create_machine(&self.binary, stack_bytes);
        self
    }

    pub fn get_address(&self, label: &str) -> u64 {
        self.binary.symbol_address(label).unwrap_or_else(|| panic!("no label {label}"))
    }

    pub fn get_rip(&self) -> u64 {
        self.machine.registers().rip
    }

    pub fn get_register(&self, number: usize) -> u64 {
        self.machine.registers().general[number]
    }

    pub fn run_for(&mut self, budget: u64) -> Stop {
        self.machine.run(&mut self.output, budget).unwrap()
    }

    pub fn run_until_stop(&mut self) -> Stop {
        self.run_for(100_000_000)
    }

    pub fn single_step(&mut self) -> Stop {
        self.machine.step(&mut self.output).unwrap()
    }

    pub fn run_to_end(&mut self) -> Termination {
        match self.run_until_stop() {
            Stop::Ended(end) => end,
            stop => panic!("{stop:?} at {:#x}", self.get_rip()),
        }
    }

    /// Runs the program, and asserts that it exits with status 0.
    pub fn run_to_success(mut self) -> Self {
        assert_eq!(self.run_to_end(), Termination::Exit(0), "at {:#x}", self.get_rip());
        self
    }

    /// Whether the targets of `calls` are exactly `labels`.
    pub fn has_call_targets(&self, calls: &stackmon_sim::CallPath, labels: &[&str]) -> bool {
        calls.iter().map(|call| call.target).eq(labels.iter().map(|label| self.get_address(label)))
    }
}
