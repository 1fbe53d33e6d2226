//! Function names that fit in a table. JSON keeps them whole.

use crate::util::text::Plain;

const MAX_CHARS: usize = 60;
/// Beyond this length, even a name without type arguments and parameters is cut.
const MAX_UNCUT_CHARS: usize = 100;

/// `name`, safe to print. A long one loses the modules in its type arguments, then those arguments
/// and the parameters of an enclosing function, and at last its middle.
pub fn short_name(name: &str) -> String {
    let shorter = [
        without_inner_modules,
        |name: &str| nested_at_most(name, 1),
        |name: &str| nested_at_most(name, 0),
        elide_parameters,
        elide_middle,
    ];
    let mut name = name.to_owned();
    for shorten in shorter {
        if name.chars().count() > MAX_CHARS {
            name = shorten(&name);
        }
    }
    Plain(&name).to_string()
}

/// Each character, with the number of angle brackets around it and whether it opens one more.
fn with_depths(name: &str) -> impl Iterator<Item = (char, usize, bool)> {
    const BEFORE_SIGNS: [&str; 5] = ["-", "operator", "operator<", "operator>", "operator<="];
    let mut depth = 0_usize;
    name.char_indices().map(move |(at, c)| {
        // Those in `->`, `operator<<` and the like are no brackets.
        let is_bracket = |bracket| {
            c == bracket && !BEFORE_SIGNS.iter().any(|before| name[..at].ends_with(before))
        };
        depth = depth.saturating_sub(is_bracket('>').into());
        let around = depth;
        depth += usize::from(is_bracket('<'));
        (c, around, depth > around)
    })
}

fn without_inner_modules(name: &str) -> String {
    let mut short = String::new();
    for (c, depth, _) in with_depths(name) {
        short.push(c);
        if let Some(path) = short.strip_suffix("::").filter(|_| depth > 0) {
            let before = path.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_').len();
            if before < path.len() {
                short.truncate(before);
            }
        }
    }
    short
}

fn nested_at_most(name: &str, most: usize) -> String {
    // Rust's `<Type as Trait>::method` would be left with nothing.
    let most = most.max(name.starts_with('<').into());
    let kept = with_depths(name).filter(|&(_, depth, _)| depth <= most);
    kept.flat_map(|(c, depth, opens)| [Some(c), (opens && depth == most).then_some('…')])
        .flatten()
        .collect()
}

/// The name of a C++ lambda or local class includes the parameters of the function around it.
fn elide_parameters(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let (mut short, mut depth) = (String::new(), 0_usize);
    for character in name.chars() {
        depth = depth.saturating_sub((character == ')').into());
        if depth == 0 {
            short.push(character);
        } else if short.ends_with('(') {
            short.push('…');
        }
        depth += usize::from(character == '(');
    }
    short
}

fn elide_middle(name: &str) -> String {
    const KEPT_CHARS: usize = MAX_UNCUT_CHARS / 2 - 1;
    let characters: Vec<_> = name.chars().collect();
    if characters.len() <= MAX_UNCUT_CHARS {
        return name.to_owned();
    }
    let end = &characters[characters.len() - KEPT_CHARS..];
    characters[..KEPT_CHARS].iter().chain(&['…']).chain(end).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_names_lose_detail() {
        for (name, short) in [
            ("core::ptr::drop_in_place<list::Node>", "core::ptr::drop_in_place<list::Node>"),
            (
                "core::ptr::drop_in_place<core::option::Option<alloc::boxed::Box<list::Node>>>",
                "core::ptr::drop_in_place<Option<Box<Node>>>",
            ),
            (
                "std::_Rb_tree<int, std::pair<int const, int>, std::_Select1st<std::pair<int, int> > >::_M_erase",
                "std::_Rb_tree<int, pair<…>, _Select1st<…> >::_M_erase",
            ),
            (
                "std::operator<< <std::char_traits<char>, std::allocator<std::pair<int, int> > >",
                "std::operator<< <char_traits<…>, allocator<…> >",
            ),
            (
                "walk(std::vector<int, std::allocator<int> > const&, Visitor const&, unsigned long)::{lambda(int)#1}::operator()",
                "walk(…)::{lambda(…)#1}::operator()",
            ),
        ] {
            assert_eq!(short_name(name), short);
        }
        let short = short_name(&format!("outer::{}inner", "module::".repeat(100)));
        assert!(short.starts_with("outer::") && short.ends_with("::inner") && short.len() < 110);
    }
}
