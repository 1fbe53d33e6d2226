//! The code cache: translated traces and the links between them. A full cache is flushed.

use super::arena::{Arena, CODE_BYTES};
use super::assembler::Assembler;
use super::context::IndirectKey;
use super::invariants::StackInvariants;
use super::trace::{Edge, ExitSite, TraceBuilder, TraceTables};
use super::undefined_flags::{FlagState, Node};
use crate::blocks::StopAddresses;
use crate::cpu::Segment;
use crate::guest::Guest;
use iced_x86::Code;
use rustc_hash::FxHashMap;
use std::io;

/// A generous upper bound on the size of one trace and its landing pad.
const SPARE_BYTES: usize = 64 << 10;
const MAX_SITES: usize = 250_000;
const MAX_EDGES: usize = 60_000;
const MAX_ADDRESSES: usize = 25_000;
const MAX_INDIRECT_INVARIANTS: usize = 4096;
const TRACE_ALIGNMENT: u32 = 32;

/// The branch that needs a trace as its target.
#[derive(Clone, Copy)]
pub(super) enum BranchSource {
    /// A direct branch, by its index in [`TraceTables::edges`].
    Direct(u32),
    /// An indirect branch.
    Indirect(IndirectKey),
}

/// The entry point of a trace.
#[derive(Clone, Copy)]
pub(super) struct TraceEntry {
    pub offset: u32,
    pub flag_node: Node,
}

#[derive(Default)]
struct AddressEntry {
    /// How many times the address was reached without being translated.
    execution_count: u32,
    /// Each trace that starts at the address, with the invariants that it assumes.
    versions: Vec<(StackInvariants, TraceEntry)>,
}

pub(super) struct CodeCache {
    pub arena: Arena,
    pub tables: TraceTables,
    addresses: FxHashMap<u32, AddressEntry>,
    landing_pads: FxHashMap<IndirectKey, u32>,
    end: u32,
    /// The `generation` of the guest's memory when the cache was last flushed.
    generation: Option<u64>,
}

impl CodeCache {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            arena: Arena::new()?,
            tables: TraceTables::default(),
            addresses: FxHashMap::default(),
            landing_pads: FxHashMap::default(),
            end: 0,
            generation: None,
        })
    }

    /// Flushes the cache if it is stale or full, and returns whether it did.
    pub fn flush_if_needed(&mut self, guest: &Guest) -> io::Result<bool> {
        let fs_base = guest.cpu.segment_bases[Segment::Fs as usize];
        let generation = Some(guest.memory.generation);
        if (self.generation, self.tables.fs_base) == (generation, fs_base)
            && self.end as usize + SPARE_BYTES < CODE_BYTES
            && self.tables.exit_sites.len() < MAX_SITES
            && self.tables.edges.len() + self.landing_pads.len() < MAX_EDGES
            && self.tables.indirect_invariants.len() < MAX_INDIRECT_INVARIANTS
            && self.addresses.len() < MAX_ADDRESSES
        {
            return Ok(false);
        }
        for key in std::mem::take(&mut self.landing_pads).into_keys() {
            self.arena.context_mut().table[key.get_table_index()] = 0;
        }
        let mut code = Assembler::new(0);
        let code_address = self.arena.get_host_address(0) as u32;
        self.tables = TraceTables {
            trampolines: code.emit_trampolines(),
            code_address,
            fs_base,
            ..TraceTables::default()
        };
        self.addresses = FxHashMap::default();
        self.end = 0;
        self.generation = generation;
        self.append_code(&code.into_bytes())?;
        Ok(true)
    }

    /// Finds or translates a trace for the guest's rip that is valid under `invariants`. Returns
    /// `None` until the address has been requested more than `hotness_threshold` times.
    pub fn find_trace(
        &mut self,
        guest: &mut Guest,
        stop_addresses: &StopAddresses,
        mut invariants: StackInvariants,
        source: Option<BranchSource>,
        hotness_threshold: u32,
    ) -> io::Result<Option<TraceEntry>> {
        const MAX_VERSIONS_WITH_RBP: usize = 4;
        const MAX_VERSIONS_WITH_INVARIANTS: usize = 6;
        let Ok(rip) = u32::try_from(guest.cpu.rip) else { return Ok(None) };
        let address = self.addresses.entry(rip).or_default();
        let fallbacks = [
            (MAX_VERSIONS_WITH_RBP, StackInvariants { rbp: None, ..invariants }),
            (MAX_VERSIONS_WITH_INVARIANTS, StackInvariants::default()),
            (usize::MAX, StackInvariants::default()),
        ];
        for (max_versions, weaker) in fallbacks {
            let versions = address.versions.iter();
            let candidates =
                versions.filter(|(assumed, _)| invariants.satisfies_invariants(assumed));
            if let Some(&(_, entry)) = candidates.max_by_key(|(assumed, _)| assumed.free_bytes) {
                return Ok(Some(entry));
            }
            if address.versions.len() < max_versions {
                break;
            }
            invariants = weaker;
        }
        if address.execution_count < hotness_threshold {
            address.execution_count += 1;
            return Ok(None);
        }
        let mut code = Assembler::new(self.end);
        if let Some(BranchSource::Indirect(key)) = source {
            code.emit_landing_pad(key.target);
            self.landing_pads.insert(key, self.end);
        }
        let entry =
            TraceEntry { offset: code.offset, flag_node: self.tables.flag_graph.add_node() };
        address.versions.push((invariants, entry));
        let trace = TraceBuilder::new(code, rip, invariants, entry.flag_node, &mut self.tables);
        let code = trace.translate_trace(&mut guest.memory, stop_addresses);
        self.append_code(&code).map(|_| Some(entry))
    }

    /// Makes the branch `source` jump directly to `trace`.
    pub fn link_branch(&mut self, source: BranchSource, trace: TraceEntry) -> io::Result<()> {
        match source {
            BranchSource::Direct(edge) => {
                let Edge { end, flags, .. } = self.tables.edges[edge as usize];
                self.tables.flag_graph.add_edge(flags, trace.flag_node);
                self.arena.write_code(end - 4, &trace.offset.wrapping_sub(end).to_le_bytes())
            }
            BranchSource::Indirect(key) => {
                self.tables.flag_graph.add_edge(FlagState::new(Node::INDIRECT), trace.flag_node);
                if !self.landing_pads.contains_key(&key) {
                    let mut code = Assembler::new(self.end);
                    code.emit_landing_pad(key.target);
                    code.emit_branch(Code::Jmp_rel32_64, trace.offset);
                    let landing_pad = self.append_code(&code.into_bytes())?;
                    self.landing_pads.insert(key, landing_pad);
                }
                self.arena.context_mut().table[key.get_table_index()] = self.landing_pads[&key];
                Ok(())
            }
        }
    }

    /// The exit site that covers `offset`, which must be in a trace.
    pub fn get_exit_site(&self, offset: u32) -> ExitSite {
        let exit_sites = &self.tables.exit_sites;
        exit_sites[exit_sites.partition_point(|site| site.offset <= offset) - 1]
    }

    fn append_code(&mut self, code: &[u8]) -> io::Result<u32> {
        let start = self.end;
        self.arena.write_code(start, code)?;
        self.end = (start + code.len() as u32).next_multiple_of(TRACE_ALIGNMENT);
        Ok(start)
    }
}
