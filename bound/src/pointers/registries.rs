//! The functions that a program hands to the C and C++ libraries for later, such as `atexit` handlers.
//!
//! Every call to a registering function is looked at, wherever it is in the file. If the argument of
//! one is not a known constant, any function whose address is taken may be registered.

use super::Mentions;
use crate::frame::{Frames, Passed, Target, argument_positions};
use crate::image::{Image, Word};
use crate::libc::{self, Registration, Registry};
use stackmon_binary::Linked;
use std::collections::BTreeSet;

#[derive(Clone, Debug, Default)]
pub(crate) struct Registered {
    pub functions: BTreeSet<u64>,
    /// Whether there may be others.
    pub is_open: bool,
}

/// A function that registers one of its arguments: the library's own, or a wrapper of that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Registrar {
    target: Target,
    registry: Registry,
    /// As a number of [`Passed::Argument`].
    argument: u8,
    is_direct: bool,
}

/// The sections that list the members of `registry`.
pub(super) fn get_section_names(registry: Registry) -> &'static [&'static str] {
    match registry {
        Registry::Constructors => &[".preinit_array", ".init_array"],
        Registry::Destructors => &[".fini_array"],
        _ => &[],
    }
}

impl Registered {
    pub fn find(
        image: &Image,
        mentions: &Mentions,
        frames: &mut Frames,
        registry: Registry,
    ) -> Self {
        let mut found = Self { functions: list_static_members(image, registry), is_open: false };
        let mut pending = list_registrars(image, registry);
        let mut seen = BTreeSet::from_iter(pending.iter().copied());
        while let Some(registrar) = pending.pop() {
            found.is_open |= mentions.is_taken(registrar.target);
            for site in mentions.list_calls_to(registrar.target) {
                let wrapper = found.add_call(image, frames, registrar, site);
                pending.extend(wrapper.filter(|&wrapper| seen.insert(wrapper)));
            }
        }
        found
    }

    /// Adds what the call at `site` registers, or returns its function if that only passes it on.
    fn add_call(
        &mut self,
        image: &Image,
        frames: &mut Frames,
        registrar: Registrar,
        site: u64,
    ) -> Option<Registrar> {
        let Some(extent) = image.extent_at(site) else {
            self.is_open = true;
            return None;
        };
        let start = extent.addresses.start;
        // The library's own uses, such as that of `sigaction` by `abort`, register nothing of the program's.
        let symbol = image.symbol(start);
        let is_library = symbol.starts_with("__libc_")
            || registrar.registry == Registry::SignalHandlers
                && (symbol == "do_system" || image.list_aliases(start).any(libc::is_reserved))
            || libc::get_callbacks(symbol, false).is_some();
        if is_library && image.has_static_libc() && !image.binary.has_line(site) {
            return None;
        }
        let summary = frames.summary(start);
        let arguments =
            summary.calls.get(&(site, registrar.target)).map_or(&[][..], |call| &call.arguments);
        let passed = arguments.iter().find(|&&(position, _)| position == registrar.argument);
        match passed.map(|&(_, passed)| passed) {
            // Null, or `SIG_IGN`.
            Some(Passed::Constant(0 | 1) | Passed::Linked) => {}
            Some(Passed::Constant(address)) if registrar.is_direct => {
                if let Some(Target::Function(function)) = Target::of(Word::Number(address), image) {
                    self.functions.insert(function);
                }
            }
            Some(Passed::Argument(argument)) if image.may_be_entry(start) => {
                let exports = image.binary.list_exported_functions();
                self.is_open |= exports.iter().any(|&(_, address)| address == start);
                return Some(Registrar { target: Target::Function(start), argument, ..registrar });
            }
            _ => self.is_open = true,
        }
        None
    }
}

/// The members that need no call to register them.
fn list_static_members(image: &Image, registry: Registry) -> BTreeSet<u64> {
    let names = get_section_names(registry);
    let lists = image.sections.iter().filter(|section| names.contains(&&section.name[..]));
    let slots = lists.flat_map(|list| {
        (list.addresses.start..)
            .step_by(image.word as usize)
            .take(image.contents(list).len() / image.word as usize)
    });
    let mut members =
        BTreeSet::from_iter(slots.filter_map(|slot| image.initial(slot, image.word)?.number()));
    match registry {
        Registry::Constructors => members.extend(image.binary.get_init_function()),
        Registry::Destructors => members.extend(image.binary.get_fini_function()),
        Registry::Hooks => {
            let exports = image.binary.list_exported_functions().into_iter();
            members
                .extend(exports.filter(|&(symbol, _)| libc::is_replaceable(symbol)).map(|it| it.1));
        }
        // The default handler prints the `what()` of the uncaught exception.
        Registry::TerminateHandlers => {
            let functions = image.binary.functions().iter();
            members.extend(
                functions.filter(|it| it.symbol.ends_with("4whatEv")).map(|it| it.addresses.start),
            );
        }
        _ => {}
    }
    members.retain(|&start| image.is_code(start) && !libc::is_start_file(image.symbol(start)));
    members
}

fn list_registrars(image: &Image, registry: Registry) -> Vec<Registrar> {
    let imports = image.relocations.iter().filter_map(|relocation| match relocation.value {
        Linked::Import { symbol, .. } => Some((Target::Linked(relocation.slot), symbol)),
        _ => None,
    });
    let defined = if image.has_static_libc() { image.binary.functions() } else { &[] };
    // Every static program has `__cxa_atexit`, but in C only `atexit` calls it. That spares most
    // of them the search for its callers.
    let has_cpp = defined.iter().any(|function| function.symbol.starts_with("_Z"));
    let defined = defined.iter().filter(|function| has_cpp || function.symbol != "__cxa_atexit");
    let defined =
        defined.map(|function| (Target::Function(function.addresses.start), &function.symbol[..]));
    let describe = |(target, symbol)| {
        let Registration { parameter, is_direct, .. } =
            libc::get_registration(symbol).filter(|it| it.registry == registry)?;
        Some(Registrar {
            target,
            registry,
            argument: argument_positions(image.word)[parameter],
            is_direct,
        })
    };
    imports.chain(defined).filter_map(describe).collect()
}
