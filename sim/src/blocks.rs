//! The cache of decoded basic blocks.
//!
//! A block is an extended basic block: it continues past conditional branches, which exit it when
//! taken. It holds one op for each instruction, so any prefix of it can run alone. That makes
//! instruction budgets exact.

use crate::GuestMemory;
use crate::decode::{build_op, fetch_instruction};
use crate::guest::Guest;
use crate::op::{Op, OpResult};
use iced_x86::FlowControl;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use zerocopy::FromZeros;

pub(crate) const MAX_BLOCK_LENGTH: u8 = 48;
/// 24 MiB of ops. A full cache is flushed.
const MAX_OPS: usize = 384 << 10;
const MAX_BLOCKS: usize = 100_000;
const RECENT_BLOCK_COUNT: usize = 1 << 16;
/// Set in the key of a one-instruction block. Without such blocks, single-stepping would decode
/// each instruction many times.
const SINGLE_STEP_BIT: u64 = 1 << 32;

#[derive(Clone, Copy, Default, FromZeros)]
pub(crate) struct Block {
    address: u64,
    start: u32,
    pub length: u8,
    /// Whether the block starts at one of the [`StopAddresses`].
    pub is_at_stop_address: bool,
}

/// Addresses at which control must return to the dispatcher. They occur only at the start of a
/// block.
#[derive(Default)]
pub(crate) struct StopAddresses {
    pub breakpoints: BTreeSet<u64>,
    pub measured: BTreeSet<u64>,
}

impl StopAddresses {
    pub fn contains(&self, address: u64) -> bool {
        self.measured.contains(&address) || self.breakpoints.contains(&address)
    }
}

pub(crate) struct BlockCache {
    ops: Vec<Op>,
    by_key: FxHashMap<u64, Block>,
    /// Direct-mapped caches of `by_key`: one for whole blocks and one for single instructions.
    recent: Box<[[Block; RECENT_BLOCK_COUNT]; 2]>,
    /// Call [`Self::clear`] after adding an address.
    pub stop_addresses: StopAddresses,
}

impl BlockCache {
    pub fn new() -> Self {
        // Zeroed pages from the allocator take no memory until they are used.
        let recent = FromZeros::new_box_zeroed().expect("out of memory");
        Self {
            ops: Vec::new(),
            by_key: FxHashMap::default(),
            recent,
            stop_addresses: StopAddresses::default(),
        }
    }

    pub fn clear(&mut self, memory: &mut GuestMemory) {
        for (key, block) in self.by_key.drain() {
            self.recent[usize::from(key >= SINGLE_STEP_BIT)][hash_address(block.address)] =
                Block::default();
        }
        self.ops.clear();
        memory.clear_decoded();
    }

    #[inline(always)]
    pub fn get_ops(&self, block: Block) -> &[Op] {
        let start = block.start as usize;
        &self.ops[start..start + usize::from(block.length)]
    }

    /// The ops of the block at `address`, if it is in `recent` and does not start at a stop
    /// address.
    #[inline(always)]
    pub fn find_recent_ops(&self, address: u64) -> Option<&[Op]> {
        let block = &self.recent[0][hash_address(address)];
        (block.address == address && block.length != 0 && !block.is_at_stop_address)
            .then(|| self.get_ops(*block))
    }

    /// The block at rip, or the fault that fetching its first instruction raises.
    #[inline(always)]
    pub fn find_block(&mut self, guest: &mut Guest, is_single_step: bool) -> OpResult<Block> {
        let block = self.recent[usize::from(is_single_step)][hash_address(guest.cpu.rip)];
        if block.address == guest.cpu.rip && block.length != 0 {
            return Ok(block);
        }
        self.find_or_decode(guest, is_single_step)
    }

    #[cold]
    fn find_or_decode(&mut self, guest: &mut Guest, is_single_step: bool) -> OpResult<Block> {
        let address = guest.cpu.rip;
        let key = if is_single_step { address | SINGLE_STEP_BIT } else { address };
        let block = match self.by_key.get(&key) {
            Some(&block) if block.address == address && address < SINGLE_STEP_BIT => block,
            _ => {
                let block =
                    self.decode_block(guest, if is_single_step { 1 } else { MAX_BLOCK_LENGTH })?;
                self.by_key.insert(key, block);
                block
            }
        };
        self.recent[usize::from(is_single_step)][hash_address(address)] = block;
        Ok(block)
    }

    fn decode_block(&mut self, guest: &mut Guest, max_length: u8) -> OpResult<Block> {
        let mut instruction = guest.fetch_instruction()?;
        if self.ops.len() + usize::from(max_length) > MAX_OPS || self.by_key.len() == MAX_BLOCKS {
            self.clear(&mut guest.memory);
        }
        let address = instruction.ip();
        let start = self.ops.len() as u32;
        let mut length = 0;
        let end = loop {
            self.ops.push(build_op(&instruction, length));
            length += 1;
            let next = instruction.next_ip();
            let falls_through = matches!(
                instruction.flow_control(),
                FlowControl::Next | FlowControl::ConditionalBranch
            );
            if !falls_through || length == max_length || self.stop_addresses.contains(next) {
                break next;
            }
            match fetch_instruction(&guest.memory, guest.cpu.width, next) {
                Ok(next_instruction) => instruction = next_instruction,
                Err(_) => break next,
            }
        };
        guest.memory.mark_decoded(address..end);
        Ok(Block {
            address,
            start,
            length,
            is_at_stop_address: self.stop_addresses.contains(address),
        })
    }
}

#[inline(always)]
fn hash_address(address: u64) -> usize {
    address as usize % RECENT_BLOCK_COUNT
}
