//! Measures stack usage by stack painting.

use crate::Extent;
use serde::{Deserialize, Serialize};

/// The byte that fills a stack before use, so that the deepest write can be found afterwards.
pub const PAINT: u8 = 0xa5;

/// A stack's name, of up to 24 bytes.
pub type StackName = heapless::String<24, u8>;

/// A measurement of one stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The name that the stack was registered with.
    pub name: StackName,
    /// The address range of the stack.
    pub extent: Extent,
    /// See [`touched_bytes`]. `None` if the stack was never painted.
    pub touched_bytes: Option<u64>,
    /// Whether the stack has a canary instead of a guard, and the canary was overwritten.
    pub is_canary_broken: bool,
}

impl Usage {
    /// The number of bytes that were never written. This is an upper bound on the free bytes,
    /// because *touched* is a lower bound on the usage.
    pub fn margin_bytes(&self) -> Option<u64> {
        Some(self.extent.get_byte_count().saturating_sub(self.touched_bytes?))
    }
}

/// Computes *touched*: the depth of the deepest byte that differs from [`PAINT`]. `words` are the
/// stack's words in ascending address order. Bytes that a frame reserved but did not write are
/// missed.
///
/// ```
/// let mut stack = [stackmon::PAINT; 64];
/// stack[43] = 0;
/// assert_eq!(stackmon::touched_bytes(stack.as_chunks().0.iter().copied()), 21);
/// ```
pub fn touched_bytes(mut words: impl ExactSizeIterator<Item = [u8; 8]>) -> u64 {
    let Some(word) = words.find(|&word| word != [PAINT; 8]) else { return 0 };
    let changed = u64::from_le_bytes(word) ^ u64::from_le_bytes([PAINT; 8]);
    words.len() as u64 * 8 + 8 - u64::from(changed.trailing_zeros() / 8)
}
