//! One pass over all code and data, for the addresses that they name.

use crate::frame::{Target, register_number};
use crate::image::{Extent, Image, Word, is_got, is_plt};
use crate::ranges::{find_gaps, merge_ranges};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use stackmon_binary::{Linked, Section};
use std::cell::OnceCell;
use std::ops::Range;

pub(crate) struct Mentions<'a> {
    image: &'a Image<'a>,
    found: OnceCell<Found>,
    cold_parts: OnceCell<Vec<ColdPart>>,
}

#[derive(Default)]
pub(super) struct Found {
    /// Code addresses and imports that instructions name, other than to call them.
    pub in_code: Vec<Mention>,
    /// The words of data that hold such a thing, by address.
    pub in_data: Vec<(u64, Word)>,
    /// The addresses of data that anything names, sorted.
    pub data: Vec<u64>,
    /// Where tables of offsets from their own start begin, sorted.
    tables: Vec<u64>,
    /// Every code address among the first two, sorted.
    labels: Vec<u64>,
    /// The calls, and the jumps that leave their function.
    calls: Vec<DirectCall>,
    has_interrupt_return: bool,
}

/// A cold part that no symbol ties to a function, and that holds a label whose address is taken.
pub(crate) struct ColdPart {
    pub addresses: Range<u64>,
    /// The function into whose middle it jumps, if it does.
    pub parent: Option<u64>,
}

struct DirectCall {
    site: u64,
    /// Code, or a slot of the GOT.
    target: u64,
}

/// An address that an operand may stand for.
pub(crate) struct NamedAddress {
    pub address: u64,
    /// Whether the instruction accesses the memory there.
    pub is_loaded: bool,
}

pub(super) struct Mention {
    pub instruction: Range<u64>,
    pub word: Word,
    /// Where the instruction puts it, if that is all that it does.
    pub register: Option<usize>,
}

impl<'a> Mentions<'a> {
    pub fn new(image: &'a Image<'a>) -> Self {
        Self { image, found: OnceCell::new(), cold_parts: OnceCell::new() }
    }

    /// The addresses in `code` that something names, sorted.
    pub fn labels(&self, code: Range<u64>) -> &[u64] {
        let labels = &self.found().labels;
        let [start, end] = [code.start, code.end].map(|at| labels.partition_point(|&one| one < at));
        &labels[start..end.max(start)]
    }

    /// Whether any code ends in `iret`, as an interrupt handler does.
    pub fn has_interrupt_handler(&self) -> bool {
        self.found().has_interrupt_return
    }

    /// Whether anything names the data at `address`.
    pub fn is_named(&self, address: u64) -> bool {
        self.found().data.binary_search(&address).is_ok()
    }

    /// The cold parts that any computed `goto` may lead into, for all that their names say.
    pub fn get_anonymous_cold_parts(&self) -> &[ColdPart] {
        let image = self.image;
        self.cold_parts.get_or_init(|| {
            let labels = self.found().labels.iter();
            let mut extents = Vec::from_iter(labels.filter_map(|&label| image.extent_at(label)));
            extents.dedup();
            extents.retain(|extent| match image.symbol(extent.addresses.start) {
                "" => image.starts_with_frame(extent.addresses.start),
                symbol => extent.is_cold && !image.has_other_parent(symbol, extent.addresses.start),
            });
            let describe = |Extent { addresses, .. }| ColdPart {
                parent: image.find_jump_parent(&addresses),
                addresses,
            };
            extents.into_iter().map(describe).collect()
        })
    }

    /// Whether some code or data takes the address of `target`.
    pub fn is_taken(&self, target: Target) -> bool {
        let found = self.found();
        self.list_addresses_of(target).into_iter().any(|address| match target {
            Target::Linked(slot) if slot == address => {
                let words = found.in_code.iter().map(|one| one.word);
                words
                    .chain(found.in_data.iter().map(|one| one.1))
                    .any(|word| word == Word::Linked(slot))
            }
            _ => found.labels.binary_search(&address).is_ok(),
        })
    }

    /// The instructions that call `target` or jump to it, other than through a pointer.
    pub fn list_calls_to(&self, target: Target) -> Vec<u64> {
        let addresses = self.list_addresses_of(target);
        let calls = self.found().calls.iter().filter(|call| addresses.contains(&call.target));
        calls.map(|call| call.site).collect()
    }

    /// Its own address, and those of the slots of the GOT and the PLT stubs that lead to it.
    fn list_addresses_of(&self, target: Target) -> Vec<u64> {
        const STUB_ALIGNMENT: usize = 8;
        let image = self.image;
        let list_slots = |is_kind: fn(&Section) -> bool, step: usize| {
            let sections = image.sections.iter().filter(move |section| is_kind(section));
            sections.flat_map(move |it| {
                (it.addresses.start..).take(image.contents(it).len()).step_by(step)
            })
        };
        let leads_to_target = |word| Target::of(word, image) == Some(target);
        let stubs =
            list_slots(is_plt, STUB_ALIGNMENT).filter(|&stub| leads_to_target(Word::Number(stub)));
        let slots = list_slots(is_got, image.word as usize)
            .filter(|&slot| image.initial(slot, image.word).is_some_and(leads_to_target));
        let own = match target {
            Target::Function(address) | Target::Linked(address) => Some(address),
            _ => None,
        };
        stubs.chain(slots).chain(own).collect()
    }

    /// The start of the next table of relative jumps.
    pub fn table_after(&self, address: u64) -> Option<u64> {
        let tables = &self.found().tables;
        tables.get(tables.partition_point(|&table| table <= address)).copied()
    }

    pub(super) fn found(&self) -> &Found {
        self.found.get_or_init(|| Found::search(self.image))
    }
}

impl Found {
    pub fn list_mentions_in(&self, code: Range<u64>) -> &[Mention] {
        let [start, end] = [code.start, code.end]
            .map(|address| self.in_code.partition_point(|one| one.instruction.start < address));
        &self.in_code[start..end.max(start)]
    }

    pub fn refers_to(&self, data: Range<u64>) -> bool {
        let first = self.data.partition_point(|&address| address < data.start);
        self.data.get(first).is_some_and(|&address| address < data.end)
    }

    fn search(image: &Image) -> Self {
        let mut found = Self::default();
        let binary = image.binary;
        let named = binary.functions().iter().map(|function| function.addresses.start);
        let mut starts: Vec<_> =
            named.chain(binary.described_functions().map(|one| one.start)).collect();
        starts.sort_unstable();
        let sized = binary.functions().iter().filter(|function| function.has_size);
        let mut sized_functions = Vec::from_iter(
            sized.map(|it| it.addresses.clone()).chain(binary.described_functions()),
        );
        merge_ranges(&mut sized_functions);

        // These name functions for the loader or the unwinder, not for the program.
        let is_bookkeeping = |section: &Section| {
            section.is_metadata
                || is_got(section)
                || is_plt(section)
                || matches!(&section.name[..], ".eh_frame" | ".eh_frame_hdr" | ".gcc_except_table")
        };
        let mut searched_to = 0;
        for section in image.sections.iter().filter(|section| !is_bookkeeping(section)) {
            // Thread-local sections overlap their neighbours, and damaged ones may all overlap.
            if section.addresses.end <= searched_to {
                continue;
            }
            searched_to = section.addresses.start + image.contents(section).len() as u64;
            if section.is_code {
                found.search_code(image, section.addresses.start..searched_to, &starts);
            }
            if !binary.is_position_independent() {
                let all = section.addresses.start..searched_to;
                let data =
                    if section.is_code { find_gaps(&all, &sized_functions) } else { vec![all] };
                data.into_iter().for_each(|addresses| found.search_data(image, addresses));
            }
        }
        for relocation in image.relocations.iter().filter(|one| !image.is_in_got(one.slot)) {
            if let Some(word) =
                image.initial(relocation.slot, image.word).filter(|&word| found.sort(image, word))
            {
                found.in_data.push((relocation.slot, word));
            }
        }

        let words =
            found.in_code.iter().map(|one| one.word).chain(found.in_data.iter().map(|one| one.1));
        found.labels = words.filter_map(Word::number).collect();
        found.in_data.sort_unstable();
        found.in_code.sort_by_key(|mention| mention.instruction.start);
        for list in [&mut found.data, &mut found.tables, &mut found.labels] {
            list.sort_unstable();
            list.dedup();
        }
        found
    }

    /// Says whether `word` may lead to code, and notes it if it is the address of data.
    fn sort(&mut self, image: &Image, word: Word) -> bool {
        match word {
            Word::Linked(slot) => !matches!(
                image.relocation_at(slot),
                Some(Linked::Import { may_be_code: false, .. })
            ),
            Word::Number(address) => {
                // A loop that runs backwards starts just past the end of its table.
                let section =
                    image.section_at(address).or(image.section_at(address.wrapping_sub(1)));
                self.data.extend(section.map(|_| address));
                image.is_code(address)
            }
        }
    }

    fn search_code(&mut self, image: &Image, code: Range<u64>, starts: &[u64]) {
        let mut instruction = Instruction::default();
        let mut start = code.start;
        // Decoding begins afresh at each function, in case there was data before it.
        while start < code.end {
            let next = starts.get(starts.partition_point(|&one| one <= start));
            let function = start..next.map_or(code.end, |&next| next.min(code.end));
            let mut decoder = image.binary.decoder_at(start);
            while decoder.can_decode() && decoder.ip() < function.end {
                decoder.decode_out(&mut instruction);
                self.has_interrupt_return |=
                    matches!(instruction.mnemonic(), Mnemonic::Iretd | Mnemonic::Iretq);
                if matches!(instruction.op0_kind(), OpKind::NearBranch32 | OpKind::NearBranch64) {
                    let target = instruction.near_branch_target();
                    if !(function.start + 1..function.end).contains(&target)
                        || instruction.is_call_near()
                    {
                        self.calls.push(DirectCall { site: instruction.ip(), target });
                    }
                } else if !matches!(
                    instruction.mnemonic(),
                    Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Nop
                ) {
                    for named in list_named_addresses(image, &instruction) {
                        self.note(image, &instruction, named, &function);
                    }
                }
            }
            start = function.end;
        }
    }

    fn note(
        &mut self,
        image: &Image,
        instruction: &Instruction,
        named: NamedAddress,
        function: &Range<u64>,
    ) {
        let NamedAddress { address, is_loaded } = named;
        let mnemonic = instruction.mnemonic();
        let word = match image.is_in_got(address) {
            true if matches!(mnemonic, Mnemonic::Call | Mnemonic::Jmp) => {
                return self.calls.push(DirectCall { site: instruction.ip(), target: address });
            }
            true if is_loaded || image.word == 8 => image.initial(address, image.word),
            false if is_loaded => return self.data.push(address),
            _ => Some(Word::Number(address)),
        };
        if mnemonic == Mnemonic::Lea && image.word == 8 {
            let arm = image
                .binary
                .number_at(address, 4)
                .map(|offset| address.wrapping_add(offset as i32 as u64));
            self.tables.extend(
                arm.filter(|arm| {
                    (function.start..=function.end).contains(arm) && !function.contains(&address)
                })
                .map(|_| address),
            );
        }
        if let Some(word) = word.filter(|&word| self.sort(image, word)) {
            let is_copy = matches!(mnemonic, Mnemonic::Mov | Mnemonic::Lea);
            let register = register_number(instruction.op0_register()).filter(|_| is_copy);
            self.in_code.push(Mention {
                instruction: instruction.ip()..instruction.next_ip(),
                word,
                register,
            });
        }
    }

    /// Without relocations, any word that equals an address must be taken for one.
    fn search_data(&mut self, image: &Image, addresses: Range<u64>) {
        let (Some(first), Some(last)) = (image.sections.first(), image.sections.last()) else {
            return;
        };
        let loaded = first.addresses.start.max(1)..last.addresses.end;
        let contents = image.binary.bytes_at(addresses.start).unwrap_or_default();
        let contents = &contents[..contents.len().min((addresses.end - addresses.start) as usize)];
        for (offset, bytes) in contents.windows(image.word as usize).enumerate() {
            let number = match bytes.first_chunk() {
                Some(&all) => u64::from_le_bytes(all),
                None => bytes.first_chunk().map_or(0, |&half| u32::from_le_bytes(half).into()),
            };
            let slot = addresses.start + offset as u64;
            if !loaded.contains(&number) || image.relocation_at(slot).is_some() {
                continue;
            }
            let is_pointer = match slot.is_multiple_of(image.word) {
                true => self.sort(image, Word::Number(number)),
                false => image.is_code(number) && image.is_start(number),
            };
            if is_pointer {
                self.in_data.push((slot, Word::Number(number)));
            }
        }
    }
}

/// Every address that the operands of `instruction` may stand for, apart from a branch's target.
pub(crate) fn list_named_addresses(
    image: &Image,
    instruction: &Instruction,
) -> impl Iterator<Item = NamedAddress> {
    let is_fixed = !image.binary.is_position_independent();
    let from_got = |offset: u64| image.got.map(|got| image.wrap(got.wrapping_add(offset)));
    // An instruction has at most one memory operand and one long immediate.
    let (mut in_memory, mut immediate) = ([None; 2], [None; 2]);
    for operand in 0..instruction.op_count() {
        match instruction.op_kind(operand) {
            OpKind::Memory if instruction.memory_displ_size() >= 4 => {
                let number = instruction.memory_displacement64();
                in_memory[0] =
                    (is_fixed || instruction.is_ip_rel_memory_operand()).then_some(number);
                if image.word == 4 && instruction.memory_base() != Register::None {
                    in_memory[1] = from_got(number);
                }
            }
            kind @ (OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64) => {
                let number = instruction.immediate(operand);
                immediate[0] = is_fixed.then_some(number);
                // The large code model counts from the GOT too.
                if kind == OpKind::Immediate64
                    || image.word == 4 && instruction.mnemonic() == Mnemonic::Add
                {
                    immediate[1] = from_got(number);
                }
            }
            _ => {}
        }
    }
    let is_loaded = instruction.mnemonic() != Mnemonic::Lea;
    let addresses = [in_memory[0], in_memory[1], immediate[0], immediate[1]];
    (0..addresses.len()).filter_map(move |index| {
        Some(NamedAddress {
            address: addresses[index]?,
            is_loaded: is_loaded && index < in_memory.len(),
        })
    })
}
