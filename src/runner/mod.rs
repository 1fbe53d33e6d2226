//! Builds and runs programs and kernels. The sim and metal return a run's state in the same types.

#[cfg(feature = "metal")]
pub mod boot;
pub mod kernel_file;
pub mod kernel_output;
#[cfg(feature = "metal")]
pub mod metal;
mod pipes;
pub mod program;
pub mod sim;
mod task;

pub use pipes::{Pipes, Recording};
pub use task::{Launch, Task};

use crate::backtrace::{Backtrace, plain_frame};
use rustc_hash::FxHashMap;
use serde::Serialize;
use stackmon::{CaughtException, Diagnosis, Exception, Registers, Width};
use stackmon_binary::Binary;
use stackmon_binary::unwind::{Stop, Unwinder};
use stackmon_process::layout::RED_ZONE_BYTES;
use stackmon_process::{Layout, Termination, UnsupportedSyscall};

/// What runs a program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// The emulator, which also knows every call and the exact peak.
    #[default]
    Sim,
    /// A real guarded stack under our kernel, in QEMU.
    Metal,
}

/// A program's state, as either engine gives it.
#[derive(Clone, Debug)]
pub struct Snapshot<Bytes = Vec<u8>> {
    /// The mode that it runs in.
    pub width: Width,
    /// In 32-bit mode, only what that mode has.
    pub registers: Registers,
    /// Where its stack is.
    pub layout: Layout,
    /// The depth of the deepest byte that lost its paint.
    pub touched_bytes: u64,
    /// The stack from the deepest touched byte up, with the arguments. Below it is only paint.
    pub written_stack: Bytes,
    /// By address, the words that unwinding needs from a stack that the program switched to.
    other_stack_words: FxHashMap<u64, u64>,
    /// See [`get_final_instruction_bytes`]. 0 while the program is running.
    final_instruction_bytes: u64,
}

/// What a program did.
#[derive(Clone, Debug)]
pub struct Run<Bytes = Vec<u8>> {
    /// Why it stopped.
    pub end: Termination,
    /// What that has to do with its stack.
    pub diagnosis: Diagnosis,
    /// Its state then.
    pub last: Snapshot<Bytes>,
    /// What it wrote to descriptor 1.
    pub stdout: Vec<u8>,
    /// What it wrote to descriptor 2.
    pub stderr: Vec<u8>,
    /// The calls that might have worked on Linux.
    pub unserved: Vec<UnsupportedSyscall>,
}

/// What a program did on metal.
pub struct MetalRun {
    /// What any engine can tell.
    pub run: Run,
    /// What the handler saw, after a fault.
    pub caught: Option<CaughtException>,
    /// The kernel's own rbp walk.
    pub walk: stackmon::Backtrace,
}

impl<Bytes: AsRef<[u8]>> Snapshot<Bytes> {
    /// Takes `stack` from the layout's low end to the end of the arguments.
    fn new<'a>(
        width: Width,
        raw: &Registers,
        layout: Layout,
        touched_bytes: u64,
        stack: &'a [u8],
    ) -> Self
    where
        Bytes: From<&'a [u8]>,
    {
        let paint_bytes = layout.stack_start - layout.stack_low - touched_bytes;
        let written_stack = Bytes::from(&stack[paint_bytes as usize..]);
        Self {
            width,
            registers: truncate_registers(raw, width),
            layout,
            touched_bytes,
            written_stack,
            other_stack_words: FxHashMap::default(),
            final_instruction_bytes: 0,
        }
    }

    /// If rsp is on a stack that the program switched to, keeps what unwinding reads there.
    /// `read_word` gives the word of the program's width at an address.
    fn capture_other_stack(&mut self, binary: &Binary, read_word: impl Fn(u64) -> Option<u64>) {
        if self.registers.rsp() >= self.layout.get_guard_range().start {
            return;
        }
        let mut words = FxHashMap::default();
        let read_and_keep = |address| {
            self.read_word(address)
                .or_else(|| Some(*words.entry(address).or_insert(read_word(address)?)))
        };
        Unwinder::new(binary, &self.registers, read_and_keep).for_each(drop);
        self.other_stack_words = words;
    }

    /// The address after the last byte of the stack's mapping.
    pub fn stack_end(&self) -> u64 {
        self.written_start() + self.written_stack.as_ref().len() as u64
    }

    /// The byte at `address`, if that is on the stack.
    pub fn read_byte(&self, address: u64) -> Option<u8> {
        match address.checked_sub(self.written_start()) {
            Some(offset) => self.written_stack.as_ref().get(usize::try_from(offset).ok()?).copied(),
            None => (address >= self.layout.stack_low).then_some(stackmon::PAINT),
        }
    }

    /// The word of the program's width at `address`, if that is on the stack.
    pub fn read_word(&self, address: u64) -> Option<u64> {
        let mut bytes = (0..self.width.get_byte_count())
            .rev()
            .map(|at| self.read_byte(address.checked_add(at)?));
        bytes.try_fold(0, |word, byte| Some(word << 8 | u64::from(byte?)))
    }

    /// Finds the frames from the registers and the stack's bytes alone.
    pub fn create_unwinder<'a>(
        &'a self,
        binary: &'a Binary,
    ) -> Unwinder<'a, impl FnMut(u64) -> Option<u64>> {
        let rip = self.registers.rip.wrapping_sub(self.final_instruction_bytes);
        Unwinder::new(binary, &Registers { rip, ..self.registers }, |address| {
            self.read_word(address).or_else(|| self.other_stack_words.get(&address).copied())
        })
        .ending_at(self.layout.stack_start)
    }

    /// The same frames, with names.
    pub fn get_backtrace(&self, binary: &Binary) -> Backtrace {
        let mut unwinder = self.create_unwinder(binary);
        let frames = unwinder.by_ref().map(|mut frame| {
            let guard_start = self.layout.get_guard_range().start;
            if !frame.is_calling {
                frame.rsp = self.get_rsp_after_probes(binary);
            } else if frame.rsp <= guard_start && frame.top > Some(guard_start) {
                // It switched stacks before its call, so its two ends are unrelated.
                frame.top = None;
            }
            plain_frame(&frame)
        });
        let mut backtrace = Backtrace::new(binary, frames);
        backtrace.incomplete_because = match unwinder.stop() {
            None | Some(Stop::Entry) => None,
            Some(stop) => Some(stop.to_string()),
        };
        backtrace
    }

    /// The rsp of the innermost frame once that is fully allocated.
    pub fn get_rsp_after_probes(&self, binary: &Binary) -> u64 {
        binary.get_rsp_after_probes(&self.registers, |address| self.read_word(address))
    }

    /// If `end` is the overflow of a stack that the program switched to, the depth of the faulting
    /// access on that stack. The access must lie in a frame that holds a return address at its
    /// top, which rules out a wild rsp.
    pub fn get_other_stack_overflow_bytes(&self, end: Termination, binary: &Binary) -> Option<u64> {
        let Termination::Fault(fault) = end else { return None };
        let (address, mut frames) = (fault.address?, self.create_unwinder(binary));
        let return_slot = frames.next()?.return_slot?;
        binary.instruction_at(*self.other_stack_words.get(&return_slot)?)?;
        let lowest = self.registers.rsp().saturating_sub(RED_ZONE_BYTES);
        if !(lowest..return_slot).contains(&address) {
            return None;
        }
        let tops = frames.map_while(|frame| frame.top);
        let top = tops.take_while(|&top| top <= self.layout.get_guard_range().start).last();
        Some(top.unwrap_or(return_slot + self.width.get_byte_count()).saturating_sub(address))
    }

    /// What `end`, reached in this state, has to do with the stack.
    fn diagnose(&self, end: Termination, binary: &Binary) -> Diagnosis {
        let Termination::Fault(fault) = end else { return Diagnosis::Other };
        if self.get_other_stack_overflow_bytes(end, binary).is_some() {
            return Diagnosis::Overflow;
        }
        match self.layout.get_extent().diagnose(fault, &self.registers, self.width) {
            Diagnosis::Other
                if fault.address.is_some_and(|at| self.is_in_vast_frame(at, binary)) =>
            {
                Diagnosis::Overflow
            }
            diagnosis => diagnosis,
        }
    }

    /// Whether `address` is in a frame that begins on the stack and reaches past its guard. A kernel
    /// cannot tell that from a wild rsp, but unwind rules can.
    fn is_in_vast_frame(&self, address: u64, binary: &Binary) -> bool {
        // Signed, since a frame of many gigabytes takes rsp below zero.
        let [rsp, address, floor] =
            [self.registers.rsp(), address, self.layout.get_guard_range().start]
                .map(|at| at as i64);
        let return_slot = || self.create_unwinder(binary).next()?.return_slot;
        rsp < floor
            && (rsp.saturating_sub(RED_ZONE_BYTES as i64)..self.layout.stack_low as i64)
                .contains(&address)
            && return_slot().is_some_and(|slot| self.layout.get_stack_range().contains(&slot))
    }

    fn written_start(&self) -> u64 {
        self.layout.stack_start - self.touched_bytes
    }
}

/// How far rip has advanced past the instruction that caused `end`. That instruction may be the last
/// of its function, and rip is then in a function that never ran.
fn get_final_instruction_bytes(end: Termination) -> u64 {
    match end {
        // `syscall` and `int 0x80`.
        Termination::Exit(_) | Termination::Signal(_) => 2,
        Termination::Fault(fault) if fault.exception == Exception::BREAKPOINT => 1,
        _ => 0,
    }
}

/// The part of `registers` that code of this width has.
pub fn truncate_registers(registers: &Registers, width: Width) -> Registers {
    let mut visible = *registers;
    if width == Width::Bits32 {
        visible.general[8..].fill(0);
        visible.general.iter_mut().for_each(|value| *value = width.truncate(*value));
    }
    visible
}

/// The name of the general register with this index in [`Registers::general`].
pub fn register_name(index: usize, width: Width) -> String {
    match (["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"].get(index), width) {
        (Some(name), Width::Bits32) => format!("e{name}"),
        (Some(name), Width::Bits64) => format!("r{name}"),
        (None, _) => format!("r{index}"),
    }
}
