//! From the user's entries to nodes of the graph, with what the platform puts on their stacks.

use crate::graph::{Builder, Id};
use crate::image::Image;
use crate::libc::Registry;
use crate::pointers::Registered;
use crate::settings::Names;
use crate::{Entry, Error};
use stackmon_binary::demangle;

/// One function of an entry, as nodes.
pub(crate) struct Roots<'a> {
    pub entry: &'a Entry,
    pub function: Id,
    /// The name that was asked for, if the function is better known by another.
    pub name: Option<String>,
    pub interrupts: Vec<Vec<Id>>,
    pub is_handler: bool,
    pub is_thread: bool,
    /// The known signal handlers, if the file has any handler and the entry does not list its own.
    pub unlisted_handlers: Option<Vec<u64>>,
}

/// Adds `entries` to the graph, and gives the roots of each.
pub(crate) fn add_entries<'e>(
    builder: &mut Builder,
    image: &Image,
    names: &Names,
    entries: &'e [Entry],
) -> Result<Vec<Vec<Roots<'e>>>, Error> {
    let starts = entries.iter().map(|entry| names.functions(&entry.function, "entry"));
    let starts = starts.collect::<Result<Vec<_>, _>>()?;
    builder.roots = starts.concat();
    // In a Rust program, these are two functions.
    let mains = [
        image.binary.symbol_address("main"),
        image.binary.main_function().map(|it| it.addresses.start),
    ];

    let mut all_roots = Vec::new();
    for (entry, starts) in entries.iter().zip(starts) {
        let mut interrupts = Vec::new();
        for level in entry.interrupts.iter().flatten() {
            let handlers = level.iter().map(|name| names.functions(name, "interrupts"));
            let handlers = handlers.collect::<Result<Vec<_>, _>>()?.concat();
            interrupts
                .push(Vec::from_iter(handlers.into_iter().map(|start| builder.add_root(start))));
        }
        let make_roots = |function| Roots {
            entry,
            function,
            name: None,
            interrupts: interrupts.clone(),
            is_handler: false,
            is_thread: false,
            unlisted_handlers: None,
        };
        let mut roots = Vec::new();
        for &start in &starts {
            let is_program_start =
                mains.contains(&Some(start)) || image.program_entry == Some(start);
            let mut may_be_in =
                |registry| !is_program_start && may_be_registered(builder, start, registry);
            let is_handler =
                entry.is_handler.unwrap_or_else(|| may_be_in(Registry::SignalHandlers));
            let is_thread = entry.is_thread.unwrap_or_else(|| may_be_in(Registry::ThreadFunctions));
            let is_unlisted = entry.interrupts.is_none()
                && entry.is_thread != Some(false)
                && !is_program_start
                && !is_handler;
            let unlisted_handlers = if is_unlisted { find_handlers(builder, image) } else { None };
            let name = find_requested_alias(image, start, &entry.function);
            roots.push(Roots {
                name,
                is_handler,
                is_thread,
                unlisted_handlers,
                ..make_roots(builder.add_root(start))
            });
        }
        if entry.includes_start_and_exit
            && mains.iter().flatten().any(|main| starts.contains(main))
            && image.has_libc()
        {
            roots.extend(builder.add_start_and_exit().map(make_roots));
        }
        all_roots.push(roots);
    }
    Ok(all_roots)
}

/// Whether the function at `start` may be a signal handler or a thread's function, as `registry` asks.
/// One that is known to be the one is not suspected of being the other.
fn may_be_registered(builder: &mut Builder, start: u64, registry: Registry) -> bool {
    let registered = builder.get_registered(registry);
    let other = match registry {
        Registry::SignalHandlers => Registry::ThreadFunctions,
        _ => Registry::SignalHandlers,
    };
    registered.functions.contains(&start)
        || registered.is_open
            && !builder.get_registered(other).functions.contains(&start)
            && builder.get_escaping_functions().contains(&start)
}

/// The known signal handlers. `None` if the file has neither those nor interrupt handlers.
fn find_handlers(builder: &mut Builder, image: &Image) -> Option<Vec<u64>> {
    let Registered { functions, is_open } = builder.get_registered(Registry::SignalHandlers);
    let has_interrupts = || {
        !image.has_libc()
            && !image.binary.is_dynamically_linked()
            && builder.mentions.has_interrupt_handler()
    };
    (is_open || !functions.is_empty() || has_interrupts()).then(|| functions.into_iter().collect())
}

/// The name of the function at `start` that `requested` matches, unless that is its usual name.
fn find_requested_alias(image: &Image, start: u64, requested: &str) -> Option<String> {
    let usual = image.name(start);
    let is_requested = |name: &str| {
        name.strip_suffix(requested).is_some_and(|it| it.is_empty() || it.ends_with("::"))
    };
    if requested.starts_with("0x") || is_requested(&usual) {
        return None;
    }
    let mut aliases = image.list_aliases(start).map(|symbol| (symbol, demangle(symbol)));
    let (_, name) = aliases.find(|(symbol, name)| *symbol == requested || is_requested(name))?;
    (name != usual).then_some(name)
}
