//! What the file tells the dynamic linker, apart from its relocations.

use crate::Binary;
use object::read::elf::{Dyn, ProgramHeader};
use object::{Endianness, Object, ObjectSymbol, SymbolKind, elf};

/// The entries of the dynamic section that decide how calls are bound, and what runs unasked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DynamicTags {
    /// `DF_1_PIE`, or the `DT_DEBUG` that linkers only give to executables.
    pub is_executable: bool,
    /// `-z now`: no call goes through the lazy resolver.
    pub binds_now: bool,
    /// `-Bsymbolic`: no other file can preempt a definition.
    pub is_symbolic: bool,
    pub init: Option<u64>,
    pub fini: Option<u64>,
}

impl DynamicTags {
    /// `None` unless `header` is a readable `PT_DYNAMIC`.
    pub fn read(header: &impl ProgramHeader<Endian = Endianness>, file: &[u8]) -> Option<Self> {
        let endian = Endianness::Little;
        let entries = header.dynamic(endian, file).ok()??;
        let mut tags = Self::default();
        for entry in entries.iter().take_while(|entry| entry.tag(endian) != elf::DT_NULL) {
            let value = entry.val(endian);
            match entry.tag(endian) {
                elf::DT_DEBUG => tags.is_executable = true,
                elf::DT_BIND_NOW => tags.binds_now = true,
                elf::DT_SYMBOLIC => tags.is_symbolic = true,
                elf::DT_INIT => tags.init = Some(value),
                elf::DT_FINI => tags.fini = Some(value),
                elf::DT_FLAGS => {
                    tags.binds_now |= value & elf::DF_BIND_NOW.0 != 0;
                    tags.is_symbolic |= value & elf::DF_SYMBOLIC.0 != 0;
                }
                elf::DT_FLAGS_1 => {
                    tags.binds_now |= value & elf::DF_1_NOW.0 != 0;
                    tags.is_executable |= value & elf::DF_1_PIE.0 != 0;
                }
                _ => {}
            }
        }
        Some(tags)
    }
}

impl Binary {
    /// Whether it is a library, whose functions any other file may call. It may still have an entry
    /// address.
    pub fn is_shared_library(&self) -> bool {
        self.is_position_independent() && self.headers.dynamic.is_some_and(|it| !it.is_executable)
    }

    /// Whether the dynamic linker loads it.
    pub fn is_dynamically_linked(&self) -> bool {
        self.headers.has_interpreter || self.is_shared_library()
    }

    /// The function that `DT_INIT` names.
    pub fn get_init_function(&self) -> Option<u64> {
        Some(self.headers.dynamic?.init?.wrapping_add(self.load_offset()))
    }

    /// The function that `DT_FINI` names.
    pub fn get_fini_function(&self) -> Option<u64> {
        Some(self.headers.dynamic?.fini?.wrapping_add(self.load_offset()))
    }

    /// The size of each thread's copy of the file's thread-local storage, with its worst alignment.
    pub fn thread_local_bytes(&self) -> u64 {
        self.headers.thread_local_bytes
    }

    /// The mangled name and the address of each function that other files can link to.
    pub fn list_exported_functions(&self) -> Vec<(&str, u64)> {
        let object = self.object();
        let functions = object.dynamic_symbols().filter(|symbol| {
            symbol.kind() == SymbolKind::Text && symbol.is_global() && !symbol.is_undefined()
        });
        functions
            .filter_map(|symbol| {
                Some((symbol.name().ok()?, symbol.address().wrapping_add(self.load_offset())))
            })
            .collect()
    }
}
