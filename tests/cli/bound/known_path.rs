//! `at_least_bytes`, and the path that is printed beside it. Expected values are arithmetic.

use super::{Built, strings};

/// Functions that each take a frame of the given size, with their return address, around `body`.
fn assemble(functions: &[(&str, u64, &str)], data: &str) -> Built {
    let code = functions.iter().map(|(name, bytes, body)| {
        format!(".globl {name}\n{name}: sub rsp, {bytes} - 8; {body}; add rsp, {bytes} - 8; ret\n.size {name}, . - {name}\n")
    });
    Built::assembled(
        "",
        &format!("_start: call main; hlt\n{}.data; {data}", code.collect::<String>()),
    )
}

#[test]
fn a_guessed_cycle_neither_hides_direct_calls_nor_adds_to_them() {
    let built = assemble(
        &[
            ("main", 16, "call middle"),
            ("middle", 32, "call big"),
            ("big", 3000, "call [rip + hook]"),
            ("other", 9000, "nop"),
        ],
        "hook: .quad main, middle, big, other",
    );
    for (name, expected_bytes) in [("big", 3008), ("middle", 32 + 3008), ("main", 16 + 32 + 3008)] {
        let entry = built.entry(&format!("--entry {name}"));
        assert!(entry["bytes"].is_null());
        assert_eq!(entry["at_least_bytes"], expected_bytes, "{name}");
    }
    assert_eq!(built.get_path(""), "main middle big");
}

#[test]
fn a_bound_that_rests_on_a_guess_says_which_call_that_is() {
    let built = assemble(
        &[
            ("main", 16, "call [rip + hook]; call small"),
            ("small", 40, "nop"),
            ("other", 9000, "nop"),
        ],
        "hook: .quad small, other",
    );
    let entry = built.entry("");
    assert_eq!([&entry["bytes"], &entry["at_least_bytes"]], [16 + 9000, 16 + 40]);
    assert_eq!([&entry["path"][0]["guessed"], &entry["path"][1]["guessed"]], [false, true]);
    let report =
        built.bound("").says(&["cannot be ruled out (known calls take 56 B)", "possible target"]);
    assert!(!report.stdout.contains("Worst"), "{}", report.stdout);
}

#[test]
fn a_depth_for_one_of_two_cycles_adds_to_the_known_path() {
    let built = assemble(
        &[
            ("main", 16, "call value"),
            ("value", 1000, "test edi, edi; jz 1f; call array; call object; 1: nop"),
            ("array", 100, "call value"),
            ("object", 200, "call value"),
        ],
        "",
    );
    assert_eq!(built.entry("")["at_least_bytes"], 16 + 1000 + 200);
    let entry = built.with_settings("recursion.array = 10").entry("--stack 110000");
    assert_eq!(entry["at_least_bytes"], 16 + 10 * (1000 + 100) + 1000 + 200);
    for recursion in entry["recursion"].as_array().unwrap() {
        let [count, bytes] =
            ["turns_that_fit", "bytes_per_turn"].map(|key| recursion[key].as_u64().unwrap());
        assert!(bytes >= 1100 && count > 0 && count * bytes <= 110_000, "{recursion}");
    }
    assert_eq!(strings(&entry["unknown"], "kind"), ["recursion"]);
}

#[test]
fn only_a_jump_is_marked_as_a_tail_call() {
    let source = "_start: call first; hlt\n.globl first, second\nfirst: jmp second\nsecond: enter 8, 0; leave; ret";
    let built = Built::assembled("", source);
    let path = built.entry("")["path"].take();
    assert_eq!([0, 1, 2].map(|index| &path[index]["tail_call"]), [false, true, false]);
    assert_eq!(built.bound("").stdout.matches("tail call").count(), 1);
}
