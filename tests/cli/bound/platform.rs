//! What Linux and the C library take from an entry's stack, against native runs.

use super::{Built, strings};
use crate::common::finish;
use std::process::Command;

/// Prints how far below the top of the alternate stack the handler got.
const SIGNAL_SOURCE: &str = "#include <signal.h>
    #include <stdio.h>
    static char stack[1 << 17], *volatile deepest;
    void on_signal(int number) { volatile char room[6000]; room[0] = 1; deepest = (char *)room; }
    void unrelated(void) USE(100)
    int main(void) {
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, 0);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, 0);
        raise(SIGUSR1);
        printf(\"%td\", stack + sizeof stack - deepest);
    }";

/// Prints how far below the top of its stack the thread got.
const THREAD_SOURCE: &str = "#include <pthread.h>
    #include <stdio.h>
    static char stack[1 << 18] __attribute__((aligned(4096))), *volatile deepest;
    __thread volatile char cache[40000];
    void *worker(void *unused) { volatile char room[30000]; room[0] = cache[one]; deepest = (char *)room; return 0; }
    void unrelated(void) USE(100)
    int main(void) {
        pthread_attr_t attributes;
        pthread_t thread;
        pthread_attr_init(&attributes);
        pthread_attr_setstack(&attributes, stack, sizeof stack);
        pthread_create(&thread, &attributes, worker, 0);
        pthread_join(thread, 0);
        printf(\"%td\", stack + sizeof stack - deepest);
    }";

#[test]
fn an_entry_that_is_a_signal_handler_starts_with_the_signal_frame() {
    for compiler in ["gcc -O2", "gcc -O2 -static", "clang -m32"] {
        let built = Built::hosted(compiler, SIGNAL_SOURCE);
        let (depth, bound) = (built.run_natively(), built.bytes("--entry on_signal"));
        assert!(depth <= bound, "{compiler}: {depth} {bound}");
        assert!(
            strings(&built.entry("--entry on_signal")["assumed"], "kind")
                .contains(&"signal-handler")
        );
        assert_eq!(built.get_path("--entry unrelated"), "unrelated");

        let plain =
            built.with_settings("[[entry]]\nfunction = 'on_signal'\nhandler = false").bytes("");
        assert!(plain < depth, "{compiler}: {plain} {depth}");
        assert_eq!(bound, plain + (12 << 10));
    }
}

#[test]
fn a_threads_budget_must_hold_its_thread_local_storage_too() {
    for compiler in ["gcc -O2", "gcc -O2 -static", "clang -m32"] {
        let built = Built::hosted(compiler, THREAD_SOURCE);
        let (depth, entry) = (built.run_natively(), built.entry("--entry worker"));
        // A static program has the C library's thread-local variables too.
        let headers =
            finish(Command::new("readelf").args(["-lW", &built.folder.join("program")])).stdout;
        let tls = headers.lines().find(|line| line.trim_start().starts_with("TLS")).unwrap();
        let tls_bytes =
            u64::from_str_radix(&tls.split_whitespace().nth(5).unwrap()[2..], 16).unwrap();
        assert_eq!(entry["thread_reserved_bytes"], tls_bytes + (5 << 10), "{compiler}");
        let needed = built.bytes("--entry worker") + tls_bytes + (5 << 10);
        assert!(depth <= needed, "{compiler}: {depth} {needed}");
        built.bound(&format!("--entry worker --budget {needed}")).exits(0);
        built
            .bound(&format!("--entry worker --budget {}", needed - 1))
            .exits(1)
            .says(&["1 B over", "thread-local"]);
        assert_eq!(built.entry("--entry unrelated")["thread_reserved_bytes"], 0);
        built
            .with_settings("[[entry]]\nfunction = 'worker'\nthread = false\nbudget = '32K'")
            .bound("")
            .exits(0);
    }
}

#[test]
fn a_handler_that_other_code_installs_can_land_on_a_thread() {
    let source = "#include <pthread.h>
        #include <signal.h>
        void on_signal(int number) USE(100)
        void *worker(void *unused) { USE(100) return 0; }
        void helper(void) USE(100)
        int main(void) { pthread_t thread; signal(SIGUSR1, on_signal); return pthread_create(&thread, 0, worker, 0); }";
    let built = Built::hosted("gcc -O2", source);
    assert_eq!(strings(&built.entry("--entry worker")["unknown"], "kind"), ["interrupt"]);
    built.bound("--entry worker").says(&["function = \"worker\"\ninterrupts = [\"on_signal\"]"]);
    // A function that starts no stack has a bound of its own, which says what it leaves out.
    assert_eq!(strings(&built.entry("--entry helper")["assumed"], "kind"), ["interrupts"]);
}
