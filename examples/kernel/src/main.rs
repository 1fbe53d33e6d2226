//! A small kernel with its own IDT, a timer and tasks that it switches between.
//!
//! `cargo run_all_tests` runs two tasks and prints the stack usage of each.
//! `cargo run_all_tests -- overflow` gives one of them an infinite sequence of brackets.

#![no_std]
#![no_main]

mod tasks;
#[cfg(test)]
mod tests;
mod timer;

use core::fmt::Write;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use stackmon::bootloader_api::BootInfo;
use stackmon::{Output, static_stack};

static IS_INPUT_INFINITE: AtomicBool = AtomicBool::new(false);

stackmon::entry_point!(main);

fn main(_: &'static mut BootInfo) -> ! {
    timer::start_timer();
    #[cfg(test)]
    tests::run_all_tests();

    IS_INPUT_INFINITE.store(stackmon::arguments().trim() == "overflow", Relaxed);
    tasks::spawn_task(static_stack!("parser", 16 * 1024).unwrap(), run_parser);
    tasks::spawn_task(static_stack!("sleeper", 16 * 1024).unwrap(), run_sleeper);
    tasks::wait_for_all();
    stackmon::print_stacks();
    stackmon::exit_qemu(true)
}

fn run_parser() {
    let bracket_count = if IS_INPUT_INFINITE.load(Relaxed) { usize::MAX } else { 100 };
    let depth = count_nesting_depth(&mut core::iter::repeat_n('(', bracket_count));
    _ = writeln!(Output, "parser: {depth} levels");
}

fn run_sleeper() {
    timer::sleep_ticks(5);
    _ = writeln!(Output, "sleeper: awake");
}

/// Returns the nesting depth of the brackets at the start of `text`. The recursion has no depth
/// limit.
fn count_nesting_depth(text: &mut dyn Iterator<Item = char>) -> u32 {
    match text.next() {
        Some('(') => core::hint::black_box(count_nesting_depth(text)) + 1,
        _ => 0,
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    stackmon::report_panic(info)
}
