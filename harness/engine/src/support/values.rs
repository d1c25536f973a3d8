//! Tensor contents: small integers that are exact in every dtype, and cargo of arbitrary bits.

use float8::F8E4M3;
use half::{bf16, f16};
use offcheck_protocol::{DType, Value};

use super::dice::Dice;

/// Integers in -2..=2 keep a layer's sums exact. Tensors too small to be a layer's get a wider
/// range, so that they differ from each other.
pub fn integers(dtype: DType, shape: &[usize], dice: &mut Dice) -> Value {
    let count = shape.iter().product();
    let reach = if count < offcheck_protocol::WIDTH { 6 } else { 2 };
    let mut draw = || match dtype {
        DType::Bool => dice.below(2) as i64,
        _ => dice.below(2 * reach + 1) as i64 - reach as i64,
    };
    encode(dtype, shape, (0..count).map(|_| draw()))
}

/// Arbitrary bits, with many of the patterns that a lossy round trip spoils.
pub fn cargo(dtype: DType, shape: &[usize], dice: &mut Dice) -> Value {
    let (count, size) = (shape.iter().product::<usize>(), dtype.size());
    let mut bytes = Vec::with_capacity(count * size);
    for _ in 0..count {
        let bits = match (dtype, dice.below(8)) {
            (DType::Bool, roll) => roll as u64 & 1,
            (_, 0) => u64::MAX,            // a NaN with a payload
            (_, 1) => 1 << (8 * size - 1), // negative zero
            (_, 2) => 1,                   // the smallest subnormal
            _ => dice.roll(),
        };
        // Libraries pass a scalar through a Python float, which keeps any number but no NaN's payload.
        let bits = if shape.is_empty() { bits & !(1 << (8 * size - 2)) } else { bits };
        bytes.extend(&bits.to_le_bytes()[..size]);
    }
    Value { dtype, shape: shape.to_vec(), bytes: bytes.into() }
}

/// Exact for magnitudes up to 15, which is as far as fp8 goes without rounding.
pub fn encode(dtype: DType, shape: &[usize], integers: impl IntoIterator<Item = i64>) -> Value {
    let mut bytes = Vec::with_capacity(shape.iter().product::<usize>() * dtype.size());
    for n in integers {
        match dtype {
            DType::F64 => bytes.extend((n as f64).to_le_bytes()),
            DType::F32 => bytes.extend((n as f32).to_le_bytes()),
            DType::F16 => bytes.extend(f16::from_f32(n as f32).to_le_bytes()),
            DType::Bf16 => bytes.extend(bf16::from_f32(n as f32).to_le_bytes()),
            DType::Fp8 => bytes.push(F8E4M3::from_f32(n as f32).to_bits()),
            DType::Int64 => bytes.extend(n.to_le_bytes()),
            DType::Int8 | DType::Bool => bytes.push(n as u8),
        }
    }
    Value { dtype, shape: shape.to_vec(), bytes: bytes.into() }
}

pub fn decode(value: &Value) -> impl Iterator<Item = f64> + '_ {
    value.bytes.chunks_exact(value.dtype.size()).map(|element| {
        let bits = element.iter().rev().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        match value.dtype {
            DType::F64 => f64::from_bits(bits),
            DType::F32 => f32::from_bits(bits as u32).into(),
            DType::F16 => f16::from_bits(bits as u16).into(),
            DType::Bf16 => bf16::from_bits(bits as u16).into(),
            DType::Fp8 => F8E4M3::from_bits(bits as u8).to_f64(),
            DType::Int64 => bits as i64 as f64,
            DType::Int8 | DType::Bool => (bits as i8).into(),
        }
    })
}

/// Only for values that hold small integers. Every forward of the oracle calls this for every tensor.
pub fn integers_of(value: &Value) -> Vec<i64> {
    match value.dtype {
        DType::F32 => value.bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it) as i64).collect(),
        _ => decode(value).map(|n| n as i64).collect(),
    }
}

/// Only for values that hold small integers.
pub fn cast(value: &Value, dtype: DType) -> Value {
    if value.dtype == dtype {
        return value.clone();
    }
    encode(dtype, &value.shape, integers_of(value))
}

/// Such as `f32[8, 8]`.
pub fn type_of(dtype: DType, shape: &[usize]) -> String {
    format!("{dtype}{shape:?}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_integers_are_exact_in_every_numeric_dtype() {
        use DType::*;
        for dtype in [F32, F16, Bf16, F64, Fp8, Int64, Int8] {
            let decoded: Vec<_> = decode(&encode(dtype, &[31], -15..=15)).collect();
            assert_eq!(decoded, (-15..=15).map(f64::from).collect::<Vec<_>>(), "{dtype}");
        }
    }

    #[test]
    fn fp8_has_the_bits_of_e4m3() {
        assert_eq!(*encode(DType::Fp8, &[4], [0, 1, -2, 6]).bytes, [0x00, 0x38, 0xc0, 0x4c]);
        for bits in 0..=u8::MAX {
            let magnitude = match (i32::from(bits >> 3 & 15), f64::from(bits & 7)) {
                (15, 7.0) => f64::NAN,
                (0, mantissa) => mantissa / 512.0,
                (exponent, mantissa) => (1.0 + mantissa / 8.0) * 2f64.powi(exponent - 7),
            };
            let value = Value { dtype: DType::Fp8, shape: vec![], bytes: vec![bits].into() };
            let expected = if bits >> 7 == 1 { -magnitude } else { magnitude };
            assert_eq!(decode(&value).next().unwrap().to_string(), expected.to_string(), "{bits:#x}");
        }
    }

    #[test]
    fn cargo_has_nans_unless_it_is_a_scalar() {
        let has_nan = |shape: &[usize]| {
            (0..200).any(|seed| decode(&cargo(DType::F16, shape, &mut Dice::new(seed))).any(f64::is_nan))
        };
        assert!(has_nan(&[1]) && !has_nan(&[]));
    }
}
