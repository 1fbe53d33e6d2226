//! A kernel without the monitor, in the style of the Rust OS tutorials. The first byte on its
//! serial port selects how it fails.

#![no_std]
#![no_main]
#![feature(abi_x86_interrupt)]

mod screen;

use bootloader_api::config::{BootloaderConfig, Mapping};
use bootloader_api::{BootInfo, entry_point};
use core::arch::asm;
use core::fmt::Write;
use core::hint::black_box;
use x86_64::VirtAddr;
use x86_64::instructions::port::Port;
use x86_64::instructions::segmentation::{CS, SS, Segment};
use x86_64::instructions::{hlt, interrupts, tables};
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::idt::{InterruptDescriptorTable, InterruptStackFrame};
use x86_64::structures::tss::TaskStateSegment;

const PHYSICAL_MEMORY: u64 = 0xffff_c000_0000_0000;
const CONFIG: BootloaderConfig = {
    let mut config = BootloaderConfig::new_default();
    config.kernel_stack_size = 64 << 10;
    config.mappings.physical_memory = Some(Mapping::FixedAddress(PHYSICAL_MEMORY));
    config.mappings.aslr = true;
    config
};
entry_point!(main, config = &CONFIG);

fn main(boot_info: &'static mut BootInfo) -> ! {
    let mut tables = Tables::default();
    let scenario = read_serial();
    if scenario.is_ascii_uppercase() {
        screen::enter_text_mode();
        tables.load_tables();
    }
    match scenario.to_ascii_lowercase() {
        b'r' => _ = recurse(0),
        b'b' => use_large_frame(),
        b't' => raise_invalid_opcode(),
        b'n' => read_null(boot_info.kernel_stack_bottom + 32),
        b'l' => count_forever(),
        b'p' => panic!("as asked"),
        b's' => spin_forever(),
        b'h' => {}
        b'k' => write_port(0x64, 0xfe),
        b'e' => write_port(0xf4, read_serial()),
        b'x' => exit_and_continue(read_serial()),
        // The sleep-enable bit of ACPI's PM1a control register, at its q35 address.
        b'o' => unsafe { Port::<u16>::new(0x604).write(1 << 13) },
        b'w' => loop {
            write_port(0x3f8, read_serial());
        },
        other => panic!("no scenario {other}"),
    }
    halt_forever()
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) < u64::MAX { recurse(depth + 1) + 1 } else { 0 } // line of the recursion
}

/// Nothing after the first write may have an effect.
fn exit_and_continue(code: u8) {
    write_port(0xf4, code);
    write_port(0x3f8, b'!');
    write_port(0xf4, code ^ 1);
    raise_invalid_opcode();
}

fn use_large_frame() {
    black_box(&mut [0u8; 256 << 10]);
}

fn raise_invalid_opcode() {
    unsafe { asm!("ud2") }
}

fn read_null(rsp: u64) {
    unsafe { asm!("mov rsp, {}", "mov rax, [0]", in(reg) rsp, options(noreturn)) }
}

fn count_forever() {
    // Mask both interrupt controllers, so that the CPU has interrupts enabled but receives none.
    write_port(0x21, 0xff);
    write_port(0xa1, 0xff);
    interrupts::enable();
    let mut count = 0u64;
    loop {
        count = black_box(count) + 1;
    }
}

fn spin_forever() {
    loop {
        unsafe { asm!("pause") }
    }
}

fn halt_forever() -> ! {
    loop {
        hlt();
    }
}

fn read_serial() -> u8 {
    unsafe {
        while Port::<u8>::new(0x3fd).read() & 1 == 0 {}
        Port::new(0x3f8).read()
    }
}

fn write_port(port: u16, byte: u8) {
    unsafe { Port::new(port).write(byte) }
}

#[derive(Default)]
struct Tables {
    gdt: GlobalDescriptorTable,
    tss: TaskStateSegment,
    idt: InterruptDescriptorTable,
}

impl Tables {
    fn load_tables(&mut self) {
        static mut STACK: [u8; 20 << 10] = [0; _];
        self.tss.interrupt_stack_table[0] = VirtAddr::from_ptr(&raw const STACK) + (20 << 10);
        unsafe {
            let code = self.gdt.append(Descriptor::kernel_code_segment());
            let data = self.gdt.append(Descriptor::kernel_data_segment());
            let tss = self.gdt.append(Descriptor::tss_segment_unchecked(&self.tss));
            self.gdt.load_unsafe();
            CS::set_reg(code);
            SS::set_reg(data);
            tables::load_tss(tss);
            let handler = VirtAddr::from_ptr(double_fault as *const ());
            self.idt.double_fault.set_handler_addr(handler).set_stack_index(0);
            self.idt.load_unsafe();
        }
    }
}

extern "x86-interrupt" fn double_fault(frame: InterruptStackFrame, _error_code: u64) -> ! {
    panic!("EXCEPTION: DOUBLE FAULT\n{frame:#?}");
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    _ = write!(screen::Screen::default(), "{info}");
    halt_forever()
}
