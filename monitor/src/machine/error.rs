//! Errors from registering a stack or installing handlers.

use core::fmt;

/// A request that the monitor rejected. Nothing has been registered.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error {
    /// The page below the stack is mapped, so an overflow would not fault.
    GuardIsMapped,
    /// A guarded stack must start on a page boundary and have a guard of a page or more.
    GuardIsPartial,
    /// The stack's memory is not mapped, or the mapper could not map it.
    NotMapped,
    /// The memory is already in use.
    InUse,
    /// The stack is smaller than the minimum for its use.
    TooSmall,
    /// Every slot holds a stack; see [`add_slots`](crate::add_slots).
    NoFreeSlot,
    /// [`set_physical_memory_offset`](crate::set_physical_memory_offset) has not been called.
    NoPageTables,
    /// This CPU has not called [`set_fault_stack`](crate::set_fault_stack).
    NoFaultStack,
    /// The kernel uses all seven IST entries.
    NoFreeIstEntry,
    /// The loaded IDT has fewer than the 32 gates for exceptions.
    NoIdt,
    /// The CPU has no TSS, and its GDT has too many entries to copy.
    NoTss,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GuardIsMapped => "the guard page is mapped; unmap it, or use Stack::with_canary",
            Self::GuardIsPartial => "the guard must be whole pages; align the stack to 4096",
            Self::NotMapped => "the stack's pages are not mapped",
            Self::InUse => "the stack's memory is already in use",
            Self::TooSmall => "the stack is too small",
            Self::NoFreeSlot => "too many stacks; call add_slots",
            Self::NoPageTables => "call set_physical_memory_offset first",
            Self::NoFaultStack => "this CPU has no fault stack; call set_fault_stack first",
            Self::NoFreeIstEntry => "all seven IST entries are in use; free one",
            Self::NoIdt => "no IDT is loaded; load yours first, or call load_tables",
            Self::NoTss => "no TSS is loaded; load one first",
        })
    }
}

/// The same as `Display`, so that `unwrap` names the fix.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl core::error::Error for Error {}
