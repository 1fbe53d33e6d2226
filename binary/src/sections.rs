//! The file's memory as the linker divided it: sections, and the data that has a name.

use crate::Binary;
use object::{Object, ObjectSection, ObjectSymbol, SectionFlags, SymbolKind, elf};
use std::ops::Range;

/// A section that is loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    /// Where it is.
    pub addresses: Range<u64>,
    /// Such as `.text`; empty where a segment stands in for it.
    pub name: String,
    /// Whether it holds instructions.
    pub is_code: bool,
    /// Whether it is marked writable, if only for the loader's sake.
    pub is_writable: bool,
    /// Whether its type says that it is a table for the loader or the unwinder.
    pub is_metadata: bool,
}

/// A symbol that is not a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataSymbol<'a> {
    /// Its bytes. A marker such as `__init_array_start` has none.
    pub addresses: Range<u64>,
    /// Still mangled.
    pub symbol: &'a str,
}

impl Binary {
    /// The loaded sections that have contents in the file, lowest first. In a file without section
    /// headers, its segments stand in for them.
    pub fn sections(&self) -> Vec<Section> {
        let object = self.object();
        let loaded = object.sections().filter_map(|section| {
            let SectionFlags::Elf { sh_type, sh_flags } = section.flags() else { return None };
            let start = section.address().wrapping_add(self.load_offset());
            let is_loaded = sh_flags.contains(elf::SHF_ALLOC) && section.file_range()?.1 > 0;
            is_loaded.then_some(Section {
                addresses: start..start.checked_add(section.size())?,
                name: section.name().unwrap_or_default().to_owned(),
                is_code: sh_flags.contains(elf::SHF_EXECINSTR),
                is_writable: sh_flags.contains(elf::SHF_WRITE),
                is_metadata: !matches!(
                    sh_type,
                    elf::SHT_PROGBITS
                        | elf::SHT_INIT_ARRAY
                        | elf::SHT_FINI_ARRAY
                        | elf::SHT_PREINIT_ARRAY
                ),
            })
        });
        let mut sections: Vec<_> = loaded.collect();
        if sections.is_empty() {
            sections.extend(self.segments().iter().map(|segment| Section {
                addresses: segment.addresses.clone(),
                name: String::new(),
                is_code: segment.protection.execute,
                is_writable: segment.protection.write,
                is_metadata: false,
            }));
        }
        sections.sort_by_key(|section| section.addresses.start);
        sections
    }

    /// The address and the mangled name of every function symbol, sorted. Aliases, and functions that
    /// the linker merged, share an address.
    pub fn list_function_symbols(&self) -> Vec<(u64, &str)> {
        let object = self.object();
        let mut symbols: Vec<_> = (object.symbols().chain(object.dynamic_symbols()))
            .filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined())
            .filter_map(|symbol| {
                Some((symbol.address().wrapping_add(self.load_offset()), symbol.name().ok()?))
            })
            .collect();
        symbols.sort_unstable();
        symbols.dedup();
        symbols
    }

    /// Every variable, constant and marker, by address and then by size.
    pub fn data_symbols(&self) -> Vec<DataSymbol<'_>> {
        let object = self.object();
        let all = object.symbols().chain(object.dynamic_symbols());
        let mut symbols: Vec<_> = all
            .filter(|symbol| matches!(symbol.kind(), SymbolKind::Data | SymbolKind::Unknown))
            .filter(|symbol| symbol.section_index().is_some())
            .filter_map(|symbol| {
                let start = symbol.address().wrapping_add(self.load_offset());
                let addresses = start..start.checked_add(symbol.size())?;
                Some(DataSymbol { addresses, symbol: symbol.name().ok()? })
            })
            .collect();
        symbols.sort_unstable_by_key(|symbol| (symbol.addresses.start, symbol.addresses.end));
        symbols
    }
}
