//! Inputs on which other tools have given a figure that was too low.

use super::{BUILDS, Built, strings};

#[test]
fn a_tail_jump_to_a_large_frame_is_counted() {
    for jump in ["jmp", "jz"] {
        let built = Built::assembled(
            "",
            &format!(
                "_start: call main; mov eax, 60; syscall
                 .globl main, large
                 main: xor edi, edi; {jump} large; ret
                 large: sub rsp, 1024; add rsp, 1024; ret"
            ),
        );
        built.assert_exact(1032);
        assert_eq!(strings(&built.entry("")["path"], "function"), ["main", "large"]);
    }
}

#[test]
fn a_callback_covers_its_larger_target() {
    let source = "
        APART void small(void) USE(64)
        APART void large(void) USE(2048)
        void (*volatile callback)(void) = small;
        int main(void) { callback(); if (one) callback = large; callback(); return 0; }";
    for build in BUILDS {
        Built::bare(build, source).assert_exact(2048);
    }
}

#[test]
fn a_dyn_call_covers_its_larger_target_and_a_formatted_panic_is_bounded() {
    for level in [0, 2] {
        let kernel = Built::rust("kernel.rs", level);
        let polled = kernel.entry("--entry poll_all");
        let frames = strings(&polled["frames"], "function");
        assert!(frames.iter().any(|name| name.contains("Buffered<2048>")), "{polled}");
        kernel.bound("--entry poll_all --budget 2K").exits(1);

        let proposal = kernel.accept_proposal();
        assert!(proposal.lines().count() <= 7 && !proposal.contains("[calls]"), "{proposal}");
        kernel.stackmon("run", "").exits(0).says(&["disk failed"]);
        // The proposed depths are placeholders, so there is no exact value to expect.
        kernel.get_excess(2048);
    }
}

#[test]
fn pushes_in_inline_assembly_are_counted() {
    let main = |body| format!("int main(void) {{ __asm__ volatile(\"{body}\"); return 0; }}");
    let [plain, pushing] = ["nop", "push %rax; push %rbx; pop %rbx; pop %rax"]
        .map(|body| Built::bare(BUILDS[1], &main(body)));
    assert_eq!(pushing.bytes(""), plain.bytes("") + 16);
    pushing.assert_exact(24);
}

#[test]
fn every_arm_of_a_switch_is_followed() {
    let arms = (0..8)
        .map(|arm| format!("APART int arm{arm}(void) {{ USE({}) return 0; }}", 200 + 100 * arm));
    let cases = (0..8).map(|arm| format!("case {arm}: return arm{arm}() + zero * {arm};"));
    let source = format!(
        "{} APART int pick(int n) {{ switch (n) {{ {} OTHERWISE; }} }}
         int main(void) {{ return pick(one * 7); }}",
        arms.collect::<String>(),
        cases.collect::<String>()
    );
    for build in BUILDS {
        // Without a default, as in a Rust `match`, nothing checks the index.
        for otherwise in ["default: return 1", "default: __builtin_unreachable()"] {
            let built = Built::bare(build, &source.replace("OTHERWISE", otherwise));
            built.assert_exact(900);
            let entry = built.entry("");
            let arms = strings(&entry["frames"], "function")
                .into_iter()
                .filter(|name| name.starts_with("arm"));
            assert_eq!(arms.count(), 8, "{build}");
        }
    }
}

#[test]
fn a_probe_loop_counts_as_its_whole_frame() {
    let source = "APART void large(void) USE(100000) int main(void) { large(); return 0; }";
    for build in BUILDS {
        let probed = Built::bare(&format!("{build} -fstack-clash-protection"), source);
        probed.assert_exact(100_000);
        assert_eq!(strings(&probed.entry("")["unprobed"], "function"), [""; 0], "{build}");
    }
    let unprobed = Built::bare(&format!("{} -fno-stack-clash-protection", BUILDS[1]), source);
    assert_eq!(strings(&unprobed.entry("")["unprobed"], "function"), ["large"]);
    unprobed.bound("").says(&["guard page", "large  program.c:5"]);
}

#[test]
fn a_realigned_frame_counts_the_worst_alignment() {
    let peaks = (0..8).map(|pushes| {
        let built = Built::assembled(
            "",
            &format!(
                "_start: and rsp, -64; sub rsp, {pushes} * 8; call main; mov eax, 60; syscall
                 .globl main
                 main: push rbp; mov rbp, rsp; and rsp, -64; sub rsp, 128; leave; ret"
            ),
        );
        assert_eq!(built.bytes(""), 8 + 8 + 56 + 128);
        built.peak()
    });
    assert_eq!(peaks.max(), Some(8 + 8 + 56 + 128));
}

#[test]
fn alloca_is_unknown_with_its_place_until_it_has_a_size() {
    let source = "APART void leaf(void) USE(300)
        APART void fill(int n) {
            volatile char *room = __builtin_alloca(n);
            room[0] = 1; leaf(); room[1] = 1; }
        int main(void) { fill(one * 5000); return 0; }";
    for build in BUILDS {
        for probes in ["", "-fstack-clash-protection"] {
            let built = Built::bare(&format!("{build} {probes}"), source);
            let entry = built.entry("");
            let unknown = &entry["unknown"][0];
            assert!(entry["bytes"].is_null(), "{build}");
            assert_eq!([&unknown["kind"], &unknown["function"]], ["alloca", "fill"], "{build}");
            assert_eq!(unknown["line"], 7, "{build} {probes}");
            built.bound("--budget 1G").exits(1).says(&["[alloca]\nfill = "]);
            let excess = built.with_settings("alloca.fill = 5000").get_excess(5300);
            assert_eq!(built.with_settings("alloca.fill = 5001").get_excess(5300), excess + 1);
            // Rounding the size up takes less than 32 bytes, and a probe loop one more page.
            let rounding_bytes = if probes.is_empty() { 32 } else { 2 * 32 + 4096 };
            assert!(excess < rounding_bytes, "{build} {probes}: {excess}");
        }
    }
}

#[test]
fn an_interrupt_is_added_at_the_deepest_point() {
    let source = "_start: sub SP, 100; 1: hlt; jmp 1b
        .globl timer, disk, nmi
        timer: sub SP, 200; add SP, 200; IRET
        disk: sub SP, 400; add SP, 400; IRET
        nmi: sub SP, 40; add SP, 40; IRET";
    // Up to 8 bytes of alignment, ss, rsp, flags, cs, rip and an error code; or the last four.
    for (flags, sp, iret, frame) in [("", "rsp", "iretq", 56), ("-m32", "esp", "iretd", 16)] {
        let built = Built::assembled(flags, &source.replace("SP", sp).replace("IRET", iret));
        let with = |interrupts| {
            built.with_settings(&format!("[[entry]]\nfunction = '_start'\n{interrupts}")).bytes("")
        };
        assert_eq!(with(""), 100);
        assert_eq!(with("interrupts = ['timer']"), 100 + frame + 200);
        assert_eq!(with("interrupts = ['timer', 'disk']"), 100 + 2 * frame + 600);
        assert_eq!(with("interrupts = [['timer', 'disk'], 'nmi']"), 100 + 2 * frame + 440);
        // At the top of its stack, it may have come from ring 3, which always saves ss and esp.
        assert_eq!(built.bytes("--entry nmi"), frame.max(24) + 40);
    }
}
