//! Runs DWARF's location expressions against a frame.

use super::declarations::{Declarations, Location};
use super::value::little_endian;
use super::{FrameView, Home, Piece, X87_OFFSET, XMM_OFFSET};
use crate::entries::Entry;
use crate::unwind::KnownRegisters;
use crate::{Binary, Reader};
use gimli::{
    AttributeValue, EvaluationResult as Needs, Expression, Operation, UnitOffset, Value, ValueType,
};
use stackmon::Width;

pub(super) struct Locator<'a> {
    binary: &'a Binary,
    function: &'a Entry<'a>,
    /// A link address.
    address: u64,
    frame: &'a dyn FrameView,
    frame_base: Option<u64>,
}

impl<'a> Locator<'a> {
    pub fn new(
        binary: &'a Binary,
        declarations: &'a Declarations<'a>,
        address: u64,
        frame: &'a dyn FrameView,
    ) -> Self {
        let function = &declarations.function;
        let locator = Self { binary, function, address, frame, frame_base: None };
        let frame_base = declarations.frame_base.at(address).and_then(|base| locator.number(base));
        Self { frame_base, ..locator }
    }

    pub fn width(&self) -> Width {
        self.binary.width()
    }

    /// Where the `bytes` bytes at `location` are.
    pub fn pieces(&self, location: &Location, bytes: u64) -> Vec<Piece> {
        let whole = |home| vec![Piece { offsets: 0..bytes, home }];
        let found = match (location, location.at(self.address)) {
            (Location::Constant(value), _) => return whole(Home::Computed(value.clone())),
            (_, Some(expression)) if !expression.0.bytes().is_empty() => self.evaluate(expression),
            _ => Err(Home::OptimisedAway),
        };
        let mut bits = 0u64;
        let place = |piece: &gimli::Piece<Reader>| {
            let start = bits;
            bits = bits.saturating_add(piece.size_in_bits.unwrap_or(bytes.saturating_mul(8)));
            let is_whole_bytes =
                (start | bits).is_multiple_of(8) && piece.bit_offset.unwrap_or(0) == 0;
            let home = if is_whole_bytes { self.home(&piece.location) } else { Home::Unknown };
            Piece { offsets: start / 8..bits.div_ceil(8), home }
        };
        found.map_or_else(whole, |pieces| pieces.iter().map(place).collect())
    }

    /// The bound of an array whose length is decided at run time.
    pub fn bound(&self, subrange: &Entry, value: AttributeValue<Reader>) -> Option<u64> {
        if let Some(expression) = value.exprloc_value() {
            return self.number(&expression);
        }
        let (variable, word) = (subrange.follow(value)?, self.width().get_byte_count());
        let bytes = variable.type_entry()?.number(gimli::DW_AT_byte_size).unwrap_or(word).min(8);
        let held = match self.pieces(&Location::of_variable(&variable), bytes).pop()?.home {
            Home::Memory(at) => self.frame.read(at..at.checked_add(bytes)?)?,
            Home::Register(_, held) | Home::Computed(held) => held,
            Home::OptimisedAway | Home::Unknown => return None,
        };
        Some(little_endian(held.get(..bytes as usize)?) as u64)
    }

    fn number(&self, expression: &Expression<Reader>) -> Option<u64> {
        let number = match self.home(&self.evaluate(expression).ok()?.first()?.location) {
            Home::Memory(number) => number,
            Home::Register(_, bytes) | Home::Computed(bytes) => little_endian(&bytes) as u64,
            Home::OptimisedAway | Home::Unknown => return None,
        };
        Some(self.width().truncate(number))
    }

    fn home(&self, location: &gimli::Location<Reader>) -> Home {
        match *location {
            gimli::Location::Address { address } => Home::Memory(self.width().truncate(address)),
            gimli::Location::Register { register } => {
                let name = match self.width() {
                    Width::Bits32 => gimli::X86::register_name(register),
                    Width::Bits64 => gimli::X86_64::register_name(register),
                };
                let held = name.zip(self.register(register));
                held.map_or(Home::Unknown, |(name, bytes)| Home::Register(name, bytes))
            }
            gimli::Location::Value { value } => Home::Computed(match value {
                Value::F32(number) => number.to_le_bytes().to_vec(),
                Value::F64(number) => number.to_le_bytes().to_vec(),
                _ => value.to_u64(u64::MAX).unwrap_or_default().to_le_bytes().to_vec(),
            }),
            gimli::Location::Bytes { ref value } => Home::Computed(value.bytes().to_vec()),
            gimli::Location::Empty | gimli::Location::ImplicitPointer { .. } => Home::OptimisedAway,
        }
    }

    fn register(&self, register: gimli::Register) -> Option<Vec<u8>> {
        match KnownRegisters::index_of(register, self.width()) {
            Some(index) => Some(self.frame.register(index)?.to_le_bytes().to_vec()),
            None => self.float_register(register, &self.frame.float_registers()?),
        }
    }

    fn float_register(&self, register: gimli::Register, image: &[u8; 512]) -> Option<Vec<u8>> {
        // The numbers are those of the two System V processor supplements.
        let offset = match (self.width(), usize::from(register.0)) {
            (Width::Bits64, number @ 17..=32) => XMM_OFFSET + 16 * (number - 17),
            (Width::Bits32, number @ 21..=28) => XMM_OFFSET + 16 * (number - 21),
            (Width::Bits64, number @ 33..=40) => X87_OFFSET + 16 * (number - 33),
            (Width::Bits32, number @ 11..=18) => X87_OFFSET + 16 * (number - 11),
            _ => return None,
        };
        Some(image[offset..][..16].to_vec())
    }

    fn evaluate(&self, code: &Expression<Reader>) -> Result<Vec<gimli::Piece<Reader>>, Home> {
        let mut evaluation = code.clone().evaluation(self.function.unit.encoding());
        evaluation.set_max_iterations(1024);
        let mut state = evaluation.evaluate();
        loop {
            let relocated = |address: u64| address.wrapping_add(self.binary.load_offset());
            state = match state.map_err(|_| Home::Unknown)? {
                Needs::Complete => return Ok(evaluation.result()),
                Needs::RequiresMemory { address, size, base_type, .. } => {
                    let bytes = self.frame.read(address..address.saturating_add(size.into()));
                    evaluation.resume_with_memory(self.typed(bytes, base_type)?)
                }
                Needs::RequiresRegister { register, base_type } => {
                    evaluation.resume_with_register(self.typed(self.register(register), base_type)?)
                }
                Needs::RequiresFrameBase => {
                    evaluation.resume_with_frame_base(self.frame_base.ok_or(Home::Unknown)?)
                }
                Needs::RequiresCallFrameCfa => {
                    evaluation.resume_with_call_frame_cfa(self.frame.top())
                }
                Needs::RequiresEntryValue(register) => {
                    let value = self.value_at_call(register).ok_or(Home::OptimisedAway)?;
                    evaluation.resume_with_entry_value(value)
                }
                Needs::RequiresRelocatedAddress(address) => {
                    evaluation.resume_with_relocated_address(relocated(address))
                }
                Needs::RequiresIndexedAddress { index, relocate } => {
                    let found = self.function.unit.address(index).map_err(|_| Home::Unknown)?;
                    let address = if relocate { relocated(found) } else { found };
                    evaluation.resume_with_indexed_address(address)
                }
                Needs::RequiresBaseType(offset) => {
                    evaluation.resume_with_base_type(self.value_type(offset)?)
                }
                Needs::RequiresParameterRef(_) => return Err(Home::OptimisedAway),
                _ => return Err(Home::Unknown),
            };
        }
    }

    fn value_at_call(&self, Expression(mut code): Expression<Reader>) -> Option<Value> {
        let (register, base_type) =
            match Operation::parse(&mut code, self.function.unit.encoding()).ok()? {
                Operation::Register { register } => (register, UnitOffset(0)),
                Operation::RegisterOffset { register, offset: 0, base_type }
                    if code.bytes().is_empty() =>
                {
                    (register, base_type)
                }
                _ => return None,
            };
        let bytes = match KnownRegisters::index_of(register, self.width()) {
            Some(index) => Some(self.frame.register_at_call(index)?.to_le_bytes().to_vec()),
            None => self.float_register(register, &self.frame.float_registers_at_call()?),
        };
        self.typed(bytes, base_type).ok()
    }

    fn value_type(&self, offset: UnitOffset) -> Result<ValueType, Home> {
        if offset.0 == 0 {
            return Ok(ValueType::Generic);
        }
        let entry = self.function.unit.entry(offset).ok();
        entry.and_then(|entry| ValueType::from_entry(&entry).ok()?).ok_or(Home::Unknown)
    }

    fn typed(&self, bytes: Option<Vec<u8>>, base_type: UnitOffset) -> Result<Value, Home> {
        let bits = little_endian(&bytes.ok_or(Home::Unknown)?) as u64;
        match self.value_type(base_type)? {
            ValueType::F32 => Ok(Value::F32(f32::from_bits(bits as u32))),
            ValueType::F64 => Ok(Value::F64(f64::from_bits(bits))),
            integer => Value::from_u64(integer, bits).map_err(|_| Home::Unknown),
        }
    }
}
