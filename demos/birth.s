# main calls add(40, 2), which keeps the sum in a local and returns it in eax.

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
        push    2
        push    40
        call    add
        add     esp, 8
        sub     eax, 42                 # 0 if the sum is right
        mov     esp, ebp
        pop     ebp
        .cfi_def_cfa esp, 4
        .cfi_restore ebp
        ret
        .cfi_endproc
        .size   main, . - main

        .type   add, @function
add:
        # slot ebp+8   int a
        # slot ebp+12  int b
        # slot ebp-4   int result
        .cfi_startproc
        push    ebp
        .cfi_def_cfa_offset 8
        .cfi_offset ebp, -8
        mov     ebp, esp
        .cfi_def_cfa_register ebp
        sub     esp, 4
        mov     eax, [ebp + 8]          # a
        add     eax, [ebp + 12]         # b
        mov     [ebp - 4], eax          # result
        mov     eax, [ebp - 4]
        mov     esp, ebp
        pop     ebp
        .cfi_def_cfa esp, 4
        .cfi_restore ebp
        ret
        .cfi_endproc
        .size   add, . - add

        .section .note.GNU-stack, "", @progbits
