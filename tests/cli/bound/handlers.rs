//! Signals and interrupts, which land on a stack without a call.

use super::{BUILDS, Built, strings};

/// Prints how far below `main` the handler got, as Linux itself delivers the signal.
const SIGNALLED: &str = "#include <signal.h>
    #include <stdio.h>
    static char *volatile deepest;
    static void on_signal(int number) { volatile char room[20000]; deepest = (char *)room; }
    int main(void) {
        INSTALL;
        raise(SIGUSR1);
        printf(\"%td\", (char *)__builtin_frame_address(0) - deepest);
    }";

#[test]
fn a_signal_handler_is_unknown_until_it_is_listed_and_then_covers_a_native_run() {
    for (compiler, install) in [
        ("gcc -O2", "signal(SIGUSR1, on_signal)"),
        ("gcc -m32", "sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, 0)"),
    ] {
        let built = Built::hosted(compiler, &SIGNALLED.replace("INSTALL", install));
        let costs = "[assume]\n'sig*' = 256\nraise = 256\nprintf = 256\n";
        assert_eq!(
            strings(&built.with_settings(costs).entry("")["unknown"], "kind"),
            ["interrupt"]
        );

        let proposal = built.accept_proposal();
        assert!(proposal.contains("interrupts = [\"on_signal\"]"), "{proposal}");
        let bound = built.with_settings(&format!("{costs}{proposal}")).bytes("");
        let depth = built.run_natively();
        assert!(20_000 < depth && depth < bound, "{compiler}: {depth} {bound}");
        built.bound("").says(&["(signal frame)", "to deliver a signal"]);

        let none = format!("{costs}[[entry]]\nfunction = 'main'\ninterrupts = []");
        assert!(built.with_settings(&none).bytes("") < 1000);
    }
}

#[test]
fn an_ignored_signal_and_a_namesake_need_no_handler() {
    let ignoring = Built::hosted("gcc -O2", &SIGNALLED.replace("INSTALL", "signal(13, SIG_IGN)"));
    assert!(
        ignoring.with_settings("assume = { signal = 8, raise = 8, printf = 8 }").bytes("") < 100
    );

    let semaphore = "APART void signal(volatile int *count, int more) { USE(300) *count += more; }
        int main(void) { signal(&one, one); return 0; }";
    Built::bare(BUILDS[0], semaphore).assert_exact(300);
}

#[test]
fn a_system_call_that_installs_a_handler_is_seen() {
    let built = Built::assembled("", "_start: mov eax, 13; syscall; mov eax, 60; syscall");
    assert_eq!(strings(&built.entry("")["unknown"], "kind"), ["interrupt"]);
    built.accept_proposal();
    built.bound("").exits(2).says(&["no function matches `HANDLER`"]);
}

#[test]
fn code_that_lets_interrupts_in_is_offered_its_handlers() {
    for enable in ["sti", "int 0x21"] {
        let built = Built::assembled(
            "",
            &format!(
                "_start: sub rsp, 100; {enable}; 1: hlt; jmp 1b
                 .globl timer, disk, other
                 timer: sub rsp, 200; add rsp, 200; iretq
                 disk: sub rsp, 400; add rsp, 400; iretq
                 other: ret
                 .data; .quad timer, disk, other"
            ),
        );
        built.bound("--budget 1G").exits(1).says(&["_start lets interrupts in"]);
        assert!(built.accept_proposal().contains("interrupts = [[\"disk\", \"timer\"]]"));
        assert_eq!(built.bytes(""), 100 + 56 + 400);
    }
}
