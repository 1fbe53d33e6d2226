//! Writes a call tree as Rust without std.

use super::call_tree::{CallTree, Construct, Function};
use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
enum RustConstruct {
    Match,
    AlignedLocal,
    TraitObject,
    Closure,
    FunctionTable,
    /// Constants with the layout of a vtable, whose functions are copied to another offset.
    VtableLookalike,
}

use RustConstruct::*;

impl Construct for RustConstruct {
    fn uses_pointers(self) -> bool {
        !matches!(self, Match | AlignedLocal)
    }
}

/// Paths are raw pointers, so that no panic machinery and no `core::fmt` is needed.
const PRELUDE: &str = r#"
#![no_std]
#![no_main]
#![allow(warnings)]
use core::hint::black_box;
use core::mem::MaybeUninit;
type Callback = fn(*const u8) -> u32;
#[repr(C)] struct Spec { id: usize, size: usize, alignment: usize, run: Callback }
#[inline(never)] fn dispatch(run: &Callback, p: *const u8) -> u32 { black_box(run)(p) ^ 1 }
#[cold] #[inline(never)] fn report() { black_box(0); }
#[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }
#[unsafe(no_mangle)] extern "C" fn rust_eh_personality() {}
#[unsafe(no_mangle)] extern "C" fn main(argc: i32, argv: *const *const u8) -> i32 {
    let mut index = 1;
    while index < argc { black_box(f0(unsafe { *argv.wrapping_add(index as usize) })); index += 1; }
    0
}
"#;

pub fn write_program(random: &mut Rng) -> (String, Vec<String>) {
    let constructs =
        [Match, Match, AlignedLocal, TraitObject, Closure, FunctionTable, VtableLookalike];
    let tree = CallTree::generate(random, &constructs);
    let functions = tree.functions.iter().map(|function| {
        let Function { index, local_bytes, construct, .. } = *function;
        let body = construct.map_or(format!("black_box({index})"), |construct| {
            let selection =
                "let c = unsafe { *p }.wrapping_sub(b'a') as usize; let p = p.wrapping_add(1);";
            format!("{selection} {}", write_construct(random, function, construct))
        });
        format!(
            "#[inline(never)] fn f{index}(p: *const u8) -> u32 {{
                let local = MaybeUninit::<[u8; {local_bytes}]>::uninit(); black_box(&local);
                {body}
            }}\n"
        )
    });
    (format!("{PRELUDE}{}", functions.collect::<String>()), tree.paths)
}

fn write_construct(
    random: &mut Rng,
    function: &Function<RustConstruct>,
    construct: RustConstruct,
) -> String {
    let mut write_match = || {
        let arms = function.join_children(|position, child| {
            let prefix = if random.u8(..3) == 0 { "report();" } else { "" };
            let suffix = if random.bool() { "^ 1" } else { "" };
            format!("{position} => {{ {prefix} f{child}(p) {suffix} }}\n")
        });
        format!("match c {{ {arms} 5 => black_box(5), 6 => black_box(6) ^ 3, _ => 0 }}")
    };
    // A `match` selects the element, since an index would bring in the panic machinery.
    let select = |format: &dyn Fn(usize) -> String| {
        let arms =
            function.join_children(|position, child| format!("{position} => {}, ", format(child)));
        format!("match c {{ {arms} _ => return 0 }}")
    };
    match construct {
        Match => write_match(),
        AlignedLocal => {
            let body = write_match();
            format!(
                "#[repr(align({}))] struct Aligned(u8); let aligned = Aligned(1); black_box(&aligned); {body}",
                random.choice([64, 256, 4096, 65536]).unwrap()
            )
        }
        TraitObject => {
            let method = random.choice(["first", "second"]).unwrap();
            format!(
                "trait Task {{
                    fn first(&self, _: *const u8) -> u32 {{ 1 }}
                    fn second(&self, _: *const u8) -> u32 {{ 2 }}
                 }}
                 {} let task: &dyn Task = {}; black_box(task).{method}(p) ^ 1",
                function.join_children(|_, child| format!(
                    "struct Task{child}; impl Task for Task{child} {{ fn {method}(&self, p: *const u8) -> u32 {{ f{child}(p) ^ 2 }} }}\n"
                )),
                select(&|child| format!("&Task{child}"))
            )
        }
        Closure => format!(
            "{} let closure: &dyn Fn() -> u32 = {}; black_box(closure)() ^ 1",
            function.join_children(|_, child| format!("let closure{child} = || f{child}(p) ^ 2; ")),
            select(&|child| format!("&closure{child}"))
        ),
        FunctionTable => format!(
            "static TABLE: [Callback; {0}] = [{1}]; if c < {0} {{ TABLE[c](p) ^ 1 }} else {{ 0 }}",
            function.children.len(),
            function.join_children(|_, child| format!("f{child}, "))
        ),
        VtableLookalike => format!(
            "let spec: &'static Spec = {}; let run = black_box(spec).run; dispatch(&run, p)",
            select(&|child| format!("&Spec {{ id: 0, size: 64, alignment: 8, run: f{child} }}"))
        ),
    }
}
