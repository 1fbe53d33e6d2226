//! A report names the right function, size, line and cause.

use crate::common::{Folder, finish, functions, stackmon};
use serde_json::Value;
use std::process::Command;

/// The innermost frame that is not inlined.
fn get_innermost_frame(backtrace: &Value) -> &Value {
    let frames = backtrace[0]["frames"].as_array().unwrap();
    frames.iter().find(|frame| frame["inlined"] == false).unwrap()
}

#[test]
fn an_overflow_among_stack_probes_gives_the_whole_frame_and_its_line() {
    let directory = Folder::new();
    let source = directory.write(
        "probes.c",
        "__attribute__((noinline)) int fill(int size) { volatile char buffer[BYTES]; return buffer[size - 1] = buffer[0] = 0; }
         int main(int count, char **words) { return fill(count * 100000 / DIVISOR); }",
    );
    let mut programs = Vec::new();
    for flags in [
        "gcc -O0 -DBYTES=100000 -DDIVISOR=1",
        "gcc -O2 -m32 -DBYTES=100000 -DDIVISOR=1",
        "gcc -O2 -DBYTES=12500 -DDIVISOR=8",
        "gcc -O0 -DBYTES=size -DDIVISOR=1",
        "gcc -O2 -DBYTES=size -DDIVISOR=1",
        "clang -O2 -DBYTES=100000 -DDIVISOR=1",
        "clang -O0 -DBYTES=size -DDIVISOR=1",
    ] {
        let compiler = format!("{flags} -g -static -fstack-clash-protection -mno-red-zone");
        programs.push(directory.build(&flags.replace(' ', "_"), &compiler, &source));
    }
    let paths = programs.iter().map(String::as_str);
    let results = stackmon(["check", "--json", "--stack=8K"].into_iter().chain(paths)).exits(0);
    for (program, result) in programs.iter().zip(results.json_lines()) {
        let with_room = stackmon(["run", "--json", program]).exits(0).json();
        let whole_frame = get_innermost_frame(&with_room["entry"]["peak_backtrace"]);
        let mut expected_bytes = whole_frame["bytes"].as_u64().unwrap();
        if program.contains("clang_-O0") {
            // Its loop runs to a whole number of pages, and then raises rsp to the array's start.
            expected_bytes -= 100_000_u64.next_multiple_of(4096) - 100_000;
        }
        for engine in ["sim", "metal"] {
            let frame = get_innermost_frame(&result[engine]["backtrace"]);
            assert_eq!(frame["bytes"], expected_bytes, "{program} on {engine}");
            assert_eq!(frame["line"], 1, "{program} on {engine}");
        }
    }
}

#[test]
fn a_rust_program_has_one_main_and_its_own_frame_leads() {
    let directory = Folder::new();
    let source = directory.write(
        "app.rs",
        "#[inline(never)] fn fill() { std::hint::black_box(&mut [0u8; 100_000]); }
         #[inline(never)] fn crash(pointer: *const u8) -> u8 { unsafe { pointer.read_volatile() } }
         fn main() {
             fill();
             if std::env::args_os().len() > 1 { crash(std::hint::black_box(8 as *const u8)); }
         }",
    );
    let flags =
        "-g -O -Ctarget-feature=+crt-static -Crelocation-model=static -Cforce-frame-pointers";
    let program = directory.build("app", &format!("rustc {flags}"), &source);

    // Its runtime's own system calls do not keep it from testing a budget.
    let report = stackmon(["run", "--json", "--budget=1M", &program]).exits(0).json();
    assert_eq!(report["entry"]["function"], "app::main");
    let explicit = stackmon(["run", "--json", "--entry=main", &program]).exits(0).json();
    assert_eq!(explicit["entry"], report["entry"]);
    let compared = stackmon(["compare", "--json", "--flags=", &program]).exits(0).json();
    assert_eq!(compared["builds"][0]["peak_bytes"], report["entry"]["peak_bytes"]);
    let own_functions = compared["builds"][0]["functions"].as_array().unwrap();
    let own_names: Vec<_> = own_functions.iter().map(|it| &it["function"]).collect();
    assert_eq!(own_names, ["app::crash", "app::fill", "app::main"]);
    let bound = stackmon(["bound", "--json", &program]).json();
    assert_eq!(bound["entries"][0]["function"], "app::main");
    stackmon(["frames", "--at=main", &program]).exits(0).says(&["#0 app::main"]);

    // The array, the return address and rbp, and at most 16 B of spills and padding.
    let overflow = stackmon(["run", "--json", "--stack=64K", &program]).exits(1).json();
    let frame = get_innermost_frame(&overflow["backtrace"]);
    assert!((100_016..=100_032).contains(&frame["bytes"].as_u64().unwrap()), "{frame}");
    assert_eq!((&frame["file"], &frame["line"]), (&source.as_str().into(), &1.into()));
    stackmon(["frames", "--stack=64K", &program]).exits(0).says(&["part of its frame of 100,0"]);

    stackmon(["run", &program, "--", "crash"])
        .exits(1)
        .says(&["(page fault at 0x8) in app::crash, app.rs:2\n"]);
}

#[test]
fn a_coroutine_that_reaches_its_guard_page_has_overflowed() {
    let directory = Folder::new();
    let source = directory.write(
        "fiber.c",
        "#include <sys/mman.h>\n#include <ucontext.h>
        ucontext_t scheduler, fiber; char *memory;
        __attribute__((noinline)) int recurse(int depth) {
            volatile char line[200];
            line[0] = depth;
            return recurse(depth + 1) + line[0];
        }
        void start(int is_stray) { *memory = is_stray ? 1 : recurse(0); }
        int main(int count, char **words) {
            memory = mmap(0, 4096 + 32768, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            mprotect(memory, 4096, PROT_NONE);
            getcontext(&fiber);
            fiber.uc_stack = (stack_t){ .ss_sp = memory + 4096, .ss_size = 32768 };
            makecontext(&fiber, (void (*)(void))start, 1, count > 1);
            return swapcontext(&scheduler, &fiber);
        }",
    );
    // With frame pointers in `main` alone, rbp keeps pointing into the first stack.
    for flags in ["-O0", "-O0 -m32", "-O1 -fomit-frame-pointer"] {
        let program = directory.build("fiber", &format!("gcc -g -static {flags}"), &source);
        let result = stackmon(["check", "--json", &program]).exits(0).json();
        for report in [&result["sim"], &result["metal"]] {
            assert_eq!(report["outcome"], "overflow", "{flags}");
            assert_eq!(functions(&report["backtrace"]), ["recurse", "start"], "{flags}");
            let depth_bytes = report["fault"]["other_stack_bytes"].as_u64().unwrap();
            assert!(depth_bytes.abs_diff(32768) < 256, "{flags}: {depth_bytes}");
        }
        assert!(result["sim"]["peak_bytes"].as_u64() < Some(16 << 10), "{flags}");
        stackmon(["run", &program]).exits(1).says(&["its guard page", "recurse → recurse"]);
        let stray = stackmon(["run", "--json", &program, "--", "stray"]).exits(1).json();
        assert_eq!(stray["outcome"], "fault", "{flags}");
    }
}

#[test]
fn functions_of_one_name_stay_apart() {
    let directory = Folder::new();
    let source = directory.write(
        "chain.cpp",
        "struct Node { Node *next; virtual ~Node() { volatile char label[200]; label[0] = 0; delete next; } };
         int main() { Node *node = new Node; node->next = node; delete node; }",
    );
    let object = directory.build("chain.o", "g++ -c -fstack-usage", &source);
    let usage = std::fs::read_to_string(object.replace(".o", ".su")).unwrap();
    let destructors = usage.lines().filter(|line| line.contains("~Node"));
    let sizes: Vec<u64> =
        destructors.map(|line| line.split('\t').nth(1).unwrap().parse().unwrap()).collect();
    let [complete_bytes, deleting_bytes] = sizes[..] else { panic!("{usage}") };
    stackmon(["run", "--stack=64K", &source]).exits(1).says(&[
        &format!(" {complete_bytes} B  "),
        &format!(" {deleting_bytes} B  "),
        &format!("times, {} B a turn:", complete_bytes + deleting_bytes),
    ]);
}

#[test]
fn coroutines_and_deep_templates_have_short_readable_names() {
    let directory = Folder::new();
    let source = directory.write(
        "names.cpp",
        "#include <coroutine>
        struct Task { struct promise_type {
            Task get_return_object() { return {}; }
            std::suspend_never initial_suspend() { return {}; }
            std::suspend_never final_suspend() noexcept { return {}; }
            void return_void() {}
            void unhandled_exception() {}
        }; };
        template <class T> struct Box {};
        template <int N> struct Nest { using Type = Box<typename Nest<N - 1>::Type>; };
        template <> struct Nest<0> { using Type = int; };
        template <class T> void smash() { ((void **)__builtin_frame_address(0))[1] = 0; }
        Task produce(int) { smash<Nest<60>::Type>(); co_return; }
        int main() { produce(1); }",
    );
    let run = stackmon(["run", "--cflags=-std=c++20", &source]).exits(1);
    let is_readable = |line: &str| !line.contains("_Z") && line.chars().count() < 160;
    assert!(run.stderr.lines().all(is_readable), "{}", run.stderr);
    run.says(&["the return address of smash<Box<…> > was", "produce [actor]"]);
}

#[test]
fn a_frame_that_grew_at_run_time_is_not_blamed_on_its_locals() {
    let directory = Folder::new();
    for (body, is_dynamic) in [
        ("for (;;) consume(__builtin_alloca(256));", true),
        ("char buffer[count * 100000]; consume(buffer);", true),
        ("char buffer[count * 1000000000L]; consume(buffer);", true),
        ("char buffer[100000]; consume(buffer); consume(__builtin_alloca(count));", false),
        ("char buffer[1000000000]; consume(buffer);", false),
    ] {
        let text = format!(
            "__attribute__((noinline)) void consume(volatile char *buffer) {{ *buffer = 0; }}
             int main(int count, char **words) {{ {body} }}"
        );
        let source = directory.write("grows.c", text);
        for flags in ["--cflags=-O0", "--cflags=-O2 -fstack-clash-protection"] {
            let run = stackmon(["run", "--stack=64K", flags, &source]).exits(1);
            let advice = if is_dynamic { "by alloca or a variable-length" } else { "big locals" };
            run.says(&["One frame is too large: main", advice]);
        }
    }
}

#[test]
fn an_endless_recursion_is_named_though_its_callers_take_most_of_the_stack() {
    let directory = Folder::new();
    let source = directory.write(
        "nested.c",
        "int endless(int depth) { return endless(depth + 1) + 1; }
         int finite(int depth) { volatile char buffer[BYTES]; return depth ? finite(depth - 1) + *buffer : endless(0); }
         int main(void) { return finite(DEPTH); }",
    );
    for (flags, first, second) in [
        ("-DBYTES=6000 -DDEPTH=9", "recursion: endless → endless.", "finite → finite (10 iter"),
        ("-DBYTES=60000 -DDEPTH=0", "recursion: endless → endless.", "one frame of finite"),
        ("-DBYTES=63500 -DDEPTH=0", "One frame is too large: finite", "endless → endless ("),
        ("-DBYTES=592 -DDEPTH=99", "recursion: finite → finite.", "endless → endless ("),
    ] {
        stackmon(["run", "--stack=64K", "--cflags", flags, &source])
            .exits(1)
            .says(&[first, second]);
    }
}

#[test]
fn a_program_that_raises_its_stack_limit_is_pointed_to_the_stack_option() {
    let directory = Folder::new();
    let source = directory.write(
        "limit.c",
        "#include <sys/resource.h>
        int descend(int depth) { volatile char pad[1000]; *pad = 0; return depth ? descend(depth - 1) + *pad : 0; }
        int main(void) {
            struct rlimit limit;
            getrlimit(RLIMIT_STACK, &limit);
            limit.rlim_cur = limit.rlim_max < 1 << 20 ? limit.rlim_max : 1 << 20;
            return setrlimit(RLIMIT_STACK, &limit) + descend(500);
        }",
    );
    for width in ["-m64", "-m32"] {
        let program = directory.build("limit", &format!("gcc -static {width}"), &source);
        finish(Command::new("prlimit").args(["--stack=65536:", &program])).exits(0);
        let run = stackmon(["run", "--stack=64K", &program]).exits(1).says(&["--stack 1MiB."]);
        assert!(!run.stderr.contains("Endless") && !run.stderr.contains("no files"), "{run:?}");
        stackmon(["check", "--stack=1MiB", &program]).exits(0).says(&["exit 0"]);
    }
}

#[test]
fn a_peak_outside_main_is_shown_with_its_calls() {
    let directory = Folder::new();
    let source = directory.write(
        "table.cpp",
        "struct Table {
            Table() { volatile char rows[BEFORE]; rows[0] = 0; }
            ~Table() { volatile char rows[AFTER]; rows[0] = 0; }
         } table;
         int main() {}",
    );
    for (flags, function) in [
        ("-g -DBEFORE=50000 -DAFTER=1", Some("Table::Table")),
        ("-DBEFORE=50000 -DAFTER=1", Some("Table::Table")),
        ("-DBEFORE=1 -DAFTER=50000", Some("Table::~Table")),
        ("-g -DBEFORE=1 -DAFTER=1", None),
    ] {
        let program = directory.build("table", &format!("g++ -static {flags}"), &source);
        let text = stackmon(["run", &program]).exits(0).stderr;
        let path = text.split_once("which is outside main:\n").map(|(_, path)| path);
        assert_eq!(path.and_then(|path| path.split_whitespace().nth(1)), function, "{text}");
    }
}

#[test]
fn a_function_that_follows_the_last_instruction_is_in_no_backtrace() {
    let directory = Folder::new();
    for last_instructions in ["mov $60, %eax; syscall", "int3"] {
        let source = directory.write(
            "last.s",
            format!(
                ".globl _start; .type _start, @function; .type finish, @function
                 .type unused, @function
                 _start: call finish; .size _start, . - _start
                 finish: push %rax; {last_instructions}; .size finish, . - finish
                 unused: ret; .size unused, 1\n"
            ),
        );
        let result = stackmon(["check", "--json", &source]).exits(0).json();
        for engine in ["sim", "metal"] {
            assert_eq!(functions(&result[engine]["backtrace"]), ["finish", "_start"], "{engine}");
        }
    }
}

#[test]
fn a_prologue_alone_gives_the_size_of_a_probed_frame() {
    let directory = Folder::new();
    let source = directory.write(
        "probed.c",
        "void fill(char *bytes) { __asm__(\"\" :: \"r\"(bytes) : \"memory\"); }
         int probed(int index) { char bytes[100000]; fill(bytes); return bytes[index]; }
         int main(int count, char **words) { return probed(count); }",
    );
    for compiler in ["gcc -O0", "gcc -O2 -fcf-protection", "gcc -O2 -m32", "clang -O0", "clang -O2"]
    {
        let command = format!("{compiler} -static -fno-pie -fno-inline -fstack-clash-protection");
        let program = directory.build("probed", &command, &source);
        let result = stackmon(["run", "--json", "--stack=64K", &program]).exits(1).json();
        let innermost = &result["backtrace"][0]["frames"][0];
        let address =
            u64::from_str_radix(&innermost["address"].as_str().unwrap()[2..], 16).unwrap();
        let binary = stackmon_binary::Binary::parse(std::fs::read(program).unwrap()).unwrap();
        let bytes = binary.get_probed_frame_bytes(address).unwrap();
        assert!((100_000..100_064).contains(&bytes), "{compiler}: {bytes}");
        assert_eq!(innermost["bytes"], bytes, "{compiler}");
    }
}
