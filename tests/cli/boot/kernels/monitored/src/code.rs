//! Code that misuses its stack, in assembly where the exact bytes matter.

use core::arch::naked_asm;
use core::hint::black_box;

pub fn recurse(depth: u64) -> u64 {
    if black_box(depth) < u64::MAX { recurse_inlined(depth + 1) + 1 } else { 0 } // line of the recursion
}

#[inline(always)]
fn recurse_inlined(depth: u64) -> u64 {
    recurse(depth) + 1
}

/// Recurses through two call sites, in an aperiodic order.
pub fn recurse_irregularly(depth: u64) -> u64 {
    match black_box(depth.wrapping_mul(0x9e37_79b9_7f4a_7c15).count_ones() % 3) {
        0 => recurse_irregularly(depth + 1) + 1,
        1 | 2 => recurse_irregularly(depth + 1) + 2,
        _ => 0,
    }
}

/// The compiler probes each page of this frame.
pub fn probed_64k() {
    let mut local = core::mem::MaybeUninit::<[u8; 64 << 10]>::uninit();
    black_box(&mut local);
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident),*) [$($line:literal),*] $($callee:ident)?;)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// It may corrupt the stack or fault.
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name($($parameter: u64),*) {
            naked_asm!($($line,)* $(sym $callee)?)
        }
    )*};
}

functions! {
    /// Recurses with 16 bytes per frame.
    recurse_minimal() ["push rbp", "mov rbp, rsp", "call {}"] recurse_minimal;
    /// The same with the direction flag set.
    recurse_with_df() ["push rbp", "mov rbp, rsp", "std", "call {}"] recurse_with_df;
    /// Calls `recurse_minimal` with a misaligned rsp.
    recurse_misaligned() ["push rbp", "mov rbp, rsp", "sub rsp, 3", "call {}"] recurse_minimal;
    /// Allocates 64 KiB as a C compiler without stack probes does.
    unprobed_64k() ["push rbp", "mov rbp, rsp", "sub rsp, 65536", "mov [rsp], rax", "leave", "ret"];
    /// Writes the top 32 bytes of its 2 KiB.
    reserve_2k() [
        "push rbp", "mov rbp, rsp", "sub rsp, 2048", "xor eax, eax",
        "mov [rbp - 8], rax", "mov [rbp - 16], rax", "mov [rbp - 24], rax", "mov [rbp - 32], rax",
        "leave", "ret"
    ];
    /// Writes one byte.
    write_with_rsp(address, rsp) [
        "push rbp", "mov rbp, rsp", "mov rsp, rsi", "mov byte ptr [rdi], 0", "leave", "ret"
    ];
    /// Calls `callee` with `argument` on another stack.
    call_with_rsp(argument, callee, rsp) [
        "push rbp", "mov rbp, rsp", "mov rsp, rdx", "call rsi", "leave", "ret"
    ];
    /// Executes `leave` with a corrupted rbp.
    leave_with_rbp(rbp) ["push rbp", "mov rbp, rdi", "leave", "ret"];
    /// Saves rbp, and calls `callback` with the value `rbp` in it.
    call_with_rbp(callback, rbp) ["push rbp", "mov rbp, rsi", "call rdi", "pop rbp", "ret"];
    /// Calls `callback` with an rbp that points to itself.
    call_with_cycle(callback) [
        "push rbp", "push rbp", "mov rbp, rsp", "mov [rbp], rbp", "push rax", "call rdi",
        "add rsp, 16", "pop rbp", "ret"
    ];
    /// Single-steps through `stepped_b`.
    stepped_a(callee) [
        "push rbp", "mov rbp, rsp", "pushfq", "or dword ptr [rsp], 256", "popfq", "call {}",
        "pushfq", "and dword ptr [rsp], -257", "popfq", "pop rbp", "ret"
    ] stepped_b;
    /// Calls `callee`.
    stepped_b(callee) ["push rbp", "mov rbp, rsp", "call rdi", "pop rbp", "ret"];
    /// Six instructions.
    framed_c() ["push rbp", "mov rbp, rsp", "sub rsp, 32", "add rsp, 32", "pop rbp", "ret"];
    /// Five instructions.
    frameless_c() ["push rbx", "sub rsp, 32", "add rsp, 32", "pop rbx", "ret"];
}

// One block, so that the two functions are adjacent.
core::arch::global_asm!(
    ".pushsection .text.ends_in_call",
    ".globl ends_in_call",
    ".type ends_in_call, @function",
    "ends_in_call: push rbp",
    "mov rbp, rsp",
    "call rdi",
    ".size ends_in_call, . - ends_in_call",
    ".type next_function, @function",
    "next_function: ret",
    ".size next_function, 1",
    ".popsection",
);

unsafe extern "C" {
    /// Its return address is the first byte of `next_function`.
    pub fn ends_in_call(callback: extern "C" fn() -> !) -> !;
}
