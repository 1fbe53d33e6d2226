//! What is known of a register or a stack slot, and arithmetic on that.

/// The values that something can have at one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    /// Unknown, but only copied. If it is a function's address, some code or data names that function.
    Opaque,
    /// Unknown, and the result of arithmetic.
    Computed,
    Constant(u64),
    /// One of a few code addresses, as bits over the walk's [`Choices`](super::join::Choices).
    Choice(u64),
    /// An import or an ifunc, by the slot of its relocation.
    Linked(u64),
    Steps(Steps),
    /// Only the lowest `bytes` are known, and are at most `limit`.
    Low {
        bytes: u8,
        limit: u16,
    },
    Stack(Pointer),
    ReturnAddress,
    /// As it was on entry: a register by its number, or from [`FIRST_STACK_ARGUMENT`] on a stack slot.
    Argument(u8),
    /// Loaded from `offset` bytes into something.
    Field {
        owner: Owner,
        offset: i32,
    },
    /// This far into something that is unknown, but only copied.
    Inside(i32),
    /// An entry of a constant table.
    Entry(Table),
}

pub(crate) const FIRST_STACK_ARGUMENT: u8 = 16;

/// What a [`Value::Field`] was loaded from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Unknown,
    /// A variable at a fixed address.
    Global,
    /// What this argument points at.
    Argument(u8),
    /// What a field of this argument points at.
    BehindArgument(u8),
}

/// `first + stride * n`, for some n.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Steps {
    pub first: u64,
    pub stride: u16,
    pub reach: Reach,
}

/// How far the n of [`Steps`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// From 0 to this.
    UpTo(u16),
    /// From 0 up, as a loop's counter does.
    Upward,
    Anywhere,
}

/// Entries of `bytes` bytes at `first + stride * n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Table {
    pub first: u64,
    /// In a table of offsets, how far from `first` they count from.
    pub origin: Option<i32>,
    pub reach: Reach,
    pub stride: u8,
    pub bytes: u8,
}

/// An address in the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pointer {
    /// How far below the frame's top it is, at worst.
    pub depth: i64,
    pub base: Base,
}

/// How well a [`Pointer`] is known. Two with the same exact base are a known distance apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Base {
    /// Its depth is exact.
    Entry,
    /// Exact only from where the instruction at this address realigned or switched the stack.
    Anchor(u32),
    /// It may be less deep.
    Inexact,
    /// It may be deeper, by an amount that is only known at run time.
    Dynamic,
}

impl Pointer {
    /// No frame is this large, and sums of many stay far from overflow.
    const MAX_DEPTH: i64 = 1 << 36;

    pub fn is_exact(self) -> bool {
        matches!(self.base, Base::Entry | Base::Anchor(_))
    }

    pub fn lowered(self, bytes: i64) -> Self {
        let depth = self.depth.saturating_add(bytes);
        let is_sane = (-Self::MAX_DEPTH..Self::MAX_DEPTH).contains(&depth);
        if is_sane { Self { depth, ..self } } else { self.dynamic() }
    }

    pub fn raised(self, bytes: i64) -> Self {
        self.lowered(bytes.saturating_neg())
    }

    pub fn inexact(self) -> Self {
        if self.is_exact() { Self { base: Base::Inexact, ..self } } else { self }
    }

    pub fn dynamic(self) -> Self {
        Self { base: Base::Dynamic, ..self }
    }
}

impl Reach {
    fn up_to(last: u64) -> Self {
        u16::try_from(last).map_or(Self::Upward, Self::UpTo)
    }
}

impl Steps {
    /// Its greatest value.
    pub fn last(self) -> Option<u64> {
        self.first.checked_add(self.get_span()?)
    }

    /// The distance from its first value to its last.
    pub fn get_span(self) -> Option<u64> {
        let Reach::UpTo(last) = self.reach else { return None };
        Some(u64::from(self.stride) * u64::from(last))
    }

    fn plus(self, other: Self) -> Self {
        let (mut stride, mut rest) = (self.stride, other.stride);
        while rest != 0 {
            (stride, rest) = (rest, stride % rest);
        }
        let reach = match (self.reach, other.reach) {
            (Reach::UpTo(a), Reach::UpTo(b)) => {
                let steps = |one: Self, last| u64::from(one.stride / stride) * u64::from(last);
                Reach::up_to(steps(self, a) + steps(other, b))
            }
            (a, b) => a.max(b),
        };
        Self { first: self.first.wrapping_add(other.first), stride, reach }
    }
}

/// The lowest `bits` of `number`.
pub(crate) fn low(number: u64, bits: u32) -> u64 {
    number & (u64::MAX >> (64 - bits))
}

/// The lowest `bits` of `number`, as a signed number.
pub(crate) fn signed(number: u64, bits: u32) -> i64 {
    ((number << (64 - bits)) as i64) >> (64 - bits)
}

impl Value {
    /// Anything from 0 to `limit`.
    pub fn up_to(limit: u64) -> Self {
        match u16::try_from(limit) {
            Ok(last) => Self::Steps(Steps { first: 0, stride: 1, reach: Reach::UpTo(last) }),
            Err(_) => Self::Computed,
        }
    }

    /// Its lowest `bits`, which are fewer than an address has.
    pub fn narrowed(self, bits: u32) -> Self {
        let largest = low(u64::MAX, bits);
        match self {
            Self::Constant(number) => Self::Constant(low(number, bits)),
            Self::Steps(steps) if bits < 32 && steps.last().is_some_and(|last| last <= largest) => {
                self
            }
            Self::Low { bytes, limit } if bits <= u32::from(bytes) * 8 => Self::up_to(limit.into()),
            _ if bits < 32 => Self::up_to(largest),
            Self::Steps(steps) if steps.last().unwrap_or(steps.first) <= largest / 2 => self,
            Self::Entry(Table { bytes: 4, origin: None, .. }) => self,
            _ => Self::Computed,
        }
    }

    /// A value of `bits` bits, with its sign extended to `wide` bits.
    pub fn sign_extended(self, bits: u32, wide: u32) -> Self {
        match self {
            Self::Constant(number) => Self::Constant(low(signed(number, bits) as u64, wide)),
            Self::Steps(steps) if bits == 32 || steps.last().is_some_and(|last| last < 128) => self,
            Self::Entry(_) => self,
            _ => Self::Computed,
        }
    }

    pub fn plus(self, other: Self, bits: u32) -> Self {
        use Value::{Constant, Entry, Stack};
        match (self, other) {
            (same, Constant(0)) | (Constant(0), same) => same,
            (Constant(a), Constant(b)) => Constant(low(a.wrapping_add(b), bits)),
            (Stack(pointer), offset) | (offset, Stack(pointer)) => Stack(match offset {
                Constant(bytes) => pointer.raised(signed(bytes, bits)),
                Self::Steps(steps) if steps.reach != Reach::Anywhere => {
                    pointer.raised(signed(steps.first, bits)).inexact()
                }
                _ => pointer.dynamic(),
            }),
            (Self::Steps(steps), Constant(more)) | (Constant(more), Self::Steps(steps)) => {
                Self::Steps(Steps { first: low(steps.first.wrapping_add(more), bits), ..steps })
            }
            (Self::Steps(a), Self::Steps(b)) => {
                let sum = a.plus(b);
                Self::Steps(Steps { first: low(sum.first, bits), ..sum })
            }
            (Entry(table), Constant(base)) | (Constant(base), Entry(table))
                if table.origin.is_none() =>
            {
                let origin = i32::try_from(signed(base.wrapping_sub(table.first), bits)).ok();
                origin
                    .map_or(Self::Computed, |origin| Entry(Table { origin: Some(origin), ..table }))
            }
            (
                Self::Opaque | Self::Argument(_) | Self::Field { .. },
                Constant(offset @ ..0x8000),
            ) => Self::Inside(offset as i32),
            _ => Self::Computed,
        }
    }

    pub fn minus(self, other: Self, bits: u32) -> Self {
        match (self, other) {
            (_, Self::Constant(less)) => {
                self.plus(Self::Constant(low(less.wrapping_neg(), bits)), bits)
            }
            (_, Self::Stack(_)) => Self::Computed,
            (Self::Stack(pointer), Self::Steps(steps)) => Self::Stack(match steps.last() {
                Some(most) if signed(most, bits) >= 0 => pointer.lowered(most as i64).inexact(),
                _ => pointer.dynamic(),
            }),
            (Self::Stack(pointer), _) => Self::Stack(pointer.dynamic()),
            _ => Self::Computed,
        }
    }

    pub fn times(self, factor: u64, bits: u32) -> Self {
        let steps = match self {
            _ if factor == 1 => return self,
            Self::Constant(number) => {
                return Self::Constant(low(number.wrapping_mul(factor), bits));
            }
            Self::Steps(steps) => steps,
            _ => Steps { first: 0, stride: 1, reach: Reach::Anywhere },
        };
        match u16::try_from(factor).ok().and_then(|factor| factor.checked_mul(steps.stride)) {
            Some(stride @ 1..) => Self::Steps(Steps {
                first: low(steps.first.wrapping_mul(factor), bits),
                stride,
                ..steps
            }),
            _ => Self::Computed,
        }
    }

    pub fn shifted_right(self, count: u32) -> Self {
        match self {
            Self::Constant(number) => Self::Constant(number >> count),
            _ => self.largest().map_or(Self::Computed, |last| Self::up_to(last >> count)),
        }
    }

    /// `and` with a constant. The stack's alignment is another matter.
    pub fn masked(self, mask: u64) -> Self {
        if let Self::Constant(number) = self {
            return Self::Constant(number & mask);
        }
        let shift = mask.trailing_zeros().min(12);
        let largest = self.largest().map_or(mask, |last| last.min(mask));
        match Self::up_to(largest >> shift) {
            Self::Steps(steps) => Self::Steps(Steps { stride: 1 << shift, ..steps }),
            other => other,
        }
    }

    /// What is left of it once it is known to be at most `limit`.
    pub fn at_most(self, limit: u16) -> Self {
        let limit = u64::from(limit);
        match self {
            Self::Constant(number) if number <= limit => self,
            Self::Steps(steps) if steps.first <= limit && steps.reach != Reach::Anywhere => {
                // That a counter only goes up is no proof, so it may be below its start.
                let stride = u64::from(steps.stride);
                let is_counter = steps.reach == Reach::Upward;
                let first = if is_counter { steps.first % stride } else { steps.first };
                let reach = Reach::up_to((limit - first) / stride).min(steps.reach);
                Self::Steps(Steps { first, reach, ..steps })
            }
            Self::Stack(_) => self,
            _ => Self::up_to(limit),
        }
    }

    pub fn largest(self) -> Option<u64> {
        match self {
            Self::Constant(number) => Some(number),
            Self::Steps(steps) => steps.last(),
            _ => None,
        }
    }
}
