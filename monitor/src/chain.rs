//! The frame-pointer (rbp) walk within one stack.

use crate::Width;
use core::fmt;
use core::ops::Range;
use serde::{Deserialize, Serialize};

/// The saved rbp and the return address, which a call and `push rbp` store on the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameLink {
    /// The address of the caller's saved rbp. The return address is in the next word.
    pub frame_pointer: u64,
    /// The address at which the caller resumes.
    pub return_address: u64,
}

/// Why a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Stop {
    /// A frame pointer or return address is zero, which is how start-up code marks the outermost
    /// frame. Code without frame pointers can also have zero in rbp.
    Null,
    /// An interrupt frame returns to user mode.
    UserMode,
    /// This frame pointer is on no known stack.
    OutsideStack(u64),
    /// This frame pointer is not a multiple of the word size.
    Misaligned(u64),
    /// This frame pointer is not above the previous frame.
    NoProgress(u64),
    /// The stack could not be read at this frame pointer.
    Unreadable(u64),
    /// This return address is outside the code range.
    NotCode(u64),
}

impl Stop {
    /// Whether the chain ended normally, rather than at an invalid frame pointer or return address.
    pub const fn is_regular(self) -> bool {
        matches!(self, Self::Null | Self::UserMode)
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Null => f.write_str("the chain of frame pointers ends"),
            Self::UserMode => f.write_str("the interrupt came from user mode"),
            Self::OutsideStack(rbp) => write!(f, "frame pointer {rbp:#x} is on no known stack"),
            Self::Misaligned(rbp) => write!(f, "frame pointer {rbp:#x} is misaligned"),
            Self::NoProgress(rbp) => {
                write!(f, "frame pointer {rbp:#x} is not above the previous frame")
            }
            Self::Unreadable(rbp) => write!(f, "frame pointer {rbp:#x} cannot be read"),
            Self::NotCode(address) => write!(f, "return address {address:#x} is not in any code"),
        }
    }
}

/// Iterates over the saved frame pointers of one stack. It reads nothing outside the stack, and
/// each link must be above the previous one, so it terminates for any stack contents.
///
/// ```
/// use stackmon::{Chain, Stop, Width};
///
/// let stack = [0x1010, 0xaaaa, 0, 0xbbbb];
/// let read = |address: u64| stack.get((address as usize - 0x1000) / 8).copied();
/// let mut chain = Chain::new(Width::Bits64, 0x1000, 0x1000..0x1020, read);
/// assert!(chain.by_ref().map(|link| link.return_address).eq([0xaaaa, 0xbbbb]));
/// assert_eq!(chain.stop(), Stop::Null);
/// ```
pub struct Chain<R> {
    word_bytes: u64,
    rbp: u64,
    stack: Range<u64>,
    /// The range in which the next frame pointer must lie.
    valid_range: Range<u64>,
    read_word: R,
}

impl<R: FnMut(u64) -> Option<u64>> Chain<R> {
    /// Starts at `rbp`. `stack` is the address range in use, from rsp upward. `read_word` returns
    /// the word of `width` at an address in that range.
    #[inline]
    pub fn new(width: Width, rbp: u64, stack: Range<u64>, read_word: R) -> Self {
        let word_bytes = width.get_byte_count();
        let valid_range = stack.start.max(1)..stack.end.saturating_sub(2 * word_bytes - 1);
        Self { word_bytes, rbp, stack, valid_range, read_word }
    }

    /// Why the walk ended. Valid after the iterator has returned `None`.
    pub fn stop(&self) -> Stop {
        match self.rbp {
            0 => Stop::Null,
            rbp if !(self.stack.start..self.valid_range.end).contains(&rbp) => {
                Stop::OutsideStack(rbp)
            }
            rbp if rbp & (self.word_bytes - 1) != 0 => Stop::Misaligned(rbp),
            rbp if rbp < self.valid_range.start => Stop::NoProgress(rbp),
            rbp => Stop::Unreadable(rbp),
        }
    }
}

impl<R: FnMut(u64) -> Option<u64>> Iterator for Chain<R> {
    type Item = FrameLink;

    #[inline]
    fn next(&mut self) -> Option<FrameLink> {
        let frame_pointer = self.rbp;
        if !self.valid_range.contains(&frame_pointer) || frame_pointer & (self.word_bytes - 1) != 0
        {
            return None;
        }
        let return_address = (self.read_word)(frame_pointer + self.word_bytes)?;
        self.rbp = (self.read_word)(frame_pointer)?;
        self.valid_range.start = frame_pointer + 2 * self.word_bytes;
        Some(FrameLink { frame_pointer, return_address })
    }
}
