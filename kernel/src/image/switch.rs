//! The context switch to a program and back, which never writes to the program's stack.
//!
//! To the rest of the kernel, a program is a function that returns at each system call, single step
//! or interrupt. The IST stack of those vectors is [`CONTEXT`] itself, so the interrupt frame and a
//! few pushes save the registers in place.
//!
//! The kernel's own code moves data through the xmm registers, so those are saved too. It does no
//! floating-point arithmetic, and so leaves MXCSR and the x87 state as the program had them.

#![expect(unsafe_code)]

use crate::tables::{CODE_64, DATA};
use core::arch::naked_asm;
use core::mem::offset_of;
use stackmon::Registers;
use x86_64::VirtAddr;
use x86_64::registers::rflags::RFlags;
use x86_64::structures::gdt::SegmentSelector;

/// Why control returned from the program.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Trap {
    Syscall,
    Int80,
    /// A single step or a hardware breakpoint.
    Debug,
    /// An interrupt from the host.
    Serial,
}

/// An execution context that can be resumed.
pub struct Thread {
    pub registers: Registers,
    pub code_segment: SegmentSelector,
}

/// The CPU aligns an IST stack to 16 bytes before it pushes the last five fields.
#[repr(C, align(16))]
struct Context {
    kernel_rsp: u64,
    general: [u64; 16],
    rip: u64,
    cs: u64,
    rflags: u64,
    rsp: u64,
    ss: u64,
}

const _: () = assert!(offset_of!(Context, ss) + 8 == size_of::<Context>());

static mut CONTEXT: Context =
    Context { kernel_rsp: 0, general: [0; 16], rip: 0, cs: 0, rflags: 0, rsp: 0, ss: 0 };

/// The program's xmm0 to xmm15, while the kernel runs. [`Thread::new_idle`] leaves them unchanged.
static mut PROGRAM_XMM: [u128; 16] = [0; 16];

impl Thread {
    /// Creates a thread that halts until an interrupt.
    pub fn new_idle() -> Self {
        let rip = halt_forever as *const () as u64;
        let rflags = RFlags::INTERRUPT_FLAG.bits();
        Self { registers: Registers { rip, rflags, ..Registers::default() }, code_segment: CODE_64 }
    }

    /// Runs until the next trap. A fault goes to the monitor instead, and does not return here.
    pub fn resume_until_trap(&mut self) -> Trap {
        let Registers { general, rip, rflags } = self.registers;
        let cs = self.code_segment.0.into();
        let ss = DATA.0.into();
        let rsp = self.registers.rsp();
        // SAFETY: there is one CPU, and the kernel runs with interrupts off, so only the stubs
        // below also use `CONTEXT`. The host sends only programs that, in the sim, accessed only
        // their own memory and ran no privileged instruction. It reboots the kernel after a program
        // that ran further than it did in the sim.
        let (trap, saved) = unsafe {
            CONTEXT = Context { kernel_rsp: 0, general, rip, cs, rflags, rsp, ss };
            (enter_program(), (&raw const CONTEXT).read())
        };
        self.registers = Registers { general: saved.general, rip: saved.rip, rflags: saved.rflags };
        self.registers.general[Registers::RSP] = saved.rsp;
        self.code_segment = SegmentSelector(saved.cs as u16);
        trap
    }
}

/// The values that the program's xmm registers had at its last trap.
pub fn get_program_xmm() -> [u128; 16] {
    // SAFETY: there is one CPU, and the program is not running.
    unsafe { PROGRAM_XMM }
}

/// Makes the next program start with zeros in its xmm registers.
pub fn clear_program_xmm() {
    // SAFETY: as in `get_program_xmm`.
    unsafe { PROGRAM_XMM = [0; 16] };
}

/// The IST entry for every [`Trap`]'s vector.
pub fn get_trap_stack_top() -> VirtAddr {
    VirtAddr::from_ptr(&raw const CONTEXT) + size_of::<Context>() as u64
}

/// The address of the entry stub for `trap`.
pub fn get_entry_address(trap: Trap) -> VirtAddr {
    VirtAddr::from_ptr(match trap {
        Trap::Syscall => syscall_entry as *const (),
        Trap::Int80 => interrupt_entry::<{ Trap::Int80 as u8 }> as *const (),
        Trap::Debug => interrupt_entry::<{ Trap::Debug as u8 }> as *const (),
        Trap::Serial => interrupt_entry::<{ Trap::Serial as u8 }> as *const (),
    })
}

#[unsafe(naked)]
unsafe extern "sysv64" fn enter_program() -> Trap {
    naked_asm!(
        ".irp register, rbx, rbp, r12, r13, r14, r15",
        "push \\register",
        ".endr",
        "mov [rip + {context}], rsp",
        ".irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps xmm\\index, [rip + {xmm} + 16 * \\index]",
        ".endr",
        "lea rsp, [rip + {context} + {general}]",
        // The slot of rsp is popped into rbp, which the next pop overwrites.
        ".irp register, rax, rcx, rdx, rbx, rbp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15",
        "pop \\register",
        ".endr",
        "iretq",
        context = sym CONTEXT,
        xmm = sym PROGRAM_XMM,
        general = const offset_of!(Context, general),
    )
}

/// Returns from [`enter_program`].
#[unsafe(naked)]
unsafe extern "sysv64" fn interrupt_entry<const TRAP: u8>() {
    naked_asm!(
        ".irp register, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rbp, rbx, rdx, rcx, rax",
        "push \\register",
        ".endr",
        ".irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps [rip + {xmm} + 16 * \\index], xmm\\index",
        ".endr",
        "mov rsp, [rip + {context}]",
        ".irp register, r15, r14, r13, r12, rbp, rbx",
        "pop \\register",
        ".endr",
        "cld",
        "mov eax, {trap}",
        "ret",
        context = sym CONTEXT,
        xmm = sym PROGRAM_XMM,
        trap = const TRAP,
    )
}

/// `syscall` does not switch stacks or push anything, so this builds an interrupt frame.
#[unsafe(naked)]
unsafe extern "sysv64" fn syscall_entry() {
    naked_asm!(
        "mov [rip + {context} + {rsp}], rsp",
        "mov [rip + {context} + {rflags}], r11",
        "lea rsp, [rip + {context} + {cs}]",
        "push rcx",
        "jmp {rest}",
        context = sym CONTEXT,
        rsp = const offset_of!(Context, rsp),
        rflags = const offset_of!(Context, rflags),
        cs = const offset_of!(Context, cs),
        rest = sym interrupt_entry::<{ Trap::Syscall as u8 }>,
    )
}

#[unsafe(naked)]
extern "sysv64" fn halt_forever() -> ! {
    naked_asm!("2:", "hlt", "jmp 2b")
}
