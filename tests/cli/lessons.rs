//! What each lesson must show, on both engines. The figures come from the ABI and from arithmetic.

use crate::common::{command, finish, stackmon};
use std::sync::LazyLock;

const STACK_BYTES: u64 = 64 << 10;

/// Every lesson, from one command for each engine.
static TAUGHT: LazyLock<[(&str, String); 2]> = LazyLock::new(|| {
    let names = stackmon_cli::runner::program::demos::DEMOS.iter().map(|demo| demo.name);
    let teach = |engine| stackmon(["demo", "--on", engine].into_iter().chain(names.clone()));
    ["sim", "metal"].map(|engine| (engine, teach(engine).exits(0).stdout))
});

/// One lesson on one engine, with each run of white space as one space.
struct Lesson {
    is_metal: bool,
    text: String,
}

fn lessons(name: &str) -> impl Iterator<Item = Lesson> {
    TAUGHT.iter().map(move |(engine, all)| {
        let is_it = |text: &&str| text.lines().next().unwrap().ends_with(&format!(": {name}"));
        let text = all.split("Lesson ").skip(1).find(is_it).unwrap();
        let text = Vec::from_iter(text.split_whitespace()).join(" ");
        let is_metal = *engine == "metal";
        assert_eq!(text.contains("the kernel's stack in QEMU, and the sim agrees"), is_metal);
        Lesson { is_metal, text }
    })
}

impl Lesson {
    /// Asserts that `parts` come in this order.
    #[track_caller]
    fn shows(&self, parts: &[&str]) {
        parts.iter().fold(&*self.text, |rest, part| match rest.split_once(part) {
            Some((_, rest)) => rest,
            None => panic!("no {part:?} in its place in:\n{}", self.text),
        });
    }

    /// The number that follows `lead`.
    #[track_caller]
    fn number_after(&self, lead: &str) -> u64 {
        let rest = self.text.split_once(lead).unwrap_or_else(|| panic!("{lead}: {}", self.text)).1;
        let word = rest.split(' ').next().unwrap().replace([',', '.'], "");
        word.strip_prefix("0x").map_or(word.parse(), |hex| u64::from_str_radix(hex, 16)).unwrap()
    }

    /// How many frames of `bytes` each fit below start-up code and a `main` of 16 bytes.
    fn frames_that_fit(&self, bytes: u64) -> u64 {
        (STACK_BYTES - self.number_after("start-up frames, ") - 16).div_ceil(bytes)
    }
}

#[track_caller]
fn shows(name: &str, parts: &[&str]) {
    for lesson in lessons(name) {
        lesson.shows(parts);
    }
}

#[test]
fn add() {
    #[rustfmt::skip]
    shows("add", &[
        "edi = 5 and esi = 10",
        "rbp-4 05 00 00 00 x: int 5", "rbp-8 0a 00 00 00 y: int 10", "u: int not set yet",
        "#0 add", "rbp+8", "return address", "in main line 12: call add",
        "rbp rsp →", "red zone, below rsp", "rbp-4 05 00 00 00 a: int 5", "rbp-8 0a 00 00 00 b: int 10",
        "is a leaf", "rbp-12 0f 00 00 00 u: int 15",
    ]);
}

#[test]
fn many_args() {
    #[rustfmt::skip]
    shows("many-args", &[
        "edi = 1, esi = 2, edx = 3, ecx = 4, r8d = 5, r9d = 6",
        "rbp+24 08 00 00 00 h: int 8", "rbp+16 07 00 00 00 g: int 7",
    ]);
}

#[test]
fn nested() {
    for lesson in lessons("nested") {
        // `third` saves rbp just below its return address, and each of its callers has 24 bytes.
        let rbp = lesson.number_after("linked list: rbp is ");
        let chain = format!("rbp → {rbp:#x} → {:#x} → {:#x} → ", rbp + 24, rbp + 48);
        lesson.shows(&["#3 main", "#2 first", "#1 second", "#0 third", &chain]);
        lesson.shows(&["lead to: second, first, main", "last in, first out"]);
        lesson.shows(&["#2 factorial", "n: int 3", "#1 factorial", "n: int 2", "#0", "n: int 1"]);
    }
}

#[test]
fn infinite() {
    for lesson in lessons("infinite") {
        let catcher = if lesson.is_metal { "by the double-fault handler" } else { "by the sim" };
        lesson.shows(&["each call takes 16 bytes", "stack overflow", catcher, "16 B a turn"]);
        assert_eq!(lesson.number_after("is full after "), lesson.frames_that_fit(16));
    }
}

#[test]
fn mutual() {
    for lesson in lessons("mutual") {
        lesson.shows(&["64 B a turn", "ping → pong → ping", "cannot all be inlined"]);
        assert_eq!(lesson.number_after("is full after "), lesson.frames_that_fit(32));
    }
}

#[test]
fn too_deep() {
    let sum = (100_000_u64 * 100_001 / 2).to_string();
    shows("too-deep", &["stack overflow: stack \"main\" (64 KiB)", &sum, "exit 0", "of 8 MiB"]);
}

#[test]
fn huge_local() {
    for lesson in lessons("huge-local") {
        lesson.shows(&["(16 MiB) image", "stack overflow", "#0 brightest", "#1 main"]);
        lesson.shows(&["One frame is too large: brightest", "a guard of one page would miss"]);
        let jump = lesson.number_after("It put rsp ");
        assert!(((16 << 20) - STACK_BYTES..16 << 20).contains(&jump), "{jump}");
    }
}

#[test]
fn inline() {
    for lesson in lessons("inline") {
        // `main` calls `time`, `srand`, `rand` twice, `printf` three times and `scramble` six.
        lesson.shows(&["#0 add", "calls made 14 13 7", "add leaf, 24 B inlined inlined"]);
        for (lead, grows) in [("that run drop from ", false), ("the code grows from ", true)] {
            let before = lesson.number_after(lead);
            let after = lesson.number_after(&format!("{lead}{before} to "));
            assert!(if grows { after > before } else { after < before }, "{lead}");
        }
    }
}

#[test]
fn bytes() {
    #[rustfmt::skip]
    shows("bytes", &[
        "ebp+12 00 00 01 00 height: int 65536", "ebp+8 00 02 00 00 width: int 512",
        "return address", "in main", "saved ebp", "ebp-4 08 00 00 00 count: int 8",
        "ebp-8 65 73 00 .. buffer[4..7]", "esp →", "ebp-12 66 72 61 6d buffer[0..3]", "esp+0",
    ]);
}

#[test]
fn birth() {
    for lesson in lessons("birth") {
        let start = lesson.number_after("esp → ");
        let step = |text: &str, esp: u64, ebp: Option<u64>| {
            format!("{text} {:#x} {:#x}", start - esp, ebp.map_or(0, |ebp| start - ebp))
        };
        let steps = [
            step("call main", 4, None),
            step("push ebp", 8, None),
            step("mov ebp, esp", 8, Some(8)),
            step("push 2", 12, Some(8)),
            step("push 40", 16, Some(8)),
            step("call add", 20, Some(8)),
            step("push ebp", 24, Some(8)),
            step("mov ebp, esp", 24, Some(24)),
            step("sub esp, 4", 28, Some(24)),
            "sets result to 42".to_owned(),
            step("mov esp, ebp", 24, Some(24)),
            step("pop ebp", 20, Some(8)),
            step("ret", 16, Some(8)),
            "with 42 in eax".to_owned(),
            step("add esp, 8", 8, Some(8)),
            step("ret", 0, None),
        ];
        lesson.shows(&steps.each_ref().map(String::as_str));
        lesson.shows(&["ebp = 0", "\"HOME=/\"", "argv[0]", "\"demo:birth\"", "01 00 00 00 argc 1"]);
    }
}

#[test]
fn frameless() {
    #[rustfmt::skip]
    shows("frameless", &[
        "stores 3", "stores 2", "stores 1", "the caller removes 12 bytes",
        "esp+12 03 00 00 00 c", "esp+8 02 00 00 00 b", "esp+4 01 00 00 00 a",
        "a walk from ebp finds `sum ← _start`", "knows `sum ← main ← _start`",
        "also find `sum ← main ← _start`",
    ]);
}

#[test]
fn framed() {
    #[rustfmt::skip]
    shows("framed", &[
        "saved ebp is at ebp+0 and the return address at ebp+4",
        "ebp+16 03 00 00 00 c", "ebp+12 02 00 00 00 b", "ebp+8 01 00 00 00 a",
        "`x` = 3 at ebp-8 is also esp+0", "`y` = 6 at ebp-4 is esp+4",
    ]);
}

#[test]
fn overrun() {
    #[rustfmt::skip]
    shows("overrun", &[
        "return address 0x41414141 ! overwritten", "line 9: strcpy",
        "saved ebp 0x41414141 ! overwritten", "line 9: strcpy",
        "greet returns through its overwritten return address", "No code is at 0x41414141",
        "return address 0x4141414141414141 ! overwritten", "saved rbp 0x4141414141414141 ! overwritten",
        "ret faults", "general-protection fault",
        "canary 0x41414141 ! overwritten", "SIGABRT before the `ret`", "stack smashing detected",
    ]);
}

#[test]
fn neighbour() {
    #[rustfmt::skip]
    shows("neighbour", &[
        "00 00 00 00 login.ok: int 0", "strcpy ran past login.buf into login.ok",
        "39 00 00 00 login.ok: int 57 ! overrun from login.buf", "35 36 37 38 login.buf[4..7]",
        "prints `access granted` and exits with status 0",
    ]);
}

#[test]
fn msvc_debug() {
    #[rustfmt::skip]
    shows("msvc-debug", &[
        "204 bytes (0xcc, or 0x33 dwords)",
        "ebp-4 cc cc cc cc", "ebp-8 04 00 00 00 temp: int 4", "ebp-204 cc cc cc cc ×49", "rep stosd",
        "ebp-208", "saved ebx", "ebp-212", "saved esi", "ebp-216", "saved edi",
        "eax = 7", "the caller removes 4 bytes",
    ]);
}

#[test]
fn clang_can_build_every_lesson() {
    let names = stackmon_cli::runner::program::demos::DEMOS.iter().map(|demo| demo.name);
    let said = finish(command().env("CC", "clang").args(["demo", "--on", "sim"]).args(names));
    said.exits(0).says(&["00 02 00 00  width: int"]);
}
