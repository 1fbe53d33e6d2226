//! Explains a paused kernel that has said nothing itself, from its registers and memory.

use super::unguarded;
use crate::analysis::kernel::finding::{Finding, Stack, Verdict, describe_fault};
use crate::analysis::kernel::frames::{Frames, Stacks, is_panicking};
use crate::analysis::kernel::nesting::describe_nested_interrupts;
use crate::backtrace::Backtrace;
use crate::runner::boot::{Cpu, Guest, StopReason};
use crate::runner::kernel_file::Kernel;
use crate::util::text::Address;
use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, Register};
use stackmon::{Diagnosis, Exception, Extent, Fault, Frame, Registers};
use stackmon_binary::Binary;
use stackmon_binary::unwind::KnownRegisters;
use stackmon_process::layout::{PAGE_BYTES, page_floor};

/// How far from its frames a stack's end is looked for.
const SEARCH_BYTES: u64 = 16 << 20;

/// Of nested interrupts, this many innermost ones and the outermost one are examined.
const MAX_EXAMINED_INTERRUPTS: usize = 16;

/// The instruction that the CPU, or a handler, was stopped by.
struct Crash {
    /// Its frame.
    index: usize,
    /// `None` if it does nothing that must fault.
    fault: Option<Fault>,
    diagnosis: Diagnosis,
    stack: Option<Extent>,
}

/// Looks at every CPU, and reports the one that has the most to tell.
pub fn diagnose_crash(stop_reason: &StopReason, kernel: &Kernel, guest: &Guest) -> Finding {
    let cpus = Cpu::read_all(guest.qmp).unwrap_or_default();
    let each = cpus.iter().map(|cpu| {
        guest.select_cpu(cpu);
        let (mut weight, mut finding) = diagnose_cpu(stop_reason, kernel, guest, cpu);
        if matches!(stop_reason, StopReason::TripleFault)
            && !finding.backtrace_complete
            && let Some(overflow) = unguarded::diagnose_overflow(&kernel.binary, guest, cpu)
        {
            (weight, finding) = (u8::MAX, overflow);
        }
        if cpus.len() > 1 {
            finding.details.push(format!("this is CPU {} of {}", cpu.index, cpus.len()));
        }
        ((weight, finding.backtrace.get_depth() > 0, !cpu.is_halted), finding)
    });
    let best = each.rev().max_by_key(|(weight, _)| *weight).map(|(_, finding)| finding);
    best.unwrap_or_else(|| create_generic_finding(stop_reason, "a place that QEMU does not tell"))
}

fn diagnose_cpu(
    stop_reason: &StopReason,
    kernel: &Kernel,
    guest: &Guest,
    cpu: &Cpu,
) -> (u8, Finding) {
    let Registers { rip, .. } = cpu.registers;
    let Some(binary) = find_in_memory(&kernel.binary, guest, cpu) else {
        let (place, causes) = match guest.is_mapped(rip) {
            true => {
                ("outside the kernel's code", "the firmware or the bootloader never started it")
            }
            false => (
                "where nothing is mapped",
                "it jumped there, or its page tables are wrong or overwritten, as by a stack without a guard",
            ),
        };
        let mut finding = create_generic_finding(stop_reason, &format!("{rip:#x}, {place}"));
        let name = &kernel.name;
        finding
            .details
            .push(format!("either {causes}, or the image holds another build than {name}"));
        return (0, finding);
    };
    let frames = Frames::unwind(&binary, &cpu.registers, guest);
    let own = (0, KnownRegisters::all(&cpu.registers, binary.width()));
    let own = matches!(stop_reason, StopReason::TripleFault).then_some(own);
    // The outermost crash is the cause of those inside it.
    let crashes = own
        .iter()
        .chain(frames.interrupted.iter().take(MAX_EXAMINED_INTERRUPTS))
        .chain(frames.interrupted.iter().skip(MAX_EXAMINED_INTERRUPTS).next_back())
        .map(|&(index, registers)| Crash::new(&binary, guest, &frames, index, registers));
    let crash = crashes.max_by_key(Crash::get_priority).filter(|crash| crash.get_priority() > 0);
    let crash = crash.map(|crash| (frames.frames[crash.index], crash));
    let place =
        |from: usize| Backtrace::new(&binary, frames.frames[from..].iter().take(32).copied());
    let crash_place = crash.as_ref().map(|(_, crash)| place(crash.index).describe_location());
    let mut outside_panic = place(0);
    let has_panicked = outside_panic.start_outside(is_panicking);

    let mut finding = create_generic_finding(stop_reason, &place(0).describe_location());
    let mut weight = u8::from(has_panicked);
    if has_panicked && !matches!(stop_reason, StopReason::TripleFault) {
        finding.details = vec![format!("its panic handler {}", describe_stop_reason(stop_reason))];
        (finding.verdict, finding.summary) =
            (Some(Verdict::Panic), format!("in {}", outside_panic.describe_location()));
    }
    if let Some(((frame, crash), place)) = crash.zip(crash_place) {
        weight = 1 + crash.get_priority();
        let explain = |stack| frames.explain_overflow(&binary, stack, crash.diagnosis);
        finding.advice = crash.stack.and_then(explain);
        crash.write_into(&mut finding, stop_reason, frame, &place);
    }
    (weight, finding.with_backtrace(frames.into_backtrace(&binary)))
}

/// The finding when all that is known is the place.
fn create_generic_finding(stop_reason: &StopReason, place: &str) -> Finding {
    match stop_reason {
        StopReason::TripleFault => Finding {
            details: vec![
                "an exception or interrupt came, and no working handler took it".to_owned(),
            ],
            ..Finding::new(Verdict::TripleFault, format!("in {place}"))
        },
        StopReason::Timeout(limit) => {
            Finding::new(Verdict::Timeout, format!("after {limit:?} it was still in {place}"))
        }
        _ => Finding::new(
            Verdict::Halted,
            format!("it stopped for good, with interrupts off, in {place}"),
        ),
    }
}

fn describe_stop_reason(stop_reason: &StopReason) -> &'static str {
    match stop_reason {
        StopReason::TripleFault => "ended in a triple fault",
        StopReason::Timeout(_) => "ran until the time was up",
        _ => "halted",
    }
}

impl Crash {
    fn new(
        binary: &Binary,
        guest: &Guest,
        frames: &Frames,
        index: usize,
        known: KnownRegisters,
    ) -> Self {
        let frame = frames.frames[index];
        let general = std::array::from_fn(|index| known.get(index).unwrap_or(0));
        let registers = Registers { general, rip: frame.address, rflags: 0 };
        let fault = certain_fault(binary, guest, frame.address, known);
        let stack = stack_of(guest, &frames.frames[index..], frames.incomplete_because.is_none());
        // If the instruction is harmless, what failed may be the push of an interrupt frame.
        let unknown = Fault { exception: Exception::DOUBLE_FAULT, address: None };
        let diagnose =
            |stack: Extent| stack.diagnose(fault.unwrap_or(unknown), &registers, binary.width());
        let diagnosis = stack.map_or(Diagnosis::Other, diagnose);
        // Whatever caused the last of many nested exceptions, the push of its frame overflowed.
        if let Some(extent) = stack
            && diagnosis != Diagnosis::Overflow
            && extent.diagnose(unknown, &registers, binary.width()) != Diagnosis::Other
            && describe_nested_interrupts(binary, frames, extent).is_some()
        {
            return Self { index, fault: None, diagnosis: Diagnosis::Overflow, stack };
        }
        Self { index, fault, diagnosis, stack }
    }

    fn get_priority(&self) -> u8 {
        match (self.diagnosis, self.fault) {
            (Diagnosis::Overflow, _) => 2,
            (Diagnosis::Other, None) => 0,
            _ => 1,
        }
    }

    fn write_into(
        &self,
        finding: &mut Finding,
        stop_reason: &StopReason,
        frame: Frame,
        place: &str,
    ) {
        finding.stack = self.stack.map(|stack| Stack {
            name: None,
            low: Address(stack.low),
            bytes: stack.get_byte_count(),
            touched_bytes: None,
            margin_bytes: None,
            canary_broken: false,
        });
        let subject = finding.stack.as_ref().map(Stack::format_subject).unwrap_or_default();
        let fault =
            self.fault.unwrap_or(Fault { exception: Exception::DOUBLE_FAULT, address: None });
        finding.summary = describe_fault(fault, self.diagnosis, &subject, place);
        if self.diagnosis == Diagnosis::Overflow {
            finding.verdict = Some(Verdict::Overflow);
        }
        let address =
            fault.address.map(|at| format!(", fault address {at:#x}")).unwrap_or_default();
        let course = match self.index {
            0 => "no working handler took it, so it became a triple fault".to_owned(),
            _ => format!(
                "the kernel's own handler took it, and {}",
                describe_stop_reason(stop_reason)
            ),
        };
        finding.details = vec![format!("{course}: rsp {:#x}{address}", frame.rsp)];
    }
}

/// The fault that the instruction at `rip` raises for certain. CR2 cannot tell: each later fault
/// overwrites it.
fn certain_fault(
    binary: &Binary,
    guest: &Guest,
    rip: u64,
    registers: KnownRegisters,
) -> Option<Fault> {
    let page_fault = |address: u64| {
        // QEMU reads through a non-canonical address, where a CPU would not.
        let (exception, address) = match guest.is_canonical(address) {
            true => (Exception::PAGE_FAULT, Some(address).filter(|&at| !guest.is_mapped(at))?),
            false => {
                return Some(Fault { exception: Exception::GENERAL_PROTECTION, address: None });
            }
        };
        Some(Fault { exception, address: Some(address) })
    };
    let Some(instruction) = binary.instruction_at(rip) else { return page_fault(rip) };
    match instruction.mnemonic() {
        Mnemonic::Ud2 => {
            return Some(Fault { exception: Exception::INVALID_OPCODE, address: None });
        }
        _ if instruction.has_rep_prefix() && registers.get(1).is_none_or(|rcx| rcx == 0) => {
            return None;
        }
        _ => {}
    }
    let value = |register: Register, _, _| match register {
        Register::CS | Register::DS | Register::ES | Register::SS => Some(0),
        _ if register.is_gpr() => registers.get(register.full_register().number()),
        _ => None,
    };
    let mut info = InstructionInfoFactory::new();
    let accesses = info.info(&instruction).used_memory().iter();
    accesses.filter(|access| access.access() != OpAccess::NoMemAccess).find_map(|access| {
        let first = access.virtual_address(0, value)?;
        let last = first.wrapping_add(access.memory_size().size().max(1) as u64 - 1);
        page_fault(first).or_else(|| page_fault(last))
    })
}

/// The mapped memory around `frames`, if it has an unmapped page below it.
fn stack_of(guest: &Guest, frames: &[Frame], is_complete: bool) -> Option<Extent> {
    let top = |frame: &Frame| frame.rsp.wrapping_add(frame.bytes.into());
    let first = frames.first()?;
    // After an overflow rsp is outside, and after a big frame far outside.
    let near = [first.rsp, first.rsp.wrapping_add(PAGE_BYTES), top(first).wrapping_sub(1)];
    let inside = page_floor(near.into_iter().find(|&address| guest.is_mapped(address))?);
    let distances = || (0..SEARCH_BYTES).step_by(PAGE_BYTES as usize);
    let mut below = distances().map_while(|distance| inside.checked_sub(distance + PAGE_BYTES));
    let low = below.find(|&page| !guest.is_mapped(page))? + PAGE_BYTES;

    // A stack may lie in a larger mapping, so its outermost frame knows its top best.
    let joined = frames.windows(2).take_while(|pair| top(&pair[0]) == pair[1].rsp).count();
    let reach = frames[joined].rsp.max(top(&frames[joined]));
    let high = match is_complete && joined + 1 == frames.len() {
        true => reach.checked_next_multiple_of(16)?,
        false => {
            let mut above =
                distances().map_while(|it| page_floor(reach).max(inside).checked_add(it));
            above.find(|&page| !guest.is_mapped(page))?
        }
    };
    let guard_bytes = low.saturating_sub(page_floor(first.rsp)) + PAGE_BYTES;
    Some(Extent { low, high, guard_bytes })
}

/// The kernel at the address where it runs: the one at which its code equals what is in memory.
fn find_in_memory(binary: &Binary, guest: &Guest, cpu: &Cpu) -> Option<Binary> {
    let code = || binary.segments().iter().filter(|segment| segment.protection.execute);
    // Each page of code, as its link address and its bytes.
    let pieces = || {
        code().flat_map(|segment| {
            let (start, bytes) = (segment.addresses.start, binary.contents(segment));
            let (head, rest) =
                bytes.split_at(bytes.len().min((start.wrapping_neg() % PAGE_BYTES) as usize));
            let after_head = (start + head.len() as u64..).step_by(PAGE_BYTES as usize);
            let all =
                [(start, head)].into_iter().chain(after_head.zip(rest.chunks(PAGE_BYTES as usize)));
            all.filter(|(_, bytes)| !bytes.is_empty())
        })
    };
    let is_there = |(address, bytes): (u64, &[u8]), offset: u64| {
        let page = guest.read_page(address.wrapping_add(offset));
        page.is_some_and(|page| page[(address % PAGE_BYTES) as usize..].starts_with(bytes))
    };
    // A kernel may patch some of its code, but another build differs on nearly every page.
    let fits = |&offset: &u64| {
        4 * pieces().filter(|&it| is_there(it, offset)).count() > 3 * pieces().count()
    };

    let (width, rsp) = (binary.width(), cpu.registers.rsp());
    let on_stack = (0..1024)
        .filter_map(|index| guest.read(rsp.wrapping_add(index * width.get_byte_count()), width));
    let mut pages: Vec<_> =
        [cpu.registers.rip].into_iter().chain(on_stack).map(page_floor).collect();
    pages.dedup();
    let offsets = pages.into_iter().flat_map(|page| {
        let offset = move |piece: &(u64, _)| page.wrapping_sub(page_floor(piece.0));
        pieces()
            .filter(move |piece| is_there(*piece, offset(piece)))
            .map(move |piece| offset(&piece))
    });
    binary.loaded_at([0].into_iter().chain(offsets).find(fits)?).ok()
}
