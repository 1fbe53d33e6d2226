//! Backtraces from stack bytes, held against the shadow stack and against gdb.

use crate::common::{Folder, finish, repository_file, stackmon, test_program};
use serde_json::Value;
use stackmon_binary::unwind;
use stackmon_cli::runner::program::{Build, Program};
use stackmon_cli::runner::sim::Sim;
use stackmon_cli::runner::{Launch, Pipes, Recording};
use stackmon_process::Memory;
use stackmon_sim::Stop;
use std::process::Command;

/// Unwinds after every instruction, once `modify` has run, and compares with the shadow stack.
/// Returns how many frames were equal, or the first that differs.
fn unwind_everywhere(
    path: &str,
    may_stop_early: bool,
    mut modify: impl FnMut(&mut Sim),
) -> Result<usize, String> {
    let program = Program::obtain(&[path.into()], &Build::default()).unwrap();
    let launch = Launch::with_stack(32 << 10);
    let task = launch.task(&program);
    let mut sim = Sim::new(&task, Pipes::replaying(&Recording::default())).unwrap();
    let mut frame_count = 0;
    while sim.step().unwrap() == Stop::Budget {
        modify(&mut sim);
        let snapshot = sim.capture_snapshot();
        let mut unwinder = snapshot.create_unwinder(&program.binary);
        let unwound: Vec<_> = unwinder.by_ref().skip(1).map(|frame| frame.rip).collect();
        let called: Vec<_> =
            sim.machine.shadow_stack().iter().rev().map(|call| call.return_address).collect();
        // The address that `call next; pop` pushes is no frame.
        let is_pop = |at| {
            program
                .binary
                .call_before(at)
                .is_some_and(|call| program.binary.pops_own_address(&call))
        };
        let called = &called[usize::from(called.first().is_some_and(|&at| is_pop(at)))..];
        match unwinder.stop() {
            Some(unwind::Stop::Entry) if unwound == called => {}
            Some(unwind::Stop::NoRule(_)) if may_stop_early && called.starts_with(&unwound) => {}
            stop => {
                let rip = snapshot.registers.rip;
                return Err(format!(
                    "{path} at {rip:#x}: unwound {unwound:x?} until {stop:?}, called {called:x?}"
                ));
            }
        }
        frame_count += unwound.len();
    }
    Ok(frame_count)
}

#[test]
fn a_frame_that_differs_from_the_shadow_stack_is_reported() {
    let directory = Folder::new();
    let compiler = "gcc -g -fno-pie -static -nostdlib";
    let program = directory.build("chain", compiler, &test_program("chain.c"));
    // The replacement is a valid return address too, so only the comparison can notice it.
    let replace_return_address = |sim: &mut Sim| {
        let calls = sim.machine.shadow_stack();
        if let (Some(outer), Some(inner)) = (calls.get(1), calls.get(2)) {
            let slot = sim.machine.memory_mut().get_bytes_mut(inner.slot..inner.slot + 8);
            slot.copy_from_slice(&outer.return_address.to_le_bytes());
        }
    };
    for may_stop_early in [false, true] {
        let difference = unwind_everywhere(&program, may_stop_early, replace_return_address);
        assert!(difference.unwrap_err().contains("until Some(Entry)"));
    }
}

#[test]
fn at_every_instruction_the_stacks_bytes_give_the_shadow_stack() {
    let folder = Folder::new();
    let no_tables = "-O2 -fno-asynchronous-unwind-tables -fno-unwind-tables";
    for compiler in ["gcc", "clang"] {
        for width in ["-m64", "-m32"] {
            for flags in ["-O0 -g", "-O2 -g", "-O2 -g -fno-omit-frame-pointer", no_tables] {
                let command = format!("{compiler} {width} {flags} -fno-pie -static -nostdlib");
                let program =
                    folder.build(&command.replace(' ', "_"), &command, &test_program("chain.c"));
                // Only tables describe the frames that gcc realigns through another register.
                let may_stop_early = compiler == "gcc" && flags == no_tables;
                assert!(unwind_everywhere(&program, may_stop_early, |_| {}).unwrap() > 80);
            }
        }
    }
}

/// Function and line of each frame that has a line, with a recursion named once.
fn ours(backtrace: &Value) -> Vec<(String, u64)> {
    let frames =
        backtrace.as_array().unwrap().iter().flat_map(|group| group["frames"].as_array().unwrap());
    let mut named: Vec<_> = frames
        .filter_map(|frame| Some((frame["function"].as_str()?.to_owned(), frame["line"].as_u64()?)))
        .collect();
    named.dedup();
    named
}

/// The same from gdb, on a native run with a stack of 256 KiB.
fn gdbs(program: &str) -> Vec<(String, u64)> {
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-ex", "set exec-wrapper prlimit --stack=262144"]);
    gdb.args(["-ex", "set print frame-arguments none", "-ex", "set print address off"]);
    let output = finish(gdb.args(["-ex", "run >/dev/null", "-ex", "backtrace", program])).stdout;
    let mut named: Vec<_> = output
        .lines()
        .filter(|line| line.starts_with('#') && line.contains(" at "))
        .map(|line| {
            (
                line.split_whitespace().nth(1).unwrap().to_owned(),
                line.rsplit(':').next().unwrap().parse().unwrap(),
            )
        })
        .collect();
    named.dedup();
    named
}

#[test]
fn an_overflow_inside_printf_has_gdbs_names_and_the_exact_count() {
    let folder = Folder::new();
    for flags in ["-O0", "-O2", "-O2 -m32"] {
        let compiler = format!("gcc -g -static {flags}");
        let program =
            folder.build("count", &compiler, &repository_file("tests/cases/overflow_printf.c"));
        let result = stackmon(["check", "--json", "--stack=256K", &program]).exits(0).json();
        let expected = gdbs(&program);
        assert!(expected.len() >= 3, "{expected:?}");
        assert_eq!(ours(&result["metal"]["backtrace"]), expected, "{flags}");
        assert_eq!(result["metal"]["backtrace"], result["sim"]["backtrace"], "{flags}");
    }
}

#[test]
fn inlined_functions_are_shown_as_gdb_shows_them() {
    let folder = Folder::new();
    let source = folder.write(
        "inlined.c",
        "static volatile int seen; static int inner(volatile int *p) { seen = 1; return *p + 1; }
         static int middle(volatile int *p) { return inner(p) * 2; }
         __attribute__((noinline)) int outer(volatile int *p) { return middle(p) + 3; }
         int main(int argc, char **argv) { return outer((int *)argv[argc]) + 4; }",
    );
    let program = folder.build("inlined", "gcc -g -O2 -static", &source);
    let report = stackmon(["run", "--json", &program]).exits(1).json();
    assert_eq!(ours(&report["backtrace"]), gdbs(&program));
    let frames = report["backtrace"][0]["frames"].as_array().unwrap();
    assert_eq!(
        frames.iter().map(|frame| &frame["inlined"]).collect::<Vec<_>>(),
        [true, true, false]
    );
}

#[test]
fn a_call_that_ends_its_function_is_named_as_that_function() {
    let folder = Folder::new();
    let source = folder.write(
        "last.s",
        ".globl _start, first, second, crash\n_start: call first\nfirst: call crash\nsecond: ret\ncrash: ud2\n",
    );
    let result = stackmon(["check", "--json", &source]).exits(0).json();
    assert_eq!(
        crate::common::functions(&result["metal"]["backtrace"]),
        ["crash", "first", "_start"]
    );
}

#[test]
fn a_bad_rbp_invents_no_frame() {
    let folder = Folder::new();
    for rbp in ["mov $1, %ebp", "mov $0x7000, %ebp", "mov %rsp, (%rsp); mov %rsp, %rbp"] {
        let text = format!(
            ".globl _start, outer, spoiler, callback\n_start: call outer\nouter: push %rbp; mov %rsp, %rbp; call spoiler\n\
             spoiler: push %rbp; push $0; push $0; {rbp}; call callback\ncallback: push %rbp; mov %rsp, %rbp; ud2\n"
        );
        let result = stackmon(["check", "--json", &folder.write("spoil.s", text)]).exits(0).json();
        assert_eq!(result["metal"]["walk"]["frames"], 2, "{rbp}");
        let unwound = crate::common::functions(&result["metal"]["backtrace"]);
        assert_eq!(unwound, ["callback", "spoiler", "outer", "_start"], "{rbp}");
    }
}

#[test]
fn a_crash_in_a_resumed_coroutine_has_the_coroutines_frames() {
    let folder = Folder::new();
    let source = folder.write(
        "coroutine.c",
        "#include <ucontext.h>
         static ucontext_t outside, inside; static char stack[65536];
         static void pause_then_crash(void) { swapcontext(&inside, &outside); *(volatile int *)0 = 1; }
         static void body(void) { pause_then_crash(); }
         int main(void) {
             getcontext(&inside);
             inside.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof stack };
             makecontext(&inside, body, 0);
             for (;;) swapcontext(&outside, &inside);
         }",
    );
    for width in ["-m64", "-m32"] {
        let result = stackmon(["check", "--json", "--lockstep", width, &source]).exits(0).json();
        assert_eq!(result["agree"], true);
        for engine in ["sim", "metal"] {
            let functions = crate::common::functions(&result[engine]["backtrace"]);
            assert_eq!(functions[..2], ["pause_then_crash", "body"], "{engine}");
        }
        assert_eq!(result["sim"]["switched_stacks"], true);
    }
}
