//! Seeded programs that use every way of passing control, each built with seeded flags, run along
//! all of its paths, and compared with the analysis.

mod c;
mod call_tree;
mod rust;

use super::trace::{Limits, Trace, Violation, load_program};
use crate::common::{Folder, test_program};
use fastrand::Rng;
use stackmon_bound::Settings;
use stackmon_process::Termination;
use std::collections::BTreeMap;
use std::ops::Range;

const DEFAULT_SEEDS: Range<u64> = 0..60;

/// Frames can be aligned to 64 KiB at each level, and the first `throw` sorts all the CFI.
const LIMITS: Limits = Limits { stack_bytes: 2 << 20, max_steps: 50_000_000 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Language {
    C,
    Cpp,
    /// Linked with the static C and C++ libraries.
    CppWithExceptions,
    Rust,
}

/// A width and a relocation model.
struct Mode {
    compile_flags: &'static str,
    link_flags: &'static str,
}

const MODES: [Mode; 4] = [
    Mode { compile_flags: "-fno-pie", link_flags: "-static" },
    Mode { compile_flags: "-fpie", link_flags: "-static-pie" },
    Mode { compile_flags: "-m32 -fno-pie", link_flags: "-static" },
    Mode { compile_flags: "-m32 -fpie", link_flags: "-static" },
];

struct TestCase {
    file_name: &'static str,
    source: String,
    compiler: String,
    /// One for each path through the program.
    arguments: Vec<String>,
}

#[derive(Default)]
struct Statistics {
    build_count: usize,
    call_count: usize,
    /// Bound over peak of the outermost function, for each build in which that has a bound.
    ratios: Vec<f64>,
    failure_count: usize,
    /// Runs that did not exit with 0. clang 14 miscompiles a rare program, which crashes natively too.
    crash_count: usize,
}

impl Language {
    /// The costly ones are rare.
    fn from_seed(seed: u64) -> Self {
        match seed % 30 {
            0 => Self::Rust,
            1 => Self::CppWithExceptions,
            2..10 => Self::Cpp,
            _ => Self::C,
        }
    }
}

impl TestCase {
    /// `runtimes` has the object files that stand in for libc, for each of [`MODES`].
    fn generate(seed: u64, runtimes: &[String]) -> Self {
        let random = &mut Rng::with_seed(seed);
        let language = Language::from_seed(seed);
        let (file_name, (source, arguments)) = match language {
            Language::C => ("program.c", c::write_program(random, c::C_CONSTRUCTS)),
            Language::Cpp => ("program.cpp", c::write_program(random, c::CPP_CONSTRUCTS)),
            Language::CppWithExceptions => {
                ("program.cpp", c::write_program(random, c::EXCEPTION_CONSTRUCTS))
            }
            Language::Rust => ("program.rs", rust::write_program(random)),
        };
        let compiler = match language {
            Language::Rust => choose_rust_flags(random, runtimes),
            _ => choose_c_flags(random, language, runtimes),
        };
        Self { file_name, source, compiler, arguments }
    }
}

/// Each of `options` with a probability of one in its number.
fn choose_options(random: &mut Rng, options: &[(u8, &str)]) -> String {
    let chosen = options.iter().filter(|&&(odds, _)| random.u8(..odds) == 0);
    Vec::from_iter(chosen.map(|&(_, option)| option)).join(" ")
}

fn choose_c_flags(random: &mut Rng, language: Language, runtimes: &[String]) -> String {
    let is_gcc = random.u8(..5) < 3;
    let compiler = match (language, is_gcc) {
        (Language::C, true) => "gcc",
        (Language::C, false) => "clang",
        (_, true) => "g++ -std=gnu++17",
        (_, false) => "clang++ -std=gnu++17",
    };
    let level = random.choice(["-O0", "-O1", "-O2", "-O2", "-O3", "-Os"]).unwrap();
    let mode_index = random.usize(..MODES.len());
    let Mode { compile_flags, link_flags } = MODES[mode_index];
    let options = choose_options(
        random,
        &[
            (6, if is_gcc { "-flto" } else { "-flto -fuse-ld=lld" }),
            (3, "-s"),
            (3, "-g"),
            (6, "-fno-omit-frame-pointer"),
            (6, "-fno-asynchronous-unwind-tables"),
            (8, "-fcf-protection"),
            (8, "-ffunction-sections -fdata-sections"),
        ],
    );
    let libraries = match language {
        Language::CppWithExceptions => String::new(),
        Language::Cpp => format!("-fno-exceptions -fno-rtti -nostdlib {}", runtimes[mode_index]),
        _ => format!("-nostdlib {}", runtimes[mode_index]),
    };
    format!("{compiler} -w {level} {compile_flags} {link_flags} {options} {libraries}")
}

fn choose_rust_flags(random: &mut Rng, runtimes: &[String]) -> String {
    let level = random.choice(["0", "1", "2", "3", "s", "z"]).unwrap();
    let mode_index = random.usize(..2);
    let model = ["static", "pie"][mode_index];
    let options = choose_options(random, &[(4, "-Cstrip=symbols"), (2, "-g"), (6, "-Clto")]);
    let runtime = runtimes[mode_index].split(' ').map(|object| format!("-Clink-arg={object} "));
    format!(
        "rustc --edition=2024 -Copt-level={level} -Cpanic=abort -Cdebug-assertions=off \
         -Ctarget-feature=+crt-static -Crelocation-model={model} -Clink-arg=-nostartfiles \
         {options} {}",
        runtime.collect::<String>()
    )
}

fn build_runtimes(directory: &Folder) -> Vec<String> {
    let build_runtime = |(index, mode): (usize, &Mode)| {
        let compiler = format!("gcc -c -O1 -fno-builtin {}", mode.compile_flags);
        let objects = ["no_libc.c", "context.S"].map(|name| {
            let source = test_program(&format!("bound/{name}"));
            directory.build(&format!("{name}.{index}.o"), &compiler, &source)
        });
        objects.join(" ")
    };
    MODES.iter().enumerate().map(build_runtime).collect()
}

/// Costs that hold for the functions of the program that are to be treated as a library's.
fn get_assumed_costs(binary: &stackmon_binary::Binary) -> Settings {
    let costs = [
        ("assumed_apply", 128),
        ("assumed_submit", 128),
        ("__cxa_allocate_exception", 4096),
        ("__cxa_begin_catch", 4096),
        ("__cxa_end_catch", 1024),
        ("__cxa_free_exception", 1024),
        ("__cxa_throw", 8192),
        ("_Unwind_Resume", 8192),
        ("std::terminate", 8192),
    ];
    let present = costs.into_iter().filter(|(name, _)| !binary.functions_named(name).is_empty());
    let assume = present.map(|(name, bytes)| (name.to_owned(), bytes)).collect();
    Settings { assume, ..Settings::default() }
}

/// The compiler's own list of calls is a witness that needs no run.
fn find_missing_call_sites(binary: &stackmon_binary::Binary, trace: &Trace) -> Vec<Violation> {
    let functions = Vec::from_iter(trace.peaks.keys().copied());
    let missing =
        stackmon_bound::find_missing_call_sites(binary, &functions, &binary.list_call_sites())
            .unwrap();
    let describe = |return_address: u64| Violation::MissingCallSite {
        return_address,
        caller: binary.function_at(return_address - 1).unwrap().name(),
    };
    missing.into_iter().map(describe).collect()
}

/// The default, or what `GENERATOR_SEEDS=FIRST..END` asks for.
fn get_seeds() -> Range<u64> {
    std::env::var("GENERATOR_SEEDS").map_or(DEFAULT_SEEDS, |range| {
        let (first, end) = range.split_once("..").expect("GENERATOR_SEEDS must be FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    })
}

#[test]
fn no_peak_exceeds_its_bound_and_every_call_is_an_edge() {
    let directory = Folder::new();
    let runtimes = build_runtimes(&directory);
    let mut statistics = BTreeMap::<Language, Statistics>::new();
    for seed in get_seeds() {
        let case = TestCase::generate(seed, &runtimes);
        let source_path = directory.write(case.file_name, &case.source);
        let path = directory.build("program", &case.compiler, &source_path);
        let program = load_program(&path, "");
        let trace = Trace::record(&program, &case.arguments, "", &LIMITS);
        let mut comparison = trace.compare(&program.binary, &get_assumed_costs(&program.binary));
        comparison.violations.extend(find_missing_call_sites(&program.binary, &trace));

        let totals = statistics.entry(Language::from_seed(seed)).or_default();
        totals.build_count += 1;
        totals.call_count += trace.calls.len();
        // In a stripped file, `main` has no name, and `_start` stands in for it.
        let entry_name = format!("{:#x}", program.binary.entry());
        let outermost = ["main", &entry_name].map(|name| comparison.measurements.get(name));
        totals.ratios.extend(outermost.into_iter().flatten().next().map(|it| it.get_ratio()));
        let has_failed = !comparison.violations.is_empty();
        let has_crashed = trace.end != Some(Termination::Exit(0));
        totals.failure_count += usize::from(has_failed);
        totals.crash_count += usize::from(has_crashed);
        if has_failed || has_crashed {
            let copy = format!("{}/seed{seed}", env!("CARGO_TARGET_TMPDIR"));
            std::fs::copy(&path, &copy).unwrap();
            std::fs::copy(&source_path, format!("{copy}-{}", case.file_name)).unwrap();
            println!("{copy}: {}\n  {:?}, {:x?}", case.compiler, trace.end, comparison.violations);
        }
    }
    for (language, totals) in &mut statistics {
        totals.ratios.sort_by(f64::total_cmp);
        println!(
            "{language:?}: {} builds, {} failed, {} crashed, {} distinct calls, {} with a bound, median bound / peak {:.2?}",
            totals.build_count,
            totals.failure_count,
            totals.crash_count,
            totals.call_count,
            totals.ratios.len(),
            totals.ratios.get(totals.ratios.len() / 2)
        );
    }
    let sum = |count: fn(&Statistics) -> usize| statistics.values().map(count).sum::<usize>();
    assert_eq!(sum(|totals| totals.failure_count), 0);
    assert!(100 * sum(|totals| totals.crash_count) < sum(|totals| totals.build_count));
    // Without bounds, only the edges would be tested.
    assert!(2 * sum(|totals| totals.ratios.len()) > sum(|totals| totals.build_count));
}
