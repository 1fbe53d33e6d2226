//! Which functions of the program a library can get the address of.

use super::build::Builder;
use crate::frame::Target;
use crate::image::{Image, Word};
use crate::libc::{self, Registry};
use crate::pointers::{Class, list_named_addresses};
use crate::settings::Callee;
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;
use std::rc::Rc;

impl Builder<'_> {
    /// The functions of the program that other code can get the address of.
    pub fn get_escaping_functions(&mut self) -> Rc<BTreeSet<u64>> {
        let functions = self
            .escaping_functions
            .take()
            .unwrap_or_else(|| Rc::new(self.find_escaping_functions()));
        self.escaping_functions.insert(functions).clone()
    }

    fn find_escaping_functions(&mut self) -> BTreeSet<u64> {
        let classes = [Class::Loose, Class::Formatters, Class::AllMethods];
        let members = classes.into_iter().flat_map(|class| self.pointers.members(class));
        let mut functions = BTreeSet::from_iter(members.filter_map(|target| match target {
            Target::Function(start) => Some(start),
            _ => None,
        }));
        let image = self.image;
        if image.has_static_libc() {
            let own = self.list_functions_taken_by_program();
            functions.retain(|&start| own.contains(&start) || image.binary.has_line(start));
        } else if !image.binary.is_shared_library() {
            let exports = image.binary.list_exported_functions().into_iter();
            let exports = exports.filter(|&(symbol, _)| !matches!(symbol, "main" | "_start"));
            functions.extend(exports.map(|(_, start)| start).filter(|&start| image.is_code(start)));
        }
        functions.retain(|&start| !libc::is_start_file(image.symbol(start)));
        functions
    }

    /// All that the program's own code refers to, directly or through data. A static C library takes
    /// the address of many functions too, but its assumed costs cover those.
    fn list_functions_taken_by_program(&mut self) -> FxHashSet<u64> {
        let image = self.image;
        let mut pending = Vec::from_iter(self.get_registered(Registry::Constructors).functions);
        pending
            .extend(self.roots.iter().copied().filter(|&root| Some(root) != image.program_entry));
        pending.extend(image.binary.symbol_address("main"));
        let mut seen = FxHashSet::from_iter(pending.iter().copied());
        let mut taken = FxHashSet::default();
        while let Some(address) = pending.pop() {
            let (mut referred, mut callees) = (Vec::new(), Vec::new());
            if !image.is_code(address) {
                let object = get_data_object(image, address).into_iter();
                let slots = object.flat_map(|it| {
                    (it.start.next_multiple_of(image.word)..it.end).step_by(image.word as usize)
                });
                let words = slots.map_while(|slot| {
                    image.binary.number_at(slot, 1).map(|_| image.initial(slot, image.word))
                });
                referred.extend(words.flatten().filter_map(Word::number));
            } else if let callee = Callee::Function(address)
                && image.may_be_entry(address)
                && !self.is_sealed(callee)
                && self.get_standard_callbacks(callee).is_none()
                && !is_runtime_function(image, address)
            {
                let mut parts = Vec::from_iter(image.extent_at(address));
                for &(site, target) in self.frames.summary(address).calls.keys() {
                    parts.extend(image.extent_at(site).filter(|part| !parts.contains(part)));
                    if let Target::Function(callee) = target {
                        callees.push(callee);
                    }
                }
                for part in parts {
                    for instruction in image.binary.decode_range(part.addresses) {
                        referred
                            .extend(list_named_addresses(image, &instruction).map(|it| it.address));
                    }
                }
            }
            referred.retain(|&address| {
                image.section_at(address.saturating_sub(1)).or(image.section_at(address)).is_some()
            });
            taken.extend(&referred);
            pending.extend(
                referred.into_iter().chain(callees).filter(|&address| seen.insert(address)),
            );
        }
        taken
    }
}

/// Whether the function at `start` belongs to a runtime library that was linked in.
pub(super) fn is_runtime_function(image: &Image, start: u64) -> bool {
    let lacks_source = || image.has_source_lines() && !image.binary.has_line(start);
    let symbol = image.symbol(start);
    libc::is_runtime_hook(symbol)
        || image.has_static_libc()
            && lacks_source()
            && (libc::is_reserved(symbol) || is_from_libstdcxx(symbol))
}

/// Whether it is in namespace `std` or `__gnu_cxx`, or initializes one of libstdc++'s files.
fn is_from_libstdcxx(symbol: &str) -> bool {
    ["_ZNSt", "_ZNKSt", "_ZN9__gnu_cxx", "_ZNK9__gnu_cxx", "_ZGTtNKSt"]
        .iter()
        .any(|it| symbol.starts_with(it))
        || symbol.starts_with("_GLOBAL__sub_I_") && symbol.ends_with(".cc")
}

/// The variable or the linker's set that `address` points into, unless it is a library's.
fn get_data_object(image: &Image, address: u64) -> Option<std::ops::Range<u64>> {
    let sets = [address, address.saturating_sub(1)].map(|address| image.section_at(address));
    if let Some(set) = sets.into_iter().flatten().find(|section| !section.name.starts_with('.')) {
        return (!libc::is_reserved(&set.name)).then(|| set.addresses.clone());
    }
    match image.data_symbol_at(address) {
        Some(data) => (!libc::is_reserved(data.symbol)).then(|| data.addresses.clone()),
        None if image.is_in_got(address) => Some(address..address + image.word),
        // A constant without a symbol, such as the initializer of a local structure.
        None => {
            let is_pointer = |&slot: &u64| {
                let word = image.initial(slot, image.word).and_then(Word::number);
                word.is_some_and(|word| word < 1 << 12 || image.is_code(word))
                    && image.data_symbol_at(slot).is_none()
            };
            let slots =
                (address..image.section_at(address)?.addresses.end).step_by(image.word as usize);
            Some(address..slots.take_while(is_pointer).last()? + image.word)
        }
    }
}
