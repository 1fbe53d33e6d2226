//! `stackmon compare`.

use crate::common::{Folder, finish, repository_file, stackmon};
use serde_json::{Value, json};
use stackmon_cli::analysis::layout::Code;
use stackmon_cli::runner::program::{Build, Program};
use stackmon_cli::runner::sim::Sim;
use stackmon_cli::runner::{Launch, Pipes};
use stackmon_sim::Stop;
use std::process::Command;

fn builds(program: &str, flags: &[&str]) -> Vec<Value> {
    let flags = flags.iter().flat_map(|flags| ["--flags", flags]);
    let said = stackmon(["compare", "--json", program].into_iter().chain(flags));
    said.json()["builds"].as_array().unwrap().clone()
}

fn function<'a>(build: &'a Value, name: &str) -> &'a Value {
    let all = build["functions"].as_array().unwrap();
    all.iter().find(|it| it["function"] == name).unwrap_or_else(|| panic!("{name}: {build}"))
}

#[test]
fn hand_written_code_has_the_figures_of_its_listing() {
    let [build] = &builds("demo:frameless", &[""])[..] else { panic!() };
    // `_start` has 4 instructions, `main` 11 and `sum` 4.
    assert_eq!((&build["instructions"], &build["calls"]), (&json!(19), &json!(2)));
    // Two return addresses, a saved ebp and three arguments.
    assert_eq!(build["peak_bytes"], 24);
    assert_eq!(build["library"], json!({ "instructions": 0, "calls": 0, "code_bytes": 0 }));
    let (main, sum) = (function(build, "main"), function(build, "sum"));
    assert_eq!((&main["frame_bytes"], &main["leaf"]), (&json!(20), &json!(false)));
    assert_eq!((&sum["frame_bytes"], &sum["leaf"]), (&json!(4), &json!(true)));
}

#[test]
fn sizes_are_those_of_the_object_file() {
    let (folder, source) = (Folder::new(), repository_file("demos/inline.c"));
    let flags = "-O1 -fno-pie -fno-omit-frame-pointer -fno-stack-protector -fcf-protection=none";
    let object = folder.build("inline.o", &format!("cc -c -U_FORTIFY_SOURCE {flags}"), &source);
    let symbols = finish(Command::new("nm").args(["-S", "-td", &object])).exits(0).stdout;
    let sizes = symbols.lines().filter(|line| line.to_lowercase().contains(" t "));
    let size = |line: &str| line.split(' ').nth(1).unwrap().parse::<u64>().unwrap();
    let build = &builds(&source, &["-O1"])[0];
    assert_eq!(build["code_bytes"], sizes.map(size).sum::<u64>());
    let add = json!({ "function": "add", "into": "main", "line": 31, "library": false });
    assert_eq!(build["inlined"], json!([add]));
}

/// Callbacks, tail jumps into libc, `longjmp`, exceptions and templates all cross between the sides.
#[test]
fn the_counts_equal_those_of_stepping_every_instruction() {
    let folder = Folder::new();
    let tail = "#include <stdlib.h>\n#include <string.h>\n\
        int order(const void *a, const void *b) { return strcmp(a, b); }\n\
        __attribute__((noinline)) void sort(void *w) { qsort(w, 3, 4, order); }\n\
        int main(void) { char w[3][4] = { \"c\", \"a\", \"b\" }; sort(w); return **w != 'a'; }";
    let case = |name: &str| repository_file(&format!("tests/cases/{name}"));
    for (source, flags) in [
        (folder.write("tail.c", tail), "-O2"),
        (case("qsort_recursive.c"), "-O0 -m32"),
        (case("longjmp_deep.c"), "-O2"),
        (case("exception_frames.cpp"), "-O1"),
        (case("panic_caught.rs"), "-O0"),
    ] {
        let program = Program::obtain(&[(&source).into()], &Build::default().with(flags)).unwrap();
        let (task, code) = (Launch::with_stack(8 << 20).task(&program), Code::new(&program.binary));
        let mut sim = Sim::new(&task, Pipes::default()).unwrap();
        let (mut instructions, mut calls, mut has_ended) = (0, 0, false);
        while !has_ended {
            let site = code.get_site(sim.machine.registers().rip);
            has_ended = matches!(sim.step().unwrap(), Stop::Ended(_));
            let is_call =
                site.instruction.is_call_near() || site.instruction.is_call_near_indirect();
            instructions += u64::from(!site.is_library);
            calls += u64::from(!site.is_library && is_call);
        }
        let build = &builds(&source, &[flags])[0];
        let found = [&build["instructions"], &build["calls"], &build["library"]["instructions"]];
        let expected = [instructions, calls, sim.machine.instruction_count() - instructions];
        assert_eq!(found.map(|it| it.as_u64().unwrap()), expected, "{source}");
    }
}

#[test]
fn the_table_says_what_grows_what_differs_and_what_crashes() {
    let folder = Folder::new();
    let source = "#include <stdio.h>\n\
        int room(int n) { volatile char *p = __builtin_alloca(n); return *p = 0; }\n\
        int spare(void) { return 1; }\n\
        int main(int argc) { printf(\"%d\", N); return room(N * argc); }";
    let source = folder.write("room.c", source);
    stackmon(["compare", &source, "--stack", "64K", "--flags=-DN=16", "--flags=-DN=100000"])
        .exits(1)
        .says(&["exit 0", "stack overflow", "leaf, ≥ ", "not called", "not print the same"]);
}

#[test]
fn a_build_that_cannot_be_made_or_does_not_end_is_named() {
    stackmon(["compare", "demo:add", "--flags=-O1", "--flags=-fnonsense"])
        .exits(2)
        .says(&["with `-fnonsense`", "cannot build"]);
    let folder = Folder::new();
    let spin = folder.write("spin.c", "#include <stdlib.h>\nint main(void) { for (;;) rand(); }");
    stackmon(["compare", &spin, "--timeout", "0.1"]).exits(2).says(&["raise --timeout"]);
    let built = folder.build("add", "cc -static", &repository_file("demos/add.c"));
    stackmon(["compare", &built]).exits(2).says(&["already built"]);
}

#[test]
fn overloads_have_their_own_frames() {
    let directory = Folder::new();
    let source = directory.write(
        "overloads.cpp",
        "void leaf() {}
         void fill(int) { volatile char small[100]; small[0] = 0; leaf(); }
         void fill(char) { volatile char large[3000]; large[0] = 0; leaf(); }
         int main() { fill(1), fill('a'); }",
    );
    let functions = builds(&source, &["-O0"])[0]["functions"].take();
    for (symbol, array_bytes) in [("_Z4filli", 100), ("_Z4fillc", 3000)] {
        let function = functions.as_array().unwrap().iter().find(|it| it["symbol"] == symbol);
        let frame_bytes = function.unwrap()["frame_bytes"].as_u64().unwrap();
        assert!((array_bytes..array_bytes + 64).contains(&frame_bytes), "{symbol}: {frame_bytes}");
    }
    let table = stackmon(["compare", &source, "--flags=-m64", "--flags=-m32"]).exits(0).stdout;
    let rows = table.lines().filter(|line| line.starts_with("  fill "));
    let labels: Vec<_> = rows.filter_map(|row| row.split_whitespace().nth(1)).collect();
    assert_eq!(labels, ["(overloads.cpp:3)", "(overloads.cpp:2)"], "{table}");
}
