//! What an ELF file says: segments, symbols, source lines, variables and unwind rules.
//!
//! Every address that goes in or out is one at run time, with the load offset added. The crate
//! reads bytes that it is given and nothing else. It depends on the monitor and on `process`.

#![deny(missing_docs)]

mod code;
mod dynamic;
mod elf;
mod entries;
mod error;
mod frame_size;
mod image;
mod inlined_copies;
mod labels;
mod names;
mod places;
mod relocations;
mod sections;
mod statements;
mod symbols;
pub mod unwind;
pub mod variables;

pub use elf::{Binary, LoadSegment, Reader};
pub use error::Error;
pub use labels::is_cold_part;
pub use names::demangle;
pub use places::Place;
pub use relocations::{Linked, Preemptible, Relocation};
pub use sections::{DataSymbol, Section};
pub use statements::InlinedCall;
pub use symbols::Function;
