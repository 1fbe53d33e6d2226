//! What the dynamic linker can put between a library and its own functions.

use super::{Built, strings};

const SOURCE: &str = "APART ATTRIBUTE int helper(int n) { return n + zero; }
    int api(int n) { return helper(n) * 2; }";

fn build_library(flags: &str, attribute: &str) -> Built {
    Built::hosted(
        &format!("gcc -O2 -shared -fpic {flags}"),
        &SOURCE.replace("ATTRIBUTE", attribute),
    )
}

#[test]
fn a_lazily_bound_call_to_an_own_export_runs_the_resolver() {
    for width in ["-m64", "-m32"] {
        let lazy = build_library(&format!("{width} -Wl,-z,lazy"), "");
        assert_eq!(
            strings(&lazy.entry("--entry api")["unknown"], "setting"),
            ["assume._dl_runtime_resolve = \"16KiB\""]
        );
        lazy.with_settings("assume._dl_runtime_resolve = 4096");
        assert_eq!(lazy.get_path("--entry api"), "api _dl_runtime_resolve");
    }
    for flags in ["-Wl,-z,now", "-fno-plt", "-Wl,-Bsymbolic"] {
        assert_eq!(build_library(flags, "").bytes("--entry api"), 16 + 8, "{flags}");
    }
}

#[test]
fn preemption_is_an_assumption_and_a_weak_definition_an_unknown() {
    let get_assumptions =
        |built: Built| strings(&built.entry("--entry api")["assumed"], "kind").join(" ");
    assert_eq!(get_assumptions(build_library("-Wl,-z,now", "")), "preemption");
    assert_eq!(get_assumptions(build_library("-Wl,-Bsymbolic", "")), "");
    assert_eq!(
        get_assumptions(build_library("", "__attribute__((visibility(\"protected\")))")),
        ""
    );

    let weak = build_library("-Wl,-z,now", "__attribute__((weak))");
    weak.bound("--entry api --budget 1M").exits(1).says(&["helper is weak", "[assume]\nhelper = "]);
    assert_eq!(weak.bytes("--entry helper"), 8);
    assert_eq!(weak.with_settings("assume.helper = 1000").bytes("--entry api"), 16 + 1000);
}

#[test]
fn a_library_with_an_entry_address_is_still_a_library() {
    let source = "static void own(void) {} void (*volatile hook)(void) = own;
        int leaf(void) { return 0; } void each(void (*f)(void)) { f(); zero; }";
    let library = Built::hosted("gcc -O2 -shared -fpic -Wl,-e,leaf", source);
    assert_eq!(strings(&library.entry("--entry each")["unknown"], "kind"), ["indirect-call"]);
    // It is called, so it has a return address.
    assert_eq!(library.bytes("--entry leaf"), 8);
}

#[test]
fn a_pointer_may_come_from_any_library_but_the_c_library() {
    let library = build_library("", "");
    let source = "static void own(void) USE(200) void (*volatile hook)(void) = own;
        void run(void) { hook(); zero; } int main(void) { return IMPORT(0); }";
    let flags = format!("gcc -O2 {}", library.folder.join("program"));
    for (import, kinds) in [("api", &["indirect-call"][..]), ("getppid", &[])] {
        let built = Built::hosted(&flags, &source.replace("IMPORT", import));
        assert_eq!(strings(&built.entry("--entry run")["unknown"], "kind"), kinds, "{import}");
    }
}
