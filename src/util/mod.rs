//! Utilities that know nothing of stacks.

pub mod file;
pub mod scratch;
pub mod size;
pub mod style;
pub mod table;
pub mod text;
