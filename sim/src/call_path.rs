//! A list of calls that uses little memory at any depth.
//!
//! A frame can take as little as 4 bytes of guest stack, while a [`Call`] takes 32 bytes of host
//! memory. So only the innermost calls are stored uncompressed. Recursion is repetitive and
//! compresses well.

use crate::Call;
use std::fmt;

/// The number of calls in a compressed chunk.
const CHUNK_LENGTH: usize = 1024;
const MAX_UNCOMPRESSED: usize = 32 * CHUNK_LENGTH;
const WORDS_PER_CALL: usize = size_of::<Call>() / 8;

/// Calls, outermost first.
#[derive(Clone, Default)]
pub struct CallPath {
    compressed: Vec<Box<[u8]>>,
    /// The innermost calls. Empty only if the path is empty.
    uncompressed: Vec<Call>,
}

impl CallPath {
    /// The number of calls.
    #[inline]
    pub fn len(&self) -> usize {
        self.compressed_len() + self.uncompressed.len()
    }

    /// Whether the path has no calls.
    pub fn is_empty(&self) -> bool {
        self.uncompressed.is_empty()
    }

    /// The innermost call.
    #[inline(always)]
    pub fn last(&self) -> Option<Call> {
        self.uncompressed.last().copied()
    }

    /// The call at `index`, where 0 is the outermost. For consecutive calls, [`Self::iter`] is
    /// faster.
    pub fn get(&self, index: usize) -> Option<Call> {
        self.iter().nth(index)
    }

    /// The calls, outermost first.
    pub fn iter(&self) -> Calls<'_> {
        Calls { path: self, indices: 0..self.len(), cached_chunk: None }
    }

    /// Whether [`Self::push_within_capacity`] may be called.
    #[inline(always)]
    pub(crate) fn has_capacity(&self) -> bool {
        self.uncompressed.len() != self.uncompressed.capacity()
    }

    #[inline(always)]
    pub(crate) fn push_within_capacity(&mut self, call: Call) {
        self.uncompressed.push(call);
    }

    pub(crate) fn push(&mut self, call: Call) {
        if !self.has_capacity() {
            self.reserve_capacity();
        }
        self.push_within_capacity(call);
    }

    pub(crate) fn pop(&mut self) -> Option<Call> {
        if self.uncompressed.len() == 1
            && let Some(chunk) = self.compressed.pop()
        {
            self.uncompressed.splice(..0, decompress_calls(&chunk));
        }
        self.uncompressed.pop()
    }

    /// The `floor` for which [`Self::pop_above`] leaves `depth` calls. It is invalid once the
    /// number of compressed calls changes.
    pub(crate) fn get_pop_floor(&self, depth: usize) -> usize {
        depth.saturating_sub(self.compressed_len()).max(usize::from(!self.compressed.is_empty()))
    }

    #[inline(always)]
    pub(crate) fn pop_above(&mut self, floor: usize) -> Option<Call> {
        if self.uncompressed.len() > floor { self.uncompressed.pop() } else { None }
    }

    fn compressed_len(&self) -> usize {
        self.compressed.len() * CHUNK_LENGTH
    }

    #[cold]
    pub(crate) fn reserve_capacity(&mut self) {
        if self.uncompressed.len() < MAX_UNCOMPRESSED {
            return self
                .uncompressed
                .reserve_exact(self.uncompressed.len().clamp(16, MAX_UNCOMPRESSED / 2));
        }
        self.compressed.extend(
            self.uncompressed[..MAX_UNCOMPRESSED / 2].chunks(CHUNK_LENGTH).map(compress_calls),
        );
        self.uncompressed.drain(..MAX_UNCOMPRESSED / 2);
    }
}

/// Delta-encodes `calls` and compresses the result. In a recursion the deltas repeat.
fn compress_calls(calls: &[Call]) -> Box<[u8]> {
    let mut bytes = Vec::with_capacity(size_of_val(calls));
    let mut previous = [0; WORDS_PER_CALL];
    for &Call { return_address, slot, target, frame_pointer } in calls {
        for (word, previous) in
            [return_address, slot, target, frame_pointer].iter().zip(&mut previous)
        {
            bytes.extend(word.wrapping_sub(std::mem::replace(previous, *word)).to_le_bytes());
        }
    }
    lz4_flex::block::compress(&bytes).as_slice().into()
}

fn decompress_calls(chunk: &[u8]) -> Vec<Call> {
    let bytes = lz4_flex::block::decompress(chunk, CHUNK_LENGTH * size_of::<Call>())
        .expect("`compress_calls` produced the chunk");
    let mut words = [0u64; WORDS_PER_CALL];
    let calls = bytes.as_chunks().0.as_chunks::<WORDS_PER_CALL>().0.iter().map(|differences| {
        for (word, &difference) in words.iter_mut().zip(differences) {
            *word = word.wrapping_add(u64::from_le_bytes(difference));
        }
        let [return_address, slot, target, frame_pointer] = words;
        Call { return_address, slot, target, frame_pointer }
    });
    calls.collect()
}

/// An iterator over the calls of a [`CallPath`].
pub struct Calls<'a> {
    path: &'a CallPath,
    indices: std::ops::Range<usize>,
    /// The index and the calls of the most recently decompressed chunk.
    cached_chunk: Option<(usize, Vec<Call>)>,
}

impl Calls<'_> {
    #[inline]
    fn get_call(&mut self, index: usize) -> Call {
        let chunk_index = index / CHUNK_LENGTH;
        let Some(chunk) = self.path.compressed.get(chunk_index) else {
            return self.path.uncompressed[index - self.path.compressed_len()];
        };
        self.cached_chunk.take_if(|(cached_index, _)| *cached_index != chunk_index);
        self.cached_chunk.get_or_insert_with(|| (chunk_index, decompress_calls(chunk))).1
            [index % CHUNK_LENGTH]
    }
}

impl Iterator for Calls<'_> {
    type Item = Call;

    fn next(&mut self) -> Option<Call> {
        self.nth(0)
    }

    fn nth(&mut self, skipped: usize) -> Option<Call> {
        self.indices.nth(skipped).map(|index| self.get_call(index))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.indices.size_hint()
    }
}

impl DoubleEndedIterator for Calls<'_> {
    fn next_back(&mut self) -> Option<Call> {
        self.indices.next_back().map(|index| self.get_call(index))
    }
}

impl ExactSizeIterator for Calls<'_> {}

impl FromIterator<Call> for CallPath {
    fn from_iter<I: IntoIterator<Item = Call>>(calls: I) -> Self {
        let mut path = Self::default();
        calls.into_iter().for_each(|call| path.push(call));
        path
    }
}

impl PartialEq for CallPath {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for CallPath {}

impl fmt::Debug for CallPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
