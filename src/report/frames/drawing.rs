//! A stack capture as text.

use crate::analysis::capture::StackCapture;
use crate::analysis::layout::{Frame, Part, Role, Slot};
use crate::runner::register_name;
use crate::util::size::Size;
use crate::util::style::{Style, StyledText};
use crate::util::table::{Column, Table, WidthLimit};
use crate::util::text::Plain;
use stackmon::Registers;
use std::fmt::{self, Display};

/// How to read a drawing.
pub const LEGEND: &str = "High addresses are at the top, and each row's bytes are in memory order.\n\
    A byte shown as .. has not been written since its frame began.";

/// A longer cell pushes only its own row out of line.
const WIDEST_COLUMN: usize = 28;

/// Formats a stack capture.
pub struct Drawing<'a> {
    capture: &'a StackCapture,
    has_chain: bool,
}

impl<'a> Drawing<'a> {
    /// The frames alone.
    pub fn new(capture: &'a StackCapture) -> Self {
        Self { capture, has_chain: false }
    }

    /// The frames, and the walk from rbp.
    pub fn with_chain(capture: &'a StackCapture) -> Self {
        Self { capture, has_chain: true }
    }

    /// The drawing.
    pub fn to_styled_text(&self) -> StyledText {
        let mut text = self.build_table().to_styled_text();
        if self.has_chain {
            self.add_chain(&mut text);
        }
        text
    }

    fn get_register_name(&self, register: usize) -> String {
        register_name(register, self.capture.width)
    }

    fn build_table(&self) -> Table {
        let next = Column::left(2);
        let columns =
            [Column::right(2), Column::left(1), next, next, next, next.with_styled_gap(), next];
        let mut table =
            Table::new(columns.map(|column| column.with_limit(WidthLimit::Ignore(WIDEST_COLUMN))));
        for part in &self.capture.stack_layout.parts {
            match part {
                Part::Start(slots) => {
                    table.add_line().push_normal("  ").push(Style::Strong, "from the loader");
                    slots
                        .iter()
                        .for_each(|slot| table.add_row(self.format_row(slot, String::new())));
                }
                Part::Frame(number, frame) => self.add_frame(&mut table, *number, frame),
                Part::Folded(folded) => {
                    let text =
                        format!("… {} ({})", Plain(&folded.format_title()), Size(folded.bytes));
                    table.add_line().push_normal("  ").push(Style::Faint, text);
                }
            }
        }
        table
    }

    fn add_frame(&self, table: &mut Table, number: u64, frame: &Frame) {
        let title = format!("#{number} {}", Plain(&frame.function));
        table
            .add_line()
            .push_normal("  ")
            .push(Style::Strong, title)
            .push_normal(format!("  {}", Plain(&frame.format_subtitle())));
        let mut is_in_red_zone = false;
        for slot in &frame.slots {
            if slot.red_zone && !std::mem::replace(&mut is_in_red_zone, true) {
                let text =
                    format!("    ── red zone, below {} ──", self.get_register_name(Registers::RSP));
                table.add_line().push_normal("  ").push(Style::Faint, text);
            }
            table.add_row(self.format_row(slot, frame.offset_of(slot.address.0)));
        }
        for variable in frame.variables.iter().filter(|variable| !variable.in_frame) {
            table.add_line().push_normal(format_args!("      {}", Plain(&variable.to_string())));
        }
    }

    fn format_row(&self, slot: &Slot, offset: String) -> [(Style, String); 7] {
        let points_here = |&index: &usize| {
            slot.get_address_range().contains(&self.capture.registers.general[index])
        };
        let pointers = [Registers::RBP, Registers::RSP].into_iter().filter(points_here);
        let pointers: Vec<_> = pointers.map(|index| self.get_register_name(index)).collect();
        let marker = if pointers.is_empty() { String::new() } else { pointers.join(" ") + " →" };
        let bytes = slot.shown_bytes().chain(slot.format_extent()).collect::<Vec<_>>().join(" ");
        let (writer, style) = match (slot.describe_corruption(), &slot.writer) {
            (Some(damage), Some(writer)) => {
                (format!("! {damage}; {}", writer.format_summary()), Style::Bad)
            }
            (Some(damage), None) => (format!("! {damage}"), Style::Bad),
            // The value already names the function that made the call.
            (_, Some(writer)) if slot.role == Role::ReturnAddress && writer.line.is_none() => {
                (String::new(), style_of(slot.role))
            }
            (_, writer) => (
                writer.as_ref().map(|writer| writer.format_summary()).unwrap_or_default(),
                style_of(slot.role),
            ),
        };
        let address = format!("{:#x}", slot.address.0);
        let writer_style = if style == Style::Bad { Style::Bad } else { Style::Faint };
        let cells = [
            (Style::Strong, marker),
            (Style::Faint, address),
            (Style::Normal, offset),
            (Style::Normal, bytes),
            (style, slot.format_label()),
            (style, slot.value.clone()),
            (writer_style, writer),
        ];
        cells.map(|(style, cell)| (style, Plain(cell.trim_start()).to_string()))
    }

    fn add_chain(&self, text: &mut StyledText) {
        let StackCapture { chain, chain_end, .. } = self.capture;
        let links = chain.iter().map(|link| format!(" → {:#x}", link.frame_pointer.0));
        let end = chain_end.as_ref().map_or(" → …".to_owned(), |end| format!("; then {end}"));
        let (rbp, links) = (self.get_register_name(Registers::RBP), links.collect::<String>());
        text.push_normal(format_args!("\n  The chain of saved {rbp}: {rbp}{links}{end}\n"));
        if chain.is_empty() {
            return;
        }
        let callers: Vec<_> = chain.iter().map(|link| link.returns_to.as_str()).collect();
        text.push_normal(format_args!(
            "  Its return addresses lead to: {}\n",
            Plain(&callers.join(", "))
        ));
    }
}

impl Display for Drawing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_styled_text().fmt(f)
    }
}

fn style_of(role: Role) -> Style {
    match role {
        Role::Argument => Style::Argument,
        Role::Local => Style::Local,
        Role::ReturnAddress => Style::ReturnAddress,
        Role::SavedFramePointer | Role::SavedRegister => Style::SavedRegister,
        Role::Canary => Style::Canary,
        Role::Padding => Style::Faint,
        Role::Unnamed | Role::Argv | Role::Environment | Role::Auxiliary => Style::Normal,
    }
}
