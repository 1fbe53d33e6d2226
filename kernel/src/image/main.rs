//! The kernel: it boots, then runs one program after another for the host.

#![no_std]
#![no_main]

mod cpu;
mod freestanding;
mod log;
mod memory;
mod run;
mod serial;
mod shared_memory;
mod stacks;
mod switch;
mod tables;

use bootloader_api::config::{BootloaderConfig, Mapping};
use memory::ProgramMemory;
use qemu_exit::QEMUExit;
use shared_memory::SharedMemory;
use stackmon::Diagnosis;
use stackmon_kernel::{Command, ExitCode, Notification, map};
use x86_64::registers::control::Cr4Flags;

static CONFIG: BootloaderConfig = {
    let mut config = BootloaderConfig::new_default();
    config.kernel_stack_size = 512 << 10;
    config.mappings.physical_memory = Some(Mapping::FixedAddress(map::PHYSICAL_MEMORY_OFFSET));
    config.mappings.dynamic_range_start = Some(map::KERNEL_AREA.start);
    config.mappings.dynamic_range_end = Some(map::KERNEL_AREA.end);
    config
};

bootloader_api::entry_point!(main, config = &CONFIG);

/// The linker's entry point. The loader starts the kernel with SSE disabled, but any compiled code
/// may use SSE, including the `_start` that `entry_point!` defines.
#[allow(unsafe_code, reason = "a naked function cannot have `expect`")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "sysv64" fn enable_sse_and_start() -> ! {
    core::arch::naked_asm!(
        "mov rax, cr4",
        "or rax, {osfxsr}",
        "mov cr4, rax",
        "jmp _start",
        osfxsr = const Cr4Flags::OSFXSR.bits(),
    )
}

fn main(_: &'static mut bootloader_api::BootInfo) -> ! {
    let (mut memory, mut shared_memory) = initialize_kernel();
    defmt::info!("booted");
    serial::notify_host(Notification::Waiting);
    let mut last_exit_code = ExitCode::Clean;
    loop {
        match serial::wait_for_command() {
            Command::Run => {
                let reply = run::run_program(&mut memory, &mut shared_memory);
                last_exit_code = match reply.caught.map(|caught| caught.diagnosis) {
                    None => ExitCode::Clean,
                    Some(Diagnosis::Overflow) => ExitCode::Overflow,
                    Some(_) => ExitCode::Fault,
                };
                postcard::to_slice(&reply, shared_memory.reply)
                    .expect("a reply fits in `map::REPLY`");
                serial::notify_host(Notification::Done);
            }
            Command::Quit => exit_qemu(last_exit_code),
            // The program terminated before these commands arrived.
            Command::Step | Command::Stop => {}
        }
    }
}

#[expect(unsafe_code)]
fn initialize_kernel() -> (ProgramMemory, SharedMemory) {
    // The serial port carries the host protocol, so the monitor must not print to it.
    stackmon::set_output(|_| {});
    stackmon::set_fatal_hook(|report| {
        defmt::error!("{}", report);
        exit_qemu(ExitCode::Panic)
    });
    // SAFETY: each call runs once, in this order, on the only CPU and with interrupts off. Every
    // handler in the kernel's IDT has an IST stack.
    unsafe {
        tables::load_tables();
        stackmon::set_fault_stack(stacks::map_fault_stack()).expect("no fault stack has been set");
        stackmon::add_handlers().expect("the TSS has a free IST entry");
        stackmon::escalate_overflows(true);
        cpu::enable_features();
        serial::init_serial_port();
        (ProgramMemory::new(), SharedMemory::new())
    }
}

#[expect(unsafe_code)]
fn exit_qemu(code: ExitCode) -> ! {
    // SAFETY: the host configures QEMU's exit device at this port.
    unsafe { qemu_exit::X86::new(0xf4, (ExitCode::Clean as u32) << 1 | 1) }.exit(code as u32)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    defmt::error!("{}", defmt::Display2Format(info));
    exit_qemu(ExitCode::Panic)
}
