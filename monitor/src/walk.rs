//! The rbp walk from a set of registers, across interrupt frames and stack switches.

use crate::diagnosis::MAX_FRAME_BYTES;
use crate::{Chain, FrameLink, InterruptFrame, Registers, Stop, Width};
use core::ops::Range;
use serde::{Deserialize, Serialize};

/// The maximum number of stacks that one walk enters.
const MAX_STACKS: usize = 8;
/// The first page holds no code, and small integers are the most common invalid return addresses.
const MIN_CODE_ADDRESS: u64 = 4096;

/// A walk's access to the machine's memory.
pub trait Memory {
    /// The stack that holds `address`. Until the next call, only that stack is read.
    fn stack_at(&self, address: u64) -> Option<Range<u64>>;

    /// The word at `address`, which is aligned.
    fn read(&self, address: u64, width: Width) -> Option<u64>;

    /// The address range that contains all code, if it is known.
    fn get_code_range(&self) -> Option<Range<u64>> {
        None
    }
}

/// The stack frame of an active call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Frame {
    /// The code address at which the function is suspended.
    pub address: u64,
    /// The lowest address of the frame.
    pub rsp: u64,
    /// The size of the frame including its return address, or 0 if it is unknown.
    pub bytes: u32,
    /// What `address` means.
    pub state: FrameState,
}

/// Why a frame is suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum FrameState {
    /// The walk starts at this frame, and its address is the next instruction.
    Innermost,
    /// The function made a call, and the frame's address is the return address.
    Calling,
    /// The function was interrupted before the instruction at the frame's address.
    Interrupted,
}

/// Passes each frame to `emit`, innermost first, and returns why the walk ended.
///
/// The walk omits the caller of a function that has no frame pointer, or that is in its prologue or
/// epilogue. The host recovers those frames from unwind info.
///
/// ```
/// use stackmon::{Memory, Registers, Stop, Width};
///
/// struct StackCopy([u64; 4]);
///
/// impl Memory for StackCopy {
///     fn stack_at(&self, address: u64) -> Option<core::ops::Range<u64>> {
///         Some(0x1000..0x1020).filter(|stack| stack.contains(&address))
///     }
///
///     fn read(&self, address: u64, _: Width) -> Option<u64> {
///         self.0.get((address as usize - 0x1000) / 8).copied()
///     }
/// }
///
/// let registers = Registers { general: [0x1000; 16], rip: 0x9999, rflags: 0 };
/// let stack = StackCopy([0x1010, 0xaaaa, 0, 0xbbbb]);
/// let mut found = Vec::new();
/// let stop = stackmon::walk(&registers, Width::Bits64, &stack, |frame| found.push(frame.address));
/// assert_eq!((found, stop), (vec![0x9999, 0xaaaa, 0xbbbb], Stop::Null));
/// ```
pub fn walk(
    registers: &Registers,
    width: Width,
    memory: &impl Memory,
    emit: impl FnMut(Frame),
) -> Stop {
    let [address, rsp, rbp] =
        [registers.rip, registers.rsp(), registers.rbp()].map(|value| width.truncate(value));
    let frame = Frame { address, rsp, bytes: 0, state: FrameState::Innermost };
    let mut walker = Walker { memory, width, code: memory.get_code_range(), frame, emit };
    let stop = walker.walk_stacks(rbp);
    (walker.emit)(walker.frame);
    stop
}

struct Walker<'a, M, E> {
    memory: &'a M,
    width: Width,
    code: Option<Range<u64>>,
    /// The most recent frame. Its size is known once the next link is read.
    frame: Frame,
    emit: E,
}

impl<M: Memory, E: FnMut(Frame)> Walker<'_, M, E> {
    fn walk_stacks(&mut self, mut rbp: u64) -> Stop {
        let mut visited_ranges = [const { 0..0 }; MAX_STACKS];
        for index in 0..MAX_STACKS {
            let Some(stack) = self.memory.stack_at(rbp) else {
                return if rbp == 0 { Stop::Null } else { Stop::OutsideStack(rbp) };
            };
            let is_below_rsp = stack.contains(&self.frame.rsp) && rbp < self.frame.rsp;
            if is_below_rsp || visited_ranges[..index].iter().any(|range| range.contains(&rbp)) {
                return Stop::NoProgress(rbp);
            }
            let mut end = rbp;
            match self.walk_stack(rbp, &stack, &mut end) {
                Stop::OutsideStack(next) if !stack.contains(&next) => rbp = next,
                stop => return stop,
            }
            visited_ranges[index] = stack.start..end;
        }
        Stop::OutsideStack(rbp)
    }

    /// Walks the links within `stack`, and sets `end` to the top of the last frame visited.
    fn walk_stack(&mut self, rbp: u64, stack: &Range<u64>, end: &mut u64) -> Stop {
        let Self { memory, width, .. } = *self;
        let mut chain =
            Chain::new(width, rbp, stack.clone(), |address| memory.read(address, width));
        for link in &mut chain {
            if let Some(interrupt) = self.find_interrupt_frame(link, stack) {
                *end = interrupt.end_address;
                if !self.cross_interrupt_frame(interrupt, stack) {
                    return Stop::UserMode;
                }
            } else if link.return_address == 0 {
                return Stop::Null;
            } else if self.is_code(link.return_address) {
                *end = link.frame_pointer + 2 * width.get_byte_count();
                self.emit_frame(*end, stack);
                self.frame = Frame {
                    address: link.return_address,
                    rsp: *end,
                    bytes: 0,
                    state: FrameState::Calling,
                };
            } else {
                return Stop::NotCode(link.return_address);
            }
        }
        // An entry stub may push no link. If the CPU switched stacks, its interrupt frame is at the
        // top of the new stack.
        let top_frame =
            self.read_interrupt_frame(stack.end.wrapping_sub(InterruptFrame::BYTES), stack);
        let stop = chain.stop();
        if matches!(stop, Stop::Null | Stop::OutsideStack(_))
            && let Some(interrupt) =
                top_frame.filter(|frame| *end < frame.end_address && !stack.contains(&frame.rsp))
            && !self.cross_interrupt_frame(interrupt, stack)
        {
            return Stop::UserMode;
        }
        stop
    }

    /// Finds the interrupt frame of the handler that pushed `link`. Between the two there may be an
    /// error code, and the padding word that LLVM pushes after an error code.
    fn find_interrupt_frame(&self, link: FrameLink, stack: &Range<u64>) -> Option<InterruptFrame> {
        let was_called = self.code.is_some() && self.is_code(link.return_address);
        let return_slot = link.frame_pointer + 8;
        // The saved rip is at an odd multiple of 8, which leaves at most two of the three slots.
        if return_slot & 8 == 0 {
            return if was_called {
                None
            } else {
                self.read_interrupt_frame(return_slot + 8, stack)
            };
        }
        match self.read_interrupt_frame(return_slot, stack) {
            None if !was_called => self.read_interrupt_frame(return_slot.wrapping_add(16), stack),
            frame => frame,
        }
    }

    fn read_interrupt_frame(&self, address: u64, stack: &Range<u64>) -> Option<InterruptFrame> {
        let fits = stack.contains(&address) && stack.end - address >= InterruptFrame::BYTES;
        if !fits || self.width == Width::Bits32 {
            return None;
        }
        InterruptFrame::from_memory(address, |address| self.memory.read(address, Width::Bits64))
            .filter(|frame| frame.is_on_interrupted_stack() || frame.end_address == stack.end)
    }

    /// Moves to the interrupted frame. Returns false if that frame is in user mode.
    fn cross_interrupt_frame(&mut self, interrupt: InterruptFrame, stack: &Range<u64>) -> bool {
        self.emit_frame(interrupt.end_address, stack);
        let InterruptFrame { rip, rsp, .. } = interrupt;
        self.frame = Frame { address: rip, rsp, bytes: 0, state: FrameState::Interrupted };
        !interrupt.is_user_mode
    }

    /// Emits the current frame, which ends at the address `top`.
    fn emit_frame(&mut self, top: u64, stack: &Range<u64>) {
        let bytes = top.wrapping_sub(self.frame.rsp);
        // Only a frame that overflowed begins outside the stack that holds its top.
        let has_size = stack.contains(&self.frame.rsp) || self.frame.state != FrameState::Calling;
        if has_size && bytes <= MAX_FRAME_BYTES {
            self.frame.bytes = bytes as u32;
        }
        (self.emit)(self.frame);
    }

    fn is_code(&self, address: u64) -> bool {
        // A call that never returns may be the last instruction, so test the address before the
        // return address.
        let call = address.wrapping_sub(1);
        address > MIN_CODE_ADDRESS && self.code.as_ref().is_none_or(|code| code.contains(&call))
    }
}
