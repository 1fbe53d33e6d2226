//! CPU registers and exceptions, as plain data.

use core::fmt;
use serde::{Deserialize, Serialize};

/// The size of an address and of a stack slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Width {
    /// i386 code, or compatibility mode.
    Bits32,
    /// x86-64 code.
    Bits64,
}

impl Width {
    /// The size of a word: 4 or 8.
    pub const fn get_byte_count(self) -> u64 {
        match self {
            Self::Bits32 => 4,
            Self::Bits64 => 8,
        }
    }

    /// 32 or 64.
    pub const fn get_bit_count(self) -> u32 {
        self.get_byte_count() as u32 * 8
    }

    /// Clears the bits of `value` above this width.
    pub const fn truncate(self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - self.get_bit_count()))
    }
}

/// A snapshot of the integer registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Registers {
    /// In the order of their encoding: rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8 to r15.
    pub general: [u64; 16],
    /// The next instruction to run or, after a fault, the one that faulted.
    pub rip: u64,
    /// The flags.
    pub rflags: u64,
}

impl Registers {
    /// The stack pointer's index in [`general`](Self::general).
    pub const RSP: usize = 4;
    /// The frame pointer's index in [`general`](Self::general).
    pub const RBP: usize = 5;

    /// The stack pointer.
    pub const fn rsp(&self) -> u64 {
        self.general[Self::RSP]
    }

    /// The frame pointer.
    pub const fn rbp(&self) -> u64 {
        self.general[Self::RBP]
    }
}

/// A CPU exception, by its vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Exception(pub u8);

impl Exception {
    /// Division by zero, or quotient overflow.
    pub const DIVIDE_ERROR: Self = Self(0);
    /// A single step or a hardware breakpoint.
    pub const DEBUG: Self = Self(1);
    /// `int3`.
    pub const BREAKPOINT: Self = Self(3);
    /// `ud2`, or an invalid instruction encoding.
    pub const INVALID_OPCODE: Self = Self(6);
    /// A fault while the CPU was delivering another.
    pub const DOUBLE_FAULT: Self = Self(8);
    /// A non-canonical address based on rsp or rbp.
    pub const STACK_SEGMENT: Self = Self(12);
    /// Any other non-canonical address, a misaligned SSE operand or a privileged instruction.
    pub const GENERAL_PROTECTION: Self = Self(13);
    /// An access that the page tables forbid.
    pub const PAGE_FAULT: Self = Self(14);
    /// An unmasked x87 exception.
    pub const X87_FLOATING_POINT: Self = Self(16);
    /// An unmasked SSE exception.
    pub const SIMD_FLOATING_POINT: Self = Self(19);
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::DIVIDE_ERROR => "divide error",
            Self::DEBUG => "debug trap",
            Self::BREAKPOINT => "breakpoint",
            Self::INVALID_OPCODE => "invalid opcode",
            Self::DOUBLE_FAULT => "double fault",
            Self::STACK_SEGMENT => "stack-segment fault",
            Self::GENERAL_PROTECTION => "general-protection fault",
            Self::PAGE_FAULT => "page fault",
            Self::X87_FLOATING_POINT => "x87 floating-point error",
            Self::SIMD_FLOATING_POINT => "SIMD floating-point error",
            Self(vector) => return write!(f, "exception {vector}"),
        })
    }
}

/// The first exception of a failure, even if it escalated to a double fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Fault {
    /// The exception that the CPU raised.
    pub exception: Exception,
    /// The faulting address (CR2) of a page fault, or `None` for other exceptions.
    pub address: Option<u64>,
}
