//! Types as C spells them.

use crate::entries::Entry;

/// The name of `entry`'s type around `inner`, the declarator so far. `lengths` gives an array's.
pub(super) fn spell(
    entry: Option<&Entry>,
    inner: String,
    lengths: &mut dyn FnMut(&Entry) -> Vec<Option<u64>>,
) -> String {
    /// Only a damaged file has a declarator that never ends.
    const MAX_LENGTH: usize = 200;
    let named = |name: &str| format!("{name} {inner}").trim_end().to_owned();
    let Some(entry) = entry.filter(|_| inner.len() < MAX_LENGTH) else { return named("void") };
    let keyword = match entry.tag() {
        gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => "struct",
        gimli::DW_TAG_union_type => "union",
        gimli::DW_TAG_enumeration_type => "enum",
        gimli::DW_TAG_const_type => "const",
        gimli::DW_TAG_volatile_type => "volatile",
        gimli::DW_TAG_restrict_type => "restrict",
        gimli::DW_TAG_atomic_type => "_Atomic",
        _ => "",
    };
    match entry.name() {
        Some(name) if !keyword.is_empty() && is_c(entry) => {
            return named(&format!("{keyword} {name}"));
        }
        Some(name) => return named(&name),
        None => {}
    }
    let target = entry.type_entry();
    let bound = if inner.starts_with(['*', '&']) { format!("({inner})") } else { inner.clone() };
    let declarator = match entry.tag() {
        gimli::DW_TAG_pointer_type | gimli::DW_TAG_ptr_to_member_type => format!("*{inner}"),
        gimli::DW_TAG_reference_type => format!("&{inner}"),
        gimli::DW_TAG_rvalue_reference_type => format!("&&{inner}"),
        gimli::DW_TAG_array_type => {
            let each = lengths(entry).into_iter().map(|length| match length {
                Some(length) => format!("[{length}]"),
                None => "[]".to_owned(),
            });
            bound + &each.collect::<String>()
        }
        gimli::DW_TAG_subroutine_type => {
            format!("{bound}({})", if entry.children().is_empty() { "" } else { "…" })
        }
        _ if matches!(keyword, "struct" | "union" | "enum" | "") => {
            return named(format!("{keyword} {{…}}").trim_start());
        }
        _ if target.as_ref().is_some_and(|target| target.tag() == gimli::DW_TAG_pointer_type) => {
            format!(" {keyword} {inner}").trim_end().to_owned()
        }
        _ if target.as_ref().is_some_and(|target| target.tag() == entry.tag()) => return named(""),
        _ => return format!("{keyword} {}", spell(target.as_ref(), inner, lengths)),
    };
    spell(target.as_ref(), declarator, lengths)
}

/// Only C keeps `struct` in a type's name.
fn is_c(entry: &Entry) -> bool {
    matches!(
        get_language(entry),
        Some(
            gimli::DW_LANG_C
                | gimli::DW_LANG_C89
                | gimli::DW_LANG_C99
                | gimli::DW_LANG_C11
                | gimli::DW_LANG_C17
        )
    )
}

pub(super) fn is_cpp(entry: &Entry) -> bool {
    matches!(
        get_language(entry),
        Some(
            gimli::DW_LANG_C_plus_plus
                | gimli::DW_LANG_C_plus_plus_03
                | gimli::DW_LANG_C_plus_plus_11
                | gimli::DW_LANG_C_plus_plus_14
                | gimli::DW_LANG_C_plus_plus_17
                | gimli::DW_LANG_C_plus_plus_20
        )
    )
}

fn get_language(entry: &Entry) -> Option<gimli::DwLang> {
    let root = entry.unit.entry(entry.unit.header.root_offset()).ok()?;
    match root.attr_value(gimli::DW_AT_language)? {
        gimli::AttributeValue::Language(language) => Some(language),
        _ => None,
    }
}
