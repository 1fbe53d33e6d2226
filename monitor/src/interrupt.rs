//! The five words that the CPU pushes for an interrupt in long mode.

/// The state of the interrupted code, as saved in an interrupt frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InterruptFrame {
    /// The instruction to resume.
    pub rip: u64,
    /// The interrupted code's stack pointer.
    pub rsp: u64,
    /// Whether the interrupted code ran outside ring 0.
    pub is_user_mode: bool,
    /// The address just above the five words.
    pub end_address: u64,
}

impl InterruptFrame {
    /// The size of the frame, without an error code.
    pub const BYTES: u64 = 40;

    /// Reads the frame whose saved rip is at `address`, or returns `None` if the words are not a
    /// valid frame. A result is no proof of an active interrupt, because one that has returned
    /// leaves the same words on the stack.
    pub fn from_memory(
        address: u64,
        mut read_word: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Self> {
        const RFLAGS_FIXED_BITS: u64 = 1 << 1;
        const RFLAGS_VARIABLE_BITS: u64 = 0x3d_7fd5;
        // The CPU aligns rsp to 16 bytes before it pushes.
        let end_address = address
            .checked_add(Self::BYTES)
            .filter(|end_address| end_address.is_multiple_of(16))?;
        let mut read_field = |index: u64| read_word(address + 8 * index);
        let cs = read_field(1).filter(|cs| (8..=0xffff).contains(cs))?;
        read_field(2).filter(|rflags| rflags & !RFLAGS_VARIABLE_BITS == RFLAGS_FIXED_BITS)?;
        read_field(4).filter(|&ss| ss <= 0xffff && ss & 3 == cs & 3)?;
        Some(Self {
            rip: read_field(0)?,
            rsp: read_field(3)?,
            is_user_mode: cs & 3 != 0,
            end_address,
        })
    }

    /// Whether the CPU pushed the frame without switching stacks.
    pub const fn is_on_interrupted_stack(&self) -> bool {
        self.rsp & !15 == self.end_address
    }
}
