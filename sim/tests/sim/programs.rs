//! Compiled programs. Their output must equal a native run's, and at each `checkpoint` the shadow
//! stack must equal what the C library's own unwinder finds.

use crate::support::{TestRun, WIDTHS, build_program, create_gcc_command, get_source_path};
use crate::tiers::assert_same;
use stackmon_process::Termination;
use stackmon_sim::Stop;
use std::path::Path;
use std::process::Command;

/// Compares a run of `program` in the sim with a native run, and returns the number of checkpoints.
fn compare_with_native_run(program: &Path) -> usize {
    let native = Command::new(program).output().unwrap();
    let expected_output = String::from_utf8(native.stdout).unwrap();
    let mut run = TestRun::from_file(program, 1 << 20);
    if let Some(address) = run.binary.symbol_address("checkpoint") {
        run.machine.add_breakpoint(address);
    }
    let mut paths = Vec::new();
    while run.run_until_stop() == Stop::Breakpoint {
        let calls = run.machine.shadow_stack().iter().rev();
        paths.push(
            calls.fold("at".to_owned(), |path, call| format!("{path} {:x}", call.return_address)),
        );
    }
    assert_eq!(run.run_to_end(), Termination::Exit(native.status.code().unwrap() as u8));
    assert_eq!(String::from_utf8_lossy(&run.output.0), expected_output);
    assert_eq!(
        paths,
        expected_output.lines().filter(|line| line.starts_with("at ")).collect::<Vec<_>>()
    );
    assert_eq!(run.machine.first_damaged_return(), None);
    paths.len()
}

fn check_each_build(name: &str, libraries: &[&str], checkpoints: std::ops::Range<usize>) {
    for width in WIDTHS {
        for level in ["-O0", "-O2"] {
            let program = build_program(
                create_gcc_command(width).arg(level).arg(get_source_path(name)).args(libraries),
            );
            assert!(checkpoints.contains(&compare_with_native_run(&program)), "{width:?} {level}");
        }
    }
}

#[test]
fn longjmp_tail_calls_callbacks_and_trampolines_keep_the_shadow_stack() {
    check_each_build("jumps.c", &[], 10..20);
}

#[test]
fn retpolines_are_not_corrupted_returns() {
    for width in WIDTHS {
        let flags =
            ["-O2", "-mindirect-branch=thunk", "-mfunction-return=thunk", "-fcf-protection=none"];
        assert!(
            compare_with_native_run(&build_program(
                create_gcc_command(width).args(flags).arg(get_source_path("jumps.c"))
            )) >= 10
        );
    }
}

#[test]
fn exceptions_keep_the_shadow_stack() {
    check_each_build("throws.cpp", &["-lstdc++"], 17..18);
}

#[test]
fn rust_panics_keep_the_shadow_stack() {
    let flags = ["--edition=2024", "-Ctarget-feature=+crt-static", "-Crelocation-model=static"];
    assert_eq!(
        compare_with_native_run(&build_program(
            Command::new("rustc").args(flags).arg(get_source_path("panics.rs"))
        )),
        6
    );
}

#[test]
fn libc_and_libm_output_matches_a_native_run() {
    check_each_build("numbers.c", &["-lm"], 0..1);
}

/// Single steps never take the fast path for stores or run a `rep` in bulk, and small budgets split
/// blocks.
#[test]
fn steps_small_budgets_and_one_long_run_agree() {
    for width in WIDTHS {
        let program =
            build_program(create_gcc_command(width).arg("-O1").arg(get_source_path("jumps.c")));
        let runs = [None, Some(37), Some(u64::MAX)].map(|budget| {
            let mut run = TestRun::from_file(&program, 1 << 20);
            run.machine.measure(run.get_address("main"));
            let mut stop = Stop::Budget;
            while stop == Stop::Budget {
                stop = match budget {
                    Some(budget) => run.run_for(budget),
                    None => run.single_step(),
                };
            }
            run
        });
        let [stepped, others @ ..] = runs.each_ref().map(|run| &run.machine);
        for machine in others {
            assert_eq!(machine.registers(), stepped.registers(), "{width:?}");
            assert_same(stepped, machine, 0..0, &format!("{width:?}"));
        }
    }
}
