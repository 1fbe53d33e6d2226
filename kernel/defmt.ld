/* defmt's own script replaces the linker's layout, and the image then hangs. This only adds to it.
   A message's id is its address in this section, and 0 is reserved. */
EXTERN(_defmt_acquire _defmt_release __defmt_default_timestamp);
PROVIDE(_defmt_timestamp = __defmt_default_timestamp);
PROVIDE(_defmt_panic = __defmt_default_panic);

SECTIONS {
  .defmt 0 (INFO) : {
    . = 1;
    *(.defmt.prim.*)
    KEEP(*(.defmt.end .defmt.end.*))
    *(.defmt.*)
  }
} INSERT AFTER .comment;
