//! What is still known where two paths meet.

use super::value::{Base, Owner, Pointer, Reach, Steps, Table, Value, signed};
use crate::image::Image;

/// The code addresses that the bits of a [`Value::Choice`] stand for.
#[derive(Default)]
pub(crate) struct Choices(Vec<u64>);

impl Choices {
    pub fn addresses(&self, bits: u64) -> Vec<u64> {
        let chosen = self.0.iter().enumerate().filter(|&(index, _)| bits >> index & 1 == 1);
        chosen.map(|(_, &address)| address).collect()
    }

    fn bits(&mut self, value: Value, image: &Image) -> Option<u64> {
        let address = match value {
            Value::Choice(bits) => return Some(bits),
            Value::Constant(address) if address == 0 || image.is_code(address) => address,
            _ => return None,
        };
        let index = self.0.iter().position(|&known| known == address).unwrap_or(self.0.len());
        if index == self.0.len() && index < 64 {
            self.0.push(address);
        }
        1u64.checked_shl(index as u32)
    }
}

pub(super) struct Join<'a, 'b> {
    pub image: &'a Image<'a>,
    pub choices: &'b mut Choices,
    /// Set once a loop has taken a pointer deeper on several turns, which would never end.
    pub gives_up_on_growth: bool,
    pub saw_growth: bool,
    /// Set once a slot is forgotten that holds a pointer into the frame on one of the paths.
    pub lost_pointer: bool,
}

impl<'a, 'b> Join<'a, 'b> {
    pub fn new(image: &'a Image<'a>, choices: &'b mut Choices) -> Self {
        Self { image, choices, gives_up_on_growth: false, saw_growth: false, lost_pointer: false }
    }

    /// A value that covers both. Repeated joins into `old` soon stop changing it.
    pub fn values(&mut self, old: Value, new: Value) -> Value {
        use Value::{Choice, Computed, Constant, Entry, Field, Opaque, Stack};
        match (old, new) {
            _ if old == new => old,
            (Stack(old), Stack(new)) => Stack(self.pointers(old, new)),
            (Stack(pointer), _) | (_, Stack(pointer)) => Stack(pointer.inexact()),
            (Constant(_) | Choice(_), Constant(_) | Choice(_)) => self.constants(old, new),
            (Value::Steps(steps), Constant(first)) => {
                self.steps(steps, Steps { first, reach: Reach::UpTo(0), ..steps })
            }
            (Constant(first), Value::Steps(steps)) => {
                let alone = Steps { first, reach: Reach::UpTo(0), ..steps };
                let is_lower = self.signed(first) < self.signed(steps.first);
                if is_lower { self.steps(alone, steps) } else { self.steps(steps, alone) }
            }
            (Value::Steps(old), Value::Steps(new)) => self.steps(old, new),
            (Field { offset, .. }, Field { offset: other, .. }) if offset == other => {
                Field { owner: Owner::Unknown, offset }
            }
            (Entry(a), Entry(b)) if a == (Table { reach: a.reach, ..b }) => {
                Entry(Table { reach: Reach::Anywhere, ..a })
            }
            _ if is_computed(old) || is_computed(new) => Computed,
            _ => Opaque,
        }
    }

    fn pointers(&mut self, old: Pointer, new: Pointer) -> Pointer {
        let grows = new.depth > old.depth;
        self.saw_growth |= grows;
        if grows && self.gives_up_on_growth {
            return old.dynamic();
        }
        let is_dynamic = old.base == Base::Dynamic || new.base == Base::Dynamic;
        let base = if is_dynamic { Base::Dynamic } else { Base::Inexact };
        Pointer { depth: old.depth.max(new.depth), base }
    }

    fn constants(&mut self, old: Value, new: Value) -> Value {
        if let Some(old) = self.choices.bits(old, self.image)
            && let Some(new) = self.choices.bits(new, self.image)
        {
            return Value::Choice(old | new);
        }
        let is_small = |number| self.signed(number).unsigned_abs() <= 256;
        match (old, new) {
            (Value::Constant(a), Value::Constant(b)) if is_small(a) && is_small(b) => {
                let first = if self.signed(a) < self.signed(b) { a } else { b };
                let last = self.signed(a).abs_diff(self.signed(b)) as u16;
                Value::Steps(Steps { first, stride: 1, reach: Reach::UpTo(last) })
            }
            _ => Value::Opaque,
        }
    }

    fn steps(&self, old: Steps, new: Steps) -> Value {
        let ahead = self.signed(new.first.wrapping_sub(old.first));
        if !(0..=i64::from(u16::MAX)).contains(&ahead) {
            return Value::Computed;
        }
        let is_in_step =
            new.stride.is_multiple_of(old.stride) && ahead % i64::from(old.stride) == 0;
        // Spans are compared, since `old` may start below zero and end above it.
        let spans = old.get_span().zip(new.get_span());
        let is_covered = spans.is_some_and(|(old, new)| ahead as u64 + new <= old);
        if is_in_step && is_covered {
            return Value::Steps(old);
        }
        let reach = Reach::Upward.max(old.reach).max(new.reach);
        Value::Steps(Steps { stride: if is_in_step { old.stride } else { 1 }, reach, ..old })
    }

    fn signed(&self, number: u64) -> i64 {
        signed(number, self.image.bits())
    }
}

fn is_computed(value: Value) -> bool {
    match value {
        Value::Computed | Value::Inside(_) | Value::Steps(_) | Value::Low { .. } => true,
        Value::Entry(table) => table.origin.is_some(),
        _ => false,
    }
}
