//! Translates a trace: a sequence of instructions that continues past calls and branches.
//!
//! In the code for one instruction, everything that can fault precedes the first side effect, so
//! that the interpreter can run the instruction instead. A method that returns `None` has emitted
//! nothing.

use super::allow_list::{is_allowed, is_hint};
use super::assembler::{Assembler, ExitTrampolines, SCRATCH, emit, field, to_guest_operand};
use super::branches::SideExit;
use super::context::MAX_TRACE_LENGTH;
use super::invariants::{RegisterBounds, StackInvariants};
use super::operands::{RegisterRenaming, flatten_address};
use super::undefined_flags::{FlagGraph, FlagState, Node};
use crate::GuestMemory;
use crate::blocks::StopAddresses;
use crate::decode::fetch_instruction;
use iced_x86::{
    Code, Encoder, FlowControl, Instruction, InstructionInfoFactory, MemoryOperand, Mnemonic,
    OpAccess, OpKind, Register,
};
use stackmon::Width;

/// The guest state at an exit from the code that starts at `offset`.
#[derive(Clone, Copy)]
pub(super) struct ExitSite {
    pub offset: u32,
    /// The guest's next instruction.
    pub rip: u32,
    /// The number of executed instructions that the counters do not include yet. Negative if the
    /// counters are ahead.
    pub uncounted: i8,
    /// The guest register that is saved in the context, or `Register::None`.
    pub borrowed: Register,
    pub reason: ExitReason,
    pub flags: FlagState,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExitReason {
    Fault,
    /// The instruction has no translation, so the interpreter must run it.
    Untranslated,
    /// The edge with this index is not linked yet.
    Edge(u32),
}

/// A direct branch from one trace to another.
#[derive(Clone, Copy)]
pub(super) struct Edge {
    /// The offset of the end of the host branch instruction.
    pub end: u32,
    pub target: u32,
    pub invariants: StackInvariants,
    pub flags: FlagState,
}

/// The metadata of all translated traces.
#[derive(Default)]
pub(super) struct TraceTables {
    pub trampolines: ExitTrampolines,
    pub code_address: u32,
    pub fs_base: u64,
    /// Sorted by offset.
    pub exit_sites: Vec<ExitSite>,
    pub edges: Vec<Edge>,
    /// The invariants at indirect branches, indexed by `IndirectKey::invariants_index`.
    pub indirect_invariants: Vec<StackInvariants>,
    pub flag_graph: FlagGraph,
}

/// Where the trace continues after an instruction.
pub(super) enum Continuation {
    At(u32),
    End,
}

/// An emitted check of the free space below rsp, which can be patched to cover more bytes.
#[derive(Clone, Copy)]
pub(super) struct FreeSpaceCheck {
    /// The offset of the end of the check's displacement.
    end: u32,
    /// The change of rsp since the check.
    pub rsp_delta: i64,
}

pub(super) struct TraceBuilder<'a> {
    pub code: Assembler,
    pub tables: &'a mut TraceTables,
    pub invariants: StackInvariants,
    pub bounds: RegisterBounds,
    pub flags: FlagState,
    /// The address of the current instruction.
    pub rip: u32,
    pub uncounted: i8,
    /// The last free-space check, if no branch has followed it.
    pub last_check: Option<FreeSpaceCheck>,
    /// The address of each instruction so far, including the current one.
    pub visited: Vec<u32>,
    pub has_called: bool,
    pub side_exits: Vec<SideExit>,
    info: InstructionInfoFactory,
    trial_encoder: Encoder,
}

impl<'a> TraceBuilder<'a> {
    pub fn new(
        code: Assembler,
        rip: u32,
        invariants: StackInvariants,
        entry: Node,
        tables: &'a mut TraceTables,
    ) -> Self {
        Self {
            code,
            tables,
            invariants,
            bounds: RegisterBounds::default(),
            flags: FlagState::new(entry),
            rip,
            uncounted: 0,
            last_check: None,
            visited: Vec::new(),
            has_called: false,
            side_exits: Vec::new(),
            info: InstructionInfoFactory::new(),
            trial_encoder: Encoder::new(64),
        }
    }

    pub fn translate_trace(
        mut self,
        memory: &mut GuestMemory,
        stop_addresses: &StopAddresses,
    ) -> Vec<u8> {
        let first_edge = self.tables.edges.len();
        let fetch = |memory: &GuestMemory, rip| {
            let instruction = fetch_instruction(memory, Width::Bits64, rip).ok();
            instruction.filter(|found| !stop_addresses.contains(rip) && found.next_ip() < 1 << 32)
        };
        self.add_exit_site(ExitReason::Fault, Register::None);
        self.code.check_budget();
        loop {
            if self.visited.len() == MAX_TRACE_LENGTH {
                self.emit_trace_branch(Code::Jmp_rel32_64, self.rip, self.invariants);
                break;
            }
            self.visited.push(self.rip);
            let continuation = fetch(memory, self.rip.into()).and_then(|instruction| {
                memory.mark_decoded(instruction.ip()..instruction.next_ip());
                self.count_ahead(&instruction, fetch(memory, instruction.next_ip()));
                self.add_exit_site(ExitReason::Fault, Register::None);
                self.translate_instruction(&instruction)
            });
            match continuation {
                Some(Continuation::At(next)) => self.rip = next,
                Some(Continuation::End) => break,
                None => {
                    self.add_exit_site(ExitReason::Untranslated, Register::None);
                    self.code.emit_exit(self.tables.trampolines);
                    break;
                }
            }
        }
        self.emit_side_exits();
        for index in first_edge..self.tables.edges.len() {
            let edge = self.tables.edges[index];
            self.code.patch_displacement(edge.end, (self.code.offset - edge.end) as i32);
            self.rip = edge.target;
            self.flags = edge.flags;
            self.uncounted = 0;
            self.add_exit_site(ExitReason::Edge(index as u32), Register::None);
            self.code.emit_exit(self.tables.trampolines);
        }
        self.code.into_bytes()
    }

    pub fn add_exit_site(&mut self, reason: ExitReason, borrowed: Register) {
        let offset = self.code.offset;
        let exit_sites = &mut self.tables.exit_sites;
        exit_sites.pop_if(|empty| empty.offset == offset);
        exit_sites.push(ExitSite {
            offset,
            rip: self.rip,
            uncounted: self.uncounted,
            borrowed,
            reason,
            flags: self.flags,
        });
    }

    /// Updates the counters for a comparison and its branch before both, so that the CPU can
    /// macro-fuse the pair.
    fn count_ahead(&mut self, instruction: &Instruction, next: Option<Instruction>) {
        let is_counted = |next: Instruction| {
            next.is_jcc_short_or_near() && !self.should_unroll(next.near_branch_target())
        };
        if instruction.rflags_modified() != 0
            && instruction.flow_control() == FlowControl::Next
            && self.visited.len() < MAX_TRACE_LENGTH
            && next.is_some_and(is_counted)
        {
            self.code.emit_counter_update(self.uncounted + 2, false);
            self.uncounted = -2;
        }
    }

    fn translate_instruction(&mut self, instruction: &Instruction) -> Option<Continuation> {
        if instruction.flow_control() != FlowControl::Next {
            return self.translate_branch(instruction);
        }
        if !is_hint(instruction) {
            (self.translate_stack_operation(instruction))
                .or_else(|| self.emit_reencoded(instruction, false))
                .or_else(|| self.lower_instruction(instruction))?;
        }
        self.flags.apply_instruction(instruction);
        self.uncounted += 1;
        Some(Continuation::At(instruction.next_ip32()))
    }

    /// Re-encodes an allow-listed `instruction` for the host. With `moves_rsp`, the caller has
    /// checked its change of rsp.
    pub fn emit_reencoded(&mut self, instruction: &Instruction, moves_rsp: bool) -> Option<()> {
        if !is_allowed(instruction) {
            return None;
        }
        let info = self.info.info(instruction);
        let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory);
        let access = operand.map(|index| info.op_access(index as u32));
        let mut read_mask = 0u16;
        let mut changed_mask = 0u16;
        for used in info.used_registers().iter().filter(|used| used.register().is_gpr()) {
            let is_replaced = used.access() == OpAccess::Write && used.register().size() >= 4;
            read_mask |= u16::from(!is_replaced) * to_bit_mask(used.register());
            changed_mask |=
                u16::from(is_write_access(used.access())) * to_bit_mask(used.register());
        }
        if changed_mask & to_bit_mask(Register::RSP) != 0 && !moves_rsp {
            return None;
        }
        let address = self.get_memory_operand(instruction)?;
        let renaming = RegisterRenaming::new(instruction);
        let host =
            renaming.rewrite_instruction(instruction, address.as_ref(), &mut self.trial_encoder)?;

        let accessed = if instruction.mnemonic() == Mnemonic::Lea { None } else { address };
        self.prepare_access(&renaming, accessed.as_ref(), access.is_some_and(is_write_access));
        renaming.load_spilled(&mut self.code, |register| read_mask & to_bit_mask(register) != 0);
        self.code.emit_instruction(Ok(host));
        renaming
            .store_spilled(&mut self.code, |register| changed_mask & to_bit_mask(register) != 0);
        self.update_invariants(instruction, address.as_ref(), changed_mask);
        Some(())
    }

    /// Loads the 8-byte operand with the given `index` into r11.
    pub fn load_operand(&mut self, instruction: &Instruction, index: u32) -> Option<()> {
        let address = self.get_memory_operand(instruction)?;
        let renaming = RegisterRenaming::new(instruction);
        let host =
            renaming.rewrite_instruction(instruction, address.as_ref(), &mut self.trial_encoder)?;
        self.prepare_access(&renaming, address.as_ref(), false);
        renaming.load_spilled(&mut self.code, |_| true);
        match address.map(|address| renaming.rewrite_address(&address)) {
            Some(address) => emit!(self.code, Mov_r64_rm64, SCRATCH, to_guest_operand(address)),
            None => emit!(self.code, Mov_r64_rm64, SCRATCH, host.op_register(index)),
        }
        renaming.store_spilled(&mut self.code, |_| false);
        self.add_exit_site(ExitReason::Fault, Register::None);
        Some(())
    }

    /// The memory operand of `instruction`: `Some(None)` if it has none, and `None` if it cannot be
    /// translated.
    pub fn get_memory_operand(&self, instruction: &Instruction) -> Option<Option<MemoryOperand>> {
        if instruction.op_kinds().any(|kind| kind == OpKind::Memory) {
            flatten_address(instruction, self.tables.fs_base).map(Some)
        } else {
            Some(None)
        }
    }

    /// Saves a borrowed register if `renaming` needs one, and emits the checks for an access at
    /// `address`.
    pub fn prepare_access(
        &mut self,
        renaming: &RegisterRenaming,
        address: Option<&MemoryOperand>,
        is_write: bool,
    ) {
        if let Some(register) = renaming.get_borrowed_register() {
            emit!(self.code, Mov_rm64_r64, field!(borrowed), register);
            self.add_exit_site(ExitReason::Fault, register);
        }
        let Some(address) = address else { return };
        if let Some(offset) = self.invariants.get_stack_offset(address) {
            return self.require_free_bytes(if is_write { -offset } else { 0 });
        }
        let may_be_new_peak = is_write && !self.bounds.is_write_safe(address, &self.invariants);
        if may_be_new_peak || !self.bounds.is_within_margins(address, &self.invariants) {
            renaming
                .load_spilled(&mut self.code, |used| used == address.base || used == address.index);
            let host = renaming.rewrite_address(address);
            if may_be_new_peak && host.index == Register::None && host.displacement == 0 {
                self.code.check_write(host.base);
            } else {
                emit!(self.code, Lea_r64_m, SCRATCH, host);
                if may_be_new_peak {
                    self.code.check_write(SCRATCH)
                } else {
                    self.code.check_address()
                }
            }
        }
        self.bounds.record_access(address, is_write, &self.invariants);
    }

    /// Ensures that using `bytes` bytes below rsp is not a new peak, by emitting a check or
    /// widening the last one.
    pub fn require_free_bytes(&mut self, bytes: i64) {
        if bytes <= self.invariants.free_bytes {
            return;
        }
        let check = *self.last_check.get_or_insert_with(|| {
            self.code.check_free_space();
            FreeSpaceCheck { end: self.code.offset, rsp_delta: 0 }
        });
        self.code.patch_displacement(check.end, (check.rsp_delta - bytes) as i32);
        self.invariants.free_bytes = bytes;
    }

    /// Discards everything that is known about `register`, which must not be rsp.
    pub fn invalidate_register(&mut self, register: Register) {
        self.bounds.set_bound(register, None);
        if register.full_register() == Register::RBP {
            self.invariants.rbp = None;
        }
    }

    fn update_invariants(
        &mut self,
        instruction: &Instruction,
        address: Option<&MemoryOperand>,
        changed_mask: u16,
    ) {
        let previous = self.bounds;
        let source = self.get_copied_address(instruction);
        for register in (0..16).map(|index| Register::RAX + index) {
            if changed_mask & to_bit_mask(register) != 0 {
                self.bounds.set_bound(register, None);
            }
        }
        if let Some((register, magnitude)) =
            previous.get_result_bound(instruction, address, &self.invariants)
        {
            self.bounds.set_bound(register, Some(magnitude));
        }
        if let Some(source) = &source {
            self.bounds.inherit_write(instruction.op0_register(), source, &previous);
        }
        if changed_mask & to_bit_mask(Register::RBP) != 0 {
            self.invariants.rbp =
                source.and_then(|source| self.invariants.get_stack_offset(&source));
        }
    }
}

fn to_bit_mask(register: Register) -> u16 {
    1 << register.full_register().number()
}

fn is_write_access(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}
