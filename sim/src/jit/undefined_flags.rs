//! Which status flags are undefined when translated code exits.
//!
//! Translated code does not track this at run time. Within a trace it is known from the
//! instructions. Across traces it is a forward data-flow analysis over the links made so far, so
//! the result includes every undefined flag, and may include one that only another path leaves
//! undefined.

use crate::flags::{AUXILIARY_CARRY, CARRY, OVERFLOW, PARITY, SIGN, STATUS, ZERO};
use iced_x86::{Instruction, Mnemonic, OpKind, Register, RflagsBits};
use rustc_hash::FxHashMap;

/// A point where control flow joins: a trace's entry, [`Node::RETURN`] or [`Node::INDIRECT`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Node(u32);

/// The undefined flags at an instruction, relative to those at the last node before it.
#[derive(Clone, Copy)]
pub(super) struct FlagState {
    node: Node,
    /// The flags that may still have their value from `node`.
    inherited: u16,
    undefined: u16,
}

/// The nodes of all traces.
pub(super) struct FlagGraph {
    nodes: Vec<NodeState>,
}

#[derive(Clone, Default)]
struct NodeState {
    undefined: u16,
    /// Each node that this one leads to, with the flags that may reach it unchanged.
    successors: FxHashMap<Node, u16>,
}

impl Node {
    /// Every `ret` leads here, and from here to every return address.
    pub const RETURN: Self = Self(0);
    /// Every indirect branch leads here, and from here to every linked target.
    pub const INDIRECT: Self = Self(1);
}

impl FlagState {
    pub fn new(node: Node) -> Self {
        Self { node, inherited: STATUS as u16, undefined: 0 }
    }

    /// Applies the effect of `instruction` on the flags.
    pub fn apply_instruction(&mut self, instruction: &Instruction) {
        use Mnemonic::{Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
        let mnemonic = instruction.mnemonic();
        let mut modified = convert_to_rflags(instruction.rflags_modified());
        let mut undefined = convert_to_rflags(instruction.rflags_undefined());
        if matches!(mnemonic, Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd) {
            let count_operand = instruction.op_count() - 1;
            let is_count_in_cl = instruction.op_kind(count_operand) == OpKind::Register;
            let max_count = if is_count_in_cl { 31 } else { instruction.immediate8() & 31 };
            let operand_bytes = match instruction.op0_register() {
                Register::None => instruction.memory_size().size(),
                register => register.size(),
            };
            // The decoder does not list CF for a count that reaches the operand's width.
            if matches!(mnemonic, Sal | Shl | Shr) && usize::from(max_count) >= 8 * operand_bytes {
                undefined |= CARRY as u16;
            }
            // A count of 0 leaves every flag unchanged.
            if is_count_in_cl {
                modified = 0;
            }
        }
        self.inherited &= !modified;
        self.undefined = self.undefined & !modified | undefined;
    }
}

impl Default for FlagGraph {
    fn default() -> Self {
        Self { nodes: vec![NodeState::default(); 2] }
    }
}

impl FlagGraph {
    pub fn add_node(&mut self) -> Node {
        self.nodes.push(NodeState::default());
        Node(self.nodes.len() as u32 - 1)
    }

    /// The bits of rflags that may be undefined in `state`.
    pub fn get_undefined(&self, state: FlagState) -> u64 {
        u64::from(self.nodes[state.node.0 as usize].undefined & state.inherited | state.undefined)
    }

    /// Records that code in `state` can continue at `target`.
    pub fn add_edge(&mut self, state: FlagState, target: Node) {
        if state.inherited != 0 {
            *self.nodes[state.node.0 as usize].successors.entry(target).or_default() |=
                state.inherited;
        }
        self.add_undefined(target, self.get_undefined(state));
    }

    /// Records that control can reach `node` with the bits `undefined` of rflags undefined.
    pub fn add_undefined(&mut self, node: Node, undefined: u64) {
        let mut worklist = Vec::new();
        let mut next = Some((node, undefined as u16));
        while let Some((node, undefined)) = next {
            let state = &mut self.nodes[node.0 as usize];
            let added = undefined & !state.undefined;
            if added != 0 {
                state.undefined |= added;
                worklist.extend(
                    state.successors.iter().map(|(&to, inherited)| (to, added & inherited)),
                );
            }
            next = worklist.pop();
        }
    }
}

/// The status flags among the decoder's `bits`, at their positions in rflags.
fn convert_to_rflags(bits: u32) -> u16 {
    let positions = [
        (RflagsBits::CF, CARRY),
        (RflagsBits::PF, PARITY),
        (RflagsBits::AF, AUXILIARY_CARRY),
        (RflagsBits::ZF, ZERO),
        (RflagsBits::SF, SIGN),
        (RflagsBits::OF, OVERFLOW),
    ];
    positions.iter().filter(|(bit, _)| bits & bit != 0).map(|&(_, flag)| flag as u16).sum()
}
