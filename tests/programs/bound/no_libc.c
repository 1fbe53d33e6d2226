/* All that a generated program needs of libc, so that nothing in it is unknown. */
typedef __SIZE_TYPE__ size_t;

int main(int argc, char **argv);

static volatile unsigned long printed;

int printf(const char *format, ...) { return printed += *format; }

int strcmp(const char *a, const char *b) {
    while (*a && *a == *b) a++, b++;
    return *a - *b;
}

void *memset(void *to, int byte, size_t count) {
    for (volatile char *at = to; count--;) *at++ = byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t count) {
    const char *source = from;
    for (volatile char *at = to; count--;) *at++ = *source++;
    return to;
}

void *memmove(void *to, const void *from, size_t count) {
    if (to < from) return memcpy(to, from, count);
    while (count--) ((volatile char *)to)[count] = ((const char *)from)[count];
    return to;
}

#ifdef __x86_64__
#include <elf.h>

/* A static PIE applies its own relocations, which are all relative. */
extern char __ehdr_start[] __attribute__((visibility("hidden")));

__attribute__((used)) static void relocate(const Elf64_Dyn *dynamic) {
    size_t table = 0, bytes = 0;
    for (; dynamic->d_tag; dynamic++) {
        if (dynamic->d_tag == DT_RELA) table = dynamic->d_un.d_ptr;
        if (dynamic->d_tag == DT_RELASZ) bytes = dynamic->d_un.d_val;
    }
    for (const Elf64_Rela *at = (void *)(__ehdr_start + table); bytes; at++, bytes -= sizeof *at)
        *(char **)(__ehdr_start + at->r_offset) = __ehdr_start + at->r_addend;
}

__asm__(".text; .globl _start; _start:\n"
#ifdef __PIE__
        "lea _DYNAMIC(%rip), %rdi; call relocate\n"
#endif
        "mov (%rsp), %edi; lea 8(%rsp), %rsi; call main; mov %eax, %edi; mov $60, %eax; syscall");
#else
__asm__(".text; .globl _start; _start:\n"
        "mov (%esp), %eax; lea 4(%esp), %edx; sub $8, %esp; push %edx; push %eax; call main\n"
        "mov %eax, %ebx; mov $1, %eax; int $0x80");
#endif
