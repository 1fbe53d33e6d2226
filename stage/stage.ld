/* A flat image, in which a file offset equals the address minus image_start. */
ENTRY(multiboot_entry)

SECTIONS {
  /* The first two pages of .text stay identity-mapped for the kernel. The BIOS stage of the
     `bootloader` crate leaves the same two, so no kernel that it can load collides with them. */
  . = 0x13a000;
  image_start = .;
  .headers : { KEEP(*(.headers)) }

  .text : ALIGN(4096) {
    text_start = .;
    /* The loader library identity-maps the page of its context_switch and the next one. */
    *(.text.*context_switch*)
    *(.text.*enter_kernel*)
    *(.text .text.*)
    *(.rodata .rodata.*)
    . = ALIGN(4096);
  }

  .data : {
    data_start = .;
    *(.data .data.* .got .got.*)
    . = ALIGN(4096);
    file_end = .;
  }

  .bss (NOLOAD) : {
    *(.bss .bss.*)
    . = ALIGN(4096);
    image_end = .;
  }

  /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table .gcc_except_table.* .note.* .comment .interp .defmt.*) }
}

/* Fields of the PE32+ header. */
uefi_entry_offset = ABSOLUTE(uefi_entry) - ABSOLUTE(image_start);
text_offset = ABSOLUTE(text_start) - ABSOLUTE(image_start);
text_bytes = ABSOLUTE(data_start) - ABSOLUTE(text_start);
data_offset = ABSOLUTE(data_start) - ABSOLUTE(image_start);
data_bytes = ABSOLUTE(image_end) - ABSOLUTE(data_start);
data_file_bytes = ABSOLUTE(file_end) - ABSOLUTE(data_start);
image_bytes = ABSOLUTE(image_end) - ABSOLUTE(image_start);
