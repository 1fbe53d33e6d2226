//! The demos: ordinary source files, carried inside the command.

use super::{Build, Elf};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

/// A small program that shows one thing about stacks.
#[derive(Debug)]
pub struct Demo {
    /// Its name after `demo:`.
    pub name: &'static str,
    /// What it shows, in one line.
    pub summary: &'static str,
    /// Its text.
    pub source: &'static str,
    /// What it is built with, unless the user says otherwise.
    pub flags: &'static str,
    /// The ways in which `stackmon demo` runs it.
    pub variants: &'static [Variant],
    extension: &'static str,
}

/// One way to build and run a demo.
#[derive(Debug)]
pub struct Variant {
    /// How it differs from the demo's other variants.
    pub label: &'static str,
    /// More compiler flags.
    pub flags: &'static str,
    /// The stack's size.
    pub stack_bytes: u64,
}

/// Small enough that an overflow's frames can be counted by hand.
const PLAIN: Variant = Variant { label: "", flags: "", stack_bytes: 64 << 10 };

macro_rules! demo {
    ($name:literal . $extension:literal, $flags:literal, $summary:literal) => {
        demo!($name.$extension, $flags, $summary, [PLAIN])
    };
    ($name:literal . $extension:literal, $flags:literal, $summary:literal, $variants:expr) => {
        Demo {
            name: $name,
            summary: $summary,
            source: include_str!(concat!("../../../demos/", $name, ".", $extension)),
            flags: $flags,
            variants: &$variants,
            extension: $extension,
        }
    };
}

/// Every demo, in the order of the lessons.
pub static DEMOS: &[Demo] = &[
    demo!("add"."c", "", "One call: arguments, locals, the return address and the red zone"),
    demo!("many-args"."c", "", "Six arguments go in registers, and the rest on the stack"),
    demo!("nested"."c", "", "Frames form a linked list: last in, first out"),
    demo!("infinite"."c", "", "An endless recursion ends in a double fault"),
    demo!("mutual"."c", "", "Two functions call each other without end"),
    demo!(
        "too-deep"."c",
        "",
        "A correct recursion that needs a large stack",
        [
            Variant { label: "small stack", ..PLAIN },
            Variant { label: "large stack", stack_bytes: 8 << 20, ..PLAIN },
        ]
    ),
    demo!("huge-local"."c", "", "One array overflows the stack, with no recursion"),
    demo!(
        "inline"."c",
        "",
        "Inlining removes a call and its frame, and can cost code",
        [
            Variant { label: "-O0", ..PLAIN },
            Variant { label: "-O1", flags: "-O1", ..PLAIN },
            Variant { label: "forced", flags: "-O1 -DFORCE_INLINE", ..PLAIN },
        ]
    ),
    demo!("bytes"."s", "-m32", "A frame's bytes, in memory order"),
    demo!("birth"."s", "-m32", "A frame from its call to its return"),
    demo!("frameless"."s", "-m32", "A function with no frame pointer"),
    demo!("framed"."s", "-m32", "The same function with a frame pointer and locals"),
    demo!(
        "overrun"."c",
        "-m32",
        "A string copy destroys the return address",
        [
            Variant { label: "32-bit", ..PLAIN },
            Variant { label: "64-bit", flags: "-m64", ..PLAIN },
            Variant { label: "protected", flags: "-fstack-protector-strong", ..PLAIN },
        ]
    ),
    demo!("neighbour"."c", "-m32", "One byte too many changes the variable next door"),
    demo!("msvc-debug"."s", "-m32", "The frame of a Visual C++ debug build"),
];

impl Demo {
    /// One of its variants, built.
    pub fn build_variant(&self, variant: &Variant) -> Result<Elf> {
        Elf::obtain(&[format!("demo:{}", self.name).into()], &Build::default().with(variant.flags))
    }

    /// "overrun (64-bit)".
    pub fn format_title(&self, variant: &Variant) -> String {
        match variant.label {
            "" => self.name.to_owned(),
            label => format!("{} ({label})", self.name),
        }
    }

    /// Where its source is in the repository, which is also what its debug information says.
    pub fn get_path(&self) -> PathBuf {
        Path::new("demos").join(self.file_name())
    }

    /// The end of that path, which is all that clang's assembler keeps of it.
    pub fn file_name(&self) -> PathBuf {
        Path::new(self.name).with_extension(self.extension)
    }
}

/// The demo that the user means by `name`.
pub fn find_demo(name: &str) -> Result<&'static Demo> {
    DEMOS.iter().find(|demo| demo.name.eq_ignore_ascii_case(name)).with_context(|| {
        let names: Vec<_> = DEMOS.iter().map(|demo| demo.name).collect();
        format!("there is no demo called `{name}`; choose from {}", names.join(", "))
    })
}
