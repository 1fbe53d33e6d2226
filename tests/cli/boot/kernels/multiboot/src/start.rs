//! From GRUB's protected mode to `main`, with the first 16 MiB mapped to themselves. If the CPU has
//! five-level paging, it is enabled, and they are also mapped at [`HIGH_MAP`].

pub const PAGES: usize = 4096;
/// It is canonical only with 57 bits, and its low 48 bits are an unmapped address.
pub const HIGH_MAP: u64 = 0xff00_0080_0000_0000;
pub const STACK_BYTES: usize = 64 << 10;

/// Nothing guards the stack, and it grows towards the page tables.
#[repr(C, align(4096))]
pub struct Memory {
    level_5_table: [u64; 512],
    upper_tables: [[u64; 512]; 3],
    high_level_4_table: [u64; 512],
    pub page_tables: [u64; PAGES],
    pub stack: [u8; STACK_BYTES],
}

pub static mut MEMORY: Memory = unsafe { core::mem::zeroed() };

core::arch::global_asm!(
    // The multiboot header must be near the start of the file, which is where the linker puts notes.
    ".pushsection .note.multiboot, \"a\", @note",
    ".balign 4",
    ".long 0, 12, 0, 0x1badb002, 0, -0x1badb002",
    ".popsection",
    ".pushsection .text._start",
    ".globl _start",
    ".type _start, @function",
    ".code32",
    "_start: xorl %ecx, %ecx",
    "2: movl %ecx, %eax",
    "shll $12, %eax",
    "orl $3, %eax", // present and writable
    "movl %eax, {memory} + {pages}(, %ecx, 8)",
    "cmpl ${count} / 512, %ecx",
    "jae 3f",
    "addl ${memory} + {pages}, %eax",
    "movl %eax, {memory} + 3 * 4096(, %ecx, 8)",
    "3: incl %ecx",
    "cmpl ${count}, %ecx",
    "jb 2b",
    "movl ${memory} + 4096 + 3, {memory}",
    "movl ${memory} + 4 * 4096 + 3, {memory} + 256 * 8",
    "movl ${memory} + 2 * 4096 + 3, {memory} + 4 * 4096 + 8",
    "movl ${memory} + 2 * 4096 + 3, {memory} + 4096",
    "movl ${memory} + 3 * 4096 + 3, {memory} + 2 * 4096",
    "movl $7, %eax",
    "xorl %ecx, %ecx",
    "cpuid",
    "movl ${memory} + 4096, %eax",
    "movl $0x20, %edx", // PAE
    "btl $16, %ecx",
    "jnc 7f",
    "movl ${memory}, %eax",
    "orl $0x1000, %edx", // LA57
    "7: movl %eax, %cr3",
    "movl %edx, %cr4",
    "movl $0xc0000080, %ecx",
    "rdmsr",
    "orl $0x100, %eax", // long mode
    "wrmsr",
    "movl $0x80000011, %eax", // paging and protected mode
    "movl %eax, %cr0",
    "lgdtl 5f",
    "ljmpl $8, $4f",
    ".code64",
    "4: xorl %ebp, %ebp",
    "movl %ebp, %ss",
    "movl ${memory} + {bytes}, %esp",
    "call {main}",
    ".size _start, . - _start",
    "5: .word 15",
    ".long 6f",
    "6: .quad 0, 0x00af9b000000ffff",
    ".popsection",
    memory = sym MEMORY,
    pages = const core::mem::offset_of!(Memory, page_tables),
    count = const PAGES,
    bytes = const size_of::<Memory>(),
    main = sym crate::main,
    options(att_syntax),
);
