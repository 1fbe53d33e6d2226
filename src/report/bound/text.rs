//! The report in words: the answer, what it rests on, the path, and what to do.

use super::Report;
use crate::analysis::bound::{Change, CheckedBound};
use crate::backtrace::short_name;
use crate::util::size::Size;
use crate::util::style::{Style, styled};
use crate::util::text::{Count, Plain};
use stackmon_bound::{Bound, Location, Recursion, Setting};
use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter, Result};

/// How many of a long list are shown. The JSON has the rest.
const SHOWN: usize = 8;
const SHOWN_FRAMES: usize = 40;
const SHOWN_SETTINGS: usize = 200;
const MAX_NAME_COLUMNS: usize = 48;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for (index, entry) in self.entries.iter().enumerate() {
            f.write_str(if index > 0 { "\n" } else { "" })?;
            let bound = &entry.bound;
            answer(f, entry)?;
            write_remarks(f, entry, self.settings.as_deref())?;
            assumptions(f, bound)?;
            unknowns(f, bound)?;
            section(f, "Recursion", &bound.recursion, 0, |one| {
                recursion(one, Size(self.stack_bytes))
            })?;
            path(f, bound)?;
            let largest =
                &bound.frames[..if bound.frames.len() > 1 { bound.frames.len().min(5) } else { 0 }];
            section(f, "Largest frames", largest, 0, |frame| {
                format!("{:>11}  {}", Size(frame.bytes), short_name(&frame.function))
            })?;
            let title = "Frames that can jump over a 4 KiB guard page (-fstack-clash-protection probes them)";
            section(f, title, &bound.unprobed, 0, |one| {
                let size = one.bytes.map_or("any size".to_owned(), |bytes| Size(bytes).to_string());
                format!(
                    "{size:>11}  {}  {}",
                    short_name(&one.location.function),
                    place(&one.location)
                )
            })?;
            entry.baseline.as_ref().map_or(Ok(()), |change| growth(f, change, bound))?;
        }
        let proposed = self.entries.iter().flat_map(|entry| &entry.bound.proposed).collect();
        proposals(f, &proposed, self.settings.as_deref().unwrap_or("stackmon.toml"))
    }
}

fn answer(f: &mut Formatter, CheckedBound { bound, budget, .. }: &CheckedBound) -> Result {
    let name = match &bound.function[..] {
        Bound::START_AND_EXIT => "the code that runs before and after main".to_owned(),
        name => Plain(name).to_string(),
    };
    let Some(bytes) = bound.bytes else {
        let (label, least) = (styled(Style::Bad, "no bound:"), Size(bound.at_least_bytes));
        write!(
            f,
            "{label} {name} needs {least} of stack for what is known, and more for what is not"
        )?;
        budget.iter().try_for_each(|budget| {
            write!(f, ", so it fails its budget of {}", Size(budget.bytes))
        })?;
        return writeln!(f);
    };
    let mut needs = format!("{name} needs at most {} of stack", Size(bytes));
    if bound.thread_reserved_bytes > 0 {
        needs += &format!(" and its thread {} more", Size(bound.thread_reserved_bytes));
    }
    let Some(budget) = budget else { return writeln!(f, "{}", styled(Style::Strong, needs)) };
    let (label, side) = match budget.within {
        true => (styled(Style::Good, "within budget:"), "under"),
        false => (styled(Style::Bad, "over budget:"), "over"),
    };
    writeln!(
        f,
        "{label} {needs}, {} {side} its budget of {}",
        Size(bytes.saturating_add(bound.thread_reserved_bytes).abs_diff(budget.bytes)),
        Size(budget.bytes)
    )
}

/// What else the answer cannot be read without.
fn write_remarks(
    f: &mut Formatter,
    CheckedBound { bound, budget, .. }: &CheckedBound,
    settings: Option<&str>,
) -> Result {
    if budget.is_none() {
        let cause = match settings {
            Some(file) => format!("{} has none for this entry", Plain(file)),
            None => "there is no --budget and no stackmon.toml".to_owned(),
        };
        writeln!(f, "  no budget was tested: {cause}")?;
    }
    if let [first, rest @ ..] = &bound.merged_with[..] {
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        writeln!(f, "  its code is merged with that of {}{more}", Plain(first))?;
    }
    if bound.thread_reserved_bytes > 0 {
        writeln!(
            f,
            "  the C library takes {} from a thread's stack, for thread-local storage (TLS) and its descriptor",
            Size(bound.thread_reserved_bytes)
        )?;
    }
    Ok(())
}

/// All that a bound rests on; without a bound, only the first few.
fn assumptions(f: &mut Formatter, bound: &Bound) -> Result {
    let shown = if bound.bytes.is_some() { usize::MAX } else { SHOWN };
    for assumption in bound.assumed.iter().take(shown) {
        writeln!(f, "  assuming that {}", Plain(&assumption.text))?;
    }
    match bound.assumed.len().saturating_sub(shown) {
        0 => Ok(()),
        more => writeln!(f, "  and {} more assumptions", Count(more as u64)),
    }
}

/// The first of `items` under a title, unless there are none.
fn section<T>(
    f: &mut Formatter,
    title: &str,
    items: &[T],
    unlisted: usize,
    line: impl Fn(&T) -> String,
) -> Result {
    if items.is_empty() {
        return Ok(());
    }
    writeln!(f, "\n  {}", styled(Style::Strong, title))?;
    items.iter().take(SHOWN).try_for_each(|item| writeln!(f, "    {}", line(item).trim_end()))?;
    match items.len().saturating_sub(SHOWN) + unlisted {
        0 => Ok(()),
        more => writeln!(f, "    and {} more", Count(more as u64)),
    }
}

fn unknowns(f: &mut Formatter, bound: &Bound) -> Result {
    section(f, "Unknown", &bound.unknown, bound.unknown_left_out, |one| {
        let caller = if one.kind == "import" {
            format!("called by {}, ", short_name(&one.location.function))
        } else {
            String::new()
        };
        format!("{} ({caller}{})", Plain(&one.reason), place(&one.location))
    })
}

fn recursion(one: &Recursion, stack: Size) -> String {
    let names: Vec<_> =
        one.cycle.iter().chain(one.cycle.first()).map(|name| short_name(name)).collect();
    let mut line = format!("{}: {} a turn", names.join(" → "), Size(one.bytes_per_turn));
    line.extend(one.turns_that_fit.map(|turns| format!("; {} turns fit in {stack}", Count(turns))));
    line.extend(one.through_pointer.iter().filter(|_| one.depth.is_none()).map(|call| {
        let name = short_name(&call.function);
        let note = match place(call).to_string() {
            place if place.is_empty() => {
                format!("if {name} cannot call back there, list its callbacks in [calls]")
            }
            place => format!(
                "if the pointer in {name} ({place}) cannot lead there, list its targets in [calls]"
            ),
        };
        format!("\n      {}", styled(Style::Faint, note))
    }));
    line
}

fn path(f: &mut Formatter, bound: &Bound) -> Result {
    let title = match bound.bytes {
        None => "Worst known path".to_owned(),
        Some(_) if bound.path.iter().any(|frame| frame.guessed) => {
            format!(
                "Deepest path that cannot be ruled out (known calls take {})",
                Size(bound.at_least_bytes)
            )
        }
        Some(_) => "Worst path".to_owned(),
    };
    writeln!(f, "\n  {}", styled(Style::Strong, title))?;
    let names = bound.path.iter().map(|frame| short_name(&frame.location.function).chars().count());
    let width = names.filter(|&columns| columns <= MAX_NAME_COLUMNS).max().unwrap_or(0);
    let hidden = SHOWN_FRAMES / 2..bound.path.len().saturating_sub(SHOWN_FRAMES / 2);
    for (index, frame) in bound.path.iter().enumerate() {
        if index == hidden.start && !hidden.is_empty() {
            writeln!(f, "    {:>11}  {} more frames", "…", Count(hidden.len() as u64))?;
        }
        if hidden.contains(&index) {
            continue;
        }
        let mut line = format!(
            "{:>11}  {:width$}  {}",
            Size(frame.bytes),
            short_name(&frame.location.function),
            place(&frame.location)
        );
        if frame.repeat > 1 {
            line += &format!("  {} times", Count(frame.repeat));
        } else if frame.tail_call {
            line += "  tail call";
        }
        if frame.guessed {
            line += "  possible target";
        }
        writeln!(f, "    {}", line.trim_end())?;
    }
    Ok(())
}

fn growth(f: &mut Formatter, change: &Change, bound: &Bound) -> Result {
    let Some(old) = change.at_least_bytes else {
        return writeln!(f, "\n  The baseline does not have this entry.");
    };
    let figure = |bytes: Option<u64>, known| {
        bytes.map_or(format!("no bound ({} known)", Size(known)), |bytes| Size(bytes).to_string())
    };
    let title = format!(
        "Since the baseline: {} → {}",
        figure(change.bytes, old),
        figure(bound.bytes, bound.at_least_bytes)
    );
    if change.grown.is_empty() {
        return writeln!(f, "\n  {}; no frame grew", styled(Style::Strong, title));
    }
    section(f, &title, &change.grown, 0, |one| {
        let more = format!("+{}", Size(one.bytes - one.old_bytes.unwrap_or(0)));
        let detail = one
            .old_bytes
            .map_or("new".to_owned(), |old| format!("{} → {}", Size(old), Size(one.bytes)));
        format!("{more:>11}  {}  ({detail})", short_name(&one.function))
    })
}

/// Unindented and last, so that it can be copied into the file.
fn proposals(f: &mut Formatter, settings: &BTreeSet<&Setting>, file: &str) -> Result {
    if settings.is_empty() {
        return Ok(());
    }
    writeln!(
        f,
        "\nTo settle what is unknown, add this to {}. The values are made up: put in your own.\n",
        Plain(file)
    )?;
    let mut table = None;
    for setting in settings.iter().take(SHOWN_SETTINGS) {
        if setting.is_entry() {
            writeln!(
                f,
                "# If the file has this entry, add to that. `interrupts = []` means none."
            )?;
        }
        if table.replace(setting.table) != Some(setting.table) || setting.is_entry() {
            writeln!(f, "{}", setting.header())?;
        }
        setting.lines().iter().try_for_each(|line| writeln!(f, "{}", Plain(line)))?;
    }
    match settings.len().saturating_sub(SHOWN_SETTINGS) {
        0 => Ok(()),
        more => writeln!(f, "# and {} more, which --json lists as `proposed`", Count(more as u64)),
    }
}

/// A file's name and a line, or else an address.
fn place(location: &Location) -> impl Display {
    fmt::from_fn(move |f| match (&location.file, location.line, location.address) {
        (Some(file), Some(line), _) => {
            write!(f, "{}:{line}", Plain(file.rsplit('/').next().unwrap_or(file)))
        }
        (.., Some(address)) => write!(f, "{address:#x}"),
        _ => Ok(()),
    })
}
