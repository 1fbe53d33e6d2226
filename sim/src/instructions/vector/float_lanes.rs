//! SSE floating point, lane by lane, under MXCSR.

use super::{Inputs, read_inputs, uses_mmx, write_result};
use crate::flags::encode_comparison;
use crate::float::{Arithmetic, FloatContext, Format, PRE_COMPUTATION, Real, Rounding};
use crate::guest::Guest;
use crate::op::{BlockExit, Op, OpResult, OperandForm};
use stackmon::Exception;
use std::cmp::Ordering;

/// The type of an operand's lanes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Element {
    Float(Format),
    /// An integer of this many bytes.
    Integer(u8),
}

impl Element {
    #[inline(always)]
    fn get_total_bits(self) -> u32 {
        match self {
            Self::Float(format) => format.get_total_bits(),
            Self::Integer(size) => 8 * u32::from(size),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LaneOperation {
    Compute(Arithmetic),
    SquareRoot,
    /// `min` or `max`: the first operand if it compares with the second in this way, and the second
    /// otherwise.
    Select(Ordering),
    Predicate,
    Convert,
    Truncate,
    Reciprocal,
    ReciprocalRoot,
}

/// The number of lanes, and their types in the source and in the result.
#[derive(Clone, Copy)]
pub(super) struct LaneShape {
    lane_count: u32,
    source: Element,
    result: Element,
}

impl LaneShape {
    pub const fn new(lane_count: u32, source: Element, result: Element) -> Self {
        Self { lane_count, source, result }
    }
}

/// Add, subtract, multiply and divide. The specialised handlers use host arithmetic where IEEE 754
/// determines the result and no new exception flag is set.
#[inline(always)]
pub(super) fn execute_arithmetic(
    guest: &mut Guest,
    op: &Op,
    form: OperandForm,
    operation: Arithmetic,
    shape: LaneShape,
) -> OpResult {
    const ROUNDING: u32 = 0x6000;
    const INEXACT_AND_MASKED: u32 = 0x1020;
    if !form.is_fast {
        return execute_lanewise(guest, op, LaneOperation::Compute(operation), shape);
    }
    if guest.cpu.fpu.mxcsr & (ROUNDING | INEXACT_AND_MASKED) != INEXACT_AND_MASKED {
        return Err(BlockExit::SlowPath);
    }
    let Inputs { a, b, .. } = read_inputs(guest, op, form)?;
    let LaneShape { lane_count, source: element, .. } = shape;
    let mut result = a;
    for shift in (0..lane_count).map(|index| index * element.get_total_bits()) {
        let value = match element.get_total_bits() {
            32 => host_single(operation, (a >> shift) as u32, (b >> shift) as u32).map(u64::from),
            _ => host_double(operation, (a >> shift) as u64, (b >> shift) as u64),
        };
        result = with_lane(result, shift, element, value.ok_or(BlockExit::SlowPath)?.into());
    }
    write_result(guest, op, form, result)
}

macro_rules! host_arithmetic {
    ($name:ident, $float:ty, $bits:ty) => {
        #[inline(always)]
        fn $name(operation: Arithmetic, a: $bits, b: $bits) -> Option<$bits> {
            let a = <$float>::from_bits(a);
            let b = <$float>::from_bits(b);
            let (result, is_exact_zero) = match operation {
                Arithmetic::Add => (a + b, a == -b),
                Arithmetic::Subtract => (a - b, a == b),
                Arithmetic::Multiply => (a * b, a == 0.0 || b == 0.0),
                Arithmetic::Divide => (a / b, a == 0.0),
            };
            let is_in_range = result.abs() > <$float>::MIN_POSITIVE || is_exact_zero;
            (is_in_range && result.is_finite() && !a.is_subnormal() && !b.is_subnormal())
                .then(|| result.to_bits())
        }
    };
}

host_arithmetic!(host_single, f32, u32);
host_arithmetic!(host_double, f64, u64);

#[inline(always)]
fn with_lane(vector: u128, shift: u32, element: Element, value: u128) -> u128 {
    let mask = (1 << element.get_total_bits()) - 1;
    vector & !(mask << shift) | (value & mask) << shift
}

#[inline(always)]
pub(super) fn execute_lanewise(
    guest: &mut Guest,
    op: &Op,
    operation: LaneOperation,
    shape: LaneShape,
) -> OpResult {
    let LaneShape { lane_count, source: source_type, result: result_type } = shape;
    let inputs = read_inputs_generic(guest, op)?;
    let mut context = FloatContext::from_mxcsr(guest.cpu.fpu.mxcsr);
    // A narrowing conversion of packed doubles clears the rest of the register. All other
    // operations preserve it.
    let mut result =
        if lane_count > 1 && source_type.get_total_bits() > result_type.get_total_bits() {
            0
        } else {
            inputs.a
        };
    for index in 0..lane_count {
        let [a, b] = [inputs.a, inputs.b].map(|vector| {
            match (source_type, vector >> (index * source_type.get_total_bits())) {
                (Element::Float(format), bits) => context.unpack_bits(format, bits),
                (Element::Integer(size), bits) => {
                    Real::from_integer(crate::cpu::sign_extend(bits as u64, size))
                }
            }
        });
        let value = compute_lane(&mut context, operation, result_type, a, b, inputs.immediate);
        result = with_lane(result, index * result_type.get_total_bits(), result_type, value);
    }
    if matches!(operation, LaneOperation::Reciprocal | LaneOperation::ReciprocalRoot) {
        guest.record_inexact(op);
    }
    if uses_mmx(op.form) {
        super::enter_mmx(guest);
    }
    record_exceptions(guest, &context)?;
    write_result_generic(guest, op, result)
}

#[inline(never)]
fn read_inputs_generic(guest: &mut Guest, op: &Op) -> OpResult<Inputs> {
    read_inputs(guest, op, OperandForm { is_fast: false, ..op.form })
}

#[inline(never)]
fn write_result_generic(guest: &mut Guest, op: &Op, value: u128) -> OpResult {
    write_result(guest, op, OperandForm { is_fast: false, ..op.form }, value)
}

#[inline(always)]
fn compute_lane(
    context: &mut FloatContext,
    operation: LaneOperation,
    result_type: Element,
    a: Real,
    b: Real,
    predicate: u32,
) -> u128 {
    let format = match result_type {
        Element::Float(format) => format,
        Element::Integer(size) => {
            if operation == LaneOperation::Truncate {
                context.rounding = Rounding::TowardZero;
            }
            return context.round_to_integer(b, size) as u128;
        }
    };
    let result = match operation {
        LaneOperation::Compute(execute_arithmetic) => {
            context.compute_arithmetic(execute_arithmetic, a, b)
        }
        LaneOperation::SquareRoot => context.compute_sqrt(b),
        LaneOperation::Convert | LaneOperation::Truncate => context.check_conversion(b),
        LaneOperation::Reciprocal | LaneOperation::ReciprocalRoot => {
            return compute_reciprocal(operation, b);
        }
        LaneOperation::Select(ordering) => {
            let selected = if context.compare_values(a, b, true) == Some(ordering) { a } else { b };
            // The operand is only copied, so a denormal raises no underflow and is not flushed to
            // zero.
            return FloatContext::from_mxcsr(MASK_ALL).round_and_pack(selected, format);
        }
        LaneOperation::Predicate => {
            let order = context.compare_values(a, b, matches!(predicate & 3, 1 | 2));
            let is_true = match predicate & 3 {
                0 => order == Some(Ordering::Equal),
                1 => order == Some(Ordering::Less),
                2 => order.is_some_and(Ordering::is_le),
                _ => order.is_none(),
            };
            return if is_true != (predicate & 4 != 0) { u128::MAX } else { 0 };
        }
    };
    context.round_and_pack(result, format)
}

const MASK_ALL: u32 = 0x1f80;

/// `rcp` and `rsqrt`. Real CPUs give model-specific 12-bit approximations, and this gives full
/// precision. Denormal inputs and results are treated as zero.
fn compute_reciprocal(operation: LaneOperation, real: Real) -> u128 {
    const FLUSH_TO_ZERO: u32 = 0x8000;
    let mut context = FloatContext::from_mxcsr(MASK_ALL | FLUSH_TO_ZERO);
    let mut divisor = if real.is_denormal { Real::ZERO.with_sign(real.is_negative) } else { real };
    if operation == LaneOperation::ReciprocalRoot {
        divisor = context.compute_sqrt(divisor);
    }
    let result = context.compute_arithmetic(Arithmetic::Divide, Real::ONE, divisor);
    context.round_and_pack(result, Format::SINGLE)
}

#[inline(always)]
pub(super) fn compare_into_flags(
    guest: &mut Guest,
    op: &Op,
    form: OperandForm,
    format: Format,
    is_signalling: bool,
) -> OpResult {
    let Inputs { a, b, .. } = read_inputs(guest, op, form)?;
    let mut context = FloatContext::from_mxcsr(guest.cpu.fpu.mxcsr);
    let order = context.compare_values(
        context.unpack_bits(format, a),
        context.unpack_bits(format, b),
        is_signalling,
    );
    record_exceptions(guest, &context)?;
    guest.cpu.flags.set_status(encode_comparison(order), 0);
    Ok(())
}

#[inline(always)]
fn record_exceptions(guest: &mut Guest, context: &FloatContext) -> OpResult {
    let is_aborted = context.get_unmasked() & PRE_COMPUTATION != 0;
    guest.cpu.fpu.mxcsr |=
        u32::from(if is_aborted { context.raised & PRE_COMPUTATION } else { context.raised });
    match context.get_unmasked() {
        0 => Ok(()),
        _ => Err(guest.raise_exception(Exception::SIMD_FLOATING_POINT)),
    }
}
