//! Registers of which only some are known, as in every frame but the innermost.

use stackmon::{Registers, Width};

/// The general registers, indexed as in [`Registers::general`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KnownRegisters {
    values: [u64; 16],
    known: u16,
}

impl KnownRegisters {
    /// All of `registers`.
    pub fn all(registers: &Registers, width: Width) -> Self {
        Self { values: registers.general.map(|value| width.truncate(value)), known: u16::MAX }
    }

    /// A register's value, if it is known.
    pub fn get(&self, index: usize) -> Option<u64> {
        (self.known & 1 << index != 0).then(|| self.values[index])
    }

    /// Sets or forgets a register.
    pub fn set(&mut self, index: usize, value: Option<u64>) {
        self.values[index] = value.unwrap_or(0);
        self.known = self.known & !(1 << index) | u16::from(value.is_some()) << index;
    }

    /// The index of the general register that DWARF calls `register`.
    pub fn index_of(register: gimli::Register, width: Width) -> Option<usize> {
        let number = usize::from(register.0);
        match width {
            Width::Bits32 => Some(number).filter(|&number| number < 8),
            Width::Bits64 => {
                [0, 2, 1, 3, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15].get(number).copied()
            }
        }
    }

    /// Only those that the System V ABI makes a function preserve.
    pub fn preserved(self, width: Width) -> Self {
        let callee_saved = match width {
            // ebx, ebp, esi, edi
            Width::Bits32 => 0x00e8,
            // rbx, rbp, r12 to r15
            Width::Bits64 => 0xf028,
        };
        Self { known: self.known & callee_saved, ..self }
    }
}
