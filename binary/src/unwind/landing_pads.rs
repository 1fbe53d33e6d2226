//! Where a function goes on when a call throws, from the call-site table in `.gcc_except_table`.

use crate::Binary;
use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader, constants};
use std::ops::Range;

/// Code that only the unwinder jumps to: a `catch`, or destructors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LandingPad {
    /// The calls whose exceptions arrive here.
    pub calls: Range<u64>,
    /// Its first instruction.
    pub address: u64,
}

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

impl Binary {
    /// The landing pads of the function that holds `address`, ordered by their calls.
    /// `None` means that it has a table which cannot be read.
    pub fn landing_pads(&self, address: u64) -> Option<Vec<LandingPad>> {
        let Some((function, table)) = self.exception_table(address) else {
            return Some(Vec::new());
        };
        let whole = Bytes::new(self.bytes_at(table)?, LittleEndian);
        let mut bytes = whole;
        let encoding = |bytes: &mut Bytes| bytes.read_u8().ok().map(DwEhPe);

        let base = match encoding(&mut bytes)? {
            constants::DW_EH_PE_omit => function,
            form => {
                let origin = match form.application() {
                    constants::DW_EH_PE_absptr => self.load_offset(),
                    constants::DW_EH_PE_pcrel => table + bytes.offset_from(whole) as u64,
                    _ => return None,
                };
                origin.wrapping_add(self.read_encoded(&mut bytes, form)?)
            }
        };
        if encoding(&mut bytes)? != constants::DW_EH_PE_omit {
            let _offset_of_types = bytes.read_uleb128().ok()?;
        }
        let form = encoding(&mut bytes)?;
        let length = usize::try_from(bytes.read_uleb128().ok()?).ok()?;
        let mut sites = bytes.split(length).ok()?;

        let mut pads = Vec::new();
        while !sites.is_empty() {
            let start = function.wrapping_add(self.read_encoded(&mut sites, form)?);
            let calls = start..start.wrapping_add(self.read_encoded(&mut sites, form)?);
            let pad = self.read_encoded(&mut sites, form)?;
            let _action = sites.read_uleb128().ok()?;
            if pad != 0 {
                pads.push(LandingPad { calls, address: base.wrapping_add(pad) });
            }
        }
        Some(pads)
    }

    fn read_encoded(&self, bytes: &mut Bytes, form: DwEhPe) -> Option<u64> {
        let value = match form.format() {
            constants::DW_EH_PE_absptr => bytes.read_address(self.width().get_byte_count() as u8),
            constants::DW_EH_PE_uleb128 => bytes.read_uleb128(),
            constants::DW_EH_PE_udata4 => bytes.read_u32().map(u64::from),
            constants::DW_EH_PE_sdata4 => bytes.read_i32().map(|value| value as u64),
            constants::DW_EH_PE_udata8 | constants::DW_EH_PE_sdata8 => bytes.read_u64(),
            _ => return None,
        };
        value.ok()
    }
}
