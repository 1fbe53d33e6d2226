//! Aligns rows of cells in columns.
//!
//! Unlike the tables of comfy-table or tabled, a long cell may overflow its column, and lines that
//! belong to no column may stand between the rows.

use super::style::{Style, StyledText};

/// A column's position.
#[derive(Clone, Copy)]
pub struct Column {
    gap: usize,
    has_styled_gap: bool,
    is_right_aligned: bool,
    limit: WidthLimit,
}

/// How a cell of more than N characters affects its column.
#[derive(Clone, Copy)]
pub enum WidthLimit {
    /// It widens the column to N, and shifts the rest of its row.
    Clamp(usize),
    /// It does not widen the column, and shifts the rest of its row.
    Ignore(usize),
    /// It widens the column to N, and the rest of its row continues on the next line.
    Break(usize),
}

/// Rows of cells, and lines of free text between them.
pub struct Table {
    columns: Vec<Column>,
    lines: Vec<Line>,
}

enum Line {
    Row(Vec<(Style, String)>),
    Text(StyledText),
}

impl Column {
    /// A left-aligned column after `gap` spaces.
    pub const fn left(gap: usize) -> Self {
        Self {
            gap,
            has_styled_gap: false,
            is_right_aligned: false,
            limit: WidthLimit::Clamp(usize::MAX),
        }
    }

    /// A right-aligned column after `gap` spaces.
    pub const fn right(gap: usize) -> Self {
        Self { is_right_aligned: true, ..Self::left(gap) }
    }

    /// The same column, whose gap takes the style of the cell after it.
    pub const fn with_styled_gap(self) -> Self {
        Self { has_styled_gap: true, ..self }
    }

    /// The same column with `limit`.
    pub const fn with_limit(self, limit: WidthLimit) -> Self {
        Self { limit, ..self }
    }

    fn get_required_width(self, cell: &str) -> usize {
        let width = cell.chars().count();
        match self.limit {
            WidthLimit::Ignore(max_width) if width > max_width => 0,
            WidthLimit::Ignore(max_width)
            | WidthLimit::Clamp(max_width)
            | WidthLimit::Break(max_width) => width.min(max_width),
        }
    }
}

impl Table {
    /// A table without rows.
    pub fn new(columns: impl IntoIterator<Item = Column>) -> Self {
        Self { columns: columns.into_iter().collect(), lines: Vec::new() }
    }

    /// Adds a row with a cell for each column.
    pub fn add_row(&mut self, cells: impl IntoIterator<Item = (Style, String)>) {
        self.lines.push(Line::Row(cells.into_iter().collect()));
    }

    /// Adds a line that ignores the columns, and returns its text, which is empty.
    pub fn add_line(&mut self) -> &mut StyledText {
        self.lines.push(Line::Text(StyledText::default()));
        let Some(Line::Text(text)) = self.lines.last_mut() else {
            unreachable!("it was just added")
        };
        text
    }

    /// The aligned lines. No row ends in padding.
    pub fn to_styled_text(&self) -> StyledText {
        let mut widths = vec![0; self.columns.len()];
        for line in &self.lines {
            let Line::Row(cells) = line else { continue };
            for ((width, column), (_, cell)) in widths.iter_mut().zip(&self.columns).zip(cells) {
                *width = column.get_required_width(cell).max(*width);
            }
        }
        let mut text = StyledText::default();
        for line in &self.lines {
            match line {
                Line::Row(cells) => self.format_row(&mut text, cells, &widths),
                Line::Text(line) => _ = text.append(line),
            }
            text.push_normal("\n");
        }
        text
    }

    fn format_row(&self, text: &mut StyledText, cells: &[(Style, String)], widths: &[usize]) {
        let Some(last_index) = cells.iter().rposition(|(_, cell)| !cell.is_empty()) else { return };
        let mut margin = 0;
        for (index, (style, cell)) in cells[..=last_index].iter().enumerate() {
            let Column { gap, has_styled_gap, is_right_aligned, limit } = self.columns[index];
            let width = widths[index];
            let gap_style = if has_styled_gap { *style } else { Style::Normal };
            text.push(gap_style, " ".repeat(gap));
            margin += gap;
            let padded = match limit {
                WidthLimit::Break(max_width) if cell.chars().count() > max_width => {
                    format!("{cell}\n{}", " ".repeat(margin + width))
                }
                _ if is_right_aligned => format!("{cell:>width$}"),
                _ if index == last_index => cell.replace('\n', &format!("\n{:margin$}", "")),
                _ => format!("{cell:width$}"),
            };
            text.push(*style, padded);
            margin += width;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_cell_moves_only_its_own_row() {
        for (limit, expected) in [
            (WidthLimit::Clamp(3), "a    1\nlong 22\n"),
            (WidthLimit::Ignore(3), "a  1\nlong 22\n"),
            (WidthLimit::Break(3), "a    1\nlong\n    22\n"),
        ] {
            let mut table = Table::new([Column::left(0).with_limit(limit), Column::right(1)]);
            for row in [["a", "1"], ["long", "22"]] {
                table.add_row(row.map(|cell| (Style::Normal, cell.to_owned())));
            }
            assert_eq!(table.to_styled_text().to_string(), expected);
        }
    }
}
