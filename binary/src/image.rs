//! A file as a program that the engines can run.

use crate::{Binary, Error};
use stackmon_process::layout::PIE_BASE;
use stackmon_process::{Image, Segment};
use std::sync::Arc;

impl Binary {
    /// Reads a static Linux program, at the address where the engines load it.
    pub fn parse_program(file: impl Into<Arc<[u8]>>) -> Result<Self, Error> {
        let binary = Self::parse(file)?;
        binary.image()?;
        if binary.is_position_independent() { binary.loaded_at(PIE_BASE) } else { Ok(binary) }
    }

    /// What the loader needs.
    pub fn image(&self) -> Result<Image<'_>, Error> {
        if self.headers.has_interpreter {
            return Err(Error::Dynamic);
        }
        if self.is_shared_library() && self.entry() == self.load_offset() {
            return Err(Error::SharedLibrary);
        }
        let mut image = Image {
            width: self.width(),
            entry: self.entry(),
            segments: Default::default(),
            program_headers: self.headers.program_headers,
            executable: self.headers.executable,
        };
        for segment in self.segments() {
            let segment = Segment {
                address: segment.addresses.start,
                memory_bytes: segment.addresses.end - segment.addresses.start,
                contents: self.contents(segment),
                protection: segment.protection,
            };
            image.segments.push(segment).map_err(|_| Error::TooManySegments)?;
        }
        Ok(image)
    }
}
