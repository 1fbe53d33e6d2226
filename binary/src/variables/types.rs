//! Types, as far as laying out and printing a value needs them.

use super::declarations::integer;
use super::locate::Locator;
use super::spelling::{is_cpp, spell};
use crate::entries::{Entry, EntryId};
use gimli::AttributeValue;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

/// Only a damaged file has a type that contains itself.
const MAX_NESTING: usize = 64;
/// Bounds the members of a class that, in a malformed file, inherits from itself.
const MAX_FIELDS: usize = 1 << 16;

/// A type, with typedefs and qualifiers seen through.
#[derive(Clone, Debug)]
pub struct Type {
    /// As the source spells it.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// What its bytes mean.
    pub shape: Shape,
}

/// What a type's bytes mean.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names are C's")]
pub enum Shape {
    Integer {
        signed: bool,
    },
    Character {
        signed: bool,
    },
    Boolean,
    Float,
    /// x87's 80 bits, and padding.
    Extended,
    Pointer {
        to_text: bool,
    },
    Enumeration {
        signed: bool,
        names: Vec<(i128, String)>,
    },
    Array {
        element: Rc<Type>,
        length: u64,
    },
    /// The members of its base classes are among the fields.
    Struct(Vec<Field>),
    /// A C++ library class that is one private member, as `std::unique_ptr` is a pointer. It is shown
    /// as that member.
    Wrapper(Field),
    Union(Vec<Field>),
    /// A Rust enum. The case without a number takes every other value of the tag.
    Choice {
        tag: Option<Field>,
        cases: Vec<(Option<u64>, Field)>,
    },
    /// Only its bytes can be shown.
    Opaque,
}

/// A member of a struct or union.
#[derive(Clone, Debug)]
pub struct Field {
    /// Empty for an anonymous member.
    pub name: String,
    /// Its first byte.
    pub offset: u64,
    /// The bits of a bit-field, counted from `offset`.
    pub bits: Option<Range<u64>>,
    /// Its type.
    pub of_type: Rc<Type>,
}

#[derive(Default)]
pub(super) struct Cache {
    known: HashMap<EntryId, Rc<Type>>,
    /// How often a length came from the frame. A type that used one is not kept.
    run_time_lengths: usize,
    nesting: usize,
}

impl Type {
    /// `length` elements in a row.
    pub fn array(name: String, element: Rc<Self>, length: u64) -> Self {
        let bytes = element.bytes.saturating_mul(length);
        Self { name, bytes, shape: Shape::Array { element, length } }
    }
}

impl Cache {
    pub fn get(&mut self, entry: Option<&Entry>, locator: &Locator) -> Rc<Type> {
        let Some(entry) = entry.filter(|_| self.nesting < MAX_NESTING) else {
            return Rc::new(Type { name: "void".to_owned(), bytes: 0, shape: Shape::Opaque });
        };
        if let Some(known) = self.known.get(&entry.id()) {
            return known.clone();
        }
        let lengths_before = self.run_time_lengths;
        self.nesting += 1;
        let read = Rc::new(self.read(entry, locator));
        self.nesting -= 1;
        if self.run_time_lengths == lengths_before {
            self.known.insert(entry.id(), read.clone());
        }
        read
    }

    fn read(&mut self, entry: &Entry, locator: &Locator) -> Type {
        let name = spell(Some(entry), String::new(), &mut |array| self.lengths(array, locator));
        let (size, target) = (entry.number(gimli::DW_AT_byte_size), entry.type_entry());
        let bytes = size.unwrap_or(0);
        let shape = match entry.tag() {
            gimli::DW_TAG_base_type => base_shape(entry, &name, bytes),
            gimli::DW_TAG_pointer_type
            | gimli::DW_TAG_reference_type
            | gimli::DW_TAG_rvalue_reference_type => {
                let to_text = entry.tag() == gimli::DW_TAG_pointer_type && is_character(target);
                let bytes = size.unwrap_or(locator.width().get_byte_count());
                return Type { name, bytes, shape: Shape::Pointer { to_text } };
            }
            gimli::DW_TAG_array_type => {
                let element = self.get(target.as_ref(), locator);
                let (element_name, mut suffix) = (element.name.clone(), String::new());
                let lengths = self.lengths(entry, locator).into_iter().rev();
                let array = lengths.fold(element, |element, length| {
                    suffix.insert_str(0, &format!("[{}]", length.unwrap_or(0)));
                    let name = format!("{element_name} {suffix}");
                    Rc::new(Type::array(name, element, length.unwrap_or(0)))
                });
                return Type { name, ..Rc::unwrap_or_clone(array) };
            }
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => {
                let mut children = entry.children().into_iter();
                match children.find(|child| child.tag() == gimli::DW_TAG_variant_part) {
                    Some(part) => self.choice(&part, locator),
                    None if is_cpp(entry) => build_class_shape(entry, self.fields(entry, locator)),
                    None => Shape::Struct(self.fields(entry, locator)),
                }
            }
            gimli::DW_TAG_union_type => Shape::Union(self.fields(entry, locator)),
            gimli::DW_TAG_enumeration_type => {
                let names = entry.children().into_iter().filter_map(|child| {
                    Some((integer(&child.own(gimli::DW_AT_const_value)?)?, child.name()?))
                });
                let names: Vec<_> = names.collect();
                Shape::Enumeration { signed: names.iter().any(|&(value, _)| value < 0), names }
            }
            _ if is_alias(entry) => {
                return Type { name, ..Rc::unwrap_or_clone(self.get(target.as_ref(), locator)) };
            }
            _ => Shape::Opaque,
        };
        Type { name, bytes, shape }
    }

    /// One for each of an array's dimensions.
    fn lengths(&mut self, array: &Entry, locator: &Locator) -> Vec<Option<u64>> {
        let mut length = |subrange: &Entry| {
            let count = subrange.own(gimli::DW_AT_count).map(|count| (count, 0));
            let (bound, extra) =
                count.or_else(|| Some((subrange.own(gimli::DW_AT_upper_bound)?, 1)))?;
            let bound = integer(&bound).map(|bound| bound as u64).or_else(|| {
                self.run_time_lengths += 1;
                locator.bound(subrange, bound)
            });
            Some(locator.width().truncate(bound?.wrapping_add(extra)))
        };
        let children = array.children();
        children
            .iter()
            .filter(|c| c.tag() == gimli::DW_TAG_subrange_type)
            .map(&mut length)
            .collect()
    }

    fn fields(&mut self, parent: &Entry, locator: &Locator) -> Vec<Field> {
        let mut fields = Vec::new();
        for child in parent.children() {
            let Some(field) = self.field(&child, locator) else { continue };
            if child.tag() != gimli::DW_TAG_inheritance {
                fields.push(field);
                continue;
            }
            let inherited = match &field.of_type.shape {
                Shape::Struct(members) => members.as_slice(),
                Shape::Wrapper(member) => std::slice::from_ref(member),
                _ => &[],
            };
            let capacity = MAX_FIELDS.saturating_sub(fields.len());
            fields.extend(inherited.iter().take(capacity).map(|member| Field {
                offset: field.offset.saturating_add(member.offset),
                ..member.clone()
            }));
        }
        fields
    }

    fn field(&mut self, entry: &Entry, locator: &Locator) -> Option<Field> {
        let is_member = matches!(entry.tag(), gimli::DW_TAG_member | gimli::DW_TAG_inheritance);
        if !is_member || entry.has(gimli::DW_AT_declaration) {
            return None;
        }
        let of_type = self.get(entry.type_entry().as_ref(), locator);
        // A virtual base has an expression here, and no fixed place.
        let offset = entry.own(gimli::DW_AT_data_member_location).map(|at| at.udata_value());
        let mut offset = offset.unwrap_or(Some(0))?;
        let mut bits = None;
        if let Some(count) = entry.number(gimli::DW_AT_bit_size) {
            let first = entry.number(gimli::DW_AT_data_bit_offset).or_else(|| {
                // The older attribute counts from the most significant bit of the storage unit.
                let unit = entry.number(gimli::DW_AT_byte_size).unwrap_or(of_type.bytes);
                let from_top = integer(&entry.own(gimli::DW_AT_bit_offset)?)?;
                let end = (i128::from(offset) + i128::from(unit)) * 8;
                u64::try_from(end - from_top - i128::from(count)).ok()
            })?;
            (offset, bits) = (first / 8, Some(first % 8..first % 8 + count.clamp(1, 120)));
        }
        Some(Field { name: entry.name().unwrap_or_default(), offset, bits, of_type })
    }

    fn choice(&mut self, part: &Entry, locator: &Locator) -> Shape {
        let tag = part.own(gimli::DW_AT_discr).and_then(|tag| part.follow(tag));
        let tag = tag.and_then(|tag| self.field(&tag, locator));
        let variants = part.children().into_iter().filter(|c| c.tag() == gimli::DW_TAG_variant);
        let cases = variants.filter_map(|variant| {
            let number = variant.own(gimli::DW_AT_discr_value).as_ref().and_then(integer);
            Some((number.map(|number| number as u64), self.fields(&variant, locator).pop()?))
        });
        Shape::Choice { tag, cases: cases.collect() }
    }
}

/// A member of an empty class type has a size of 1 and no data, and may share its address with
/// another member, so it is left out.
fn build_class_shape(class: &Entry, mut fields: Vec<Field>) -> Shape {
    fields.retain(|Field { of_type, .. }| {
        of_type.bytes == 0
            || !matches!(&of_type.shape, Shape::Struct(members) if members.is_empty())
    });
    // The standard reserves these names for the implementation. gcc also gives them to a lambda's
    // captures, whose class has no name.
    let is_reserved = |name: &str| matches!(name.as_bytes(), [b'_', b'_' | b'A'..=b'Z', ..]);
    match &fields[..] {
        [member]
            if is_reserved(&member.name)
                && member.bits.is_none()
                && class.number(gimli::DW_AT_byte_size) == Some(member.of_type.bytes)
                && class.name().is_some() =>
        {
            Shape::Wrapper(member.clone())
        }
        _ => Shape::Struct(fields),
    }
}

/// Whether `entry` is an arithmetic, pointer or enumeration type, or an alias of one.
pub(super) fn is_scalar(entry: &Entry) -> bool {
    resolve_aliases(Some(entry.clone())).is_some_and(|resolved| {
        matches!(
            resolved.tag(),
            gimli::DW_TAG_base_type
                | gimli::DW_TAG_enumeration_type
                | gimli::DW_TAG_pointer_type
                | gimli::DW_TAG_reference_type
                | gimli::DW_TAG_rvalue_reference_type
        )
    })
}

fn resolve_aliases(entry: Option<Entry>) -> Option<Entry> {
    std::iter::successors(entry, Entry::type_entry).take(MAX_NESTING).find(|entry| !is_alias(entry))
}

fn is_alias(entry: &Entry) -> bool {
    matches!(
        entry.tag(),
        gimli::DW_TAG_typedef
            | gimli::DW_TAG_const_type
            | gimli::DW_TAG_volatile_type
            | gimli::DW_TAG_restrict_type
            | gimli::DW_TAG_atomic_type
    )
}

fn is_character(entry: Option<Entry>) -> bool {
    let base = resolve_aliases(entry);
    base.is_some_and(|base| matches!(base_shape(&base, "", 1), Shape::Character { .. }))
}

fn base_shape(entry: &Entry, name: &str, bytes: u64) -> Shape {
    let Some(AttributeValue::Encoding(encoding)) = entry.own(gimli::DW_AT_encoding) else {
        return Shape::Opaque;
    };
    let float = |bytes| match bytes {
        4 | 8 => Shape::Float,
        12 | 16 if name.contains("long double") || name.ends_with("80") => Shape::Extended,
        16 if name.contains("128") => Shape::Float,
        _ => Shape::Opaque,
    };
    match encoding {
        gimli::DW_ATE_complex_float => {
            let part = Type { name: name.to_owned(), bytes: bytes / 2, shape: float(bytes / 2) };
            Shape::Array { element: Rc::new(part), length: 2 }
        }
        _ if !(1..=16).contains(&bytes) => Shape::Opaque,
        gimli::DW_ATE_signed => Shape::Integer { signed: true },
        gimli::DW_ATE_unsigned | gimli::DW_ATE_UTF => Shape::Integer { signed: false },
        gimli::DW_ATE_signed_char => Shape::Character { signed: true },
        gimli::DW_ATE_unsigned_char => Shape::Character { signed: false },
        gimli::DW_ATE_boolean => Shape::Boolean,
        gimli::DW_ATE_float => float(bytes),
        _ => Shape::Opaque,
    }
}
