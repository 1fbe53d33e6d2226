#![no_std]
#![no_main]

stackmon::entry_point!(costs::main);

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    stackmon::report_panic(info)
}
