//! Translates control-flow instructions.
//!
//! A guest call becomes a host call with a [`HostFrame`] above it. So the CPU predicts returns, and
//! the host stack holds the innermost part of the shadow stack.

use super::assembler::{SCRATCH, STACK_POINTER, emit, field, make_operand, make_stack_operand};
use super::context::{HostFrame, MAX_TRACE_LENGTH};
use super::invariants::{RegisterBounds, StackInvariants};
use super::trace::{Continuation, Edge, ExitReason, TraceBuilder};
use super::undefined_flags::{FlagState, Node};
use iced_x86::Register::{R11D, RBP};
use iced_x86::{Code, Instruction, OpKind, Register};

/// The maximum unroll factor of a short loop. Later copies of the body need fewer checks.
const MAX_UNROLL_FACTOR: usize = 4;

/// An exit from an unrolled loop. It updates the counters itself, so that the loop body need not.
pub(super) struct SideExit {
    /// The offset of the end of the host branch instruction.
    end: u32,
    target: u32,
    invariants: StackInvariants,
    flags: FlagState,
    uncounted: i8,
}

impl TraceBuilder<'_> {
    pub fn translate_branch(&mut self, instruction: &Instruction) -> Option<Continuation> {
        let mut near = *instruction;
        near.as_near_branch();
        let target = u32::try_from(instruction.near_branch_target()).ok();
        let code = near.code();
        let next = instruction.next_ip32();
        match code {
            Code::Call_rel32_64 => self.translate_call(next, Some(target?)),
            Code::Call_rm64 => {
                self.load_target(instruction)?;
                self.translate_call(next, None)
            }
            Code::Jmp_rm64 => {
                self.load_target(instruction)?;
                self.code.emit_counter_update(self.uncounted + 1, false);
                self.emit_indirect_lookup(self.invariants);
                emit!(self.code, Jmp_rm64, SCRATCH);
                Some(Continuation::End)
            }
            Code::Retnq if self.invariants.slot.is_none_or(|slot| slot == 0) => {
                self.code.check_return(self.invariants.slot.is_some());
                self.move_rsp(8);
                self.code.emit_counter_update(self.uncounted + 1, false);
                self.tables.flag_graph.add_edge(self.flags, Node::RETURN);
                emit!(self.code, Retnq_imm16, size_of::<HostFrame>() as u32 - 8);
                Some(Continuation::End)
            }
            _ if near.op0_kind() != OpKind::NearBranch64 => None,
            Code::Jrcxz_rel8_64 => {
                self.emit_rcx_branch(true, target?, self.uncounted + 1);
                self.uncounted += 1;
                Some(Continuation::At(next))
            }
            _ if code.is_jmp_near() || code.is_jcc_near() => {
                Some(self.translate_jump(code, target?, next))
            }
            _ => None,
        }
    }

    /// Whether a branch to `target`, as the current instruction, is unrolled into this trace.
    pub fn should_unroll(&self, target: u64) -> bool {
        let copy_count = self.visited.iter().filter(|&&rip| rip == self.visited[0]).count();
        u64::from(self.visited[0]) == target
            && !self.has_called
            && copy_count < MAX_UNROLL_FACTOR
            && self.visited.len() / copy_count * (copy_count + 1) < MAX_TRACE_LENGTH
    }

    fn translate_jump(&mut self, code: Code, target: u32, next: u32) -> Continuation {
        self.uncounted += 1;
        let is_unrolled = self.should_unroll(target.into());
        if code.is_jcc_near() && is_unrolled {
            self.code.emit_branch(code.negate_condition_code(), 0);
            self.side_exits.push(SideExit {
                end: self.code.offset,
                target: next,
                invariants: self.invariants,
                flags: self.flags,
                uncounted: self.uncounted,
            });
            self.last_check = None;
            return Continuation::At(target);
        }
        if code.is_jmp_near() && (is_unrolled || !self.visited.contains(&target)) {
            return Continuation::At(target);
        }
        self.emit_trace_branch(code, target, self.invariants);
        if code.is_jmp_near() { Continuation::End } else { Continuation::At(next) }
    }

    /// Updates the counters, and emits a branch to an exit stub. Linking later redirects the branch
    /// to a trace.
    pub fn emit_trace_branch(&mut self, code: Code, target: u32, invariants: StackInvariants) {
        if self.uncounted != 0 {
            self.code.emit_counter_update(std::mem::take(&mut self.uncounted), code.is_call_near());
        }
        self.emit_edge(code, target, invariants);
    }

    /// Emits a branch to `target` that is taken when `rcx == 0` equals `if_zero`. Only the taken
    /// path adds `uncounted` to the counters.
    pub fn emit_rcx_branch(&mut self, if_zero: bool, target: u32, uncounted: i8) {
        const SHORT_JUMP: u32 = 2;
        const COUNT_AND_EDGE: u32 = 7 + 5;
        let taken = self.code.offset + if if_zero { 2 * SHORT_JUMP } else { SHORT_JUMP };
        let past = taken + COUNT_AND_EDGE;
        self.code.emit_branch(Code::Jrcxz_rel8_64, if if_zero { taken } else { past });
        if if_zero {
            self.code.emit_branch(Code::Jmp_rel8_64, past);
        }
        self.code.emit_counter_update(uncounted, false);
        self.emit_edge(Code::Jmp_rel32_64, target, self.invariants);
        assert_eq!(self.code.offset, past);
    }

    /// Emits the side exits, after the trace's last instruction.
    pub fn emit_side_exits(&mut self) {
        for SideExit { end, target, invariants, flags, uncounted } in
            std::mem::take(&mut self.side_exits)
        {
            self.flags = flags;
            self.code.patch_displacement(end, (self.code.offset - end) as i32);
            self.code.emit_counter_update(uncounted, false);
            self.emit_edge(Code::Jmp_rel32_64, target, invariants);
        }
    }

    fn emit_edge(&mut self, code: Code, target: u32, invariants: StackInvariants) {
        self.code.emit_branch(code, 0);
        self.tables.edges.push(Edge {
            end: self.code.offset,
            target,
            invariants,
            flags: self.flags,
        });
        self.last_check = None;
    }

    fn load_target(&mut self, instruction: &Instruction) -> Option<()> {
        self.load_operand(instruction, 0)?;
        emit!(self.code, Mov_rm64_r64, field!(target), SCRATCH);
        self.code.check_address();
        Some(())
    }

    fn emit_indirect_lookup(&mut self, invariants: StackInvariants) {
        let known = &mut self.tables.indirect_invariants;
        let index = known.iter().position(|other| *other == invariants).unwrap_or_else(|| {
            known.push(invariants);
            known.len() - 1
        });
        self.tables.flag_graph.add_edge(self.flags, Node::INDIRECT);
        self.code.emit_lookup(self.tables.code_address, index as u16);
    }

    /// Translates a call. If `target` is `None`, the call is indirect and the context holds its
    /// target.
    fn translate_call(&mut self, return_address: u32, target: Option<u32>) -> Option<Continuation> {
        self.require_free_bytes(8);
        emit!(self.code, Mov_r32_imm32, R11D, return_address);
        emit!(self.code, Mov_rm64_r64, make_stack_operand(-8), SCRATCH);
        emit!(self.code, Lea_r64_m, STACK_POINTER, make_operand(STACK_POINTER, -8));
        emit!(self.code, Push_r64, RBP);
        match target {
            Some(target) => emit!(self.code, Pushq_imm32, target as i32),
            None => emit!(self.code, Push_rm64, field!(target)),
        }
        emit!(self.code, Push_r64, STACK_POINTER);
        emit!(self.code, Push_r64, SCRATCH);
        self.code.emit_counter_update(std::mem::take(&mut self.uncounted) + 1, true);
        if let Some(target) = target {
            self.emit_edge(Code::Call_rel32_64, target, StackInvariants::AFTER_CALL);
        } else {
            self.emit_indirect_lookup(StackInvariants::AFTER_CALL);
            emit!(self.code, Call_rm64, SCRATCH);
        }
        // The `ret` has checked rsp and rbp, so the stack invariants hold again.
        self.rip = return_address;
        self.bounds = RegisterBounds::default();
        self.last_check = None;
        self.has_called = true;
        self.flags = FlagState::new(Node::RETURN);
        self.add_exit_site(ExitReason::Fault, Register::None);
        self.code.check_budget();
        Some(Continuation::At(return_address))
    }
}
