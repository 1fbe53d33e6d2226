//! The guest state: everything that an instruction can change.

use crate::cpu::Cpu;
use crate::op::{BlockExit, Op};
use crate::stack::StackTracker;
use crate::watch::Watchpoints;
use crate::{DamagedReturn, GuestMemory};
use iced_x86::Mnemonic;
use stackmon::{Exception, Fault};
use std::ops::Range;

/// An instruction whose result differs between CPUs or between runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InexactInstruction {
    /// The instruction's address.
    pub address: u64,
    /// The instruction's mnemonic.
    pub mnemonic: Mnemonic,
}

#[repr(C)]
pub(crate) struct Guest {
    pub cpu: Cpu,
    pub stack: StackTracker,
    pub memory: GuestMemory,
    /// The number of instructions executed. While a block runs, the number at its start.
    pub instruction_count: u64,
    /// The block must exit after the current instruction, so that the dispatcher can handle an
    /// event.
    pub exit_requested: bool,
    /// The fault for [`BlockExit::Fault`] and [`BlockExit::Trap`].
    pub fault: Option<Fault>,
    pub watchpoints: Watchpoints,
    /// During a single step, the ranges that it has written.
    pub writes: Option<Vec<Range<u64>>>,
    pub damaged_return: Option<DamagedReturn>,
    pub returned_without_call: bool,
    pub first_inexact: Option<InexactInstruction>,
    /// The instruction count just after the latest inexact instruction.
    pub inexact_until: Option<u64>,
    pub is_privileged: bool,
    /// The instruction count at which the program's own trap flag stops it.
    pub trap_after: Option<u64>,
}

impl Guest {
    pub fn new(cpu: Cpu, stack: StackTracker, memory: GuestMemory) -> Self {
        Self {
            cpu,
            stack,
            memory,
            instruction_count: 0,
            exit_requested: false,
            fault: None,
            watchpoints: Watchpoints::default(),
            writes: None,
            damaged_return: None,
            returned_without_call: false,
            first_inexact: None,
            inexact_until: None,
            is_privileged: false,
            trap_after: None,
        }
    }

    /// The number of instructions executed before `op`, which is in the running block.
    pub fn count_instructions_before(&self, op: &Op) -> u64 {
        self.instruction_count + u64::from(op.position)
    }

    #[cold]
    pub fn raise_exception(&mut self, exception: Exception) -> BlockExit {
        self.fault = Some(Fault { exception, address: None });
        BlockExit::Fault
    }

    #[cold]
    pub fn raise_page_fault(&mut self, address: u64) -> BlockExit {
        self.fault = Some(Fault { exception: Exception::PAGE_FAULT, address: Some(address) });
        BlockExit::Fault
    }

    pub fn record_inexact(&mut self, op: &Op) {
        self.first_inexact
            .get_or_insert(InexactInstruction { address: op.rip(), mnemonic: op.code.mnemonic() });
        self.inexact_until = Some(self.count_instructions_before(op) + 1);
    }
}
