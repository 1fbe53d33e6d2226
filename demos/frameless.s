# sum(1, 2, 3) leaves ebp alone, and finds its arguments from esp.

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
        # slot esp+4   int a
        # slot esp+8   int b
        # slot esp+12  int c
        .cfi_startproc
        mov     eax, [esp + 4]          # a
        add     eax, [esp + 8]          # b
        add     eax, [esp + 12]         # c
        ret
        .cfi_endproc
        .size   sum, . - sum

        .section .note.GNU-stack, "", @progbits
