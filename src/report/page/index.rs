//! What the page needs at once: the code, the sources, and a few numbers for each step.

use super::html::compress_json;
use crate::analysis::layout::{Importance, Trace};
use crate::runner::register_name;
use crate::util::text::{Lines, Plain};
use iced_x86::Instruction;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::json;
use stackmon::Width;

/// The most of the program's output that a page holds, and of what came before its first step.
const MAX_OUTPUT_BYTES: usize = 256 << 10;
const EARLIER_OUTPUT_BYTES: usize = 1 << 10;

#[derive(Default)]
pub struct Index {
    base: u64,
    /// For each step: the next instruction, the live calls, the greatest depth, and its importance.
    columns: Columns,
    listings: Vec<Listing>,
    /// For each address, its listing and its row there.
    rows: FxHashMap<u64, (usize, usize)>,
    files: Vec<(String, Option<String>)>,
    /// Each piece of output, with the step that wrote it.
    output: Vec<(usize, String)>,
    output_seen: [usize; 2],
    output_bytes: usize,
}

#[derive(Default, Serialize)]
struct Columns {
    listing: Vec<usize>,
    row: Vec<usize>,
    calls: Vec<usize>,
    bytes: Vec<u64>,
    /// How many of those only a library took.
    library: Vec<u64>,
    importance: Vec<u8>,
}

#[derive(Serialize)]
struct Listing {
    function: String,
    /// Address, text, file and line.
    rows: Vec<(u64, String, Option<usize>, Option<u32>)>,
}

impl Index {
    pub fn new(trace: &Trace, base: u64) -> Self {
        let streams = [&trace.sim.pipes.stdout, &trace.sim.pipes.stderr];
        let output_seen = streams.map(|all| all.len().saturating_sub(EARLIER_OUTPUT_BYTES));
        Self { base, output_seen, ..Self::default() }
    }

    pub fn add(&mut self, trace: &Trace, [lowest, own_lowest]: [u64; 2], importance: Importance) {
        let rip = trace.get_current_address();
        if !self.rows.contains_key(&rip) {
            self.add_listing(trace, rip);
        }
        let (columns, (listing, row)) = (&mut self.columns, self.rows[&rip]);
        let step = columns.row.len();
        columns.listing.push(listing);
        columns.row.push(row);
        columns.calls.push(trace.get_depth());
        columns.bytes.push(self.base.saturating_sub(lowest));
        columns.library.push(own_lowest.min(self.base).saturating_sub(lowest));
        columns.importance.push(importance as u8);

        let streams = [&trace.sim.pipes.stdout, &trace.sim.pipes.stderr];
        for (all, seen) in streams.into_iter().zip(&mut self.output_seen) {
            let new = &all[std::mem::replace(seen, all.len())..];
            let kept = &new[..new.len().min(MAX_OUTPUT_BYTES - self.output_bytes)];
            if !kept.is_empty() {
                self.output_bytes += kept.len();
                let is_full = self.output_bytes == MAX_OUTPUT_BYTES;
                let more = if is_full { "\n(the page holds no more output)" } else { "" };
                self.output
                    .push((step, format!("{}{more}", Lines(&String::from_utf8_lossy(kept)))));
            }
        }
    }

    pub fn finish(
        self,
        trace: &Trace,
        notice: Option<&str>,
        ending: Option<&str>,
        crashed: bool,
    ) -> String {
        let width = trace.sim.machine.width();
        let count = if width == Width::Bits32 { 8 } else { 16 };
        let files = self.files.iter().map(|(path, text)| {
            let name = Plain(path.rsplit('/').next().unwrap_or_default()).to_string();
            json!({ "name": name, "text": text })
        });
        let head = json!({
            "registers": (0..count).map(|index| register_name(index, width)).collect::<Vec<_>>(),
            "stepsPerBlock": super::blocks::STEPS_PER_BLOCK,
            "files": files.collect::<Vec<_>>(),
            "listings": self.listings,

            "output": self.output,
            "notice": notice,
            "ending": ending,
            "crashed": crashed,
        });
        // As a `Value`, each of the columns' numbers would take 32 bytes.
        compress_json(
            &serde_json::to_string(&(head, self.columns)).expect("it has only numbers and text"),
        )
    }

    /// Lists the function at `rip`, or else just that instruction.
    fn add_listing(&mut self, trace: &Trace, rip: u64) {
        let (code, site) = (&trace.code, trace.code.get_site(rip));
        let whole =
            code.binary.function_at(rip).map(|it| code.iter_instructions(it).collect::<Vec<_>>());
        let instructions = whole.filter(|all| all.iter().any(|one| one.ip() == rip));
        let mut alone: Instruction = site.instruction;
        alone.set_ip(rip);
        let mut rows = Vec::new();
        for instruction in instructions.unwrap_or_else(|| vec![alone]) {
            let site = code.get_site(instruction.ip());
            let file = site.get_place().file.as_ref().map(|path| self.intern_file(trace, path));
            let text = Plain(&code.format_instruction(&instruction, trace.sim.machine.memory()))
                .to_string();
            self.rows.insert(instruction.ip(), (self.listings.len(), rows.len()));
            rows.push((instruction.ip(), text, file, site.get_place().line));
        }
        self.listings.push(Listing { function: Plain(&site.function).to_string(), rows });
    }

    fn intern_file(&mut self, trace: &Trace, path: &str) -> usize {
        self.files.iter().position(|(known, _)| known == path).unwrap_or_else(|| {
            let text = trace.sim.task.program.source_text(path);
            let text = text.map(|text| Lines(text.trim_start_matches('\u{feff}')).to_string());
            self.files.push((path.to_owned(), text));
            self.files.len() - 1
        })
    }
}
