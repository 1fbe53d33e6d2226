//! The symbols that the prebuilt `core` of the Linux target expects from libc and from std. The
//! boot stage compiles this file too.

#![expect(unsafe_code)]

// QEMU emulates each iteration of a string instruction, so these copy 8 bytes at a time where
// possible.
core::arch::global_asm!(
    ".globl memcpy, memmove, memset, memcmp, bcmp, rust_eh_personality",
    "memmove:",
    "mov rax, rdi",
    "sub rax, rsi",
    "cmp rax, rdx",
    "jae memcpy",
    // The destination starts inside the source, so the copy goes backward.
    "mov rax, rdi",
    "lea rsi, [rsi + rdx - 1]",
    "lea rdi, [rdi + rdx - 1]",
    "mov rcx, rdx",
    "std",
    "rep movsb",
    "cld",
    "ret",
    "memcpy:",
    "mov rax, rdi",
    "mov rcx, rdx",
    "shr rcx, 3",
    "rep movsq",
    "mov ecx, edx",
    "and ecx, 7",
    "rep movsb",
    "ret",
    "memset:",
    "mov r8, rdi",
    "movzx esi, sil",
    "mov rax, 0x0101010101010101",
    "imul rax, rsi",
    "mov rcx, rdx",
    "shr rcx, 3",
    "rep stosq",
    "mov ecx, edx",
    "and ecx, 7",
    "rep stosb",
    "mov rax, r8",
    "ret",
    "memcmp:",
    "bcmp:",
    "mov rcx, rdx",
    // If the length is 0, `cmpsb` leaves the flags of this instruction, which give the result 0.
    "xor eax, eax",
    "repe cmpsb",
    "setb al",
    "seta cl",
    "sub al, cl",
    "movsx eax, al",
    "ret",
    // Panics abort, so nothing calls this.
    "rust_eh_personality:",
    "ud2",
);
