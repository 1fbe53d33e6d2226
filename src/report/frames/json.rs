//! A stack capture as JSON.

use crate::analysis::capture::{Link, StackCapture};
use crate::analysis::layout::{Folded, Frame, Part, Slot};
use crate::runner::{Engine, register_name};
use crate::util::text::Address;
use serde::{Serialize, Serializer};
use stackmon::Width;
use std::collections::BTreeMap;

#[derive(Serialize)]
struct Printed<'a> {
    engine: Engine,
    instructions: u64,
    registers: BTreeMap<String, Address>,
    frames: Vec<Entry<'a>>,
    start: &'a [Slot],
    chain: &'a [Link],
    chain_end: Option<&'a str>,
    unwound: &'a [String],
    difference: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Entry<'a> {
    Frame {
        number: u64,
        #[serde(flatten)]
        frame: &'a Frame,
    },
    Folded {
        folded: &'a Folded,
    },
}

impl Serialize for StackCapture {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut frames, mut start) = (Vec::new(), &[][..]);
        for part in self.stack_layout.parts.iter().rev() {
            match part {
                Part::Start(slots) => start = slots,
                &Part::Frame(number, ref frame) => frames.push(Entry::Frame { number, frame }),
                Part::Folded(folded) => frames.push(Entry::Folded { folded }),
            }
        }
        let (count, rip) = if self.width == Width::Bits32 { (8, "eip") } else { (16, "rip") };
        let general =
            (0..count).map(|at| (register_name(at, self.width), self.registers.general[at]));
        let all = general.chain([(rip.to_owned(), self.registers.rip)]);
        let printed = Printed {
            engine: self.engine,
            instructions: self.instructions,
            registers: all.map(|(name, value)| (name, Address(value))).collect(),
            frames,
            start,
            chain: &self.chain,
            chain_end: self.chain_end.as_deref(),
            unwound: &self.unwound,
            difference: self.difference.as_deref(),
        };
        printed.serialize(serializer)
    }
}
