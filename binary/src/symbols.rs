//! Functions and other named addresses, from the symbol table.

use crate::names::split_coroutine_part;
use crate::{Binary, demangle, labels};
use iced_x86::Instruction;
use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};
use std::cell::OnceCell;
use std::ops::Range;

/// A run of code with a name. A compiler's clones and cold parts are functions of their own here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Its code. A symbol with no size reaches to the next function or the end of its section.
    pub addresses: Range<u64>,
    /// Its plainest name in the symbol table, still mangled.
    pub symbol: String,
    /// Whether the symbol says where it ends.
    pub has_size: bool,
}

impl Function {
    /// Its name for people.
    pub fn name(&self) -> String {
        demangle(&self.symbol)
    }

    /// Its symbol without the suffix of a clone. Two dots are part of a mangled Rust name.
    pub fn original(&self) -> &str {
        if let Some((_, part)) = split_coroutine_part(&self.symbol)
            && let Some(start) = self.symbol.find(&format!(".Frame.{part}"))
        {
            return &self.symbol[..start + ".Frame.".len() + part.len()];
        }
        let is_suffix = |&(at, _): &(usize, _)| {
            !self.symbol[at..].starts_with("..") && !self.symbol[..at].ends_with('.')
        };
        let suffix = self.symbol.match_indices('.').find(is_suffix).filter(|&(at, _)| at > 0);
        suffix.map_or(&self.symbol, |(at, _)| &self.symbol[..at])
    }
}

pub(crate) struct Symbols {
    /// Sorted, and one for each start.
    functions: Vec<Function>,
    main_address: OnceCell<Option<u64>>,
}

/// A symbol in a section of code.
pub(crate) struct CodeSymbol<'a> {
    pub address: u64,
    /// Where its size says that it ends, if it has one.
    pub end: Option<u64>,
    pub section_end: u64,
    pub name: &'a str,
    /// False for a bare local label, which may mark a loop as well as a function.
    pub is_function: bool,
}

impl Binary {
    /// Every function, lowest first.
    pub fn functions(&self) -> &[Function] {
        &self.get_symbols().functions
    }

    /// The function that the user wrote as `main`. In a Rust program that is the crate's, and not
    /// the symbol `main`, which rustc generates to start the runtime.
    pub fn main_function(&self) -> Option<&Function> {
        let address = self.get_symbols().main_address.get_or_init(|| self.find_main_address());
        self.function_at((*address)?)
    }

    fn get_symbols(&self) -> &Symbols {
        self.symbols.get_or_init(|| Symbols::read(self))
    }

    fn find_main_address(&self) -> Option<u64> {
        let c_main = self.symbol_address("main").and_then(|address| self.function_at(address));
        let is_crate_main = |function: &&Function| {
            function.symbol.contains("4main")
                && rustc_demangle::try_demangle(&function.symbol).is_ok_and(|name| {
                    // A C++ symbol can pass for Rust's legacy scheme, but has no hash.
                    let name_without_hash = format!("{name:#}");
                    name_without_hash != name.to_string()
                        && name_without_hash.split_once("::").is_some_and(|it| it.1 == "main")
                })
        };
        let crate_mains: Vec<_> = self.functions().iter().filter(is_crate_main).collect();
        let main = match (c_main, &crate_mains[..]) {
            // The generated `main` has no source line.
            (Some(c_main), [_, ..]) if self.has_line(c_main.addresses.start) => c_main,
            (_, [only]) => only,
            // A dependency may have a `main` too.
            _ => {
                let c_main = c_main?;
                let is_referenced = |callee: &&Function| self.refers_to(c_main, callee);
                crate_mains.into_iter().find(is_referenced).unwrap_or(c_main)
            }
        };
        Some(main.addresses.start)
    }

    /// Whether an instruction of `caller` has the address of `callee` as an operand.
    fn refers_to(&self, caller: &Function, callee: &Function) -> bool {
        self.decode_range(caller.addresses.clone()).any(|instruction| {
            let immediate = (0..instruction.op_count())
                .find_map(|index| instruction.try_immediate(index).ok())
                .unwrap_or(0);
            [immediate, instruction.memory_displacement64(), instruction.near_branch_target()]
                .contains(&callee.addresses.start)
        })
    }

    /// The instructions that start in `addresses`.
    pub fn decode_range(&self, addresses: Range<u64>) -> impl Iterator<Item = Instruction> {
        let instructions = self.decoder_at(addresses.start).into_iter();
        instructions.take_while(move |instruction| instruction.ip() < addresses.end)
    }

    /// The function that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<&Function> {
        let functions = self.functions();
        let after = functions.partition_point(|function| function.addresses.start <= address);
        // Hand-written code nests entry points, so the nearest start may be too short to reach.
        let mut nearest = functions[..after].iter().rev().take(4);
        nearest.find(|function| function.addresses.contains(&address))
    }

    /// The functions that a user could mean by `name`: a symbol, a qualified name or, if neither
    /// matches, the end of a qualified name. Cold parts are left out. `main` means
    /// [`Self::main_function`], if there is one.
    pub fn functions_named(&self, name: &str) -> Vec<&Function> {
        if name == "main"
            && let Some(main) = self.main_function()
        {
            return vec![main];
        }
        let object = self.object();
        // Mangling keeps each identifier whole, which spares demangling most symbols.
        let identifier = name.split(|c: char| !c.is_alphanumeric() && c != '_').next();
        let identifier = identifier.filter(|&word| word != "operator").unwrap_or_default();
        let candidates: Vec<_> = code_symbols(self, &object)
            .filter(|symbol| symbol.name.contains(identifier) && !labels::is_cold_part(symbol.name))
            .map(|symbol| (symbol.name, demangle(symbol.name), symbol.address))
            .collect();
        let matching = |accepts: &dyn Fn(&str, &str) -> bool| {
            let mut found: Vec<_> = candidates
                .iter()
                .filter(|(symbol, demangled, _)| accepts(symbol, demangled))
                .filter_map(|&(.., start)| {
                    self.function_at(start).filter(|f| f.addresses.start == start)
                })
                .collect();
            found.sort_by_key(|function| function.addresses.start);
            found.dedup();
            Some(found).filter(|found| !found.is_empty())
        };
        let suffix = format!("::{name}");
        matching(&|symbol, _| symbol == name)
            .or_else(|| matching(&|_, demangled| demangled == name))
            .or_else(|| matching(&|_, demangled| demangled.ends_with(&suffix)))
            .unwrap_or_default()
    }

    /// `function` and the copies that the compiler specialised, such as `parse.constprop.0`.
    pub fn with_clones(&self, function: &Function) -> Vec<&Function> {
        self.get_parts(function).filter(|part| !labels::is_cold_part(&part.symbol)).collect()
    }

    /// `function`, its clones and their cold parts.
    pub(crate) fn get_parts(&self, function: &Function) -> impl Iterator<Item = &Function> {
        let original = function.original();
        let functions = self.functions().iter();
        functions
            .filter(move |part| part.symbol.starts_with(original) && part.original() == original)
    }

    /// The address of a symbol of any kind, such as one that a linker script defines.
    pub fn symbol_address(&self, name: &str) -> Option<u64> {
        let object = self.object();
        let symbol = object.symbol_by_name(name).filter(|symbol| !symbol.is_undefined())?;
        let offset = if symbol.section_index().is_some() { self.load_offset() } else { 0 };
        Some(symbol.address().wrapping_add(offset))
    }
}

fn code_symbols<'a>(
    binary: &'a Binary,
    object: &'a object::File<'a>,
) -> impl Iterator<Item = CodeSymbol<'a>> {
    object.symbols().chain(object.dynamic_symbols()).filter_map(|symbol| {
        let section = object.section_by_index(symbol.section_index()?).ok()?;
        let is_typed = symbol.kind() == SymbolKind::Text;
        let is_label = matches!(symbol.kind(), SymbolKind::Label | SymbolKind::Unknown);
        if section.kind() != SectionKind::Text || !(is_typed || is_label) {
            return None;
        }
        let address = symbol.address().wrapping_add(binary.load_offset());
        let section_start = section.address().wrapping_add(binary.load_offset());
        let section_end = section_start.checked_add(section.size())?;
        (section_start..section_end).contains(&address).then_some(CodeSymbol {
            address,
            end: address.checked_add(symbol.size()).filter(|&end| end > address),
            section_end,
            name: symbol.name().ok().filter(|name| !name.is_empty())?,
            is_function: is_typed || symbol.is_global() || address == binary.entry(),
        })
    })
}

impl Symbols {
    fn read(binary: &Binary) -> Self {
        let object = binary.object();
        let mut symbols: Vec<_> = code_symbols(binary, &object).collect();
        // Of several names for one address, `printf` beats `__printf` and `_IO_printf`.
        symbols.sort_unstable_by_key(|symbol| {
            let underscores = symbol.name.bytes().take_while(|&byte| byte == b'_').count();
            let vagueness = (symbol.end.is_none(), !symbol.is_function, underscores);
            (symbol.address, vagueness, symbol.name.len(), symbol.name)
        });
        symbols.dedup_by_key(|symbol| symbol.address);
        labels::keep_functions(binary, &mut symbols);
        let functions = symbols.iter().enumerate().map(|(index, symbol)| Function {
            addresses: symbol.address..symbol.end_before(symbols.get(index + 1)),
            symbol: symbol.name.to_owned(),
            has_size: symbol.end.is_some(),
        });
        Self { functions: functions.collect(), main_address: OnceCell::new() }
    }
}

impl CodeSymbol<'_> {
    pub fn end_before(&self, next: Option<&Self>) -> u64 {
        self.end.unwrap_or_else(|| next.map_or(u64::MAX, |next| next.address).min(self.section_end))
    }
}
