//! Finds saved return addresses and frame pointers that were overwritten, and who wrote them.

use crate::backtrace::Backtrace;
use crate::runner::sim::Sim;
use crate::util::text::Address;
use anyhow::Result;
use iced_x86::{Mnemonic, Register};
use serde::Serialize;
use stackmon_process::Memory;
use stackmon_sim::{Call, Stop, Watch};

/// A defect in the program.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// What was overwritten.
    pub kind: Kind,
    /// The function whose frame held it.
    pub function: String,
    /// Where it was kept.
    pub slot: Address,
    /// What it should have been.
    pub expected: Address,
    /// What it became.
    pub found: Address,
    /// The calls that were live at the write.
    pub writer: Backtrace,
}

/// The words of a frame that no program may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Kind {
    /// What the call pushed.
    #[serde(rename = "return-address-overwritten")]
    ReturnAddress,
    /// What the prologue pushed.
    #[serde(rename = "frame-pointer-overwritten")]
    FramePointer,
}

/// The innermost frame with a wrong word.
#[derive(Clone, Debug)]
pub struct Damage {
    /// How many calls lie outside the victim's.
    depth: usize,
    call: Call,
    /// Where the victim is stopped, or inside the call that it made.
    code_address: u64,
    /// How many instructions had run when the damage showed.
    instructions: u64,
    words: Vec<Word>,
}

#[derive(Clone, Copy, Debug)]
struct Word {
    kind: Kind,
    slot: u64,
    expected: u64,
    found: u64,
}

impl Damage {
    /// The first frame that returned or was abandoned with a wrong word or, if there is none, a live
    /// one that holds one.
    pub fn in_run(sim: &Sim) -> Option<Self> {
        // After a switch of stacks, calls that seem live may be over, and their slots in other use.
        match Self::at_return(sim) {
            None if !sim.has_unreliable_shadow_stack() => Self::in_live_frames(sim),
            damage => damage,
        }
    }

    fn at_return(sim: &Sim) -> Option<Self> {
        let damaged = sim.machine.first_damaged_return()?;
        let call = damaged.calls.last()?;
        let words = wrong_words(sim, &call, damaged.return_address, Some(damaged.frame_pointer));
        let (code_address, instructions) = (damaged.rip, damaged.instructions);
        Some(Self { depth: damaged.calls.len() - 1, call, code_address, instructions, words })
    }

    fn in_live_frames(sim: &Sim) -> Option<Self> {
        let (registers, word_bytes) =
            (sim.machine.registers(), sim.machine.width().get_byte_count());
        let (mut code_address, mut rbp) = (registers.rip, registers.rbp());
        for (depth, call) in sim.machine.shadow_stack().iter().enumerate().rev() {
            // A function keeps its caller's rbp there only if its own rbp says so.
            let saved_rbp = sim.read_word(rbp).filter(|_| rbp == call.slot - word_bytes);
            let words = wrong_words(sim, &call, sim.read_word(call.slot)?, saved_rbp);
            if !words.is_empty() {
                let instructions = sim.machine.instruction_count();
                return Some(Self { depth, call, code_address, instructions, words });
            }
            (code_address, rbp) = (call.return_address - 1, call.frame_pointer);
        }
        None
    }

    /// Replays the run to find the write that did it. A word that nothing overwrote is no finding:
    /// hand-written code may simply not preserve rbp.
    pub fn collect_findings(&self, sim: &Sim) -> Result<Vec<Finding>> {
        let binary = &sim.task.program.binary;
        let victim = binary.places(self.code_address).pop().and_then(|place| place.function);
        let victim = victim.unwrap_or_else(|| format!("{:#x}", self.call.target));
        let mut findings = Vec::new();
        for &Word { kind, slot, expected, found } in &self.words {
            if let Some(writer) = self.find_writer(sim.replay()?, slot, expected)? {
                let [slot, expected, found] = [slot, expected, found].map(Address);
                let function = victim.clone();
                findings.push(Finding { kind, function, slot, expected, found, writer });
            }
        }
        Ok(findings)
    }

    /// The last write that turned `slot` from right to wrong while the victim was live.
    fn find_writer(&self, mut sim: Sim, slot: u64, expected: u64) -> Result<Option<Backtrace>> {
        sim.machine.add_watchpoint(slot..slot + sim.machine.width().get_byte_count(), Watch::Write);
        let (mut was_right, mut writer) = (false, None);
        let mut may_lack_calls = false;
        while let Stop::Watchpoint(hit) = sim.run_to(self.instructions)? {
            let calls = sim.machine.shadow_stack();
            let is_live = calls.get(self.depth) == Some(self.call);
            let is_right = is_live && sim.read_word(slot) == Some(expected);
            if is_right || !is_live {
                writer = None;
            } else if was_right {
                let rsp = sim.machine.registers().rsp();
                writer = Some((calls.clone(), hit.instruction, rsp));
                may_lack_calls = sim.machine.has_returned_without_call();
            }
            was_right = is_right;
        }
        Ok(writer.map(|(calls, rip, rsp)| {
            let mut backtrace = sim.backtrace_of(&calls, rip, rsp);
            backtrace.incomplete_because = may_lack_calls
                .then(|| "the program had switched stacks, so calls may be missing".to_owned());
            backtrace
        }))
    }
}

fn wrong_words(sim: &Sim, call: &Call, return_address: u64, saved_rbp: Option<u64>) -> Vec<Word> {
    let word_bytes = sim.machine.width().get_byte_count();
    let (mut return_slot, mut return_address, mut saved_rbp) =
        (call.slot, Some(return_address), saved_rbp);
    let mut rbp_slot = call.slot - word_bytes;
    if let Some(copy) = copied_return_slot(sim, call) {
        rbp_slot = copy - word_bytes;
        saved_rbp = sim.read_word(rbp_slot);
        if return_address == Some(call.return_address) {
            (return_slot, return_address) = (copy, sim.read_word(copy));
        }
    }
    let candidates = [
        (Kind::ReturnAddress, return_slot, call.return_address, return_address),
        (Kind::FramePointer, rbp_slot, call.frame_pointer, saved_rbp),
    ];
    let wrong = candidates.into_iter().filter_map(|(kind, slot, expected, found)| {
        found.filter(|&found| found != expected).map(|found| Word { kind, slot, expected, found })
    });
    wrong.collect()
}

/// gcc's 32-bit `main` aligns esp first, and builds its frame on a copy of the return address.
fn copied_return_slot(sim: &Sim, call: &Call) -> Option<u64> {
    // This runs for every live frame, so a look at one byte comes before any decoding.
    const LEA: u8 = 0x8d;
    sim.machine.memory().get_readable_bytes(call.target, 1).filter(|first| first[0] == LEA)?;
    let mut prologue = sim.task.program.binary.decoder_at(call.target).into_iter();
    let [keep, align, copy] = [prologue.next()?, prologue.next()?, prologue.next()?];
    let is_it = [keep, align, copy].map(|one| one.mnemonic())
        == [Mnemonic::Lea, Mnemonic::And, Mnemonic::Push]
        && align.op0_register() == Register::ESP
        && copy.memory_base() == keep.op0_register();
    (call.slot & align.try_immediate(1).ok().filter(|_| is_it)?).checked_sub(4)
}
