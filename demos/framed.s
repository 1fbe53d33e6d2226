# sum(1, 2, 3) has a frame pointer and two locals: x = a + b and y = x + c.

        .intel_syntax noprefix
        .text

        .globl  _start
        .type   _start, @function
_start:
        .cfi_startproc
        .cfi_undefined eip
        call    main
        mov     ebx, eax
        mov     eax, 1                  # exit(ebx)
        int     0x80
        .cfi_endproc
        .size   _start, . - _start

        .type   main, @function
main:
        .cfi_startproc
        push    ebp
        .cfi_def_cfa_offset 8
        .cfi_offset ebp, -8
        mov     ebp, esp
        .cfi_def_cfa_register ebp
        push    3                       # arguments go right to left
        push    2
        push    1
        call    sum
        add     esp, 12                 # and the caller removes them
        sub     eax, 6                  # 0 if the sum is right
        mov     esp, ebp
        pop     ebp
        .cfi_def_cfa esp, 4
        .cfi_restore ebp
        ret
        .cfi_endproc
        .size   main, . - main

        .type   sum, @function
sum:
        # slot ebp+8   int a
        # slot ebp+12  int b
        # slot ebp+16  int c
        # slot ebp-8   int x
        # slot ebp-4   int y
        .cfi_startproc
        push    ebp
        .cfi_def_cfa_offset 8
        .cfi_offset ebp, -8
        mov     ebp, esp
        .cfi_def_cfa_register ebp
        sub     esp, 8
        mov     eax, [ebp + 8]          # a
        add     eax, [ebp + 12]         # b
        mov     [esp], eax              # x
        add     eax, [ebp + 16]         # c
        mov     [esp + 4], eax          # y
        mov     esp, ebp
        pop     ebp
        .cfi_def_cfa esp, 4
        .cfi_restore ebp
        ret
        .cfi_endproc
        .size   sum, . - sum

        .section .note.GNU-stack, "", @progbits
