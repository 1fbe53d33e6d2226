//! The lessons of `stackmon demo`, for a terminal and as HTML pages.

mod demo_run;
mod export;
mod lesson;
mod lesson_builder;
mod overview;
mod plans;

pub use export::{check_output_paths, write_lessons};
pub use lesson_builder::LessonBuilder;
pub use overview::print_overview;
