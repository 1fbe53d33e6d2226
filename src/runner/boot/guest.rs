//! The registers, memory and screen of a machine in QEMU.

use crate::qemu::{MemoryFile, QmpClient};
use crate::runner::register_name;
use anyhow::Result;
use serde_json::json;
use stackmon::{Registers, Width};
use stackmon_process::layout::{PAGE_BYTES, page_floor};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

/// Stacks are read in bulk, since each request takes as long as copying this much.
const CHUNK_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub index: usize,
    pub registers: Registers,
    /// The mode that it runs in; 16-bit code counts as 32.
    pub width: Width,
    pub is_halted: bool,
    pub cr3: u64,
    pub has_five_level_paging: bool,
}

impl Cpu {
    /// Reads every CPU. While the machine runs, rip may be behind.
    pub fn read_all(qmp: &QmpClient) -> io::Result<Vec<Self>> {
        let dump = qmp.run_monitor_command("info registers -a")?;
        Ok(dump.split("CPU#").skip(1).enumerate().filter_map(Self::parse).collect())
    }

    pub fn takes_interrupts(&self) -> bool {
        self.registers.rflags & 1 << 9 != 0
    }

    fn parse((index, dump): (usize, &str)) -> Option<Self> {
        let dump = dump.replace(" =", "=");
        let fields: HashMap<_, _> =
            dump.split_whitespace().filter_map(|it| it.split_once('=')).collect();
        let field = |name: &str| u64::from_str_radix(fields.get(name)?, 16).ok();
        let width = if fields.contains_key("RIP") { Width::Bits64 } else { Width::Bits32 };
        let general = std::array::from_fn(|index| {
            let exists = index < 8 || width == Width::Bits64;
            exists
                .then(|| field(&register_name(index, width).to_uppercase()))
                .flatten()
                .unwrap_or(0)
        });
        let (rip, rflags) = (field("RIP").or(field("EIP"))?, field("RFL").or(field("EFL"))?);
        let registers = Registers { general, rip, rflags };
        let has_five_level_paging = field("CR4")? & 1 << 12 != 0;
        Some(Self {
            index,
            registers,
            width,
            is_halted: field("HLT")? == 1,
            cr3: field("CR3")?,
            has_five_level_paging,
        })
    }
}

/// A paused machine, as one of its CPUs sees it.
pub struct Guest<'a> {
    pub qmp: &'a QmpClient,
    cpu: Cell<usize>,
    address_bits: Cell<u32>,
    transfer: MemoryFile,
    pages: RefCell<HashMap<u64, Option<Rc<[u8]>>>>,
}

impl<'a> Guest<'a> {
    pub fn new(qmp: &'a QmpClient) -> Result<Self> {
        Ok(Self {
            qmp,
            cpu: Cell::new(0),
            address_bits: Cell::new(48),
            transfer: MemoryFile::new()?,
            pages: RefCell::default(),
        })
    }

    /// Switches to the page tables of `cpu`.
    pub fn select_cpu(&self, cpu: &Cpu) {
        self.address_bits.set(if cpu.has_five_level_paging { 57 } else { 48 });
        if self.cpu.replace(cpu.index) != cpu.index {
            self.pages.borrow_mut().clear();
        }
    }

    /// The page that holds `address`, if it is mapped.
    pub fn read_page(&self, address: u64) -> Option<Rc<[u8]>> {
        let (page, chunk) = (page_floor(address), address & !(CHUNK_BYTES - 1));
        let mut pages = self.pages.borrow_mut();
        if let Some(known) = pages.get(&page) {
            return known.clone();
        }
        let (start, bytes) = match self.dump_memory("memsave", chunk, CHUNK_BYTES) {
            Some(bytes) => (chunk, Some(bytes)),
            None => (page, self.dump_memory("memsave", page, PAGE_BYTES)),
        };
        for (index, bytes) in (0..).zip(bytes.iter().flat_map(|it| it.chunks(PAGE_BYTES as usize)))
        {
            pages.insert(start + index * PAGE_BYTES, Some(bytes.into()));
        }
        pages.entry(page).or_default().clone()
    }

    pub fn is_canonical(&self, address: u64) -> bool {
        matches!(address.cast_signed() >> (self.address_bits.get() - 1), 0 | -1)
    }

    pub fn is_mapped(&self, address: u64) -> bool {
        self.read_page(address).is_some()
    }

    /// The bytes from `address` on, up to `count` or the first that is not mapped.
    pub fn read_bytes(&self, address: u64, count: u64) -> Vec<u8> {
        let byte = |at: u64| Some(self.read_page(at)?[(at % PAGE_BYTES) as usize]);
        (0..count).map_while(|offset| byte(address.checked_add(offset)?)).collect()
    }

    pub fn read_physical_bytes(&self, address: u64, count: u64) -> Option<Vec<u8>> {
        self.dump_memory("pmemsave", address, count)
    }

    /// Why the boot stage could not start the kernel, if it has halted for that reason.
    pub fn read_boot_stage_error(&self) -> Option<String> {
        let [rax, _, _, _, _, _, rsi, rdi, ..] =
            Cpu::read_all(self.qmp).ok()?.first()?.registers.general;
        if rax != stackmon_stage::FAILURE_MAGIC {
            return None;
        }
        let message =
            self.read_physical_bytes(rdi, rsi.min(stackmon_stage::MAX_MESSAGE_BYTES as u64))?;
        Some(String::from_utf8_lossy_owned(message))
    }

    /// What the VGA shows, if it is in text mode and not blank.
    pub fn read_screen_text(&self) -> Option<String> {
        const COLUMNS: usize = 80;
        const ROWS: usize = 25;
        // Bit 0 of the graphics controller's register 6 selects graphics.
        self.qmp.run_monitor_command("o /b 0x3ce 6").ok()?;
        let mode = self.qmp.run_monitor_command("i /b 0x3cf").ok()?;
        u8::from_str_radix(mode.trim().rsplit("0x").next()?, 16)
            .ok()
            .filter(|mode| mode & 1 == 0)?;

        let cells = self.read_physical_bytes(0xb8000, (2 * COLUMNS * ROWS) as u64)?;
        let rows = cells.chunks(2 * COLUMNS).map(|row| {
            let glyphs = row.iter().step_by(2).map(|&byte| match byte {
                0 | 0xff => ' ',
                b' '..=b'~' => byte.into(),
                _ => '·',
            });
            String::from_iter(glyphs).trim_end().to_owned()
        });
        let text = rows.collect::<Vec<_>>().join("\n").trim_matches('\n').to_owned();
        Some(text).filter(|text| !text.is_empty())
    }

    fn dump_memory(&self, command: &str, address: u64, count: u64) -> Option<Vec<u8>> {
        let mut arguments =
            json!({ "val": address, "size": count, "filename": self.transfer.get_path() });
        if command == "memsave" {
            arguments["cpu-index"] = self.cpu.get().into();
        }
        let mut is_saved = |value| {
            arguments["val"] = value;
            self.qmp.call(command, arguments.clone()).ok().flatten().is_some()
        };
        // Older versions of QEMU take a signed address, and newer ones an unsigned one.
        let signed = address.cast_signed();
        (is_saved(signed.into()) || (signed < 0 && is_saved(address.into()))).then_some(())?;
        self.transfer.read_contents().ok().filter(|bytes| bytes.len() as u64 == count)
    }
}
