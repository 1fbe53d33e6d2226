//! Compares the tiers on compiled programs, at random intervals. `CSMITH_PROGRAMS=300` tests more
//! csmith programs.

use super::assert_same;
use crate::support::{TestRun, build_program, create_gcc_command, get_source_path};
use fastrand::Rng;
use stackmon::Width;
use stackmon_sim::{Stop, Tier};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Some programs do not terminate.
const MAX_INSTRUCTIONS: u64 = 30_000_000;

/// Returns the total number of instructions, and the number that the eager tier ran in translated
/// code.
fn compare_tiers(program: &Path, case: &str) -> [u64; 2] {
    let [mut reference, mut others @ ..] =
        [Tier::Interpreter, Tier::Eager, Tier::Adaptive].map(|tier| {
            let mut run = TestRun::from_file(program, 256 << 10);
            run.machine.set_tier(tier);
            run.machine.measure(run.get_address("main"));
            run
        });
    let mut rng = Rng::with_seed(1);
    let mut stop = Stop::Budget;
    while stop == Stop::Budget && reference.machine.instruction_count() < MAX_INSTRUCTIONS {
        let budget = rng.u64(1..5000 + reference.machine.instruction_count() / 4);
        stop = reference.run_for(budget);
        for run in &mut others {
            assert_eq!(run.run_for(budget), stop, "{case}");
            assert_same(&reference.machine, &run.machine, 0..0, case);
            assert_eq!(run.output.0, reference.output.0, "{case}");
        }
    }
    assert_eq!(reference.machine.jit_instruction_count(), 0);
    [reference.machine.instruction_count(), others[0].machine.jit_instruction_count()]
}

fn assert_mostly_translated(counts: impl Iterator<Item = [u64; 2]>) {
    let [total, translated] =
        counts.fold([0, 0], |sum, counts| [sum[0] + counts[0], sum[1] + counts[1]]);
    assert!(
        translated > total / 2,
        "only {translated} of {total} instructions ran in translated code"
    );
}

/// Returns `None` for an assembly file, which is 32-bit, and for any file that is not source code.
fn compile_source(path: &Path, level: u8) -> Option<tempfile::TempPath> {
    let mut command = match path.extension()?.to_str()? {
        "c" | "cpp" => create_gcc_command(Width::Bits64),
        "rs" => {
            let flags = ["--edition=2024", "-Ctarget-feature=+crt-static"];
            let level = format!("-Copt-level={level}");
            return Some(build_program(Command::new("rustc").args(flags).arg(level).arg(path)));
        }
        _ => return None,
    };
    command.args(["-w", "-I/usr/include/csmith", &format!("-O{level}")]).arg(path);
    Some(build_program(command.args(["-lstdc++", "-lm"])))
}

fn compare_builds(paths: impl IntoIterator<Item = PathBuf>) {
    let builds = paths.into_iter().flat_map(|path| [0, 2].map(|level| (path.clone(), level)));
    assert_mostly_translated(builds.filter_map(|(path, level)| {
        Some(compare_tiers(
            &compile_source(&path, level)?,
            &format!("{} -O{level}", path.display()),
        ))
    }));
}

fn list_files(directory: &str) -> impl Iterator<Item = PathBuf> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(directory);
    directory.read_dir().unwrap().map(|entry| entry.unwrap().path())
}

#[test]
fn tiers_agree_on_the_cases_and_demos() {
    compare_builds(list_files("tests/cases").chain(list_files("demos")));
}

#[test]
fn tiers_agree_on_jumps_exceptions_and_libm() {
    compare_builds(["jumps.c", "throws.cpp", "numbers.c"].map(get_source_path));
}

#[test]
fn tiers_agree_on_csmith_programs() {
    let count = std::env::var("CSMITH_PROGRAMS").map_or(6, |count| count.parse().unwrap());
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("random.c");
    assert_mostly_translated((0..count).map(|seed: u32| {
        let mut csmith = Command::new("csmith");
        csmith.current_dir(&directory).args(["--seed", &seed.to_string(), "--output"]).arg(&path);
        assert!(csmith.status().expect("run ./setup --tests").success());
        compare_tiers(
            &compile_source(&path, seed as u8 % 4).unwrap(),
            &format!("csmith --seed {seed}"),
        )
    }));
}
