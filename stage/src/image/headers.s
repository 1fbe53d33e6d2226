# One file for both kinds of firmware. QEMU's option ROM reads the Multiboot header under a BIOS,
# and OVMF reads the PE32+ header.
.pushsection .headers, "a"
dos_header:
    .ascii "MZ"
    .org 0x3c
    .long pe_header - dos_header

# Multiboot 0.6.96, section 3.1. Flag bit 16 says that the address fields are valid.
.balign 4
multiboot_header:
    .long 0x1badb002, 1 << 16, -(0x1badb002 + (1 << 16))
    .long multiboot_header, image_start, file_end, image_end, multiboot_entry

.balign 8
pe_header:
    .ascii "PE\0\0"
    .word 0x8664                            # Machine
    .word 2                                 # NumberOfSections
    .long 0, 0, 0                           # TimeDateStamp, PointerToSymbolTable, NumberOfSymbols
    .word section_table - optional_header   # SizeOfOptionalHeader
    .word 0x23                              # RELOCS_STRIPPED, EXECUTABLE_IMAGE, LARGE_ADDRESS_AWARE
optional_header:
    .word 0x20b, 0                          # Magic, linker version
    .long 0, 0, 0                           # sizes of code and data, which loaders ignore
    .long uefi_entry_offset                 # AddressOfEntryPoint
    .long text_offset                       # BaseOfCode
    .quad image_start                       # ImageBase
    .long 4096, 4096                        # SectionAlignment, FileAlignment
    .long 0, 0, 0, 0                        # versions
    .long image_bytes                       # SizeOfImage
    .long text_offset                       # SizeOfHeaders
    .long 0                                 # CheckSum
    .word 10, 0                             # Subsystem: EFI application; DllCharacteristics
    .quad 0, 0, 0, 0                        # stack and heap sizes
    .long 0, 16                             # LoaderFlags, NumberOfRvaAndSizes
    .zero 16 * 8                            # empty data directories

# Name, VirtualSize, VirtualAddress, SizeOfRawData, PointerToRawData, unused fields, Characteristics.
section_table:
    .ascii ".text\0\0\0"
    .long text_bytes, text_offset, text_bytes, text_offset, 0, 0, 0, 0x60000020
    .ascii ".data\0\0\0"
    .long data_bytes, data_offset, data_file_bytes, data_offset, 0, 0, 0, 0xc0000040
.popsection
