//! A key of the settings names a function of the source, wherever the compiler put its code.

use super::{Built, strings};

const HOOKS: &str = "APART void read_block(void) USE(200) APART void trace(void) USE(4000)
    APART void huge(void) USE(9000)
    void (*volatile read_hook)(void) = read_block, (*volatile trace_hook)(void) = trace;
    void (*volatile elsewhere)(void) = huge;
    static void log_it(void) { trace_hook(); zero; }
    APART void device_read(void) { read_hook(); log_it(); zero; }
    int main(void) { device_read(); return 0; }";

#[test]
fn a_key_of_calls_covers_its_own_source_at_every_level() {
    for compiler in ["gcc -O0", "gcc -O2", "clang -O2"] {
        let built = Built::bare(&format!("{compiler} -static -fno-pie"), HOOKS);
        built.with_settings("calls.device_read = ['read_block']");
        assert!(built.get_path("").ends_with("huge"), "{compiler}");
        built
            .with_settings("calls = { device_read = ['read_block'], log_it = ['trace'] }")
            .assert_exact(4000);
        built
            .with_settings("calls = { 'device_*' = ['read_block'], 'log_*' = ['trace'] }")
            .assert_exact(4000);
    }
}

#[test]
fn the_proposal_names_the_inlined_function() {
    let library = Built::hosted("gcc -O2 -shared -fpic -Wl,-Bsymbolic", HOOKS);
    let entry = library.entry("--entry device_read");
    assert_eq!(
        strings(&entry["unknown"], "setting"),
        ["calls.device_read = [\"TARGET\"]", "calls.log_it = [\"TARGET\"]"]
    );
}

#[test]
fn without_dwarf_the_report_says_that_a_key_covers_inlined_calls() {
    let built = Built::bare("gcc -O2 -static -fno-pie -Wl,--strip-debug", HOOKS);
    built
        .with_settings("calls.device_read = ['read_block']")
        .bound("")
        .says(&["also covers the functions inlined"]);
}

#[test]
fn a_key_does_not_cover_a_function_that_was_merged_with_its_own() {
    let source = "APART void small(void) USE(200) APART void large(void) USE(4000)
        struct ops { void (*run)(void); } small_ops = {small}, large_ops = {large};
        APART void run_small(struct ops *ops) { ops->run(); zero; }
        APART void run_large(struct ops *ops) { ops->run(); zero; }
        int main(void) { run_small(&small_ops); run_large(&large_ops); return 0; }";
    let built = Built::bare(
        "clang -O2 -static -fno-pie -ffunction-sections -fuse-ld=lld -Wl,--icf=all",
        source,
    );
    for settings in
        ["calls.run_small = ['small']", "calls = { run_small = ['small'], run_large = ['large'] }"]
    {
        built.with_settings(settings).assert_exact(4000);
    }
}

#[test]
fn a_key_of_alloca_covers_its_own_source_at_every_level() {
    let source = "APART void touch(volatile char *bytes) { bytes[0] = 1; }
        static inline __attribute__((always_inline)) void inner(int n) { volatile char room[n]; touch(room); }
        APART void outer(int n) { volatile char *room = __builtin_alloca(n); touch(room); inner(n * 40); touch(room); }
        int main(void) { outer(one * 100); return 0; }";
    for compiler in ["gcc -O0", "gcc -O2", "clang -O2"] {
        let built = Built::bare(
            &format!("{compiler} -static -fno-pie -fno-stack-clash-protection"),
            source,
        );
        let entry = built.with_settings("alloca.outer = 100").entry("");
        assert_eq!(
            strings(&entry["unknown"], "setting"),
            ["alloca.inner = \"4KiB\""],
            "{compiler}"
        );
        let with_both = built.with_settings("alloca = { outer = 100, inner = 4000 }").bytes("");
        assert!(built.peak() <= with_both, "{compiler}");
        assert_eq!(
            built.with_settings("alloca = { outer = 100, inner = 5000 }").bytes(""),
            with_both + 1000
        );
    }
}

#[test]
fn a_depth_counts_calls_in_the_source_though_a_function_is_split() {
    let source = "_start: mov edi, 10; call main; mov eax, 60; syscall
        .globl main, walk
        main: jmp walk
        walk: enter 96, 0; call walk.part.0; leave; ret
        walk.part.0: enter 208, 0; dec edi; jz 1f; call walk; 1: leave; ret";
    Built::assembled("", source)
        .with_settings("recursion.walk = 10")
        .assert_exact(10 * (112 + 224));
}
