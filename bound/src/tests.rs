//! Whole analyses of machine code that is assembled in place. Expected values are arithmetic.

use crate::{Bound, Entry, Settings, analyse};
use iced_x86::IcedError;
use iced_x86::code_asm::*;
use stackmon_binary::Binary;

const LOAD_ADDRESS: u64 = 0x40_0000;
const HEADER_BYTES: u64 = 64 + 56;
const CODE_ADDRESS: u64 = LOAD_ADDRESS + HEADER_BYTES;

type Emit = fn(&mut CodeAssembler) -> Result<(), IcedError>;

/// A 64-bit ELF file with one segment, which holds `code`, and no sections or symbols.
pub(crate) fn build_binary(code: &[u8]) -> Binary {
    let mut file = b"\x7fELF\x02\x01\x01".to_vec();
    file.resize(16, 0);
    // ET_EXEC, EM_X86_64, version 1, no entry, and the program headers right after this header.
    file.extend([2, 0, 62, 0, 1, 0, 0, 0]);
    file.extend([0, 64, 0].into_iter().flat_map(u64::to_le_bytes));
    file.extend([0, 0, 64, 56, 1, 64, 0, 0].into_iter().flat_map(u16::to_le_bytes));
    // PT_LOAD, readable and executable.
    file.extend([1, 5].into_iter().flat_map(u32::to_le_bytes));
    let extent =
        [HEADER_BYTES, CODE_ADDRESS, CODE_ADDRESS, code.len() as u64, code.len() as u64, 4096];
    file.extend(extent.into_iter().flat_map(u64::to_le_bytes));
    file.extend(code);
    Binary::parse(file).unwrap()
}

/// The result for the first function that `emit` writes.
fn analyse_code(emit: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>) -> Bound {
    let mut assembler = CodeAssembler::new(64).unwrap();
    emit(&mut assembler).unwrap();
    let binary = build_binary(&assembler.assemble(CODE_ADDRESS).unwrap());
    let entries = [Entry::at(CODE_ADDRESS)];
    analyse(&binary, &entries, &Settings::default(), None).unwrap().remove(0).remove(0)
}

/// The same for a function with a frame pointer around `emit`'s instructions.
fn analyse_body(emit: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>) -> Bound {
    analyse_code(|code| {
        code.push(rbp)?;
        code.mov(rbp, rsp)?;
        emit(code)?;
        code.leave()?;
        code.ret()
    })
}

#[test]
fn a_write_to_the_low_bits_of_rsp_is_a_realignment() {
    let cases: [(Emit, u64); 4] = [
        (|code| code.mov(spl, 0), 256),
        (|code| code.xor(spl, spl), 256),
        (|code| code.and(spl, -64), 64),
        (|code| code.xor(sp, sp), 65536),
    ];
    for (realign, alignment) in cases {
        let bound = analyse_body(|code| realign(code).and_then(|()| code.sub(rsp, 1000)));
        assert_eq!(bound.bytes, Some(16 + (alignment - 8) + 1000));
        assert!(bound.assumed.is_empty(), "{:?}", bound.assumed);
    }
}

#[test]
fn any_other_partial_write_to_rsp_is_unknown() {
    let cases: [Emit; 3] =
        [|code| code.mov(spl, dil), |code| code.sub(sp, 8), |code| code.sub(esp, 8)];
    for emit in cases {
        let kinds = Vec::from_iter(analyse_body(emit).unknown.iter().map(|unknown| unknown.kind));
        assert_eq!(kinds, ["alloca"]);
    }
}

#[test]
fn a_lost_pointer_costs_the_whole_red_zone_only_if_something_may_write_through_it() {
    for (writes, expected_bytes) in [(true, 16 + 128), (false, 16 + 8)] {
        let bound = analyse_body(|code| {
            let mut join = code.create_label();
            code.test(edi, edi)?;
            code.jz(join)?;
            code.lea(rax, ptr(rbp - 100))?;
            code.mov(ptr(rbp - 8), rax)?;
            code.set_label(&mut join)?;
            code.mov(rax, ptr(rbp - 8))?;
            if writes { code.mov(byte_ptr(rax), 1) } else { Ok(()) }
        });
        assert_eq!(bound.bytes, Some(expected_bytes));
    }
}

#[test]
fn a_slot_is_forgotten_after_a_callee_that_keeps_its_return_address() {
    for (keeps_return_address, callee_bytes) in [(true, 8 + 900), (false, 8 + 100)] {
        let bound = analyse_code(|code| {
            let [mut callee, mut small, mut large] = [(); 3].map(|()| code.create_label());
            code.lea(rax, ptr(small))?;
            code.push(rax)?;
            code.call(callee)?;
            code.call(qword_ptr(rsp))?;
            code.lea(rax, ptr(large))?;
            code.mov(ptr(rsp), rax)?;
            code.ud2()?;
            code.set_label(&mut callee)?;
            if keeps_return_address {
                code.mov(rdx, ptr(rsp))?;
                code.mov(ptr(rdi), rdx)?;
            }
            code.ret()?;
            for (label, bytes) in [(&mut small, 100), (&mut large, 900)] {
                code.set_label(label)?;
                code.sub(rsp, bytes)?;
                code.add(rsp, bytes)?;
                code.ret()?;
            }
            Ok(())
        });
        assert_eq!(bound.bytes, Some(16 + callee_bytes));
    }
}
