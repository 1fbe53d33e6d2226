# store(512, 65536) has a local that holds 8, and a buffer of 8 bytes of which it writes 7.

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
        push    65536
        push    512
        call    store
        add     esp, 8
        xor     eax, eax
        mov     esp, ebp
        pop     ebp
        .cfi_def_cfa esp, 4
        .cfi_restore ebp
        ret
        .cfi_endproc
        .size   main, . - main

        .type   store, @function
store:
        # slot ebp+8   int width
        # slot ebp+12  int height
        # slot ebp-4   int count
        # slot ebp-12  char buffer[8]
        .cfi_startproc
        push    ebp
        .cfi_def_cfa_offset 8
        .cfi_offset ebp, -8
        mov     ebp, esp
        .cfi_def_cfa_register ebp
        sub     esp, 12
        mov     dword ptr [ebp - 4], 8                  # count
        mov     dword ptr [ebp - 12], 0x6d617266        # buffer: "fram"
        mov     word ptr [ebp - 8], 0x7365              # "es"
        mov     byte ptr [ebp - 6], 0                   # the terminator
        mov     esp, ebp
        pop     ebp
        .cfi_def_cfa esp, 4
        .cfi_restore ebp
        ret
        .cfi_endproc
        .size   store, . - store

        .section .note.GNU-stack, "", @progbits
