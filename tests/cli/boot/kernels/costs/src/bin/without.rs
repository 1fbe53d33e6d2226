#![no_std]
#![no_main]

use core::fmt::Write;

stackmon::bootloader_api::entry_point!(costs::main);

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    _ = writeln!(costs::Serial, "{info}");
    loop {
        x86_64::instructions::hlt();
    }
}
