//! Where a call through a pointer can go. This alone looks at the whole file, and only when asked.
//!
//! A pointer to a function must come from somewhere: an instruction or a word of data that names
//! it. Those functions are sorted into classes, and a call is given the classes that fit the way in
//! which it got its pointer.

mod classes;
mod escape;
mod mentions;
mod registries;
mod vtables;

pub(crate) use classes::{Class, Pointers};
pub(crate) use mentions::{Mentions, list_named_addresses};
pub(crate) use registries::Registered;
pub(crate) use vtables::{Trait, is_rust};
