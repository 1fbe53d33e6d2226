//! DWARF's tree of entries, with references followed across units.

use crate::{Binary, Reader};
use gimli::{AttributeValue, DwAt, DwTag, Reader as _, UnitOffset, UnitSectionOffset};
use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

/// Damaged files can refer in a circle.
const MAX_ORIGINS: usize = 8;

/// Every unit, each parsed when first needed.
pub(crate) struct Units {
    dwarf: gimli::Dwarf<Reader>,
    all: Vec<(gimli::UnitHeader<Reader>, LazyUnit)>,
}

type LazyUnit = OnceCell<Option<gimli::Unit<Reader>>>;

/// An entry's place in the file.
pub(crate) type EntryId = (usize, UnitOffset);

#[derive(Clone)]
pub(crate) struct Entry<'a> {
    units: &'a Units,
    unit_index: usize,
    pub unit: gimli::UnitRef<'a, Reader>,
    raw: Rc<gimli::DebuggingInformationEntry<Reader>>,
}

impl Binary {
    /// The entry of the function that owns the frame at `address`.
    pub(crate) fn function_entry(&self, address: u64) -> Option<Entry<'_>> {
        let context = self.segment_at(address).and_then(|_| self.debug_info())?;
        let address = address.wrapping_sub(self.load_offset());
        let unit = context.find_dwarf_and_unit(address).skip_all_loads()?;
        let mut frames = context.find_frames(address).skip_all_loads().ok()?;
        let owner = std::iter::from_fn(|| frames.next().ok()?).last()?;
        let units = self.get_units();
        units.entry((units.index_at(unit.header.offset())?, owner.dw_die_offset?))
    }

    fn get_units(&self) -> &Units {
        self.units.get_or_init(|| Units::new(self.dwarf()))
    }

    /// The name of each function that DWARF describes as inlined somewhere.
    pub fn list_inlined_functions(&self) -> BTreeSet<String> {
        let is_abstract = |abbreviation: &gimli::Abbreviation, _| {
            abbreviation.tag() == gimli::DW_TAG_subprogram
                && abbreviation.attributes().iter().any(|it| it.name() == gimli::DW_AT_inline)
        };
        let entries = self.get_units().find_entries(is_abstract);
        entries.iter().filter_map(Entry::function_name).collect()
    }

    /// The constants that DWARF describes as vtables of Rust.
    pub fn list_rust_vtables(&self) -> Vec<Range<u64>> {
        let is_global = |abbreviation: &gimli::Abbreviation, depth| {
            depth == 1 && abbreviation.tag() == gimli::DW_TAG_variable
        };
        let get_addresses = |entry: &Entry| {
            if !entry.name()?.ends_with("::{vtable}") {
                return None;
            }
            let location = entry.own(gimli::DW_AT_location)?.exprloc_value()?;
            let address = match location.operations(entry.unit.encoding()).next().ok()?? {
                gimli::Operation::Address { address } => address,
                gimli::Operation::AddressIndex { index } => entry.unit.address(index).ok()?,
                _ => return None,
            };
            let start = address.wrapping_add(self.load_offset());
            Some(start..start.checked_add(entry.type_entry()?.number(gimli::DW_AT_byte_size)?)?)
        };
        self.get_units().find_entries(is_global).iter().filter_map(get_addresses).collect()
    }

    /// The return address of each call that DWARF has a call site for, apart from tail calls.
    pub fn list_call_sites(&self) -> Vec<u64> {
        let is_call_site = |abbreviation: &gimli::Abbreviation, _| {
            matches!(abbreviation.tag(), gimli::DW_TAG_call_site | gimli::DW_TAG_GNU_call_site)
        };
        let get_return_address = |entry: &Entry| {
            let tail_marks = [gimli::DW_AT_call_tail_call, gimli::DW_AT_GNU_tail_call];
            if tail_marks.iter().any(|&mark| entry.own(mark).is_some()) {
                return None;
            }
            let value = entry.own(gimli::DW_AT_call_return_pc).or(entry.own(gimli::DW_AT_low_pc))?;
            Some(entry.unit.attr_address(value).ok()??.wrapping_add(self.load_offset()))
        };
        self.get_units().find_entries(is_call_site).iter().filter_map(get_return_address).collect()
    }
}

impl Units {
    fn new(dwarf: gimli::Dwarf<Reader>) -> Self {
        let headers = dwarf.units().map_while(Result::ok);
        Self { all: headers.map(|header| (header, OnceCell::new())).collect(), dwarf }
    }

    fn index_at(&self, offset: UnitSectionOffset) -> Option<usize> {
        self.all.partition_point(|(header, _)| header.offset() <= offset).checked_sub(1)
    }

    fn get_unit(&self, unit_index: usize) -> Option<&gimli::Unit<Reader>> {
        let (header, parsed) = &self.all[unit_index];
        parsed.get_or_init(|| self.dwarf.unit(header.clone()).ok()).as_ref()
    }

    /// The entries whose abbreviation and depth `accepts` takes. The others' attributes are skipped.
    fn find_entries(
        &self,
        accepts: impl Fn(&gimli::Abbreviation, isize) -> bool,
    ) -> Vec<Entry<'_>> {
        let mut found = Vec::new();
        let mut search_unit = |unit_index| {
            let mut entries = self.get_unit(unit_index)?.entries_raw(None).ok()?;
            while !entries.is_empty() {
                let (offset, depth) = (entries.next_offset(), entries.next_depth());
                if let Some(abbreviation) = entries.read_abbreviation().ok()? {
                    if accepts(abbreviation, depth) {
                        found.extend(self.entry((unit_index, offset)));
                    }
                    entries.skip_attributes(abbreviation.attributes()).ok()?;
                }
            }
            Some(())
        };
        (0..self.all.len()).for_each(|unit_index| _ = search_unit(unit_index));
        found
    }

    fn entry(&self, (unit_index, offset): EntryId) -> Option<Entry<'_>> {
        let unit = self.get_unit(unit_index)?;
        let raw = Rc::new(unit.entry(offset).ok()?);
        Some(Entry { units: self, unit_index, unit: unit.unit_ref(&self.dwarf), raw })
    }
}

impl Entry<'_> {
    pub fn id(&self) -> EntryId {
        (self.unit_index, self.raw.offset())
    }

    pub fn tag(&self) -> DwTag {
        self.raw.tag()
    }

    /// An attribute of this very entry.
    pub fn own(&self, name: DwAt) -> Option<AttributeValue<Reader>> {
        self.raw.attr_value(name)
    }

    /// The entry that has the attribute: this one, or the one of which it is an instance.
    fn holder(&self, name: DwAt) -> Option<Self> {
        let origins = std::iter::successors(Some(self.clone()), Self::origin);
        origins.take(MAX_ORIGINS).find(|entry| entry.raw.has_attr(name))
    }

    pub fn origin(&self) -> Option<Self> {
        let origin = self.own(gimli::DW_AT_abstract_origin);
        self.follow(origin.or_else(|| self.own(gimli::DW_AT_specification))?)
    }

    pub fn follow(&self, reference: AttributeValue<Reader>) -> Option<Self> {
        self.units.entry(match reference {
            AttributeValue::UnitRef(offset) => (self.unit_index, offset),
            AttributeValue::DebugInfoRef(offset) => {
                let index = self.units.index_at(UnitSectionOffset(offset.0))?;
                (index, offset.to_unit_offset(&self.units.all[index].0)?)
            }
            _ => return None,
        })
    }

    pub fn has(&self, name: DwAt) -> bool {
        self.holder(name).is_some()
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.holder(name)?.own(name)?.udata_value()
    }

    pub fn text(&self, name: DwAt) -> Option<String> {
        let holder = self.holder(name)?;
        let text = holder.unit.attr_string(holder.own(name)?).ok()?;
        Some(text.to_string_lossy().ok()?.into_owned())
    }

    pub fn name(&self) -> Option<String> {
        self.text(gimli::DW_AT_name)
    }

    /// A function's name as backtraces give it.
    pub fn function_name(&self) -> Option<String> {
        self.text(gimli::DW_AT_linkage_name).map(|name| crate::demangle(&name)).or(self.name())
    }

    /// The path of the file that declares it.
    pub fn declaring_file(&self) -> Option<String> {
        let holder = self.holder(gimli::DW_AT_decl_file)?;
        let AttributeValue::FileIndex(index) = holder.own(gimli::DW_AT_decl_file)? else {
            return None;
        };
        let header = holder.unit.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let text = |part| Some(holder.unit.attr_string(part).ok()?.to_string_lossy().ok()?.into());
        let (folder, name): (Option<String>, String) =
            (file.directory(header).and_then(text), text(file.path_name())?);
        Some(match folder {
            Some(folder) if !name.starts_with('/') => format!("{folder}/{name}"),
            _ => name,
        })
    }

    /// `None` is `void`.
    pub fn type_entry(&self) -> Option<Self> {
        let holder = self.holder(gimli::DW_AT_type)?;
        holder.follow(holder.own(gimli::DW_AT_type)?)
    }

    /// The link addresses of its code.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let Ok(mut ranges) = self.unit.die_ranges(&self.raw) else { return Vec::new() };
        std::iter::from_fn(|| ranges.next().ok()?).map(|range| range.begin..range.end).collect()
    }

    pub fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        let Ok(mut tree) = self.unit.entries_tree(Some(self.raw.offset())) else { return children };
        let Ok(mut nodes) = tree.root().map(|root| root.children()) else { return children };
        while let Ok(Some(node)) = nodes.next() {
            children.push(Self { raw: Rc::new(node.entry().clone()), ..self.clone() });
        }
        children
    }
}
