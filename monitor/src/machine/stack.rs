//! Creates, registers and paints stacks.

use super::registry::{self, CANARY_BYTES, PinnedStack};
use super::{Error, PAGE_BYTES};
use crate::{Extent, PAINT, StackName, Usage};
use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;

/// A kernel's page tables and frame allocator, as [`Stack::map`] needs them.
///
/// # Safety
/// A page that `map` accepts must be writable memory that nothing else uses, and must stay mapped,
/// in every address space, until its stack is dropped.
pub unsafe trait Mapper {
    /// Whether `address` is mapped.
    fn is_mapped(&self, address: u64) -> bool;

    /// Maps a new 4 KiB page at `page`. Returns false on failure.
    fn map(&mut self, page: u64) -> bool;
}

/// A registered stack. Reports name it, and walks may read it.
///
/// Dropping it unregisters the stack and does not free its memory; [`keep`](Self::keep) registers
/// it permanently. The name is truncated to 24 bytes, and both ends are rounded inward to a
/// multiple of 16.
#[must_use = "dropping a stack removes it from the monitor; call `keep`"]
pub struct Stack(pub(super) PinnedStack);

impl Stack {
    /// Maps and paints a new stack. Its guard must be unmapped, and stay so.
    ///
    /// ```
    /// use stackmon::{Error, Extent, Mapper, Stack};
    ///
    /// /// Each task has 1 MiB of addresses, and only the top 16 KiB are mapped.
    /// fn task_stack(task: u64, mapper: &mut impl Mapper) -> Result<Stack, Error> {
    ///     let high = 0xffff_a000_0000_0000 + ((task + 1) << 20);
    ///     let extent = Extent { low: high - (16 << 10), high, guard_bytes: 1008 << 10 };
    ///     Stack::map("task", extent, mapper)
    /// }
    /// ```
    pub fn map(name: &str, extent: Extent, mapper: &mut impl Mapper) -> Result<Self, Error> {
        check_guard(extent, |address| mapper.is_mapped(address))?;
        let mut pages = (extent.low..extent.high).step_by(PAGE_BYTES as usize);
        if pages.clone().any(|page| mapper.is_mapped(page)) {
            return Err(Error::InUse);
        } else if !pages.all(|page| mapper.map(page)) {
            return Err(Error::NotMapped);
        }
        let mut stack = Self::register_stack(name, extent)?;
        // SAFETY: the pages are newly mapped.
        unsafe { stack.paint() };
        Ok(stack)
    }

    /// Registers an existing stack, and writes nothing to it. `is_mapped` is called for both ends
    /// of the stack and for the page below it.
    ///
    /// ```no_run
    /// use stackmon::{Extent, Stack};
    ///
    /// # fn is_mapped(address: u64) -> bool { address >= 0x20_1000 }
    /// let extent = Extent { low: 0x20_1000, high: 0x20_9000, guard_bytes: 4096 };
    /// // SAFETY: the kernel never unmaps this stack.
    /// unsafe { Stack::adopt("interrupts", extent, is_mapped) }?.keep();
    /// # Ok::<_, stackmon::Error>(())
    /// ```
    ///
    /// # Safety
    /// Every page of the stack must stay readable, in every address space, until this is dropped.
    pub unsafe fn adopt(
        name: &str,
        extent: Extent,
        is_mapped: impl Fn(u64) -> bool,
    ) -> Result<Self, Error> {
        check_guard(extent, &is_mapped)?;
        if !is_mapped(extent.low) || !is_mapped(extent.high - 1) {
            return Err(Error::NotMapped);
        }
        Self::register_stack(name, extent)
    }

    /// Registers and paints a stack that cannot have a guard. Its lowest 256 bytes become a canary,
    /// which [`check_canaries`](crate::check_canaries) verifies. A large frame can skip a canary.
    ///
    /// ```
    /// let memory = Box::leak(Box::new([0u128; 256])).as_mut_ptr_range();
    /// // SAFETY: the memory is never freed, and nothing else uses it.
    /// let stack = unsafe { stackmon::Stack::with_canary("heap", memory.start as u64..memory.end as u64) }?;
    /// assert_eq!(stack.usage().margin_bytes(), Some(4096 - 256));
    /// # Ok::<_, stackmon::Error>(())
    /// ```
    ///
    /// # Safety
    /// As for [`adopt`](Self::adopt) and [`paint`](Self::paint).
    pub unsafe fn with_canary(name: &str, memory: Range<u64>) -> Result<Self, Error> {
        let low = memory.start.saturating_add(CANARY_BYTES + 15) & !15;
        let extent = Extent { low, high: memory.end, guard_bytes: 0 };
        if extent.get_byte_count() < 16 {
            return Err(Error::TooSmall);
        }
        registry::check_free(low - CANARY_BYTES..memory.end)?;
        // SAFETY: guaranteed by the caller. Another CPU may check the canary once it is registered.
        unsafe { paint_memory(low - CANARY_BYTES..memory.end & !15, low - CANARY_BYTES) };
        let stack = Self::register_stack(name, extent)?;
        stack.0.0.is_painted.store(true, SeqCst);
        Ok(stack)
    }

    fn register_stack(full_name: &str, extent: Extent) -> Result<Self, Error> {
        let mut name = StackName::new();
        for character in full_name.chars() {
            if name.push(character).is_err() {
                break;
            }
        }
        registry::insert_stack(name, Extent { high: extent.high & !15, ..extent }).map(Self)
    }

    /// Fills the stack with [`PAINT`], which resets *touched*. If this CPU is running on the stack,
    /// the part above rsp is unchanged. A stack whose canary was overwritten is not painted at all,
    /// because this CPU may be running below it.
    ///
    /// # Safety
    /// The stack must be writable, and hold no frames of another task or CPU.
    pub unsafe fn paint(&mut self) {
        if self.0.is_canary_broken() {
            return;
        }
        let extent = self.extent();
        // SAFETY: guaranteed by the caller.
        unsafe {
            paint_memory(extent.low..extent.high, extent.get_guard_low() - self.get_canary_bytes())
        };
        self.0.0.is_painted.store(true, SeqCst);
    }

    /// Paints the stack and its canary, even after an overflow.
    ///
    /// # Safety
    /// It must be writable and unused.
    pub(super) unsafe fn reset_paint(&mut self) {
        let Extent { low, high, .. } = self.extent();
        let start = low - self.get_canary_bytes();
        // SAFETY: guaranteed by the caller.
        unsafe { paint_memory(start..high, start) };
        self.0.0.is_painted.store(true, SeqCst);
    }

    fn get_canary_bytes(&self) -> u64 {
        if self.extent().guard_bytes == 0 { CANARY_BYTES } else { 0 }
    }

    /// The stack's address range. A task's initial rsp is `extent().high`.
    pub fn extent(&self) -> Extent {
        *self.0.as_ref()
    }

    /// Measures the stack's usage.
    pub fn usage(&self) -> Usage {
        self.0.measure_usage()
    }

    /// Leaves the stack registered permanently, and returns its initial rsp.
    pub fn keep(self) -> u64 {
        core::mem::ManuallyDrop::new(self).extent().high
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.0.unregister_stack();
    }
}

impl core::fmt::Debug for Stack {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_tuple("Stack").field(self.0.get_info()).finish()
    }
}

fn check_guard(extent: Extent, is_mapped: impl Fn(u64) -> bool) -> Result<(), Error> {
    if extent.get_byte_count() < 16 {
        Err(Error::TooSmall)
    } else if !extent.low.is_multiple_of(PAGE_BYTES)
        || extent.low - extent.get_guard_low() < PAGE_BYTES
    {
        Err(Error::GuardIsPartial)
    } else if is_mapped(extent.low - PAGE_BYTES) {
        Err(Error::GuardIsMapped)
    } else {
        Ok(())
    }
}

/// Paints `memory`. An rsp from `lowest_rsp` up to its end means that this CPU is running on it, and
/// then only the part below rsp is painted.
///
/// # Safety
/// `memory` must be aligned, writable and unused, apart from this CPU's own live frames.
unsafe fn paint_memory(memory: Range<u64>, lowest_rsp: u64) {
    // SAFETY: guaranteed by the caller. The loop uses no stack, so it can paint up to rsp. Without
    // `nostack`, the compiler stores nothing below rsp.
    unsafe {
        asm!(
            "cmp rsp, {lowest_rsp}",
            "jb 2f",
            "cmp rsp, rcx",
            "cmovb rcx, rsp",
            "2: sub rcx, rdi",
            "jb 3f",
            "shr rcx, 3",
            "rep stosq",
            "3:",
            lowest_rsp = in(reg) lowest_rsp,
            inout("rdi") memory.start => _,
            inout("rcx") memory.end => _,
            in("rax") u64::from_le_bytes([PAINT; 8]),
        );
    }
}
