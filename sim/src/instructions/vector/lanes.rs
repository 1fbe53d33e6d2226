//! Accesses a vector as lanes of integers.

use super::Inputs;

pub(super) trait Lane: Copy {
    const BITS: u32;
    type Array: AsRef<[Self]> + AsMut<[Self]>;
    fn split_vector(vector: u128) -> Self::Array;
    fn join_lanes(lanes: Self::Array) -> u128;
}

macro_rules! lanes {
    ($($lane:ty)*) => {$(
        impl Lane for $lane {
            const BITS: u32 = <$lane>::BITS;
            type Array = [Self; 16 / size_of::<$lane>()];

            #[inline(always)]
            fn split_vector(vector: u128) -> Self::Array {
                let bytes = vector.to_le_bytes();
                std::array::from_fn(|index| Self::from_le_bytes(bytes.as_chunks().0[index]))
            }

            #[inline(always)]
            fn join_lanes(lanes: Self::Array) -> u128 {
                let mut bytes = [0; 16];
                for (chunk, lane) in bytes.as_chunks_mut().0.iter_mut().zip(lanes) {
                    *chunk = lane.to_le_bytes();
                }
                u128::from_le_bytes(bytes)
            }
        }
    )*};
}

lanes!(u8 i8 u16 i16 u32 i32 u64);

/// Builds the vector in which each lane is `function` of the lane's index.
#[inline(always)]
pub(super) fn build_vector<L: Lane>(function: impl Fn(usize) -> L) -> u128 {
    let mut lanes = L::split_vector(0);
    lanes.as_mut().iter_mut().enumerate().for_each(|(index, lane)| *lane = function(index));
    L::join_lanes(lanes)
}

#[inline(always)]
pub(super) fn get_lane<L: Lane>(vector: u128, index: usize) -> L {
    L::split_vector(vector).as_ref()[index]
}

impl Inputs {
    /// Applies `function` to each pair of lanes.
    #[inline(always)]
    pub fn zip_lanes<L: Lane>(self, function: impl Fn(L, L) -> L) -> u128 {
        let a = L::split_vector(self.a);
        let b = L::split_vector(self.b);
        build_vector(|index| function(a.as_ref()[index], b.as_ref()[index]))
    }

    /// The number of lanes of type `L` in the vector.
    #[inline(always)]
    pub fn count_lanes<L: Lane>(self) -> usize {
        (self.bytes * 8 / L::BITS) as usize
    }

    /// The two-bit field of the immediate that selects the source of lane `index`.
    #[inline(always)]
    pub fn get_selector(self, index: usize) -> usize {
        (self.immediate >> (2 * index) & 3) as usize
    }
}
