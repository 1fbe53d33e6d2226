//! Addresses as functions, files and lines, from DWARF.

use crate::frame_size::is_stack_probe;
use crate::names::is_mangled;
use crate::{Binary, Function, Reader, demangle};
use std::convert::Infallible;

/// A place in the source. What the file does not say is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    /// Qualified, without parameters.
    pub function: Option<String>,
    /// The path as the compiler recorded it.
    pub file: Option<String>,
    /// Counted from 1.
    pub line: Option<u32>,
    /// Whether the function was inlined into the next place, and so has no frame of its own.
    pub inlined: bool,
}

impl Binary {
    /// Where the instruction at `address` is in the source: first the functions inlined there,
    /// innermost first, and last the function that owns the frame. Never empty.
    ///
    /// For a return address, pass the byte before it, which is inside the call.
    pub fn places(&self, address: u64) -> Vec<Place> {
        let mut places = Vec::new();
        let link_address = address.wrapping_sub(self.load_offset());
        // The linker gives address 0 to the debug information of code that it discards.
        let context = self.segment_at(address).and_then(|_| self.debug_info());
        let frames = context.and_then(|all| all.find_frames(link_address).skip_all_loads().ok());
        if let Some(mut frames) = frames {
            while let Ok(Some(frame)) = frames.next() {
                let name = frame.function.as_ref().and_then(|name| name.raw_name().ok());
                let location = frame.location.as_ref();
                places.push(Place {
                    function: name.map(|name| demangle(&name)),
                    file: location.and_then(|location| location.file).map(str::to_owned),
                    line: location.and_then(|location| location.line).filter(|&line| line > 0),
                    inlined: true,
                });
            }
        }
        let mut owner = Place { inlined: false, ..places.pop().unwrap_or_default() };
        // gcc's DWARF has only the bare name for a C++ function with internal linkage.
        let symbol = self.function_at(address);
        if let Some(symbol) = symbol.filter(|f| owner.function.is_none() || is_mangled(&f.symbol)) {
            owner.function = Some(symbol.name());
        }
        if owner.function.as_deref().is_some_and(is_mangled)
            && let Some(name) = self.function_entry(address).and_then(|entry| entry.name())
        {
            // The demangler does not know every construct, and DWARF has the unqualified name.
            owner.function = Some(name);
        }
        if let Some(symbol) = symbol
            && places.is_empty()
            && owner.file.is_some()
            && owner.line.is_none()
        {
            self.locate_generated_code(symbol, address, &mut owner);
        }
        places.push(owner);
        places
    }

    /// LLVM gives generated code, such as a probe loop, line 0 of an arbitrary file. This sets the
    /// file of `function`, and its first line if `address` belongs to its prologue.
    fn locate_generated_code(&self, function: &Function, address: u64, place: &mut Place) {
        let [start, end] =
            [function.addresses.start, address].map(|it| it.wrapping_sub(self.load_offset()));
        let rows = self.debug_info().and_then(|all| all.find_location_range(start, end).ok());
        let mut locations = rows.into_iter().flatten().map(|(_, _, location)| location);
        let Some(first) = locations.next().filter(|first| first.line.is_some()) else { return };
        place.file = first.file.map(str::to_owned);
        let is_prologue = self.instruction_at(address).is_some_and(|it| is_stack_probe(&it))
            || locations.all(|location| location.line.is_none_or(|line| Some(line) == first.line));
        if is_prologue {
            place.line = first.line;
        }
    }

    /// Whether the instruction at `address` has a source line. Cheaper than [`Self::places`].
    pub fn has_line(&self, address: u64) -> bool {
        let link_address = address.wrapping_sub(self.load_offset());
        self.debug_info().is_some_and(|all| matches!(all.find_location(link_address), Ok(Some(_))))
    }

    /// The file's DWARF, with link addresses. Missing sections are empty.
    pub fn dwarf(&self) -> gimli::Dwarf<Reader> {
        let object = self.object();
        let Ok(dwarf) =
            gimli::Dwarf::load(|id| Ok::<_, Infallible>(self.section(&object, id.name())));
        dwarf
    }

    /// The index over [`Self::dwarf`], unless that is damaged.
    pub(crate) fn debug_info(&self) -> Option<&addr2line::Context<Reader>> {
        self.debug_info.get_or_init(|| addr2line::Context::from_dwarf(self.dwarf()).ok()).as_ref()
    }
}
