//! What the machine code says of the user's functions, without a run.

use crate::analysis::layout::Code;
use crate::backtrace::{file_and_line, is_users};
use anyhow::{Context, Result};
use iced_x86::Mnemonic;
use serde::Serialize;
use stackmon_binary::{Binary, Place};
use stackmon_bound::{Entry, Settings};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

/// One of the user's functions, with its clones and cold parts.
#[derive(Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Function {
    pub function: String,
    pub symbol: String,
    /// Such as "tree.c:14".
    #[serde(skip)]
    pub location: String,
    /// With `symbol`, it tells apart static functions of one name.
    #[serde(skip)]
    pub file: Option<String>,
    pub frame_bytes: Option<u64>,
    pub frame_grows: bool,
    pub code_bytes: u64,
    pub leaf: bool,
}

/// One call in the user's functions that the compiler replaced with the callee's body.
#[derive(Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Inlined {
    pub function: String,
    pub into: String,
    pub line: Option<u32>,
    pub library: bool,
}

/// A program's code, parted into the user's and the libraries'.
pub struct CodePartition<'a> {
    pub binary: &'a Binary,
    /// Without lines, all of it counts as the user's.
    pub has_lines: bool,
    code: Code<'a>,
    /// Lowest first.
    own: Vec<&'a stackmon_binary::Function>,
}

impl<'a> CodePartition<'a> {
    pub fn new(binary: &'a Binary) -> Self {
        let code = Code::new(binary);
        let all = binary.functions().iter();
        let own =
            all.filter(|function| !code.get_site(function.addresses.start).is_library).collect();
        Self { binary, has_lines: code.has_lines(), code, own }
    }

    pub fn is_own(&self, address: u64) -> bool {
        let after = self.own.partition_point(|function| function.addresses.start <= address);
        !self.has_lines || self.own[..after].last().is_some_and(|it| address < it.addresses.end)
    }

    /// The stretches of code in which a branch can change sides.
    pub fn iter_code_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let functions = self.binary.functions().iter().map(|function| function.addresses.clone());
        // The linker's stubs have no symbols.
        let stubs = self.binary.sections().into_iter().filter(|it| it.name.ends_with("plt"));
        let stubs = stubs.filter(|it| it.is_code).map(|section| section.addresses);
        functions.chain(stubs).filter(|_| self.has_lines)
    }

    /// The user's, and then the libraries'.
    pub fn code_bytes(&self) -> [u64; 2] {
        let all = self.binary.functions().iter().map(get_code_size).sum::<u64>();
        let own = self.own.iter().copied().map(get_code_size).sum();
        [own, all - own]
    }

    /// By name.
    pub fn analyse_functions(&self) -> Result<Vec<Function>> {
        let entry = [Entry::at(self.binary.entry())];
        let bounds = stackmon_bound::analyse(self.binary, &entry, &Settings::default(), None);
        let bounds = bounds.context("cannot read the frames from the code")?.concat();
        let frames = bounds.iter().flat_map(|bound| &bound.frames);
        let parts = frames.flat_map(|frame| &frame.parts);
        let frames: HashMap<_, _> = parts.map(|part| (part.address, part)).collect();

        let mut named = BTreeMap::new();
        for part in &self.own {
            let owner = self.binary.places(part.addresses.start).pop().unwrap_or_default();
            let key = (part.name(), part.original(), owner.file.clone());
            let function = named.entry(key).or_insert_with(|| Function {
                function: part.name(),
                symbol: part.original().to_owned(),
                location: file_and_line(&owner),
                file: owner.file,
                frame_bytes: None,
                frame_grows: false,
                code_bytes: 0,
                leaf: true,
            });
            if let Some(frame) = frames.get(&part.addresses.start) {
                function.frame_bytes = function.frame_bytes.max(Some(frame.bytes));
                function.frame_grows |= frame.grows;
            }
            function.code_bytes += get_code_size(part);
            function.leaf &=
                self.code.iter_instructions(part).all(|it| it.mnemonic() != Mnemonic::Call);
        }
        Ok(named.into_values().collect())
    }

    pub fn list_inlined_calls(&self) -> Vec<Inlined> {
        // A function's cold part has the same debug information as the rest of it.
        let owners = self.own.iter().filter(|it| !it.symbol.contains(".cold"));
        let calls = owners.flat_map(|function| self.binary.inlined_calls(function));
        let inlined = calls.map(|call| Inlined {
            library: !is_users(&Place { file: call.file, ..Place::default() }),
            function: call.function,
            into: call.into,
            line: call.line,
        });
        inlined.collect()
    }
}

fn get_code_size(function: &stackmon_binary::Function) -> u64 {
    function.addresses.end - function.addresses.start
}
