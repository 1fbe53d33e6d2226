//! The words that the loader fills in.

use crate::{Binary, Error};
use object::read::elf::{Crel, ElfFile, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, elf};
use stackmon::Width;

/// One word that the loader writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation<'a> {
    /// The word's address.
    pub slot: u64,
    /// What it will hold.
    pub value: Linked<'a>,
    /// Whether the first call through it runs the dynamic linker's resolver.
    pub is_lazy: bool,
    /// Set if `value` is this library's own definition of a symbol that another file may define too.
    pub preemptible: Option<Preemptible>,
}

/// How a library's own definition gives way to another file's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preemptible {
    /// An ordinary export.
    Strong,
    /// A weak symbol.
    Weak,
}

/// What the loader puts in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linked<'a> {
    /// An address in this file.
    Address(u64),
    /// Whatever the ifunc resolver at this address returns.
    Resolved(u64),
    /// The address of something in another file.
    Import {
        /// Still mangled.
        symbol: &'a str,
        /// False if it is known to be data.
        may_be_code: bool,
        /// Whether it has one of glibc's versions, or the C library is all that the program needs.
        is_from_libc: bool,
    },
    /// No address, such as an offset into thread-local storage.
    Other,
}

impl Binary {
    /// Every relocation that is applied at load time, by slot.
    pub fn relocations(&self) -> Result<Vec<Relocation<'_>>, Error> {
        let mut all = match &self.object() {
            object::File::Elf32(file) => self.read_relocations(file)?,
            object::File::Elf64(file) => self.read_relocations(file)?,
            _ => Vec::new(),
        };
        all.sort_by_key(|relocation| relocation.slot);
        Ok(all)
    }

    /// The number of `bytes` bytes, at most 8, that the file has at `address`.
    pub fn number_at(&self, address: u64, bytes: u64) -> Option<u64> {
        let source = self.bytes_at(address)?.get(..bytes as usize)?;
        Some(crate::variables::little_endian(source) as u64)
    }

    fn read_relocations<'a, Elf: FileHeader<Endian = Endianness>>(
        &self,
        file: &ElfFile<'a, Elf>,
    ) -> Result<Vec<Relocation<'a>>, Error> {
        let (endian, data, sections) = (file.endian(), file.data(), file.elf_section_table());
        let is_dynamic = |header: &Elf::ProgramHeader| header.p_type(endian) == elf::PT_DYNAMIC;
        if sections.is_empty() && file.elf_program_headers().iter().any(is_dynamic) {
            return Err(Error::Damaged("it has relocations but no section headers".into()));
        }
        let shifted =
            |address: u64| self.width().truncate(address.wrapping_add(self.load_offset()));
        let stored = |slot| self.number_at(slot, self.width().get_byte_count()).unwrap_or(0);
        let versions = sections.versions(endian, data)?.unwrap_or_default();
        let tags = self.headers.dynamic.unwrap_or_default();
        let dynamic = sections.dynamic_table(endian, data)?;
        let mut needed = dynamic.iter().filter(|entry| entry.tag == elf::DT_NEEDED);
        let is_libc = |name: &[u8]| name.starts_with(b"libc.so") || name.starts_with(b"libc.musl-");
        let needs_only_libc = !self.is_shared_library()
            && self.headers.has_interpreter
            && needed.all(|entry| dynamic.string(entry).is_ok_and(is_libc));
        let mut all = Vec::new();
        for section in sections.iter().filter(|one| one.sh_flags(endian).contains(elf::SHF_ALLOC)) {
            let mut entries = Vec::new();
            if let Some((plain, _)) = section.rel(endian, data)? {
                entries.extend(
                    plain
                        .iter()
                        .map(|one| Crel::from_rel(one, endian))
                        .map(|one| Crel { r_addend: stored(shifted(one.r_offset)) as i64, ..one }),
                );
            } else if let Some((with_addend, _)) = section.rela(endian, data)? {
                entries.extend(with_addend.iter().map(|one| Crel::from_rela(one, endian, false)));
            } else if let Some(packed) = section.relr(endian, data)? {
                all.extend(packed.map(|offset| shifted(offset.into())).map(|slot| Relocation {
                    slot,
                    value: Linked::Address(shifted(stored(slot))),
                    is_lazy: false,
                    preemptible: None,
                }));
            }
            let symbols = file.elf_dynamic_symbol_table();
            for entry in entries {
                let addend = entry.r_addend as u64;
                let mut preemptible = None;
                let value = match (Kind::of(&entry, self.width()), entry.symbol()) {
                    (Kind::Relative, _) => Linked::Address(shifted(addend)),
                    (Kind::Indirect, _) => Linked::Resolved(shifted(addend)),
                    (Kind::Symbol { has_addend }, Some(index)) => {
                        let symbol = symbols.symbol(index)?;
                        let address = shifted(symbol.st_value(endian).into());
                        if self.is_shared_library()
                            && !tags.is_symbolic
                            && !symbol.is_undefined(endian)
                            && symbol.st_visibility() == elf::STV_DEFAULT
                        {
                            preemptible = Some(match symbol.is_weak() {
                                true => Preemptible::Weak,
                                false => Preemptible::Strong,
                            });
                        }
                        if symbol.is_undefined(endian) {
                            let name = str::from_utf8(symbols.symbol_name(endian, symbol)?);
                            let may_be_code = symbol.st_type() != elf::STT_OBJECT;
                            let version =
                                versions.version(versions.version_index(endian, index).index());
                            let is_from_libc = needs_only_libc && !symbol.is_weak()
                                || matches!(version, Ok(Some(version)) if version.name().starts_with(b"GLIBC_"));
                            Linked::Import {
                                symbol: name.unwrap_or("?"),
                                may_be_code,
                                is_from_libc,
                            }
                        } else if symbol.st_type() == elf::STT_GNU_IFUNC {
                            Linked::Resolved(address)
                        } else {
                            Linked::Address(address.wrapping_add(if has_addend {
                                addend
                            } else {
                                0
                            }))
                        }
                    }
                    (Kind::Nothing, _) => continue,
                    _ => Linked::Other,
                };
                let jump_slot = match self.width() {
                    Width::Bits64 => elf::R_X86_64_JUMP_SLOT,
                    Width::Bits32 => elf::R_386_JMP_SLOT,
                };
                let is_lazy = entry.r_type == jump_slot && !tags.binds_now;
                all.push(Relocation { slot: shifted(entry.r_offset), value, is_lazy, preemptible });
            }
        }
        Ok(all)
    }
}

enum Kind {
    Nothing,
    Relative,
    Indirect,
    Symbol { has_addend: bool },
    Other,
}

impl Kind {
    fn of(entry: &Crel, width: Width) -> Self {
        use Width::{Bits32, Bits64};
        match (width, entry.r_type) {
            (Bits64, elf::R_X86_64_NONE) | (Bits32, elf::R_386_NONE) => Self::Nothing,
            (Bits64, elf::R_X86_64_RELATIVE) | (Bits32, elf::R_386_RELATIVE) => Self::Relative,
            (Bits64, elf::R_X86_64_IRELATIVE) | (Bits32, elf::R_386_IRELATIVE) => Self::Indirect,
            (Bits64, elf::R_X86_64_64) | (Bits32, elf::R_386_32) => {
                Self::Symbol { has_addend: true }
            }
            (Bits64, elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT)
            | (Bits32, elf::R_386_GLOB_DAT | elf::R_386_JMP_SLOT) => {
                Self::Symbol { has_addend: false }
            }
            _ => Self::Other,
        }
    }
}
