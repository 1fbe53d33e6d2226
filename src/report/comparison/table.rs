//! A comparison for people: one column for each build.

use super::{Comparison, Figures};
use crate::analysis::comparison::Function;
use crate::backtrace::short_name;
use crate::util::style::{Style, StyledText};
use crate::util::table::{Column, Table, WidthLimit};
use crate::util::text::{Count, Plain};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

/// The most functions, and the most pairs of callee and caller, that are listed.
const MAX_LISTED: usize = 30;

/// A longer label has a line to itself.
const WIDEST_LABEL: usize = 40;

/// Prints a comparison.
pub struct ComparisonTable<'a>(pub &'a Comparison);

enum Line {
    Heading(&'static str),
    Row(String, Vec<String>),
    Note(String),
}

/// One function in each build that has it.
struct FrameRow<'a> {
    name: &'a str,
    label: String,
    functions: Vec<Option<&'a Function>>,
}

impl ComparisonTable<'_> {
    fn build_row(&self, label: impl Display, cell: impl Fn(&Figures) -> String) -> Line {
        Line::Row(format!("  {label}"), self.0.builds.iter().map(cell).collect())
    }

    fn build_total_rows(&self) -> Vec<Line> {
        let count = |label, figure: fn(&Figures) -> u64, unit| {
            self.build_row(label, |build| format!("{}{unit}", Count(figure(build))))
        };
        vec![
            Line::Heading("the run"),
            self.build_row("ends in", |build| build.report.format_outcome()),
            self.build_row("peak of main", |build| match build.peak_is_of_main {
                true => format!("{} B", Count(build.peak_bytes)),
                false => format!("none; program: {} B", Count(build.peak_bytes)),
            }),
            Line::Heading("your code"),
            count("instructions run", |build| build.own.instructions, ""),
            count("calls made", |build| build.own.calls, ""),
            count("code size", |build| build.own.code_bytes, " B"),
            Line::Heading("libraries, with start-up"),
            count("instructions run", |build| build.library.instructions, ""),
            count("calls made", |build| build.library.calls, ""),
        ]
    }

    /// The largest frames first.
    fn build_frame_rows(&self) -> Vec<Line> {
        let builds = &self.0.builds;
        // Symbols can differ between builds, so they are compared only where the name is ambiguous.
        let adjacent = builds.iter().flat_map(|build| build.functions.array_windows());
        let ambiguous: BTreeSet<_> = adjacent
            .filter(|[first, second]| first.function == second.function)
            .map(|[first, _]| &first.function)
            .collect();
        let mut rows = BTreeMap::new();
        for (column, build) in builds.iter().enumerate() {
            for function in &build.functions {
                let is_ambiguous = ambiguous.contains(&function.function);
                let identity = is_ambiguous.then_some((&function.symbol, &function.file));
                let row = rows.entry((&function.function, identity)).or_insert_with(|| FrameRow {
                    name: &function.function,
                    label: format_label(function, is_ambiguous),
                    functions: vec![None; builds.len()],
                });
                row.functions[column] = Some(function);
            }
        }
        let mut rows = Vec::from_iter(rows.into_values());
        rows.sort_by_key(|row| {
            Reverse(row.functions.iter().flatten().map(|it| it.frame_bytes).max())
        });
        let format_row = |row: &FrameRow| {
            let columns = builds.iter().zip(&row.functions);
            let cells = columns.map(|(build, &function)| format_frame(build, row.name, function));
            Line::Row(format!("  {}", row.label), cells.collect())
        };
        build_section("frames, with return address and red zone", &rows, format_row)
    }

    fn build_inlining_rows(&self) -> Vec<Line> {
        let mut sites = BTreeMap::new();
        for (column, build) in self.0.builds.iter().enumerate() {
            for call in build.inlined.iter().filter(|call| !call.library) {
                let pair = sites.entry((&call.function, &call.into));
                pair.or_insert_with(|| vec![0; self.0.builds.len()])[column] += 1;
            }
        }
        let row = |((function, into), sites): &((&String, &String), Vec<u64>)| {
            let cell = |&sites| match sites {
                0 => "-".to_owned(),
                1 => "1 site".to_owned(),
                _ => format!("{} sites", Count(sites)),
            };
            let label = format!("  {} into {}", short_name(function), short_name(into));
            Line::Row(label, sites.iter().map(cell).collect())
        };
        build_section("inlined", &Vec::from_iter(sites), row)
    }
}

fn format_label(function: &Function, is_ambiguous: bool) -> String {
    let name = short_name(&function.function);
    if !is_ambiguous {
        name
    } else if name.contains('~') && function.symbol.ends_with("D0Ev") {
        // The Itanium C++ ABI's destructor that also frees the object.
        format!("{name} (deleting)")
    } else if function.location.is_empty() {
        format!("{name} ({})", Plain(&function.symbol))
    } else {
        format!("{name} ({})", function.location)
    }
}

fn format_frame(build: &Figures, name: &str, function: Option<&Function>) -> String {
    let Some(function) = function else {
        let is_inlined = build.inlined.iter().any(|call| call.function == name);
        return if is_inlined { "inlined" } else { "-" }.to_owned();
    };
    let Some(bytes) = function.frame_bytes else { return "not called".to_owned() };
    let leaf = if function.leaf { "leaf, " } else { "" };
    format!("{leaf}{}{} B", if function.frame_grows { "≥ " } else { "" }, Count(bytes))
}

fn build_section<T>(heading: &'static str, items: &[T], row: impl Fn(&T) -> Line) -> Vec<Line> {
    let note = match items.len() {
        0 => Some("none".to_owned()),
        1..=MAX_LISTED => None,
        all => Some(format!("and {} more, which --json lists", Count((all - MAX_LISTED) as u64))),
    };
    let rows = items.iter().take(MAX_LISTED).map(row);
    [Line::Heading(heading)].into_iter().chain(rows).chain(note.map(Line::Note)).collect()
}

impl ComparisonTable<'_> {
    /// The table, and the notes under it.
    pub fn to_styled_text(&self) -> StyledText {
        let Comparison { builds, same_output } = self.0;
        let mut lines = vec![self.build_row("", |build| match build.flags.trim() {
            "" => "no flags".to_owned(),
            flags => Plain(flags).to_string(),
        })];
        lines.extend(
            [self.build_total_rows(), self.build_frame_rows(), self.build_inlining_rows()]
                .into_iter()
                .flatten(),
        );
        let label_column = Column::left(0).with_limit(WidthLimit::Break(WIDEST_LABEL));
        let mut table =
            Table::new([label_column].into_iter().chain(builds.iter().map(|_| Column::right(3))));
        for line in lines {
            match line {
                Line::Heading(heading) => _ = table.add_line().push(Style::Strong, heading),
                Line::Note(note) => _ = table.add_line().push_normal("  ").push(Style::Faint, note),
                Line::Row(label, cells) => table
                    .add_row([label].into_iter().chain(cells).map(|cell| (Style::Normal, cell))),
            }
        }
        let mut text = table.to_styled_text();
        if builds.iter().any(|build| !build.has_lines) {
            text.push_normal(
                "\nWithout line tables, libraries count as your code; build with -g.\n",
            );
        }
        for build in builds.iter().filter(|build| !build.unserved.is_empty()) {
            text.push_normal(format_args!(
                "\nWith `{}`: {}\n",
                Plain(&build.flags),
                build.unserved
            ));
        }
        if !same_output {
            text.push_normal("\n")
                .push(Style::Bad, "The builds did not print the same output.")
                .push_normal("\n");
        }
        text
    }
}

impl Display for ComparisonTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_styled_text().fmt(f)
    }
}
