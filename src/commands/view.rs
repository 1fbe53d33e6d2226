//! `stackmon view`.

use super::Status;
use super::options::{BuildOptions, LaunchOptions};
use crate::analysis::layout::LocationSpec;
use crate::analysis::window::StepRange;
use crate::report::page::{Page, check_output_path, write_page};
use crate::runner::program::Program;
use crate::util::text::{Count, Plain};
use anyhow::{Result, bail};
use std::io::Write;
use std::path::PathBuf;

/// Write a page that steps through the run, and works offline
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon view demo:neighbour -o neighbour.html
  stackmon view tree.c --stack 64K -o tree.html
  stackmon view parser.c --from parse_list --hit 40 -o list.html")]
pub struct Options {
    /// Source files (.c, .cpp, .s, .S, .rs), a static ELF, or demo:NAME
    #[arg(required = true)]
    program: Vec<PathBuf>,
    /// Where to write the page; a file there is replaced only if it is empty or an unedited page
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
    /// The most steps that the page holds
    #[arg(long, value_name = "N", default_value_t = 100_000,
          value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    steps: u32,
    /// Begin at FUNCTION, FILE:LINE, an address, @peak or @end [default: main, or before the crash or peak]
    #[arg(long, value_name = "PLACE")]
    from: Option<LocationSpec>,
    /// Begin at the Nth arrival there
    #[arg(long, value_name = "N", default_value_t = 1, requires = "from",
          value_parser = clap::value_parser!(u64).range(1..))]
    hit: u64,
    /// Step into libc and other libraries, and draw their frames
    #[arg(long)]
    libraries: bool,
    #[command(flatten)]
    build: BuildOptions,
    #[command(flatten)]
    launch: LaunchOptions,
}

/// Runs the command.
pub fn execute(options: &Options) -> Result<Status> {
    let launch = options.launch.to_launch();
    let (output, name) = (&options.output, options.output.to_string_lossy());
    let mut inputs = options.program.iter().chain(&launch.stdin);
    if output
        .canonicalize()
        .is_ok_and(|it| inputs.any(|input| input.canonicalize().is_ok_and(|same| same == it)))
    {
        bail!("the page would replace {name}, which is an input; give -o another name");
    }
    check_output_path(output)?;
    let program = Program::obtain(&options.program, &options.build.to_build())?;
    let task = launch.task(&program);
    let range = StepRange {
        steps: options.steps,
        from: options.from.clone(),
        hit: options.hit,
        libraries: options.libraries,
    };
    let page = Page::new(&task, &launch.read_input()?, &range, &program.name)?;
    write_page(output, &page.html)?;
    let (steps, size) = (Count(page.steps), Count((page.html.len() as u64).div_ceil(1024)));
    let notice = page.notice.map(|notice| notice + "\n").unwrap_or_default();
    write!(std::io::stderr(), "wrote {}: {steps} steps, {size} KiB\n{notice}", Plain(&name))?;
    Ok(Status::Fine)
}
