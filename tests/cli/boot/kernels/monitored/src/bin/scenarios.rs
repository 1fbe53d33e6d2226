//! The scenarios, at the bootloader's default load address.

#![no_std]
#![no_main]

stackmon::entry_point!(monitored::scenarios::main);
