//! Functions of this file that a library calls back, when the library has only an assumed cost.

use super::{Built, strings};

const COSTS: &str = "assume = { '__*' = 100, 'qsort' = 100, malloc = 100, exit = 100 }";

fn worst_path(compiler: &str, source: &str, options: &str) -> String {
    let source = format!(
        "#include <stdlib.h>
         void *volatile used[] = {{qsort, malloc, exit}};
         {source}"
    );
    Built::hosted(compiler, &source).with_settings(COSTS).get_path(options)
}

#[test]
fn a_callback_from_the_heap_is_counted() {
    let source = "#include <stdlib.h>
        static int order(const void *a, const void *b) { USE(5000) return 0; }
        struct list { int (*volatile order)(const void *, const void *); };
        int main(int count, char **words) {
            struct list *volatile list = malloc(sizeof *list);
            list->order = order;
            qsort(words, count, 8, list->order);
        }";
    for compiler in ["gcc -O2", "clang -m32"] {
        let built = Built::hosted(compiler, source);
        built.accept_proposal();
        assert!(built.bytes("") > (16 << 10) + 5000, "{compiler}");
    }
}

#[test]
fn exit_runs_destructors_and_what_was_registered() {
    for (source, compiler) in [
        ("static void last(void) USE(5000) int main(void) { atexit(last); exit(0); }", "gcc -O2"),
        ("static void last(void) USE(5000) int main(void) { atexit(last); exit(0); }", "gcc -m32"),
        (
            "__attribute__((destructor)) void last(void) USE(5000) int main(void) { exit(0); }",
            "gcc",
        ),
    ] {
        assert_eq!(worst_path(compiler, source, ""), "main exit last", "{compiler}");
    }
}

#[test]
fn constructors_count_from_the_programs_entry() {
    let source = "__attribute__((constructor)) void first(void) USE(5000) int main(void) {}";
    assert_eq!(worst_path("gcc", source, ""), "main");
    assert_eq!(worst_path("gcc", source, "--entry _start"), "_start __libc_start_main first");
}

#[test]
fn a_rust_library_may_be_given_any_pointer() {
    let source = "#![no_std]
        #[repr(C)] pub struct Hooks { data: [usize; 3], call: extern \"C\" fn() }
        #[inline(never)] pub fn fire(hooks: &Hooks) { (hooks.call)() }
        #[unsafe(no_mangle)] extern \"C\" fn api(hooks: &Hooks) { fire(hooks) }
        #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }";
    let library = Built::new("rustc -O --crate-type=cdylib -Cpanic=abort", "hooks.rs", source);
    assert_eq!(strings(&library.entry("--entry api")["unknown"], "kind"), ["indirect-call"]);
}
