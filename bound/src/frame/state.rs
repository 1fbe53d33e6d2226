//! What is known before one instruction: registers, and the stack slots that hold something known.

use super::join::Join;
use super::value::{Base, FIRST_STACK_ARGUMENT, Owner, Pointer, Reach, Steps, Value};
use crate::image::Image;

pub(super) const RAX: usize = 0;
pub(super) const RDX: usize = 2;
pub(super) const RSP: usize = 4;
pub(super) const RBP: usize = 5;

/// How many of a 32-bit function's stack arguments are followed.
pub(super) const STACK_ARGUMENTS: u8 = 8;

/// States are copied at every branch, so this keeps huge frames fast.
const MAX_SLOTS: usize = 40;

#[derive(Clone)]
pub(super) struct State {
    registers: [Value; 16],
    slots: Vec<Slot>,
    /// The deepest address in the frame that other code may know, and so may write through.
    pub exposed: Option<i64>,
    pub stack: WhichStack,
    /// What the flags say.
    pub comparison: Option<Comparison>,
}

#[derive(Clone, Copy, PartialEq)]
struct Slot {
    at: Pointer,
    bytes: u8,
    value: Value,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WhichStack {
    /// One that was saved somewhere, as by `setjmp` or a scheduler.
    Resumed,
    /// One at a fixed address.
    New,
    Callers,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Comparison {
    WithNumber {
        place: Place,
        bytes: u8,
        number: u16,
    },
    /// rsp against where a probe loop is to stop.
    WithEnd {
        end: Pointer,
        rsp_is_first: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Register(usize),
    Slot(Pointer),
}

impl State {
    pub fn on_entry(word: u64) -> Self {
        let at = |words: i64| Pointer { depth: words * word as i64, base: Base::Entry };
        let slot = |words, value| Slot { at: at(words), bytes: word as u8, value };
        let mut registers = std::array::from_fn(|number| Value::Argument(number as u8));
        registers[RSP] = Value::Stack(at(1));
        let arguments = (0..if word == 4 { STACK_ARGUMENTS } else { 0 })
            .map(|index| slot(-i64::from(index), Value::Argument(FIRST_STACK_ARGUMENT + index)));
        let slots = [slot(1, Value::ReturnAddress)].into_iter().chain(arguments).collect();
        Self { registers, slots, exposed: None, stack: WhichStack::Callers, comparison: None }
    }

    pub fn register(&self, number: usize) -> Value {
        self.registers[number]
    }

    pub fn rsp(&self) -> Pointer {
        match self.registers[RSP] {
            Value::Stack(pointer) => pointer,
            _ => unreachable!("only `set_rsp` writes it"),
        }
    }

    pub fn set_rsp(&mut self, pointer: Pointer) {
        self.registers[RSP] = Value::Stack(pointer);
    }

    /// For every register but rsp.
    pub fn set_register(&mut self, number: usize, value: Value) {
        if number == RSP {
            return;
        }
        if number != RBP {
            self.expose(value);
        }
        self.forget_comparison_of(Place::Register(number));
        self.registers[number] = value;
    }

    /// Notes that `value` has gone where it is no longer followed.
    pub fn expose(&mut self, value: Value) {
        if let Value::Stack(pointer) = value {
            self.exposed = self.exposed.max(Some(pointer.depth));
        }
    }

    pub fn slot(&self, at: Pointer, bytes: u64) -> Option<Value> {
        let found = self.slots.iter().find(|slot| slot.at == at && u64::from(slot.bytes) == bytes);
        found.map(|slot| slot.value)
    }

    pub fn set_slot(&mut self, at: Pointer, bytes: u64, value: Value, image: &Image) {
        if !at.is_exact() {
            return;
        }
        self.comparison = self.comparison.filter(|comparison| {
            !matches!(comparison, Comparison::WithNumber { place: Place::Slot(_), .. })
        });
        self.slots.retain(|slot| {
            let apart = slot.at.depth - at.depth;
            slot.at.base != at.base || apart >= i64::from(slot.bytes) || -apart >= bytes as i64
        });
        if value == Value::Opaque || bytes > 8 || (bytes < image.word && value == Value::Computed) {
            return;
        }
        if self.slots.len() >= MAX_SLOTS {
            let least = (0..self.slots.len()).min_by_key(|&index| self.slots[index].worth(image));
            self.slots.remove(least.unwrap_or(0));
        }
        self.slots.push(Slot { at, bytes: bytes as u8, value });
    }

    /// Whether the next new slot displaces another.
    pub fn is_full(&self) -> bool {
        self.slots.len() >= MAX_SLOTS
    }

    /// Whether a read of `bytes` at `at` may see a slot that holds a pointer into the frame.
    pub fn may_read_pointer(&self, at: Pointer, bytes: u64) -> bool {
        self.slots.iter().filter(|slot| slot.holds_pointer()).any(|slot| {
            let apart = slot.at.depth - at.depth;
            slot.at.base != at.base || apart < i64::from(slot.bytes) && -apart < bytes as i64
        })
    }

    /// Forgets all that can differ between two instructions of one function's body.
    pub fn forget_values(&mut self, image: &Image) {
        let is_fixed = |value| match value {
            Value::Stack(_) | Value::ReturnAddress => true,
            Value::Constant(address) => Some(address) == image.got,
            _ => false,
        };
        for register in self.registers.iter_mut().filter(|register| !is_fixed(**register)) {
            *register = Value::Opaque;
        }
        self.slots.retain(|slot| is_fixed(slot.value));
        self.comparison = None;
    }

    /// Forgets what lies below rsp, which a call overwrites.
    pub fn drop_slots_below_rsp(&mut self) {
        let rsp = self.rsp();
        self.slots.retain(|slot| slot.at.base != rsp.base || slot.at.depth <= rsp.depth);
    }

    /// Allows for a write to somewhere unknown, which can reach the frame if that is exposed.
    pub fn allow_for_stray_write(&mut self, image: &Image) {
        let Some(exposed) = self.exposed else { return };
        self.slots.retain_mut(|slot| match &mut slot.value {
            Value::Field { owner: owner @ Owner::Argument(_), .. } if slot.at.depth <= exposed => {
                *owner = Owner::Unknown;
                true
            }
            // These only say what kind of thing the slot holds, and a write keeps to that kind.
            Value::Stack(_)
            | Value::ReturnAddress
            | Value::Field { .. }
            | Value::Inside(_)
            | Value::Computed => true,
            Value::Constant(address) if Some(*address) == image.got => true,
            // A counter is only trusted to stay positive, which matters for the red zone alone.
            Value::Constant(0 | 1) if slot.bytes == 4 && image.word == 8 => {
                slot.value = Value::Steps(Steps { first: 0, stride: 1, reach: Reach::Upward });
                true
            }
            Value::Steps(steps) if steps.first <= 1 => {
                *steps = Steps { first: 0, stride: 1, reach: steps.reach.max(Reach::Upward) };
                true
            }
            _ => false,
        });
    }

    /// Widens this state to cover `other` too, and says whether that changed it.
    pub fn absorb(&mut self, other: &Self, join: &mut Join) -> bool {
        join.lost_pointer =
            join.lost_pointer || self.lacks_pointer_of(other) || other.lacks_pointer_of(self);
        let mut changed = false;
        let mut update = |old: &mut Value, new: Value| {
            if *old != new {
                let joined = join.values(*old, new);
                changed |= *old != joined;
                *old = joined;
            }
        };
        for (old, new) in self.registers.iter_mut().zip(other.registers) {
            update(old, new);
        }
        let count = self.slots.len();
        // Both states mostly have the same slots in the same order.
        let mut in_order = other.slots.iter();
        self.slots.retain_mut(|slot| {
            let theirs = match in_order.next() {
                Some(same) if same.at == slot.at && same.bytes == slot.bytes => Some(same.value),
                _ => other.slot(slot.at, slot.bytes.into()),
            };
            theirs.map(|new| update(&mut slot.value, new)).is_some()
        });

        let before = (count, self.exposed, self.stack, self.comparison);
        if !join.gives_up_on_growth || self.exposed.is_none() {
            self.exposed = self.exposed.max(other.exposed);
        }
        self.stack = self.stack.max(other.stack);
        self.comparison = self.comparison.filter(|_| self.comparison == other.comparison);
        changed || before != (self.slots.len(), self.exposed, self.stack, self.comparison)
    }

    /// Whether `other` has a pointer into the frame in a slot that this state knows nothing of.
    fn lacks_pointer_of(&self, other: &Self) -> bool {
        let mut pointers = other.slots.iter().filter(|slot| slot.holds_pointer());
        pointers.any(|slot| self.slot(slot.at, slot.bytes.into()).is_none())
    }

    fn forget_comparison_of(&mut self, written: Place) {
        if matches!(self.comparison, Some(Comparison::WithNumber { place, .. }) if place == written)
        {
            self.comparison = None;
        }
    }
}

impl Slot {
    fn holds_pointer(&self) -> bool {
        matches!(self.value, Value::Stack(_))
    }

    /// How much would be lost by forgetting it.
    fn worth(&self, image: &Image) -> u8 {
        match self.value {
            Value::ReturnAddress => 3,
            Value::Constant(address) if Some(address) == image.got => 3,
            Value::Stack(_) => 2,
            Value::Field { .. } | Value::Argument(_) => 1,
            _ => 0,
        }
    }
}
