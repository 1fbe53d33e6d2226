//! A backtrace as a table that fits on one screen.

use super::{Backtrace, Group, file_and_line, get_percentage, short_name};
use crate::util::size::Size;
use crate::util::style::{Style, StyledText};
use crate::util::table::{Column, Table, WidthLimit};
use crate::util::text::{Count, Plain};
use stackmon::FrameState;
use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::ops::Range;

const MAX_ROWS: usize = 24;
/// What is kept of each end of a table that is too long.
const INNERMOST_ROWS: usize = 12;
const OUTERMOST_ROWS: usize = 5;
/// Frames that take this share of the stack are always shown, with the share.
const LARGE_PERCENT: u64 = 25;
/// A longer name pushes only its own row out of line.
const NAME_COLUMN: usize = 60;

impl Display for Backtrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_styled_text().fmt(f)
    }
}

impl Backtrace {
    /// The table.
    pub fn to_styled_text(&self) -> StyledText {
        let (count, all) = (self.count_up_to_main(), self.entries.len());
        let mut groups = self.fold_entries(
            count,
            &self.classify_sites(|site| (site.function_address, &site.places)),
        );
        if self.count_rows(&groups) > MAX_ROWS {
            groups = self.fold_entries(count, &self.function_classes());
        }
        let (groups, total_bytes) = (without_chance_cycles(groups), self.sum_bytes(0..all));
        let shown = self.select_groups(&groups, total_bytes);

        let name_column = Column::left(2).with_limit(WidthLimit::Clamp(NAME_COLUMN));
        let mut table = Table::new([
            Column::left(2),
            name_column,
            name_column,
            Column::right(2),
            Column::left(2),
        ]);
        let (mut number, mut next) = (0, 0);
        for group in shown.into_iter().map(|index| &groups[index]) {
            if next < group.start {
                add_remark(&mut table, self.summarize_entries(next..group.start, "more"));
                number += self.named_frames(next..group.start);
            }
            if let Some(gap) = self.get_counted_gap_before(group.start) {
                add_remark(&mut table, gap);
                number += gap.frames.unwrap_or(0);
            }
            self.add_rows(&mut table, group, number, total_bytes);
            number += self.named_frames(group.get_entry_range());
            next = group.get_entry_range().end;
        }
        if count < all {
            add_remark(&mut table, self.summarize_entries(count..all, "start-up"));
        }
        if let Some(reason) = &self.incomplete_because {
            add_remark(&mut table, format_args!("the backtrace stops here: {}", Plain(reason)));
        }
        table.to_styled_text()
    }

    /// Sites are alike if the same functions are active in them.
    pub(super) fn function_classes(&self) -> Vec<u32> {
        self.classify_sites(|site| {
            let names = site.places.iter().map(|place| &place.function);
            (site.function_address, names.collect::<Vec<_>>())
        })
    }

    /// What calls `main` is the same in every program, and only takes up room.
    pub(super) fn count_up_to_main(&self) -> usize {
        let main = self.entries.iter().rposition(|&entry| self.get_site(entry).is_main);
        let all = self.entries.len();
        main.map(|index| index + 1).filter(|&count| all - count > 1).unwrap_or(all)
    }

    /// The indices of the groups to show: all, or both ends and those that take much of the stack.
    fn select_groups(&self, groups: &[Group], total_bytes: u64) -> BTreeSet<usize> {
        if self.count_rows(groups) <= MAX_ROWS {
            return (0..groups.len()).collect();
        }
        let within = |most_rows| {
            let mut rows = 0;
            move |&index: &usize| {
                let has_room = rows < most_rows;
                rows += self.count_rows(&groups[index..=index]);
                has_room
            }
        };
        let innermost = (0..groups.len()).take_while(within(INNERMOST_ROWS));
        let outermost = (0..groups.len()).rev().take_while(within(OUTERMOST_ROWS));
        let is_large = |&index: &usize| {
            get_percentage(self.sum_bytes(groups[index].get_entry_range()), total_bytes)
                >= LARGE_PERCENT
        };
        let largest = (0..groups.len()).filter(is_large);
        let after_gaps =
            (0..groups.len()).filter(|&at| self.get_counted_gap_before(groups[at].start).is_some());
        innermost.chain(largest).chain(after_gaps).chain(outermost).collect()
    }

    fn count_rows(&self, groups: &[Group]) -> usize {
        groups.iter().map(|group| self.named_frames(group.get_last_iteration()) as usize).sum()
    }

    /// Inlined functions get a number too, as in gdb.
    fn named_frames(&self, entries: Range<usize>) -> u64 {
        self.entries[entries].iter().map(|&entry| self.get_site(entry).places.len() as u64).sum()
    }

    fn summarize_entries(&self, entries: Range<usize>, kind: &str) -> String {
        let (frames, bytes) = (self.named_frames(entries.clone()), Size(self.sum_bytes(entries)));
        let plural = if frames == 1 { "" } else { "s" };
        format!("… {} {kind} frame{plural}, {bytes}", Count(frames))
    }

    fn add_rows(&self, table: &mut Table, group: &Group, first_number: u64, total_bytes: u64) {
        let notes = self.format_notes(group, total_bytes);
        let mut numbered_notes = (first_number..).zip(notes);
        for (phase, &entry) in self.entries[group.get_last_iteration()].iter().enumerate() {
            let site = self.get_site(entry);
            if self.get_site(self.entries[group.start + phase]).state == FrameState::Interrupted {
                add_remark(table, "── interrupt ──");
            }
            let gap = self.gap_before(group.get_last_iteration().start + phase);
            if let Some(missing_caller) = gap.filter(|gap| gap.frames.is_none()) {
                add_remark(table, missing_caller);
            }
            let turns =
                self.entries[group.get_entry_range()].iter().skip(phase).step_by(group.period);
            let alike: BTreeSet<_> = turns.map(|entry| entry.site as usize).collect();
            for (level, (place, (number, note))) in
                site.places.iter().zip(&mut numbered_notes).enumerate()
            {
                let lines = alike.iter().filter_map(|&site| self.sites[site].places[level].line);
                let other_lines: BTreeSet<_> = lines.filter(|&l| Some(l) != place.line).collect();
                let mut place_text = file_and_line(place);
                place_text.extend(other_lines.iter().take(2).map(|line| format!(",{line}")));
                place_text.extend((other_lines.len() > 2).then_some(",…"));
                let size = match (place.inlined, entry.bytes) {
                    (true, _) => "inlined".to_owned(),
                    (false, 0) => String::new(),
                    (false, bytes) => Size(bytes.into()).to_string(),
                };
                let function = short_name(&site.get_function_name(place));
                table.add_row([
                    (Style::Normal, format!("#{number}")),
                    (Style::Strong, function),
                    (Style::Normal, place_text),
                    (Style::Normal, size),
                    (Style::Normal, note.trim_end().to_owned()),
                ]);
            }
        }
    }

    /// One for each of a group's rows: a bracket around a cycle, and its share of the stack.
    fn format_notes(&self, group: &Group, total_bytes: u64) -> Vec<String> {
        let (height, bytes) = (self.count_rows(&[*group]), self.sum_bytes(group.get_entry_range()));
        let share = get_percentage(bytes, total_bytes);
        let share = (share >= LARGE_PERCENT && bytes >= 1024)
            .then(|| format!("{share}% of the stack in use"));
        let mut notes = vec![String::new(); height];
        if group.repeat == 1 {
            notes[height - 1] = share.unwrap_or_default();
            return notes;
        }
        let turn_bytes = self.sum_bytes(group.get_last_iteration());
        // The innermost turn may be unfinished.
        let whole_turns = self.sum_bytes(group.start + group.period..group.get_entry_range().end);
        let size = match whole_turns == turn_bytes * (group.repeat as u64 - 1) {
            _ if self.entries[group.get_last_iteration()].iter().any(|entry| entry.bytes == 0) => {
                format!("more than {} a turn", Size(turn_bytes))
            }
            true => format!("{} a turn", Size(turn_bytes)),
            false => format!("{} a turn on average", Size(bytes / group.repeat as u64)),
        };
        let times = format!(
            "{} times, {size}{}",
            Count(group.repeat as u64),
            if share.is_some() { ":" } else { "" }
        );
        let share = share.unwrap_or_default();
        if height == 1 {
            return vec![format!("] {times} {share}")];
        }
        for (row, note) in notes.iter_mut().enumerate() {
            let bracket = if row + 1 == height { '┘' } else { '│' };
            *note = match row {
                0 => format!("┐ {times}"),
                1 => format!("{bracket} {share}"),
                _ => bracket.to_string(),
            };
        }
        notes
    }
}

/// A recursion with no pattern still repeats itself now and then, which says nothing.
fn without_chance_cycles(groups: Vec<Group>) -> Vec<Group> {
    let mut kept = Vec::with_capacity(groups.len());
    for group in groups {
        if group.period > 1 && group.repeat == 2 {
            kept.extend(group.get_entry_range().map(|start| Group { start, period: 1, repeat: 1 }));
        } else {
            kept.push(group);
        }
    }
    kept
}

fn add_remark(table: &mut Table, remark: impl Display) {
    table.add_line().push_normal("  ").push(Style::Faint, remark);
}
