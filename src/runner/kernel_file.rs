//! A kernel's ELF file.

use crate::util::file::read_file;
use anyhow::{Context, Result, ensure};
use stackmon::record::Build;
use stackmon_binary::Binary;
use stackmon_process::layout::PAGE_BYTES;
use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

/// The file that the user named.
pub struct Kernel {
    pub name: String,
    /// At its link addresses.
    pub binary: Binary,
    /// Reading DWARF is the slow part of a report, and one boot can make hundreds.
    loaded: RefCell<Option<(Build, Rc<Binary>)>>,
}

impl Kernel {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path.display().to_string(), read_file(path)?)
    }

    pub fn parse(name: String, file: Vec<u8>) -> Result<Self> {
        let binary = Binary::parse(file)
            .with_context(|| format!("cannot use {name} as the kernel's ELF file"))?;
        Ok(Self { name, binary, loaded: RefCell::default() })
    }

    /// The kernel where a record says that it ran, unless another build wrote the record.
    pub fn loaded_as(&self, build: Build) -> Result<Rc<Binary>> {
        if let Some((_, binary)) = self.loaded.borrow().as_ref().filter(|(it, _)| *it == build) {
            return Ok(binary.clone());
        }
        let name = &self.name;
        let symbol = |symbol| {
            self.binary.symbol_address(symbol).with_context(|| {
                format!(
                    "{name} lacks the monitor's symbols; give the ELF file that was booted, as it \
                     was before stripping"
                )
            })
        };
        let offset = build.code.wrapping_sub(symbol(Build::CODE_SYMBOL)?);
        ensure!(
            offset.is_multiple_of(PAGE_BYTES)
                && build.data.wrapping_sub(symbol(Build::DATA_SYMBOL)?) == offset
                && (build.checksum == 0 || build.checksum == self.compute_checksum()),
            "the report is from another build than {name}; give the ELF file that was booted"
        );
        let binary = Rc::new(self.binary.loaded_at(offset)?);
        self.loaded.replace(Some((build, binary.clone())));
        Ok(binary)
    }

    fn compute_checksum(&self) -> u64 {
        let code = self.binary.segments().iter().filter(|segment| segment.protection.execute);
        code.fold(0, |sum, segment| Build::add_to_checksum(sum, self.binary.contents(segment)))
    }
}
