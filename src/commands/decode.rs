//! `stackmon decode`.

use super::Status;
use crate::report::kernel::Console;
use crate::runner::kernel_file::Kernel;
use crate::runner::kernel_output::{Event, OutputSink, Stream};
use crate::util::text::print_json;
use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

/// Add names and lines to a saved serial log
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stackmon decode target/x86_64-unknown-none/debug/kernel serial.log
  stackmon decode target/x86_64-unknown-none/debug/kernel < /dev/ttyUSB0")]
pub struct Options {
    /// The ELF file of the kernel that wrote the log
    kernel: PathBuf,
    /// The log; without it, standard input
    log: Option<PathBuf>,
    /// Print one JSON object for each report, and nothing else
    #[arg(long)]
    json: bool,
}

/// Copies the log to stdout, with each record turned into a report.
pub fn execute(options: &Options) -> Result<Status> {
    let kernel = Kernel::read(&options.kernel)?;
    let path = options.log.as_ref().filter(|path| path.as_os_str() != "-");
    let name = path.map_or("standard input".to_owned(), |path| path.display().to_string());
    let cannot_read = || format!("cannot read {name}");
    let mut log = BufReader::new(match path {
        Some(path) => Box::new(File::open(path).with_context(cannot_read)?) as Box<dyn Read>,
        None => Box::new(io::stdin()),
    });

    cfg_select! {
        feature = "metal" => {
            let table = crate::qemu::LogTable::from_elf(kernel.binary.file())?;
            let decoder = table.as_ref().map(|table| table.to_line_decoder());
        }
        _ => {
            let decoder = None;
        }
    }
    let mut console = Console::new(&kernel, decoder, options.json);

    // PowerShell saves UTF-16, which reads as ASCII once its mark and its zeros are gone.
    let start = log.fill_buf().with_context(cannot_read)?;
    let is_wide = start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff");
    log.consume(if is_wide { 2 } else { 0 });
    let mut stream = Stream::new(console.has_log() && !is_wide);
    while let bytes @ [_, ..] = log.fill_buf().with_context(cannot_read)? {
        let (events, count) = (stream.feed(bytes), bytes.len());
        log.consume(count);
        handle_events(events, &mut console)?;
    }
    handle_events(stream.finish(), &mut console)?;
    console.end_line()?;

    if let Some(refusal) = console.refusal {
        return Err(refusal);
    }
    ensure!(
        console.decoded > 0,
        "{name} holds no intact record of the monitor; those are the lines with `@stackmon`, and all \
         of them must be in the log"
    );
    Ok(Status::Fine)
}

fn handle_events(events: Vec<Event>, console: &mut Console) -> Result<()> {
    for event in events {
        console.take(event)?;
        if let Some(fatal) = console.fatal.pop().filter(|fatal| fatal.has_names()) {
            console.add_finding(fatal.into_finding())?;
        }
        console.findings.drain(..).try_for_each(|finding| print_json(&finding))?;
    }
    console.flush()
}
