//! `stackmon frames`.

use crate::common::{Folder, repository_file, stackmon};
use serde_json::{Value, json};

fn frames(arguments: &[&str]) -> Value {
    stackmon(["frames", "--json"].iter().chain(arguments)).exits(0).json()
}

fn address(value: &Value) -> u64 {
    u64::from_str_radix(&value.as_str().unwrap()[2..], 16).unwrap()
}

fn slots(frame: &Value) -> &[Value] {
    frame["slots"].as_array().unwrap()
}

fn slot<'a>(frame: &'a Value, name: &str) -> &'a Value {
    slots(frame).iter().find(|slot| slot["name"] == name).unwrap_or_else(|| panic!("{frame:#}"))
}

/// What gcc 12 makes of the `add` demo at -O0, as bytes with no debug information.
#[test]
fn without_debug_information_roles_come_from_the_instructions() {
    let bytes = |hex: &str| Vec::from_iter(hex.split(' ').map(|it| format!("0x{it}"))).join(",");
    let add = bytes("55 48 89 e5 89 7d fc 89 75 f8 8b 55 fc 8b 45 f8 01 d0 5d c3");
    let main = bytes(
        "55 48 89 e5 48 83 ec 10 c7 45 fc 05 00 00 00 c7 45 f8 0a 00 00 00 8b 55 f8 8b 45 fc \
         89 d6 89 c7 e8 c7 ff ff ff 89 45 f4 b8 00 00 00 00 c9 c3",
    );
    let source = format!(
        ".globl _start, add, main\nadd: .byte {add}\nmain: .byte {main}\n\
         _start: call main\nmov %eax, %edi\nmov $60, %eax\nsyscall\n"
    );
    let folder = Folder::new();
    let compiler = "cc -static -nostdlib -Wl,-Ttext=0x500000";
    let program = folder.build("add", compiler, &folder.write("add.s", source));
    for engine in ["sim", "metal"] {
        let shot = frames(&[&program, "--at", "0x50000a", "--on", engine]);
        assert_eq!((&shot["engine"], &shot["difference"]), (&json!(engine), &Value::Null));
        let add = &shot["frames"][0];
        let told = |slot: &Value| json!([slot["role"], slot["red_zone"]]);
        let expected = json!([
            ["return-address", false],
            ["saved-frame-pointer", false],
            ["unnamed", true],
            ["unnamed", true]
        ]);
        assert_eq!(Value::from_iter(slots(add).iter().map(told)), expected);
        assert_eq!(slots(add)[0]["bytes"], "39 00 50 00 00 00 00 00");
        assert_eq!(slots(add)[3]["bytes"], "0a 00 00 00");
        assert_eq!(slots(add)[3]["writer"]["address"], "0x500007");
    }
}

#[test]
fn every_live_byte_is_in_exactly_one_slot() {
    for (case, flags, place) in [
        ("struct_values.c", "-O0", "@peak"),
        ("alloca_vla.c", "-O2", "@peak"),
        ("varargs_libm.c", "-m32", "@peak"),
        ("qsort_recursive.c", "-O1", "@peak"),
        ("strcpy_overrun.c", "-fstack-protector-all", "@end"),
        ("exception_frames.cpp", "-O0", "@peak"),
    ] {
        let source = repository_file(&format!("tests/cases/{case}"));
        let shot = frames(&[&source, "--cflags", flags, "--at", place, "--all", "--frames", "999"]);
        let inner_first = shot["frames"].as_array().unwrap().iter();
        let all = inner_first.flat_map(|frame| slots(frame).iter().rev());
        let mut all = all.chain(shot["start"].as_array().unwrap().iter().rev()).peekable();
        let mut next = address(&all.peek().unwrap()["address"]);
        let rsp = shot["registers"].get("rsp").unwrap_or(&shot["registers"]["esp"]);
        assert!(next <= address(rsp), "{case}");
        for slot in all {
            assert_eq!(address(&slot["address"]), next, "{case}: {slot}");
            next += slot["size"].as_u64().unwrap();
        }
    }
}

#[test]
fn a_place_is_a_function_a_line_or_an_arrival_on_either_engine() {
    let n = |arguments: &[&str]| {
        let shot = frames(&[&["demo:nested"], arguments].concat());
        slot(&shot["frames"][0], "n")["value"].clone()
    };
    assert_eq!(n(&["--at", "factorial"]), "3");
    assert_eq!(n(&["--at", "nested.c:7", "--hit", "2"]), "2");
    assert_eq!(n(&["--at", "factorial", "--hit", "3", "--on", "metal"]), "1");
}

#[test]
fn library_frames_are_folded_but_for_the_innermost() {
    let source = repository_file("tests/cases/qsort_recursive.c");
    let shot = frames(&[&source, "--at", "@peak", "--frames", "999"]);
    let outer = &shot["frames"].as_array().unwrap()[1..];
    assert!(outer.iter().any(|frame| frame["folded"]["kind"] == "library"), "{shot}");
    assert!(outer.iter().all(|it| it["folded"].is_object() || it["file"] == source), "{shot}");
}

#[test]
fn only_a_write_that_leaves_its_array_is_an_overrun() {
    let folder = Folder::new();
    let head = "#include <stdio.h>\n#include <string.h>\nint main(void) { volatile int n = 6;\n\
                struct { int a[3], b; char text[4]; int after; } s; char lone[4]; int many[4];\n";
    for (statement, culprit) in [
        (r#"sscanf("1 2 3 4", "%d%d%d%d", s.a, s.a + 1, s.a + 2, &s.b)"#, None),
        (r#"sscanf("abc 0", "%s%d", s.text, &s.after)"#, None),
        (r#"memcpy(&s, "abcdefghijklmnopqrstuvwx", 16 + n)"#, None),
        (r#"sscanf("abcdef", "%s", s.text)"#, Some("s.text")),
        (r#"sprintf(s.text, "%d", n * 1000)"#, Some("s.text")),
        ("memset(lone, 1, n)", Some("lone")),
        ("for (i = 0; i < 5; i++) many[i] = 1", Some("many")),
    ] {
        let source = folder.write("a.c", format!("int i;\n{head}{statement};\nreturn 0; }}"));
        let shot = frames(&[&source, "--at", "a.c:7"]);
        let found = slots(&shot["frames"][0]).iter().find_map(|slot| slot["overrun_of"].as_str());
        assert_eq!(found, culprit, "{statement}");
    }
}

#[test]
fn an_overrun_marks_the_callers_locals_that_it_reaches() {
    let directory = Folder::new();
    let head = "#include <string.h>\nint i, length; char *last;\n\
                void fill(char *to, int n) { for (i = 0; i < n; i++) to[i] = 'A'; }\n";
    // `middle` has an array that the overrun passes through, and that is longer than a page.
    let tail = "void middle(void) { char big[5000]; victim(); }\n\
                int main(void) { struct { int hit, spared; } s = {1, 2};\n\
                last = (char *)&s.hit + 3; middle(); }";
    for statement in ["memset(buffer, 'A', length)", "fill(buffer, length)"] {
        let victim = format!(
            "void victim(void) {{ char buffer[8]; length = last + 1 - buffer; {statement};\n\
             i = 0; }}\n"
        );
        let source = directory.write("a.c", [head, &victim, tail].concat());
        // At the end, the frame of `victim` no longer holds `buffer`; with -m32 it has returned.
        for options in [&["--at", "a.c:5"][..], &["--at", "@end"], &["--at", "@end", "-m32"]] {
            let shot = frames(&[&[source.as_str()], options].concat());
            let all = shot["frames"].as_array().unwrap();
            let main = all.iter().find(|frame| frame["function"] == "main").unwrap();
            assert_eq!(slot(main, "s.hit")["overrun_of"], "buffer", "{statement} {options:?}");
            assert_eq!(
                slot(main, "s.spared")["overrun_of"],
                Value::Null,
                "{statement} {options:?}"
            );
        }
    }
}

#[test]
fn an_empty_base_or_member_takes_no_bytes_from_a_cpp_object() {
    let source = "#include <memory>\n#include <tuple>\nstruct Empty {};\nstruct Base { int x; };\n\
        struct Derived : Empty, Base { int y; };\n\
        struct Holder { [[no_unique_address]] Empty tag; long count; };\n\
        int main() { int *raw = new int; std::unique_ptr<int> owner(raw);\n\
        Derived derived; derived.x = 1; derived.y = 2; Holder holder; holder.count = 3;\n\
        std::tuple<Empty, long> pair(Empty(), 4);\n\
        return 0; }";
    let directory = Folder::new();
    let source = directory.write("a.cpp", source);
    for compiler in ["gcc", "clang"] {
        let shot = frames(&[&source, "--at", "a.cpp:10", "--cc", compiler]);
        let main = &shot["frames"][0];
        let get_size_and_value =
            |name| json!([slot(main, name)["size"], slot(main, name)["value"]]);
        assert_eq!(get_size_and_value("owner"), get_size_and_value("raw"), "{compiler}");
        assert_eq!(get_size_and_value("derived.x"), json!([4, "1"]), "{compiler}");
        assert_eq!(get_size_and_value("derived.y"), json!([4, "2"]), "{compiler}");
        assert_eq!(get_size_and_value("holder.count"), json!([8, "3"]), "{compiler}");
        assert_eq!(get_size_and_value("pair"), json!([8, "4"]), "{compiler}");
    }
}

#[test]
fn a_run_that_ends_at_the_last_instruction_of_a_function_ends_in_that_function() {
    let directory = Folder::new();
    for ending in ["mov $60, %eax\nsyscall", "int3"] {
        let source =
            format!(".globl _start, quit, after\n_start: call quit\nquit: {ending}\nafter: ret\n");
        let shot = frames(&[&directory.write("a.s", source), "--at", "@end"]);
        let names = shot["frames"].as_array().unwrap().iter().map(|frame| &frame["function"]);
        assert_eq!(Vec::from_iter(names), ["quit", "_start"], "{ending}");
        assert_eq!(shot["unwound"][0], "quit", "{ending}");
    }
}

#[test]
fn a_frame_on_a_coroutines_stack_has_its_slots_and_no_history() {
    let source = "#include <ucontext.h>\nucontext_t caller, coroutine; char stack[16384];\n\
        void inner(int x) { int y = x + 1;\n swapcontext(&coroutine, &caller); }\n\
        void body(void) { inner(3); }\n\
        int main(void) { getcontext(&coroutine); coroutine.uc_stack.ss_sp = stack;\n\
        coroutine.uc_stack.ss_size = sizeof stack; makecontext(&coroutine, body, 0);\n\
        swapcontext(&caller, &coroutine); }";
    let directory = Folder::new();
    let shot = frames(&[&directory.write("a.c", source), "--at", "a.c:4"]);
    let inner = &shot["frames"][0];
    assert_eq!(
        (&slot(inner, "x")["value"], &slot(inner, "y")["value"]),
        (&json!("3"), &json!("4"))
    );
    assert_eq!(slot(inner, "return address")["written"][0], Value::Null);
    assert_eq!(slot(inner, "saved rbp")["address"], shot["registers"]["rbp"]);
    assert_eq!(shot["frames"][1]["base_register"], "top");
}

#[test]
fn what_a_finished_call_left_behind_is_not_a_value() {
    let folder = Folder::new();
    let source = "int fill(void) { int a = 7; return a; }\n\
                  int peek(void) { int b;\n return b; }\n\
                  int main(void) { fill(); return peek(); }";
    let shot = frames(&[&folder.write("stale.c", source), "--at", "stale.c:3"]);
    let b = slot(&shot["frames"][0], "b");
    assert_eq!((&b["bytes"], &b["value"]), (&json!("07 00 00 00"), &json!("not set yet")));
    assert_eq!(b["written"], json!([false, false, false, false]));
}

#[test]
fn a_write_from_before_the_trace_is_not_called_unwritten() {
    let folder = Folder::new();
    let source = "int main(void) { int early = 9;\n\
                  for (int i = 0; i < 5000000; i++) {}\n return early; }";
    let source = folder.write("long.c", source);
    let shot = frames(&[&source, "--at", "long.c:3"]);
    let early = slot(&shot["frames"][0], "early");
    assert_eq!((&early["value"], &early["written"][0]), (&json!("9"), &Value::Null));
    stackmon(["frames", &source, "--at", "long.c:3"]).says(&["last 4,000,000 instructions"]);
}

#[test]
fn a_place_that_is_never_reached_is_refused_with_the_fix() {
    for (arguments, fix) in [
        (&["--at", "absent"][..], "no function has that name"),
        (&["--at", "nested.c:900"], "no code is at or soon after"),
        (&["--at", "0x10"], "no code there"),
        (&["--at", "12"], "FUNCTION, FILE:LINE"),
        (&["--at", "abort"], "without reaching abort"),
        (&["--at", "factorial", "--hit", "4"], "3 times; lower --hit"),
    ] {
        stackmon(["frames", "demo:nested"].iter().chain(arguments)).exits(2).says(&[fix]);
    }
}
