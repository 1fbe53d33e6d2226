//! Rules for code that has no unwind tables, found by following rsp and rbp from a function's start.

use super::rule::{Formula, Rule, Saved};
use super::{Frame, Unwinder};
use crate::Binary;
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use stackmon::{Registers, Width};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;

/// How far below the frame's top things are, before one instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Depths {
    rsp: Option<i64>,
    rbp: Option<i64>,
    callers_rbp: CallersRbp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CallersRbp {
    InRegister,
    Pushed(i64),
    Lost,
}

/// How far to follow a function whose end is not known.
pub(super) fn unsized_function(start: u64) -> Range<u64> {
    start..start.saturating_add(64 << 10)
}

/// The rule for the instruction that holds `address`, if `function` reaches it.
pub(super) fn rule(binary: &Binary, function: Range<u64>, address: u64) -> Option<Rule> {
    let width = binary.width();
    let depths = follow(binary, function, address)?;
    let mut rule = match (depths.rbp, depths.rsp) {
        (Some(depth), _) => Rule::above(Registers::RBP, depth, width),
        (None, depth) => Rule::above(Registers::RSP, depth?, width),
    };
    match depths.callers_rbp {
        CallersRbp::InRegister => {}
        CallersRbp::Lost => rule.saved.push((Registers::RBP, None)),
        CallersRbp::Pushed(depth) => {
            rule.saved.push((Registers::RBP, Some(Saved::At(Formula::Top { offset: -depth }))));
        }
    }
    Some(rule)
}

/// The rule for a frame that no symbol covers. A return address in one of the usual places names the
/// function that was called, and that function's code must then lead to the same place.
pub(super) fn rule_by_caller(
    unwinder: &mut Unwinder<impl FnMut(u64) -> Option<u64>>,
    frame: &Frame,
) -> Option<Rule> {
    let (binary, read_word) = (unwinder.binary, &mut unwinder.read_word);
    let width = binary.width();
    let word = width.get_byte_count();
    if binary.instruction_at(frame.rip).is_none() && !frame.is_calling {
        // A call or jump through a bad pointer. Had a `ret` come here, it would just have popped rip.
        let call = binary.call_before(read_word(frame.rsp)?)?;
        let may_be_return = read_word(frame.rsp.wrapping_sub(word)) == Some(frame.rip);
        return (call.is_call_near_indirect() || !may_be_return)
            .then(|| Rule::above(Registers::RSP, word as i64, width));
    }
    let above = |base: Option<u64>| Some(base?.wrapping_add(word));
    let slots =
        [above(frame.registers.get(Registers::RBP)), Some(frame.rsp), above(Some(frame.rsp))];
    slots.into_iter().flatten().find_map(|slot| {
        let call = binary.call_before(read_word(slot)?).filter(Instruction::is_call_near)?;
        let rule = rule(binary, unsized_function(call.near_branch_target()), frame.code_address())?;
        (rule.apply(frame, width, read_word).ok()?.return_slot == Some(slot)).then_some(rule)
    })
}

fn follow(binary: &Binary, function: Range<u64>, address: u64) -> Option<Depths> {
    let word = binary.width().get_byte_count() as i64;
    let entry = Depths { rsp: Some(word), rbp: None, callers_rbp: CallersRbp::InRegister };
    let mut seen = HashMap::<u64, Depths>::new();
    let mut pending = VecDeque::from([(function.start, entry)]);
    let mut info = InstructionInfoFactory::new();
    let (mut found, mut at_jump_table) = (None, None);

    while let Some((at, arriving)) = pending.pop_front() {
        let before = seen.get(&at).map_or(arriving, |earlier| earlier.merged(arriving));
        if !function.contains(&at) || seen.insert(at, before) == Some(before) {
            continue;
        }
        let Some(instruction) = binary.instruction_at(at) else { continue };
        if (at..instruction.next_ip()).contains(&address) {
            found = Some(before);
        }
        let after = before.after(binary, &instruction, &mut info);
        let (next, target) = (instruction.next_ip(), instruction.near_branch_target());
        match instruction.flow_control() {
            FlowControl::Return | FlowControl::Exception => {}
            FlowControl::IndirectBranch if after != entry => at_jump_table = Some(after),
            FlowControl::IndirectBranch => {}
            FlowControl::UnconditionalBranch => pending.push_back((target, after)),
            FlowControl::ConditionalBranch => pending.extend([(target, after), (next, after)]),
            _ => pending.push_back((next, after)),
        }
    }
    // The arms of a `switch` are not followed, but they share its rbp.
    found.or(at_jump_table
        .filter(|_| function.contains(&address))
        .map(|jump| Depths { rsp: None, ..jump }))
}

/// A 32-bit function that returns a struct ends in `ret 4`, and a stdcall one pops all its arguments.
fn popped_by_callee(binary: &Binary, call: &Instruction) -> i64 {
    let start = call.near_branch_target();
    let callee = binary.function_at(start).filter(|_| binary.width() == Width::Bits32);
    let end = callee.map_or(start, |callee| callee.addresses.end);
    let mut code = binary.decoder_at(start).into_iter().take_while(|one| one.ip() < end);
    let exit = code.find(|one| one.mnemonic() == Mnemonic::Ret);
    exit.and_then(|exit| exit.try_immediate(0).ok()).map_or(0, |bytes| bytes as i64)
}

impl Depths {
    fn merged(self, other: Self) -> Self {
        Self {
            rsp: self.rsp.filter(|_| self.rsp == other.rsp),
            rbp: self.rbp.filter(|_| self.rbp == other.rbp),
            callers_rbp: if self.callers_rbp == other.callers_rbp {
                self.callers_rbp
            } else {
                CallersRbp::Lost
            },
        }
    }

    fn after(
        self,
        binary: &Binary,
        instruction: &Instruction,
        info: &mut InstructionInfoFactory,
    ) -> Self {
        let word = binary.width().get_byte_count() as i64;
        let operand = |index| instruction.op_register(index).full_register();
        let depth_of = |register: Register| match register.full_register() {
            Register::RSP => self.rsp,
            Register::RBP => self.rbp,
            _ => None,
        };
        let raised = |depth: Option<i64>, bytes: i64| depth?.checked_sub(bytes);
        let immediate = instruction.try_immediate(1).ok().map(|value| i64::from(value as i32));
        let first = depth_of(operand(0));
        let result = match instruction.mnemonic() {
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => depth_of(operand(1)),
            Mnemonic::Add => immediate.and_then(|bytes| raised(first, bytes)),
            Mnemonic::Sub => immediate.and_then(|bytes| raised(first, -bytes)),
            Mnemonic::Lea if instruction.memory_index() == Register::None => {
                let displacement = instruction.memory_displacement32() as i32;
                raised(depth_of(instruction.memory_base()), displacement.into())
            }
            _ => None,
        };

        let mut next = self;
        let mut writes = |register| {
            info.info(instruction).used_registers().iter().any(|used| {
                used.register().full_register() == register
                    && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
            })
        };
        let pushed = -i64::from(instruction.stack_pointer_increment());
        let mut popped_rbp_from = None;
        match instruction.mnemonic() {
            Mnemonic::Call if !binary.pops_own_address(instruction) => {
                next.rsp = raised(self.rsp, popped_by_callee(binary, instruction));
            }
            Mnemonic::Leave => (next.rsp, popped_rbp_from) = (raised(self.rbp, word), self.rbp),
            Mnemonic::Pop if operand(0) == Register::RSP => next.rsp = None,
            _ if pushed != 0 => next.rsp = raised(self.rsp, -pushed),
            _ if operand(0) == Register::RSP && writes(Register::RSP) => next.rsp = result,
            _ => {}
        }
        let mut pushed_rbp_to = None;
        match (instruction.mnemonic(), operand(0)) {
            (Mnemonic::Push, Register::RBP) => pushed_rbp_to = next.rsp,
            (Mnemonic::Pop, Register::RBP) => popped_rbp_from = self.rsp,
            (Mnemonic::Enter, _) => pushed_rbp_to = raised(self.rsp, -word),
            _ => {}
        }
        let changes_rbp = writes(Register::RBP);
        if changes_rbp {
            next.rbp = result.or(pushed_rbp_to);
        }
        next.callers_rbp = match (self.callers_rbp, pushed_rbp_to) {
            (CallersRbp::InRegister, Some(depth)) => CallersRbp::Pushed(depth),
            (CallersRbp::InRegister, None) if changes_rbp => CallersRbp::Lost,
            (CallersRbp::Pushed(depth), _) if popped_rbp_from == Some(depth) => {
                CallersRbp::InRegister
            }
            (unchanged, _) => unchanged,
        };
        next
    }
}
