//! What a kernel boots from: its own ELF file, or a disk image of the user's.

use crate::runner::kernel_file::Kernel;
use anyhow::{Context, Result, bail};
use object::elf::{FileHeader64, PF_X, PT_LOAD, ProgramHeader64, SHF_ALLOC, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as Le, Object, ObjectSection, U64, pod};
use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The file that the boot stage loads, if `kernel` is built for `bootloader` 0.11.
pub fn get_loadable_file(kernel: &Kernel) -> Result<Cow<'_, [u8]>> {
    let object = kernel.binary.object();
    if object.section_by_name(".bootloader-config").is_none() {
        let is_limine = |name: &str| name.contains("limine") || name.starts_with(".requests");
        let hint = match object.sections().any(|section| section.name().is_ok_and(is_limine)) {
            true => "it looks like a Limine kernel, so give the ISO that you made of it",
            false => {
                "for bootloader 0.9 that is the file that `cargo bootimage` makes, and for Limine or GRUB your ISO"
            }
        };
        bail!(
            "{} is not built for bootloader 0.11, as it has no `entry_point!`; add `--image FILE` \
             with a bootable image of it: {hint}",
            kernel.name
        );
    }
    let file = kernel.binary.file();
    Ok(without_debug_info(file).map_or(Cow::Borrowed(file), Cow::Owned))
}

/// QEMU's `-drive` option for an image of the user's, which the kernel's writes never reach.
pub fn drive_option(path: &Path) -> Result<String> {
    const ISO_MARK: usize = 0x8001;
    let mut start = Vec::new();
    File::open(path)
        .and_then(|file| file.take(ISO_MARK as u64 + 5).read_to_end(&mut start))
        .with_context(|| format!("cannot read the image {}", path.display()))?;
    let kind = match start.as_slice() {
        bytes if bytes.get(ISO_MARK..) == Some(b"CD001") => "media=cdrom,format=raw",
        [b'Q', b'F', b'I', 0xfb, ..] => "snapshot=on,format=qcow2",
        bytes if bytes.get(510..512) == Some(&[0x55, 0xaa]) => "snapshot=on,format=raw",
        _ => bail!(
            "{} is no bootable disk image or ISO; give the image to --image, and the ELF file as KERNEL",
            path.display()
        ),
    };
    Ok(format!("{kind},file={}", option_path(path)?))
}

/// A path as it may stand in one of QEMU's options, where `a:b` is a protocol and `,` a separator.
pub fn option_path(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    let text =
        path.to_str().with_context(|| format!("{} is not UTF-8; rename it", path.display()))?;
    Ok(text.replace(',', ",,"))
}

/// The whole file stays in the guest's RAM, and most of a debug build is DWARF.
/// This empties those sections and keeps the others, since some kernels read their own symbols.
fn without_debug_info(file: &[u8]) -> Option<Vec<u8>> {
    let header = FileHeader64::<Le>::parse(file).ok()?;
    let table = header.sections(Le, file).ok()?;
    // The monitor's checksum covers all code, and this is about to change the file's header.
    let is_code =
        |it: &&ProgramHeader64<Le>| it.p_type(Le) == PT_LOAD && it.p_flags(Le).contains(PF_X);
    if header.program_headers(Le, file).ok()?.iter().filter(is_code).any(|it| it.p_offset(Le) == 0)
    {
        return None;
    }
    let ends = header.program_headers(Le, file).ok()?.iter().map(|segment| {
        let (offset, length) = segment.file_range(Le);
        offset.saturating_add(length)
    });
    let mut kept = file.get(..usize::try_from(ends.max()?).ok()?)?.to_vec();
    let append = |kept: &mut Vec<u8>, bytes: &[u8]| {
        let offset = kept.len().next_multiple_of(8);
        kept.resize(offset, 0);
        kept.extend(bytes);
        U64::new(Le, offset as u64)
    };
    let mut sections: Vec<SectionHeader64<Le>> = table.iter().copied().collect();
    for section in sections.iter_mut().skip(1).filter(|it| !it.sh_flags(Le).contains(SHF_ALLOC)) {
        let is_debug = table.section_name(Le, section).ok()?.starts_with(b".debug");
        let bytes = if is_debug { &[] } else { section.data(Le, file).ok()? };
        section.sh_size = U64::new(Le, bytes.len() as u64);
        section.sh_offset = append(&mut kept, bytes);
        if kept.len() > file.len() {
            return None;
        }
    }
    let table_offset = append(&mut kept, pod::bytes_of_slice(&sections));
    pod::from_bytes_mut::<FileHeader64<Le>>(&mut kept).ok()?.0.e_shoff = table_offset;
    Some(kept)
}
