//! The frames at one position in a run, with the bytes of either engine.

use super::check::Checker;
use super::layout::{Detail, LayoutBuilder, StackLayout, Trace, TracePosition};
use crate::runner::sim::Sim;
use crate::runner::{Engine, Snapshot};
use crate::util::text::Address;
use anyhow::Result;
use serde::Serialize;
use stackmon::{Chain, Registers, Width};
use stackmon_binary::unwind::Unwinder;

/// How far the chain of frame pointers is listed.
const MAX_LINKS: usize = 6;

/// Captures the stack. On metal, one boot serves all captures.
pub struct StackCapturer {
    checker: Option<Checker>,
    /// Whose bytes it shows.
    pub engine: Engine,
}

/// The frames at one position. Only the sim knows their history, but the bytes are `engine`'s.
pub struct StackCapture {
    /// Whose bytes they are.
    pub engine: Engine,
    /// How many instructions have run.
    pub instructions: u64,
    /// The mode that the program runs in.
    pub width: Width,
    /// The registers.
    pub registers: Registers,
    /// The frames.
    pub stack_layout: StackLayout,
    /// The first links that a walk from rbp finds.
    pub chain: Vec<Link>,
    /// Why that walk ends, unless it goes on past `chain`.
    pub chain_end: Option<String>,
    /// The first functions that the unwind rules find, innermost first.
    pub unwound: Vec<String>,
    /// The first value in the layout on which the engines disagree.
    pub difference: Option<String>,
}

/// A saved frame pointer, and the return address above it.
#[derive(Serialize)]
pub struct Link {
    /// Where it is saved.
    pub frame_pointer: Address,
    /// The function that the return address is in.
    pub returns_to: String,
}

impl StackCapturer {
    /// Begins to boot, if `engine` needs that.
    pub fn new(engine: Engine) -> Result<Self> {
        Ok(Self { checker: (engine == Engine::Metal).then(Checker::start).transpose()?, engine })
    }

    /// Both engines, if the bytes come from the kernel.
    pub fn checker(&mut self) -> Option<&mut Checker> {
        self.checker.as_mut()
    }

    /// The frames at `position` of the run that `sim` has made at least that far.
    pub fn capture_stack(
        &mut self,
        sim: &Sim,
        position: TracePosition,
        detail: Detail,
    ) -> Result<StackCapture> {
        let mut trace = Trace::record_until(sim, position)?;
        let theirs =
            self.checker().map(|it| it.capture_snapshot(&trace.sim, position)).transpose()?;
        Ok(StackCapture {
            engine: self.engine,
            ..StackCapture::new(&mut trace, theirs.as_ref(), detail)
        })
    }
}

impl StackCapture {
    /// The frames where `trace` is, with the bytes of `theirs` if there is one.
    pub fn new(trace: &mut Trace, theirs: Option<&Snapshot>, detail: Detail) -> Self {
        let stack_layout =
            LayoutBuilder::new(trace.sim.task.program, detail).build_layout(trace, theirs);
        let ours = trace.sim.capture_snapshot();
        let shown = theirs.unwrap_or(&ours);
        let (width, registers) = (shown.width, shown.registers);
        // On a coroutine's stack, rsp lies below the only stack whose bytes a snapshot has.
        let live = registers.rsp().max(shown.layout.stack_low)..shown.stack_end();
        let mut walk = Chain::new(width, registers.rbp(), live, |address| shown.read_word(address));
        let links = walk.by_ref().take(MAX_LINKS).map(|link| {
            let caller = trace.code.get_site(link.return_address.wrapping_sub(1));
            let is_code = trace.code.binary.segment_at(link.return_address).is_some();
            let returns_to = if is_code {
                caller.function.clone()
            } else {
                format!("{:#x}", link.return_address)
            };
            Link { frame_pointer: Address(link.frame_pointer), returns_to }
        });
        let chain = links.collect();
        let current = Registers { rip: trace.get_current_address(), ..registers };
        let unwinder =
            Unwinder::new(trace.code.binary, &current, |address| shown.read_word(address));
        let unwound = unwinder.ending_at(shown.layout.stack_start).take(MAX_LINKS);
        let unwound =
            unwound.map(|frame| trace.code.get_site(frame.code_address()).function.clone());
        Self {
            engine: Engine::Sim,
            instructions: trace.sim.machine.instruction_count(),
            width,
            registers,
            chain,
            unwound: unwound.collect(),
            chain_end: walk.next().is_none().then(|| walk.stop().to_string()),
            difference: theirs.and_then(|theirs| find_difference(&stack_layout, theirs, &ours)),
            stack_layout,
        }
    }
}

fn find_difference(stack_layout: &StackLayout, metal: &Snapshot, sim: &Snapshot) -> Option<String> {
    let pointers = |it: &Snapshot| [it.registers.rip, it.registers.rsp(), it.registers.rbp()];
    if pointers(metal) != pointers(sim) {
        let [metal, sim] = [metal, sim].map(pointers);
        return Some(format!("rip, rsp and rbp are {metal:x?} on metal, and {sim:x?} in the sim"));
    }
    let drawn = stack_layout
        .iter_frames()
        .filter_map(|frame| frame.slots.last())
        .map(|slot| slot.address.0);
    let low = drawn.fold(sim.registers.rsp(), u64::min).max(sim.layout.stack_low);
    let address = (low..sim.stack_end()).find(|&at| metal.read_byte(at) != sim.read_byte(at))?;
    let [metal, sim] = [metal, sim].map(|it| it.read_byte(address).unwrap_or_default());
    Some(format!("the byte at {address:#x} is {metal:#04x} on metal, and {sim:#04x} in the sim"))
}
