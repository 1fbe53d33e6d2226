//! The registers that hold a function's scalar result, by the System V processor supplements.

use super::locate::Locator;
use super::types::is_scalar;
use super::{FrameView, Home, Piece, Shape, Variable, Variables, X87_OFFSET, XMM_OFFSET};
use crate::entries::Entry;
use gimli::AttributeValue;
use iced_x86::Register;
use stackmon::Width;

/// What DWARF says about the result of a function.
pub enum FunctionResult {
    /// The function has no DWARF entry.
    Undescribed,
    /// It returns `void`, or a type that is not a scalar.
    NoScalar,
    /// It returns a scalar.
    Scalar(ScalarResult),
}

/// A scalar result, as it is just before the `ret`.
pub struct ScalarResult {
    /// Its type and bytes. Each piece is in a register, least significant first.
    pub variable: Variable,
    /// The register of the first piece.
    pub register: Register,
    /// False if the optimiser may have removed the result, or moved it to another register.
    pub follows_abi: bool,
}

impl Variables<'_> {
    /// The result of the function whose `ret` is at `address`. `frame` is about to run that `ret`.
    pub fn get_result(&mut self, address: u64, frame: &dyn FrameView) -> FunctionResult {
        if self.declarations(address).is_none() {
            return FunctionResult::Undescribed;
        }
        self.read_scalar_result(address, frame)
            .map_or(FunctionResult::NoScalar, FunctionResult::Scalar)
    }

    fn read_scalar_result(&mut self, address: u64, frame: &dyn FrameView) -> Option<ScalarResult> {
        let declarations = self.declarations(address)?;
        let type_entry = declarations.function.type_entry().filter(is_scalar)?;
        let link_address = address.wrapping_sub(self.binary.load_offset());
        let locator = Locator::new(self.binary, &declarations, link_address, frame);
        let of_type = self.types.get(Some(&type_entry), &locator);

        let read_general =
            |name, index| Some(Home::Register(name, frame.register(index)?.to_le_bytes().to_vec()));
        let read_float = |name, offset: usize| {
            Some(Home::Register(name, frame.float_registers()?[offset..][..16].to_vec()))
        };
        let width = self.binary.width();
        let (register, homes) = match (&of_type.shape, of_type.bytes, width) {
            (Shape::Opaque | Shape::Array { .. }, ..) => return None,
            (Shape::Float, _, Width::Bits64) => {
                (Register::XMM0, vec![read_float("xmm0", XMM_OFFSET)?])
            }
            (Shape::Float, 4 | 8, _) => {
                let bytes =
                    narrow_x87(&frame.float_registers()?[X87_OFFSET..][..10], of_type.bytes);
                (Register::ST0, vec![Home::Register("st0", bytes)])
            }
            (Shape::Float, ..) => return None,
            (Shape::Extended, ..) => (Register::ST0, vec![read_float("st0", X87_OFFSET)?]),
            (_, 1, _) => (Register::RAX, vec![read_general("al", 0)?]),
            (_, 2, _) => (Register::RAX, vec![read_general("ax", 0)?]),
            (_, 4, _) => (Register::RAX, vec![read_general("eax", 0)?]),
            (_, 8, Width::Bits64) => (Register::RAX, vec![read_general("rax", 0)?]),
            (_, 8, Width::Bits32) => {
                (Register::RAX, vec![read_general("eax", 0)?, read_general("edx", 2)?])
            }
            (_, 16, Width::Bits64) => {
                (Register::RAX, vec![read_general("rax", 0)?, read_general("rdx", 2)?])
            }
            _ => return None,
        };
        let piece_bytes = of_type.bytes / homes.len() as u64;
        let pieces = (0..).zip(homes).map(|(index, home)| Piece {
            offsets: index * piece_bytes..(index + 1) * piece_bytes,
            home,
        });
        // gcc gives a new symbol, such as `f.isra.0`, to a function whose signature it changes.
        // LLVM changes an internal function in place. Rust's own ABI does not use st0.
        let is_clone = self.binary.function_at(address).is_none_or(|function| {
            function.symbol.contains('.') && !function.symbol.ends_with(".cold")
        });
        let follows_abi = !is_clone
            && register != Register::ST0
            && (declarations.function.has(gimli::DW_AT_external)
                || is_from_gcc(&declarations.function));
        let variable = Variable { pieces: pieces.collect(), ..Variable::at(0, "", of_type, false) };
        Some(ScalarResult { variable, register, follows_abi })
    }
}

/// Rounds the 80-bit float in `extended` to a `float` or a `double`, by `byte_count`.
fn narrow_x87(extended: &[u8], byte_count: u64) -> Vec<u8> {
    use rustc_apfloat::ieee::{Double, Single, X87DoubleExtended};
    use rustc_apfloat::{Float, FloatConvert};
    let value = X87DoubleExtended::from_bits(super::little_endian(extended));
    let bits = match byte_count {
        4 => FloatConvert::<Single>::convert(value, &mut false).value.to_bits(),
        _ => FloatConvert::<Double>::convert(value, &mut false).value.to_bits(),
    };
    bits.to_le_bytes().to_vec()
}

fn is_from_gcc(entry: &Entry) -> bool {
    let root = entry.follow(AttributeValue::UnitRef(entry.unit.header.root_offset()));
    root.and_then(|root| root.text(gimli::DW_AT_producer))
        .is_some_and(|name| name.starts_with("GNU"))
}
