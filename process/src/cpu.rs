//! The emulated CPU model: baseline x86-64, with SSE2 and no later extension.
//!
//! libc selects its string functions and their thresholds from CPUID, so both engines must return
//! the same values.

/// QEMU's `-cpu` argument for this model.
pub const QEMU_MODEL: &str = "qemu64,vendor=AuthenticAMD,family=15,model=107,stepping=1,\
    model-id=stackmon,-pni,-cx16,-svm,-lahf-lm,-hypervisor,level=1,xlevel=0x80000008,l3-cache=off,\
    tcg-cpuid=off";

/// The flags at a program's entry: interrupts on, and the bit that is always set.
pub const INITIAL_RFLAGS: u64 = 0x202;

/// The values of eax, ebx, ecx and edx after `cpuid` for `leaf`.
pub const fn get_cpuid_leaf(leaf: u32) -> [u32; 4] {
    const fn pack_ascii(bytes: &[u8; 4]) -> u32 {
        u32::from_le_bytes(*bytes)
    }
    const SIGNATURE: u32 = 0x0006_0fb1;
    match leaf {
        0 => [1, pack_ascii(b"Auth"), pack_ascii(b"cAMD"), pack_ascii(b"enti")],
        0x8000_0000 => [0x8000_0008, pack_ascii(b"Auth"), pack_ascii(b"cAMD"), pack_ascii(b"enti")],
        0x8000_0001 => [SIGNATURE, 0, 0, 0x2193_fbfd],
        0x8000_0002 => [pack_ascii(b"stac"), pack_ascii(b"kmon"), 0, 0],
        0x4000_0000 | 0x4000_0001 | 0x8000_0003 | 0x8000_0004 | 0x8000_0007 => [0; 4],
        0x8000_0005 => [0x01ff_01ff, 0x01ff_01ff, 0x4002_0140, 0x4002_0140],
        0x8000_0006 => [0, 0x4200_4200, 0x0200_8140, 0],
        0x8000_0008 => [0x3028, 0, 0, 0],
        // Leaf 1. A leaf that is out of range returns the same values.
        _ => [SIGNATURE, 0x800, 0, 0x078b_fbfd],
    }
}
