/* Runs single instructions on the real CPU: reads a state, steps once, writes the new state.
 *
 * All the work is in one signal handler. Returning from it loads every register, and the trap flag
 * or a fault re-enters the handler with their new values. There is no libc, because an instruction may change fs or gs. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum { PAGE = 4096, CODE = 0x10000000, DATA = 0x10020000, DATA_BYTES = 2 * PAGE, RESTORER = 0x4000000 };

/* Must match `State` in the test. */
static struct {
    uint64_t general[16], rip, rflags, vector, address;
    uint8_t fxsave[512], code[16], data[DATA_BYTES];
} state;

static char handler_stack[1 << 16] __attribute__((aligned(16)));
extern char _end[];

#ifdef __x86_64__
static const int slots[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                            REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
enum { IP = REG_RIP, FXSAVE_OFFSET = 0 };
#define TOP 0x7ffffffff000ul
#define FAULT_ADDRESS(context) (context)->gregs[REG_CR2]
__asm__("signal_return: mov $15, %eax; syscall\n"
        "invoke_syscall: mov %rdi, %rax; mov %rsi, %rdi; mov %rdx, %rsi; mov %rcx, %rdx; mov %r8, %r10\n"
        "  mov $-1, %r8; xor %r9d, %r9d; syscall; ret\n"
        "clear_flags: pushq $2; popfq; ret");
#else
static const int slots[] = {REG_EAX, REG_ECX, REG_EDX, REG_EBX, REG_ESP, REG_EBP, REG_ESI, REG_EDI};
enum { IP = REG_EIP, FXSAVE_OFFSET = 112 };
#define TOP 0xffffe000ul
#define FAULT_ADDRESS(context) (context)->cr2
#undef SYS_mmap
#define SYS_mmap SYS_mmap2
__asm__("signal_return: mov $173, %eax; int $0x80\n"
        "invoke_syscall: pusha; mov 36(%esp), %eax; mov 40(%esp), %ebx; mov 44(%esp), %ecx\n"
        "  mov 48(%esp), %edx; mov 52(%esp), %esi; mov $-1, %edi; xor %ebp, %ebp; int $0x80\n"
        "  mov %eax, 28(%esp); popa; ret\n"
        "clear_flags: pushl $2; popfl; ret");
#endif
void signal_return(void), clear_flags(void);
long invoke_syscall(long number, long a, long b, long c, long d);

static void copy_bytes(void *to, const void *from, unsigned long length) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
}

static void transfer_state(long number, long descriptor) {
    for (unsigned long done = 0; done < sizeof state;) {
        long length = invoke_syscall(number, descriptor, (long)&state + done, sizeof state - done, 0);
        if (length <= 0) invoke_syscall(SYS_exit, 0, 0, 0, 0);
        done += length;
    }
}

static void write_state(mcontext_t *context) {
    for (unsigned i = 0; i < sizeof slots / sizeof *slots; i++)
        state.general[i] = (unsigned long)context->gregs[slots[i]];
    state.rip = (unsigned long)context->gregs[IP];
    state.rflags = context->gregs[REG_EFL];
    state.vector = context->gregs[REG_TRAPNO];
    state.address = FAULT_ADDRESS(context);
    copy_bytes(state.fxsave, (char *)context->fpregs + FXSAVE_OFFSET, 416);
    copy_bytes(state.data, (void *)DATA, DATA_BYTES);
    transfer_state(SYS_write, 1);
}

static void read_state(mcontext_t *context) {
    transfer_state(SYS_read, 0);
    for (unsigned i = 0; i < sizeof slots / sizeof *slots; i++)
        context->gregs[slots[i]] = state.general[i];
    context->gregs[IP] = state.rip;
    context->gregs[REG_EFL] = state.rflags;
    copy_bytes((char *)context->fpregs + FXSAVE_OFFSET, state.fxsave, 416);
    copy_bytes((void *)DATA, state.data, DATA_BYTES);
    invoke_syscall(SYS_mprotect, CODE, PAGE, PROT_READ | PROT_WRITE, 0);
    copy_bytes((void *)CODE, state.code, sizeof state.code);
    invoke_syscall(SYS_mprotect, CODE, PAGE, PROT_READ | PROT_EXEC, 0);
#ifdef __x86_64__
    __asm__ volatile("mov %0, %%ds; mov %0, %%es; mov %0, %%fs; mov %0, %%gs" : : "r"(0));
#else
    context->gregs[REG_DS] = context->gregs[REG_ES] = context->gregs[REG_SS] = 0x2b;
    context->gregs[REG_FS] = context->gregs[REG_GS] = 0;
    /* For 32-bit code Linux takes the x87 state from the legacy fsave image before the fxsave image. */
    context->fpregs->cw = state.fxsave[0] | state.fxsave[1] << 8;
    context->fpregs->sw = state.fxsave[2] | state.fxsave[3] << 8;
    context->fpregs->tag = context->fpregs->ipoff = context->fpregs->cssel = 0;
    context->fpregs->dataoff = context->fpregs->datasel = 0;
    for (int i = 0; i < 8; i++) {
        if (!(state.fxsave[4] >> i & 1)) context->fpregs->tag |= 3 << 2 * i;
        copy_bytes(&context->fpregs->_st[i], state.fxsave + 32 + 16 * i, 10);
    }
#endif
}

/* Unmaps all but this program and the test's pages, so that an invalid address always faults. */
static void map_pages(void) {
    long flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, end = ((long)_end + PAGE - 1) & -PAGE;
    invoke_syscall(SYS_munmap, end, TOP - end, 0, 0);
    invoke_syscall(SYS_mmap, CODE, PAGE, PROT_READ, flags);
    invoke_syscall(SYS_mmap, DATA - PAGE, PAGE, PROT_READ, flags);
    invoke_syscall(SYS_mmap, DATA, DATA_BYTES, PROT_READ | PROT_WRITE, flags);
}

static void handle_signal(int number, siginfo_t *info, ucontext_t *context) {
    static int started;
    clear_flags();
    if (started) write_state(&context->uc_mcontext);
    else map_pages();
    started = 1;
    read_state(&context->uc_mcontext);
}

__attribute__((force_align_arg_pointer)) void _start(void) {
    static const int signals[] = {SIGTRAP, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    static long action[5] = {(long)handle_signal, SA_SIGINFO | SA_ONSTACK | RESTORER, (long)signal_return};
    static stack_t stack = {.ss_sp = handler_stack, .ss_size = sizeof handler_stack};
    invoke_syscall(SYS_sigaltstack, (long)&stack, 0, 0, 0);
    for (unsigned i = 0; i < sizeof signals / sizeof *signals; i++)
        invoke_syscall(SYS_rt_sigaction, signals[i], (long)action, 0, 8);
    __asm__ volatile("int3");
}
