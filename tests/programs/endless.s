# Each turn takes 16 bytes: a return address and a saved rbp.
        .intel_syntax noprefix
        .globl  _start
_start: call    a
a:      push    rbp
        mov     rbp, rsp
        call    a
