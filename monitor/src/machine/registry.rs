//! The table of registered stacks. Readers never block, so a fault may occur at any point of an
//! update.

use super::recovery::RecoveryPoint;
use super::{Error, push_front, wait_while};
use crate::{Extent, PAINT, StackName, Usage, touched_bytes};
use core::cell::UnsafeCell;
use core::iter::successors;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use x86_64::instructions::interrupts::without_interrupts;

/// The painted bytes below a stack that has no guard.
pub(super) const CANARY_BYTES: u64 = 256;

#[unsafe(export_name = "STACKMON_STACKS")]
pub(super) static FIRST_SLOTS: Slots = Slots::new();

/// Capacity for 32 stacks. The monitor contains one; [`add_slots`] adds more.
pub struct Slots {
    slots: [Slot; 32],
    next: AtomicPtr<Slots>,
    is_linked: AtomicBool,
}

pub(super) struct Slot {
    is_claimed: AtomicBool,
    is_live: AtomicBool,
    pub is_painted: AtomicBool,
    reader_count: AtomicU32,
    /// Non-null while `Stack::measure` runs on this stack.
    pub recovery: AtomicPtr<RecoveryPoint>,
    info: UnsafeCell<MaybeUninit<StackInfo>>,
}

#[derive(Clone, Debug)]
pub(super) struct StackInfo {
    pub extent: Extent,
    pub name: StackName,
}

// SAFETY: `info` is written only by the CPU that claimed the slot, before the slot is live, and is
// read only while the slot is pinned.
unsafe impl Sync for Slot {}

/// A counted reference to a stack. The stack stays registered, and therefore mapped, while it
/// exists.
pub(super) struct PinnedStack(pub &'static Slot);

impl Slots {
    /// Empty slots.
    #[expect(clippy::new_without_default, reason = "it is only used to initialise a static")]
    pub const fn new() -> Self {
        Self {
            slots: [const {
                Slot {
                    is_claimed: AtomicBool::new(false),
                    is_live: AtomicBool::new(false),
                    is_painted: AtomicBool::new(false),
                    reader_count: AtomicU32::new(0),
                    recovery: AtomicPtr::new(ptr::null_mut()),
                    info: UnsafeCell::new(MaybeUninit::uninit()),
                }
            }; 32],
            next: AtomicPtr::new(ptr::null_mut()),
            is_linked: AtomicBool::new(false),
        }
    }
}

/// Adds capacity beyond the 32 stacks that are built in.
///
/// ```
/// static MORE: [stackmon::Slots; 4] = [const { stackmon::Slots::new() }; 4];
/// stackmon::add_slots(&MORE);
/// ```
pub fn add_slots(blocks: &'static [Slots]) {
    for slots in blocks.iter().filter(|slots| !slots.is_linked.swap(true, SeqCst)) {
        let link = ptr::from_ref(slots).cast_mut();
        push_front(&FIRST_SLOTS.next, link, |next| slots.next.store(next, SeqCst));
    }
}

/// Measures every registered stack. [`print_stacks`](crate::print_stacks) prints the same.
///
/// ```no_run
/// for stack in stackmon::stacks() {
///     assert!(stack.margin_bytes().is_none_or(|margin| margin >= 1024), "{stack}");
/// }
/// ```
pub fn stacks() -> impl Iterator<Item = Usage> {
    // A task that was preempted with a stack pinned would block the code that drops that stack.
    iter_slots().filter_map(|slot| without_interrupts(|| Some(slot.try_pin()?.measure_usage())))
}

fn iter_slots() -> impl Iterator<Item = &'static Slot> {
    // SAFETY: `add_slots` links only `&'static Slots`.
    let blocks =
        successors(Some(&FIRST_SLOTS), |block| unsafe { block.next.load(SeqCst).as_ref() });
    blocks.flat_map(|block| &block.slots)
}

pub(super) fn iter_live_stacks() -> impl Iterator<Item = PinnedStack> {
    iter_slots().filter_map(Slot::try_pin)
}

/// Finds the stack that contains `address` or, failing that, whose `high` equals `address`.
pub(super) fn find_stack(address: u64) -> Option<PinnedStack> {
    let mut empty_stack = None;
    for stack in iter_live_stacks() {
        let Extent { low, high, .. } = *stack.as_ref();
        if (low..high).contains(&address) {
            return Some(stack);
        } else if address == high {
            empty_stack = Some(stack);
        }
    }
    empty_stack
}

pub(super) fn check_free(memory: Range<u64>) -> Result<(), Error> {
    let overlaps = |other: &Extent| other.low < memory.end && memory.start < other.high;
    if iter_live_stacks().any(|other| overlaps(other.as_ref())) {
        Err(Error::InUse)
    } else {
        Ok(())
    }
}

pub(super) fn insert_stack(name: StackName, extent: Extent) -> Result<PinnedStack, Error> {
    check_free(extent.low..extent.high)?;
    let slot =
        iter_slots().find(|slot| !slot.is_claimed.swap(true, SeqCst)).ok_or(Error::NoFreeSlot)?;
    // SAFETY: the slot is claimed and not live, so nothing else accesses `info`.
    unsafe { slot.info.get().write(MaybeUninit::new(StackInfo { extent, name })) };
    slot.is_painted.store(false, SeqCst);
    slot.recovery.store(ptr::null_mut(), SeqCst);
    slot.reader_count.fetch_add(1, SeqCst);
    slot.is_live.store(true, SeqCst);
    Ok(PinnedStack(slot))
}

impl Slot {
    fn try_pin(&'static self) -> Option<PinnedStack> {
        if !self.is_live.load(SeqCst) {
            return None;
        }
        self.reader_count.fetch_add(1, SeqCst);
        // If the stack was removed meanwhile, dropping this decrements `reader_count` again.
        let pinned = PinnedStack(self);
        self.is_live.load(SeqCst).then_some(pinned)
    }
}

impl PinnedStack {
    pub fn get_info(&self) -> &StackInfo {
        // SAFETY: the entry was written before the slot went live, and is not reused while pinned.
        unsafe { (*self.0.info.get()).assume_init_ref() }
    }

    /// Unregisters the stack, and waits until `self` is the only reference to it.
    pub fn unregister_stack(&self) {
        self.0.is_live.store(false, SeqCst);
        // A reader that faulted never releases its reference. The slot is then never reused.
        if wait_while(|| self.0.reader_count.load(SeqCst) > 1) {
            self.0.is_claimed.store(false, SeqCst);
        }
    }

    pub fn measure_usage(&self) -> Usage {
        let StackInfo { extent, name } = self.get_info().clone();
        let is_painted = self.0.is_painted.load(SeqCst);
        let touched_bytes =
            is_painted.then(|| touched_bytes(self.read_words(extent.low, extent.high)));
        Usage { name, extent, touched_bytes, is_canary_broken: self.is_canary_broken() }
    }

    pub fn is_canary_broken(&self) -> bool {
        let Extent { low, guard_bytes, .. } = *self.as_ref();
        guard_bytes == 0 && self.read_words(low - CANARY_BYTES, low).any(|word| word != [PAINT; 8])
    }

    /// Reads `start..end`. Both must be aligned to 8, and inside the stack or its canary.
    pub fn read_words(&self, start: u64, end: u64) -> impl ExactSizeIterator<Item = [u8; 8]> {
        (0..end.saturating_sub(start) as usize / 8).map(move |index| {
            // SAFETY: a pinned stack is mapped. The read is volatile because the stack may be in use.
            unsafe { (start as *const u64).add(index).read_volatile() }.to_le_bytes()
        })
    }
}

impl AsRef<Extent> for PinnedStack {
    fn as_ref(&self) -> &Extent {
        &self.get_info().extent
    }
}

impl Drop for PinnedStack {
    fn drop(&mut self) {
        self.0.reader_count.fetch_sub(1, SeqCst);
    }
}
