//! Maps each SSE floating-point instruction to its operation and lane types.

use super::float_lanes::{
    Element, LaneOperation, LaneShape, compare_into_flags, execute_arithmetic, execute_lanewise,
};
use crate::float::{Arithmetic, Format};
use crate::op::{Handlers, Op, generic, specialised};
use iced_x86::{Instruction, Mnemonic::*};
use std::cmp::Ordering;

const F32: Element = Element::Float(Format::SINGLE);
const F64: Element = Element::Float(Format::DOUBLE);
const I32: Element = Element::Integer(4);
const I64: Element = Element::Integer(8);
const SS: LaneShape = LaneShape::new(1, F32, F32);
const SD: LaneShape = LaneShape::new(1, F64, F64);
const PS: LaneShape = LaneShape::new(4, F32, F32);
const PD: LaneShape = LaneShape::new(2, F64, F64);

pub(super) fn select_handlers(instruction: &Instruction, op: &Op) -> Option<Handlers> {
    use Arithmetic::*;
    use LaneOperation::*;
    macro_rules! lanewise {
        ($operation:expr, $shape:expr) => {
            generic!(execute_lanewise($operation, $shape))
        };
    }
    macro_rules! common_forms {
        ($operation:expr, $shape:expr, $bytes:literal) => {
            specialised!(op, execute_arithmetic($operation, $shape);
                [16] (Xmm, Xmm), [16] (Xmm, Memory, $bytes))
        };
    }
    macro_rules! flags {
        ($format:ident, $is_signalling:literal, $bytes:literal) => {
            specialised!(op, compare_into_flags(Format::$format, $is_signalling);
                [16] (Xmm, Xmm), [16] (Xmm, Memory, $bytes))
        };
    }
    let is_result_64_bit = op.form.get_first().size == 8;
    let is_source_64_bit = op.form.get_second().size == 8;
    Some(match instruction.mnemonic() {
        Addss => common_forms!(Add, SS, 4),
        Addsd => common_forms!(Add, SD, 8),
        Addps => common_forms!(Add, PS, 16),
        Addpd => common_forms!(Add, PD, 16),
        Subss => common_forms!(Subtract, SS, 4),
        Subsd => common_forms!(Subtract, SD, 8),
        Subps => common_forms!(Subtract, PS, 16),
        Subpd => common_forms!(Subtract, PD, 16),
        Mulss => common_forms!(Multiply, SS, 4),
        Mulsd => common_forms!(Multiply, SD, 8),
        Mulps => common_forms!(Multiply, PS, 16),
        Mulpd => common_forms!(Multiply, PD, 16),
        Divss => common_forms!(Divide, SS, 4),
        Divsd => common_forms!(Divide, SD, 8),
        Divps => common_forms!(Divide, PS, 16),
        Divpd => common_forms!(Divide, PD, 16),
        Sqrtss => lanewise!(SquareRoot, SS),
        Sqrtsd => lanewise!(SquareRoot, SD),
        Sqrtps => lanewise!(SquareRoot, PS),
        Sqrtpd => lanewise!(SquareRoot, PD),
        Minss => lanewise!(Select(Ordering::Less), SS),
        Minsd => lanewise!(Select(Ordering::Less), SD),
        Minps => lanewise!(Select(Ordering::Less), PS),
        Minpd => lanewise!(Select(Ordering::Less), PD),
        Maxss => lanewise!(Select(Ordering::Greater), SS),
        Maxsd => lanewise!(Select(Ordering::Greater), SD),
        Maxps => lanewise!(Select(Ordering::Greater), PS),
        Maxpd => lanewise!(Select(Ordering::Greater), PD),
        Cmpss => lanewise!(Predicate, SS),
        Cmpsd => lanewise!(Predicate, SD),
        Cmpps => lanewise!(Predicate, PS),
        Cmppd => lanewise!(Predicate, PD),
        Rcpss => lanewise!(Reciprocal, SS),
        Rcpps => lanewise!(Reciprocal, PS),
        Rsqrtss => lanewise!(ReciprocalRoot, SS),
        Rsqrtps => lanewise!(ReciprocalRoot, PS),
        Comiss => flags!(SINGLE, true, 4),
        Comisd => flags!(DOUBLE, true, 8),
        Ucomiss => flags!(SINGLE, false, 4),
        Ucomisd => flags!(DOUBLE, false, 8),
        Cvtss2sd => lanewise!(Convert, LaneShape::new(1, F32, F64)),
        Cvtsd2ss => lanewise!(Convert, LaneShape::new(1, F64, F32)),
        Cvtps2pd => lanewise!(Convert, LaneShape::new(2, F32, F64)),
        Cvtpd2ps => lanewise!(Convert, LaneShape::new(2, F64, F32)),
        Cvtsi2ss if is_source_64_bit => lanewise!(Convert, LaneShape::new(1, I64, F32)),
        Cvtsi2sd if is_source_64_bit => lanewise!(Convert, LaneShape::new(1, I64, F64)),
        Cvtss2si if is_result_64_bit => lanewise!(Convert, LaneShape::new(1, F32, I64)),
        Cvtsd2si if is_result_64_bit => lanewise!(Convert, LaneShape::new(1, F64, I64)),
        Cvttss2si if is_result_64_bit => lanewise!(Truncate, LaneShape::new(1, F32, I64)),
        Cvttsd2si if is_result_64_bit => lanewise!(Truncate, LaneShape::new(1, F64, I64)),
        Cvtsi2ss => lanewise!(Convert, LaneShape::new(1, I32, F32)),
        Cvtsi2sd => lanewise!(Convert, LaneShape::new(1, I32, F64)),
        Cvtss2si => lanewise!(Convert, LaneShape::new(1, F32, I32)),
        Cvtsd2si => lanewise!(Convert, LaneShape::new(1, F64, I32)),
        Cvttss2si => lanewise!(Truncate, LaneShape::new(1, F32, I32)),
        Cvttsd2si => lanewise!(Truncate, LaneShape::new(1, F64, I32)),
        Cvtpi2ps => lanewise!(Convert, LaneShape::new(2, I32, F32)),
        Cvtdq2ps => lanewise!(Convert, LaneShape::new(4, I32, F32)),
        Cvtpi2pd | Cvtdq2pd => lanewise!(Convert, LaneShape::new(2, I32, F64)),
        Cvtps2pi => lanewise!(Convert, LaneShape::new(2, F32, I32)),
        Cvttps2pi => lanewise!(Truncate, LaneShape::new(2, F32, I32)),
        Cvtps2dq => lanewise!(Convert, LaneShape::new(4, F32, I32)),
        Cvttps2dq => lanewise!(Truncate, LaneShape::new(4, F32, I32)),
        Cvtpd2pi | Cvtpd2dq => lanewise!(Convert, LaneShape::new(2, F64, I32)),
        Cvttpd2pi | Cvttpd2dq => lanewise!(Truncate, LaneShape::new(2, F64, I32)),
        _ => return None,
    })
}
