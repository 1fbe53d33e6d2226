//! A test for each way to pass and to fail.

#![no_std]
#![no_main]

use core::hint::black_box;
use monitored::code::recurse;

stackmon::entry_point!(main);

fn main(_: &'static mut stackmon::bootloader_api::BootInfo) -> ! {
    let stack = stackmon::static_stack!("test", 32 << 10).unwrap();
    unsafe { stackmon::run_tests(stack, &[bad::TESTS, good::TESTS]) }
}

mod bad {
    use super::*;

    stackmon::tests! {
        fn raises_panic() { assert_eq!(black_box(1), 2); }
        fn overflows_stack() { recurse(0); }
        fn raises_fault() { unsafe { (8 as *mut u8).write_volatile(0) } }
        #[should_panic] fn returns_normally() {}
        #[should_overflow] fn panics_instead() { panic!("no overflow") }
        #[budget(1024)] fn exceeds_budget() { black_box(&mut [0u8; 2048]); }
    }
}

mod good {
    use super::*;

    stackmon::tests! {
        /// This budget also shows that the stack is repainted for each test.
        #[budget(4096)] fn meets_budget() { black_box(&mut [0u8; 2048]); }
        #[should_panic] fn raises_panic() { panic!("as expected") }
        #[should_overflow] fn overflows_stack() { recurse(0); }
        #[ignore] fn is_slow() {}
    }
}
