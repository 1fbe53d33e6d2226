//! Runs the user's compiler.

use super::driver::{Driver, USE_A_CROSS_COMPILER, run_compiler, split_words};
use super::source::{Language, Source};
use crate::util::scratch;
use anyhow::{Context, Result, bail};
use object::{Architecture, Object, ObjectSymbol};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Distributions switch on different hardening, which would give the same source different frames.
const PLAIN_FRAMES: [&str; 6] = [
    "-g",
    "-fno-omit-frame-pointer",
    "-fno-stack-protector",
    "-fno-stack-clash-protection",
    "-fcf-protection=none",
    "-U_FORTIFY_SOURCE",
];

/// The compiler and its flags.
#[derive(Clone, Debug, Default)]
pub struct Build {
    /// The value of `-O`.
    pub level: Option<String>,
    /// The value of `-m`.
    pub bits: Option<String>,
    /// The command line of the C compiler.
    pub cc: Option<String>,
    /// More flags. Each string is split as a shell would.
    pub cflags: Vec<String>,
    /// Flags that all of the above override.
    pub defaults: &'static str,
}

impl Build {
    /// The same build with `flags` last, where they override the rest.
    pub fn with(&self, flags: &str) -> Self {
        let mut build = self.clone();
        build.cflags.push(flags.to_owned());
        build
    }

    pub(super) fn with_defaults(&self, defaults: &'static str) -> Self {
        Self { defaults, ..self.clone() }
    }

    /// Ignoring `-O2` would pass off one build's figures as another's.
    pub(super) fn refuse_for_linked_file(&self) -> Result<()> {
        if self.cc.is_some() || !self.collect_flags()?.is_empty() {
            bail!(
                "it is already built, so compiler options cannot apply; drop them, or give its source"
            );
        }
        Ok(())
    }

    pub(super) fn compile(&self, sources: &[Source]) -> Result<Vec<u8>> {
        let directory = scratch::TempDirectory::new()?;
        let output = directory.path().join("program");
        let built = match sources {
            [source] if source.language == Language::Rust => self.compile_rust(source, &output),
            _ => self.compile_with_cc(sources, directory.path(), &output),
        };
        let linked =
            built.and_then(|()| fs::read(&output).context("the compiler wrote no program"));
        linked.with_context(|| format!("cannot build {}", sources[0].path.display()))
    }

    fn collect_flags(&self) -> Result<Vec<String>> {
        let mut flags = split_words(self.defaults)?;
        flags.extend(self.level.iter().map(|level| format!("-O{level}")));
        flags.extend(self.bits.iter().map(|bits| format!("-m{bits}")));
        for more in &self.cflags {
            flags.extend(split_words(more)?);
        }
        Ok(flags)
    }

    fn compile_with_cc(&self, sources: &[Source], directory: &Path, output: &Path) -> Result<()> {
        let flags = self.collect_flags()?;
        let driver = Driver::choose(self.cc.as_deref(), &flags)?;
        let is_pie = flags.iter().any(|flag| flag == "-static-pie");

        let mut link = driver.build_command(directory);
        let mut has_start = false;
        for (index, source) in sources.iter().enumerate() {
            let language = source.language.driver_name();
            let language = language.context("give only the crate's root, and no other file")?;
            let object = directory.join(format!("{index}.o"));
            let mut compile = driver.build_command(directory);
            compile.args(["-c", "-O0", if is_pie { "-fPIE" } else { "-fno-pie" }]);
            compile.args(PLAIN_FRAMES).args(&flags).args(["-x", language]);
            add_input(&mut compile, source, &directory.join(index.to_string()))?;
            run_compiler(compile.arg("-o").arg(&object))?;
            has_start |= defines_start(&object)?;
            link.arg(object);
        }
        link.args(&flags).arg("-o").arg(output);
        if !is_pie {
            link.args(["-static", "-no-pie"]);
        }
        if has_start {
            link.args(["-nostdlib", "-lgcc"]);
        } else if sources.iter().any(|source| source.language == Language::Cpp) {
            link.args(["-lstdc++", "-lm"]);
        } else {
            link.arg("-lm");
        }
        run_compiler(&mut link)
    }

    fn compile_rust(&self, source: &Source, output: &Path) -> Result<()> {
        let stem = source.path.file_stem().unwrap_or_default().to_string_lossy();
        let mut rustc = Command::new("rustc");
        rustc.args(["-g", "-Ctarget-feature=+crt-static", "-Crelocation-model=static"]);
        rustc.args(["-Cforce-frame-pointers=yes", "--crate-name"]);
        rustc.arg(stem.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
        let flags = self.collect_flags()?;
        let mut target = "--target=x86_64-unknown-linux-gnu";
        for flag in &flags {
            match flag.as_str() {
                "-m32" => target = "--target=i686-unknown-linux-gnu",
                "-m64" => target = "--target=x86_64-unknown-linux-gnu",
                "-Og" => _ = rustc.arg("-Copt-level=1"),
                "-Ofast" => _ = rustc.arg("-Copt-level=3"),
                "-O0" | "-O1" | "-O2" | "-O3" | "-Os" | "-Oz" => {
                    rustc.arg(format!("-Copt-level={}", &flag[2..]));
                }
                _ => _ = rustc.arg(flag),
            }
        }
        // rustc refuses these twice, so the user's own must replace ours.
        for (option, default) in [("--target", target), ("--edition", "--edition=2021")] {
            rustc.args((!flags.iter().any(|flag| flag.starts_with(option))).then_some(default));
        }
        rustc.arg(escape_option_prefix(&source.path));
        run_compiler(rustc.arg("-o").arg(output))
    }
}

/// Names `source` to the compiler. A replaced text goes into `directory`, and keeps its own path in
/// the debug information.
fn add_input(compile: &mut Command, source: &Source, directory: &Path) -> Result<()> {
    let Some(text) = &source.replacement else {
        compile.arg(escape_option_prefix(&source.path));
        return Ok(());
    };
    let copy = directory.join(source.path.file_name().unwrap_or_default());
    fs::create_dir(directory).and_then(|()| fs::write(&copy, text))?;
    let home = source.path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let mut mapping = OsString::from("-fdebug-prefix-map=");
    mapping.extend([directory.as_os_str(), "=".as_ref(), home.unwrap_or(".".as_ref()).as_os_str()]);
    compile.arg(mapping).arg(copy);
    Ok(())
}

fn escape_option_prefix(path: &Path) -> PathBuf {
    let looks_like_one = path.to_string_lossy().starts_with(['-', '@']);
    if looks_like_one { Path::new(".").join(path) } else { path.to_owned() }
}

fn defines_start(object: &Path) -> Result<bool> {
    let bytes = fs::read(object).context("the compiler wrote no object file")?;
    // Objects for link-time optimisation are not ELF, and are taken to have a `main`.
    let Ok(file) = object::File::parse(&*bytes) else { return Ok(false) };
    if !matches!(file.architecture(), Architecture::X86_64 | Architecture::I386) {
        bail!("the compiler builds for {:?}; {USE_A_CROSS_COMPILER}", file.architecture());
    }
    Ok(file.symbol_by_name("_start").is_some_and(|symbol| !symbol.is_undefined()))
}
