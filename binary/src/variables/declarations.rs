//! What a function declares, with the blocks and inlined calls inside it.

use crate::Reader;
use crate::entries::Entry;
use gimli::{AttributeValue, DwAt, Expression, Reader as _};
use std::ops::Range;
use std::rc::Rc;

/// Far more than compilers nest, and little enough for our own stack.
const MAX_NESTING: usize = 200;

pub(super) struct Declarations<'a> {
    pub function: Entry<'a>,
    pub frame_base: Location,
    pub all: Vec<Declared<'a>>,
}

pub(super) struct Declared<'a> {
    pub name: Rc<str>,
    pub inlined_from: Option<Rc<str>>,
    pub is_parameter: bool,
    pub type_entry: Option<Entry<'a>>,
    pub location: Location,
    /// `None` is the whole function.
    scope: Option<Rc<[Range<u64>]>>,
}

/// Where something is, for each link address of the code.
pub(super) enum Location {
    Fixed(Expression<Reader>),
    Moving(Vec<(Range<u64>, Expression<Reader>)>),
    Constant(Vec<u8>),
}

#[derive(Clone, Default)]
struct Scope {
    code: Option<Rc<[Range<u64>]>>,
    inlined_from: Option<Rc<str>>,
    nesting: usize,
}

impl<'a> Declarations<'a> {
    pub fn of(function: &Entry<'a>) -> Self {
        let frame_base = Location::of(function, gimli::DW_AT_frame_base);
        let mut declarations = Self { function: function.clone(), frame_base, all: Vec::new() };
        declarations.add(function, &Scope::default());
        declarations
    }

    fn add(&mut self, parent: &Entry<'a>, scope: &Scope) {
        let children = parent.children();
        for child in &children {
            let inlined_from = match child.tag() {
                _ if scope.nesting == MAX_NESTING => continue,
                gimli::DW_TAG_lexical_block | gimli::DW_TAG_GNU_formal_parameter_pack => {
                    scope.inlined_from.clone()
                }
                gimli::DW_TAG_inlined_subroutine => child.function_name().map(Rc::from),
                _ => {
                    self.all.extend(Declared::new(child, scope));
                    continue;
                }
            };
            let code = match child.tag() {
                gimli::DW_TAG_GNU_formal_parameter_pack => scope.code.clone(),
                _ => Some(child.ranges().into()),
            };
            self.add(child, &Scope { code, inlined_from, nesting: scope.nesting + 1 });
        }
        // An optimised copy may leave out what it lost.
        if parent.own(gimli::DW_AT_abstract_origin).is_some() {
            let kept: Vec<_> = children.iter().filter_map(|c| Some(c.origin()?.id())).collect();
            let all = parent.origin().map(|origin| origin.children()).unwrap_or_default();
            let lost = all.iter().filter(|entry| !kept.contains(&entry.id()));
            self.all.extend(lost.filter_map(|entry| Declared::new(entry, scope)));
        }
    }
}

impl<'a> Declared<'a> {
    fn new(entry: &Entry<'a>, scope: &Scope) -> Option<Self> {
        let is_parameter = entry.tag() == gimli::DW_TAG_formal_parameter;
        let is_local = entry.tag() == gimli::DW_TAG_variable
            && !entry.has(gimli::DW_AT_declaration)
            && !entry.has(gimli::DW_AT_artificial);
        Some(Self {
            name: entry.name().filter(|_| is_parameter || is_local)?.into(),
            inlined_from: scope.inlined_from.clone(),
            is_parameter,
            type_entry: entry.type_entry(),
            location: Location::of_variable(entry),
            scope: scope.code.clone(),
        })
    }

    pub fn is_in_scope(&self, address: u64) -> bool {
        self.scope.as_ref().is_none_or(|code| code.iter().any(|range| range.contains(&address)))
    }

    /// Whether its place follows from the frame alone, with no pointer that may not be set yet.
    pub fn has_fixed_home(&self) -> bool {
        let Location::Fixed(Expression(code)) = &self.location else { return false };
        let is_one_offset = match code.bytes() {
            [operation, offset @ .., _] => {
                *operation == gimli::DW_OP_fbreg.0 && offset.iter().all(|byte| byte & 0x80 != 0)
            }
            _ => false,
        };
        is_one_offset && self.inlined_from.is_none()
    }
}

impl Location {
    pub fn of_variable(entry: &Entry) -> Self {
        let constant = |entry: &Entry| entry.own(gimli::DW_AT_const_value);
        match constant(entry).or_else(|| constant(&entry.origin()?)) {
            Some(AttributeValue::Block(bytes)) => Self::Constant(bytes.bytes().to_vec()),
            Some(value) => match (integer(&value), entry.unit.attr_string(value)) {
                (Some(number), _) => Self::Constant(number.to_le_bytes().to_vec()),
                (_, Ok(text)) => {
                    Self::Constant([&text.to_slice().unwrap_or_default(), &[0][..]].concat())
                }
                _ => Self::Moving(Vec::new()),
            },
            None => Self::of(entry, gimli::DW_AT_location),
        }
    }

    fn of(entry: &Entry, name: DwAt) -> Self {
        let value = entry.own(name);
        if let Some(expression) = value.as_ref().and_then(AttributeValue::exprloc_value) {
            return Self::Fixed(expression);
        }
        let mut list = value.and_then(|value| entry.unit.attr_locations(value).ok()?);
        let rows = std::iter::from_fn(|| list.as_mut()?.next().ok()?);
        Self::Moving(rows.map(|row| (row.range.begin..row.range.end, row.data)).collect())
    }

    pub fn at(&self, address: u64) -> Option<&Expression<Reader>> {
        match self {
            Self::Fixed(expression) => Some(expression),
            Self::Moving(rows) => {
                rows.iter().find(|(code, _)| code.contains(&address)).map(|(_, found)| found)
            }
            Self::Constant(_) => None,
        }
    }
}

/// A constant of any form. Only the form for signed numbers carries a sign.
pub(super) fn integer(value: &AttributeValue<Reader>) -> Option<i128> {
    match *value {
        AttributeValue::Sdata(number) => Some(number.into()),
        AttributeValue::Data16(number) => Some(number as i128),
        _ => value.udata_value().map(i128::from),
    }
}
