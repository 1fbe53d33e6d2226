//! Writes pages to files, and replaces only files that are unmodified pages.

use super::html::is_unmodified_page;
use crate::util::scratch;
use anyhow::{Context, Result, bail};
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, ErrorKind, Write};
use std::path::Path;

/// What is at an output path that may be written.
enum Destination {
    Absent,
    /// A regular file that is empty or an unmodified page.
    Replaceable(Metadata),
    /// A pipe or a character device, which has no stored contents.
    Stream,
}

/// Fails if [`write_page`] would refuse `path`.
pub fn check_output_path(path: &Path) -> Result<()> {
    classify_destination(path).map(drop)
}

/// Writes `html` to `path` atomically. Fails if that would replace anything but an empty file or
/// an unmodified page. A symbolic link is followed, and a replaced file keeps its permissions.
pub fn write_page(path: &Path, html: &str) -> Result<()> {
    let written = match classify_destination(path)? {
        Destination::Absent => write_atomically(path, html, None),
        Destination::Replaceable(existing) => write_atomically(path, html, Some(existing)),
        Destination::Stream => fs::write(path, html),
    };
    written.with_context(|| describe_write_error(path))
}

fn classify_destination(path: &Path) -> Result<Destination> {
    let problem = match path.metadata() {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return Err(error).context(describe_write_error(path));
        }
        Err(_) if path.is_symlink() => "it is a symbolic link to a missing file",
        Err(_) => return Ok(Destination::Absent),
        Ok(metadata) if is_stream(&metadata) => return Ok(Destination::Stream),
        Ok(metadata) if !metadata.is_file() => "it is not a regular file",
        Ok(metadata) if metadata.permissions().readonly() => "it is read-only",
        Ok(metadata) if metadata.len() == 0 || contains_unmodified_page(path)? => {
            return Ok(Destination::Replaceable(metadata));
        }
        Ok(_) => "stackmon did not write it, or it has been edited since",
    };
    bail!(
        "will not replace {}: {problem}; choose another output path, or remove it",
        path.display()
    )
}

fn contains_unmodified_page(path: &Path) -> Result<bool> {
    File::open(path).and_then(|file| is_unmodified_page(BufReader::new(file))).with_context(|| {
        format!(
            "will not replace {}: it cannot be read; choose another output path",
            path.display()
        )
    })
}

#[cfg(unix)]
fn is_stream(metadata: &Metadata) -> bool {
    use std::os::unix::fs::FileTypeExt;
    metadata.file_type().is_fifo() || metadata.file_type().is_char_device()
}

#[cfg(not(unix))]
fn is_stream(metadata: &Metadata) -> bool {
    !metadata.is_file() && !metadata.is_dir()
}

fn write_atomically(path: &Path, html: &str, existing: Option<Metadata>) -> io::Result<()> {
    let target = if existing.is_some() { path.canonicalize() } else { std::path::absolute(path) }?;
    let directory = target.parent().unwrap_or(&target);
    // The error of `tempfile_in` would name the temporary file.
    fs::read_dir(directory)?;
    let builder = &mut tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    scratch::run_uninterrupted(|| {
        let mut temporary = builder.tempfile_in(directory)?;
        if let Some(existing) = &existing {
            temporary.as_file().set_permissions(existing.permissions())?;
        }
        temporary.write_all(html.as_bytes())?;
        match existing {
            Some(_) => temporary.persist(&target)?,
            None => temporary.persist_noclobber(&target)?,
        };
        Ok(())
    })
}

fn describe_write_error(path: &Path) -> String {
    format!("cannot write {}; name a file in a directory that you can write to", path.display())
}
