// FUNCTIONS functions, each of which calls the one with half its number. `main` calls them all, 10 times.

    .intel_syntax noprefix
    .altmacro

.macro function number, callee
    .type f\number, @function
f\number:
    push rbp
    mov rbp, rsp
    sub rsp, 16
    add eax, \number
.if \number
    test al, 3
    jnz 1f
    call f\callee
.endif
1:  leave
    ret
    .size f\number, . - f\number
    .subsection 2
    call f\number
    .subsection 0
.endm

    .subsection 1
    .globl main
    .type main, @function
main:
    push rbx
    mov ebx, 10
.Lagain:

    .subsection 0
count = 0
.rept FUNCTIONS
    function %count, %(count / 2)
count = count + 1
.endr

    .subsection 3
    dec ebx
    jnz .Lagain
    xor eax, eax
    pop rbx
    ret
    .size main, . - main

    .section .note.GNU-stack, "", @progbits
