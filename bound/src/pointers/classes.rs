//! The functions whose address is taken, in classes, and the classes that fit each call.

use super::escape::only_called_at;
use super::mentions::{Found, Mentions};
use super::registries::get_section_names;
use super::vtables::{self, Trait, is_rust};
use crate::frame::{Owner, Summary, Target, argument_positions};
use crate::image::{Image, Word};
use crate::libc::{self, Registry};
use iced_x86::InstructionInfoFactory;
use stackmon_binary::{Linked, Section};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Class {
    /// Functions that are in no other class, or not only there.
    Loose,
    /// Rust's `fmt` functions, as `format_args!` stores them.
    Formatters,
    /// The functions at one offset of vtables.
    Methods(Trait, i32),
    /// The functions of all vtables.
    AllMethods,
    /// What only the start of libc calls: `main`, and the resolvers of ifuncs.
    StartUp,
}

pub(crate) struct Pointers<'a> {
    image: &'a Image<'a>,
    found: &'a Found,
    classes: BTreeMap<Class, BTreeSet<Target>>,
    /// Functions that are put in a register for just this call.
    by_site: BTreeMap<u64, Vec<Target>>,
    /// Whether it gets pointers to code from other files, so that its own are not all.
    pub has_foreign: bool,
    is_dynamic: bool,
}

/// Whether this is the `fmt` of `Display`, `Debug` or their like.
pub(super) fn is_formatter(image: &Image, start: u64) -> bool {
    image.symbol(start).contains("3fmt") && {
        let name = image.name(start);
        name.ends_with("::fmt") && name.contains("core::fmt::")
    }
}

impl<'a> Pointers<'a> {
    pub fn find(image: &'a Image<'a>, mentions: &'a Mentions) -> Self {
        let found = mentions.found();
        let has_foreign = image.binary.is_shared_library()
            || image.relocations.iter().any(|it| hands_out_pointers(it.value));
        let mut all = Self {
            image,
            found,
            classes: BTreeMap::new(),
            by_site: BTreeMap::new(),
            has_foreign,
            is_dynamic: image.imports().next().is_some(),
        };

        let methods = vtables::methods(image, found);
        let mut loose = BTreeSet::new();
        for &(slot, word) in &found.in_data {
            let Some(target) = function(image, word) else { continue };
            if image.section_at(slot).is_some_and(|list| is_only_read_by_loader(image, found, list))
            {
                continue;
            }
            let from_slot = &methods[methods.partition_point(|method| method.slot < slot)..];
            let mut at_slot = from_slot.iter().take_while(|method| method.slot == slot).peekable();
            if at_slot.peek().is_none() {
                // Even a formatter, since `format_args!` is not what put it here.
                all.add(Class::Loose, target);
                loose.insert(target);
            }
            for method in at_slot {
                all.add(Class::Methods(method.of, method.offset), target);
                all.add(Class::AllMethods, target);
            }
        }

        let entry = image.extent_at(image.binary.entry()).map_or(0..0, |entry| entry.addresses);
        let has_libc = image.has_libc();
        for relocation in &image.relocations {
            if let Linked::Resolved(resolver) = relocation.value {
                let is_applied_by_libc = has_libc || image.binary.is_dynamically_linked();
                all.add(
                    if is_applied_by_libc { Class::StartUp } else { Class::Loose },
                    Target::Function(resolver),
                );
            }
        }
        let mut info = InstructionInfoFactory::new();
        for mention in &found.in_code {
            let Some(target) = function(image, mention.word) else { continue };
            if loose.contains(&target) {
                continue;
            }
            if has_libc && entry.contains(&mention.instruction.start) {
                all.add(Class::StartUp, target);
            } else if let Some(sites) = only_called_at(image, mention, &mut info) {
                sites
                    .into_iter()
                    .for_each(|site| all.by_site.entry(site).or_default().push(target));
            } else {
                loose.insert(target);
            }
        }
        if has_libc {
            // glibc keeps this address to tell which file is the program.
            let entry = Target::Function(image.binary.entry());
            loose.remove(&entry);
            all.classes.entry(Class::Loose).and_modify(|class| _ = class.remove(&entry));
            all.classes.retain(|_, class| !class.is_empty());
        }
        for target in loose {
            let formats = matches!(target, Target::Function(start) if is_formatter(image, start));
            all.add(if formats { Class::Formatters } else { Class::Loose }, target);
        }
        all
    }

    fn add(&mut self, class: Class, target: Target) {
        self.classes.entry(class).or_default().insert(target);
    }

    pub fn members(&self, class: Class) -> impl Iterator<Item = Target> + '_ {
        self.classes.get(&class).into_iter().flatten().copied()
    }

    /// The functions whose address the instructions in `code` take.
    pub fn taken_in(&self, code: Range<u64>) -> impl Iterator<Item = Target> + '_ {
        let mentions = self.found.list_mentions_in(code).iter();
        mentions.filter_map(|mention| function(self.image, mention.word))
    }

    /// The first slot of its section that a load from `base + stride * n` can read. `None` if that
    /// load may give any function.
    ///
    /// Compilers fold the 2 of `handlers[op - 2]` into the base, which can then lie in any neighbour
    /// of the array. So every array of the section counts, wherever its entries are in step.
    pub fn find_first_array_slot(&self, base: u64, stride: u8) -> Option<u64> {
        /// An array of another section, which may be writable, is a neighbour within this many entries.
        const MAX_FOLDED_ENTRIES: u64 = 256;
        let section = self.image.section_at(base)?.addresses.clone();
        let reach = MAX_FOLDED_ENTRIES * u64::from(stride);
        let outside =
            [base.saturating_sub(reach)..section.start, section.end..base.saturating_add(reach)];
        let mut neighbours =
            outside.into_iter().flat_map(|slots| self.list_array_entries(slots, base, stride));
        let is_closed = neighbours.all(|(slot, _)| self.image.data_symbol_at(slot).is_none())
            && self.list_array_entries(base..section.end, base, stride).next().is_some();
        is_closed.then(|| section.start + (base - section.start) % u64::from(stride))
    }

    /// The functions, with their slots, that arrays hold among `slots` in step with `base`.
    pub fn list_array_entries(
        &self,
        slots: Range<u64>,
        base: u64,
        stride: u8,
    ) -> impl Iterator<Item = (u64, Target)> {
        let (words, stride) = (&self.found.in_data, u64::from(stride));
        let words = &words[words.partition_point(|&(slot, _)| slot < slots.start)..];
        let is_in_array = move |slot: u64| {
            slot.abs_diff(base).is_multiple_of(stride)
                && self.image.data_symbol_at(slot).is_none_or(|data| {
                    data.addresses.end - data.addresses.start >= 2 * stride
                        && !data.symbol.starts_with("_ZT")
                })
        };
        let inside = words.iter().take_while(move |&&(slot, _)| slot < slots.end);
        inside
            .filter(move |&&(slot, _)| is_in_array(slot))
            .filter_map(|&(slot, word)| Some((slot, function(self.image, word)?)))
    }

    /// Whether a function that is not named `fmt` acts as one. The compiler merges functions with the
    /// same code, and keeps either name.
    pub fn acts_as_formatter(&self, summary: &Summary) -> bool {
        let (word, formatter) = (self.image.word as i32, argument_positions(self.image.word)[1]);
        summary.calls.iter().any(|(&(_, target), call)| match target {
            Target::Field { owner, offset } => {
                owner == Owner::BehindArgument(formatter) && (3 * word..6 * word).contains(&offset)
            }
            Target::Function(callee) => match self.role(callee) {
                Role::Other => is_formatter(self.image, callee),
                // A function that prints knows the vtable of its output.
                Role::CallsFormatters => call.arguments.iter().all(|&(at, _)| at != formatter),
                _ => true,
            },
            _ => false,
        })
    }

    pub fn only_for(&self, site: u64) -> &[Target] {
        self.by_site.get(&site).map_or(&[], Vec::as_slice)
    }

    /// Whether `core::fmt` is in the file, so that [`Self::classes`] relies on how that works.
    pub fn has_formatting(&self) -> bool {
        self.classes.contains_key(&Class::Formatters)
    }

    /// Whether a call that is known to go through a Rust vtable can be `target` in `function`.
    pub fn may_be_rust_method(&self, function: u64, target: Target) -> bool {
        // A library's own code may be given anything by its callers.
        let is_standard = || {
            let name = self.image.name(function);
            ["core::", "alloc::", "std::"]
                .iter()
                .any(|it| name.trim_start_matches('<').starts_with(it))
        };
        is_rust(self.image.symbol(function))
            && matches!(target, Target::Field { .. })
            && (!self.image.binary.is_shared_library() || is_standard())
    }

    /// The classes, none of them empty, that a call to `target` in `function` can reach.
    pub fn classes(&self, function: u64, target: Target) -> Vec<Class> {
        use Class::{AllMethods, Formatters, Loose, Methods, StartUp};
        let word = self.image.word as i32;
        let role = self.role(function);
        let is_write_slot = |offset| (3 * word..6 * word).contains(&offset);
        let mut classes = match target {
            Target::Field { owner: Owner::Global, .. } => vec![Loose],
            Target::Field { offset, .. } if is_write_slot(offset) && role == Role::Builds => {
                vec![Methods(Trait::Write, offset), Methods(Trait::Format, offset)]
            }
            Target::Field { offset, owner }
                if is_write_slot(offset) && self.is_writer(role, owner) =>
            {
                vec![Methods(Trait::Write, offset)]
            }
            _ if role == Role::CallsFormatters => {
                vec![Methods(Trait::Write, 3 * word), Formatters]
            }
            Target::Field { offset, .. } => {
                let methods =
                    [Trait::Write, Trait::Format, Trait::Other].map(|of| Methods(of, offset));
                methods
                    .into_iter()
                    .chain([Loose])
                    .chain((offset == word || role == Role::Formats).then_some(Formatters))
                    .collect()
            }
            _ => vec![Loose, Formatters, AllMethods],
        };
        let symbol = self.image.symbol(function);
        let starts_libc = ["libc_start", "apply_irel"].iter().any(|part| symbol.contains(part));
        classes.extend((starts_libc || symbol.is_empty() && !self.is_dynamic).then_some(StartUp));
        classes.retain(|class| self.classes.contains_key(class));
        classes
    }

    /// Whether a vtable that came from `owner` is that of a `Formatter`'s output.
    fn is_writer(&self, role: Role, owner: Owner) -> bool {
        // After `self`, which takes two places if it is a slice or a `dyn`.
        let formatter = &argument_positions(self.image.word)[1..3];
        match role {
            Role::Writes | Role::CallsFormatters => true,
            Role::Formats => matches!(owner, Owner::BehindArgument(at) if formatter.contains(&at)),
            _ => false,
        }
    }

    fn role(&self, function: u64) -> Role {
        let symbol = self.image.symbol(function);
        if !is_rust(symbol) || !symbol.contains("fmt") {
            return Role::Other;
        }
        let name = self.image.name(function);
        // The two ways of mangling differ in their angle brackets.
        let plain = name.replace(['<', '>'], "");
        let item = plain.strip_prefix("core::fmt::");
        if matches!(item, Some("write" | "run" | "rt::Argument::fmt")) {
            return Role::CallsFormatters;
        }
        if name.starts_with("<&dyn core::fmt::") {
            return Role::Builds;
        }
        if is_formatter(self.image, function) {
            // The compiler may change the parameters of a private function whose address is not taken.
            let classes = [Class::Formatters, Class::AllMethods];
            let mut classes = classes.iter().filter_map(|class| self.classes.get(class));
            let is_taken = classes.any(|class| class.contains(&Target::Function(function)));
            let is_public =
                ["<str ", "<char ", "<core::"].iter().any(|start| name.starts_with(start));
            return if is_taken || is_public { Role::Formats } else { Role::Other };
        }
        let Some(item) = item else { return Role::Other };
        let starts = |starts: &[&str]| starts.iter().any(|start| item.starts_with(start));
        if starts(&["Formatter::debug_", "builders::Debug"]) && !item.contains("entries") {
            Role::Builds
        } else if starts(&["Formatter", "PostPadding", "builders::PadAdapter"]) {
            Role::Writes
        } else {
            Role::Other
        }
    }
}

/// What a function does in `core::fmt`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// `core::fmt::write`.
    CallsFormatters,
    /// It has no `dyn` but a `dyn Write`.
    Writes,
    /// It has a `dyn Debug` as well.
    Builds,
    /// A `fmt` function, whose last parameter is a `Formatter`.
    Formats,
    Other,
}

/// Whether `value` is an import that may give out functions, or objects with virtual functions. Only
/// the C library and the C++ runtime are known not to.
fn hands_out_pointers(value: Linked) -> bool {
    let Linked::Import { symbol, may_be_code, is_from_libc } = value else { return false };
    match symbol {
        "dlsym" | "dlvsym" | "__cxa_begin_catch" => true,
        _ if is_from_libc
            || symbol.starts_with("_ZTVN10__cxxabiv1")
            || symbol.starts_with("_Unwind_") =>
        {
            false
        }
        _ if may_be_code => libc::get_callbacks(symbol, false).is_none(),
        _ => true,
    }
}

/// The function that a pointer with the value `word` calls.
fn function(image: &Image, word: Word) -> Option<Target> {
    let Word::Number(address) = word else { return Target::of(word, image) };
    // The lowest bits of a pointer may hold flags.
    let untagged = || Some(address & !7).filter(|&start| start != address && image.is_start(start));
    let start = if image.may_be_entry(address) { address } else { untagged()? };
    Target::of(Word::Number(start), image)
}

/// Whether `list` holds constructors or destructors, and the dynamic linker alone walks it.
fn is_only_read_by_loader(image: &Image, found: &Found, list: &Section) -> bool {
    let registries = [Registry::Constructors, Registry::Destructors];
    let is_list = registries.into_iter().any(|it| get_section_names(it).contains(&&list.name[..]));
    let Range { start, end } = list.addresses;
    // The end is also the start of the next section, unless a marker such as `__fini_array_end` is there.
    let may_name_end =
        || image.has_label(end) || image.data_symbols().iter().all(|it| it.addresses.start != end);
    is_list
        && image.binary.is_dynamically_linked()
        && !found.refers_to(start..end)
        && !(found.refers_to(end..end.saturating_add(1)) && may_name_end())
}
