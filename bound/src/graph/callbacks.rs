//! What a function whose code is not counted can call back: an import, or one in `[assume]`.
//!
//! The conservative answer is every function of the program whose address is taken. The standards
//! narrow that for the C and C++ libraries, and its own code does for a function of this file.

use super::build::{Builder, CallSite, Context, get_argument};
use super::escaping::is_runtime_function;
use super::{Assumed, Gap, Id, Kind};
use crate::frame::{Owner, Target, argument_positions};
use crate::image::Word;
use crate::libc::{self, Registry};
use crate::pointers::Registered;
use crate::settings::Callee;
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;

/// The nodes that an uncounted function leads to.
#[derive(Default)]
struct Targets<'a> {
    /// Those that it is known to call.
    known: BTreeSet<Kind<'a>>,
    possible: BTreeSet<Kind<'a>>,
}

struct CallbackSearch<'a, 'b> {
    /// The constants that the uncounted function is given.
    given: &'b Context,
    targets: Targets<'a>,
    /// The code, covered by its cost, that is yet to be read.
    pending: Vec<(Kind<'a>, Context)>,
}

impl<'a> CallbackSearch<'a, '_> {
    /// Notes a call to `kind`, whose address came from the constant `source`, if it was passed down.
    fn add_call(&mut self, kind: Kind<'a>, source: Option<u64>, context: Context) {
        if self.given.iter().any(|&(_, constant)| Some(constant) == source) {
            self.targets.known.insert(kind);
        } else {
            self.pending.push((kind, context));
        }
    }
}

impl<'a> Builder<'a> {
    pub(super) fn fill_sealed(&mut self, id: Id, callee: Callee<'a>, context: &Context) {
        let node = &mut self.nodes[id];
        node.bytes = self.image.word;
        match self.rules.assume.get(&callee) {
            Some(&(key, bytes)) => {
                node.bytes = node.bytes.max(bytes);
                node.assumptions.push(Assumed::Cost { key, bytes });
                if matches!(callee, Callee::Import(symbol) if self.image.is_lazily_bound(symbol)) {
                    node.assumptions.push(Assumed::CostIncludesResolver);
                }
            }
            None if callee == Callee::Import(libc::LAZY_RESOLVER) => {
                node.gaps.push((0, Gap::LazyResolver))
            }
            None => node.gaps.push((0, Gap::Import)),
        }
        let call = CallSite { from: id, bytes: node.bytes, site: None, is_guessed: true };
        if let Some(listed) = self.rules.calls.get(&callee) {
            return self.link_listed(call, std::slice::from_ref(listed));
        }
        let assumed = self.rules.assume.get(&callee).copied();
        if let (Some((key, 0)), Callee::Function(start)) = (assumed, callee)
            && !context.iter().any(|&(_, address)| self.image.is_code(address))
            && self.frames.summary(start).exit.is_none()
        {
            return self.nodes[id].assumptions.push(Assumed::LeftOut { key });
        }
        let targets = self.find_callbacks(callee, context);
        for &kind in &targets.known {
            self.link(CallSite { is_guessed: false, ..call }, kind, Context::new());
        }
        for &kind in targets.possible.difference(&targets.known) {
            self.link(call, kind, Context::new());
        }
        self.nodes[id].assumptions.extend(assumed.map(|_| Assumed::Callbacks));
    }

    /// Follows the calls from `callee` that its cost covers, and collects all the others.
    fn find_callbacks(&mut self, callee: Callee<'a>, given: &Context) -> Targets<'a> {
        let mut search = CallbackSearch { given, targets: Targets::default(), pending: Vec::new() };
        search.pending.push((Kind::Callee(callee), given.clone()));
        let mut seen = FxHashSet::default();
        while let Some((kind, context)) = search.pending.pop() {
            if !seen.insert((kind, context.clone())) {
                continue;
            }
            match kind {
                Kind::Callee(callee)
                    if let Some(callbacks) = self.get_standard_callbacks(callee) =>
                {
                    self.add_standard_callbacks(&mut search, callbacks, &context);
                }
                Kind::Callee(Callee::Function(start)) if !self.image.is_overridable(start) => {
                    self.add_calls_of_function(&mut search, start, &context);
                }
                // The resolver picks among variants of one function, such as `memcpy`.
                Kind::Ifunc(resolver) => {
                    let summary = self.frames.summary(resolver);
                    let variants =
                        summary.results.iter().map(|&start| Kind::Callee(Callee::Function(start)));
                    search.pending.extend(variants.map(|variant| (variant, Context::new())));
                    search
                        .targets
                        .possible
                        .extend(summary.has_other_results.then_some(Kind::Callbacks));
                }
                _ => {
                    let passed =
                        context.iter().filter_map(|&(_, address)| self.find_function(address));
                    search.targets.possible.extend(passed.chain([Kind::Callbacks]));
                }
            }
        }
        search.targets
    }

    fn add_calls_of_function(
        &mut self,
        search: &mut CallbackSearch<'a, '_>,
        start: u64,
        context: &Context,
    ) {
        let summary = self.frames.summary(start);
        if !summary.troubles.is_empty() {
            search.targets.possible.insert(Kind::Callbacks);
        }
        for (&(site, target), call) in &summary.calls {
            let Some(resolved) = self.resolve_in_context(target, context) else { continue };
            let source = match target {
                Target::Argument(argument)
                | Target::Field { owner: Owner::Argument(argument), .. } => {
                    get_argument(context, argument)
                }
                _ => None,
            };
            let possible = &mut search.targets.possible;
            match self.kind_of(resolved) {
                Some(kind @ (Kind::Callee(_) | Kind::Ifunc(_))) => {
                    let context = self.build_context(kind, call, context);
                    search.add_call(kind, source, context);
                }
                // A static C library's pointers also lead to its own code, which the cost covers.
                _ if resolved == Target::Unknown || self.image.has_static_libc() => {
                    _ = possible.insert(Kind::Callbacks)
                }
                Some(table) => _ = possible.insert(table),
                None => possible.extend(self.list_pointer_targets(start, site, resolved)),
            }
        }
    }

    /// `None` unless `callee` is a function of the C or C++ library whose callbacks are all known.
    pub(super) fn get_standard_callbacks(&self, callee: Callee) -> Option<libc::Callbacks> {
        match callee {
            Callee::Import(symbol) => libc::get_callbacks(symbol, self.image.is_from_libc(symbol)),
            Callee::Function(start) if self.image.has_static_libc() => {
                libc::get_callbacks(self.image.symbol(start), false)
            }
            Callee::Function(_) => None,
        }
    }

    fn add_standard_callbacks(
        &self,
        search: &mut CallbackSearch<'a, '_>,
        callbacks: libc::Callbacks,
        context: &Context,
    ) {
        for &index in callbacks.parameters {
            let passed = get_argument(context, argument_positions(self.image.word)[index]);
            match passed.and_then(|address| self.find_function(address)) {
                Some(kind) => search.add_call(kind, passed, Context::new()),
                None => _ = search.targets.possible.insert(Kind::Callbacks),
            }
        }
        search.targets.possible.extend(callbacks.registries.iter().copied().map(Kind::Registry));
    }

    fn find_function(&self, address: u64) -> Option<Kind<'a>> {
        self.kind_of(
            Target::of(Word::Number(address), self.image)
                .filter(|_| self.image.is_code(address))?,
        )
    }

    /// The members of `registry`, apart from those of the runtime libraries, whose costs cover them.
    pub fn get_registered(&mut self, registry: Registry) -> Registered {
        if !self.registries.contains_key(&registry) {
            let mut registered =
                Registered::find(self.image, self.mentions, &mut self.frames, registry);
            registered.functions.retain(|&start| !is_runtime_function(self.image, start));
            self.registries.insert(registry, registered);
        }
        self.registries[&registry].clone()
    }

    /// Links `id` to the members of `registries`.
    pub(super) fn fill_registries(&mut self, id: Id, registries: &[Registry]) {
        for &registry in registries {
            let Registered { functions, is_open } = self.get_registered(registry);
            let kinds = functions.into_iter().map(|start| Kind::Callee(Callee::Function(start)));
            for kind in kinds.chain(is_open.then_some(Kind::Callbacks)) {
                self.link(CallSite::from_group(id), kind, Context::new());
            }
        }
    }
}
