//! Operand and memory accesses, with the faults that the CPU would raise.

use crate::Watch;
use crate::cpu::{RSP, Segment, get_mask};
use crate::guest::Guest;
use crate::memory::{READ, WRITE};
use crate::op::{BlockExit, Op, OpResult, Operand, OperandKind};
use stackmon::{Exception, Fault, Registers, Width};
use stackmon_process::Memory;
use std::ops::Range;

/// A linear address, and the segment that selects the exception for a non-canonical one.
#[derive(Clone, Copy)]
pub(crate) struct LinearAddress {
    pub address: u64,
    pub segment: Segment,
}

impl LinearAddress {
    #[inline(always)]
    pub fn new_stack(address: u64) -> Self {
        Self { address, segment: Segment::Ss }
    }
}

#[inline(always)]
pub(crate) fn is_canonical(address: u64) -> bool {
    crate::cpu::sign_extend(address, 6) as u64 == address
}

impl Guest {
    /// The offset of the memory operand within its segment, as `lea` computes it.
    #[inline(always)]
    pub fn get_effective_address(&self, op: &Op) -> u64 {
        let scaled = self.cpu.read_gpr(op.index, 8).wrapping_mul(op.scale.into());
        self.cpu.read_gpr(op.base, 8).wrapping_add(op.displacement).wrapping_add(scaled)
            & op.address_mask
    }

    /// The linear address of the memory operand `operand`.
    #[inline(always)]
    pub fn locate_operand(&mut self, op: &Op, operand: Operand) -> OpResult<LinearAddress> {
        match operand.kind {
            OperandKind::Memory => {
                Ok(LinearAddress { address: self.get_effective_address(op), segment: op.segment })
            }
            _ => self.locate_in_segment(op.segment, self.get_effective_address(op)),
        }
    }

    pub fn locate_in_segment(&mut self, segment: Segment, offset: u64) -> OpResult<LinearAddress> {
        let cpu = &self.cpu;
        if cpu.width == Width::Bits32 && cpu.selectors[segment as usize] < 4 {
            return Err(self.raise_exception(Exception::GENERAL_PROTECTION));
        }
        let address = cpu.width.truncate(offset.wrapping_add(cpu.segment_bases[segment as usize]));
        Ok(LinearAddress { address, segment })
    }

    /// Reads an integer operand, zero-extended.
    #[inline(always)]
    pub fn read_operand(&mut self, op: &Op, operand: Operand) -> OpResult<u64> {
        if operand.is_fast {
            self.read_operand_inline(op, operand)
        } else {
            self.read_operand_generic(op, operand)
        }
    }

    /// Writes an integer operand. The write can fault, so it must precede the instruction's other
    /// side effects.
    #[inline(always)]
    pub fn write_operand(&mut self, op: &Op, operand: Operand, value: u64) -> OpResult {
        if operand.is_fast {
            self.write_operand_inline(op, operand, value)
        } else {
            self.write_operand_generic(op, operand, value)
        }
    }

    #[inline(never)]
    fn read_operand_generic(&mut self, op: &Op, operand: Operand) -> OpResult<u64> {
        self.read_operand_inline(op, Operand { is_fast: false, ..operand })
    }

    #[inline(never)]
    fn write_operand_generic(&mut self, op: &Op, operand: Operand, value: u64) -> OpResult {
        self.write_operand_inline(op, Operand { is_fast: false, ..operand }, value)
    }

    #[inline(always)]
    fn read_operand_inline(&mut self, op: &Op, operand: Operand) -> OpResult<u64> {
        let register = op.registers[operand.index & 1];
        Ok(match operand.kind {
            OperandKind::Memory | OperandKind::Segmented => {
                let location = self.locate_operand(op, operand)?;
                self.load_value(op, location, operand.size, operand.is_fast)? as u64
            }
            OperandKind::Immediate => op.immediate & get_mask(operand.size),
            OperandKind::HighByte => self.cpu.read_gpr(register, 2) >> 8,
            OperandKind::Selector => self.read_selector(Segment::ALL[usize::from(register)]).into(),
            _ => self.cpu.read_gpr(register, operand.size),
        })
    }

    #[inline(always)]
    fn write_operand_inline(&mut self, op: &Op, operand: Operand, value: u64) -> OpResult {
        let Operand { size, is_fast, .. } = operand;
        let register = op.registers[operand.index & 1];
        match operand.kind {
            OperandKind::Memory | OperandKind::Segmented => {
                let location = self.locate_operand(op, operand)?;
                self.store_value(op, location, size, value.into(), is_fast)?;
            }
            OperandKind::StackPointer => {
                let rsp = self.cpu.merge_gpr(RSP, size, value);
                let is_nonlocal_exit = self.stack.ends_call(rsp);
                if is_nonlocal_exit || self.stack.jumps_guard(self.cpu.rsp(), rsp) {
                    if is_fast {
                        return Err(BlockExit::SlowPath);
                    }
                    self.record_rsp_jump(op, rsp);
                }
                self.set_rsp(op, rsp, is_fast)?;
                if is_nonlocal_exit {
                    self.stack.record_nonlocal_exit(rsp);
                }
            }
            OperandKind::HighByte => {
                self.cpu.write_gpr(register, 2, value << 8 | self.cpu.read_gpr(register, 1))
            }
            OperandKind::Selector => {
                self.load_selector(Segment::ALL[usize::from(register)], value as u16)?
            }
            _ => self.cpu.write_gpr(register, size, value),
        }
        Ok(())
    }

    /// Sets rsp to any value, and updates the shadow stack and the peak.
    #[inline(always)]
    pub fn set_rsp(&mut self, op: &Op, rsp: u64, is_fast: bool) -> OpResult {
        if self.stack.is_tracked(rsp) || self.stack.ends_call(rsp) {
            if is_fast {
                return Err(BlockExit::SlowPath);
            }
            self.stack.end_calls_below(rsp);
            self.stack.record_access(rsp, op.rip());
        }
        self.cpu.write_gpr(RSP, 8, rsp);
        Ok(())
    }

    /// Reads up to 16 bytes.
    #[inline(always)]
    pub fn load_value(
        &mut self,
        op: &Op,
        location: LinearAddress,
        size: u8,
        is_fast: bool,
    ) -> OpResult<u128> {
        if is_fast {
            self.memory.try_fast_load(location.address, size).ok_or(BlockExit::SlowPath)
        } else {
            self.load_generic(op, location, size)
        }
    }

    /// Writes up to 16 bytes.
    #[inline(always)]
    pub fn store_value(
        &mut self,
        op: &Op,
        location: LinearAddress,
        size: u8,
        value: u128,
        is_fast: bool,
    ) -> OpResult {
        if !is_fast {
            return self.store_generic(op, location, size, value);
        }
        if self.stack.is_tracked(location.address) {
            return Err(BlockExit::SlowPath);
        }
        self.memory.try_fast_store(location.address, size, value).ok_or(BlockExit::SlowPath)
    }

    #[inline(never)]
    fn load_generic(&mut self, op: &Op, location: LinearAddress, size: u8) -> OpResult<u128> {
        // A 16-byte load and a mask are faster than a variable-length copy.
        if let Some(value) = self.memory.try_fast_load(location.address, 16) {
            return Ok(value & u128::MAX >> (128 - 8 * u32::from(size)));
        }
        let mut value = [0; 16];
        value[..size.into()].copy_from_slice(self.load_bytes(op, location, size.into())?);
        Ok(u128::from_le_bytes(value))
    }

    #[inline(never)]
    fn store_generic(
        &mut self,
        op: &Op,
        location: LinearAddress,
        size: u8,
        value: u128,
    ) -> OpResult {
        let fast_result = match size {
            _ if location.segment == Segment::Cs => Err(BlockExit::SlowPath),
            1 => self.store_value(op, location, 1, value, true),
            2 => self.store_value(op, location, 2, value, true),
            4 => self.store_value(op, location, 4, value, true),
            8 => self.store_value(op, location, 8, value, true),
            _ => self.store_value(op, location, size, value, true),
        };
        fast_result.or_else(|_| self.store_bytes(op, location, &value.to_le_bytes()[..size.into()]))
    }

    pub fn load_bytes(&mut self, op: &Op, location: LinearAddress, length: u64) -> OpResult<&[u8]> {
        let range = self.check_access(op, location, length, READ)?;
        self.exit_requested |= self.watchpoints.check_hit(op.rip(), &range, Watch::Read);
        Ok(self.memory.get_bytes(range))
    }

    #[inline(never)]
    pub fn store_bytes(&mut self, op: &Op, location: LinearAddress, bytes: &[u8]) -> OpResult {
        let range = self.check_write(op, location, bytes.len() as u64)?;
        self.memory.get_bytes_mut(range.clone()).copy_from_slice(bytes);
        self.record_write(op.rip(), range);
        Ok(())
    }

    /// Raises the fault that a write of `length` bytes at `location` would, but writes nothing.
    pub fn check_write(
        &mut self,
        op: &Op,
        location: LinearAddress,
        length: u64,
    ) -> OpResult<Range<u64>> {
        if location.segment == Segment::Cs && self.cpu.width == Width::Bits32 {
            return Err(self.raise_exception(Exception::GENERAL_PROTECTION));
        }
        self.check_access(op, location, length, WRITE)
    }

    /// Updates the peak, the watchpoints and the write log after the instruction at `rip` has
    /// written `range`.
    pub fn record_write(&mut self, rip: u64, range: Range<u64>) {
        if self.stack.is_tracked(range.start) {
            self.stack.record_access(range.start, rip);
        }
        self.exit_requested |=
            self.watchpoints.check_hit(rip, &range, Watch::Write) | self.memory.code_is_stale;
        if let Some(writes) = &mut self.writes {
            writes.push(range);
        }
    }

    fn check_access(
        &mut self,
        op: &Op,
        location: LinearAddress,
        length: u64,
        permission: u8,
    ) -> OpResult<Range<u64>> {
        let LinearAddress { address, segment } = location;
        let last_address = address.wrapping_add(length - 1);
        // In 32-bit code the segment ends at 4 GiB.
        let is_addressable = is_canonical(address)
            && is_canonical(last_address)
            && self.cpu.width.truncate(last_address) == last_address;
        match self.memory.find_denied_address(address, length, permission) {
            None => Ok(address..address + length),
            Some(denied_address) if is_addressable => {
                let fault =
                    Fault { exception: Exception::PAGE_FAULT, address: Some(denied_address) };
                let registers = Registers { rip: op.rip(), ..self.cpu.get_registers() };
                self.stack.record_fault(fault, address, &registers, self.cpu.width);
                Err(self.raise_page_fault(denied_address))
            }
            Some(_) if segment == Segment::Ss => {
                Err(self.raise_exception(Exception::STACK_SEGMENT))
            }
            Some(_) => Err(self.raise_exception(Exception::GENERAL_PROTECTION)),
        }
    }
}
