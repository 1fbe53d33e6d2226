//! Finds the vtables of Rust and C++, whose functions are only called through their own slot.
//!
//! A constant can have the layout of a vtable by chance, so the layout alone proves nothing. A symbol
//! proves it for C++, and DWARF for Rust. The vtables of `core::fmt` are told by their functions.

use super::classes::is_formatter;
use super::mentions::Found;
use crate::image::{Image, Word};
use rustc_hash::FxHashMap;
use std::cell::LazyCell;

/// The Rust trait of a vtable, as far as that narrows calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Trait {
    /// `core::fmt::Write`.
    Write,
    /// `Debug`, `Display` and their like.
    Format,
    Other,
}

/// A word of a vtable.
pub(super) struct Method {
    pub slot: u64,
    /// From where a pointer to the vtable points.
    pub offset: i32,
    pub of: Trait,
}

/// No class has more virtual functions, and the search back for the first must end.
const MAX_METHODS: u64 = 4096;

/// Every method, by slot. A C++ one may be listed at several offsets.
pub(super) fn methods(image: &Image, found: &Found) -> Vec<Method> {
    let mut methods = Vec::new();
    let described = LazyCell::new(|| {
        FxHashMap::from_iter(
            image.binary.list_rust_vtables().into_iter().map(|it| (it.start, it.end)),
        )
    });
    for &address in &found.data {
        rust_methods(image, found, address, || described.get(&address).copied(), &mut methods);
    }
    for &(slot, _) in &found.in_data {
        cpp_method(image, slot, &mut methods);
    }
    methods.sort_by_key(|method| method.slot);
    methods
}

pub(crate) fn is_rust(symbol: &str) -> bool {
    symbol.starts_with("_R") || symbol.starts_with("_ZN") && symbol.contains("17h")
}

/// A Rust vtable has no name, and holds a destructor or null, a size, an alignment and the methods.
/// `get_described_end` gives the end of the vtable that DWARF has at this address.
fn rust_methods(
    image: &Image,
    found: &Found,
    vtable: u64,
    get_described_end: impl Fn() -> Option<u64>,
    methods: &mut Vec<Method>,
) -> Option<()> {
    let slot = |index: u64| vtable.wrapping_add(index * image.word);
    let number = |index| image.initial(slot(index), image.word)?.number();
    let function = |index| {
        number(index).filter(|&address| image.is_code(address) && is_rust(image.symbol(address)))
    };
    let plain = |index| number(index).filter(|_| image.relocation_at(slot(index)).is_none());

    let alignment =
        plain(2).filter(|alignment| alignment.is_power_of_two() && *alignment < 1 << 30)?;
    let is_header =
        plain(1)?.is_multiple_of(alignment) && (plain(0) == Some(0) || function(0).is_some());
    let is_named = || image.data_symbol_at(vtable).is_some_and(|data| is_rust(data.symbol));
    if !is_header || !image.is_constant(vtable) || is_named() {
        return None;
    }
    // Whatever is referred to is something else, that happens to follow.
    let is_own = |&index: &u64| found.data.binary_search(&slot(index)).is_err();
    let functions: Vec<_> = (3..MAX_METHODS).take_while(is_own).map_while(function).collect();
    // A vtable starts with its first supertrait's methods, and serves for that trait too.
    let writes =
        |three: &[u64]| three.iter().any(|&one| image.name(one).contains("core::fmt::Write"));
    let (first, first_count) = match functions[..] {
        _ if functions.get(..3).is_some_and(writes) => (Trait::Write, 3),
        [first, ..] if is_formatter(image, first) => (Trait::Format, 1),
        _ => (Trait::Other, 0),
    };
    if functions.is_empty() && function(0).is_none() {
        return None;
    }
    let proven_count = match get_described_end() {
        Some(end) => ((end - vtable) / image.word).saturating_sub(3),
        None if first == Trait::Other => return None,
        None => first_count,
    };
    let indices = (3..3 + proven_count.min(functions.len() as u64)).chain(function(0).map(|_| 0));
    methods.extend(indices.map(|index| Method {
        slot: slot(index),
        offset: (index * image.word) as i32,
        of: if index < 3 + first_count { first } else { Trait::Other },
    }));
    Some(())
}

/// A C++ vtable has a part for each base. Objects point just past an offset and a pointer to type
/// information, which may both be null, as the first methods may be too.
fn cpp_method(image: &Image, slot: u64, methods: &mut Vec<Method>) -> Option<()> {
    let table = image
        .data_symbol_at(slot)
        .filter(|data| data.symbol.starts_with("_ZTV") && image.is_constant(slot))?;
    let word = image.word;
    let is_function = |at| match image.initial(at, word) {
        Some(Word::Number(address)) => image.is_code(address),
        _ => !image.import_at(at).is_some_and(|symbol| symbol.starts_with("_ZTI")),
    };
    let before = ((slot - table.addresses.start) / word).saturating_sub(1);
    let offsets = (0..before).map(|index| index * word).filter(|_| before < MAX_METHODS);
    let starts = offsets.filter(|offset| {
        !is_function(slot - offset - word) && !is_function(slot - offset - 2 * word)
    });
    methods.extend(starts.map(|offset| Method { slot, offset: offset as i32, of: Trait::Other }));
    Some(())
}
