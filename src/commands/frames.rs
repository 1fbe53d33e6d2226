//! `stackmon frames`.

use super::Status;
use super::options::{BuildOptions, EngineOption, LaunchOptions};
use crate::analysis::capture::StackCapturer;
use crate::analysis::layout::{Detail, LocationSpec, TracePosition};
use crate::report::frames::format_titled_drawing;
use crate::report::run::{Report, print_unserved_calls};
use crate::runner::Pipes;
use crate::runner::program::Program;
use crate::runner::sim::Sim;
use crate::util::text::{Count, print_json};
use anyhow::Result;
use std::io::Write;
use std::path::PathBuf;

/// Draw the live frames at one place, byte by byte
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon frames demo:add --at add
  stackmon frames tree.c --at tree.c:14 --hit 3 --on metal
  stackmon frames crashes.c")]
pub struct Options {
    /// Source files (.c, .cpp, .s, .S, .rs), a static ELF, or demo:NAME
    #[arg(required = true)]
    program: Vec<PathBuf>,
    /// FUNCTION, FILE:LINE, an address, @peak or @end [default: the crash, else the peak of main]
    #[arg(long, value_name = "PLACE")]
    at: Option<LocationSpec>,
    /// Stop at the Nth arrival there
    #[arg(long, value_name = "N", default_value_t = 1, requires = "at",
          value_parser = clap::value_parser!(u64).range(1..))]
    hit: u64,
    /// Whose bytes to draw
    #[arg(long, value_name = "ENGINE", value_enum, default_value_t)]
    on: EngineOption,
    /// The most frames to draw; the rest are folded
    #[arg(long, value_name = "N", default_value_t = 6,
          value_parser = clap::value_parser!(u16).range(1..))]
    frames: u16,
    /// Also draw library frames, argv, the environment, and the middle of long arrays; adds 12
    /// to --frames
    #[arg(long)]
    all: bool,
    /// Print the frames as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    build: BuildOptions,
    #[command(flatten)]
    launch: LaunchOptions,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    let launch = options.launch.to_launch();
    let mut capturer = StackCapturer::new(options.on.into())?;
    let program = Program::obtain(&options.program, &options.build.to_build())?;
    let task = launch.task(&program);
    let mut sim = Sim::new(&task, Pipes::replaying(&launch.read_input()?))?;
    let found = find_moment(&mut sim, options);
    print_unserved_calls(&sim)?;
    let (position, title) = found?;
    let extra = if options.all { Detail::START_UP_FRAMES } else { 0 };
    let detail = Detail {
        frames: usize::from(options.frames) + extra,
        libraries: options.all,
        everything: options.all,
        value_characters: if options.json { 4096 } else { 60 },
        ..Detail::default()
    };
    let capture = capturer.capture_stack(&sim, position, detail)?;

    if options.json {
        print_json(&capture)?;
    } else {
        let text = format_titled_drawing(&title, &capture);
        anstream::stdout().write_all(text.as_bytes())?;
    }
    Ok(Status::from_success(capture.difference.is_none()))
}

/// Runs `sim` as far as the position to draw, and returns that with its title.
fn find_moment(sim: &mut Sim, options: &Options) -> Result<(TracePosition, String)> {
    Ok(match &options.at {
        Some(location_spec) if options.hit > 1 => (
            location_spec.find_position(sim, options.hit)?,
            format!("At {location_spec}, arrival {}", Count(options.hit)),
        ),
        Some(location_spec) => {
            (location_spec.find_position(sim, 1)?, format!("At {location_spec}"))
        }
        None => match TracePosition::find_crash_or_peak(sim)? {
            (position, analysis) if position.end.is_some() => {
                (position, format!("{}\nAt the end", Report::from_sim(analysis).format_headline()))
            }
            (position, _) => (position, "At the peak".to_owned()),
        },
    })
}
