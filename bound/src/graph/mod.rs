//! The call graph, and the deepest way through it.
//!
//! A function has a node for each set of callbacks and vtables that it is known to be given, so
//! that one caller's callback is not charged to another.

mod build;
mod callbacks;
mod cycles;
mod deepest;
mod escaping;
mod known_path;
#[cfg(test)]
mod tests;

pub(crate) use build::{Builder, LazyPointers};
pub(crate) use cycles::{Group, Plan};
pub(crate) use deepest::{Deepest, Step, Trial};
pub(crate) use known_path::KnownPaths;

use crate::frame::{Array, Interruption, Trouble};
use crate::libc::Registry;
use crate::pointers::Class;
use crate::settings::Callee;

/// An index into the graph's nodes.
pub(crate) type Id = usize;

pub(crate) struct Node<'a> {
    pub kind: Kind<'a>,
    /// Its own deepest point.
    pub bytes: u64,
    pub edges: Vec<Edge>,
    /// What is not known, each with its instruction.
    pub gaps: Vec<(u64, Gap)>,
    pub assumptions: Vec<Assumed<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Kind<'a> {
    Callee(Callee<'a>),
    /// Stands between calls through pointers and their many targets.
    Class(Class),
    /// Stands for the functions that the ifunc resolver at this address can pick.
    Ifunc(u64),
    Array(Array),
    /// Stands for the arrays of functions that an index without a check can select from.
    UncheckedArray {
        base: u64,
        stride: u8,
    },
    /// Those arrays, shared by all bases that are in step with the slot `first` of one section.
    SectionArrays {
        first: u64,
        stride: u8,
    },
    /// Stands for every function of the program that a library can get the address of.
    Callbacks,
    Registry(Registry),
    /// Stands for what runs on the stack of `main`, before it starts and after it returns.
    StartAndExit,
}

#[derive(Clone, Copy)]
pub(crate) struct Edge {
    pub to: Id,
    /// What stays on the stack while `to` runs.
    pub bytes: u64,
    /// The call or jump, if there is one to see.
    pub site: Option<u64>,
    /// Whether it only stands for a call that cannot be ruled out.
    pub is_guessed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gap {
    Import,
    LazyResolver,
    /// A call to this weak function of a library, which a program is meant to replace.
    Overridable(u64),
    ComputedCall,
    /// No function in the file fits the call, or other files can give it pointers.
    ForeignCall,
    Alloca,
    Code(Trouble),
    /// Only a gap for an entry that does not list its handlers.
    Handler(Interruption),
}

/// Something that a figure rests on. Those with a key come from the settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Assumed<'a> {
    Cost {
        key: &'a str,
        bytes: u64,
    },
    Alloca {
        key: &'a str,
        bytes: u64,
    },
    Calls {
        key: &'a str,
    },
    /// Without DWARF, a key cannot leave out the calls that were inlined into its function.
    CallsWithInlined {
        key: &'a str,
    },
    Depth {
        key: &'a str,
        depth: u64,
    },
    CostIncludesResolver,
    Callbacks,
    /// A function that never returns is left out, with its callbacks, by a cost of 0.
    LeftOut {
        key: &'a str,
    },
    NotPreempted,
    SignalHandler,
    NotInterrupted,
    SignalFrame,
    OwnPointers,
    RustFormatting,
    InsideArray(u64),
    StackSwitch(u64),
}

impl<'a> Node<'a> {
    pub fn callee(&self) -> Option<Callee<'a>> {
        match self.kind {
            Kind::Callee(callee) => Some(callee),
            _ => None,
        }
    }

    pub fn function(&self) -> Option<u64> {
        match self.kind {
            Kind::Callee(Callee::Function(start)) => Some(start),
            _ => None,
        }
    }
}
