//! The loaded file, as the analysis asks about it: what is code, what is constant, what is a function.

use crate::libc;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};
use stackmon_binary::{Binary, DataSymbol, Linked, Preemptible, Relocation, Section, is_cold_part};
use std::cell::{OnceCell, RefCell};
use std::ops::Range;

pub(crate) struct Image<'a> {
    pub binary: &'a Binary,
    /// The bytes that one `push` takes.
    pub word: u64,
    /// What 32-bit position-independent code keeps in a register, and counts addresses from.
    pub got: Option<u64>,
    pub sections: Vec<Section>,
    pub relocations: Vec<Relocation<'a>>,
    pub has_landing_pads: bool,
    /// Where the first stack starts. A library has no such address, whatever its header says.
    pub program_entry: Option<u64>,
    /// The functions of a library that it reaches through a symbol which another file may define too.
    pub preemptible: FxHashMap<u64, Preemptible>,
    /// Whether a call to one of its own functions can run the dynamic linker's resolver.
    pub has_lazy_self_calls: bool,
    code: Vec<Range<u64>>,
    cold_parts: OnceCell<FxHashMap<&'a str, Vec<Range<u64>>>>,
    function_symbols: OnceCell<Vec<(u64, &'a str)>>,
    function_symbol_names: OnceCell<FxHashSet<&'a str>>,
    data_symbols: OnceCell<Vec<DataSymbol<'a>>>,
    system_call_stub: OnceCell<Option<u64>>,
    has_libc: OnceCell<bool>,
    has_source_lines: OnceCell<bool>,
    imports: OnceCell<FxHashMap<&'a str, Import>>,
    /// Each visit to a call asks for its target's symbol.
    symbols: RefCell<FxHashMap<u64, &'a str>>,
}

#[derive(Default)]
struct Import {
    is_from_libc: bool,
    is_lazy: bool,
}

/// A function, or the cold part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub addresses: Range<u64>,
    /// False if the end is only where the next label happens to be.
    pub has_size: bool,
    pub is_cold: bool,
}

/// What a word of memory holds when the program starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Word {
    Number(u64),
    /// An import or an ifunc, by the slot of its relocation.
    Linked(u64),
}

impl Word {
    pub fn number(self) -> Option<u64> {
        match self {
            Self::Number(number) => Some(number),
            Self::Linked(_) => None,
        }
    }
}

impl<'a> Image<'a> {
    pub fn new(binary: &'a Binary) -> Result<Self, stackmon_binary::Error> {
        let sections = binary.sections();
        let named = |name| sections.iter().find(|section| section.name == name);
        let is_32_bit = binary.width().get_byte_count() == 4;
        let got = is_32_bit.then(|| binary.symbol_address("_GLOBAL_OFFSET_TABLE_")).flatten();
        let first_slot = named(".got.plt").or(named(".got")).map(|got| got.addresses.start);
        let code = sections.iter().filter(|section| section.is_code);
        let relocations = binary.relocations()?;
        let mut preemptible = FxHashMap::default();
        for relocation in &relocations {
            if let (Linked::Address(address), Some(kind)) =
                (relocation.value, relocation.preemptible)
                && preemptible.get(&address) != Some(&Preemptible::Weak)
            {
                preemptible.insert(address, kind);
            }
        }
        Ok(Self {
            program_entry: (!binary.is_shared_library()).then(|| binary.entry()),
            preemptible,
            has_lazy_self_calls: relocations.iter().any(is_lazy_self_reference),
            cold_parts: OnceCell::new(),
            function_symbols: OnceCell::new(),
            function_symbol_names: OnceCell::new(),
            binary,
            word: binary.width().get_byte_count(),
            got: got.or(first_slot),
            code: code.map(|section| section.addresses.clone()).collect(),
            relocations,
            // Linker scripts often put `.gcc_except_table` inside another section.
            has_landing_pads: named(".eh_frame").is_some(),
            sections,
            data_symbols: OnceCell::new(),
            system_call_stub: OnceCell::new(),
            has_libc: OnceCell::new(),
            has_source_lines: OnceCell::new(),
            imports: OnceCell::new(),
            symbols: RefCell::default(),
        })
    }

    pub fn bits(&self) -> u32 {
        self.binary.width().get_bit_count()
    }

    pub fn wrap(&self, address: u64) -> u64 {
        self.binary.width().truncate(address)
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.code.iter().any(|code| code.contains(&address))
    }

    pub fn code_bytes(&self) -> u64 {
        let claimed = self.code.iter().map(|code| code.end - code.start);
        claimed.fold(0, u64::saturating_add).min(self.binary.file().len() as u64)
    }

    pub fn section_at(&self, address: u64) -> Option<&Section> {
        let after = self.sections.partition_point(|section| section.addresses.start <= address);
        self.sections[..after].last().filter(|section| section.addresses.contains(&address))
    }

    /// The bytes that the file has for a section.
    pub fn contents(&self, section: &Section) -> &'a [u8] {
        let bytes = self.binary.bytes_at(section.addresses.start).unwrap_or_default();
        &bytes[..bytes.len().min((section.addresses.end - section.addresses.start) as usize)]
    }

    pub fn is_in_got(&self, address: u64) -> bool {
        self.section_at(address).is_some_and(is_got)
    }

    /// Whether nothing but the loader writes to `address`.
    pub fn is_constant(&self, address: u64) -> bool {
        self.section_at(address).is_some_and(|section| {
            !section.is_writable || is_got(section) || is_named(section, ".data.rel.ro")
        })
    }

    pub fn relocation_at(&self, slot: u64) -> Option<Linked<'a>> {
        Some(self.find_relocation(slot)?.value)
    }

    fn find_relocation(&self, slot: u64) -> Option<&Relocation<'a>> {
        let index = self.relocations.binary_search_by_key(&slot, |one| one.slot).ok()?;
        Some(&self.relocations[index])
    }

    /// Whether the call or jump at `site` goes to an own function through a lazily bound PLT stub.
    pub fn is_lazy_self_call(&self, site: u64) -> bool {
        let find = || {
            let stub = self.binary.instruction_at(site)?.near_branch_target();
            self.find_relocation(self.stub_slot(stub)?)
        };
        self.has_lazy_self_calls && find().is_some_and(is_lazy_self_reference)
    }

    /// Whether another file is meant to replace the function at `start`. Inline functions and templates
    /// of C++ are weak too, but all of their definitions must be equivalent.
    pub fn is_overridable(&self, start: u64) -> bool {
        self.preemptible.get(&start) == Some(&Preemptible::Weak)
            && !self.symbol(start).starts_with("_Z")
    }

    /// The name of the import that fills `slot`.
    pub fn import_at(&self, slot: u64) -> Option<&'a str> {
        match self.relocation_at(slot)? {
            Linked::Import { symbol, .. } => Some(symbol),
            _ => None,
        }
    }

    /// The names of what it takes from other files, once for each use.
    pub fn imports(&self) -> impl Iterator<Item = &'a str> {
        self.relocations.iter().filter_map(|relocation| match relocation.value {
            Linked::Import { symbol, .. } => Some(symbol),
            _ => None,
        })
    }

    /// Whether the import `symbol` is known to come from the C library.
    pub fn is_from_libc(&self, symbol: &str) -> bool {
        self.get_imports().get(symbol).is_some_and(|import| import.is_from_libc)
    }

    /// Whether the first call of the import `symbol` runs the dynamic linker's resolver.
    pub fn is_lazily_bound(&self, symbol: &str) -> bool {
        self.get_imports().get(symbol).is_some_and(|import| import.is_lazy)
    }

    fn get_imports(&self) -> &FxHashMap<&'a str, Import> {
        self.imports.get_or_init(|| {
            let mut imports = FxHashMap::<_, Import>::default();
            for relocation in &self.relocations {
                if let Linked::Import { symbol, is_from_libc, .. } = relocation.value {
                    let import = imports.entry(symbol).or_default();
                    import.is_from_libc = is_from_libc;
                    import.is_lazy |= relocation.is_lazy;
                }
            }
            imports
        })
    }

    /// Whether `main` has source lines, so that code without them is likely a library's.
    pub fn has_source_lines(&self) -> bool {
        let find = || {
            self.binary
                .main_function()
                .is_some_and(|main| self.binary.has_line(main.addresses.start))
        };
        *self.has_source_lines.get_or_init(find)
    }

    /// Whether it is a program that a C library starts.
    pub fn has_libc(&self) -> bool {
        *self.has_libc.get_or_init(|| {
            let defined = self.binary.functions().iter().map(|function| &function.symbol[..]);
            self.imports().chain(defined).any(|symbol| symbol.starts_with(libc::START))
        })
    }

    /// Whether the code of the C library is in the file.
    pub fn has_static_libc(&self) -> bool {
        !self.binary.is_dynamically_linked() && self.has_libc()
    }

    /// What `address` holds at the start.
    pub fn initial(&self, address: u64, bytes: u64) -> Option<Word> {
        match self.relocation_at(address) {
            None => self.binary.number_at(address, bytes).map(Word::Number),
            Some(_) if bytes != self.word => None,
            Some(Linked::Address(target)) => Some(Word::Number(target)),
            Some(Linked::Resolved(_) | Linked::Import { .. }) => Some(Word::Linked(address)),
            Some(Linked::Other) => None,
        }
    }

    /// What `address` always holds.
    pub fn constant(&self, address: u64, bytes: u64) -> Option<Word> {
        let section = self.section_at(address).filter(|_| self.is_constant(address))?;
        // glibc fills in some of `.data.rel.ro` while it starts, and so do copy relocations.
        let may_be_filled = section.is_writable && !self.is_in_got(address);
        self.initial(address, bytes).filter(|&word| !(may_be_filled && word == Word::Number(0)))
    }

    pub fn data_symbols(&self) -> &[DataSymbol<'a>] {
        self.data_symbols.get_or_init(|| self.binary.data_symbols())
    }

    pub fn data_symbol_at(&self, address: u64) -> Option<&DataSymbol<'a>> {
        let symbols = self.data_symbols();
        let after = symbols.partition_point(|symbol| symbol.addresses.start <= address);
        symbols[..after].last().filter(|symbol| symbol.addresses.contains(&address))
    }

    /// Whether a symbol without a type is at `address`, as an entry inside hand-written code has.
    pub fn has_label(&self, address: u64) -> bool {
        let symbols = self.data_symbols();
        let first = symbols.partition_point(|symbol| symbol.addresses.start < address);
        symbols.get(first).is_some_and(|symbol| symbol.addresses == (address..address))
    }

    /// By symbol or, in a stripped file, by unwind rules.
    pub fn extent_at(&self, address: u64) -> Option<Extent> {
        let symbol = self.binary.function_at(address).map(|function| Extent {
            addresses: function.addresses.clone(),
            has_size: function.has_size,
            is_cold: is_cold_part(&function.symbol),
        });
        if symbol.as_ref().is_some_and(|extent| extent.has_size) {
            return symbol;
        }
        let described = self.binary.described_function(address);
        let described = described.filter(|range| {
            symbol.as_ref().is_none_or(|symbol| symbol.addresses.start <= range.start)
        });
        described.map(|addresses| Extent { addresses, has_size: true, is_cold: false }).or(symbol)
    }

    /// Whether a function is known to start at `address`.
    pub fn is_start(&self, address: u64) -> bool {
        self.extent_at(address)
            .is_some_and(|found| found.addresses.start == address && !found.is_cold)
    }

    /// Whether `address` is code, and not known to be in the middle of a function.
    pub fn may_be_start(&self, address: u64) -> bool {
        let is_inside = |extent: Extent| {
            extent.has_size && (extent.addresses.start != address || extent.is_cold)
        };
        self.is_code(address)
            && (!self.extent_at(address).is_some_and(is_inside)
                || self.stub_slot(address).is_some())
    }

    /// Whether a pointer to `address` can be a function pointer. A name that looks cold does not rule
    /// that out, but CFI that starts with a frame in place does.
    pub fn may_be_entry(&self, address: u64) -> bool {
        let Some(extent) = self.extent_at(address).filter(|it| it.has_size) else {
            return self.is_code(address);
        };
        if extent.addresses.start != address {
            return self.has_label(address) || self.stub_slot(address).is_some();
        }
        match self.symbol(address) {
            _ if self.stub_slot(address).is_some() => true,
            symbol if extent.is_cold && self.has_other_parent(symbol, address) => false,
            symbol if extent.is_cold || symbol.is_empty() => !self.starts_with_frame(address),
            _ => true,
        }
    }

    /// Whether the CFI that begins at `start` shows a frame there, so that no call leads to it.
    pub fn starts_with_frame(&self, start: u64) -> bool {
        let rows = self.binary.stack_rows(start);
        let first = rows.iter().find(|row| !row.addresses.is_empty());
        first.is_some_and(|row| row.depth.is_none_or(|depth| depth > self.word as i64))
    }

    /// Whether the cold part `symbol` is named after a function other than the one at `start`.
    pub fn has_other_parent(&self, symbol: &str, start: u64) -> bool {
        let parent = get_parent_symbol(symbol);
        let all = || self.get_function_symbols().iter().map(|&(_, name)| name).collect();
        self.symbol(start) != parent
            && !self.list_aliases(start).any(|alias| alias == parent)
            && self.function_symbol_names.get_or_init(all).contains(parent)
    }

    /// The cold parts that are named after the function at `start`, or after an alias of it.
    pub fn list_named_cold_parts(&self, start: u64) -> Vec<Range<u64>> {
        let by_parent = self.cold_parts.get_or_init(|| {
            let mut by_parent = FxHashMap::<_, Vec<_>>::default();
            for part in
                self.binary.functions().iter().filter(|it| it.has_size && is_cold_part(&it.symbol))
            {
                by_parent
                    .entry(get_parent_symbol(&part.symbol))
                    .or_default()
                    .push(part.addresses.clone());
            }
            by_parent
        });
        if by_parent.is_empty() {
            return Vec::new();
        }
        // A label without a type is not among the aliases.
        let own = self.symbol(start);
        let names = self.list_aliases(start).filter(|&alias| alias != own).chain([own]);
        let named = names.filter_map(|alias| by_parent.get(alias)).flatten();
        // Static functions of several source files can have one name.
        named
            .filter(|part| self.find_jump_parent(part).is_none_or(|parent| parent == start))
            .cloned()
            .collect()
    }

    /// The function into whose middle the code in `part` jumps, if it does.
    pub fn find_jump_parent(&self, part: &Range<u64>) -> Option<u64> {
        let targets = self
            .binary
            .decode_range(part.clone())
            .map(|instruction| instruction.near_branch_target());
        targets.filter(|target| !part.contains(target)).find_map(|target| {
            let start = self.extent_at(target)?.addresses.start;
            (start != target && self.stub_slot(target).is_none()).then_some(start)
        })
    }

    /// Every function symbol with its address, sorted.
    pub fn get_function_symbols(&self) -> &[(u64, &'a str)] {
        self.function_symbols.get_or_init(|| self.binary.list_function_symbols())
    }

    /// All the mangled names of the function at `start`.
    pub fn list_aliases(&self, start: u64) -> impl Iterator<Item = &'a str> {
        let symbols = self.get_function_symbols();
        let later = &symbols[symbols.partition_point(|&(address, _)| address < start)..];
        later.iter().take_while(move |&&(address, _)| address == start).map(|&(_, name)| name)
    }

    /// The function in whose source the instruction at `site` is, if DWARF says that it was inlined.
    pub fn find_inlined_function(&self, site: u64) -> Option<String> {
        let innermost = self.binary.places(site).into_iter().next()?;
        if innermost.inlined { innermost.function } else { None }
    }

    /// The slot of the GOT that the PLT stub at `address` jumps through.
    pub fn stub_slot(&self, address: u64) -> Option<u64> {
        let section = self.section_at(address)?;
        if !is_plt(section) {
            return None;
        }
        let is_marker =
            |first: &Instruction| matches!(first.mnemonic(), Mnemonic::Endbr32 | Mnemonic::Endbr64);
        let jump = self.binary.decoder_at(address).into_iter().find(|one| !is_marker(one))?;
        let base = if jump.memory_base() == Register::EBX { self.got? } else { 0 };
        (jump.is_jmp_near_indirect() && jump.op0_kind() == OpKind::Memory)
            .then(|| self.wrap(base.wrapping_add(jump.memory_displacement64())))
    }

    /// What 32-bit glibc calls for a system call if Linux offers nothing better.
    pub fn system_call_stub(&self) -> Option<u64> {
        *self.system_call_stub.get_or_init(|| self.binary.symbol_address("_dl_sysinfo_int80"))
    }

    /// The mangled name of the function at `address`, or nothing.
    pub fn symbol(&self, address: u64) -> &'a str {
        let find = || self.binary.function_at(address).map_or("", |function| &function.symbol);
        self.symbols.borrow_mut().entry(address).or_insert_with(find)
    }

    /// A name for the function that starts at `start`; its address, if it has no other.
    pub fn name(&self, start: u64) -> String {
        let function = self.binary.function_at(start).filter(|one| one.addresses.start == start);
        function.map_or_else(|| format!("{start:#x}"), |function| function.name())
    }
}

fn get_parent_symbol(cold_symbol: &str) -> &str {
    cold_symbol.rsplit_once(".cold").map_or(cold_symbol, |(parent, _)| parent)
}

/// Whether `section` is called `name`, or that with a suffix such as `.local`.
fn is_named(section: &Section, name: &str) -> bool {
    section.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

pub(crate) fn is_got(section: &Section) -> bool {
    is_named(section, ".got")
}

pub(crate) fn is_plt(section: &Section) -> bool {
    is_named(section, ".plt") || section.name == ".iplt"
}

fn is_lazy_self_reference(relocation: &Relocation) -> bool {
    relocation.is_lazy && !matches!(relocation.value, Linked::Import { .. })
}
