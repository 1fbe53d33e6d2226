//! From a linker's names to a programmer's.

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};
use std::fmt;

/// cpp_demangle's default limit rejects templates that are nested about 20 deep.
const MAX_RECURSION_DEPTH: u32 = 1024;
/// Back-references let a short symbol expand to a name of exponential length.
const MAX_NAME_BYTES: usize = 64 << 10;

/// A function's qualified name, without parameters, hash, or the suffix of a compiler's clone.
pub fn demangle(symbol: &str) -> String {
    // Rust's older scheme is valid C++ too, but always ends in a hash.
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        let (full, short) = (rust.to_string(), format!("{rust:#}"));
        if symbol.starts_with("_R") || full != short {
            return short;
        }
    }
    if symbol.starts_with("__x86.get_pc_thunk.") {
        return symbol.to_owned();
    }
    if let Some((coroutine, part)) = split_coroutine_part(symbol) {
        return format!("{} [{part}]", demangle(coroutine));
    }
    // gcc names a file's static initializer after the file's first symbol.
    for prefix in ["_GLOBAL__sub_I_", "_GLOBAL__sub_D_"] {
        if let Some(first_symbol) = symbol.strip_prefix(prefix).filter(|rest| is_mangled(rest)) {
            return format!("{prefix}{}", demangle(first_symbol));
        }
    }
    // As in `walk.constprop.0`, `walk.cold` and `memcpy@GLIBC_2.14`.
    let name = symbol.split(['.', '@']).next().filter(|name| !name.is_empty()).unwrap_or(symbol);
    demangle_cpp(name).unwrap_or_else(|| name.to_owned())
}

pub(crate) fn is_mangled(symbol: &str) -> bool {
    symbol.starts_with("_Z") || symbol.starts_with("_R")
}

/// gcc splits a coroutine into `actor` and `destroy`, whose parameter has a type named
/// `<symbol of the coroutine>.Frame`. Returns that symbol and the part's name.
pub(crate) fn split_coroutine_part(symbol: &str) -> Option<(&str, &str)> {
    const TYPE_SUFFIX: &str = ".Frame";
    let (head, suffixes) = symbol.split_once(".Frame.")?;
    // A mangled identifier is preceded by its length.
    let start = (0..head.len()).rev().find(|&start| {
        let length = head.len() - start + TYPE_SUFFIX.len();
        head.get(..start).is_some_and(|before| before.ends_with(&length.to_string()))
            && is_mangled(&head[start..])
    })?;
    Some((&head[start..], suffixes.split('.').next()?))
}

fn demangle_cpp(symbol: &str) -> Option<String> {
    // Without the prefix, `f` and `i` would read as the types `float` and `int`.
    if !is_mangled(symbol) {
        return None;
    }
    // The name precedes the signature, so it survives a signature that cannot be parsed.
    let options = ParseOptions::default().recursion_limit(MAX_RECURSION_DEPTH);
    let (parsed, _unparsed) = Symbol::with_tail_and_options(symbol, &options).ok()?;
    let options =
        DemangleOptions::new().no_params().no_return_type().recursion_limit(MAX_RECURSION_DEPTH);
    let mut name = BoundedName::default();
    match parsed.structured_demangle(&mut name, &options) {
        Ok(()) => Some(name.0),
        Err(fmt::Error) if name.0.len() > MAX_NAME_BYTES => Some(name.0 + "…"),
        Err(fmt::Error) => None,
    }
}

/// A writer that fails once it holds more than [`MAX_NAME_BYTES`].
#[derive(Default)]
struct BoundedName(String);

impl fmt::Write for BoundedName {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_are_as_the_source_spells_them() {
        for (symbol, name) in [
            ("f", "f"),
            ("walk.constprop.0.isra.0", "walk"),
            ("_ZN6layout3Box7measureEi", "layout::Box::measure"),
            ("_ZN6layoutL10text_widthEPKc.cold", "layout::text_width"),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            ("_ZN4list4main17h0123456789abcdefE", "list::main"),
            ("_ZN4list4main17h0123456789abcdefE.llvm.123", "list::main"),
            ("_RNvCs1234_4list4main", "list::main"),
            ("_Z5countPZ5countiE15_Z5counti.Frame.actor", "count [actor]"),
            ("_Z5countPZ5countiE15_Z5counti.Frame.actor.cold", "count [actor]"),
            (
                "_ZN2ns2tgEPZNS_2tgIiEE1TT_E23_ZN2ns2tgIiEE1TT_.Frame.destroy",
                "ns::tg<int> [destroy]",
            ),
            ("_GLOBAL__sub_I__ZN3Row4fillEv", "_GLOBAL__sub_I_Row::fill"),
            (
                "_ZSt4swapIiENSt9enable_ifIXsrSt6__and_IJSt6__not_ISt15__is_tuple_likeIT_EE\
                 St21is_move_constructibleIS4_ESt18is_move_assignableIS4_EEE5valueEvE4typeERS4_SE_",
                "std::swap<int>",
            ),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }

    #[test]
    fn nesting_is_demangled_up_to_a_limit_that_fits_the_stack() {
        let mangle = |depth| format!("_Z1fI{}i{}Evv", "1WI".repeat(depth), "E".repeat(depth));
        let expected = format!("f<{}int>{}", "W<".repeat(100), " >".repeat(100));
        assert_eq!(demangle(&mangle(100)), expected);
        assert!(["f", &mangle(100_000)].contains(&&*demangle(&mangle(100_000))));
    }

    #[test]
    fn a_name_of_exponential_length_is_truncated() {
        // Each `P<T, T>` refers twice to the previous type, which is substitution `index`.
        let digits = "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars();
        let pairs: String = digits.map(|index| format!("S0_IS{index}_S{index}_E")).collect();
        let name = demangle(&format!("_Z1fI1PIiiE{pairs}Evv"));
        assert!(name.starts_with("f<P<int, int>, P<P<int, int>, P<int, int> >"));
        assert!(name.ends_with('…') && name.len() < 70_000);
    }
}
