//! Decides whether a fault is a stack overflow, and of which stack.

use crate::{Exception, Fault, Registers, Width};
use serde::{Deserialize, Serialize};

/// The maximum distance of rsp below its stack that counts as a large frame rather than as an
/// invalid rsp.
pub(crate) const MAX_FRAME_BYTES: u64 = 1 << 30;
/// The size of the frame that the CPU pushes for a page fault, after aligning rsp to 16.
pub(crate) const EXCEPTION_FRAME_BYTES: u64 = 48;

/// The address range of a stack and the size of its guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Extent {
    /// The lowest address of the stack.
    pub low: u64,
    /// The value of rsp when the stack is empty.
    pub high: u64,
    /// The number of unmapped bytes below `low`.
    pub guard_bytes: u64,
}

/// How a fault relates to a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Diagnosis {
    /// The stack overflowed.
    Overflow,
    /// An invalid pointer accessed the guard while the stack had free bytes.
    StrayAccess,
    /// A double fault: an interrupt or exception occurred when the stack had too few free bytes for
    /// the frame that the CPU pushes. The first event is unknown.
    ExceptionFrameDoesNotFit,
    /// The fault is unrelated to the stack's size.
    Other,
}

/// How a fault is associated with a stack, in order of increasing strength.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    RspOnStack,
    AccessInGuard,
    FrameSkipsGuard,
    ExceptionFrameDoesNotFit,
    FrameInGuard,
}

impl Extent {
    /// The size of the stack, without its guard.
    pub const fn get_byte_count(&self) -> u64 {
        self.high.saturating_sub(self.low)
    }

    /// Determines how `fault` relates to this stack.
    ///
    /// ```
    /// use stackmon::{Diagnosis, Exception, Extent, Fault, Registers, Width};
    ///
    /// let stack = Extent { low: 0x8000, high: 0xc000, guard_bytes: 0x1000 };
    /// let fault = Fault { exception: Exception::PAGE_FAULT, address: Some(0x7ff8) };
    /// let mut registers = Registers::default();
    /// registers.general[Registers::RSP] = 0x8000;
    /// assert_eq!(stack.diagnose(fault, &registers, Width::Bits64), Diagnosis::Overflow);
    /// registers.general[Registers::RSP] = 0xb000;
    /// assert_eq!(stack.diagnose(fault, &registers, Width::Bits64), Diagnosis::StrayAccess);
    /// ```
    pub fn diagnose(&self, fault: Fault, registers: &Registers, width: Width) -> Diagnosis {
        diagnose([*self], fault, registers, width).0
    }

    pub(crate) const fn get_guard_low(&self) -> u64 {
        self.low.saturating_sub(self.guard_bytes)
    }

    fn classify_fault(
        &self,
        fault: Fault,
        registers: &Registers,
        width: Width,
    ) -> Option<Evidence> {
        let [rsp, rbp] = [registers.rsp(), registers.rbp()].map(|value| width.truncate(value));
        let is_rsp_on_stack = (self.get_guard_low()..=self.high).contains(&rsp);
        // A frame larger than the guard moves rsp below the guard. Only rbp then identifies its
        // stack.
        let skips_guard = (self.low..self.high).contains(&rbp)
            && (self.low.saturating_sub(MAX_FRAME_BYTES)..self.get_guard_low()).contains(&rsp);
        let best_match = match (fault.exception, fault.address) {
            (Exception::PAGE_FAULT, Some(address)) if address < self.low => {
                // 32-bit code has no red zone, but `pushad` writes 32 bytes before esp moves.
                let red_zone = if width == Width::Bits64 { 128 } else { 32 };
                let is_in_frame = address >= rsp.saturating_sub(red_zone);
                let is_in_guard = address >= self.get_guard_low();
                if is_rsp_on_stack && (is_in_frame || (is_in_guard && rsp < self.low)) {
                    Some(Evidence::FrameInGuard)
                } else if skips_guard && is_in_frame {
                    Some(Evidence::FrameSkipsGuard)
                } else {
                    is_in_guard.then_some(Evidence::AccessInGuard)
                }
            }
            // CR2 may be stale from an earlier fault, so only rsp is used.
            (Exception::DOUBLE_FAULT, _) => {
                if is_rsp_on_stack && rsp.saturating_sub(width.get_byte_count()) < self.low {
                    Some(Evidence::FrameInGuard)
                } else if is_rsp_on_stack && !self.fits_exception_frame(rsp) {
                    Some(Evidence::ExceptionFrameDoesNotFit)
                } else {
                    skips_guard.then_some(Evidence::FrameSkipsGuard)
                }
            }
            _ => None,
        };
        best_match.or(is_rsp_on_stack.then_some(Evidence::RspOnStack))
    }

    pub(crate) const fn fits_exception_frame(&self, rsp: u64) -> bool {
        (rsp & !15).saturating_sub(self.low) >= EXCEPTION_FRAME_BYTES
    }
}

impl AsRef<Self> for Extent {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// Diagnoses `fault`, and returns the stack that it concerns or, if there is none, the stack in
/// use.
pub fn diagnose<S: AsRef<Extent>>(
    stacks: impl IntoIterator<Item = S>,
    fault: Fault,
    registers: &Registers,
    width: Width,
) -> (Diagnosis, Option<S>) {
    let mut strongest = None;
    let mut best_match = None;
    let mut skipped_stack = None;
    let mut is_rsp_in_any_stack = false;
    for stack in stacks {
        let extent = stack.as_ref();
        is_rsp_in_any_stack |=
            (extent.low..=extent.high).contains(&width.truncate(registers.rsp()));
        match extent.classify_fault(fault, registers, width) {
            Some(Evidence::FrameSkipsGuard) => skipped_stack = Some(stack),
            evidence if evidence > strongest => {
                strongest = evidence;
                best_match = Some(stack);
            }
            _ => {}
        }
    }
    // If rsp is inside a stack, then rbp is stale: code without frame pointers switched stacks.
    if skipped_stack.is_some()
        && !is_rsp_in_any_stack
        && strongest < Some(Evidence::FrameSkipsGuard)
    {
        return (Diagnosis::Overflow, skipped_stack);
    }
    let diagnosis = match strongest {
        Some(Evidence::FrameInGuard | Evidence::FrameSkipsGuard) => Diagnosis::Overflow,
        Some(Evidence::ExceptionFrameDoesNotFit) => Diagnosis::ExceptionFrameDoesNotFit,
        Some(Evidence::AccessInGuard) => Diagnosis::StrayAccess,
        Some(Evidence::RspOnStack) | None => Diagnosis::Other,
    };
    (diagnosis, best_match)
}
