#![no_std]
#![no_main]

stackmon::entry_point!(main);

fn main(boot_info: &'static mut stackmon::bootloader_api::BootInfo) -> ! {
    stackmon::set_fatal_hook(|_| stackmon::print_stacks());
    costs::main(boot_info)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    stackmon::report_panic(info)
}
