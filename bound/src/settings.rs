//! What the user knows and the code does not show, and the functions that its names stand for.

use crate::Error;
use crate::image::Image;
use crate::libc;
use stackmon_binary::{demangle, is_cold_part};
use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// Facts that the analysis takes on trust. Each key is a function's name, its address, or a pattern
/// in which `*` stands for anything.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// How many calls of a function can be live at once. The functions of one key share the count.
    pub recursion: BTreeMap<String, u64>,
    /// All that the calls through pointers in the function's source can reach. The key may be one call's address.
    pub calls: BTreeMap<String, Vec<String>>,
    /// The most bytes that one call of the function takes with `alloca` or variable-length arrays.
    pub alloca: BTreeMap<String, u64>,
    /// The most bytes that a call of the function takes, with all that it calls.
    pub assume: BTreeMap<String, u64>,
}

/// Where a stack starts, and what else can land on it.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// A name or an address.
    pub function: String,
    /// Levels of interrupt handlers. One of each level can be running at the same time.
    /// `None` if the user has not said, which leaves an entry that lets them in without a bound.
    pub interrupts: Option<Vec<Vec<String>>>,
    /// Whether the CPU or a signal enters it, so that the stack starts with an interrupt frame.
    /// `None` leaves it to the analysis.
    pub is_handler: Option<bool>,
    /// Whether a thread starts at it, so that the C library takes some of the stack. `None` leaves it
    /// to the analysis.
    pub is_thread: Option<bool>,
    /// Whether, if it is `main`, the constructors and exit handlers that share its stack get a bound too.
    pub includes_start_and_exit: bool,
    /// What lies between an interrupted function and a handler, if not the frame of the CPU or Linux.
    pub interrupt_frame_bytes: Option<u64>,
}

impl Entry {
    /// The function that starts at `address`, alone on its stack.
    pub fn at(address: u64) -> Self {
        let function = format!("{address:#x}");
        Self { function, is_handler: Some(false), is_thread: Some(false), ..Self::default() }
    }
}

/// Something that can be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Callee<'a> {
    Function(u64),
    Import(&'a str),
}

/// A setting, with its key.
pub(crate) type Keyed<'a, T> = (&'a str, T);

/// [`Settings`] by function.
#[derive(Default)]
pub(crate) struct Rules<'a> {
    recursion: HashMap<Callee<'a>, Keyed<'a, u64>>,
    /// That of `*`, which also covers functions without a name.
    recursion_of_rest: Option<u64>,
    pub calls: HashMap<Callee<'a>, Keyed<'a, Vec<Callee<'a>>>>,
    alloca: HashMap<Callee<'a>, Keyed<'a, u64>>,
    /// The same two tables for inlined functions, the most exact key first.
    inlined_calls: Vec<(SourceKey<'a>, Vec<Callee<'a>>)>,
    inlined_alloca: Vec<(SourceKey<'a>, u64)>,
    pub assume: HashMap<Callee<'a>, Keyed<'a, u64>>,
}

/// A key, as it applies to the name of a function in the source.
struct SourceKey<'a> {
    key: &'a str,
    /// Whether it may be the end of a qualified name, since no symbol has it as its whole name.
    may_be_suffix: bool,
}

impl SourceKey<'_> {
    fn matches(&self, name: &str) -> bool {
        self.key == name
            || self.key.contains('*') && matches_pattern(self.key, name)
            || self.may_be_suffix
                && name.strip_suffix(self.key).is_some_and(|scope| scope.ends_with("::"))
            || self.key.starts_with('_') && demangle(self.key) == name
    }
}

impl Callee<'_> {
    pub fn name(self, image: &Image) -> String {
        match self {
            Self::Function(start) => image.name(start),
            Self::Import(symbol) => demangle(symbol),
        }
    }
}

impl<'a> Rules<'a> {
    pub fn new(settings: &'a Settings, names: &Names<'a>) -> Result<Self, Error> {
        let targets = |list: &Vec<String>| {
            let found = list.iter().map(|name| names.callees(name, "calls"));
            Ok(found.collect::<Result<Vec<_>, _>>()?.concat())
        };
        Ok(Self {
            recursion: names.table("recursion", &settings.recursion, |&depth| Ok(depth.max(1)))?,
            recursion_of_rest: settings.recursion.get("*").map(|&depth| depth.max(1)),
            calls: names.table("calls", &settings.calls, targets)?,
            alloca: names.table("alloca", &settings.alloca, |&bytes| Ok(bytes))?,
            inlined_calls: names.list_source_keys(&settings.calls, targets)?,
            inlined_alloca: names.list_source_keys(&settings.alloca, |&bytes| Ok(bytes))?,
            assume: names.table("assume", &settings.assume, |&bytes| Ok(bytes))?,
        })
    }

    /// The entries of `[calls]` that cover the instruction at `site` of the function at `start`.
    pub fn find_calls(
        &self,
        image: &Image,
        start: u64,
        site: u64,
    ) -> Vec<Keyed<'a, Vec<Callee<'a>>>> {
        let by_address =
            self.calls.get(&Callee::Function(site)).filter(|(key, _)| key.starts_with("0x"));
        if by_address.is_some() || self.inlined_calls.is_empty() {
            return Vec::from_iter(by_address.cloned());
        }
        let find_by_name = |name: &str| {
            let (key, targets) = self.inlined_calls.iter().find(|(key, _)| key.matches(name))?;
            Some((key.key, targets.clone()))
        };
        let own = self.calls.get(&Callee::Function(start));
        if own.is_some_and(|(key, _)| key.starts_with("0x")) {
            return Vec::from_iter(own.cloned());
        }
        if let Some(name) = image.find_inlined_function(site) {
            return Vec::from_iter(find_by_name(&name));
        }
        match &list_merged_functions(image, start)[..] {
            [] | [_] => Vec::from_iter(own.cloned()),
            // They share the instruction but not its targets, so each of them needs an entry.
            names => names
                .iter()
                .map(|name| find_by_name(name))
                .collect::<Option<_>>()
                .unwrap_or_default(),
        }
    }

    /// The names that `[calls]` must have to cover the instruction at `site`, and does not.
    pub fn list_missing_call_keys(&self, image: &Image, start: u64, site: u64) -> Vec<String> {
        let mut names = match image.find_inlined_function(site) {
            Some(name) => vec![name],
            None => list_merged_functions(image, start),
        };
        names.retain(|name| !self.inlined_calls.iter().any(|(key, _)| key.matches(name)));
        names
    }

    /// The entry of `[alloca]` that covers the instruction at `site` of the function at `start`.
    pub fn find_alloca(&self, image: &Image, start: u64, site: u64) -> Option<Keyed<'a, u64>> {
        let own = self.alloca.get(&Callee::Function(start)).copied();
        match image.find_inlined_function(site) {
            Some(name) if !own.is_some_and(|(key, _)| key.starts_with("0x")) => {
                let (key, bytes) =
                    self.inlined_alloca.iter().find(|(key, _)| key.matches(&name))?;
                Some((key.key, *bytes))
            }
            _ => own,
        }
    }

    /// Rules with nothing but the depths of imports, each under its own name.
    #[cfg(test)]
    pub fn with_depths(depths: &[Keyed<'a, u64>]) -> Self {
        let recursion = depths.iter().map(|&rule| (Callee::Import(rule.0), rule)).collect();
        Self { recursion, ..Self::default() }
    }

    pub fn depth(&self, callee: Callee<'a>) -> Option<Keyed<'a, u64>> {
        self.recursion.get(&callee).copied().or(self.recursion_of_rest.map(|depth| ("*", depth)))
    }
}

/// Looks up what the user calls things.
pub(crate) struct Names<'a> {
    image: &'a Image<'a>,
    all: OnceCell<Vec<(String, Callee<'a>)>>,
    inlined: OnceCell<BTreeSet<String>>,
}

impl<'a> Names<'a> {
    pub fn new(image: &'a Image<'a>) -> Self {
        Self { image, all: OnceCell::new(), inlined: OnceCell::new() }
    }

    /// The starts of the functions that an entry or a handler can mean.
    pub fn functions(&self, name: &str, place: &'static str) -> Result<Vec<u64>, Error> {
        let mut starts = self.by_symbol(name);
        if starts.is_empty() {
            let callees = self.callees(name, place)?.into_iter();
            starts.extend(callees.filter_map(|callee| match callee {
                Callee::Function(start) => Some(start),
                Callee::Import(_) => None,
            }));
        }
        if starts.is_empty() { Err(Error::Imported(name.to_owned())) } else { Ok(starts) }
    }

    /// All that `name` can mean, a compiler's clones included.
    fn callees(&self, name: &str, place: &'static str) -> Result<Vec<Callee<'a>>, Error> {
        let named = |accepts: &dyn Fn(&str) -> bool| -> BTreeSet<_> {
            self.all().iter().filter(|(name, _)| accepts(name)).map(|&(_, callee)| callee).collect()
        };
        let mut found = named(&|other| other == name);
        found.extend(self.image.imports().filter(|&symbol| symbol == name).map(Callee::Import));
        if found.is_empty() && name.contains('*') {
            found = named(&|other| matches_pattern(name, other));
        } else if found.is_empty() {
            found.extend(self.by_symbol(name).into_iter().map(Callee::Function));
        }
        if found.is_empty() && name != "*" {
            let is_similar = |other: &&String| other.to_lowercase().contains(&name.to_lowercase());
            let similar = self.all().iter().map(|(name, _)| name).filter(is_similar);
            let similar = similar.min_by_key(|name| name.len()).cloned();
            return Err(Error::NoFunction { name: name.to_owned(), place, similar });
        }
        Ok(found.into_iter().collect())
    }

    fn by_symbol(&self, name: &str) -> Vec<u64> {
        let address =
            name.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        match address {
            Some(address) => Vec::from_iter(self.image.is_code(address).then_some(address)),
            None => {
                let binary = self.image.binary;
                let named = binary.functions_named(name).into_iter();
                let all = named.flat_map(|function| binary.with_clones(function));
                BTreeSet::from_iter(all.map(|one| one.addresses.start)).into_iter().collect()
            }
        }
    }

    fn all(&self) -> &[(String, Callee<'a>)] {
        self.all.get_or_init(|| {
            let functions =
                self.image.binary.functions().iter().filter(|one| !is_cold_part(&one.symbol));
            let functions =
                functions.map(|one| (one.name(), Callee::Function(one.addresses.start)));
            let resolver = self.image.has_lazy_self_calls.then_some(libc::LAZY_RESOLVER);
            let imports: BTreeSet<_> =
                self.image.imports().chain(resolver).map(Callee::Import).collect();
            functions
                .chain(imports.into_iter().map(|import| (import.name(self.image), import)))
                .collect()
        })
    }

    fn table<Given, Rule: Clone>(
        &self,
        place: &'static str,
        given: &'a BTreeMap<String, Given>,
        rule: impl Fn(&Given) -> Result<Rule, Error>,
    ) -> Result<HashMap<Callee<'a>, Keyed<'a, Rule>>, Error> {
        let mut table = HashMap::new();
        for (key, value) in sort_by_exactness(given).into_iter().rev() {
            let rule = (key, rule(value)?);
            let callees = match self.callees(key, place) {
                // At another optimization level, the function has code of its own.
                Err(_) if self.is_inlined(key) => Vec::new(),
                callees => callees?,
            };
            table.extend(callees.into_iter().map(|callee| (callee, rule.clone())));
        }
        Ok(table)
    }

    fn is_inlined(&self, key: &str) -> bool {
        let names = self.inlined.get_or_init(|| self.image.binary.list_inlined_functions());
        names.iter().any(|name| SourceKey { key, may_be_suffix: true }.matches(name))
    }

    fn list_source_keys<Given, Rule>(
        &self,
        given: &'a BTreeMap<String, Given>,
        rule: impl Fn(&Given) -> Result<Rule, Error>,
    ) -> Result<Vec<(SourceKey<'a>, Rule)>, Error> {
        let describe = |(key, value)| {
            let may_be_suffix = self.all().iter().all(|(name, _)| name != key);
            Ok((SourceKey { key, may_be_suffix }, rule(value)?))
        };
        sort_by_exactness(given).into_iter().map(describe).collect()
    }
}

/// The entries of `table`, the most exact key first.
fn sort_by_exactness<Given>(table: &BTreeMap<String, Given>) -> Vec<(&str, &Given)> {
    let mut entries = Vec::from_iter(table.iter().map(|(key, value)| (&key[..], value)));
    entries.sort_by_key(|(key, _)| (!key.contains('*'), key.len()));
    entries.reverse();
    entries
}

/// The names of the functions that share the code at `start`. Aliases that only differ in their
/// leading underscores, as a C library's do, count as one.
pub(crate) fn list_merged_functions(image: &Image, start: u64) -> Vec<String> {
    let own = image.name(start);
    let is_alias = |name: &String| {
        name.starts_with('_')
            && (image.has_libc() || own.trim_start_matches('_') == name.trim_start_matches('_'))
    };
    let others =
        image.list_aliases(start).map(demangle).filter(|name| *name != own && !is_alias(name));
    let others = BTreeSet::from_iter(others);
    [own].into_iter().chain(others).collect()
}

pub(crate) fn matches_pattern(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let rest = name.strip_prefix(parts.next().unwrap_or_default());
    let rest = rest.and_then(|rest| rest.strip_suffix(parts.next_back().unwrap_or_default()));
    rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}
