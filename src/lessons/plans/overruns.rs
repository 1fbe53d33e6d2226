//! Writes that run past the end of a buffer.

use crate::lessons::lesson_builder::{At, LessonBuilder};
use anyhow::{Context, Result, ensure};

const COPY: At = At::Line("greet", "strcpy(");
const COPIED: At = At::Line("greet", "puts(");

pub fn overrun(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(COPY)?;
    let greet = capture.find_frame("greet")?;
    builder.add_paragraph(format!(
        "The stack grows down, but a string is copied upwards. `buffer` starts at {}, and in the \
         way of a longer string lie the saved ebp at {} and the return address at {}.",
        greet.format_offset("buffer")?,
        greet.format_offset("saved ebp")?,
        greet.format_offset("return address")?,
    ));
    builder.add_drawing(&capture);
    explain_overwrite(
        builder,
        "`strcpy` writes until it meets a terminator, and each `A` is the byte 0x41.",
    )?;
    builder.add_report();

    builder.select_variant("64-bit");
    explain_overwrite(builder, "In 64-bit code the slots are wider, and the same thing happens.")?;
    builder.add_paragraph(format!(
        "No 64-bit address may have those upper bits, so the CPU refuses the `ret` itself, with a \
         {}.",
        builder.get_report().fault.context("the `ret` did not fault")?.kind,
    ));

    builder.select_variant("protected");
    let (capture, report) = (builder.capture_stack(COPIED)?, builder.get_report());
    let canary = capture.find_frame("greet")?.find_slot("canary")?;
    builder.add_paragraph(format!(
        "With `-fstack-protector-strong` the prologue puts a canary, a secret number, between the \
         buffer and the saved registers. The overrun turns it from {:#x} into {}.",
        canary.expected.context("the canary is intact")?.0,
        canary.value,
    ));
    builder.add_drawing(&capture);
    builder.add_paragraph(format!(
        "The epilogue checks the canary, so the program aborts with {} before the `ret`. It says \
         `{}`. The damage is the same, but the bad address is never used.",
        report.signal.context("the protector did not abort")?,
        report.stderr.trim(),
    ));
    Ok(())
}

fn explain_overwrite(builder: &mut LessonBuilder, opening: &str) -> Result<()> {
    let capture = builder.capture_stack(COPIED)?;
    let slot = capture.find_frame("greet")?.find_slot("return address")?;
    builder.add_paragraph(format!(
        "{opening} The return address was {:#x}, and is now {}.",
        slot.expected.context("the return address is intact")?.0,
        slot.value,
    ));
    builder.add_drawing(&capture);
    builder.add_paragraph(
        "Nothing fails until `greet` returns, and `ret` takes those bytes for an address.",
    );
    builder.add_step_listing(At::Line("puts(", "}"), At::End)
}

pub fn neighbour(builder: &mut LessonBuilder) -> Result<()> {
    let capture = builder.capture_stack(At::Line("", "strcpy("))?;
    let check = capture.find_frame("check")?;
    builder.add_paragraph(format!(
        "The buffer starts at {}, and right above its last byte lies the flag, {}.",
        check.format_offset("login.buf")?,
        check.describe_slot("login.ok")?,
    ));
    builder.add_drawing(&capture);
    let copied = At::Line("", "strcmp(");
    builder.add_step_listing(At::Line("", "strcpy("), copied)?;
    let (capture, report) = (builder.capture_stack(copied)?, builder.get_report());
    let check = capture.find_frame("check")?;
    builder.add_paragraph(format!(
        "Eight characters fill the buffer, and the ninth lands in the flag's lowest byte, with \
         the terminator after it. The flag's bytes are now {}, which makes {}.",
        check.format_bytes("login.ok")?,
        check.describe_slot("login.ok")?,
    ));
    builder.add_drawing(&capture);
    ensure!(report.is_clean(), "it did not exit normally");
    builder.add_paragraph(format!(
        "No saved register, return address or canary was touched, so nothing notices. The program \
         prints `{}` and exits with status {}: it ends normally, and it is wrong.",
        report.stdout.trim(),
        report.exit_code.unwrap_or_default(),
    ));
    Ok(())
}
