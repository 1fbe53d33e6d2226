//! The stack layouts, as differences between steps. The page decompresses a block on demand.

use super::html::compress_json;
use crate::analysis::layout::{Frame, Part, RegisterChange, Role, Slot, Stepper, format_number};
use crate::util::size::Size;
use crate::util::text::Plain;
use rustc_hash::FxHashMap;
use serde::Serialize;
use stackmon::Registers;
use stackmon_binary::variables::little_endian;
use std::ops::Range;
use std::rc::Rc;

pub const STEPS_PER_BLOCK: usize = 1000;

#[derive(Default)]
pub struct Blocks {
    finished: Vec<String>,
    open: Block,
}

/// Steps that can be read without any others.
#[derive(Default)]
struct Block {
    /// Each row and sentence as JSON, with its number.
    table: FxHashMap<String, usize>,
    steps: Vec<String>,
    registers: Option<Registers>,
    rows: Vec<usize>,
    /// The last step's frames and the latest slot at each address, with their rows.
    frames: Vec<(Rc<Frame>, Vec<usize>)>,
    slots: FxHashMap<u64, (Slot, usize)>,
}

/// A row of the stack's table. `stack.js` reads these.
#[derive(Serialize)]
#[serde(tag = "is", rename_all = "lowercase")]
enum Row<'a> {
    Title { name: &'a str, detail: &'a str, base: Option<(&'a str, u64)> },
    Fold { name: &'a str, detail: &'a str, end: u64 },
    Variable { text: &'a str },
    Slot { cells: Cells },
}

/// Address, size, role, name, type, value, bytes, extent, writer, damage, red zone and link.
type Cells =
    (u64, u64, Role, String, String, String, String, String, String, String, bool, Option<u64>);

impl Blocks {
    pub fn add(
        &mut self,
        stepper: &Stepper,
        sentence: &str,
        register_change: Option<&RegisterChange>,
        writes: &[Range<u64>],
    ) {
        if self.open.steps.len() == STEPS_PER_BLOCK {
            self.finished.push(std::mem::take(&mut self.open).into_compressed());
        }
        self.open.add(stepper, sentence, register_change, writes);
    }

    pub fn finish(mut self) -> Vec<String> {
        self.finished.push(self.open.into_compressed());
        self.finished
    }
}

impl Block {
    fn add(
        &mut self,
        stepper: &Stepper,
        sentence: &str,
        register_change: Option<&RegisterChange>,
        writes: &[Range<u64>],
    ) {
        let (rows, sentence) = (self.rows_of(stepper), self.intern(&Plain(sentence).to_string()));
        let same_head = rows.iter().zip(&self.rows).take_while(|(new, old)| new == old).count();
        let tails = rows[same_head..].iter().rev().zip(self.rows[same_head..].iter().rev());
        let same_tail = tails.take_while(|(new, old)| new == old).count();

        let (now, word) =
            (*stepper.trace.registers(), stepper.trace.sim.machine.width().get_byte_count());
        let earlier = self.registers.replace(now);
        let changed = (0..2 * word as usize)
            .filter(|&at| earlier.is_none_or(|it| it.general[at] != now.general[at]));
        let registers: Vec<_> =
            changed.map(|at| (at, format_number(now.general[at], word))).collect();
        let writes: Vec<_> =
            writes.iter().map(|written| (written.start, written.end - written.start)).collect();
        let between = &rows[same_head..rows.len() - same_tail];
        let change = register_change.map(|change| (change.index, &change.name, &change.value));
        self.steps
            .push(to_json(&(sentence, change, same_head, between, same_tail, registers, writes)));
        self.rows = rows;
    }

    fn rows_of(&mut self, stepper: &Stepper) -> Vec<usize> {
        let (mut rows, mut earlier) = (Vec::new(), std::mem::take(&mut self.frames));
        for part in &stepper.stack_layout.parts {
            match part {
                Part::Start(slots) => {
                    rows.push(self.intern(&Row::Title {
                        name: "from the loader",
                        detail: "",
                        base: None,
                    }));
                    rows.extend(slots.iter().map(|slot| self.intern_slot(slot)));
                }
                Part::Folded(folded) => {
                    let (name, detail) = (
                        &Plain(&folded.format_title()).to_string(),
                        &format!("({})", Size(folded.bytes)),
                    );
                    rows.push(self.intern(&Row::Fold { name, detail, end: folded.top.0 }));
                }
                Part::Frame(_, frame) => {
                    let known = earlier.iter().position(|(old, _)| Rc::ptr_eq(old, frame));
                    let own = known
                        .map_or_else(|| self.intern_frame(frame), |at| earlier.swap_remove(at).1);
                    rows.extend(&own);
                    self.frames.push((frame.clone(), own));
                }
            }
        }
        rows
    }

    fn intern_frame(&mut self, frame: &Frame) -> Vec<usize> {
        let [name, detail] =
            &[&frame.function, &frame.format_subtitle()].map(|it| Plain(it).to_string());
        let base = Some((frame.base_register.as_str(), frame.base.0));
        let mut rows = vec![self.intern(&Row::Title { name, detail, base })];
        rows.extend(frame.slots.iter().map(|slot| self.intern_slot(slot)));
        for variable in frame.variables.iter().filter(|it| !it.in_frame && it.has_room) {
            rows.push(
                self.intern(&Row::Variable { text: &Plain(&variable.to_string()).to_string() }),
            );
        }
        rows
    }

    fn intern_slot(&mut self, slot: &Slot) -> usize {
        if let Some(&(_, row)) = self.slots.get(&slot.address.0).filter(|(old, _)| old == slot) {
            return row;
        }
        let plain = |text: &String| Plain(text).to_string();
        let is_link = slot.role == Role::SavedFramePointer && slot.expected.is_none();
        let cells = (
            slot.address.0,
            slot.size,
            slot.role,
            plain(&slot.name),
            plain(&slot.type_name),
            plain(&slot.value),
            slot.shown_bytes().collect(),
            slot.format_extent().unwrap_or_default(),
            plain(&slot.writer.as_ref().map(|writer| writer.format_summary()).unwrap_or_default()),
            plain(&slot.describe_corruption().unwrap_or_default()),
            slot.red_zone,
            is_link.then(|| little_endian(&slot.bytes) as u64),
        );
        let row = self.intern(&Row::Slot { cells });
        self.slots.insert(slot.address.0, (slot.clone(), row));
        row
    }

    fn intern(&mut self, value: &impl Serialize) -> usize {
        let next = self.table.len();
        *self.table.entry(to_json(value)).or_insert(next)
    }

    fn into_compressed(self) -> String {
        let mut table = vec![""; self.table.len()];
        self.table.iter().for_each(|(json, &number)| table[number] = json);
        compress_json(&format!("[[{}],[{}]]", table.join(","), self.steps.join(",")))
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it has only numbers, text and lists")
}
