# From the Multiboot entry, through real mode for the video BIOS, into long mode.

# Low memory that is free while the stage runs. QEMU's Multiboot information is at 0x9000.
.set REAL_MODE_STACK, 0x7000
.set REAL_MODE_CODE, 0x8000
.set VBE_CONTROLLER_INFO, 0xa000

.set CODE_32, 8
.set DATA_32, 16
.set CODE_16, 24
.set DATA_16, 32
.set CODE_64, 40
.set IDENTITY_MAP_GIB, 10

.macro load_data_segments selector
    mov $\selector, %ax
    .irp segment, ds, es, ss
    mov %ax, %\segment
    .endr
.endm

.pushsection .text.entry, "ax"
.code32
.globl multiboot_entry
multiboot_entry:
    mov %ebx, multiboot_info_address
    mov $real_mode_start, %esi
    mov $REAL_MODE_CODE, %edi
    mov $real_mode_end - real_mode_start, %ecx
    rep movsb
    lgdt gdt_pointer
    ljmp $CODE_16, $REAL_MODE_CODE

# This part runs from its copy at REAL_MODE_CODE.
.code16
real_mode_start:
    load_data_segments DATA_16
    mov %cr0, %eax
    and $~1, %al
    mov %eax, %cr0
    ljmp $0, $REAL_MODE_CODE + 1f - real_mode_start
1:  load_data_segments 0
    mov $REAL_MODE_STACK, %esp

    # VBE 3.0, functions 0 to 2. Selects the first of the largest direct-colour modes of at least 24
    # bits and at most 1280x720. bp is that mode, and edx its width << 16 | height, or 0.
    xor %edx, %edx
    mov $VBE_CONTROLLER_INFO, %di
    mov $0x4f00, %ax
    int $0x10
    cmp $0x4f, %ax
    jne no_video_mode
    lfs VBE_CONTROLLER_INFO + 14, %si       # VideoModePtr
    mov ${mode_info}, %di
next_video_mode:
    mov %fs:(%si), %cx
    add $2, %si
    cmp $0xffff, %cx
    je set_video_mode
    mov $0x4f01, %ax
    int $0x10
    cmp $0x4f, %ax
    jne next_video_mode
    testb $0x80, (%di)                      # ModeAttributes: linear framebuffer
    jz next_video_mode
    cmpb $6, 27(%di)                        # MemoryModel: direct colour
    jne next_video_mode
    cmpb $24, 25(%di)                       # BitsPerPixel
    jb next_video_mode
    cmpw $1280, 18(%di)                     # XResolution
    ja next_video_mode
    cmpw $720, 20(%di)                      # YResolution
    ja next_video_mode
    mov 18(%di), %eax
    rol $16, %eax
    cmp %edx, %eax
    jbe next_video_mode
    mov %eax, %edx
    mov %cx, %bp
    jmp next_video_mode
set_video_mode:
    test %edx, %edx
    jz no_video_mode
    mov %bp, %cx
    mov $0x4f01, %ax
    int $0x10
    lea 0x4000(%bp), %bx                    # bit 14: linear framebuffer
    mov $0x4f02, %ax
    int $0x10
    cmp $0x4f, %ax
    je 1f
no_video_mode:
    movw $0, {mode_info}                    # ModeAttributes

1:  cli
    lgdtl REAL_MODE_CODE + gdt_pointer - real_mode_start
    mov %cr0, %eax
    or $1, %al
    mov %eax, %cr0
    ljmpl $CODE_32, $enter_long_mode
gdt_pointer:
    .word gdt_end - gdt - 1
    .long gdt
real_mode_end:

.code32
enter_long_mode:
    load_data_segments DATA_32
    # An identity map of 2 MiB pages. Flags: 3 is present and writable, 0x80 the page size.
    xor %ecx, %ecx
1:  mov %ecx, %eax
    shl $21, %eax
    or $0x83, %eax
    mov %eax, page_directories(, %ecx, 8)
    mov %ecx, %eax
    shr $32 - 21, %eax
    mov %eax, page_directories + 4(, %ecx, 8)
    inc %ecx
    cmp $IDENTITY_MAP_GIB * 512, %ecx
    jb 1b
    .set directory_index, 0
    .rept IDENTITY_MAP_GIB
    movl $page_directories + 4096 * directory_index + 3, level_3_table + 8 * directory_index
    .set directory_index, directory_index + 1
    .endr
    movl $level_3_table + 3, level_4_table
    mov $level_4_table, %eax
    mov %eax, %cr3

    mov $1 << 5 | 1 << 9, %eax              # CR4.PAE, and CR4.OSFXSR for the stage's own code
    mov %eax, %cr4
    mov $0xc0000080, %ecx                   # EFER.LME
    rdmsr
    or $1 << 8, %eax
    wrmsr
    mov %cr0, %eax                          # CR0.PG
    or $1 << 31, %eax
    mov %eax, %cr0
    ljmp $CODE_64, $1f
.code64
1:  xor %eax, %eax
    mov %eax, %fs
    mov %eax, %gs
    mov $stack_top, %esp
    mov multiboot_info_address, %edi
    call {boot}

.balign 8
gdt:
    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff, 0x00009b000000ffff, 0x000093000000ffff
    .quad 0x00af9b000000ffff
gdt_end:
.popsection

.pushsection .bss.entry, "aw", @nobits
.balign 4096
level_4_table: .zero 4096
level_3_table: .zero 4096
page_directories: .zero 4096 * IDENTITY_MAP_GIB
    .zero 128 << 10
stack_top:
multiboot_info_address: .zero 4
.popsection
