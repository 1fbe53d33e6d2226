//! One frame's registers and memory, and which of its bytes were written.

use super::trace::{Activation, Trace};
use super::write_history::WriteRecord;
use super::{Role, Slot, Writer, extend_range};
use crate::runner::Snapshot;
use crate::util::text::Address;
use rustc_hash::FxHashMap;
use stackmon::{Registers, Width};
use stackmon_binary::variables::{FrameView, little_endian};
use stackmon_process::Memory;
use stackmon_sim::Call;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

/// The most bytes in one row.
pub const ROW_BYTES: u64 = 8;

/// Writers that have been named, by instruction and origin.
pub type Writers = RefCell<FxHashMap<(u32, u32), Rc<Writer>>>;

pub struct View<'a> {
    pub trace: &'a Trace<'a>,
    /// The other engine's registers and stack, which then stand in for the sim's.
    pub snapshot: Option<&'a Snapshot>,
    pub depth: usize,
    /// Covers all writable memory that has been read.
    pub read: RefCell<Range<u64>>,
}

impl<'a> View<'a> {
    /// The frame at `depth`, with the sim's own bytes.
    pub fn new(trace: &'a Trace<'a>, depth: usize) -> Self {
        Self { trace, snapshot: None, depth, read: RefCell::default() }
    }

    pub fn width(&self) -> Width {
        self.trace.sim.machine.width()
    }

    pub fn get_activation(&self) -> Option<&Activation> {
        self.trace.get_activation(self.depth)
    }

    /// `None` after a tail jump, since the call's registers were meant for another function.
    fn as_called(&self) -> Option<&Activation> {
        let binary = self.trace.code.binary;
        let running =
            self.pending_call().map_or(self.trace.get_current_address(), |c| c.return_address - 1);
        let was_called = binary.function_at(self.get_call()?.target) == binary.function_at(running);
        self.get_activation().filter(|_| was_called)
    }

    /// The call that made this frame.
    pub fn get_call(&self) -> Option<Call> {
        self.trace.calls.get(self.depth.checked_sub(1)?).copied()
    }

    /// The call that this frame is waiting for.
    pub fn pending_call(&self) -> Option<Call> {
        self.trace.calls.get(self.depth).copied()
    }

    pub fn rsp(&self) -> u64 {
        self.pending_call()
            .map_or(self.trace.registers().rsp(), |call| call.slot + self.width().get_byte_count())
    }

    pub fn rbp(&self) -> u64 {
        self.pending_call().map_or(self.trace.registers().rbp(), |call| call.frame_pointer)
    }

    /// Whether it was called on a stack of the program's own making, where writes are not recorded.
    pub fn is_on_other_stack(&self) -> bool {
        self.top() <= self.trace.stack().start
    }

    pub fn read_word(&self, address: u64) -> Option<u64> {
        Some(little_endian(&self.read(address..address + self.width().get_byte_count())?) as u64)
    }

    /// When the frame that owns `address` began, if the trace saw that. Arguments are the caller's.
    fn get_frame_start_time(&self, address: u64) -> Option<u32> {
        if self.is_on_other_stack() {
            return None;
        }
        let depth = self.depth.saturating_sub((address >= self.top()).into());
        self.trace.get_activation(depth)?.start_time
    }

    /// The last write to `address`, if that was in the life of its frame.
    pub fn get_write(&self, address: u64) -> Option<WriteRecord> {
        self.trace.write_history.get(address, self.get_frame_start_time(address).unwrap_or(0))
    }

    /// The same for the byte among `addresses` that was written last.
    pub fn get_latest_write(&self, addresses: &Range<u64>) -> Option<(u64, WriteRecord)> {
        self.trace
            .write_history
            .get_latest(addresses, self.get_frame_start_time(addresses.start).unwrap_or(0))
    }

    /// A slot with its bytes and their history, and as yet no value.
    pub fn create_slot(&self, addresses: Range<u64>, role: Role, name: String) -> Slot {
        let (start, size) = (addresses.start, addresses.end - addresses.start);
        let state = |mark: Option<WriteRecord>| {
            mark.map(|_| true).or(self.get_frame_start_time(start).map(|_| false))
        };
        let bytes = (size <= ROW_BYTES).then(|| self.read(addresses.clone())).flatten();
        let (written, latest) = match bytes {
            Some(_) => {
                let write_history = addresses.map(|address| self.get_write(address));
                (
                    write_history.clone().map(state).collect(),
                    write_history.flatten().max_by_key(|mark| mark.time),
                )
            }
            None => {
                let latest = self.get_latest_write(&addresses).map(|(_, mark)| mark);
                (vec![state(latest)], latest)
            }
        };
        Slot {
            address: Address(start),
            size,
            role,
            name,
            type_name: String::new(),
            value: String::new(),
            bytes: bytes.unwrap_or_default(),
            repeat: 1,
            written,
            writer: latest.map(|mark| self.get_writer(mark)),
            red_zone: start + size <= self.rsp(),
            expected: None,
            overrun_of: None,
        }
    }

    pub fn get_writer(&self, mark: WriteRecord) -> Rc<Writer> {
        let name = || {
            let (code, memory) = (&self.trace.code, self.trace.sim.machine.memory());
            let [site, origin] = [mark.instruction, mark.origin].map(|at| code.get_site(at.into()));
            let called = || {
                code.get_callee_name(&origin.instruction, memory).unwrap_or(site.function.clone())
            };
            // A line of a library's file would be taken for one of the user's.
            let place = (!origin.is_library).then(|| origin.get_place());
            Rc::new(Writer {
                address: Address(mark.instruction.into()),
                instruction: code.format_instruction(&site.instruction, memory),
                function: site.function.clone(),
                library_call: (mark.origin != mark.instruction).then(called),
                file: place.and_then(|place| place.file.clone()),
                line: place.and_then(|place| place.line),
            })
        };
        self.trace
            .writers
            .borrow_mut()
            .entry((mark.instruction, mark.origin))
            .or_insert_with(name)
            .clone()
    }
}

impl FrameView for View<'_> {
    fn register(&self, index: usize) -> Option<u64> {
        match index {
            Registers::RSP => Some(self.rsp()),
            // Before the prologue and after the epilogue, it would lead into the caller's frame.
            Registers::RBP => {
                let is_callers = |call: Call| call.frame_pointer == self.rbp();
                (!self.get_call().is_some_and(is_callers)).then(|| self.rbp())
            }
            _ if self.pending_call().is_some() => {
                self.trace.get_activation(self.depth + 1)?.at_call.get(index)
            }
            _ => Some(
                self.snapshot.map_or(self.trace.registers(), |it| &it.registers).general[index],
            ),
        }
    }

    fn register_at_call(&self, index: usize) -> Option<u64> {
        self.as_called()?.at_call.get(index)
    }

    fn float_registers(&self) -> Option<[u8; 512]> {
        match self.pending_call() {
            Some(_) => {
                self.trace.get_activation(self.depth + 1)?.floats_at_call.as_deref().copied()
            }
            None => Some(self.trace.sim.machine.fxsave()),
        }
    }

    fn float_registers_at_call(&self) -> Option<[u8; 512]> {
        self.as_called()?.floats_at_call.as_deref().copied()
    }

    fn top(&self) -> u64 {
        self.trace.get_frame_top(self.depth)
    }

    fn read(&self, addresses: Range<u64>) -> Option<Vec<u8>> {
        let memory = self.trace.sim.machine.memory();
        let bytes = memory.get_readable_bytes(addresses.start, addresses.end - addresses.start)?;
        if !bytes.is_empty() && memory.get_protection(addresses.start).write {
            extend_range(&mut self.read.borrow_mut(), &addresses);
        }
        let theirs = self.snapshot.and_then(|it| addresses.map(|at| it.read_byte(at)).collect());
        theirs.or_else(|| Some(bytes.to_vec()))
    }
}
