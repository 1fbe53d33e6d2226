//! Many demos at a glance: a row for each, and one overflow in full.

use super::demo_run::DemoRun;
use crate::analysis::capture::StackCapturer;
use crate::analysis::run::Outcome;
use crate::report::run::Report;
use crate::runner::program::build_ahead;
use crate::runner::program::demos::{Demo, Variant};
use crate::runner::{Engine, Launch};
use crate::util::size::Size;
use crate::util::style::{Style, styled};
use crate::util::text::Count;
use anyhow::Result;
use std::io::Write;

/// Runs `demos` and prints a row for each. Returns whether the engines agree on all.
pub fn print_overview(
    demos: &[&'static Demo],
    capturer: &mut StackCapturer,
    json: bool,
) -> Result<bool> {
    let runs: Vec<_> = demos
        .iter()
        .flat_map(|&demo| demo.variants.iter().map(move |variant| (demo, variant)))
        .collect();
    let (mut stdout, is_compared) = (anstream::stdout(), capturer.engine != Engine::Sim);
    if !json {
        let cells = ["demo", "stack", "what happened", "depth", "peak"].map(str::to_owned);
        let header = format_row(cells, if is_compared { "metal and sim" } else { "" });
        writeln!(stdout, "{}", styled(Style::Strong, header))?;
    }

    let (mut all_agree, mut overflow) = (true, None);
    let build = |&(demo, variant): &(&Demo, &Variant)| demo.build_variant(variant);
    build_ahead(&runs, build, |&(demo, variant), program| {
        let (program, launch) = (program?, Launch::with_stack(variant.stack_bytes));
        let demo_run = DemoRun::new(capturer, &launch.task(&program))?;
        all_agree &= demo_run.difference.is_none();
        if json {
            return Ok(writeln!(stdout, "{}", demo_run.json)?);
        }
        let verdict = demo_run.verdict.unwrap_or_default();
        writeln!(
            stdout,
            "{}",
            format_row(format_cells(demo, variant, &demo_run.report), &verdict)
        )?;
        if let Some(difference) = &demo_run.difference {
            writeln!(stdout, "  {difference}")?;
        }
        if overflow.is_none() && demo_run.report.outcome == Outcome::Overflow {
            overflow = Some((demo.name, demo_run.report));
        }
        Ok(())
    })?;

    if let Some((name, report)) = overflow {
        write!(stdout, "\nThe report on `{name}`:\n\n{report}")?;
    }
    if !json {
        writeln!(
            stdout,
            "\nNext: `stackmon demo add` for the first lesson, or `stackmon run FILE.c`."
        )?;
    }
    Ok(all_agree)
}

/// Depth and peak count from `main`, so that libc's start-up does not hide the lesson.
fn format_cells(demo: &Demo, variant: &Variant, report: &Report) -> [String; 5] {
    let entry = report.entry.as_ref();
    let path = match report.outcome {
        Outcome::Overflow => Some(&report.backtrace),
        _ => entry.and_then(|entry| entry.peak_backtrace.as_ref()),
    };
    let depth = path.map(|path| Count(path.get_depth()).to_string()).unwrap_or_default();
    let peak = entry.and_then(|entry| entry.peak_bytes).map(|bytes| format!("{} B", Count(bytes)));
    let stack = Size(variant.stack_bytes).to_string();
    [demo.format_title(variant), stack, report.format_outcome(), depth, peak.unwrap_or_default()]
}

fn format_row([name, stack, outcome, depth, peak]: [String; 5], verdict: &str) -> String {
    format!("{name:24}{stack:>6}  {outcome:17}{depth:>8}{peak:>14}  {verdict}").trim_end().into()
}
