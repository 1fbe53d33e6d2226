//! Calls in 64-bit code, by the System V convention.

use crate::lessons::lesson_builder::{At, LessonBuilder};
use crate::report::frames::Drawing;
use crate::util::text::Count;
use anyhow::{Result, ensure};

pub fn add(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(At::Line("", "return a + b"))?;
    let (main, add) = (capture.find_frame("main")?, capture.find_frame("add")?);
    builder.add_paragraph(format!(
        "Each call gets a frame: a stretch of the stack, which grows towards lower addresses. rbp \
         anchors the frame, so `main` keeps {} and {}. It passes them in registers, edi = {} and \
         esi = {}, and `call` pushes the return address, {}.",
        main.describe_slot("x")?,
        main.describe_slot("y")?,
        capture.read_int_register("di"),
        capture.read_int_register("si"),
        add.find_slot("return address")?.value,
    ));
    builder.add_drawing(&capture);
    ensure!(add.find_slot("a")?.red_zone && add.find_slot("b")?.red_zone, "`add` has lowered rsp");
    builder.add_paragraph(format!(
        "`add` is a leaf: it calls nothing, so nothing will push over the bytes below rsp. It \
         never lowers rsp, and keeps {} and {} in that red zone. The convention promises a \
         function 128 such bytes.",
        add.describe_slot("a")?,
        add.describe_slot("b")?,
    ));
    let capture = builder.capture_stack(At::Line("", "return 0"))?;
    builder.add_paragraph(format!(
        "`ret` pops the return address and jumps to it. The frame of `add` is gone, and its \
         result came back in eax = {}, which `main` stores as {}.",
        capture.read_int_register("ax"),
        capture.find_frame("main")?.describe_slot("u")?,
    ));
    builder.add_drawing(&capture);
    Ok(())
}

pub fn many_args(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(At::Line("", "return a + b"))?;
    let sum = capture.find_frame("sum")?;
    let registers = ["edi", "esi", "edx", "ecx", "r8d", "r9d"].map(|name| {
        format!(
            "{name} = {}",
            capture.read_int_register(name.trim_start_matches('e').trim_end_matches('d'))
        )
    });
    builder.add_paragraph(format!(
        "The first six integer arguments travel in registers: {}. The caller pushes the rest, \
         last one first, so they lie above the return address: {} and {}.",
        registers.join(", "),
        sum.describe_slot("g")?,
        sum.describe_slot("h")?,
    ));
    builder.add_drawing(&capture);
    builder.add_paragraph(
        "An argument on the stack takes 8 bytes, even if it needs 4. Without optimisation `sum` \
         also copies the six from their registers into its own frame, so that each has an address.",
    );
    Ok(())
}

pub fn nested(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(At::Line("", "return value + 3"))?;
    builder.add_paragraph(format!(
        "Each function starts by pushing its caller's rbp, and points rbp at that copy. So the \
         frames form a linked list: rbp is {:#x}, where `third` saved {}, the frame pointer of \
         `second`, and so on. Above each link lies a return address. Following them is all that \
         a backtrace takes.",
        capture.registers.rbp(),
        capture.find_frame("third")?.find_slot("saved rbp")?.value,
    ));
    builder.add_listing(Drawing::with_chain(&capture).to_styled_text());
    let deepest = builder.capture_stack(At::Line("", "return 1;"))?;
    let values = deepest.stack_layout.iter_frames().filter_map(|frame| frame.variables.first());
    let values = values.filter(|it| it.name == "n").map(|it| format!("`n` = {}", it.value));
    builder.add_paragraph(format!(
        "Frames are last in, first out. Those three have returned, innermost first, and \
         `factorial` now uses the same addresses. A recursion has one frame for each call that \
         has not returned, each with its own variable: {}.",
        Vec::from_iter(values).join(", "),
    ));
    builder.add_drawing(&deepest);
    builder
        .add_paragraph("The frame that was made last, with the smallest `n`, is the first to go.");
    Ok(())
}

pub fn inline(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(At::Line("", "return a + b"))?;
    builder.add_paragraph(
        "At -O0, adding two numbers takes a call and a whole frame. The numbers come from `rand`, \
         so that the compiler cannot work the sum out by itself.",
    );
    builder.add_drawing(&capture);
    let comparison = builder.compare_variants()?;
    let [plain, inlined, forced] = [0, 1, 2].map(|index| &comparison.builds[index]);
    ensure!(inlined.inlined.iter().any(|call| call.function == "add"), "`add` was not inlined");
    builder.add_comparison(&comparison);
    builder.add_paragraph(format!(
        "At -O1 the compiler pastes the body of `add` into `main`. Its frame vanishes, and the \
         calls drop from {} to {}. With the rest of what -O1 does, the instructions that run drop \
         from {} to {}.",
        plain.own.calls,
        inlined.own.calls,
        Count(plain.own.instructions),
        Count(inlined.own.instructions),
    ));
    builder.add_paragraph(format!(
        "Inlining has a price. Forcing the larger `scramble` into all {} of its call sites \
         leaves {} calls, and the code grows from {} to {} bytes.",
        forced.inlined.iter().filter(|call| call.function == "scramble").count(),
        forced.own.calls,
        Count(inlined.own.code_bytes),
        Count(forced.own.code_bytes),
    ));
    Ok(())
}
