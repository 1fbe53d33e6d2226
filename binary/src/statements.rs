//! From the source to addresses: where lines and function bodies begin, and what was inlined.

use crate::entries::Entry;
use crate::{Binary, Function, Place};
use iced_x86::{Mnemonic, OpKind, Register};
use std::collections::HashSet;
use std::path::Path;

/// How far below a line without code the next statement is looked for.
const MAX_SKIPPED_LINES: u32 = 20;

/// A row of the line table at which a debugger may stop.
#[derive(Clone, Copy)]
pub(crate) struct Statement {
    address: u64,
    line: u32,
    ends_prologue: bool,
}

/// A call that the compiler replaced with the callee's body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InlinedCall {
    /// The callee.
    pub function: String,
    /// The file that declares the callee.
    pub file: Option<String>,
    /// The caller, which may itself have been inlined.
    pub into: String,
    /// The line of the call.
    pub line: Option<u32>,
    /// The callee's first instruction, if any is left.
    pub address: Option<u64>,
}

impl Place {
    /// Whether it is in an assembler's source, where every instruction is a statement.
    pub fn is_assembly(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.ends_with(".s") || file.ends_with(".S"))
    }
}

impl Binary {
    /// The first instruction after `function` has built its frame and stored its parameters.
    pub fn body_of(&self, function: &Function) -> u64 {
        let (all, code) = (self.statements(), &function.addresses);
        let own = &all[all.partition_point(|row| row.address < code.start)..];
        let own = &own[..own.partition_point(|row| row.address < code.end)];
        match own {
            [first, second, ..] if !self.places(code.start)[0].is_assembly() => {
                let marked = own.iter().find(|row| row.ends_prologue);
                // A stack protector's set-up is a second statement on the opening line.
                let on_next_line = own.iter().take(3).find(|row| row.line != first.line);
                marked.or(on_next_line).unwrap_or(second).address
            }
            _ => self.after_plain_prologue(code.start),
        }
    }

    /// Where `line` of the file whose path ends in `file` begins, once for each copy of its code.
    /// A line without code stands for the next one that has some.
    pub fn addresses_of_line(&self, file: &Path, line: u32) -> Vec<u64> {
        let is_in_file =
            |place: &Place| place.file.as_ref().is_some_and(|path| Path::new(path).ends_with(file));
        let starts_of = |line| {
            let mut copies = HashSet::new();
            let rows = self.statements().iter().filter(|row| row.line == line);
            let starts = rows.filter_map(|row| {
                let (places, function) = (self.places(row.address), self.function_at(row.address)?);
                let level = places.iter().position(is_in_file)?;
                let is_header = row.address == function.addresses.start && !places[0].is_assembly();
                copies
                    .insert((function.addresses.start, places[level + 1..].to_vec()))
                    .then(|| if is_header { self.body_of(function) } else { row.address })
            });
            Some(starts.collect::<Vec<_>>()).filter(|starts| !starts.is_empty())
        };
        (line..=line.saturating_add(MAX_SKIPPED_LINES)).find_map(starts_of).unwrap_or_default()
    }

    /// Every call that was inlined into `function`, at any depth.
    pub fn inlined_calls(&self, function: &Function) -> Vec<InlinedCall> {
        let entry = self.function_entry(function.addresses.start);
        let mut open: Vec<(Entry, _)> = Vec::from_iter(entry.map(|entry| (entry, function.name())));
        let mut calls = Vec::new();
        while let Some((scope, into)) = open.pop() {
            for child in scope.children() {
                if child.tag() == gimli::DW_TAG_lexical_block {
                    open.push((child, into.clone()));
                } else if child.tag() == gimli::DW_TAG_inlined_subroutine {
                    let function = child.function_name().unwrap_or_default();
                    let line = child.number(gimli::DW_AT_call_line).map(|line| line as u32);
                    let code = child.ranges().into_iter().find(|range| !range.is_empty());
                    let address = code.map(|code| code.start.wrapping_add(self.load_offset()));
                    let (file, into) = (child.declaring_file(), into.clone());
                    open.push((child, function.clone()));
                    calls.push(InlinedCall { function, file, into, line, address });
                }
            }
        }
        calls.sort_by_key(|call| call.line);
        calls
    }

    /// Skips `push rbp`, `mov rbp, rsp` and `sub rsp, N`, as far as they are there.
    fn after_plain_prologue(&self, start: u64) -> u64 {
        let mut code = self.decoder_at(start).into_iter().peekable();
        code.next_if(|first| matches!(first.mnemonic(), Mnemonic::Endbr32 | Mnemonic::Endbr64));
        let prologue = [
            (Mnemonic::Push, Register::RBP),
            (Mnemonic::Mov, Register::RBP),
            (Mnemonic::Sub, Register::RSP),
        ];
        let present = code.zip(prologue).take_while(|(found, (mnemonic, register))| {
            (found.mnemonic(), found.op0_kind()) == (*mnemonic, OpKind::Register)
                && found.op0_register().full_register() == *register
        });
        present.last().map_or(start, |(last, _)| last.next_ip())
    }

    /// Sorted by address.
    fn statements(&self) -> &[Statement] {
        self.statements.get_or_init(|| {
            let (dwarf, mut statements) = (self.dwarf(), Vec::new());
            let units = dwarf.units().map_while(|header| dwarf.unit(header.ok()?).ok());
            for mut rows in units.filter_map(|unit| Some(unit.line_program?.rows())) {
                while let Ok(Some((_, row))) = rows.next_row() {
                    let line = row.line().filter(|_| row.is_stmt() && !row.end_sequence());
                    statements.extend(line.map(|line| Statement {
                        address: row.address().wrapping_add(self.load_offset()),
                        line: line.get() as u32,
                        ends_prologue: row.prologue_end(),
                    }));
                }
            }
            statements.sort_by_key(|statement| statement.address);
            statements
        })
    }
}
