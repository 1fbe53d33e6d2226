//! The reports that the commands print, and their renderers: text, JSON and HTML.

pub mod bound;
pub mod check;
pub mod comparison;
pub mod frames;
pub mod kernel;
pub mod page;
pub mod run;
