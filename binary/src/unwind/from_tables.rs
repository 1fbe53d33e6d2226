//! Rules from `.eh_frame` and `.debug_frame`.

use super::KnownRegisters;
use super::rule::{Formula, Rule, Saved};
use crate::{Binary, Reader};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, FrameDescriptionEntry, RegisterRule,
    UnwindContext, UnwindExpression, UnwindSection,
};
use object::{Object, ObjectSection};
use stackmon::Width;
use std::ops::Range;

pub(crate) struct Tables {
    eh_frame: Table<EhFrame<Reader>>,
    /// Bare-metal targets write their rules here.
    debug_frame: Table<DebugFrame<Reader>>,
}

struct Table<Section> {
    section: Section,
    bases: BaseAddresses,
    /// Link addresses and the offset of their entry, sorted. Static programs have no
    /// `.eh_frame_hdr` to do this for us.
    index: Vec<(Range<u64>, usize)>,
}

/// What the unwind rules say of rsp over a run of instructions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StackRow {
    /// The instructions.
    pub addresses: Range<u64>,
    /// How far rsp is below the frame's top; `None` where the top is found some other way.
    pub depth: Option<i64>,
    /// Pushed arguments, which the unwinder removes before it enters a landing pad.
    pub argument_bytes: u64,
}

impl Binary {
    /// The rows, in order, of the one of [`Self::described_functions`] that holds `address`.
    pub fn stack_rows(&self, address: u64) -> Vec<StackRow> {
        let Tables { eh_frame, debug_frame } = self.tables();
        let address = address.wrapping_sub(self.load_offset());
        let rows = eh_frame.stack_rows(self, address);
        rows.or_else(|| debug_frame.stack_rows(self, address)).unwrap_or_default()
    }

    /// Where the function that holds `address` starts, and where its table of landing pads is.
    pub(super) fn exception_table(&self, address: u64) -> Option<(u64, u64)> {
        let entry = self.tables().eh_frame.entry(address.wrapping_sub(self.load_offset()))?;
        let table = self.shifted(&(entry.initial_address()..entry.lsda()?.direct().ok()?));
        Some((table.start, table.end))
    }

    /// The ranges of code that have unwind rules. These are functions, even in a stripped file.
    pub fn described_functions(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        let Tables { eh_frame, debug_frame } = self.tables();
        eh_frame.index.iter().chain(&debug_frame.index).map(|(range, _)| self.shifted(range))
    }

    /// The one of [`Self::described_functions`] that holds `address`.
    pub fn described_function(&self, address: u64) -> Option<Range<u64>> {
        let Tables { eh_frame, debug_frame } = self.tables();
        let address = address.wrapping_sub(self.load_offset());
        let (range, _) = eh_frame.find(address).or_else(|| debug_frame.find(address))?;
        Some(self.shifted(range))
    }

    pub(super) fn table_rule(&self, address: u64) -> Option<Rule> {
        let Tables { eh_frame, debug_frame } = self.tables();
        let address = address.wrapping_sub(self.load_offset());
        eh_frame.rule(address, self.width()).or_else(|| debug_frame.rule(address, self.width()))
    }

    fn shifted(&self, range: &Range<u64>) -> Range<u64> {
        range.start.wrapping_add(self.load_offset())..range.end.wrapping_add(self.load_offset())
    }

    fn tables(&self) -> &Tables {
        self.tables.get_or_init(|| {
            let object = self.object();
            let address = |name| object.section_by_name(name).map_or(0, |found| found.address());
            let bases = BaseAddresses::default()
                .set_eh_frame(address(".eh_frame"))
                .set_text(address(".text"))
                .set_got(address(".got"));
            let mut eh_frame = EhFrame::from(self.section(&object, ".eh_frame"));
            let mut debug_frame = DebugFrame::from(self.section(&object, ".debug_frame"));
            eh_frame.set_address_size(self.width().get_byte_count() as u8);
            debug_frame.set_address_size(self.width().get_byte_count() as u8);
            Tables {
                eh_frame: Table::new(self, eh_frame, bases.clone()),
                debug_frame: Table::new(self, debug_frame, bases),
            }
        })
    }
}

impl<Section: UnwindSection<Reader>> Table<Section> {
    fn new(binary: &Binary, section: Section, bases: BaseAddresses) -> Self {
        let mut index = Vec::new();
        let mut entries = section.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(Section::cie_from_offset)
                // The linker moves the rules of code that it discards to address 0.
                && let start = entry.initial_address().wrapping_add(binary.load_offset())
                && binary.segment_at(start).is_some_and(|segment| segment.protection.execute)
                && entry.len() > 0
            {
                index.push((entry.initial_address()..entry.end_address(), entry.offset()));
            }
        }
        index.sort_unstable_by_key(|(range, _)| range.start);
        Self { section, bases, index }
    }

    fn find(&self, address: u64) -> Option<&(Range<u64>, usize)> {
        let after = self.index.partition_point(|(range, _)| range.start <= address);
        self.index[..after].last().filter(|(range, _)| range.contains(&address))
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<Reader>> {
        let &(_, offset) = self.find(address)?;
        self.section.fde_from_offset(&self.bases, offset.into(), Section::cie_from_offset).ok()
    }

    fn stack_rows(&self, binary: &Binary, address: u64) -> Option<Vec<StackRow>> {
        let entry = self.entry(address)?;
        let mut context = UnwindContext::new();
        let mut table = entry.rows(&self.section, &self.bases, &mut context).ok()?;
        let is_rsp = |register| {
            KnownRegisters::index_of(register, binary.width()) == Some(stackmon::Registers::RSP)
        };
        let mut rows = Vec::new();
        while let Ok(Some(row)) = table.next_row() {
            rows.push(StackRow {
                addresses: binary.shifted(&(row.start_address()..row.end_address())),
                depth: match *row.cfa() {
                    CfaRule::RegisterAndOffset { register, offset } if is_rsp(register) => {
                        Some(offset)
                    }
                    _ => None,
                },
                argument_bytes: row.saved_args_size(),
            });
        }
        Some(rows)
    }

    fn rule(&self, address: u64, width: Width) -> Option<Rule> {
        let entry = self.entry(address)?;
        let mut context = UnwindContext::new();
        let row = entry
            .unwind_info_for_address(&self.section, &self.bases, &mut context, address)
            .ok()?;

        let in_register = |register, offset| {
            Some(Formula::Register { index: KnownRegisters::index_of(register, width)?, offset })
        };
        let computed = |expression: &UnwindExpression<usize>| {
            Some(Formula::Expression(expression.get(&self.section).ok()?, entry.cie().encoding()))
        };
        let saved = |register, rule: &RegisterRule<usize>| match *rule {
            RegisterRule::Offset(offset) => Some(Saved::At(Formula::Top { offset })),
            RegisterRule::ValOffset(offset) => Some(Saved::Is(Formula::Top { offset })),
            RegisterRule::SameValue => in_register(register, 0).map(Saved::Is),
            RegisterRule::Register(other) => in_register(other, 0).map(Saved::Is),
            RegisterRule::Expression(ref expression) => computed(expression).map(Saved::At),
            RegisterRule::ValExpression(ref expression) => computed(expression).map(Saved::Is),
            _ => None,
        };
        let return_register = entry.cie().return_address_register();
        Some(Rule {
            top: match *row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => in_register(register, offset)?,
                CfaRule::Expression(ref expression) => computed(expression)?,
            },
            return_address: match row.register(return_register)? {
                RegisterRule::Undefined => None,
                rule => Some(saved(return_register, &rule)?),
            },
            saved: row
                .registers()
                .filter_map(|(register, rule)| {
                    Some((KnownRegisters::index_of(*register, width)?, saved(*register, rule)))
                })
                .collect(),
        })
    }
}
