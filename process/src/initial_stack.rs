//! The initial process stack above rsp, in the order of the System V ABI: argc, argv, envp, auxv,
//! and then the bytes that they point to.

use crate::Job;
use crate::cpu::get_cpuid_leaf;
use crate::layout::PAGE_BYTES;

/// Every program's environment, each string with its terminator.
pub const ENVIRONMENT: &[u8] = b"HOME=/\0LANG=C\0";
/// libc derives the stack canary and its pointer guard from these bytes.
const RANDOM_BYTES: &[u8; 16] = b"\x3b\xe1\x94\x5c\xd7\x28\x6f\xba\x81\x4e\xf2\x19\xc6\x73\x0d\x9a";
pub(crate) const USER_ID: u64 = 1000;

const AT_NULL: u64 = 0;
const AT_PHDR: u64 = 3;
const AT_PHENT: u64 = 4;
const AT_PHNUM: u64 = 5;
const AT_PAGESZ: u64 = 6;
const AT_ENTRY: u64 = 9;
const AT_UID: u64 = 11;
const AT_EUID: u64 = 12;
const AT_GID: u64 = 13;
const AT_EGID: u64 = 14;
const AT_HWCAP: u64 = 16;
const AT_CLKTCK: u64 = 17;
const AT_SECURE: u64 = 23;
const AT_RANDOM: u64 = 25;

/// The bytes of the initial stack, from the address `start` upward.
pub(crate) fn iter_bytes<'a>(job: &'a Job<'a>, start: u64) -> impl Iterator<Item = u8> + 'a {
    let word_bytes = job.image.width.get_byte_count();
    let random_address = start + iter_words(job, 0).count() as u64 * word_bytes;
    iter_words(job, random_address)
        .flat_map(move |word| word.to_le_bytes().into_iter().take(word_bytes as usize))
        .chain([RANDOM_BYTES, job.arguments, ENVIRONMENT].into_iter().flatten().copied())
}

fn iter_words<'a>(job: &'a Job<'a>, random_address: u64) -> impl Iterator<Item = u64> + 'a {
    let arguments = random_address + RANDOM_BYTES.len() as u64;
    let environment = arguments + job.arguments.len() as u64;
    let headers = job.image.program_headers;
    let auxiliary = [
        [AT_HWCAP, get_cpuid_leaf(1)[3].into()],
        [AT_PAGESZ, PAGE_BYTES],
        [AT_CLKTCK, 100],
        [AT_PHDR, headers.address],
        [AT_PHENT, headers.entry_bytes.into()],
        [AT_PHNUM, headers.count.into()],
        [AT_ENTRY, job.image.entry],
        [AT_UID, USER_ID],
        [AT_EUID, USER_ID],
        [AT_GID, USER_ID],
        [AT_EGID, USER_ID],
        [AT_SECURE, 0],
        [AT_RANDOM, random_address],
        [AT_NULL, 0],
    ];
    [iter_string_addresses(job.arguments, arguments).count() as u64]
        .into_iter()
        .chain(iter_string_addresses(job.arguments, arguments))
        .chain([0])
        .chain(iter_string_addresses(ENVIRONMENT, environment))
        .chain([0])
        .chain(auxiliary.into_iter().flatten())
}

/// The address of each of `strings`, once they are copied to `address`.
fn iter_string_addresses(strings: &[u8], address: u64) -> impl Iterator<Item = u64> + '_ {
    strings
        .split_inclusive(|&byte| byte == 0)
        .scan(address, |next, string| Some(core::mem::replace(next, *next + string.len() as u64)))
}
