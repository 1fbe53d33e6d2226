//! The address map, the same for both engines and both widths.
//!
//! ```text
//! 0x0001_0000  the program, then its `brk` heap
//! 0x2000_0000  `mmap`, allocated downward, so that addresses made of ASCII bytes stay unmapped
//! 0xe000_0000  the guard: 256 MiB, so that a huge frame cannot skip it
//! 0xf000_0000  the stack, with arguments and environment above its start
//! ```
//! For a stack that does not fit there, the stack and the guard start at lower addresses.

use crate::LoadError;
use core::ops::Range;
use stackmon::Extent;

/// The unit of mapping and protection.
pub const PAGE_BYTES: u64 = 4096;
/// Every mapped address is below this.
pub const ADDRESS_SPACE_BYTES: u64 = 1 << 32;
/// The address range for a program's segments and its `brk` heap.
pub const PROGRAM_AREA: Range<u64> = 0x1_0000..0x2000_0000;
/// The load address of a position-independent program.
pub const PIE_BASE: u64 = 0x40_0000;
/// The unmapped space below the stack.
pub const GUARD_BYTES: u64 = 256 << 20;
/// How far below rsp a 64-bit leaf function may keep data.
pub const RED_ZONE_BYTES: u64 = 128;
/// The maximum stack size.
pub const MAX_STACK_BYTES: u64 = 1 << 30;
/// The maximum total size of a program's arguments, including their terminators.
pub const MAX_ARGUMENT_BYTES: usize = 128 << 10;

const DEFAULT_STACK_LOW: u64 = 0xf000_0000;
/// Leaves space above the stack for the longest argument list and its pointers.
const MAX_STACK_START: u64 = 0xffe0_0000;

/// The address range of a program's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The lowest usable address, on a page boundary.
    pub stack_low: u64,
    /// The program's initial rsp. Depths are measured down from this address.
    pub stack_start: u64,
}

impl Layout {
    /// Computes the layout for a stack of exactly `stack_bytes`.
    pub fn new(stack_bytes: u64) -> Result<Self, LoadError> {
        if stack_bytes == 0 || stack_bytes > MAX_STACK_BYTES || !stack_bytes.is_multiple_of(16) {
            return Err(LoadError::StackSize(stack_bytes));
        }
        let stack_low = DEFAULT_STACK_LOW.min(page_floor(MAX_STACK_START - stack_bytes));
        Ok(Self { stack_low, stack_start: stack_low + stack_bytes })
    }

    /// The addresses that frames can use.
    pub const fn get_stack_range(&self) -> Range<u64> {
        self.stack_low..self.stack_start
    }

    /// The stack and its guard as the monitor's [`Extent`].
    pub const fn get_extent(&self) -> Extent {
        Extent { low: self.stack_low, high: self.stack_start, guard_bytes: GUARD_BYTES }
    }

    /// The unmapped addresses below the stack.
    pub const fn get_guard_range(&self) -> Range<u64> {
        self.stack_low - GUARD_BYTES..self.stack_low
    }

    pub(crate) const fn get_mmap_area(&self) -> Range<u64> {
        PROGRAM_AREA.end..self.get_guard_range().start
    }
}

/// The start of the page that holds `address`.
pub const fn page_floor(address: u64) -> u64 {
    address & !(PAGE_BYTES - 1)
}

/// The whole pages that cover `length` bytes at `address`, if they lie in the address space.
pub fn get_covering_pages(address: u64, length: u64) -> Option<Range<u64>> {
    let end = address.checked_add(length).filter(|&end| end <= ADDRESS_SPACE_BYTES)?;
    Some(page_floor(address)..end.next_multiple_of(PAGE_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stack_size_is_exact_and_arguments_fit_above_it() {
        for size in [16, 4096, 4112, 8 << 20, 255 << 20, MAX_STACK_BYTES - 16, MAX_STACK_BYTES] {
            let layout = Layout::new(size).unwrap();
            assert_eq!(layout.stack_start - layout.stack_low, size);
            assert_eq!(layout.stack_low % PAGE_BYTES, 0);
            let max_argument_area_bytes = MAX_ARGUMENT_BYTES as u64 * 9;
            assert!(layout.stack_start + max_argument_area_bytes < ADDRESS_SPACE_BYTES);
        }
    }

    #[test]
    fn invalid_stack_sizes_are_rejected() {
        for size in [0, 8, 4100, MAX_STACK_BYTES + 16] {
            assert_eq!(Layout::new(size), Err(LoadError::StackSize(size)));
        }
    }
}
