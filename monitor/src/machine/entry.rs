//! The assembly entry point of every exception handler.

use super::handler;
use crate::{Exception, Registers};
use core::arch::naked_asm;

pub(super) const VECTOR_COUNT: usize = 32;
/// `push imm8` and `jmp rel32`.
const STUB_BYTES: u64 = 7;

/// The size of the vector registers that the compiler may use in the handler: 0 on
/// `x86_64-unknown-none`. The handler does no floating-point arithmetic, so MXCSR and the x87
/// registers stay unchanged.
const VECTOR_REGISTER_BYTES: usize = if cfg!(target_feature = "avx512f") {
    64
} else if cfg!(target_feature = "avx") {
    32
} else if cfg!(target_feature = "sse") {
    16
} else {
    0
};
/// AVX-512 has 32 vector registers and 8 mask registers; the others have 16 vector registers.
const VECTOR_STATE_BYTES: usize =
    if VECTOR_REGISTER_BYTES == 64 { 32 * 64 + 8 * 8 } else { 16 * VECTOR_REGISTER_BYTES };

/// The registers that [`fault_entry`] and the CPU have pushed.
#[repr(C)]
pub(super) struct Context {
    general: [u64; 16],
    pub vector: u64,
    pub error_code: u64,
    pub rip: u64,
    pub cs: u64,
    pub rflags: u64,
    rsp: u64,
    ss: u64,
}

impl Context {
    pub fn get_registers(&self) -> Registers {
        let mut general = self.general;
        general[Registers::RSP] = self.rsp;
        Registers { general, rip: self.rip, rflags: self.rflags }
    }
}

pub(super) fn get_stub_address(exception: Exception) -> u64 {
    fault_entry as *const () as u64 + u64::from(exception.0) * STUB_BYTES
}

/// One stub for each vector, followed by the code that all stubs jump to.
#[unsafe(naked)]
#[unsafe(export_name = "stackmon_fault_entry")]
unsafe extern "sysv64" fn fault_entry() {
    naked_asm!(
        // Saves `register` at `offset` from rsp, or restores it from there.
        ".macro stackmon_move is_save, instruction, register, offset",
        ".if \\is_save",
        "\\instruction [rsp + \\offset], \\register",
        ".else",
        "\\instruction \\register, [rsp + \\offset]",
        ".endif",
        ".endm",
        ".macro stackmon_move_vector_state is_save",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        ".if {register_bytes} == 16 && \\n < 16",
        "stackmon_move \\is_save, movups, xmm\\n, 16*\\n",
        ".elseif {register_bytes} == 32 && \\n < 16",
        "stackmon_move \\is_save, vmovups, ymm\\n, 32*\\n",
        ".elseif {register_bytes} == 64",
        "stackmon_move \\is_save, vmovups, zmm\\n, 64*\\n",
        ".if \\n < 8 && {has_wide_masks}",
        "stackmon_move \\is_save, kmovq, k\\n, 2048+8*\\n",
        ".elseif \\n < 8",
        "stackmon_move \\is_save, kmovw, k\\n, 2048+8*\\n",
        ".endif",
        ".endif",
        ".endr",
        ".endm",
        ".set .Lstackmon_vector, 0",
        ".rept {vectors}",
        ".byte 0x6a, .Lstackmon_vector, 0xe9",
        ".long 2f - . - 4",
        ".set .Lstackmon_vector, .Lstackmon_vector + 1",
        ".endr",
        // The CPU aligns rsp before it pushes, so bit 3 of rsp shows whether there is an error
        // code.
        "2: test spl, 8",
        "jnz 3f",
        "push qword ptr [rsp]",
        "mov qword ptr [rsp + 8], 0",
        "3:",
        // The second rbx is a placeholder for rsp.
        ".irp register, r15,r14,r13,r12,r11,r10,r9,r8,rdi,rsi,rbp,rbx,rbx,rdx,rcx,rax",
        "push \\register",
        ".endr",
        "cld",
        "mov rdi, rsp",
        // The further 8 bytes align rsp for the call.
        "sub rsp, {state_bytes} + 8",
        "stackmon_move_vector_state 1",
        "call {handle}",
        "stackmon_move_vector_state 0",
        "add rsp, {state_bytes} + 8",
        "mov [rsp + 8 * 16], rax",
        "test rax, rax",
        ".irp register, rax,rcx,rdx,rbx,rbx,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
        "pop \\register",
        ".endr",
        "jz 4f",
        // Jumps to the kernel's handler, with the stack as the CPU left it.
        "ret",
        "4: add rsp, 16",
        "iretq",
        ".purgem stackmon_move",
        ".purgem stackmon_move_vector_state",
        vectors = const VECTOR_COUNT,
        register_bytes = const VECTOR_REGISTER_BYTES,
        state_bytes = const VECTOR_STATE_BYTES,
        has_wide_masks = const cfg!(target_feature = "avx512bw") as u8,
        handle = sym handler::handle_exception,
    )
}
