//! The x87, MMX and SSE registers, and their image in memory.

/// The implemented bits of MXCSR.
pub(crate) const MXCSR_MASK: u32 = 0xffff;
/// The six exception bits, which have the same positions in MXCSR and in the x87 status and control
/// words.
pub(crate) const EXCEPTIONS: u16 = 0x3f;
/// Rounds to nearest with 64-bit precision, and masks every exception.
pub(crate) const DEFAULT_CONTROL_WORD: u16 = 0x37f;
const TOP_SHIFT: u32 = 11;
/// The error summary and busy bits of the status word.
const PENDING: u16 = 0x8080;
const X87_OFFSET: usize = 32;
const XMM_OFFSET: usize = 160;

#[derive(Clone)]
#[repr(C)]
pub(crate) struct Fpu {
    pub xmm: [u128; 16],
    /// 80 bits each, indexed by physical register number, as the MMX registers are.
    pub x87: [u128; 8],
    pub mxcsr: u32,
    pub control: u16,
    /// The status word, without TOP and without the derived bits [`PENDING`].
    pub status: u16,
    pub top: u8,
    /// One bit for each physical register that is not empty.
    pub occupied: u8,
    /// The addresses of the last non-control x87 instruction, and of the last memory operand of
    /// such an instruction.
    pub last_instruction: u32,
    pub last_operand: u32,
}

impl Default for Fpu {
    fn default() -> Self {
        Self {
            xmm: [0; 16],
            x87: [0; 8],
            mxcsr: 0x1f80,
            control: DEFAULT_CONTROL_WORD,
            status: 0,
            top: 0,
            occupied: 0,
            last_instruction: 0,
            last_operand: 0,
        }
    }
}

impl Fpu {
    /// The physical number of `st(index)`.
    #[inline(always)]
    pub fn to_physical(&self, index: u8) -> usize {
        usize::from(self.top.wrapping_add(index) & 7)
    }

    /// Whether an unmasked x87 exception will be delivered at the next x87 instruction.
    #[inline(always)]
    pub fn has_pending_exception(&self) -> bool {
        self.status & !self.control & EXCEPTIONS != 0
    }

    pub fn get_status_word(&self) -> u16 {
        self.status
            | u16::from(self.top) << TOP_SHIFT
            | if self.has_pending_exception() { PENDING } else { 0 }
    }

    pub fn set_status_word(&mut self, word: u16) {
        self.top = (word >> TOP_SHIFT) as u8 & 7;
        self.status = word & !(7 << TOP_SHIFT | PENDING);
    }

    pub fn set_control_word(&mut self, word: u16) {
        self.control = word & 0x1f3f | 0x40;
    }

    /// The number of bytes of the `fxsave` image that are in use with `xmm_count` SSE registers.
    pub const fn get_image_size(xmm_count: usize) -> usize {
        XMM_OFFSET + 16 * xmm_count
    }

    /// The image that `fxsave` writes. The last instruction's opcode and addresses are 0, as on
    /// older AMD CPUs.
    pub fn to_image(&self) -> [u8; 512] {
        let mut image = [0; 512];
        image[0..2].copy_from_slice(&self.control.to_le_bytes());
        image[2..4].copy_from_slice(&self.get_status_word().to_le_bytes());
        image[4] = self.occupied;
        image[24..28].copy_from_slice(&self.mxcsr.to_le_bytes());
        image[28..32].copy_from_slice(&MXCSR_MASK.to_le_bytes());
        let registers = (0..8).map(|index| self.x87[self.to_physical(index)]).chain(self.xmm);
        for (slot, register) in image[X87_OFFSET..].as_chunks_mut().0.iter_mut().zip(registers) {
            *slot = register.to_le_bytes();
        }
        image
    }

    /// Loads the registers as `fxrstor` does, from a whole image or its first
    /// [`Self::get_image_size`] bytes.
    pub fn restore_image(&mut self, image: &[u8]) {
        let word = |offset: usize| u16::from_le_bytes([image[offset], image[offset + 1]]);
        self.set_control_word(word(0));
        self.set_status_word(word(2));
        self.occupied = image[4];
        self.last_instruction = 0;
        self.last_operand = 0;
        self.mxcsr = word(24).into();
        let mut slots = image[X87_OFFSET..].as_chunks().0.iter().copied().map(u128::from_le_bytes);
        for (index, slot) in (0..8).zip(&mut slots) {
            self.x87[self.to_physical(index)] = slot & ((1 << 80) - 1);
        }
        self.xmm.iter_mut().zip(slots).for_each(|(register, slot)| *register = slot);
    }
}
