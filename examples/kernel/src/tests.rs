//! `cargo test` builds the kernel with these, and boots it.

use crate::{count_nesting_depth, tasks};
use core::iter::{repeat, repeat_n};
use stackmon::static_stack;

pub fn run_all_tests() {
    let stack = static_stack!("test", 64 * 1024).unwrap();
    // SAFETY: this kernel has no lock that a failed test could leave held.
    unsafe { stackmon::run_tests(stack, &[TESTS]) }
}

stackmon::tests! {
    #[budget(4096)]
    fn ten_levels_need_little_stack() {
        assert_eq!(count_nesting_depth(&mut repeat_n('(', 10)), 10);
    }

    #[should_overflow]
    fn infinite_nesting_overflows() {
        count_nesting_depth(&mut repeat('('));
    }

    #[should_panic]
    fn an_empty_stack_is_rejected() {
        static_stack!("empty", 0).unwrap().keep();
    }

    fn a_task_touches_its_own_stack() {
        tasks::spawn_task(static_stack!("task", 16 * 1024).unwrap(), || _ = count_nesting_depth(&mut repeat_n('(', 100)));
        tasks::wait_for_all();
        let task = stackmon::stacks().find(|stack| stack.name == "task").unwrap();
        // Each level needs a return address and a saved rbp, at least.
        assert!(task.touched_bytes >= Some(100 * 16));
    }
}
