//! Files of QEMU's fw_cfg device, through which `stackmon boot` passes data to the guest. The
//! command's boot stage uses this module too; it is not part of the monitor's API.

use x86_64::instructions::port::Port;

const SELECTOR_PORT: u16 = 0x510;
const DATA_PORT: u16 = 0x511;
const SIGNATURE_KEY: u16 = 0;
const DIRECTORY_KEY: u16 = 0x19;

/// The file that the device has selected, at offset 0.
pub struct SelectedFile {
    byte_count: u32,
}

/// Selects the file `name`, if the device and the file exist.
///
/// # Safety
/// Ports 0x510 and 0x511 must belong to fw_cfg or to no device.
pub unsafe fn open_file(name: &str) -> Option<SelectedFile> {
    select_item(SIGNATURE_KEY);
    if read_array() != *b"QEMU" {
        return None;
    }
    select_item(DIRECTORY_KEY);
    (0..u32::from_be_bytes(read_array())).find_map(|_| {
        let byte_count = u32::from_be_bytes(read_array());
        let key = u16::from_be_bytes(read_array());
        let _reserved = read_array::<2>();
        read_array::<56>().strip_prefix(name.as_bytes())?.strip_prefix(&[0])?;
        select_item(key);
        Some(SelectedFile { byte_count })
    })
}

impl SelectedFile {
    /// The size of the file.
    pub fn byte_count(&self) -> u32 {
        self.byte_count
    }

    /// Reads the file through the data port.
    pub fn read_bytes(self) -> impl Iterator<Item = u8> {
        (0..self.byte_count).flat_map(|_| read_array::<1>())
    }
}

fn select_item(key: u16) {
    // SAFETY: guaranteed by the caller of `open_file`. Selecting an item changes no memory.
    unsafe { Port::new(SELECTOR_PORT).write(key) }
}

fn read_array<const BYTES: usize>() -> [u8; BYTES] {
    // SAFETY: as in `select_item`.
    core::array::from_fn(|_| unsafe { Port::new(DATA_PORT).read() })
}
