//! Per-CPU state. It is stored just above the CPU's fault stack, so the number of CPUs is
//! unlimited. It is looked up by APIC id, so the monitor does not use gs.

use super::escalation::Escalation;
use super::recovery::RecoveryPoint;
use super::registry::StackInfo;
use super::{Error, Stack, push_front, read_cpuid, registry};
use crate::Extent;
use core::cell::{Cell, UnsafeCell};
use core::mem::MaybeUninit;
use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::SeqCst;
use x86_64::structures::tss::TaskStateSegment;

/// A size for [`set_fault_stack`] that is sufficient for an unoptimised build and the kernel's
/// hooks.
pub const FAULT_STACK_BYTES: u64 = 32 << 10;
const MIN_FAULT_STACK_BYTES: u64 = 16 << 10;
/// The capacity of the GDT that a CPU without a TSS gets.
pub(super) const GDT_ENTRY_COUNT: usize = 32;

static CPU_LIST_HEAD: AtomicPtr<CpuState> = AtomicPtr::new(ptr::null_mut());

/// A node of the list of CPUs. Other CPUs read only `next_cpu` and `apic_id`, which are immutable.
#[repr(align(16))]
pub(super) struct CpuState {
    next_cpu: *const CpuState,
    apic_id: u32,
    pub fault_stack: Extent,
    pub phase: Cell<FaultPhase>,
    pub has_run_fatal_hook: Cell<bool>,
    /// The innermost `catch`.
    pub recovery: Cell<*mut RecoveryPoint>,
    pub escalation: Cell<Option<Escalation>>,
    /// For a kernel that has no TSS.
    pub tss: UnsafeCell<MaybeUninit<TaskStateSegment>>,
    pub gdt: UnsafeCell<MaybeUninit<[[u8; 8]; GDT_ENTRY_COUNT]>>,
}

/// The fault nesting state of a CPU.
#[derive(Clone, Copy)]
pub(super) enum FaultPhase {
    Running,
    Reporting { rip: u64, is_overflow: bool },
    ReportingNestedFault,
}

/// Permanently assigns `stack` to the monitor's exception handlers on this CPU. Call it once on
/// each CPU, before [`load_tables`](crate::load_tables) or [`add_handlers`](crate::add_handlers).
///
/// It must have 16 KiB or more; see [`FAULT_STACK_BYTES`].
///
/// ```no_run
/// fn start_cpu(fault_stack: stackmon::Stack) -> Result<(), stackmon::Error> {
///     // SAFETY: the stack was made for this, and the CPU has no tables of its own.
///     unsafe {
///         stackmon::set_fault_stack(fault_stack)?;
///         stackmon::load_tables()
///     }
/// }
/// ```
///
/// # Safety
/// The stack must be writable, and nothing else may use it.
pub unsafe fn set_fault_stack(stack: Stack) -> Result<(), Error> {
    let StackInfo { extent, name } = stack.0.get_info().clone();
    if extent.get_byte_count() < MIN_FAULT_STACK_BYTES {
        return Err(Error::TooSmall);
    } else if CpuState::get_current().is_some() {
        return Err(Error::InUse);
    }
    drop(stack);
    let fault_stack = Extent { high: extent.high - size_of::<CpuState>() as u64, ..extent };
    let mut stack = registry::insert_stack(name, fault_stack).map(Stack)?;
    // SAFETY: guaranteed by the caller.
    unsafe { stack.paint() };
    let cpu = stack.keep() as *mut CpuState;
    let value = CpuState {
        next_cpu: ptr::null(),
        apic_id: read_apic_id(),
        fault_stack,
        phase: Cell::new(FaultPhase::Running),
        has_run_fatal_hook: Cell::new(false),
        recovery: Cell::new(ptr::null_mut()),
        escalation: Cell::new(None),
        tss: UnsafeCell::new(MaybeUninit::uninit()),
        gdt: UnsafeCell::new(MaybeUninit::uninit()),
    };
    // SAFETY: these bytes were the top of the stack, and are aligned to 16. No other CPU can access
    // them yet.
    unsafe {
        cpu.write(value);
        push_front(&CPU_LIST_HEAD, cpu, |next_cpu| (*cpu).next_cpu = next_cpu);
    }
    Ok(())
}

impl CpuState {
    pub fn get_current() -> Option<&'static Self> {
        let apic_id = read_apic_id();
        let mut next = CPU_LIST_HEAD.load(SeqCst).cast_const();
        loop {
            // SAFETY: the list holds only initialised values, in memory that is never freed.
            let cpu = unsafe { next.as_ref() }?;
            if cpu.apic_id == apic_id {
                return Some(cpu);
            }
            next = cpu.next_cpu;
        }
    }
}

/// The x2APIC id if the CPU has the topology leaf, and otherwise the 8-bit initial APIC id.
pub(super) fn read_apic_id() -> u32 {
    const TOPOLOGY: u32 = 0xb;
    match (read_cpuid(0).eax >= TOPOLOGY).then(|| read_cpuid(TOPOLOGY)) {
        Some(topology) if topology.ebx != 0 => topology.edx,
        _ => read_cpuid(1).ebx >> 24,
    }
}
