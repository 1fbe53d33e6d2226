//! Instructions that set rsp past live calls or off the stack: `longjmp`, unwinders, stack switches
//! and frames larger than the guard.

use crate::DamagedReturn;
use crate::guest::Guest;
use crate::op::Op;
use iced_x86::Mnemonic;
use stackmon_process::Memory;
use stackmon_process::layout::PAGE_BYTES;

impl Guest {
    /// Records that `op` is about to set rsp to `new_rsp`.
    #[cold]
    pub fn record_rsp_jump(&mut self, op: &Op, new_rsp: u64) {
        let old_rsp = self.cpu.rsp();
        if !self.stack.jumps_guard(old_rsp, new_rsp) {
            // After a stack switch, calls on the shadow stack may have ended and had their slots
            // reused.
            let is_reliable = !self.returned_without_call && !self.stack.has_switched_stacks;
            if is_reliable && self.damaged_return.is_none() && self.stack.contains(new_rsp) {
                self.damaged_return = self.find_corrupted_abandoned_frame(op, new_rsp);
            }
        } else if self.is_allocation(op, old_rsp.wrapping_sub(new_rsp)) {
            self.stack.record_depth(new_rsp, op.rip());
        } else if self.memory.get_protection(new_rsp.wrapping_sub(1)).write {
            self.stack.has_switched_stacks = true;
        }
    }

    /// Whether `op` lowers rsp by `byte_count` to allocate a frame, and not to switch stacks. LLVM
    /// computes the new rsp in another register, and the size is then still in a third.
    fn is_allocation(&self, op: &Op, byte_count: u64) -> bool {
        const MAX_ALIGNMENT_BYTES: u64 = 64;
        let width = self.cpu.width;
        let is_size = |value: u64| {
            width.truncate(byte_count.wrapping_sub(value)) <= MAX_ALIGNMENT_BYTES
                // A move to address 0 or just above it makes rsp itself look like the size.
                && width.truncate(value) < self.cpu.rsp() - PAGE_BYTES
        };
        matches!(op.code.mnemonic(), Mnemonic::Sub | Mnemonic::Add)
            || self.cpu.get_registers().general.into_iter().any(is_size)
    }

    /// Among the calls that `new_rsp` ends, finds the innermost whose return address or saved frame
    /// pointer is corrupted. No `ret` will read those words.
    fn find_corrupted_abandoned_frame(&self, op: &Op, new_rsp: u64) -> Option<DamagedReturn> {
        let word_bytes = self.cpu.width.get_byte_count();
        let read_word = |address| {
            let bytes = self.memory.get_readable_bytes(address, word_bytes)?;
            Some(bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
        };
        let calls = self.stack.calls();
        let mut abandoned = calls.iter().rev().take_while(|call| call.slot < new_rsp);
        // The innermost call is to the function that jumps. An unwinder overwrites its own frame.
        let mut callee = abandoned.next()?;
        for (call, call_count) in abandoned.zip((0..calls.len()).rev()) {
            let return_address = read_word(call.slot)?;
            // The caller's rbp is saved below the return address only if the function's rbp points
            // there.
            let has_frame_pointer = callee.frame_pointer == call.slot - word_bytes;
            let frame_pointer = if has_frame_pointer {
                read_word(callee.frame_pointer)?
            } else {
                call.frame_pointer
            };
            if (return_address, frame_pointer) != (call.return_address, call.frame_pointer) {
                return Some(DamagedReturn {
                    rip: callee.return_address - 1,
                    instructions: self.count_instructions_before(op),
                    return_address,
                    frame_pointer,
                    calls: calls.iter().take(call_count).collect(),
                });
            }
            callee = call;
        }
        None
    }
}
