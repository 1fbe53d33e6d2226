//! Installs the monitor's handlers in the descriptor tables that the CPU has loaded. It edits the
//! raw tables, so it works with any version of any crate that builds them.

use super::cpu_state::{CpuState, GDT_ENTRY_COUNT};
use super::{Error, entry, to_virtual_address};
use crate::Exception;
use core::arch::asm;
use core::num::NonZeroU64;
use core::slice;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;
use x86_64::PrivilegeLevel;
use x86_64::instructions::interrupts::without_interrupts;
use x86_64::instructions::segmentation::{CS, Segment};
use x86_64::instructions::tables::{lgdt, lidt, load_tss, sgdt, sidt};
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::{Descriptor, SegmentSelector};
use x86_64::structures::tss::TaskStateSegment;

/// The kernel's page-fault handler, if the monitor's handler has replaced it and forwards to it.
static KERNEL_PAGE_FAULT_HANDLER: AtomicU64 = AtomicU64::new(0);

static IDT: [Gate; entry::VECTOR_COUNT] =
    [const { Gate([const { AtomicU64::new(0) }; 2]) }; entry::VECTOR_COUNT];

/// An IDT entry. The x86_64 crate's type has no accessors for all the fields that are needed.
#[repr(transparent)]
pub(super) struct Gate([AtomicU64; 2]);

/// Loads an IDT, and a TSS if there is none, for a kernel that has no tables of its own. Every
/// exception then gives a report. Call it on each CPU, after [`set_fault_stack`](crate::set_fault_stack).
///
/// # Safety
/// It must run in ring 0, and replaces the loaded IDT.
pub unsafe fn load_tables() -> Result<(), Error> {
    let cpu = CpuState::get_current().ok_or(Error::NoFaultStack)?;
    without_interrupts(|| {
        // SAFETY: guaranteed by the caller. The IDT is static, and filled before it is loaded.
        unsafe {
            install_handlers(&IDT, cpu)?;
            lidt(&to_table_pointer(&IDT));
        }
        Ok(())
    })
}

/// Adds the monitor's handlers to the IDT and TSS that this CPU has loaded. Call it on each CPU, and
/// again after loading other tables.
///
/// It takes over the double fault, every exception that has no handler, and the highest free IST
/// entry. Other handlers are unchanged. A page-fault handler that has an IST stack receives every
/// fault that is not an overflow. One without an IST stack never receives an overflow, because that
/// becomes a double fault. If CPUs have separate IDTs, all page-fault handlers that have an IST
/// stack must be the same function.
///
/// ```no_run
/// # fn load_gdt_and_idt() {}
/// load_gdt_and_idt();
/// // SAFETY: the tables are in writable statics, and nothing refers to them any more.
/// unsafe { stackmon::add_handlers() }?;
/// # Ok::<_, stackmon::Error>(())
/// ```
///
/// # Safety
/// It must run in ring 0. The loaded IDT and TSS must be writable, and nothing may hold a reference
/// to them or change them meanwhile.
pub unsafe fn add_handlers() -> Result<(), Error> {
    let cpu = CpuState::get_current().ok_or(Error::NoFaultStack)?;
    // SAFETY: guaranteed by the caller.
    without_interrupts(|| unsafe { install_handlers(get_loaded_idt().ok_or(Error::NoIdt)?, cpu) })
}

unsafe fn install_handlers(idt: &[Gate], cpu: &'static CpuState) -> Result<(), Error> {
    // SAFETY: guaranteed by the caller.
    let tss = unsafe { get_loaded_tss().or_else(|| load_monitor_tss(cpu)) }.ok_or(Error::NoTss)?;
    let top = cpu.fault_stack.high;
    // SAFETY: the CPU has this TSS loaded.
    let get_ist_entry = |ist_index: u8| unsafe {
        (&raw mut (*tss).interrupt_stack_table).cast::<u64>().add(usize::from(ist_index) - 1)
    };
    // SAFETY: the entries are numbered from 1 to 7. They are not aligned.
    let is_free = |ist_index| match unsafe { get_ist_entry(ist_index).read_unaligned() } {
        0 => !idt.iter().any(|gate| gate.get_ist_index() == ist_index),
        entry => entry == top,
    };
    // CPUs that share an IDT must use the same entry.
    let double_fault = &idt[usize::from(Exception::DOUBLE_FAULT.0)];
    let is_shared =
        double_fault.get_handler() == Some(entry::get_stub_address(Exception::DOUBLE_FAULT));
    let ist_index = if is_shared {
        Some(double_fault.get_ist_index())
    } else {
        (1..=7).rev().find(|&ist_index| is_free(ist_index))
    };
    let Some(ist_index @ 1..) = ist_index else { return Err(Error::NoFreeIstEntry) };
    // SAFETY: `ist_index` is in 1..=7, and the caller guarantees that the TSS is writable.
    unsafe { get_ist_entry(ist_index).write_unaligned(top) };
    if is_shared {
        return Ok(());
    }

    for (gate, vector) in idt.iter().zip(0..entry::VECTOR_COUNT as u8) {
        let monitor_handler = entry::get_stub_address(Exception(vector));
        match (Exception(vector), gate.get_handler()) {
            (Exception::DOUBLE_FAULT, _) | (_, None) => {
                gate.set_handler(monitor_handler, ist_index)
            }
            (Exception::PAGE_FAULT, Some(kernel_handler))
                if gate.get_ist_index() != 0 && kernel_handler != monitor_handler =>
            {
                KERNEL_PAGE_FAULT_HANDLER.store(kernel_handler, SeqCst);
                gate.set_handler(monitor_handler, gate.get_ist_index());
            }
            _ => {}
        }
    }
    Ok(())
}

/// The kernel's handler to which this CPU forwards page faults. CPUs with separate IDTs may differ
/// in whether they have one.
pub(super) fn get_kernel_page_fault_handler() -> Option<NonZeroU64> {
    // SAFETY: the CPU has just used this IDT.
    let idt = unsafe { get_loaded_idt() }?;
    let get_ist_index = |exception: Exception| idt[usize::from(exception.0)].get_ist_index();
    // A gate taken from the kernel keeps its IST entry, which always differs from the monitor's.
    if get_ist_index(Exception::PAGE_FAULT) == get_ist_index(Exception::DOUBLE_FAULT) {
        return None;
    }
    NonZeroU64::new(KERNEL_PAGE_FAULT_HANDLER.load(SeqCst))
}

/// # Safety
/// The loaded IDT must be mapped, and stay so.
pub(super) unsafe fn get_loaded_idt() -> Option<&'static [Gate]> {
    // SAFETY: guaranteed by the caller.
    Some(unsafe { get_table_entries(sidt()) }).filter(|idt| idt.len() >= entry::VECTOR_COUNT)
}

unsafe fn get_loaded_tss() -> Option<*mut TaskStateSegment> {
    const BUSY_TSS: u64 = 0x8b;
    let selector: u16;
    // SAFETY: it only reads the task register.
    unsafe { asm!("str {:x}", out(reg) selector, options(nomem, nostack, preserves_flags)) };
    // SAFETY: the CPU reads the loaded GDT at every interrupt, so it is mapped.
    let gdt: &[[u8; 8]] = unsafe { get_table_entries(sgdt()) };
    let [low, high] = gdt.get(usize::from(selector >> 3)..)?.first_chunk()?.map(u64::from_le_bytes);
    let base = (low >> 16 & 0xff_ffff) | (low >> 56) << 24 | high << 32;
    (low >> 40 & 0x9f == BUSY_TSS).then_some(base as *mut _)
}

/// Loads a copy of the current GDT with a TSS descriptor appended, so that existing selectors stay
/// valid.
unsafe fn load_monitor_tss(cpu: &'static CpuState) -> Option<*mut TaskStateSegment> {
    // SAFETY: only this CPU uses this TSS, and has not loaded it.
    let tss: *mut _ = unsafe { (*cpu.tss.get()).write(TaskStateSegment::new()) };
    // SAFETY: it is never freed.
    let descriptor = unsafe { Descriptor::tss_segment_unchecked(tss) };
    let Descriptor::SystemSegment(low, high) = descriptor else { return None };
    // SAFETY: the loaded GDT is mapped. It is not `cpu.gdt`, because that has a TSS. Only this
    // CPU uses `cpu.gdt`.
    unsafe {
        let old: &[[u8; 8]] = get_table_entries(sgdt());
        let new = (*cpu.gdt.get()).write([[0; 8]; GDT_ENTRY_COUNT]).get_mut(..old.len() + 2)?;
        let (copy, added) = new.split_at_mut(old.len());
        copy.copy_from_slice(old);
        added.copy_from_slice(&[low, high].map(u64::to_le_bytes));
        lgdt(&to_table_pointer(new));
        load_tss(SegmentSelector::new(old.len() as u16, PrivilegeLevel::Ring0));
    }
    Some(tss)
}

/// The entries of `table`, or an empty slice if it is null or misaligned for `T`.
unsafe fn get_table_entries<T>(table: DescriptorTablePointer) -> &'static [T] {
    let start = { table.base }.as_ptr::<T>();
    if start.is_null() || !start.is_aligned() {
        return &[];
    }
    // SAFETY: the caller guarantees that the table is mapped.
    unsafe { slice::from_raw_parts(start, (usize::from(table.limit) + 1) / size_of::<T>()) }
}

fn to_table_pointer<T>(table: &[T]) -> DescriptorTablePointer {
    let base = to_virtual_address(table.as_ptr() as u64);
    DescriptorTablePointer { limit: size_of_val(table) as u16 - 1, base }
}

impl Gate {
    const PRESENT: u64 = 1 << 47;
    const INTERRUPT_GATE: u64 = 0xe << 40;

    fn get_handler(&self) -> Option<u64> {
        let [low, high] = self.0.each_ref().map(|half| half.load(SeqCst));
        (low & Self::PRESENT != 0).then_some((low & 0xffff) | (low >> 48) << 16 | high << 32)
    }

    /// The IST index, from 1 to 7, or 0 for none.
    pub fn get_ist_index(&self) -> u8 {
        (self.0[0].load(SeqCst) >> 32) as u8 & 7
    }

    pub fn set_handler(&self, handler: u64, ist: u8) {
        let address = (handler & 0xffff) | (handler >> 16) << 48;
        let options = u64::from(CS::get_reg().0) << 16 | u64::from(ist) << 32;
        self.0[1].store(handler >> 32, SeqCst);
        self.0[0].store(address | options | Self::INTERRUPT_GATE | Self::PRESENT, SeqCst);
    }
}
