//! The file itself: its header, its segments and its sections.

use crate::Error;
use crate::dynamic::DynamicTags;
use crate::entries::Units;
use crate::statements::Statement;
use crate::symbols::Symbols;
use crate::unwind::Tables;
use gimli::LittleEndian;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Architecture, Endianness, Object, ObjectKind, ObjectSection, elf};
use stackmon::Width;
use stackmon_process::{Executable, ProgramHeaders, Protection};
use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

/// How gimli reads a section of a [`Binary`].
pub type Reader = gimli::EndianArcSlice<LittleEndian>;

/// A linked x86 ELF file. Symbols, lines and unwind rules are read when first asked for.
pub struct Binary {
    file: Arc<[u8]>,
    pub(crate) headers: Headers,
    load_offset: u64,
    pub(crate) symbols: OnceCell<Symbols>,
    pub(crate) debug_info: OnceCell<Option<addr2line::Context<Reader>>>,
    pub(crate) tables: OnceCell<Tables>,
    pub(crate) units: OnceCell<Units>,
    pub(crate) statements: OnceCell<Vec<Statement>>,
}

/// A part of the file that is mapped into memory.
#[derive(Clone, Debug)]
pub struct LoadSegment {
    /// Where it is, its zero-filled end included.
    pub addresses: Range<u64>,
    /// What the program may do with it.
    pub protection: Protection,
    file_range: Range<usize>,
}

pub(crate) struct Headers {
    pub width: Width,
    pub entry: u64,
    pub segments: Vec<LoadSegment>,
    pub program_headers: ProgramHeaders,
    pub position_independent: bool,
    pub has_interpreter: bool,
    pub dynamic: Option<DynamicTags>,
    pub thread_local_bytes: u64,
    pub executable: Executable,
}

impl Binary {
    /// Reads the headers of an executable, a kernel or a shared library, at its link addresses.
    pub fn parse(file: impl Into<Arc<[u8]>>) -> Result<Self, Error> {
        let file = file.into();
        let headers = Headers::parse(&file, 0)?;
        Ok(Self::new(file, headers, 0))
    }

    /// The same file, loaded `load_offset` bytes above its link addresses.
    pub fn loaded_at(&self, load_offset: u64) -> Result<Self, Error> {
        Ok(Self::new(self.file.clone(), Headers::parse(&self.file, load_offset)?, load_offset))
    }

    fn new(file: Arc<[u8]>, headers: Headers, load_offset: u64) -> Self {
        Self {
            file,
            headers,
            load_offset,
            symbols: OnceCell::new(),
            debug_info: OnceCell::new(),
            tables: OnceCell::new(),
            units: OnceCell::new(),
            statements: OnceCell::new(),
        }
    }

    /// The mode that its code runs in.
    pub fn width(&self) -> Width {
        self.headers.width
    }

    /// Its first instruction.
    pub fn entry(&self) -> u64 {
        self.headers.entry
    }

    /// What was added to its link addresses.
    pub fn load_offset(&self) -> u64 {
        self.load_offset
    }

    /// Whether it can be loaded at any address.
    pub fn is_position_independent(&self) -> bool {
        self.headers.position_independent
    }

    /// Its loadable segments, in the file's order.
    pub fn segments(&self) -> &[LoadSegment] {
        &self.headers.segments
    }

    /// The segment that holds `address`.
    pub fn segment_at(&self, address: u64) -> Option<&LoadSegment> {
        self.segments().iter().find(|segment| segment.addresses.contains(&address))
    }

    /// The bytes that the file gives for one of its segments.
    pub fn contents(&self, segment: &LoadSegment) -> &[u8] {
        &self.file[segment.file_range.clone()]
    }

    /// The file's bytes from `address` to the end of their segment.
    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        let segment = self.segment_at(address)?;
        self.contents(segment).get(usize::try_from(address - segment.addresses.start).ok()?..)
    }

    /// The whole file.
    pub fn file(&self) -> &[u8] {
        &self.file
    }

    /// The file as the `object` crate reads it, so with link addresses.
    pub fn object(&self) -> object::File<'_> {
        object::File::parse(self.file()).expect("it parsed when the headers were read")
    }

    /// A section's contents, uncompressed; empty if it is missing or damaged.
    pub(crate) fn section(&self, object: &object::File, name: &str) -> Reader {
        let read = |section: object::Section| match section.uncompressed_data().ok()? {
            Cow::Owned(bytes) => Some(Reader::new(bytes.into(), LittleEndian)),
            Cow::Borrowed(bytes) => {
                let start = section.file_range()?.0 as usize;
                Some(Reader::new(self.file.clone(), LittleEndian).range(start..start + bytes.len()))
            }
        };
        let contents = object.section_by_name(name).and_then(read);
        contents.unwrap_or_else(|| Reader::new(Arc::default(), LittleEndian))
    }
}

impl Headers {
    fn parse(file: &[u8], load_offset: u64) -> Result<Self, Error> {
        if !file.starts_with(&elf::ELFMAG) {
            return Err(Error::NotElf);
        }
        let object = object::File::parse(file)?;
        let width = match object.architecture() {
            Architecture::X86_64 if object.is_little_endian() => Width::Bits64,
            Architecture::I386 if object.is_little_endian() && !object.is_64() => Width::Bits32,
            Architecture::X86_64_X32 => return Err(Error::Foreign("the x32 ABI".into())),
            Architecture::Unknown => return Err(Error::Foreign("another CPU".into())),
            other => return Err(Error::Foreign(format!("{other:?}"))),
        };
        match (object.kind(), width) {
            (ObjectKind::Relocatable, _) => Err(Error::ObjectFile),
            (ObjectKind::Core, _) => Err(Error::CoreDump),
            (_, Width::Bits64) => Self::read::<elf::FileHeader64<_>>(file, width, load_offset),
            (_, Width::Bits32) => Self::read::<elf::FileHeader32<_>>(file, width, load_offset),
        }
    }

    fn read<Elf: FileHeader<Endian = Endianness>>(
        file: &[u8],
        width: Width,
        load_offset: u64,
    ) -> Result<Self, Error> {
        let endian = Endianness::Little;
        let header = Elf::parse(file)?;
        let all = header.program_headers(endian, file)?;
        let of_type = |wanted| all.iter().filter(move |one| one.p_type(endian) == wanted);

        let segments = of_type(elf::PT_LOAD)
            .filter(|load| load.p_memsz(endian).into() > 0)
            .map(|load| LoadSegment::read(load, file, load_offset))
            .collect::<Option<Vec<_>>>()
            .filter(|segments| !segments.is_empty())
            .ok_or_else(|| Error::Damaged("a segment is missing".into()))?;
        let table_offset = header.e_phoff(endian).into() as usize;
        let table_address = segments
            .iter()
            .find(|segment| segment.file_range.contains(&table_offset))
            .map(|holder| holder.addresses.start + (table_offset - holder.file_range.start) as u64);
        Ok(Self {
            width,
            entry: header.e_entry(endian).into().wrapping_add(load_offset),
            segments,
            program_headers: ProgramHeaders {
                address: table_address.unwrap_or(0),
                entry_bytes: header.e_phentsize(endian),
                count: header.e_phnum(endian),
            },
            position_independent: header.e_type(endian) == elf::ET_DYN,
            has_interpreter: of_type(elf::PT_INTERP).next().is_some(),
            dynamic: all.iter().find_map(|header| DynamicTags::read(header, file)),
            thread_local_bytes: of_type(elf::PT_TLS).next().map_or(0, |tls| {
                // The C library's own alignment of 64 bytes is part of its descriptor.
                let alignment: u64 = tls.p_align(endian).into();
                let padding = if alignment > 64 { alignment.saturating_mul(2) } else { 0 };
                padding.saturating_add(tls.p_memsz(endian).into())
            }),
            executable: match of_type(elf::PT_GNU_STACK).next() {
                Some(stack) if stack.p_flags(endian).contains(elf::PF_X) => Executable::Stack,
                None if width == Width::Bits32 => Executable::Readable,
                _ => Executable::Marked,
            },
        })
    }
}

impl LoadSegment {
    fn read(
        load: &impl ProgramHeader<Endian = Endianness>,
        file: &[u8],
        load_offset: u64,
    ) -> Option<Self> {
        let endian = Endianness::Little;
        let memory_bytes = load.p_memsz(endian).into();
        let length = load.data(endian, file).ok()?.len();
        let offset = if length == 0 { 0 } else { load.p_offset(endian).into() as usize };
        let start = load.p_vaddr(endian).into().wrapping_add(load_offset);
        let [read, write, execute] =
            [elf::PF_R, elf::PF_W, elf::PF_X].map(|flag| load.p_flags(endian).contains(flag));
        (length as u64 <= memory_bytes).then_some(Self {
            addresses: start..start.checked_add(memory_bytes)?,
            protection: Protection::new(read, write, execute),
            file_range: offset..offset + length,
        })
    }
}
