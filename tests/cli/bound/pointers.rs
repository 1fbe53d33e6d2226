//! Calls through pointers: never too few targets, and no more than the file allows.

use super::{BUILDS, Built, PRELUDE, RUSTC, strings, without_libc};

/// `huge` has its address taken, so it is a target wherever nothing narrows the choice.
const TARGETS: &str = "
    APART void small(void) USE(200)
    APART void large(void) USE(900)
    APART void huge(void) USE(9000)
    void (*volatile elsewhere)(void) = huge;
";

#[test]
fn constants_narrow_a_call() {
    for rest in [
        "APART void twice(void (*f)(void)) { f(); f(); zero; }
         APART void pass(void (*f)(void)) { twice(f); zero; }
         int main(void) { pass(small); pass(large); return 0; }",
        "int main(void) { void (*f)(void) = zero ? small : large; f(); return zero; }",
        "static void (*const table[])(void) = {small, large, small};
         int main(void) { table[one](); return zero; }",
        "static const struct { int n; void (*f)(void); } table[] = {{1, small}, {2, large}};
         int main(void) { table[one].f(); return zero; }",
        "struct ops { long n; void (*f)(void); };
         static const struct ops a = {1, small}, b = {2, large};
         APART void use(const struct ops *ops) { ops->f(); zero; }
         int main(void) { use(&a); use(&b); return 0; }",
    ] {
        for build in BUILDS {
            Built::bare(build, &format!("{TARGETS}{rest}")).assert_exact(900);
        }
    }
}

#[test]
fn a_pointer_that_can_change_is_not_taken_for_its_first_value() {
    for rest in [
        "APART void swap(void (**f)(void)) { *f = elsewhere; }
         int main(void) { void (*f)(void) = small; swap(&f); f(); return zero; }",
        "void (*table[])(void) = {small, large};
         int main(void) { table[one] = elsewhere; table[one](); return zero; }",
        "int main(void) { void (*f[2])(void) = {small, small}; f[zero] = elsewhere; f[0](); return zero; }",
        "static const struct ops { long n; void (*f)(void); } ops = {1, small};
         APART void swap(void (**f)(void)) { *f = elsewhere; }
         APART void use(const struct ops *ops) { void (*f)(void) = ops->f; swap(&f); f(); zero; }
         int main(void) { use(&ops); return 0; }",
        "static void (*const table[])(void) = {huge, small, small};
         APART void back(int *index) { *index = -1; }
         int main(void) { int index = 1; back(&index); table[index + 1](); return zero; }",
        "APART __attribute__((aligned(8))) void flagged(void) USE(12000)
         volatile unsigned long tagged;
         APART void untag(void) { elsewhere = (void *)(tagged & ~1ul); }
         int main(void) { tagged = (unsigned long)flagged + 1; untag(); elsewhere(); return zero; }",
        "APART void unnamed(void) USE(12000)
         int main(void) { void (*f)(void) = one ? unnamed : elsewhere; f(); return zero; }",
    ] {
        for build in BUILDS {
            Built::bare(build, &format!("{TARGETS}{rest}")).assert_exact(9000);
        }
    }
}

#[test]
fn a_base_with_an_offset_folded_in_is_not_taken_for_its_neighbour() {
    // `-fno-toplevel-reorder` keeps the arrays in this order, 32 bytes apart.
    for (arrays, index, op) in [
        ("OTHER; USED", "op - 4", 4),
        ("USED; OTHER", "op + 4", -4),
        ("OTHER; const long numbers[4] = {1}; USED", "op - 8", 8),
    ] {
        let source = format!(
            "{TARGETS} #define USED void (*const used[4])(void) = {{large, small}}
             #define OTHER void (*const other[4])(void) = {{small, small}}
             {arrays};
             APART void run(long op) {{ used[{index}](); zero; }}
             int main(void) {{ run(one * {op}); return 0; }}"
        );
        let built = Built::bare("gcc -O2 -static -no-pie -fno-pie -fno-toplevel-reorder", &source);
        built.assert_exact(900);
        built.bound("").says(&["an unchecked index from other"]);
    }
}

#[test]
fn a_base_that_is_folded_onto_a_jump_table_is_still_a_tail_call() {
    // The jump table has 6 entries, and the array follows it.
    let cases =
        [0, 2, 3, 4, 5].map(|case| format!("case {case}: zero ^= {case} + 8; return;")).concat();
    for offset in [4, 6] {
        let source = format!(
            "APART void small(void) USE(200) APART void large(void) USE(900)
             void (*const used[2])(void) = {{large, small}};
             APART void run(long op) {{
                 switch (one) {{ {cases} case 1: break; default: __builtin_unreachable(); }}
                 used[op - {offset}]();
             }}
             int main(void) {{ run(one * {offset}); return 0; }}"
        );
        for compiler in ["gcc", "clang"] {
            Built::bare(&format!("{compiler} -O2 -static -fno-pie"), &source).assert_exact(900);
        }
    }
}

#[test]
fn a_loop_from_the_end_of_the_destructors_reaches_them() {
    let source = "typedef void (*callback)(void);
        extern callback __fini_array_start[], __fini_array_end[];
        __attribute__((destructor)) static void last(void) USE(9000)
        int main(void) {
            callback *at = __fini_array_end;
            do (*--at)(); while (zero);
            return 0;
        }";
    Built::bare("gcc -O2 -static -fno-pie", source).assert_exact(9000);
    assert_eq!(
        Built::hosted("gcc -O2", source)
            .with_settings("assume.'_*' = 64\ncalls.'_*' = []")
            .get_path(""),
        "main last"
    );
}

#[test]
fn a_table_in_a_section_that_is_named_like_the_linkers_is_seen() {
    for section in [".goto_table", ".plt_hooks", ".dynamic_hooks", ".gnu.hooks"] {
        let source = format!(
            "APART void small(void) USE(200) APART void large(void) USE(900)
             __attribute__((section(\"{section}\"))) void (*hooks[2])(void) = {{small, large}};
             int main(void) {{ hooks[0] = hooks[one]; __asm__ volatile(\"\" ::: \"memory\"); hooks[0](); return zero; }}"
        );
        Built::bare(BUILDS[4], &source).assert_exact(900);
    }
}

#[test]
fn a_call_after_a_second_return_sees_later_writes() {
    let source = "#include <ucontext.h>
        APART void small(void) USE(200) APART void large(void) USE(9000)
        static ucontext_t context;
        int main(void) {
            void (*volatile next)(void) = small;
            getcontext(&context);
            if (!zero) { zero = 1; next = large; setcontext(&context); __builtin_unreachable(); }
            next();
            return 0;
        }";
    let built = Built::hosted("gcc -O2 -fcf-protection=none", source);
    built.with_settings("assume.'*context' = 8\ncalls.'*context' = []");
    assert_eq!(built.get_path(""), "main large");
}

#[test]
fn only_dwarf_proves_that_a_constant_is_a_rust_vtable() {
    let source = "#![no_std]
        #![no_main]
        use core::{hint::black_box, mem::MaybeUninit};
        fn reserve<const BYTES: usize>() { black_box(&MaybeUninit::<[u8; BYTES]>::uninit()); }
        trait Task { fn first(&self) { reserve::<9000>() } fn second(&self) { reserve::<200>() } }
        impl Task for u8 {}
        trait Job { fn run() { reserve::<5000>() } }
        impl Job for u8 {}
        #[repr(C)] struct Spec { id: usize, size: usize, alignment: usize, run: fn() }
        const SPEC: &Spec = &Spec { id: 0, size: 8, alignment: 8, run: <u8 as Job>::run };
        #[inline(never)] fn call_second(task: &dyn Task) { black_box(task).second(); black_box(0); }
        #[inline(never)] fn dispatch(run: &fn()) { black_box(run)(); black_box(0); }
        #[unsafe(no_mangle)] extern \"C\" fn main() {
            call_second(&1u8);
            let run = black_box(SPEC).run;
            dispatch(&run);
        }
        core::arch::global_asm!(\".globl _start; _start: call main; mov eax, 60; xor edi, edi; syscall\");
        #[unsafe(no_mangle)] extern \"C\" fn rust_eh_personality() {}
        #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }";
    let compiler = format!("{RUSTC} -Copt-level=2");
    // `first` is in another slot than the one that is called. Without DWARF, nothing proves that.
    Built::new(&format!("{compiler} -g"), "program.rs", source).assert_exact(5000);
    assert!(Built::new(&compiler, "program.rs", source).get_path("").ends_with("first"));
}

#[test]
fn a_long_table_narrows_a_call_too() {
    let source = format!(
        "{TARGETS} static void (*const table[300])(void) = {{[0 ... 200] = small, [299] = large}};
         volatile int last = 299;
         int main(void) {{ table[last](); return zero; }}"
    );
    for build in BUILDS {
        Built::bare(build, &source).assert_exact(900);
    }
}

#[test]
fn formatting_reaches_a_function_that_is_upcast_stored_or_merged() {
    for level in [0, 2] {
        let built = Built::rust("fmt.rs", level);
        super::soundness::check_run(&built.folder.join("program"), "", "");
        built.accept_proposal();
        // The three formatters are 1,000 bytes apart, so this is the path through the largest.
        assert!(built.get_excess(92_000) < 1000, "level {level}");
    }
}

#[test]
fn a_virtual_call_reaches_only_its_slot() {
    let source = format!(
        "{PRELUDE} struct Base {{ virtual void first() {{}} virtual void second() {{}} }};
         struct Other {{ virtual void zeroth() {{}} virtual void own() {{}} }};
         struct Small : Base {{ void first() USE(9000) void second() USE(200) }};
         struct Large : Other, Base {{ void second() USE(900) }};
         Small small; Large large; Base *volatile shapes[] = {{&small, &large}};
         int main() {{ shapes[one]->second(); return zero; }}"
    );
    for compiler in ["g++ -O0", "g++ -O2", "g++ -O2 -m32 -fno-rtti", "clang++ -O2"] {
        let path = Built::new(compiler, "program.cpp", &source).get_path("");
        assert!(path.contains("Large::second"), "{compiler}: {path}");
    }
    for build in BUILDS {
        let compiler = without_libc(&format!("{build} -fno-rtti -fno-exceptions"));
        Built::new(&compiler, "program.cpp", &source).assert_exact(900);
    }
}

#[test]
fn what_make_leaves_has_unknown_imports_and_gets_a_bound_from_the_proposal() {
    let source = "#include <stdio.h>
        #include <stdlib.h>
        static int order(const void *a, const void *b) { USE(5000) return 0; }
        int main(int count, char **words) { qsort(words, count, 8, order); printf(\"%d\", count); return 0; }";
    for compiler in [
        "gcc -O2",
        "gcc -m32",
        "gcc -O2 -fno-plt",
        "clang -no-pie",
        "gcc -fcf-protection -Wl,-z,now,-z,ibtplt",
    ] {
        let built = Built::new(compiler, "program.c", &format!("{PRELUDE}{source}"));
        let entry = built.entry("");
        assert_eq!(
            strings(&entry["unknown"], "setting"),
            ["assume.qsort = \"16KiB\"", "assume.printf = \"16KiB\""]
        );
        assert_eq!(strings(&entry["unknown"], "function"), ["main"; 2]);
        built.accept_proposal();
        assert!(built.bytes("") > (16 << 10) + 5000, "{compiler}");
        built.bound("").says(&["assuming that qsort takes at most 16384 bytes"]);
    }
}

#[test]
fn a_pointer_that_may_come_from_outside_is_unknown_until_its_targets_are_listed() {
    let source = format!("{TARGETS} void apply(void (*f)(void)) {{ f(); zero; }}");
    let library = Built::hosted("gcc -O2 -shared -fpic", &source);
    library.bound("").exits(2).says(&["--entry"]);
    assert_eq!(strings(&library.entry("--entry apply")["unknown"], "kind"), ["indirect-call"]);
    let listed = library.with_settings("calls.apply = ['small', 'large']").bytes("--entry apply");
    assert_eq!(listed, 16 + library.bytes("--entry large"));
}
