//! The registers as gdb wants them. Its manual names them under "i386 Features".

use crate::runner::register_name;
use stackmon::{Registers, Width};
use stackmon_binary::variables::{X87_OFFSET, XMM_OFFSET, little_endian};
use stackmon_sim::Machine;
use std::fmt::Write;

/// Where `fxsave` puts things.
const TAG_OFFSET: usize = 4;
const MXCSR_OFFSET: usize = 24;

const FLAGS: [(&str, u8); 9] = [
    ("CF", 0),
    ("PF", 2),
    ("AF", 4),
    ("ZF", 6),
    ("SF", 7),
    ("TF", 8),
    ("IF", 9),
    ("DF", 10),
    ("OF", 11),
];
const LANES: [(&str, &str, u8); 6] = [
    ("v4_float", "ieee_single", 4),
    ("v2_double", "ieee_double", 2),
    ("v16_int8", "int8", 16),
    ("v8_int16", "int16", 8),
    ("v4_int32", "int32", 4),
    ("v2_int64", "int64", 2),
];

/// One register of gdb's `g` packet.
struct Register {
    feature: &'static str,
    name: String,
    bytes: usize,
    type_name: &'static str,
    home: RegisterSource,
}

#[derive(Clone, Copy)]
enum RegisterSource {
    General(usize),
    Rip,
    Flags,
    Selector(usize),
    SegmentBase(usize),
    /// An offset into the `fxsave` image, and a length.
    Float(usize, usize),
    Tags,
    Constant(u64),
}

/// All of them, in the order of the packet.
pub struct Layout {
    width: Width,
    all: Vec<Register>,
}

impl Layout {
    pub fn new(width: Width) -> Self {
        let (word, is_wide) = (width.get_byte_count() as usize, width == Width::Bits64);
        let (count, mut all) = (2 * word, Vec::new());
        let mut add = |feature, name: &str, bytes, type_name, home| {
            all.push(Register { feature, name: name.to_owned(), bytes, type_name, home });
        };
        for index in 0..count {
            // Only the 64-bit list puts rbx second and rsp last.
            let index = *[0, 3, 1, 2, 6, 7, 5, 4].get(index).filter(|_| is_wide).unwrap_or(&index);
            let is_pointer = [Registers::RSP, Registers::RBP].contains(&index);
            let type_name = if is_pointer { "data_ptr" } else { "int" };
            add(
                "core",
                &register_name(index, width),
                word,
                type_name,
                RegisterSource::General(index),
            );
        }
        add("core", if is_wide { "rip" } else { "eip" }, word, "code_ptr", RegisterSource::Rip);
        add("core", "eflags", 4, "eflags", RegisterSource::Flags);
        for (name, index) in [("cs", 1), ("ss", 2), ("ds", 3), ("es", 0), ("fs", 4), ("gs", 5)] {
            add("core", name, 4, "int", RegisterSource::Selector(index));
        }
        for index in 0..8 {
            let home = RegisterSource::Float(X87_OFFSET + 16 * index, 10);
            add("core", &format!("st{index}"), 10, "i387_ext", home);
        }
        add("core", "fctrl", 4, "int", RegisterSource::Float(0, 2));
        add("core", "fstat", 4, "int", RegisterSource::Float(2, 2));
        add("core", "ftag", 4, "int", RegisterSource::Tags);
        for name in ["fiseg", "fioff", "foseg", "fooff", "fop"] {
            add("core", name, 4, "int", RegisterSource::Constant(0));
        }
        for index in 0..count {
            let home = RegisterSource::Float(XMM_OFFSET + 16 * index, 16);
            add("sse", &format!("xmm{index}"), 16, "vec128", home);
        }
        add("sse", "mxcsr", 4, "int", RegisterSource::Float(MXCSR_OFFSET, 4));
        // -1 says that no system call is to be restarted.
        let original = format!("orig_{}", register_name(0, width));
        add("linux", &original, word, "int", RegisterSource::Constant(u64::MAX));
        // gdb 13 fails an assertion if a 32-bit Linux target has these.
        for (name, index) in [("fs_base", 4), ("gs_base", 5)].into_iter().filter(|_| is_wide) {
            add("segments", name, word, "int", RegisterSource::SegmentBase(index));
        }
        Self { width, all }
    }

    /// The target description.
    pub fn to_target_xml(&self) -> String {
        let architecture = if self.width == Width::Bits64 { "i386:x86-64" } else { "i386" };
        let mut xml =
            format!("<target><architecture>{architecture}</architecture><osabi>GNU/Linux</osabi>");
        for group in self.all.chunk_by(|one, next| one.feature == next.feature) {
            let (feature, types) = (group[0].feature, types_of(group[0].feature));
            let _ = write!(xml, r#"<feature name="org.gnu.gdb.i386.{feature}">{types}"#);
            for Register { name, bytes, type_name, .. } in group {
                let bits = 8 * bytes;
                let _ = write!(xml, r#"<reg name="{name}" bitsize="{bits}" type="{type_name}"/>"#);
            }
            xml += "</feature>";
        }
        xml + "</target>"
    }

    pub fn read(&self, machine: &Machine) -> Vec<u8> {
        let (registers, floats) = (machine.registers(), machine.fxsave());
        let value = |home| match home {
            RegisterSource::General(index) => registers.general[index].into(),
            RegisterSource::Rip => registers.rip.into(),
            RegisterSource::Flags => registers.rflags.into(),
            RegisterSource::Selector(index) => machine.selectors()[index].into(),
            RegisterSource::SegmentBase(index) => machine.segment_bases()[index].into(),
            RegisterSource::Float(offset, length) => little_endian(&floats[offset..][..length]),
            RegisterSource::Tags => full_tags(&floats).into(),
            RegisterSource::Constant(value) => value.into(),
        };
        let bytes = |it: &Register| u128::to_le_bytes(value(it.home)).into_iter().take(it.bytes);
        self.all.iter().flat_map(bytes).collect()
    }

    /// Segments keep their values. Changes nothing if `packet` is too short.
    pub fn write(&self, machine: &mut Machine, mut packet: &[u8]) -> Option<()> {
        let (mut registers, mut floats) = (machine.registers(), machine.fxsave());
        for register in &self.all {
            let bytes = packet.split_off(..register.bytes)?;
            let value = little_endian(bytes) as u64;
            match register.home {
                RegisterSource::General(index) => registers.general[index] = value,
                RegisterSource::Rip => registers.rip = value,
                RegisterSource::Flags => registers.rflags = value,
                RegisterSource::Float(at, length) => {
                    floats[at..][..length].copy_from_slice(&bytes[..length])
                }
                RegisterSource::Tags => {
                    let is_used = |index: &u8| value >> (2 * index) & 3 != 3;
                    floats[TAG_OFFSET] = (0..8).filter(is_used).map(|index| 1 << index).sum();
                }
                RegisterSource::Selector(_)
                | RegisterSource::SegmentBase(_)
                | RegisterSource::Constant(_) => {}
            }
        }
        machine.set_registers(&registers);
        machine.fxrstor(&floats);
        Some(())
    }
}

fn types_of(feature: &str) -> String {
    match feature {
        "core" => {
            let field =
                |(name, bit)| format!(r#"<field name="{name}" start="{bit}" end="{bit}"/>"#);
            format!(r#"<flags id="eflags" size="4">{}</flags>"#, FLAGS.map(field).concat())
        }
        "sse" => {
            let vector =
                |(id, lane, n)| format!(r#"<vector id="{id}" type="{lane}" count="{n}"/>"#);
            let field = |(id, _, _)| format!(r#"<field name="{id}" type="{id}"/>"#);
            let (vectors, fields) = (LANES.map(vector).concat(), LANES.map(field).concat());
            let whole = r#"<field name="uint128" type="uint128"/>"#;
            format!(r#"{vectors}<union id="vec128">{fields}{whole}</union>"#)
        }
        _ => String::new(),
    }
}

/// `fxsave` keeps one bit for each x87 register. gdb wants two: valid, zero, special or empty.
fn full_tags(floats: &[u8; 512]) -> u16 {
    let top = usize::from(floats[3] >> 3 & 7);
    let tag = |physical: usize| {
        let bits = little_endian(&floats[X87_OFFSET + 16 * ((physical + 8 - top) % 8)..][..10]);
        match ((bits >> 64) as u16 & 0x7fff, bits as u64) {
            _ if floats[TAG_OFFSET] >> physical & 1 == 0 => 3,
            (0, 0) => 1,
            (1..0x7fff, significand) if significand >> 63 == 1 => 0,
            _ => 2,
        }
    };
    (0..8).map(|physical| tag(physical) << (2 * physical)).sum()
}
