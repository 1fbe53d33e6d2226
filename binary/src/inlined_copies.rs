//! Where a function runs without being called, because the compiler inlined it.

use crate::entries::Entry;
use crate::{Binary, Function};

impl Binary {
    /// The first address of each range of code in which `function` is inlined into another
    /// function. `None` if `function` has no debug information to tell.
    pub fn find_inlined_copies(&self, function: &Function) -> Option<Vec<u64>> {
        let identifier = get_identifier(&self.function_entry(function.addresses.start)?)?;
        let hosts = self.functions().iter().filter(|host| host.original() != function.original());
        let mut scopes: Vec<_> =
            hosts.filter_map(|host| self.function_entry(host.addresses.start)).collect();
        let mut addresses = Vec::new();
        while let Some(scope) = scopes.pop() {
            for child in scope.children() {
                let is_inlined_call = child.tag() == gimli::DW_TAG_inlined_subroutine;
                if is_inlined_call && get_identifier(&child).as_ref() == Some(&identifier) {
                    let ranges = child.ranges().into_iter().filter(|range| !range.is_empty());
                    addresses.extend(ranges.map(|it| it.start.wrapping_add(self.load_offset())));
                } else if is_inlined_call || child.tag() == gimli::DW_TAG_lexical_block {
                    scopes.push(child);
                }
            }
        }
        Some(addresses)
    }
}

/// What identifies a function across compilation units, and tells overloads apart.
fn get_identifier(entry: &Entry) -> Option<String> {
    entry.text(gimli::DW_AT_linkage_name).or_else(|| entry.name())
}
