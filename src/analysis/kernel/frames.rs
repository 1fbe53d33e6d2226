//! Unwinds a kernel's stacks, across interrupt frames and stack switches.

use super::nesting::describe_nested_interrupts;
use crate::backtrace::{Backtrace, Gap, OverflowCause, plain_frame};
use iced_x86::Mnemonic;
use stackmon::{Diagnosis, Extent, Frame, FrameState, InterruptFrame, Registers, Width};
use stackmon_binary::unwind::{self, KnownRegisters, Stop, Unwinder};
use stackmon_binary::{Binary, Place};

/// Real kernels switch stacks a few times, and corrupted memory could lead round for ever. An
/// interrupt on the same stack only leads upward, so any number of those is crossed.
const MAX_STACK_SWITCHES: usize = 16;

/// As much of a kernel's memory as can be had.
pub trait Stacks {
    fn read(&self, address: u64, width: Width) -> Option<u64>;

    /// Whether `address` is in the last 16 bytes of a stack, or just above them.
    fn is_at_top(&self, address: u64) -> bool;
}

/// Frames that have no names yet.
#[derive(Default)]
pub struct Frames {
    pub frames: Vec<Frame>,
    pub gaps: Vec<Gap>,
    pub incomplete_because: Option<String>,
    /// What is known of the registers of each interrupted frame, by its index.
    pub interrupted: Vec<(usize, KnownRegisters)>,
}

impl Frames {
    pub fn unwind(binary: &Binary, registers: &Registers, stacks: &dyn Stacks) -> Self {
        let read = |address| stacks.read(address, binary.width());
        let mut unwinder =
            Unwinder::new(binary, registers, read).switching_stacks(MAX_STACK_SWITCHES);
        let mut switch_count = 0;
        let (mut found, mut last) = (Self::default(), None);
        while let Some(frame) = unwinder.next() {
            let mut plain = plain_frame(&frame);
            if !frame.is_calling && last.is_some() {
                plain.state = FrameState::Interrupted;
                found.interrupted.push((found.frames.len(), frame.registers));
            }
            last = Some(frame);
            let has_failed = unwinder.stop().is_some_and(|stop| stop != Stop::Entry);
            let interrupt = interrupt_above(binary, &frame, has_failed, stacks);
            let is_upward =
                |it: &InterruptFrame| it.is_on_interrupted_stack() && it.rsp > frame.rsp;
            switch_count += usize::from(interrupt.as_ref().is_some_and(|it| !is_upward(it)));
            let is_crossed =
                |it: &InterruptFrame| is_upward(it) || switch_count <= MAX_STACK_SWITCHES;
            let Some(interrupt) = interrupt.filter(is_crossed) else {
                found.frames.push(plain);
                continue;
            };
            plain.bytes = interrupt.end_address.wrapping_sub(frame.rsp).try_into().unwrap_or(0);
            found.frames.push(plain);
            if interrupt.is_user_mode {
                return found;
            }
            let mut registers = unwinder.caller_registers();
            registers.set(Registers::RSP, Some(interrupt.rsp));
            unwinder.restart(interrupt.rip, registers);
        }
        let is_first_on_stack =
            last.and_then(|frame| frame.return_slot).is_some_and(|slot| stacks.is_at_top(slot));
        found.incomplete_because = match unwinder.stop() {
            None | Some(Stop::Entry) => None,
            Some(_) if is_first_on_stack => None,
            Some(Stop::NoRule(address)) if binary.instruction_at(address).is_none() => {
                Some(format!("{address:#x} is outside the kernel's code"))
            }
            Some(Stop::NoRule(address)) => Some(format!(
                "neither unwind rules nor a frame pointer lead on from {address:#x}; build with \
                 `-C force-frame-pointers=yes` or `-C force-unwind-tables=yes`, and do not strip"
            )),
            Some(stop) => Some(stop.to_string()),
        };
        found
    }

    /// What filled `stack`, if `diagnosis` says that it overflowed. A stack that only lacks space
    /// for one more exception frame has overflowed if nested interrupts filled it.
    pub fn explain_overflow(
        &self,
        binary: &Binary,
        stack: Extent,
        diagnosis: Diagnosis,
    ) -> Option<String> {
        match diagnosis {
            Diagnosis::Overflow => describe_nested_interrupts(binary, self, stack)
                .or_else(|| Some(self.find_overflow_cause(binary, stack)?.to_string())),
            Diagnosis::ExceptionFrameDoesNotFit => describe_nested_interrupts(binary, self, stack),
            Diagnosis::StrayAccess | Diagnosis::Other => None,
        }
    }

    /// What filled `stack`, judged by the frames on it alone.
    fn find_overflow_cause(&self, binary: &Binary, stack: Extent) -> Option<OverflowCause> {
        let is_on_it = |frame: &&Frame| {
            (stack.low..=stack.high).contains(&frame.rsp.wrapping_add(frame.bytes.into()))
        };
        let backtrace = Backtrace::new(
            binary,
            self.frames.iter().filter(is_on_it).map(|it| complete_probed_frame(binary, *it)),
        );
        match self.gaps.iter().any(|gap| gap.frames.is_some()) {
            // What is left can show a recursion, but not who took the most.
            true => backtrace
                .find_overflow_cause(0)
                .filter(|it| matches!(it, OverflowCause::Cycle(_) | OverflowCause::Recursion(_))),
            false => backtrace.find_overflow_cause(stack.get_byte_count()),
        }
    }

    /// Ends at a test's own function, since the runner's frames are the same for every test.
    pub fn leave_out_test_runner(&mut self, binary: &Binary) {
        const RUNNER_FRAMES: usize = 32;
        let name = |frame: &Frame| {
            binary
                .function_at(frame.address.wrapping_sub(1))
                .map(|it| it.name())
                .unwrap_or_default()
        };
        let start = self.frames.len().saturating_sub(RUNNER_FRAMES);
        let names: Vec<_> = self.frames[start..].iter().map(name).collect();
        let is_ours = |name: &String| name.contains("stackmon::machine::");
        let is_shim = |name: &String| name.contains("core::ops::function::FnOnce");
        let Some(runner) = names.iter().position(|it| it.contains("machine::harness::")) else {
            return;
        };
        if let Some(test) = names[..runner].iter().rposition(|it| !is_ours(it) && !is_shim(it)) {
            self.frames.truncate(start + test + 1);
            self.gaps.retain(|gap| gap.before <= start + test);
            self.incomplete_because = None;
        }
    }

    pub fn into_backtrace(self, binary: &Binary) -> Backtrace {
        let mut backtrace = Backtrace::new(
            binary,
            self.frames.into_iter().map(|it| complete_probed_frame(binary, it)),
        )
        .with_gaps(self.gaps);
        backtrace.incomplete_because = self.incomplete_because;
        backtrace
    }
}

/// A frame with stack probes grows a page at a time, and overflows halfway. This gives it its full size.
fn complete_probed_frame(binary: &Binary, frame: Frame) -> Frame {
    if frame.state == FrameState::Calling || frame.bytes == 0 {
        return frame;
    }
    let bytes = binary.get_probed_frame_bytes(frame.address).and_then(|it| it.try_into().ok());
    Frame { bytes: frame.bytes.max(bytes.unwrap_or(0)), ..frame }
}

/// Whether a place is in the code that turns `panic!` into a call of the panic handler.
pub fn is_panicking(place: &Place) -> bool {
    let name = place.function.as_deref().unwrap_or_default();
    name.starts_with("core::panicking::") || name.ends_with("rust_begin_unwind")
}

/// The interrupt that `frame` handles, if it is a handler's.
fn interrupt_above(
    binary: &Binary,
    frame: &unwind::Frame,
    has_failed: bool,
    stacks: &dyn Stacks,
) -> Option<InterruptFrame> {
    let read = |address| stacks.read(address, Width::Bits64);
    let slot = frame.return_slot.filter(|_| binary.width() == Width::Bits64)?;
    // Above what passes for the return address may lie a vector, an error code or padding.
    let (offset, interrupt) = [0, 8, 16, 24].into_iter().find_map(|offset| {
        Some((offset, InterruptFrame::from_memory(slot.checked_add(offset)?, read)?))
    })?;

    // An interrupt that has returned leaves its frame behind, so the code must be a handler's too.
    let function = binary.function_at(frame.code_address()).map(|it| it.addresses.clone());
    let returns_from_interrupt = || {
        let Some(function) = &function else { return false };
        let mut code =
            binary.decoder_at(function.start).into_iter().take_while(|it| it.ip() < function.end);
        code.any(|instruction| instruction.mnemonic() == Mnemonic::Iretq)
    };
    let is_call_elsewhere = || {
        let call = binary.call_before(interrupt.rip).filter(|call| call.is_call_near());
        call.zip(function.as_ref()).is_some_and(|(call, it)| call.near_branch_target() != it.start)
    };
    (has_failed || returns_from_interrupt() || (offset == 0 && is_call_elsewhere()))
        .then_some(interrupt)
}
