//! Values, written as in C.

use super::{Field, FrameView, Shape, Type};
use crate::Binary;
use rustc_apfloat::Float;
use rustc_apfloat::ieee::{Quad, X87DoubleExtended};
use std::fmt::Write;
use std::ops::Range;

/// The most characters that are read through a pointer.
const MAX_POINTED_TEXT: u64 = 40;

/// Writes values.
pub struct Values<'a> {
    /// Names the functions that pointers point to.
    pub binary: &'a Binary,
    /// Holds the text that pointers point to.
    pub frame: &'a dyn FrameView,
    /// A value that has grown this long ends in "…".
    pub most_characters: usize,
}

/// Gives the bytes at some offsets of a value.
type Source<'a> = &'a dyn Fn(Range<u64>) -> Option<Vec<u8>>;

struct Writer<'a> {
    values: &'a Values<'a>,
    source: Source<'a>,
    missing: &'a str,
    text: String,
}

impl Values<'_> {
    /// The value of this type at `address`.
    pub fn at(&self, address: u64, of_type: &Type) -> String {
        let read = |at: Range<u64>| {
            self.frame.read(address.checked_add(at.start)?..address.checked_add(at.end)?)
        };
        self.format(of_type, &read, "<unknown>")
    }

    pub(super) fn format(&self, of_type: &Type, source: Source, missing: &str) -> String {
        let mut writer = Writer { values: self, source, missing, text: String::new() };
        writer.value(of_type, 0);
        writer.text
    }

    /// What a pointer points to, if that can be told: text, or a function.
    fn target(&self, address: u64, to_text: bool) -> Option<String> {
        if !to_text {
            let function = self.binary.function_at(address)?;
            return (function.addresses.start == address).then(|| format!("<{}>", function.name()));
        }
        let byte = |at: u64| Some(self.frame.read(at..at.checked_add(1)?)?[0]);
        byte(address)?;
        let bytes = (address..=address + MAX_POINTED_TEXT).map_while(byte);
        let text: Vec<_> = bytes.take_while(|&byte| byte != 0).collect();
        let shown = text.len().min(MAX_POINTED_TEXT as usize);
        Some(quoted(&text[..shown]) + if shown < text.len() { "…" } else { "" })
    }
}

impl Writer<'_> {
    fn bytes(&self, offset: u64, length: u64) -> Option<Vec<u8>> {
        (self.source)(offset..offset.checked_add(length)?)
    }

    fn value(&mut self, of_type: &Type, offset: u64) {
        let written = match &of_type.shape {
            Shape::Array { element, length } => self.array(element, *length, offset),
            Shape::Struct(_) if of_type.name == "&str" => self.slice_of_text(of_type, offset),
            Shape::Struct(fields) | Shape::Union(fields) => {
                self.list(fields, |writer, field| writer.field(field, offset));
                Some(())
            }
            Shape::Wrapper(member) => return self.value(&member.of_type, offset),
            Shape::Choice { tag, cases } => self.choice(tag.as_ref(), cases, offset),
            _ => {
                let length = if matches!(of_type.shape, Shape::Extended) { 10 } else { 16 };
                let bytes = self.bytes(offset, of_type.bytes.min(length));
                bytes.map(|bytes| {
                    self.scalar(of_type, little_endian(&bytes), bytes.len() as u64 * 8)
                })
            }
        };
        if written.is_none() {
            self.text += self.missing;
        }
    }

    fn list<T>(&mut self, items: impl IntoIterator<Item = T>, write: impl Fn(&mut Self, T)) {
        self.text.push('{');
        for (index, item) in items.into_iter().enumerate() {
            self.text += if index == 0 { "" } else { ", " };
            if self.text.len() >= self.values.most_characters {
                self.text.push('…');
                break;
            }
            write(self, item);
        }
        self.text.push('}');
    }

    fn array(&mut self, element: &Type, length: u64, offset: u64) -> Option<()> {
        if !matches!(element.shape, Shape::Character { .. }) {
            let at = |index: u64| offset.saturating_add(index.saturating_mul(element.bytes));
            self.list(0..length, |writer, index| writer.value(element, at(index)));
            return Some(());
        }
        let shown = length.min(self.values.most_characters as u64);
        let bytes = self.bytes(offset, shown)?;
        let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        self.text += &quoted(&bytes[..used]);
        self.text.extend((shown < length).then_some('…'));
        Some(())
    }

    /// Rust's `&str`: a pointer, and then a length.
    fn slice_of_text(&mut self, of_type: &Type, offset: u64) -> Option<()> {
        let word = |at| Some(little_endian(&self.bytes(at, of_type.bytes / 2)?) as u64);
        let (start, length) = (word(offset)?, word(offset + of_type.bytes / 2)?);
        let shown = length.min(MAX_POINTED_TEXT);
        self.text += &quoted(&self.values.frame.read(start..start.checked_add(shown)?)?);
        self.text.extend((shown < length).then_some('…'));
        Some(())
    }

    fn field(&mut self, field: &Field, offset: u64) {
        // Rust numbers the fields of a tuple `__0`, `__1` and so on.
        let is_numbered = field.name.strip_prefix("__").is_some_and(|n| n.parse::<u32>().is_ok());
        if !field.name.is_empty() && !is_numbered {
            self.text.extend([&field.name, " = "]);
        }
        let offset = offset.saturating_add(field.offset);
        let Some(bits) = &field.bits else { return self.value(&field.of_type, offset) };
        match self.bytes(offset, bits.end.div_ceil(8)) {
            Some(bytes) => {
                let number = little_endian(&bytes) >> bits.start;
                self.scalar(&field.of_type, number, bits.end - bits.start);
            }
            None => self.text += self.missing,
        }
    }

    fn choice(
        &mut self,
        tag: Option<&Field>,
        cases: &[(Option<u64>, Field)],
        at: u64,
    ) -> Option<()> {
        let number = match tag {
            Some(tag) => Some(self.bytes(at.checked_add(tag.offset)?, tag.of_type.bytes.min(8))?),
            None => None,
        };
        let number = number.map(|bytes| little_endian(&bytes) as u64);
        let case = |wanted| cases.iter().find(|(number, _)| *number == wanted);
        let (_, case) = case(number).or(case(None))?;
        self.text += &case.name;
        if !matches!(&case.of_type.shape, Shape::Struct(fields) if fields.is_empty()) {
            self.value(&case.of_type, at.checked_add(case.offset)?);
        }
        Some(())
    }

    /// The value in the low `bits` bits of `raw`.
    fn scalar(&mut self, of_type: &Type, raw: u128, bits: u64) {
        let unused = 128 - bits.clamp(1, 128);
        let (unsigned, signed) = (raw << unused >> unused, (raw << unused) as i128 >> unused);
        let integer = |is_signed| if is_signed { signed.to_string() } else { unsigned.to_string() };
        self.text += &match &of_type.shape {
            &Shape::Integer { signed } => integer(signed),
            &Shape::Character { signed } => {
                format!("{} '{}'", integer(signed), [unsigned as u8].escape_ascii())
            }
            Shape::Boolean if unsigned < 2 => (unsigned == 1).to_string(),
            Shape::Boolean => integer(false),
            Shape::Float if bits == 32 => format!("{:?}", f32::from_bits(raw as u32)),
            Shape::Float if bits == 64 => format!("{:?}", f64::from_bits(raw as u64)),
            Shape::Float => Quad::from_bits(raw).to_string(),
            Shape::Extended => X87DoubleExtended::from_bits(raw).to_string(),
            &Shape::Pointer { to_text } => match self.values.target(raw as u64, to_text) {
                Some(target) => format!("{raw:#x} {target}"),
                None => format!("{raw:#x}"),
            },
            Shape::Enumeration { signed, names } => {
                let same = |(value, _): &&(i128, _)| (*value as u128) << unused == raw << unused;
                names.iter().find(same).map_or_else(|| integer(*signed), |(_, name)| name.clone())
            }
            _ if of_type.bytes == 0 => "{}".to_owned(),
            _ if of_type.bytes > 16 => "{…}".to_owned(),
            _ => format!("{raw:#x}"),
        };
    }
}

/// `bytes` between double quotes. What is not printable text is escaped.
pub fn quoted(bytes: &[u8]) -> String {
    let mut text = String::from('"');
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\0' => text += "\\0",
                '\'' => text.push(character),
                '\x01'..='\x7f' => text.extend((character as u8).escape_ascii().map(char::from)),
                _ => text.extend(character.escape_debug()),
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text + "\""
}

/// The number in the first 16 of `bytes`, lowest byte first.
pub fn little_endian(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u128::from(byte))
}
