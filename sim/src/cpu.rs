//! The guest's register file.

use crate::flags::Flags;
use crate::fpu::Fpu;
use stackmon::{Registers, Width};

pub(crate) const RAX: u8 = 0;
pub(crate) const RCX: u8 = 1;
pub(crate) const RDX: u8 = 2;
pub(crate) const RBX: u8 = 3;
pub(crate) const RSP: u8 = 4;
pub(crate) const RBP: u8 = 5;
pub(crate) const RSI: u8 = 6;
pub(crate) const RDI: u8 = 7;
/// The index of a register that is always zero, for an absent base or index register.
pub(crate) const ZERO_REGISTER: u8 = 16;

/// Linux's selectors for user code and data.
pub(crate) const CODE32_SELECTOR: u16 = 0x23;
pub(crate) const DATA_SELECTOR: u16 = 0x2b;
pub(crate) const CODE64_SELECTOR: u16 = 0x33;

/// A segment register, in the order of their encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    Es,
    Cs,
    Ss,
    Ds,
    Fs,
    Gs,
}

impl Segment {
    pub const ALL: [Self; 6] = [Self::Es, Self::Cs, Self::Ss, Self::Ds, Self::Fs, Self::Gs];
}

/// The architectural state, apart from memory.
#[repr(C)]
pub(crate) struct Cpu {
    /// The 16 integer registers, then zeros. With 32 entries a mask replaces the bounds check.
    pub general: [u64; 32],
    /// Stale while a block runs, because each op holds its own address.
    pub rip: u64,
    pub flags: Flags,
    pub fpu: Fpu,
    pub segment_bases: [u64; 6],
    pub selectors: [u16; 6],
    /// The base of the descriptor that `set_thread_area` filled.
    pub thread_area: Option<u32>,
    pub width: Width,
}

impl Cpu {
    pub fn new(width: Width, registers: &Registers) -> Self {
        let (code, data) = match width {
            Width::Bits32 => (CODE32_SELECTOR, DATA_SELECTOR),
            Width::Bits64 => (CODE64_SELECTOR, 0),
        };
        let mut cpu = Self {
            general: [0; 32],
            rip: 0,
            flags: Flags::new(registers.rflags),
            fpu: Fpu::default(),
            segment_bases: [0; 6],
            selectors: [data, code, DATA_SELECTOR, data, 0, 0],
            thread_area: None,
            width,
        };
        cpu.set_registers(registers);
        cpu
    }

    pub fn get_registers(&self) -> Registers {
        let general = std::array::from_fn(|number| self.general[number]);
        Registers { general, rip: self.rip, rflags: self.flags.get_rflags() }
    }

    pub fn set_registers(&mut self, registers: &Registers) {
        self.general[..16]
            .copy_from_slice(&registers.general.map(|value| self.width.truncate(value)));
        self.rip = self.width.truncate(registers.rip);
        if registers.rflags != self.flags.get_rflags() {
            self.flags = Flags::new(registers.rflags);
        }
    }

    /// The low `size` bytes of a register.
    #[inline(always)]
    pub fn read_gpr(&self, register: u8, size: u8) -> u64 {
        self.general[usize::from(register & 31)] & get_mask(size)
    }

    /// The value that `register` would hold after [`Self::write_gpr`].
    #[inline(always)]
    pub fn merge_gpr(&self, register: u8, size: u8, value: u64) -> u64 {
        let preserved = if size < 4 { self.read_gpr(register, 8) & !get_mask(size) } else { 0 };
        preserved | value & get_mask(size)
    }

    /// Writes the low `size` bytes of `register`. A 4-byte write clears the upper half.
    #[inline(always)]
    pub fn write_gpr(&mut self, register: u8, size: u8, value: u64) {
        self.general[usize::from(register & 31)] = self.merge_gpr(register, size, value);
    }

    #[inline(always)]
    pub fn rsp(&self) -> u64 {
        self.read_gpr(RSP, 8)
    }

    #[inline(always)]
    pub fn rbp(&self) -> u64 {
        self.read_gpr(RBP, 8)
    }
}

/// A mask of the low `size` bytes, for a `size` from 1 to 8.
#[inline(always)]
pub(crate) const fn get_mask(size: u8) -> u64 {
    u64::MAX.wrapping_shr(get_unused_bits(size))
}

/// Sign-extends the low `size` bytes of `value`.
#[inline(always)]
pub(crate) const fn sign_extend(value: u64, size: u8) -> i64 {
    (value.wrapping_shl(get_unused_bits(size)) as i64).wrapping_shr(get_unused_bits(size))
}

#[inline(always)]
pub(crate) const fn get_unused_bits(size: u8) -> u32 {
    64u32.wrapping_sub(size as u32 * 8)
}
