/* `setjmp` and `longjmp` under other names. A context holds eight words. */
    .text
    .globl save_context, restore_context
    .type save_context, @function
    .type restore_context, @function
#ifdef __x86_64__
save_context:
    mov %rbx, (%rdi); mov %rbp, 8(%rdi)
    mov %r12, 16(%rdi); mov %r13, 24(%rdi); mov %r14, 32(%rdi); mov %r15, 40(%rdi)
    lea 8(%rsp), %rdx; mov %rdx, 48(%rdi)
    mov (%rsp), %rdx; mov %rdx, 56(%rdi)
    xor %eax, %eax
    ret
    .size save_context, . - save_context
restore_context:
    mov (%rdi), %rbx; mov 8(%rdi), %rbp
    mov 16(%rdi), %r12; mov 24(%rdi), %r13; mov 32(%rdi), %r14; mov 40(%rdi), %r15
    mov 48(%rdi), %rsp
    mov $1, %eax
    jmp *56(%rdi)
#else
save_context:
    mov 4(%esp), %ecx
    mov %ebx, (%ecx); mov %ebp, 4(%ecx); mov %esi, 8(%ecx); mov %edi, 12(%ecx)
    lea 4(%esp), %edx; mov %edx, 16(%ecx)
    mov (%esp), %edx; mov %edx, 20(%ecx)
    xor %eax, %eax
    ret
    .size save_context, . - save_context
restore_context:
    mov 4(%esp), %ecx
    mov (%ecx), %ebx; mov 4(%ecx), %ebp; mov 8(%ecx), %esi; mov 12(%ecx), %edi
    mov 16(%ecx), %esp
    mov $1, %eax
    jmp *20(%ecx)
#endif
    .size restore_context, . - restore_context
    .section .note.GNU-stack, "", @progbits
