//! Scenarios for each way in which a boot can end. The kernel's arguments name the scenarios.

use crate::code::{self, recurse};
use crate::{memory, nesting, second_cpu, tables};
use core::arch::asm;
use core::fmt::Write;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use stackmon::bootloader_api::BootInfo;
use stackmon::{FAULT_STACK_BYTES, Output, Stack, exit_qemu, print_backtrace};

pub fn main(boot_info: &'static mut BootInfo) -> ! {
    memory::init_mapper(boot_info);
    let low = boot_info.kernel_stack_bottom;
    for word in stackmon::arguments().lines() {
        unsafe { run_scenario(word, low) };
    }
    exit_qemu(true)
}

unsafe fn run_scenario(word: &str, low: u64) {
    let on_stack =
        |bytes, work: &dyn Fn()| unsafe { memory::map_stack("task", bytes).switch_to(work) };
    unsafe {
        match word {
            "own-tables" => tables::load_tables(false),
            "own-tables-with-ist" => tables::load_tables(true),
            "escalate" => stackmon::escalate_overflows(true),
            "recursing-output" => stackmon::set_output(|_| _ = recurse(0)),
            "defmt-hook" => stackmon::set_fatal_hook(|report| defmt::println!("{}", report)),
            "stacks-hook" => stackmon::set_fatal_hook(|_| stackmon::print_stacks()),
            "panicking-hook" => stackmon::set_fatal_hook(|_| panic!("in the hook")),
            "exit-hook" => stackmon::set_fatal_hook(|_| exit_qemu(true)),

            "recurse" => _ = recurse(0),
            "irregular" => _ = code::recurse_irregularly(0),
            "minimal-frames" => on_stack(8 << 20, &|| code::recurse_minimal()),
            "probed" => on_stack(16 << 10, &code::probed_64k),
            "unprobed" => on_stack(16 << 10, &|| code::unprobed_64k()),
            "direction-flag" => code::recurse_with_df(),
            "misaligned" => code::recurse_misaligned(),
            "log" => defmt::println!("logged {=u32} and {=str}", 7, "a\nline"),
            "print" => _ = writeln!(Output, "plain \x1b[2J\x1b]0;title \x1b[31mred\x1b[0m text"),
            "recurse-in-logger" => defmt::println!("{=str} {}", "half a message", RecursiveFormat),
            "two-cpus" => overflow_on_two_cpus(),
            "idle-cpu" => start_idle_cpu(),
            "canary" => break_canary(),
            "over_canary" => test_over_canary(),
            "paint-near-end" => paint_near_end(),
            "nested-page-faults" => nesting::nest_page_faults(true),
            "nested-page-faults-unmonitored" => nesting::nest_page_faults(false),
            "nested-timer" => nesting::nest_timer_interrupts(),

            "null" => code::write_with_rsp(0, low + 4096),
            "null-above-guard" => code::write_with_rsp(0, low + 32),
            "stale-cr2" => {
                // CR2 points into the guard, as an earlier fault might have left it.
                asm!("mov cr2, {}", "int 8", in(reg) low - 8);
            }
            "demand-page" => (tables::ON_DEMAND as *mut u8).write_volatile(1),
            "breakpoint" => asm!("int3"),
            "panic" => panic!("as asked"),

            "step-framed" => code::stepped_a(code::framed_c as *const () as u64),
            "step-frameless" => code::stepped_a(code::frameless_c as *const () as u64),
            "rbp-1" => code::call_with_rbp(print_in_callback as *const () as u64, 1),
            "rbp-unmapped" => {
                code::call_with_rbp(print_in_callback as *const () as u64, 0x7777_0000)
            }
            "rbp-cycle" => code::call_with_cycle(print_in_callback as *const () as u64),
            "never-returns" => code::ends_in_call(panic_in_callback),
            "stacks" => stackmon::print_stacks(),
            other => panic!("no scenario {other}"),
        }
    }
}

extern "C" fn print_in_callback() {
    print_backtrace();
}

extern "C" fn panic_in_callback() -> ! {
    panic!("in the callback")
}

struct RecursiveFormat;

impl defmt::Format for RecursiveFormat {
    fn format(&self, _: defmt::Formatter) {
        recurse(0);
    }
}

static IS_SECOND_READY: AtomicBool = AtomicBool::new(false);

fn start_second_cpu(main: extern "C" fn() -> !) {
    second_cpu::start_cpu(main);
    while !IS_SECOND_READY.load(SeqCst) {
        core::hint::spin_loop();
    }
}

fn set_up_second_cpu() {
    unsafe {
        stackmon::set_fault_stack(memory::map_stack("second faults", FAULT_STACK_BYTES)).unwrap();
        stackmon::load_tables().unwrap();
    }
    IS_SECOND_READY.store(true, SeqCst);
}

fn start_idle_cpu() {
    extern "C" fn run_idle_loop() -> ! {
        set_up_second_cpu();
        loop {
            x86_64::instructions::hlt();
        }
    }
    start_second_cpu(run_idle_loop);
}

fn overflow_on_two_cpus() {
    extern "C" fn second_main() -> ! {
        set_up_second_cpu();
        unsafe { code::recurse_minimal() };
        unreachable!()
    }
    start_second_cpu(second_main);
    recurse(0);
}

fn break_canary() {
    fn recurse_to_address(lowest_address: u64) {
        let local = core::hint::black_box([0u8; 32]);
        if local.as_ptr() as u64 > lowest_address {
            recurse_to_address(lowest_address)
        } else {
            switch_tasks()
        }
    }
    fn switch_tasks() {
        stackmon::check_canaries();
    }
    static mut MEMORY: [u8; 32 << 10] = [0; _];
    // Only the upper half is the stack; the overflow continues into the lower half.
    let low = &raw mut MEMORY as u64 + (16 << 10);
    let stack = unsafe { Stack::with_canary("unguarded", low..low + (16 << 10)) }.unwrap();
    stackmon::check_canaries();
    unsafe { stack.switch_to(|| recurse_to_address(low - 256)) }
}

/// Paints a stack while running on it, with rsp from above its canary to far below.
fn paint_near_end() {
    extern "C" fn repaint_stack(stack: &mut Stack) {
        unsafe { stack.paint() }
    }
    static mut MEMORY: [u128; 1024] = [0; _];
    let start = &raw mut MEMORY as u64 + (8 << 10);
    for distance in (0..4096).step_by(16) {
        let mut stack = unsafe { Stack::with_canary("task", start..start + (8 << 10)) }.unwrap();
        let high = stack.extent().high;
        let repaint_stack = repaint_stack as *const () as u64;
        let rsp = stack.extent().low + 2048 - distance;
        let local = (high - 8) as *mut u64;
        unsafe {
            // The frames of the running task, from rsp up.
            (rsp as *mut u8).write_bytes(0x11, (high - rsp) as usize);
            code::call_with_rsp(&raw mut stack as u64, repaint_stack, rsp);
            assert_eq!(local.read_volatile(), 0x1111_1111_1111_1111, "at distance {distance}");
        }
        // `measure` repaints the stack and its canary, even after an overflow.
        let (_, usage) = unsafe { stack.measure(|| ()) }.unwrap();
        assert!(!usage.is_canary_broken && usage.touched_bytes < Some(1024));
    }
}

/// Runs a test that overwrites its stack's canary, and returns with no check of it. The scenario's
/// name is also the filter that selects the test.
fn test_over_canary() {
    stackmon::tests! {
        fn over_canary() {
            core::hint::black_box(&mut [0u8; 6 << 10]);
        }
    }
    static mut MEMORY: [u128; 2048] = [0; _];
    let start = &raw mut MEMORY as u64 + (28 << 10);
    let stack = unsafe { Stack::with_canary("test", start..start + (4 << 10)) }.unwrap();
    unsafe { stackmon::run_tests(stack, &[TESTS]) }
}
