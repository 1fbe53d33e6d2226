//! Code shared by the test kernels that use the monitor.

#![no_std]
#![feature(abi_x86_interrupt)]

pub mod code;
pub mod logger;
pub mod memory;
mod nesting;
pub mod scenarios;
pub mod second_cpu;
pub mod tables;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    stackmon::report_panic(info)
}
