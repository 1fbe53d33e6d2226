"""run.py HOOK ELF: runs a static program in Unicorn up to its first system call, which is its exit."""

import ctypes
import json
import struct
import sys
import time

import unicorn
from unicorn import x86_const as x86
from unicorn.unicorn_py3.unicorn import uclib

PT_LOAD = 1
LOW_MEMORY = 0x10000000
STACK_LOW, STACK_BYTES = 0xF0000000, 8 << 20

hook = ctypes.CDLL(sys.argv[1])
with open(sys.argv[2], "rb") as file:
    elf = file.read()
is_wide = elf[4] == 2
engine = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64 if is_wide else unicorn.UC_MODE_32)
engine.mem_map(0, LOW_MEMORY)
engine.mem_map(STACK_LOW, STACK_BYTES)
header, segment = ("<24xQQ14xHH", "<I4xQQ8xQ") if is_wide else ("<24xII10xHH", "<III4xI")
entry, table, size, count = struct.unpack_from(header, elf)
for index in range(count):
    kind, offset, address, length = struct.unpack_from(segment, elf, table + index * size)
    if kind == PT_LOAD:
        engine.mem_write(address, elf[offset : offset + length])
stack_pointer = x86.UC_X86_REG_RSP if is_wide else x86.UC_X86_REG_ESP
engine.reg_write(stack_pointer, STACK_LOW + STACK_BYTES - 64)
if not is_wide:
    # As after a reset. Unicorn starts the x87 with 24-bit precision.
    engine.reg_write(x86.UC_X86_REG_FPCW, 0x37F)

# A hook in Python would measure Python.
read_register = ctypes.cast(uclib.uc_reg_read, ctypes.c_void_p).value
ctypes.c_void_p.in_dll(hook, "read_register").value = read_register
ctypes.c_int.in_dll(hook, "stack_pointer_number").value = stack_pointer
callback, handle = ctypes.cast(hook.on_instruction, ctypes.c_void_p), ctypes.c_size_t()
status = uclib.uc_hook_add(engine._uch, ctypes.byref(handle), unicorn.UC_HOOK_CODE, callback, None, 1, 0)
assert status == unicorn.UC_ERR_OK
engine.hook_add(unicorn.UC_HOOK_INTR, lambda *_: engine.emu_stop())
engine.hook_add(unicorn.UC_HOOK_INSN, lambda *_: engine.emu_stop(), aux1=x86.UC_X86_INS_SYSCALL)

start = time.process_time()
engine.emu_start(entry, 0)
seconds = time.process_time() - start
assert STACK_LOW < ctypes.c_uint64.in_dll(hook, "lowest").value < STACK_LOW + STACK_BYTES - 64
exit_code = engine.reg_read(x86.UC_X86_REG_EDI if is_wide else x86.UC_X86_REG_EBX)
print(json.dumps({"exit_code": exit_code, "seconds": seconds}))
