//! Functions of the program that escape to code which only has an assumed cost.

use super::{BUILDS, Built, PRELUDE, strings};
use crate::common::{Folder, finish};
use std::process::Command;

const TARGETS: &str = "APART void small(void) USE(200) APART void large(void) USE(9000)
    struct ops { long id; void (*run)(void); };";

#[test]
fn whatever_is_passed_to_an_assumed_function_is_added() {
    for rest in [
        "APART void each(void (*f)(void)) { f(); zero; }
         int main(void) { each(one ? large : small); return 0; }",
        "APART void each(struct ops *ops) { ops->run(); zero; }
         int main(void) { struct ops ops = {1, one ? large : small}; each(&ops); return 0; }",
        "void (*volatile kept)(void); APART void each(void) { kept(); zero; }
         int main(void) { kept = large; each(); return 0; }",
    ] {
        for build in [BUILDS[0], BUILDS[1], BUILDS[5]] {
            let built = Built::bare(build, &format!("{TARGETS}{rest}"));
            assert_eq!(
                built.with_settings("assume.each = 64").get_path(""),
                "main each large",
                "{build}"
            );
            assert_eq!(
                built.with_settings("assume.each = 64\ncalls.each = []").get_path(""),
                "main each"
            );
        }
    }
}

#[test]
fn the_code_of_an_assumed_function_rules_out_other_callbacks() {
    let source = format!(
        "{TARGETS} void (*volatile elsewhere)(void) = large;
         APART void each(void (*f)(void)) {{ f(); zero; }}
         APART void plain(void) {{ zero; }}
         int main(void) {{ each(small); plain(); return 0; }}"
    );
    let built = Built::bare(BUILDS[0], &source);
    assert_eq!(
        built.with_settings("assume = { each = 64, plain = 64 }").get_path(""),
        "main each small"
    );
}

#[test]
fn another_library_may_call_any_function_but_the_c_library_may_not() {
    let directory = Folder::new();
    let library_source = directory.write("events.c", "void dispatch(void) {}");
    let library = directory.build("libevents.so", "gcc -shared -fpic", &library_source);
    let source = format!(
        "{TARGETS} struct ops registered = {{1, large}};
         void with_libc(void) {{ getppid(); puts(\"\"); zero; }}
         int main(void) {{ dispatch(&registered); return 0; }}"
    );
    let built = Built::hosted(&format!("gcc -O2 {library}"), &source);
    built.with_settings("assume = { dispatch = 64, puts = 64, getppid = 32 }");
    assert_eq!(built.get_path(""), "main dispatch large");
    assert_eq!(built.get_path("--entry with_libc"), "with_libc puts");
}

#[test]
fn a_static_c_librarys_own_pointers_are_part_of_its_cost() {
    let source = format!(
        "{PRELUDE} #include <stdio.h>
         #include <glob.h>
         static int on_error(const char *path, int code) {{ USE(9000) return fputs(path, stderr); }}
         int main(void) {{ glob_t found; return glob(\"*\", 0, one ? on_error : 0, &found); }}"
    );
    for compiler in ["gcc -O2 -static -g", "gcc -O2 -static"] {
        let built = Built::new(compiler, "program.c", &source);
        built.with_settings("assume = { glob = 100, fputs = 100 }");
        assert!(built.entry("")["bytes"].is_u64(), "{compiler}: {}", built.bound("").stdout);
        assert_eq!(built.get_path(""), "main glob on_error fputs", "{compiler}");
    }
}

#[test]
fn exit_runs_what_a_wrapper_registers_even_in_a_stripped_file() {
    for registration in [
        "APART void on_shutdown(void (*f)(void)) { if (atexit(f)) zero; }
         int main(void) { on_shutdown(large); exit(0); }",
        "void (*volatile chosen)(void) = large; int main(void) { atexit(chosen); exit(0); }",
        "int main(void) { atexit(one ? large : small); exit(0); }",
    ] {
        for compiler in ["gcc -O2", "clang -m32"] {
            let built =
                Built::hosted(compiler, &format!("#include <stdlib.h>\n{TARGETS}{registration}"));
            built.with_settings("assume = { '__*' = 100, '_ITM*' = 100, exit = 100 }");
            assert_eq!(built.get_path(""), "main exit large", "{compiler}: {registration}");
            finish(Command::new("strip").arg(built.folder.join("program"))).exits(0);
            built.bound("--budget 8K").exits(1);
            assert!(built.entry("")["frames"][0]["bytes"].as_u64() > Some(9000), "{compiler}");
        }
    }
}

#[test]
fn the_end_of_a_catch_runs_the_destructor_of_the_thrown_object() {
    let source = format!(
        "{PRELUDE} struct Error {{ APART ~Error() USE(9000) }};
         APART void fail() {{ throw Error(); }}
         int main() {{ try {{ fail(); }} catch (...) {{}} }}"
    );
    for compiler in ["g++ -O2", "clang++ -O0 -m32"] {
        let built = Built::new(compiler, "program.cpp", &source);
        let path = built.with_settings("assume.'_*' = 64").get_path("");
        assert_eq!(path, "main __cxa_end_catch Error::~Error", "{compiler}");
    }
}

#[test]
fn the_budget_of_main_covers_what_runs_before_and_after_it() {
    for source in [
        "__attribute__((constructor)) void deep(void) USE(9000) int main(void) {}",
        "__attribute__((destructor)) void deep(void) USE(9000) int main(void) {}",
        "void deep(void) USE(9000) int main(void) { atexit(deep); }",
    ] {
        for compiler in ["gcc -O2", "gcc -O2 -static"] {
            let built = Built::hosted(compiler, source);
            let costs = if source.contains("atexit") { "assume.atexit = 100" } else { "" };
            built.with_settings(&format!("{costs}\n[[entry]]\nfunction = 'main'\nbudget = '8K'"));
            let entries = built.bound("--json").exits(1).json()["entries"].take();
            assert_eq!(strings(&entries, "function"), ["main", "(constructors and exit handlers)"]);
            assert_eq!(entries[1]["bytes"], built.bytes("--entry deep"), "{compiler}: {source}");
            built.bound("--entry main").exits(0);
        }
    }
    for compiler in ["gcc", "gcc -static"] {
        let entries =
            Built::hosted(compiler, "int main(void) {}").bound("--json").json()["entries"].take();
        assert_eq!(strings(&entries, "function"), ["main"], "{compiler}");
    }
}

#[test]
fn a_cost_of_zero_leaves_out_a_function_that_never_returns() {
    let source = format!(
        "{TARGETS} void (*volatile on_panic)(void) = large;
         APART __attribute__((noreturn)) void panic(void) {{ on_panic(); for (;;); }}
         int main(void) {{ if (zero) panic(); small(); return 0; }}"
    );
    let built = Built::bare(BUILDS[0], &source);
    assert_eq!(built.with_settings("assume.panic = 0").get_path(""), "main small");
    built.bound("").says(&["panic, which never returns, is left out"]);
    assert_eq!(built.with_settings("assume.panic = 8").get_path(""), "main panic large");
}
