//! Cuts variables into rows, and fills the gaps between them.

use super::view::{ROW_BYTES, View};
use super::{Role, Slot, format_number, overlaps};
use iced_x86::Mnemonic;
use stackmon_binary::variables::{FrameView, Shape, Type, Values, little_endian, quoted};
use std::collections::BTreeMap;
use std::ops::Range;

/// A longer array shows only its ends and the element that was written last.
const MAX_ELEMENTS: u64 = 8;
const MAX_NESTED_ELEMENTS: u64 = 3;
/// A longer gap shows only its ends and the word that was written last.
const MAX_GAP_BYTES: u64 = 256;
/// Past this, even `--all` leaves the middle of an array or a gap out.
const MAX_ROWS: u64 = 4096;
const VALUE_CHARACTERS: usize = 40;

/// The slots of one frame. A byte belongs to the first slot that is added for it.
pub struct SlotMap<'a> {
    view: &'a View<'a>,
    extent: Range<u64>,
    shows_all: bool,
    slots: BTreeMap<u64, Slot>,
    pub arrays: Vec<Array>,
}

/// An array that is not an element of another.
pub struct Array {
    pub name: String,
    pub end: u64,
    pub element_bytes: u64,
    /// The end of the variable that it is, or is a member of.
    pub variable_end: u64,
}

#[derive(Clone, Copy)]
struct Owner {
    role: Role,
    end: u64,
    is_element: bool,
}

impl<'a> SlotMap<'a> {
    pub fn new(view: &'a View<'a>, extent: Range<u64>, shows_all: bool) -> Self {
        Self { view, extent, shows_all, slots: BTreeMap::new(), arrays: Vec::new() }
    }

    pub fn is_free(&self, addresses: &Range<u64>) -> bool {
        let below = self.slots.range(..addresses.end).next_back();
        self.extent.start <= addresses.start
            && addresses.end <= self.extent.end
            && !addresses.is_empty()
            && below.is_none_or(|(_, slot)| !overlaps(&slot.get_address_range(), addresses))
    }

    pub fn add_slot(
        &mut self,
        addresses: Range<u64>,
        role: Role,
        name: String,
    ) -> Option<&mut Slot> {
        let slot =
            self.is_free(&addresses).then(|| self.view.create_slot(addresses, role, name))?;
        Some(self.slots.entry(slot.address.0).or_insert(slot))
    }

    /// Claims all of a variable or none of it, and says which.
    pub fn add_variable(&mut self, address: u64, of_type: &Type, role: Role, name: String) -> bool {
        let end = address.saturating_add(of_type.bytes);
        let is_free = self.is_free(&(address..end));
        if is_free {
            self.add_member(address, of_type, name, Owner { role, end, is_element: false });
        }
        is_free
    }

    /// All the slots, from high addresses to low.
    pub fn finish(mut self, is_described: bool) -> Vec<Slot> {
        let taken: Vec<_> = self.slots.values().map(Slot::get_address_range).collect();
        let starts = [self.extent.start].into_iter().chain(taken.iter().map(|slot| slot.end));
        let ends = taken.iter().map(|slot| slot.start).chain([self.extent.end]);
        for (start, end) in starts.zip(ends).filter(|(start, end)| start < end) {
            self.fill_gap(start..end, is_described);
        }
        self.slots.into_values().rev().collect()
    }

    fn add_member(&mut self, address: u64, of_type: &Type, name: String, owner: Owner) {
        let has_room = (self.slots.len() as u64) < MAX_ROWS;
        match &of_type.shape {
            Shape::Struct(fields)
                if has_room
                    && !fields.is_empty()
                    && of_type.name != "&str"
                    && fields.iter().all(|field| field.bits.is_none()) =>
            {
                for field in fields {
                    let member = field.name.trim_start_matches("__");
                    let dot = if member.is_empty() { "" } else { "." };
                    let at = address.saturating_add(field.offset);
                    self.add_member(at, &field.of_type, format!("{name}{dot}{member}"), owner);
                }
            }
            Shape::Wrapper(member) => {
                let unwrapped = Type { name: of_type.name.clone(), ..Type::clone(&member.of_type) };
                self.add_member(address, &unwrapped, name, owner);
            }
            Shape::Array { element, length } if has_room && element.bytes > 0 => {
                if !owner.is_element && *length > 0 {
                    let (end, element_bytes) =
                        (address.saturating_add(of_type.bytes), element.bytes);
                    self.arrays.push(Array {
                        name: name.clone(),
                        end,
                        element_bytes,
                        variable_end: owner.end,
                    });
                }
                self.add_array(
                    address,
                    element,
                    *length,
                    &name,
                    Owner { is_element: true, ..owner },
                );
            }
            _ => self.add_scalar(address, of_type, name, owner.role),
        }
    }

    fn add_array(
        &mut self,
        address: u64,
        element: &std::rc::Rc<Type>,
        length: u64,
        name: &str,
        owner: Owner,
    ) {
        let is_text = matches!(element.shape, Shape::Character { .. });
        let is_nested = is_aggregate(element);
        let per_row = if is_text { self.view.width().get_byte_count() } else { 1 };
        let most = if is_nested { MAX_NESTED_ELEMENTS } else { MAX_ELEMENTS };
        let all = address..address.saturating_add(length.saturating_mul(element.bytes));
        for rows in self.find_runs(&all, per_row * element.bytes, most) {
            let indices = rows.start * per_row..(rows.end * per_row).min(length);
            let (count, at) =
                (indices.end - indices.start, address + indices.start * element.bytes);
            if count == 1 && !is_text {
                self.add_member(at, element, format!("{name}[{}]", indices.start), owner);
                continue;
            }
            let name = match count {
                _ if count == length => name.to_owned(),
                1 => format!("{name}[{}]", indices.start),
                _ => format!("{name}[{}..{}]", indices.start, indices.end - 1),
            };
            let (base, inner) =
                element.name.split_at(element.name.find('[').unwrap_or(element.name.len()));
            let run = Type::array(
                format!("{} [{count}]{inner}", base.trim_end()),
                element.clone(),
                count,
            );
            self.add_row(at..at.saturating_add(run.bytes), &run, name, owner.role, true);
        }
    }

    /// Splits `all` into rows of `row_bytes`. Each run is one row to show, or several to leave out.
    fn find_runs(&self, all: &Range<u64>, row_bytes: u64, most: u64) -> Vec<Range<u64>> {
        let rows = (all.end - all.start).div_ceil(row_bytes);
        if rows <= if self.shows_all { MAX_ROWS } else { most } {
            return (0..rows).map(|row| row..row + 1).collect();
        }
        let kept = (most / 3).min(4);
        let latest =
            self.view.get_latest_write(all).map(|(address, _)| (address - all.start) / row_bytes);
        if latest.is_none() {
            return std::iter::once(0..rows).collect();
        }
        let ends = (0..=kept).chain(rows - kept..=rows);
        let mut cuts: Vec<_> =
            ends.chain(latest.into_iter().flat_map(|row| [row, row + 1])).collect();
        cuts.sort_unstable();
        cuts.dedup();
        cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    fn add_scalar(&mut self, address: u64, of_type: &Type, name: String, role: Role) {
        let end = address.saturating_add(of_type.bytes);
        let step = if of_type.bytes <= 4 * ROW_BYTES { ROW_BYTES } else { of_type.bytes };
        for start in (address..end).step_by(step as usize) {
            let name = if start == address {
                name.clone()
            } else {
                format!("{name} (byte {} on)", start - address)
            };
            self.add_row(
                start..end.min(start.saturating_add(step)),
                of_type,
                name,
                role,
                start == address,
            );
        }
    }

    fn add_row(
        &mut self,
        addresses: Range<u64>,
        of_type: &Type,
        name: String,
        role: Role,
        has_value: bool,
    ) {
        let (view, start) = (self.view, addresses.start);
        let Some(slot) = self.add_slot(addresses, role, name).filter(|_| has_value) else { return };
        let is_text = matches!(&of_type.shape, Shape::Array { element, .. } if matches!(element.shape, Shape::Character { .. }));
        let set = slot.written.iter().rposition(|&state| state != Some(false)).map(|last| last + 1);
        let binary = view.trace.code.binary;
        slot.type_name = of_type.name.clone();
        slot.value = match set {
            _ if start < view.trace.stack().start && !view.is_on_other_stack() => {
                "past the end of the stack".to_owned()
            }
            None => "not set yet".to_owned(),
            Some(set) if is_text && !slot.bytes.is_empty() => quoted(&slot.bytes[..set]),
            Some(_) if is_text || matches!(of_type.shape, Shape::Array { .. }) => String::new(),
            Some(_) => {
                Values { binary, frame: view, most_characters: VALUE_CHARACTERS }.at(start, of_type)
            }
        };
    }

    fn fill_gap(&mut self, gap: Range<u64>, is_described: bool) {
        let word = self.view.width().get_byte_count();
        let aligned = gap.start / word * word..gap.end;
        let mut slots = Vec::<Slot>::new();
        for rows in self.find_runs(&aligned, word, MAX_GAP_BYTES / word) {
            let mut start = gap.start.max(aligned.start + rows.start * word);
            let end = gap.end.min(aligned.start + rows.end * word);
            while start < end {
                let write = |at| self.view.get_write(at).map(|mark| (mark.time, mark.origin));
                let is_other = |&at: &u64| write(at) != write(start);
                let next = if end - start > word { None } else { (start + 1..end).find(is_other) };
                let slot = self.create_unnamed_slot(start..next.unwrap_or(end), is_described);
                start += slot.size;
                match slots
                    .last_mut()
                    .filter(|last| !self.shows_all && is_continuation(last, &slot))
                {
                    Some(last) if last.role == Role::Padding => {
                        *last = self.create_unnamed_slot(last.address.0..start, is_described);
                    }
                    Some(last) => {
                        (last.size, last.repeat) = (last.size + slot.size, last.repeat + 1)
                    }
                    None => slots.push(slot),
                }
            }
        }
        self.slots.extend(slots.into_iter().map(|slot| (slot.address.0, slot)));
    }

    /// Only what the instructions did says what these bytes are.
    fn create_unnamed_slot(&self, addresses: Range<u64>, is_described: bool) -> Slot {
        let (view, mut slot) =
            (self.view, self.view.create_slot(addresses, Role::Unnamed, String::new()));
        let writer = slot.writer.as_ref().map(|writer| view.trace.code.get_site(writer.address.0));
        let was_pushed = writer.is_some_and(|site| site.instruction.mnemonic() == Mnemonic::Push);
        let is_passed = slot.address.0 >= view.top();
        let (role, name) = match slot.written[0] {
            Some(false) if is_described => (Role::Padding, "padding"),
            Some(false) => (Role::Padding, "unused"),
            _ if is_passed && is_described && slot.size < view.width().get_byte_count() => {
                (Role::Padding, "padding")
            }
            _ if is_passed => (Role::Argument, "argument"),
            // gcc's 32-bit `main` aligns esp, and builds its frame on this.
            _ if was_pushed
                && view.get_call().is_some_and(|call| {
                    u128::from(call.return_address) == little_endian(&slot.bytes)
                }) =>
            {
                (Role::Unnamed, "return address (copy)")
            }
            _ if was_pushed && !slot.red_zone => (Role::Unnamed, "pushed"),
            _ => (Role::Unnamed, "unnamed"),
        };
        if role != Role::Padding && !slot.bytes.is_empty() {
            slot.value = format_number(little_endian(&slot.bytes) as u64, slot.size);
        }
        Slot { role, name: name.to_owned(), ..slot }
    }
}

fn is_aggregate(of_type: &Type) -> bool {
    match &of_type.shape {
        Shape::Wrapper(member) => is_aggregate(&member.of_type),
        shape => matches!(shape, Shape::Array { .. } | Shape::Struct(_)),
    }
}

/// Whether `next` says nothing that `last` does not.
fn is_continuation(last: &Slot, next: &Slot) -> bool {
    let is_blank = |slot: &Slot| slot.written[0] == Some(false);
    let is_same = !last.bytes.is_empty() && last.bytes == next.bytes && last.writer == next.writer;
    (last.role, last.red_zone) == (next.role, next.red_zone)
        && ((is_blank(last) && is_blank(next)) || (is_same && last.role == Role::Unnamed))
}
