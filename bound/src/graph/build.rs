//! Grows the graph from its entries.

use super::{Assumed, Edge, Gap, Id, Kind, Node};
use crate::frame::{
    Array, Call, Frames, Interruption, Owner, Passed, Summary, Target, Trouble, Usage,
    argument_bits, argument_positions,
};
use crate::image::{Image, Word};
use crate::libc::{self, Registry};
use crate::pointers::{Class, Mentions, Pointers, Registered, Trait, is_rust};
use crate::settings::{Callee, Keyed, Rules};
use rustc_hash::FxHashMap;
use stackmon_binary::Linked;
use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::rc::Rc;

/// The constants that a function is given, by argument.
pub(super) type Context = Vec<(u8, u64)>;

/// Past this many, a function's callers share one node, whose callbacks may be anything.
const MAX_CONTEXTS: u32 = 32;

/// Compilers round the size of each `alloca` up, by less than this.
const ALLOCA_SLACK_BYTES: u64 = 32;

pub(crate) type LazyPointers<'a> = LazyCell<Pointers<'a>, Box<dyn FnOnce() -> Pointers<'a> + 'a>>;

/// Where an edge starts.
#[derive(Clone, Copy)]
pub(super) struct CallSite {
    pub from: Id,
    /// What stays on the stack during the call.
    pub bytes: u64,
    pub site: Option<u64>,
    pub is_guessed: bool,
}

impl CallSite {
    /// From a node that stands for a group of functions, to one of them.
    pub fn from_group(from: Id) -> Self {
        Self { from, bytes: 0, site: None, is_guessed: false }
    }
}

pub(crate) struct Builder<'a> {
    pub(super) image: &'a Image<'a>,
    pub mentions: &'a Mentions<'a>,
    pub(super) rules: &'a Rules<'a>,
    /// The functions at which the entries start.
    pub roots: Vec<u64>,
    pub(super) escaping_functions: Option<Rc<BTreeSet<u64>>>,
    pub(super) registries: FxHashMap<Registry, Registered>,
    pub frames: Frames<'a>,
    pub pointers: LazyPointers<'a>,
    pub nodes: Vec<Node<'a>>,
    ids: FxHashMap<(Kind<'a>, Context), Id>,
    contexts: FxHashMap<u64, u32>,
    pending: Vec<(Id, Context)>,
}

impl<'a> Builder<'a> {
    pub fn new(image: &'a Image<'a>, mentions: &'a Mentions<'a>, rules: &'a Rules<'a>) -> Self {
        Self {
            image,
            mentions,
            rules,
            roots: Vec::new(),
            escaping_functions: None,
            registries: FxHashMap::default(),
            frames: Frames::new(image, mentions),
            pointers: LazyCell::new(Box::new(|| Pointers::find(image, mentions))),
            nodes: Vec::new(),
            ids: FxHashMap::default(),
            contexts: FxHashMap::default(),
            pending: Vec::new(),
        }
    }

    /// Adds the function at `start` and all that it can reach.
    pub fn add_root(&mut self, start: u64) -> Id {
        self.add_root_node(Kind::Callee(Callee::Function(start)))
    }

    /// Adds the program's constructors and exit handlers, unless it has none.
    pub fn add_start_and_exit(&mut self) -> Option<Id> {
        let root = self.add_root_node(Kind::StartAndExit);
        (!self.nodes[root].edges.is_empty()).then_some(root)
    }

    fn add_root_node(&mut self, kind: Kind<'a>) -> Id {
        let root = self.node(kind, Context::new());
        while let Some((id, context)) = self.pending.pop() {
            self.fill(id, &context);
        }
        root
    }

    /// The kind of node that a call to `target` leads to, if that is one place.
    pub fn kind_of(&self, target: Target) -> Option<Kind<'a>> {
        match target {
            Target::Function(start) => Some(Kind::Callee(Callee::Function(start))),
            Target::Array(array) => Some(Kind::Array(array)),
            Target::UncheckedArray { base, stride } => Some(Kind::UncheckedArray { base, stride }),
            Target::Linked(slot) => match self.image.relocation_at(slot)? {
                Linked::Import { symbol, .. } => Some(Kind::Callee(Callee::Import(symbol))),
                Linked::Resolved(resolver) => Some(Kind::Ifunc(resolver)),
                _ => None,
            },
            _ => None,
        }
    }

    fn node(&mut self, kind: Kind<'a>, context: Context) -> Id {
        let key = (kind, context);
        if let Some(&id) = self.ids.get(&key) {
            return id;
        }
        if let Kind::Callee(callee @ Callee::Function(start)) = kind
            && !key.1.is_empty()
            && !self.is_sealed(callee)
        {
            let count = self.contexts.entry(start).or_default();
            *count += 1;
            if *count > MAX_CONTEXTS {
                return self.node(kind, Context::new());
            }
        }
        let id = self.nodes.len();
        self.nodes.push(Node {
            kind,
            bytes: 0,
            edges: Vec::new(),
            gaps: Vec::new(),
            assumptions: Vec::new(),
        });
        self.pending.push((id, key.1.clone()));
        self.ids.insert(key, id);
        id
    }

    /// Whether its code is not looked at.
    pub(super) fn is_sealed(&self, callee: Callee) -> bool {
        matches!(callee, Callee::Import(_)) || self.rules.assume.contains_key(&callee)
    }

    pub(super) fn link(&mut self, call: CallSite, kind: Kind<'a>, context: Context) {
        let CallSite { from, bytes, site, is_guessed } = call;
        let to = self.node(kind, context);
        let is_guessed = is_guessed || !matches!(kind, Kind::Callee(_) | Kind::Array(_));
        self.nodes[from].edges.push(Edge { to, bytes, site, is_guessed });

        if let Kind::Callee(callee @ Callee::Function(start)) = kind
            && self.image.preemptible.contains_key(&start)
            && !self.is_sealed(callee)
        {
            match site {
                Some(site) if self.image.is_overridable(start) => {
                    self.nodes[from].gaps.push((site, Gap::Overridable(start)));
                }
                _ => self.nodes[from].assumptions.push(Assumed::NotPreempted),
            }
        }
    }

    fn fill(&mut self, id: Id, context: &Context) {
        match self.nodes[id].kind {
            Kind::Callee(callee @ Callee::Function(start)) if !self.is_sealed(callee) => {
                self.fill_function(id, start, context);
            }
            Kind::Callee(callee) => self.fill_sealed(id, callee, context),
            Kind::Class(class) => {
                let mut members = Vec::from_iter(self.pointers.members(class));
                members.extend(self.renamed_formatters(class));
                self.link_all(id, members);
            }
            Kind::Array(Array { first, stride, length }) => {
                let image = self.image;
                let slots =
                    (0..length.into()).map(|n: u64| first.wrapping_add(n * u64::from(stride)));
                let words = BTreeSet::from_iter(slots.map(|slot| image.initial(slot, image.word)));
                // What is no function is a null, or a field of another kind.
                let is_function = |word: &Word| word.number().is_none_or(|to| image.is_code(to));
                let functions = words.into_iter().flatten().filter(is_function);
                self.link_all(id, functions.filter_map(|word| Target::of(word, image)).collect());
                if self.nodes[id].edges.is_empty() {
                    self.link(CallSite::from_group(id), Kind::Class(Class::Loose), Context::new());
                }
            }
            Kind::UncheckedArray { base, stride } => {
                let first = self.pointers.find_first_array_slot(base, stride);
                let first = first.expect("`resolve_in_context` makes a pointer of any other");
                self.nodes[id].assumptions.push(Assumed::InsideArray(base));
                self.link(
                    CallSite::from_group(id),
                    Kind::SectionArrays { first, stride },
                    Context::new(),
                );
            }
            Kind::SectionArrays { first, stride } => {
                let end =
                    self.image.section_at(first).map_or(first, |section| section.addresses.end);
                let entries = self.pointers.list_array_entries(first..end, first, stride);
                let functions = BTreeSet::from_iter(entries.map(|(_, function)| function));
                self.link_all(id, functions.into_iter().collect());
            }
            Kind::Callbacks => {
                let functions = self.get_escaping_functions();
                self.link_all(id, functions.iter().copied().map(Target::Function).collect());
            }
            Kind::Registry(registry) => self.fill_registries(id, &[registry]),
            Kind::StartAndExit => self.fill_registries(
                id,
                &[Registry::Constructors, Registry::Destructors, Registry::ExitHandlers],
            ),
            Kind::Ifunc(resolver) => {
                let summary = self.frames.summary(resolver);
                for &start in &summary.results {
                    self.link(
                        CallSite::from_group(id),
                        Kind::Callee(Callee::Function(start)),
                        Context::new(),
                    );
                }
                if summary.has_other_results || summary.results.is_empty() {
                    self.link_pointer(
                        CallSite::from_group(id),
                        resolver,
                        resolver,
                        Target::Pointer,
                    );
                }
            }
        }
    }

    fn link_all(&mut self, id: Id, targets: Vec<Target>) {
        for target in targets {
            if let Some(kind) = self.kind_of(target) {
                self.link(CallSite::from_group(id), kind, Context::new());
            }
        }
    }

    /// The functions that belong in `class` by their code, though not by their name.
    fn renamed_formatters(&mut self, class: Class) -> Vec<Target> {
        let others = match class {
            Class::Formatters => Class::Loose,
            Class::Methods(Trait::Format, offset) => Class::Methods(Trait::Other, offset),
            _ => return Vec::new(),
        };
        let is_one = |target: &Target| match *target {
            Target::Function(start) if is_rust(self.image.symbol(start)) => {
                self.pointers.acts_as_formatter(&self.frames.summary(start))
            }
            _ => false,
        };
        self.pointers.members(others).filter(is_one).collect()
    }

    fn fill_function(&mut self, id: Id, start: u64, context: &Context) {
        let summary = self.frames.summary(start);
        let (usage, node) = (&summary.usage, &mut self.nodes[id]);
        node.assumptions.extend(usage.switch.map(Assumed::StackSwitch));
        let handlers = interruption(self.image, start, &summary);
        node.gaps.extend(handlers.map(|(site, cause)| (site, Gap::Handler(cause))));
        let alloca_bytes = self.sum_allocas(id, start, usage);
        let node = &mut self.nodes[id];
        node.bytes = usage
            .bytes
            .max(usage.bytes_with_alloca.map_or(0, |bytes| bytes.saturating_add(alloca_bytes)));

        let bytes = node.bytes;
        for (&site, &trouble) in &summary.troubles {
            // Leaving by another address is a jump through a pointer, whose targets can be listed.
            let call = CallSite { from: id, bytes, site: Some(site), is_guessed: false };
            if trouble != Trouble::Unbalanced || !self.follow_settings(call, start, site) {
                self.nodes[id].gaps.push((site, Gap::Code(trouble)));
            }
        }
        for (&(site, target), call) in &summary.calls {
            let bytes =
                call.bytes.saturating_add(if call.is_below_alloca { alloca_bytes } else { 0 });
            let call_site = CallSite { from: id, bytes, site: Some(site), is_guessed: false };
            if self.image.is_lazy_self_call(site) {
                self.link(
                    call_site,
                    Kind::Callee(Callee::Import(libc::LAZY_RESOLVER)),
                    Context::new(),
                );
            }
            let Some(target) = self.resolve_in_context(target, context) else { continue };
            let kind = self.kind_of(target);
            if !call.is_tail && !matches!(kind, Some(Kind::Callee(_))) {
                self.nodes[id].bytes =
                    self.nodes[id].bytes.max(bytes.saturating_add(self.image.word));
            }
            match kind {
                None | Some(Kind::UncheckedArray { .. })
                    if self.follow_settings(call_site, start, site) => {}
                Some(kind) => {
                    let context = self.build_context(kind, call, context);
                    self.link(call_site, kind, context);
                }
                None => self.link_pointer(call_site, start, site, target),
            }
        }
    }

    /// The most that the `alloca`s of the function at `start` take together, by the settings.
    fn sum_allocas(&mut self, id: Id, start: u64, usage: &Usage) -> u64 {
        let node = &mut self.nodes[id];
        let (mut total, mut instances) = (0u64, Vec::new());
        for &site in &usage.allocas {
            // Each inlined copy of a function takes that function's amount.
            let instance = self.image.binary.places(site).split_off(1);
            let is_new = !instances.contains(&instance);
            instances.push(instance);
            match self.rules.find_alloca(self.image, start, site) {
                Some((key, bytes)) => {
                    let bytes_here = if is_new { bytes } else { 0 };
                    total = total.saturating_add(bytes_here).saturating_add(ALLOCA_SLACK_BYTES);
                    node.assumptions.push(Assumed::Alloca { key, bytes });
                }
                None if is_new => node.gaps.push((site, Gap::Alloca)),
                None => {}
            }
        }
        total
    }

    /// Follows `[calls]` for the instruction at `site`, and says whether that has a key for it.
    fn follow_settings(&mut self, call: CallSite, start: u64, site: u64) -> bool {
        let listed = self.rules.find_calls(self.image, start, site);
        self.link_listed(call, &listed);
        for &(key, _) in &listed {
            if !key.starts_with("0x") && !self.image.binary.has_line(site) {
                self.nodes[call.from].assumptions.push(Assumed::CallsWithInlined { key });
            }
        }
        !listed.is_empty()
    }

    pub(super) fn link_listed(&mut self, call: CallSite, listed: &[Keyed<'a, Vec<Callee<'a>>>]) {
        for (key, callees) in listed {
            self.nodes[call.from].assumptions.push(Assumed::Calls { key });
            callees
                .iter()
                .for_each(|&callee| self.link(call, Kind::Callee(callee), Context::new()));
        }
    }

    /// What the call to `target` at `site` of `function` can reach, among the functions of the file.
    pub(super) fn list_pointer_targets(
        &self,
        function: u64,
        site: u64,
        target: Target,
    ) -> Vec<Kind<'a>> {
        let classes = self.pointers.classes(function, target).into_iter().map(Kind::Class);
        let own = self.pointers.only_for(site).iter().filter_map(|&target| self.kind_of(target));
        classes.chain(own).collect()
    }

    fn link_pointer(&mut self, call: CallSite, function: u64, site: u64, target: Target) {
        let id = call.from;
        if target == Target::Unknown {
            return self.nodes[id].gaps.push((site, Gap::ComputedCall));
        }
        let kinds = self.list_pointer_targets(function, site, target);
        let summary = self.frames.summary(function);
        let may_be_goto =
            summary.has_goto && summary.calls.get(&(site, target)).is_some_and(|call| call.is_tail);
        let node = &mut self.nodes[id];
        // Rust keeps code that calls through a `dyn` even if no type is ever made into one.
        if (kinds.is_empty() && !may_be_goto || self.pointers.has_foreign)
            && !self.pointers.may_be_rust_method(function, target)
        {
            node.gaps.push((site, Gap::ForeignCall));
        } else {
            node.assumptions.push(Assumed::OwnPointers);
            node.assumptions
                .extend(self.pointers.has_formatting().then_some(Assumed::RustFormatting));
        }
        kinds.into_iter().for_each(|kind| self.link(call, kind, Context::new()));
    }

    /// `target`, narrowed by what the function was given. `None` if that is a null pointer.
    pub(super) fn resolve_in_context(&self, target: Target, context: &Context) -> Option<Target> {
        let word = match target {
            Target::UncheckedArray { base, stride }
                if self.pointers.find_first_array_slot(base, stride).is_none() =>
            {
                return Some(Target::Pointer);
            }
            Target::Argument(argument) => get_argument(context, argument).map(Word::Number),
            Target::Field { owner: Owner::Argument(argument), offset } => {
                get_argument(context, argument).and_then(|table| {
                    self.image.constant(table.wrapping_add_signed(offset.into()), self.image.word)
                })
            }
            _ => None,
        };
        word.map_or(Some(target), |word| Target::of(word, self.image))
    }

    /// The functions and tables of functions that `call` passes, as far as they matter to `kind`.
    pub(super) fn build_context(
        &mut self,
        kind: Kind<'a>,
        call: &Call,
        context: &Context,
    ) -> Context {
        let (image, Kind::Callee(callee)) = (self.image, kind) else { return Context::new() };
        let steering = match callee {
            _ if call.arguments.is_empty() => 0,
            Callee::Function(start)
                if !self.is_sealed(callee)
                    && !(image.has_static_libc() && libc::takes_callback(image.symbol(start))) =>
            {
                self.frames.summary(start).steering_arguments
            }
            _ => argument_bits(image.word),
        };
        let takes_tables = matches!(callee, Callee::Function(_));
        let is_function = |address| image.is_code(address) && image.may_be_start(address);
        let is_table = |address: u64| {
            let mut words = (0..8)
                .map(|index| image.constant(address.wrapping_add(index * image.word), image.word));
            image.is_constant(address)
                && words.any(|word| word.and_then(Word::number).is_some_and(is_function))
        };
        let passed = call.arguments.iter().filter(|&&(position, _)| steering >> position & 1 == 1);
        let constants = passed.filter_map(|&(position, passed)| match passed {
            Passed::Constant(address) => Some((position, address)),
            Passed::Argument(own) => Some((position, get_argument(context, own)?)),
            Passed::Linked => None,
        });
        constants
            .filter(|&(_, address)| is_function(address) || takes_tables && is_table(address))
            .collect()
    }
}

/// The first place where the function at `start` lets a handler land on the stack.
fn interruption(image: &Image, start: u64, summary: &Summary) -> Option<(u64, Interruption)> {
    // Their callers decide what is installed, and `abort` only restores the default.
    if Target::Function(start).installs_handler(image) || image.symbol(start) == "abort" {
        return None;
    }
    let handler = argument_positions(image.word)[1];
    let mut installing = summary.calls.iter().filter(|((_, target), call)| {
        // `SIG_DFL` and `SIG_IGN`, or no new action.
        let is_none = |passed| matches!(passed, &(at, Passed::Constant(0 | 1)) if at == handler);
        target.installs_handler(image) && !call.arguments.iter().any(is_none)
    });
    installing.next().map(|(&(site, _), _)| (site, Interruption::Signal)).or(summary.interruption)
}

pub(super) fn get_argument(context: &Context, argument: u8) -> Option<u64> {
    context.iter().find(|&&(position, _)| position == argument).map(|&(_, constant)| constant)
}
