//! The file's instructions.

use crate::Binary;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};

impl Binary {
    /// Decodes from `address` on. It yields nothing if that is not in an executable segment.
    pub fn decoder_at(&self, address: u64) -> Decoder<'_> {
        let is_code = self.segment_at(address).is_some_and(|segment| segment.protection.execute);
        let code = self.bytes_at(address).filter(|_| is_code).unwrap_or_default();
        Decoder::with_ip(self.width().get_bit_count(), code, address, DecoderOptions::NONE)
    }

    /// The instruction that starts at `address`.
    pub fn instruction_at(&self, address: u64) -> Option<Instruction> {
        Some(self.decoder_at(address).decode()).filter(|instruction| !instruction.is_invalid())
    }

    /// Whether `call` is the first half of `call next; next: pop`, which only reads rip.
    pub fn pops_own_address(&self, call: &Instruction) -> bool {
        call.near_branch_target() == call.next_ip()
            && self
                .instruction_at(call.next_ip())
                .is_some_and(|next| next.mnemonic() == Mnemonic::Pop)
    }

    /// The call that would have pushed `return_address`. Without one, it is no return address.
    pub fn call_before(&self, return_address: u64) -> Option<Instruction> {
        // Five bytes first: the end of a direct call can read as a shorter, indirect one.
        [5, 2, 3, 4, 6, 7, 8, 9]
            .into_iter()
            .filter_map(|length| self.instruction_at(return_address.checked_sub(length)?))
            .find(|call| call.mnemonic() == Mnemonic::Call && call.next_ip() == return_address)
    }
}
