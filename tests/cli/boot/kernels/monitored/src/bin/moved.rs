//! The scenarios, at another load address and with a smaller stack.

#![no_std]
#![no_main]

use stackmon::bootloader_api::config::{BootloaderConfig, Mapping};

const CONFIG: BootloaderConfig = {
    let mut config = BootloaderConfig::new_default();
    config.mappings.kernel_base = Mapping::FixedAddress(0xffff_9000_1234_0000);
    config.kernel_stack_size = 64 << 10;
    config
};

stackmon::entry_point!(monitored::scenarios::main, config = &CONFIG);
