//! Round-robin tasks on one CPU. The boot code is task 0.

use crate::timer::SAVED_REGISTER_COUNT;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use stackmon::Stack;
use x86_64::instructions::hlt;
use x86_64::instructions::segmentation::{CS, SS, Segment};

/// The rsp of each task when it was last switched out, or 0 for none.
static SAVED_RSP: [AtomicU64; 4] = [const { AtomicU64::new(0) }; _];
static RUNNING_TASK: AtomicUsize = AtomicUsize::new(0);
static SPAWNED_COUNT: AtomicUsize = AtomicUsize::new(0);
static FINISHED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The initial stack contents of a task, which the timer's entry code pops.
#[repr(C)]
struct InitialFrame {
    registers: [u64; SAVED_REGISTER_COUNT],
    /// rip, cs, rflags, rsp and ss.
    interrupt: [u64; 5],
    /// A zero tells a backtrace that the task starts here.
    return_address: u64,
}

/// Runs `work` on `stack`, which stays registered so that its usage can be printed later.
pub fn spawn_task(stack: Stack, work: fn()) {
    const RDI: usize = 8;
    const RFLAGS_INTERRUPTS_ENABLED: u64 = 0x202;
    let top = stack.keep();
    let [cs, ss] = [CS::get_reg(), SS::get_reg()].map(|selector| selector.0.into());
    let interrupt = [run_task as *const () as u64, cs, RFLAGS_INTERRUPTS_ENABLED, top - 8, ss];
    let mut frame = InitialFrame { registers: [0; _], interrupt, return_address: 0 };
    frame.registers[RDI] = work as usize as u64;
    let rsp = top - size_of::<InitialFrame>() as u64;
    // SAFETY: this function owns the stack, which is empty.
    unsafe { (rsp as *mut InitialFrame).write(frame) };
    SAVED_RSP[SPAWNED_COUNT.fetch_add(1, SeqCst) + 1].store(rsp, SeqCst);
}

pub fn wait_for_all() {
    while FINISHED_COUNT.load(SeqCst) < SPAWNED_COUNT.load(SeqCst) {
        hlt();
    }
}

/// Saves `rsp` for the running task, and returns the rsp of the next task.
pub fn switch_task(rsp: u64) -> u64 {
    let mut task = RUNNING_TASK.load(SeqCst);
    SAVED_RSP[task].store(rsp, SeqCst);
    loop {
        task = (task + 1) % SAVED_RSP.len();
        if let next @ 1.. = SAVED_RSP[task].load(SeqCst) {
            RUNNING_TASK.store(task, SeqCst);
            return next;
        }
    }
}

#[expect(improper_ctypes_definitions, reason = "only Rust passes the pointer")]
extern "C" fn run_task(work: fn()) -> ! {
    work();
    FINISHED_COUNT.fetch_add(1, SeqCst);
    loop {
        hlt();
    }
}
