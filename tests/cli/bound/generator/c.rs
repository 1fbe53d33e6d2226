//! Writes a call tree as C or C++.

use super::call_tree::{CallTree, Construct, Function};
use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CConstruct {
    Branches,
    Switch,
    ComputedGoto,
    ConstantTable,
    WritableTable,
    ReverseLoop,
    LinkerSet,
    Callback,
    CallbackInStruct,
    Setjmp,
    BuiltinSetjmp,
    AlignedLocal,
    VirtualCall,
    MemberPointer,
    ConstructorSwitch,
    CatchHandler,
    Cleanup,
    ThrownDestructor,
}

use CConstruct::*;

pub const C_CONSTRUCTS: &[CConstruct] = &[
    Branches,
    Switch,
    Switch,
    ComputedGoto,
    ComputedGoto,
    ConstantTable,
    ConstantTable,
    WritableTable,
    ReverseLoop,
    LinkerSet,
    Callback,
    CallbackInStruct,
    Setjmp,
    BuiltinSetjmp,
    AlignedLocal,
];

pub const CPP_CONSTRUCTS: &[CConstruct] = &[
    Branches,
    Switch,
    ComputedGoto,
    ConstantTable,
    Callback,
    AlignedLocal,
    VirtualCall,
    VirtualCall,
    MemberPointer,
    ConstructorSwitch,
];

/// These need the C++ runtime.
pub const EXCEPTION_CONSTRUCTS: &[CConstruct] =
    &[Switch, VirtualCall, CatchHandler, CatchHandler, Cleanup, Cleanup, ThrownDestructor];

impl Construct for CConstruct {
    fn uses_pointers(self) -> bool {
        !matches!(
            self,
            Branches | Switch | AlignedLocal | ConstructorSwitch | CatchHandler | Cleanup
        )
    }
}

/// `save_context` returns twice, though its name does not say so. The `assumed_` functions are for
/// the `[assume]` table.
const PRELUDE: &str = r#"
#define NOINLINE __attribute__((noinline))
#define COLD __attribute__((noinline, cold))
#define TOUCH(array) { array[0] = 1; __asm__ volatile("" :: "r"(array) : "memory"); }
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))
#ifdef __cplusplus
#define EXTERN_C extern "C"
#else
#define EXTERN_C
#endif
typedef int (*callback)(const char *);
struct request { long id; callback run; };
static volatile int sink, one = 1;
static char *volatile other_buffers[2];
static COLD void report(int code) { sink = code; }
static NOINLINE int apply(callback f, const char *p) { return f(p) + 1; }
EXTERN_C __attribute__((noinline, weak)) int assumed_apply(callback f, const char *p) { return f(p) + 1; }
EXTERN_C __attribute__((noinline, weak)) int assumed_submit(struct request *r, const char *p) { return r->run(p) + 1; }
EXTERN_C __attribute__((returns_twice)) int save_context(void **);
EXTERN_C __attribute__((noreturn)) void restore_context(void **);
"#;

pub fn write_program(random: &mut Rng, constructs: &[CConstruct]) -> (String, Vec<String>) {
    let tree = CallTree::generate(random, constructs);
    let functions = tree.functions.iter().map(|function| write_function(random, function));
    let source = format!(
        "{PRELUDE}{}\n__attribute__((used)) int main(int argc, char **argv) {{
            for (int i = 1; i < argc; i++) sink = f0(argv[i]);
            return 0;
        }}\n",
        functions.collect::<String>()
    );
    (source, tree.paths)
}

/// Declarations at file scope, and the body of a function that uses them.
#[derive(Default)]
struct Fragment {
    declarations: String,
    body: String,
}

fn write_function(random: &mut Rng, function: &Function<CConstruct>) -> String {
    let Function { index, local_bytes, .. } = *function;
    let Some(construct) = function.construct else {
        return format!(
            "static NOINLINE int f{index}(const char *p) {{ {} return sink + {index}; }}\n",
            write_leaf(random, local_bytes)
        );
    };
    let Fragment { declarations, body } = write_construct(random, function, construct);
    let local = match local_bytes {
        0 => String::new(),
        bytes => format!("volatile char local[{bytes}]; TOUCH(local)"),
    };
    let attribute = if random.u8(..6) == 0 { "" } else { "NOINLINE" };
    format!(
        "{declarations}\nstatic {attribute} int f{index}(const char *p) {{ /* {construct:?} */
            {local} long c = *p - 'a'; int result = 0;
            {body}
            return result;
        }}\n"
    )
}

fn write_leaf(random: &mut Rng, bytes: u32) -> String {
    let small = bytes % 100 + 8;
    match random.u8(..10) {
        0 => format!(
            "char *q, b[{small}]; if (one) q = b; else q = other_buffers[sink & 1]; *(volatile char *)q = 1;"
        ),
        1 => format!("char b[{small}], *q = b, **r = &q; *(volatile char *)*r = 1;"),
        2 => format!(
            "volatile char b[{small}], *q = b + {small}; for (int n = one * {small}; n--;) *--q = 1;"
        ),
        3 => format!("volatile char *b = (char *)__builtin_alloca({}); TOUCH(b)", bytes % 2000 + 1),
        4 => write_aligned_local(random, bytes),
        _ => format!("volatile char b[{bytes}]; TOUCH(b)"),
    }
}

fn write_aligned_local(random: &mut Rng, bytes: u32) -> String {
    let alignment = random.choice([32, 64, 128, 256, 4096, 65536]).unwrap();
    format!("volatile char aligned[{bytes}] __attribute__((aligned({alignment}))); TOUCH(aligned)")
}

/// A statement that calls `child`: perhaps on a cold path, and perhaps as a tail call.
fn write_call(random: &mut Rng, child: usize) -> String {
    let prefix = if random.u8(..3) == 0 { format!("report({child}); ") } else { String::new() };
    match random.u8(..3) {
        0 => format!("{{ {prefix}return f{child}(p + 1); }}"),
        _ => format!("{{ {prefix}result = f{child}(p + 1) + {child}; }}"),
    }
}

fn write_switch(random: &mut Rng, function: &Function<CConstruct>) -> String {
    let mut arms = function.join_children(|position, child| {
        format!("case {position}: {} break;\n", write_call(random, child))
    });
    // Compilers only build a jump table for five cases or more.
    for case in function.children.len()..random.usize(6..9) {
        arms += &format!("case {case}: sink ^= {case}; result = sink * {case}; break;\n");
    }
    let selector = random.choice(["c", "(unsigned char)c", "c & 15", "(int)c"]).unwrap();
    let default =
        ["", "default: __builtin_unreachable();", "default: report(0); __builtin_trap();"];
    format!("switch ({selector}) {{ {arms} {} }}", random.choice(default).unwrap())
}

fn write_computed_goto(random: &mut Rng, function: &Function<CConstruct>) -> String {
    let labels = function.join_children(|position, _| format!("&&label{position}, "));
    let jump = match random.u8(..5) {
        0 => format!("static void *const labels[] = {{{labels}}}; goto *labels[c];"),
        1 => format!("static void *volatile labels[] = {{{labels}}}; goto *labels[c];"),
        2 => format!("void *volatile labels[] = {{{labels}}}; goto *labels[c];"),
        3 => format!(
            "static void *const labels[] = {{{labels}}}; void *volatile next = labels[c]; goto *next;"
        ),
        _ => {
            let tests = function.join_children(|position, _| {
                format!("if (c == {position}) next = &&label{position}; ")
            });
            format!("void *next = 0; {tests} OPAQUE(next); goto *next;")
        }
    };
    let arms = function.join_children(|position, child| {
        format!("label{position}: {} goto done;\n", write_call(random, child))
    });
    format!("{{ {jump} }} {arms} done:;")
}

fn write_constant_table(random: &mut Rng, function: &Function<CConstruct>) -> Fragment {
    let (index, count) = (function.index, function.children.len());
    let entries = function.join_children(|_, child| format!("f{child}, "));
    // The compiler folds the bias into the base address, which then lies in or past a neighbour.
    let bias = random.choice([0, 2, 4, 8, -2, -4, -8, 97]).unwrap();
    let neighbour = |name: &str, length: usize| {
        format!(
            "static NOINLINE int {name}_entry{index}(const char *p) {{ return sink - {index}; }}
             __attribute__((used)) static const callback {name}{index}[] = {{{}}};\n",
            format!("{name}_entry{index}, ").repeat(length)
        )
    };
    let (table, call) = match random.u8(..5) {
        0 => (
            format!(
                "static const struct request table{index}[] = {{{}}};",
                function.join_children(|position, child| format!("{{{position}, f{child}}}, "))
            ),
            format!("result = table{index}[c - {bias}].run(p + 1) + 1;"),
        ),
        1 => (
            format!("static const callback table{index}[] = {{{entries}}};"),
            format!(
                "if ((unsigned long)(c - {bias}) < {count}) return table{index}[c - {bias}](p + 1);"
            ),
        ),
        // Here the base may land on the jump table of the `switch`.
        2 => (
            format!("static const callback table{index}[] = {{{entries}}};"),
            format!(
                "switch (one) {{ case 1: break; {} default: __builtin_unreachable(); }}
                 return table{index}[c - {bias}](p + 1);",
                [0, 2, 3, 4, 5]
                    .map(|case| format!("case {case}: return sink * {case} - 1;"))
                    .concat()
            ),
        ),
        _ => (
            format!("static const callback table{index}[] = {{{entries}}};"),
            format!("result = table{index}[c - {bias}](p + 1) + 1;"),
        ),
    };
    Fragment {
        declarations: [neighbour("before", random.usize(2..5)), table, neighbour("after", 4)]
            .concat(),
        body: format!("c += {bias}; OPAQUE(c); {call}"),
    }
}

fn write_construct(
    random: &mut Rng,
    function: &Function<CConstruct>,
    construct: CConstruct,
) -> Fragment {
    let (index, count) = (function.index, function.children.len());
    let entries = function.join_children(|_, child| format!("f{child}, "));
    let choice = function.join_children(|position, child| match position + 1 < count {
        true => format!("c == {position} ? f{child} : "),
        false => format!("f{child}"),
    });
    let direct_call = function
        .join_children(|position, child| format!("if (c == {position}) sink = f{child}(p + 1);\n"));
    let from_body = |body: String| Fragment { body, ..Fragment::default() };
    let first = function.children[0];
    match construct {
        Branches => from_body(function.join_children(|position, child| {
            format!("if (c == {position}) {}\n", write_call(random, child))
        })),
        Switch => from_body(write_switch(random, function)),
        ComputedGoto => from_body(write_computed_goto(random, function)),
        AlignedLocal => from_body(write_aligned_local(random, 100) + &direct_call),
        ConstantTable => write_constant_table(random, function),
        WritableTable => Fragment {
            declarations: format!("callback table{index}[{count}] = {{f{first}}};"),
            body: function
                .join_children(|position, child| format!("table{index}[{position}] = f{child}; "))
                + &format!("sink++; OPAQUE(c); result = table{index}[c](p + 1) + 1;"),
        },
        ReverseLoop => Fragment {
            declarations: format!("static const callback table{index}[] = {{{entries}}};"),
            body: format!(
                "for (const callback *at = table{index} + {count}; at != table{index};)
                    if (--at - table{index} == c * one) result += (*at)(p + 1);"
            ),
        },
        LinkerSet => {
            // The names begin like those of sections that the linker makes.
            let prefix = random.choice(["set", "got_set", "plt_set"]).unwrap();
            Fragment {
                declarations: function.join_children(|position, child| {
                    format!(
                        "__attribute__((used, section(\"{prefix}{index}\"), aligned(sizeof(long))))
                         static const struct request member{child} = {{{position}, f{child}}};\n"
                    )
                }) + &format!(
                    "extern const struct request __start_{prefix}{index}[], __stop_{prefix}{index}[];"
                ),
                body: format!(
                    "for (const struct request *at = __stop_{prefix}{index}; at != __start_{prefix}{index};)
                        if ((--at)->id == c) result += at->run(p + 1);"
                ),
            }
        }
        Callback => {
            let caller = random.choice(["apply", "assumed_apply"]).unwrap();
            from_body(format!("result = {caller}({choice}, p + 1) + 1;"))
        }
        CallbackInStruct => from_body(format!(
            "struct request request = {{c, {choice}}}; result = assumed_submit(&request, p + 1) + 1;"
        )),
        Setjmp => from_body(format!(
            "static void *context[8]; callback volatile next = f{first};
             if (!save_context(context)) {{ next = {choice}; restore_context(context); }}
             result = next(p + 1) + 1;"
        )),
        BuiltinSetjmp => Fragment {
            declarations: format!(
                "static void *context{index}[5];
                 static NOINLINE void jump{index}(void) {{ __builtin_longjmp(context{index}, 1); }}"
            ),
            body: format!(
                "callback volatile next = f{first}; const char *volatile rest = p + 1;
                 if (!__builtin_setjmp(context{index})) {{ next = {choice}; jump{index}(); }}
                 result = next(rest) + 1;"
            ),
        },
        VirtualCall => {
            let method = random.choice(["first", "second"]).unwrap();
            let classes = function.join_children(|_, child| {
                let bases = random.choice(["", "Other{index}, "]).unwrap();
                format!(
                    "struct Derived{child} : {}Base{index} {{ int {method}(const char *p) {{ return f{child}(p) + 1; }} }};\n",
                    bases.replace("{index}", &index.to_string())
                )
            });
            Fragment {
                declarations: format!(
                    "struct Base{index} {{
                        virtual int first(const char *) {{ return 1; }}
                        virtual int second(const char *) {{ return 2; }}
                     }};
                     struct Other{index} {{ virtual int other() {{ return 3; }} }};\n{classes}"
                ),
                body: format!(
                    "{} Base{index} *volatile objects[] = {{{}}}; result = objects[c]->{method}(p + 1) + 1;",
                    function.join_children(|_, child| format!("Derived{child} object{child}; ")),
                    function.join_children(|_, child| format!("&object{child}, "))
                ),
            }
        }
        MemberPointer => Fragment {
            declarations: format!(
                "struct Class{index} {{ {} }};",
                function.join_children(|_, child| {
                    let keyword = if random.bool() { "virtual" } else { "" };
                    format!("{keyword} int method{child}(const char *p) {{ return f{child}(p) + 1; }}\n")
                })
            ),
            body: format!(
                "static int (Class{index}::*const members[])(const char *) = {{{}}};
                 Class{index} object, *pointer = &object; OPAQUE(pointer);
                 result = (pointer->*members[c])(p + 1) + 1;",
                function.join_children(|_, child| format!("&Class{index}::method{child}, "))
            ),
        },
        ConstructorSwitch => Fragment {
            declarations: format!(
                "struct Widget{index} {{ int value; NOINLINE Widget{index}(const char *p, long c); }};
                 Widget{index}::Widget{index}(const char *p, long c) {{ int result = 0; {} value = result; }}",
                write_switch(random, function).replace("return ", "result = ")
            ),
            body: format!("result = Widget{index}(p, c).value;"),
        },
        CatchHandler => Fragment {
            declarations: format!(
                "static NOINLINE void throw{index}(long c) {{ if (one) throw c; }}"
            ),
            body: format!(
                "try {{ throw{index}(c); }} catch (int) {{ report(1); }} catch (long c) {{ {} }}",
                write_switch(random, function)
            ),
        },
        Cleanup | ThrownDestructor => Fragment {
            declarations: format!(
                "struct Guard{index} {{ const char *p; long c; ~Guard{index}() {{ {direct_call} }} }};
                 static NOINLINE void throw{index}(const char *p, long c) {{ {} }}",
                match construct {
                    Cleanup => format!("Guard{index} guard{{p, c}}; if (one) throw 1; guard.c = -1;"),
                    _ => format!("throw Guard{index}{{p, c}};"),
                }
            ),
            body: format!("try {{ throw{index}(p, c); }} catch (...) {{ result = 1; }}"),
        },
    }
}
