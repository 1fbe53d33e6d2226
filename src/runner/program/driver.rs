//! Which C compiler to start, and what to say when a compiler fails.

use anyhow::{Context, Result, anyhow, bail};
use std::path::Path;
use std::process::{Command, Stdio};

/// Whether the system's own compiler makes programs that the engines can run.
const HOST_IS_TARGET: bool = cfg!(all(target_arch = "x86_64", target_os = "linux"));
/// The fix for a compiler that builds for another system.
pub const USE_A_CROSS_COMPILER: &str = "name one that builds for x86 Linux, as in --cc \"zig cc\"";

/// A C compiler, with the flags that belong to its name.
pub struct Driver {
    program: String,
    flags: Vec<String>,
}

impl Driver {
    /// The one that `--cc` names, else `$CC`, else this host's default, for a build with `flags`.
    pub fn choose(named: Option<&str>, flags: &[String]) -> Result<Self> {
        let from_environment = std::env::var("CC").ok().filter(|cc| !cc.trim().is_empty());
        let default = if HOST_IS_TARGET { "cc" } else { "zig cc" };
        let mut own =
            split_words(named.or(from_environment.as_deref()).unwrap_or(default))?.into_iter();
        let program = own.next().context("--cc is empty; name a compiler")?;
        let mut own: Vec<_> = own.collect();
        if is_zig(&program) {
            let all = || own.iter().chain(flags).map(String::as_str);
            let has_target = all().any(|flag| flag.trim_start_matches('-').starts_with("target"));
            // Zig builds for the host unless told, and its -m32 does not change the target.
            let cpu = if is_32_bit(all()) { "x86" } else { "x86_64" };
            own.extend((!has_target).then(|| format!("--target={cpu}-linux-musl")));
            // Unlike other compilers, it adds checks at -O0 and drops `assert` at -O2.
            own.extend(["-fno-sanitize=undefined", "-UNDEBUG"].map(String::from));
        }
        Ok(Self { program, flags: own })
    }

    /// Ready for more arguments. It keeps its temporary files in `directory`.
    pub fn build_command(&self, directory: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.flags).env("TMPDIR", directory);
        command
    }
}

/// Splits `text` as a shell would.
pub fn split_words(text: &str) -> Result<Vec<String>> {
    shlex::split(text).with_context(|| format!("`{text}` has a quote that is not closed"))
}

/// Runs a compiler, and turns its messages into the error if it fails.
pub fn run_compiler(command: &mut Command) -> Result<()> {
    let compiler = command.get_program().to_string_lossy().into_owned();
    let output = command.stdin(Stdio::null()).output().map_err(|error| {
        let fix = match compiler.as_str() {
            "rustc" => "install Rust with rustup",
            zig if is_zig(zig) => "install zig (conda-forge has it), or name a compiler with --cc",
            _ => "install gcc (on Debian: apt install gcc), or name a compiler with --cc",
        };
        anyhow!("the compiler `{compiler}` did not start ({error}); {fix}")
    })?;
    if output.status.success() {
        return Ok(());
    }
    let messages = String::from_utf8_lossy(&output.stderr);
    let lacks_libc = ["bits/", "crt1.o", "-lgcc"].iter().any(|sign| messages.contains(sign));
    let flags = || command.get_args().filter_map(|flag| flag.to_str());
    let fix = if !HOST_IS_TARGET && !is_zig(&compiler) && compiler != "rustc" {
        &format!("fix what it reports, or {USE_A_CROSS_COMPILER}")
    } else if lacks_libc && is_32_bit(flags()) {
        "install the 32-bit libraries (on Debian: gcc-multilib and g++-multilib)"
    } else if flags().any(|flag| flag.starts_with("assembler")) && !is_32_bit(flags()) {
        "fix what it reports, or add -m32 if this is 32-bit code"
    } else {
        "fix what it reports"
    };
    bail!("`{compiler}` failed; {fix}:\n{messages}")
}

fn is_zig(program: &str) -> bool {
    Path::new(program).file_stem().is_some_and(|stem| stem == "zig")
}

fn is_32_bit<'a>(flags: impl Iterator<Item = &'a str>) -> bool {
    flags.filter(|flag| ["-m32", "-m64"].contains(flag)).last() == Some("-m32")
}
