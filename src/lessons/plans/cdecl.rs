//! Calls in 32-bit code, where every argument goes on the stack.

use crate::analysis::capture::StackCapture;
use crate::analysis::layout::Role;
use crate::lessons::lesson_builder::{At, LessonBuilder, Subject};
use crate::report::frames::Drawing;
use anyhow::{Context, Result};

/// "esp+4".
fn from_esp(capture: &StackCapture, frame: Subject, name: &str) -> Result<String> {
    Ok(format!("esp+{}", frame.find_slot(name)?.address.0 - capture.registers.rsp()))
}

/// How many bytes the caller takes off the stack with its `add esp`.
fn removed_bytes(builder: &mut LessonBuilder) -> Result<u64> {
    let before = builder.capture_stack(At::Line("main:", "add     esp"))?;
    let after = builder.capture_stack(At::Line("main:", "sub     eax"))?;
    Ok(after.registers.rsp() - before.registers.rsp())
}

pub fn bytes(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(At::Line("store:", "mov     esp, ebp"))?;
    let store = capture.find_frame("store")?;
    let spelled = |name| {
        anyhow::Ok(format!("{} is {}", store.find_slot(name)?.value, store.format_bytes(name)?))
    };
    builder.add_paragraph(format!(
        "x86 stores a number's lowest byte first, so in memory {}, {} and {}.",
        spelled("width")?,
        spelled("height")?,
        spelled("count")?,
    ));
    builder.add_drawing(&capture);
    builder.add_paragraph(format!(
        "Text is stored in reading order. The buffer holds {} and then {}: six letters, the \
         terminator, and a last byte that was never written, which keeps whatever was there before. \
         The buffer's first byte is the frame's lowest, at {}.",
        store.format_bytes("buffer[0..3]")?,
        store.format_bytes("buffer[4..7]")?,
        from_esp(&capture, store, "buffer[0..3]")?,
    ));
    builder.add_paragraph(format!(
        "Between the locals and the arguments lie the saved ebp, {}, and the return address, {}.",
        store.find_slot("saved ebp")?.value,
        store.find_slot("return address")?.value,
    ));
    Ok(())
}

pub fn birth(builder: &mut LessonBuilder) -> Result<()> {
    builder.detail.start = true;
    let capture = builder.capture_stack(At::Start)?;
    builder.add_paragraph(format!(
        "A program starts with esp pointing at argc. Above that lie the pointers of argv and of \
         the environment, and then their text. There is no frame yet, and ebp = {}, which will \
         mark the end of the chain of frames.",
        capture.registers.rbp(),
    ));
    builder.add_drawing(&capture);
    builder.detail.start = false;
    builder.add_paragraph(
        "A frame is born in three parts. The caller pushes the arguments, `call` pushes the return \
         address, and the callee's prologue saves ebp, anchors it and makes room for the locals. \
         The pointers are shown as each instruction leaves them.",
    );
    let prime = At::Line("add:", "mov     esp, ebp");
    builder.add_step_listing(At::Start, prime)?;
    let capture = builder.capture_stack(prime)?;
    builder.add_paragraph(format!(
        "The frame is complete, with {}, and the result is in eax = {}.",
        capture.find_frame("add")?.describe_slot("result")?,
        capture.read_int_register("ax"),
    ));
    builder.add_listing(Drawing::with_chain(&capture).to_styled_text());
    builder.add_paragraph(
        "The epilogue undoes the prologue, `ret` undoes the call, and the caller removes the \
         arguments. At the end esp and ebp are what they were at the start.",
    );
    builder.add_step_listing(prime, At::Line("_start:", "mov     ebx, eax"))
}

pub fn frameless(builder: &mut LessonBuilder) -> Result<()> {
    builder.add_paragraph(
        "The caller pushes the arguments from right to left, so the first ends up lowest.",
    );
    let inside = At::Line("sum:", "ret");
    builder.add_step_listing(At::Line("main:", "push    3"), At::Line("main:", "sub     eax"))?;
    let (removed, capture) = (removed_bytes(builder)?, builder.capture_stack(inside)?);
    let sum = capture.find_frame("sum")?;
    builder.add_paragraph(format!(
        "`sum` has no prologue. esp still points at the return address, so it reads {}, {} and {}. \
         Afterwards the caller removes {removed} bytes, by adding to esp.",
        sum.describe_slot("a")?,
        sum.describe_slot("b")?,
        sum.describe_slot("c")?,
    ));
    builder.add_listing(Drawing::with_chain(&capture).to_styled_text());
    let walked = capture.chain.iter().map(|link| link.returns_to.as_str());
    let called = capture.stack_layout.iter_frames().map(|frame| frame.function.as_str());
    builder.add_paragraph(format!(
        "That saves time and a register, and it breaks the chain. ebp still belongs to `main`, so \
         a walk from ebp finds {}, and misses a frame. The sim saw every call, and knows {}. The \
         unwind rules, which the `.cfi` directives of the source write, also find {}.",
        format_call_path(["sum"].into_iter().chain(walked)),
        format_call_path(called),
        format_call_path(capture.unwound.iter().map(String::as_str)),
    ));
    Ok(())
}

fn format_call_path<'a>(functions: impl Iterator<Item = &'a str>) -> String {
    format!("`{}`", Vec::from_iter(functions).join(" ← "))
}

pub fn framed(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(At::Line("sum:", "mov     esp, ebp"))?;
    let sum = capture.find_frame("sum")?;
    builder.add_paragraph(format!(
        "With a frame pointer every slot has a fixed offset, however esp moves. The saved ebp is \
         at {} and the return address at {}. Above them are {}, {} and {}.",
        sum.format_offset("saved ebp")?,
        sum.format_offset("return address")?,
        sum.describe_slot("a")?,
        sum.describe_slot("b")?,
        sum.describe_slot("c")?,
    ));
    builder.add_listing(Drawing::with_chain(&capture).to_styled_text());
    builder.add_paragraph(format!(
        "The locals lie below ebp, and can be reached from either pointer: {} is also {}, and {} \
         is {}. This time the walk from ebp finds every frame.",
        sum.describe_slot("x")?,
        from_esp(&capture, sum, "x")?,
        sum.describe_slot("y")?,
        from_esp(&capture, sum, "y")?,
    ));
    Ok(())
}

pub fn msvc_debug(builder: &mut LessonBuilder) -> Result<()> {
    let filled = builder.capture_stack(At::Line("rep stosd", "# temp"))?;
    let slots = &filled.find_frame("increase")?.0.slots;
    let fill =
        slots.iter().filter(|slot| slot.bytes == [0xcc; 4]).map(|slot| slot.size).sum::<u64>();
    let capture = builder.capture_stack(At::Line("increase:", "pop     edi"))?;
    let (increase, removed) = (capture.find_frame("increase")?, removed_bytes(builder)?);
    builder.add_paragraph(format!(
        "A debug build reserves far more than it needs. `rep stosd` fills all {fill} bytes \
         ({fill:#x}, or {:#x} dwords) with `cc`, so a variable that was never set stands out, and \
         so does a stray write. Inside the fill is {}.",
        fill / 4,
        increase.describe_slot("temp")?,
    ));
    builder.add_drawing(&capture);
    let mut saved = increase.0.slots.iter().filter(|slot| slot.role == Role::SavedRegister);
    let first = saved.next().context("`increase` has saved no register")?;
    builder.add_paragraph(format!(
        "A function that uses ebx, esi or edi must give them back unchanged, so they are saved \
         below the fill, from {} down. The result is in eax = {}, and after the return the caller \
         removes {removed} bytes.",
        increase.format_offset(&first.name)?,
        capture.read_int_register("ax"),
    ));
    Ok(())
}
