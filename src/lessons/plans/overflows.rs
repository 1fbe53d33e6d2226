//! The ways in which a stack runs out.

use crate::analysis::capture::StackCapture;
use crate::analysis::layout::Part;
use crate::lessons::lesson_builder::{At, LessonBuilder};
use crate::runner::Engine;
use crate::util::size::Size;
use crate::util::text::Count;
use anyhow::{Context, Result, ensure};
use stackmon_process::Layout;

/// The size of the outermost frame of `function`, which the overflow has not cut short.
fn whole_frame_bytes(capture: &StackCapture, function: &str) -> Result<u64> {
    let outermost =
        capture.stack_layout.iter_frames().filter(|frame| frame.function == function).last();
    outermost.map(|frame| frame.bytes).with_context(|| format!("`{function}` has no frame"))
}

/// How many frames lie below that of `main`.
fn frames_below_main(capture: &StackCapture) -> Result<u64> {
    let number = capture.stack_layout.parts.iter().find_map(|part| match part {
        Part::Frame(number, frame) if frame.function == "main" => Some(*number),
        _ => None,
    });
    number.context("`main` has no frame")
}

pub fn infinite(builder: &mut LessonBuilder) -> Result<()> {
    let (capture, report) = (builder.capture_stack(At::End)?, builder.get_report());
    builder.add_paragraph(format!(
        "`a` has no arguments and no locals, and still each call takes {} bytes: the return \
         address and the saved rbp. No call returns, so the stack of {} is full after {} of them.",
        whole_frame_bytes(&capture, "a")?,
        Size(report.stack_bytes),
        Count(frames_below_main(&capture)?),
    ));
    builder.add_drawing(&capture);
    builder.add_paragraph(
        "Below the stack lies a guard that is not mapped, so the next push raises a page fault. \
         To enter its handler the CPU must push again, onto the same full stack. That is a double \
         fault, which a kernel survives only if its handler has a stack of its own.",
    );
    if capture.engine == Engine::Sim {
        builder.add_paragraph("The sim has no handlers, so it stops at the first fault.");
    }
    builder.add_report();
    Ok(())
}

pub fn mutual(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(At::End)?;
    builder.add_paragraph(format!(
        "A recursion can hide in a cycle of calls. One turn of this one is two frames, `ping` and \
         `pong`, and takes {} bytes. The stack is full after {} frames.",
        whole_frame_bytes(&capture, "ping")? + whole_frame_bytes(&capture, "pong")?,
        Count(frames_below_main(&capture)?),
    ));
    builder.add_report();
    builder.add_paragraph(
        "Such calls cannot all be inlined. Paste `pong` into `ping`, and `ping` calls itself; \
         paste that in, and the copy holds the same call again. The pasting would never end, so \
         every cycle keeps a real call and a frame, unless the compiler can turn it into a loop.",
    );
    Ok(())
}

pub fn too_deep(builder: &mut LessonBuilder) -> Result<()> {
    let (capture, small) = (builder.capture_stack(At::End)?, builder.get_report());
    builder.add_paragraph(format!(
        "This recursion ends, but only after one frame of {} bytes for each number. A stack of {} \
         overflows at frame {}.",
        whole_frame_bytes(&capture, "sum_to")?,
        Size(small.stack_bytes),
        Count(frames_below_main(&capture)?),
    ));
    builder.add_report();
    builder.select_variant("large stack");
    let large = builder.get_report();
    ensure!(large.is_clean(), "it did not finish on the large stack");
    builder.add_paragraph(format!(
        "On a stack of {} the same program finishes, and prints {}. The cure is a larger stack, \
         or a loop, which needs only one frame.",
        Size(large.stack_bytes),
        large.stdout.trim(),
    ));
    builder.add_report();
    Ok(())
}

pub fn huge_local(builder: &mut LessonBuilder) -> Result<()> {
    let (capture, report) = (builder.capture_stack(At::End)?, builder.get_report());
    let end = Layout::new(report.stack_bytes)?.stack_low;
    builder.add_paragraph(format!(
        "No recursion is needed. One subtraction from rsp makes room for all the locals, and the \
         frame of `brightest` takes {} bytes of a stack of {}.",
        Count(capture.find_frame("brightest")?.0.bytes),
        Size(report.stack_bytes),
    ));
    builder.add_drawing(&capture);
    builder.add_paragraph(format!(
        "The subtraction touches no memory, so it cannot fault. It put rsp {} bytes past the \
         stack's end, far beyond a guard of one page, where the first store could have hit other \
         data unnoticed. It faults here because this guard is much wider. Compilers can touch each \
         page on the way down, with `-fstack-clash-protection`. The cure is to make the array \
         static, or to allocate it.",
        Count(end.saturating_sub(capture.registers.rsp())),
    ));
    builder.add_report();
    Ok(())
}
