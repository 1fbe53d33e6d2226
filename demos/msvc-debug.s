# increase(3), laid out as a Visual C++ debug build does it: int temp = 4; return a + temp;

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
        push    3
        call    increase
        add     esp, 4
        sub     eax, 7                  # 0 if the result is right
        mov     esp, ebp
        pop     ebp
        .cfi_def_cfa esp, 4
        .cfi_restore ebp
        ret
        .cfi_endproc
        .size   main, . - main

        .type   increase, @function
increase:
        # slot ebp+8   int a
        # slot ebp-8   int temp
        .cfi_startproc
        push    ebp
        .cfi_def_cfa_offset 8
        .cfi_offset ebp, -8
        mov     ebp, esp
        .cfi_def_cfa_register ebp
        sub     esp, 0xcc
        push    ebx
        .cfi_offset ebx, -0xd8
        push    esi
        .cfi_offset esi, -0xdc
        push    edi
        .cfi_offset edi, -0xe0
        lea     edi, [ebp - 0xcc]
        mov     ecx, 0x33
        mov     eax, 0xcccccccc         # so that a variable that was never set stands out
        rep stosd
        mov     dword ptr [ebp - 8], 4  # temp
        mov     eax, [ebp + 8]          # a
        add     eax, [ebp - 8]
        pop     edi
        .cfi_restore edi
        pop     esi
        .cfi_restore esi
        pop     ebx
        .cfi_restore ebx
        mov     esp, ebp
        pop     ebp
        .cfi_def_cfa esp, 4
        .cfi_restore ebp
        ret
        .cfi_endproc
        .size   increase, . - increase

        .section .note.GNU-stack, "", @progbits
