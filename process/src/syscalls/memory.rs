//! System calls for the heap and for anonymous mappings.

use super::{EEXIST, EFAULT, EINVAL, ENOMEM, ENOSYS, EPERM, Syscall, SyscallError, SyscallResult};
use crate::layout::{PAGE_BYTES, PROGRAM_AREA, get_covering_pages};
use crate::mappings::TooManyMappings;
use crate::{Memory, Protection, Streams};
use core::ops::Range;

const OUT_OF_MEMORY: SyscallError = SyscallError::Unsupported(ENOMEM);

impl From<TooManyMappings> for SyscallError {
    fn from(TooManyMappings: TooManyMappings) -> Self {
        OUT_OF_MEMORY
    }
}

fn decode_protection(bits: u64) -> Protection {
    Protection::new(bits & 1 != 0, bits & 2 != 0, bits & 4 != 0)
}

fn get_aligned_pages(address: u64, length: u64) -> Result<Range<u64>, SyscallError> {
    get_covering_pages(address, length).filter(|pages| pages.start == address).ok_or(EINVAL)
}

impl<M: Memory, S: Streams> Syscall<'_, M, S> {
    /// Returns the program break, which is unchanged if the request fails.
    pub(super) fn sys_brk(&mut self, requested: u64) -> SyscallResult {
        let process = &mut *self.process;
        if requested > PROGRAM_AREA.end {
            return Err(SyscallError::HeapLimit);
        }
        if requested >= process.heap.start {
            let [old, new] =
                [process.heap.end, requested].map(|end| end.next_multiple_of(PAGE_BYTES));
            let is_resized = if new > old {
                let protection = process.get_effective_protection(Protection::READ_WRITE);
                process.mappings.is_free(&(old..new))
                    && process.mappings.map_pages(self.memory, old..new, protection).is_ok()
            } else {
                process.mappings.unmap_pages(self.memory, new..old).is_ok()
            };
            if is_resized {
                process.heap.end = requested;
            }
        }
        Ok(process.heap.end)
    }

    pub(super) fn sys_mmap(
        &mut self,
        address: u64,
        length: u64,
        bits: u64,
        flags: u64,
    ) -> SyscallResult {
        const MAP_FIXED: u64 = 0x10;
        const MAP_ANONYMOUS: u64 = 0x20;
        const MAP_FIXED_NOREPLACE: u64 = 0x10_0000;
        const ENODEV: u16 = 19;
        if length == 0 {
            return Err(EINVAL);
        }
        if flags & MAP_ANONYMOUS == 0 {
            return Err(SyscallError::Unsupported(ENODEV));
        }
        let pages = if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) == 0 {
            self.find_free(length)?
        } else {
            let pages = get_covering_pages(address, length).filter(|pages| self.is_mappable(pages));
            let pages = pages.ok_or(OUT_OF_MEMORY)?;
            if flags & MAP_FIXED_NOREPLACE != 0 && !self.process.mappings.is_free(&pages) {
                return Err(EEXIST);
            }
            self.sys_munmap(address, length)?;
            pages
        };
        let protection = self.process.get_effective_protection(decode_protection(bits));
        self.process.mappings.map_pages(self.memory, pages.clone(), protection)?;
        Ok(pages.start)
    }

    pub(super) fn sys_munmap(&mut self, address: u64, length: u64) -> SyscallResult {
        let pages = get_aligned_pages(address, length)?;
        if pages.is_empty() {
            return Err(EINVAL);
        }
        self.reject_stack_overlap(&pages)?;
        self.process.mappings.unmap_pages(self.memory, pages)?;
        Ok(0)
    }

    pub(super) fn sys_mprotect(&mut self, address: u64, length: u64, bits: u64) -> SyscallResult {
        let pages = self.get_mapped_pages(address, length)?;
        let protection = self.process.get_effective_protection(decode_protection(bits));
        if !protection.read {
            self.reject_stack_overlap(&pages)?;
        }
        self.memory.set_protection(pages, protection);
        Ok(0)
    }

    pub(super) fn sys_madvise(&mut self, address: u64, length: u64, advice: u64) -> SyscallResult {
        const MADV_DONTNEED: u32 = 4;
        let pages = self.get_mapped_pages(address, length)?;
        if advice as u32 == MADV_DONTNEED {
            self.memory.zero_pages(pages);
        }
        Ok(0)
    }

    pub(super) fn sys_mremap(
        &mut self,
        address: u64,
        old: u64,
        new: u64,
        flags: u64,
    ) -> SyscallResult {
        const MREMAP_MAYMOVE: u64 = 1;
        if flags & !MREMAP_MAYMOVE != 0 {
            return Err(SyscallError::Unsupported(ENOSYS));
        }
        let old = get_aligned_pages(address, old)?;
        if old.is_empty() || new == 0 {
            return Err(EINVAL);
        }
        if !self.process.mappings.contains(&old) {
            return Err(EFAULT);
        }
        self.reject_stack_overlap(&old)?;
        let protection = self.memory.get_protection(address);
        if let Some(Range { end, .. }) = get_covering_pages(address, new) {
            let added = old.end..end;
            if added.is_empty() {
                self.process.mappings.unmap_pages(self.memory, end..old.end)?;
                return Ok(address);
            }
            if self.is_mappable(&added) && self.process.mappings.is_free(&added) {
                self.process.mappings.map_pages(self.memory, added, protection)?;
                return Ok(address);
            }
        }
        if flags & MREMAP_MAYMOVE == 0 {
            return Err(SyscallError::Errno(ENOMEM));
        }
        let moved = self.find_free(new)?;
        self.process.mappings.map_pages(self.memory, moved.clone(), protection)?;
        let mut page = [0; PAGE_BYTES as usize];
        for source in old.clone().step_by(page.len()) {
            let destination = moved.start + (source - old.start);
            page.copy_from_slice(self.memory.get_bytes(source..source + PAGE_BYTES));
            self.memory.get_bytes_mut(destination..destination + PAGE_BYTES).copy_from_slice(&page);
        }
        self.process.mappings.unmap_pages(self.memory, old)?;
        Ok(moved.start)
    }

    /// The null page, the guard and the stack cannot be mapped over.
    fn is_mappable(&self, pages: &Range<u64>) -> bool {
        PROGRAM_AREA.start <= pages.start
            && pages.end <= self.process.layout.get_guard_range().start
    }

    /// Rejects `pages` if they overlap the stack, because a fault handler reads all of it.
    fn reject_stack_overlap(&self, pages: &Range<u64>) -> Result<(), SyscallError> {
        if pages.end > self.process.layout.stack_low {
            Err(SyscallError::Unsupported(EPERM))
        } else {
            Ok(())
        }
    }

    fn find_free(&self, length: u64) -> Result<Range<u64>, SyscallError> {
        let length = length.checked_next_multiple_of(PAGE_BYTES).ok_or(OUT_OF_MEMORY)?;
        self.process
            .mappings
            .find_free(self.process.layout.get_mmap_area(), length)
            .ok_or(OUT_OF_MEMORY)
    }

    /// Returns the page range if all of it is mapped.
    fn get_mapped_pages(&self, address: u64, length: u64) -> Result<Range<u64>, SyscallError> {
        let pages = get_aligned_pages(address, length)?;
        if pages.is_empty() || self.process.mappings.contains(&pages) {
            Ok(pages)
        } else {
            Err(SyscallError::Errno(ENOMEM))
        }
    }
}
