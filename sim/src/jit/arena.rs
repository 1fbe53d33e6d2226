//! The memory that holds translated code, and the entry trampoline.

#![expect(unsafe_code)]

use super::context::{Context, HostFrame};
use super::host::{self, ActiveCode};
use super::mapping::{HOST_PAGE_BYTES, Mapping, READ_WRITE};
use std::io;
use std::mem::offset_of;
use std::ops::Range;

/// The maximum number of live calls made within one JIT entry.
pub(super) const MAX_FRAMES: u64 = 1 << 17;
pub(super) const CODE_BYTES: usize = 8 << 20;
/// The offset of the [`Context`] from the start of the code.
pub(super) const CONTEXT_OFFSET: i64 =
    -(size_of::<Context>().next_multiple_of(HOST_PAGE_BYTES) as i64);

const SIGNAL_FRAME_BYTES: usize = 256 << 10;
const HOST_STACK: Range<usize> = HOST_PAGE_BYTES
    ..HOST_PAGE_BYTES + SIGNAL_FRAME_BYTES + MAX_FRAMES as usize * size_of::<HostFrame>();
const CODE_START: usize = HOST_STACK.end + CONTEXT_OFFSET.unsigned_abs() as usize;

/// One mapping that holds a guard page, the host stack, the [`Context`] and the code, in that
/// order. Code locations are offsets from the start of the code, which is never writable and
/// executable at once.
pub(super) struct Arena(Mapping);

impl Arena {
    pub fn new() -> io::Result<Self> {
        if !host::is_ready() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut arena = Self(Mapping::new_below_2_gib(CODE_START + CODE_BYTES)?);
        arena.0.set_permissions(HOST_STACK.start..CODE_START, READ_WRITE)?;
        arena.context_mut().fill_counter_deltas();
        Ok(arena)
    }

    pub fn context_mut(&mut self) -> &mut Context {
        // SAFETY: the address is aligned, writable and owned by `self`, and any bytes are a valid
        // `Context`.
        unsafe { &mut *self.0.get_pointer(HOST_STACK.end).cast() }
    }

    /// Copies `code` to `offset`. After an error, no code in the arena may run again.
    pub fn write_code(&mut self, offset: u32, code: &[u8]) -> io::Result<()> {
        let start = CODE_START + offset as usize;
        self.0.set_permissions(start..start + code.len(), READ_WRITE)?;
        // SAFETY: the range has just been checked and made writable, and no code is running.
        unsafe { self.0.get_pointer(start).copy_from_nonoverlapping(code.as_ptr(), code.len()) };
        self.0.set_permissions(start..start + code.len(), libc::PROT_READ | libc::PROT_EXEC)
    }

    pub fn get_host_address(&self, offset: u32) -> u64 {
        self.0.get_pointer(CODE_START + offset as usize).addr() as u64
    }

    /// Runs the code at the offset `entry`, with `bottom` as the outermost frame. A fault resumes
    /// at the offset `exit`. Returns the offset of the code that exited, and the live frames,
    /// innermost first.
    ///
    /// # Safety
    /// The offsets must be those of translated code whose invariants hold for the context. The
    /// context's limits must allow at most [`MAX_FRAMES`] frames. `memory` must be a reservation
    /// whose protections are synchronised.
    pub unsafe fn run_code(
        &mut self,
        entry: u32,
        exit: u32,
        bottom: HostFrame,
        memory: &mut [u8],
    ) -> (u32, &[HostFrame]) {
        let [start, end, entry, exit] = [0, CODE_BYTES as u32, entry, exit]
            .map(|offset| self.get_host_address(offset) as usize);
        let top = self.0.get_pointer(HOST_STACK.end).cast::<HostFrame>();
        let context = self.context_mut();
        context.host_address = entry as u64;
        context.frames = top.wrapping_sub(1).addr() as u64;
        // SAFETY: the stack is writable, and the caller guarantees that the code is valid.
        host::run_in_guest(ActiveCode { start, end, exit }, memory.as_mut_ptr(), || unsafe {
            top.sub(1).write(bottom);
            enter_translated_code(context);
        });
        let frame_count = (top.addr() - context.frames as usize) / size_of::<HostFrame>();
        let code_offset = (context.host_address as usize - start) as u32;
        // SAFETY: translated code exits only when every frame on the stack is completely written.
        (code_offset, unsafe { std::slice::from_raw_parts(top.sub(frame_count), frame_count) })
    }
}

/// The entry trampoline. It saves the host's registers and loads the guest's. It swaps them back
/// when translated code jumps to `host_rip` with the context's address in r11.
#[unsafe(naked)]
unsafe extern "sysv64" fn enter_translated_code(context: &mut Context) {
    std::arch::naked_asm!(
        ".irp register, rbx,rbp,r12,r13,r14,r15; push \\register; .endr",
        "mov r11, rdi",
        "mov [r11 + {host_rsp}], rsp",
        "lea rax, [rip + 2f]",
        "mov [r11 + {host_rip}], rax",
        "stmxcsr [r11 + {host_mxcsr}]",
        "ldmxcsr [r11 + {mxcsr}]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps xmm\\n, [r11 + {xmm} + 16 * \\n]",
        ".endr",
        "movq mm0, [r11 + {counters}]",
        "movq mm4, [r11 + {write_bias}]",
        "movq mm5, [r11 + {write_limit}]",
        "push [r11 + {rflags}]",
        "popfq",
        "mov rax, [r11 + {general}]",
        "mov rcx, [r11 + {general} + 8]",
        "mov rdx, [r11 + {general} + 16]",
        "mov rbx, [r11 + {general} + 24]",
        "mov r10, [r11 + {general} + 32]",
        "mov rbp, [r11 + {general} + 40]",
        "mov rsi, [r11 + {general} + 48]",
        "mov rdi, [r11 + {general} + 56]",
        ".irp n, 8,9,12,13,14,15; mov r\\n, [r11 + {general} + 8 * \\n]; .endr",
        "mov rsp, [r11 + {frames}]",
        "jmp [r11 + {host_address}]",
        "2:",
        "mov [r11 + {frames}], rsp",
        "mov rsp, [r11 + {host_rsp}]",
        "pushfq",
        "pop [r11 + {rflags}]",
        "mov [r11 + {general}], rax",
        "mov [r11 + {general} + 8], rcx",
        "mov [r11 + {general} + 16], rdx",
        "mov [r11 + {general} + 24], rbx",
        "mov [r11 + {general} + 32], r10",
        "mov [r11 + {general} + 40], rbp",
        "mov [r11 + {general} + 48], rsi",
        "mov [r11 + {general} + 56], rdi",
        ".irp n, 8,9,12,13,14,15; mov [r11 + {general} + 8 * \\n], r\\n; .endr",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps [r11 + {xmm} + 16 * \\n], xmm\\n",
        ".endr",
        "movq [r11 + {counters}], mm0",
        "emms",
        "stmxcsr [r11 + {mxcsr}]",
        "ldmxcsr [r11 + {host_mxcsr}]",
        ".irp register, r15,r14,r13,r12,rbp,rbx; pop \\register; .endr",
        "ret",
        xmm = const offset_of!(Context, xmm),
        general = const offset_of!(Context, general),
        rflags = const offset_of!(Context, rflags),
        mxcsr = const offset_of!(Context, mxcsr),
        host_mxcsr = const offset_of!(Context, host_mxcsr),
        counters = const offset_of!(Context, counters),
        write_bias = const offset_of!(Context, write_bias),
        write_limit = const offset_of!(Context, write_limit),
        host_address = const offset_of!(Context, host_address),
        frames = const offset_of!(Context, frames),
        host_rsp = const offset_of!(Context, host_rsp),
        host_rip = const offset_of!(Context, host_rip),
    )
}
