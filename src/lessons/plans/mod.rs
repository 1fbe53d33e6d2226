//! What each demo teaches. Every figure in a sentence is read from the run.

mod calls;
mod cdecl;
mod overflows;
mod overruns;

use super::lesson_builder::LessonBuilder;
use crate::runner::program::demos::Demo;
use anyhow::Result;

/// The function that writes the lesson of `demo`.
pub fn get_plan(demo: &Demo) -> fn(&mut LessonBuilder) -> Result<()> {
    match demo.name {
        "add" => calls::add,
        "many-args" => calls::many_args,
        "nested" => calls::nested,
        "infinite" => overflows::infinite,
        "mutual" => overflows::mutual,
        "too-deep" => overflows::too_deep,
        "huge-local" => overflows::huge_local,
        "inline" => calls::inline,
        "bytes" => cdecl::bytes,
        "birth" => cdecl::birth,
        "frameless" => cdecl::frameless,
        "framed" => cdecl::framed,
        "overrun" => overruns::overrun,
        "neighbour" => overruns::neighbour,
        "msvc-debug" => cdecl::msvc_debug,
        name => unreachable!("the demo `{name}` has no lesson"),
    }
}
