//! What conversions should give, worked out slowly from the definitions of the types.

use std::cmp::Ordering;

use crate::dtype::{DType, DTypeKind};

#[derive(Clone, Copy, Debug)]
pub enum Value {
    Integer(i128),
    Real(f64),
}

/// A real type whose values can be told from their codes.
pub struct Model {
    dtype: DType,
    /// For a narrow float, the value of each code from zero up, and then the first that overflows.
    ladder: Vec<f64>,
}

impl Model {
    pub fn of(dtype: DType) -> Self {
        let ladder = |mantissa_bits: i32, bias: i32, finite_codes: i32| {
            let steps = 1 << mantissa_bits;
            let value = |code: i32| match (code / steps, f64::from(code % steps) / f64::from(steps))
            {
                (0, fraction) => fraction * 2f64.powi(1 - bias),
                (exponent, fraction) => (1.0 + fraction) * 2f64.powi(exponent - bias),
            };
            (0..=finite_codes).map(value).collect()
        };
        let ladder = match dtype {
            DType::F16 => ladder(10, 15, 0x7c00),
            DType::BF16 => ladder(7, 127, 0x7f80),
            DType::F8E4M3 => ladder(3, 7, 0x7f),
            DType::F8E5M2 => ladder(2, 15, 0x7c),
            DType::F8E4M3Fnuz => ladder(3, 8, 0x80),
            DType::F8E5M2Fnuz => ladder(2, 16, 0x80),
            DType::F8E8M0 => (0..=0xff).map(|code| 2f64.powi(code - 127)).collect(),
            _ => Vec::new(),
        };
        Self { dtype, ladder }
    }

    pub fn ladder(&self) -> &[f64] {
        &self.ladder
    }

    fn sign_bit(&self) -> u64 {
        1 << (8 * self.dtype.block_bytes() - 1)
    }

    fn has_infinity(&self) -> bool {
        matches!(self.dtype, DType::F16 | DType::BF16 | DType::F8E5M2)
    }

    fn has_negative_zero(&self) -> bool {
        !matches!(self.dtype, DType::F8E4M3Fnuz | DType::F8E5M2Fnuz)
    }

    pub fn is_nan(&self, code: u64) -> bool {
        matches!(self.value(code), Value::Real(real) if real.is_nan())
    }

    pub fn value(&self, code: u64) -> Value {
        let (sign, overflow) = (code & self.sign_bit(), self.ladder.len().saturating_sub(1));
        Value::Real(match (self.dtype.kind(), self.dtype) {
            (DTypeKind::Bool, _) => return Value::Integer((code != 0).into()),
            (DTypeKind::Unsigned, _) => return Value::Integer(code.into()),
            (DTypeKind::Signed, _) => {
                return Value::Integer(i128::from(code) - 2 * i128::from(sign));
            }
            (_, DType::F32) => f32::from_bits(code as u32).into(),
            (_, DType::F64) => f64::from_bits(code),
            (_, DType::F8E8M0) => {
                self.ladder[..overflow].get(code as usize).map_or(f64::NAN, |&x| x)
            }
            _ => {
                let magnitude = match (code - sign) as usize {
                    0 if sign != 0 && !self.has_negative_zero() => f64::NAN,
                    rung if rung < overflow => self.ladder[rung],
                    rung if rung == overflow && self.has_infinity() => f64::INFINITY,
                    _ => f64::NAN,
                };
                if sign == 0 { magnitude } else { -magnitude }
            }
        })
    }

    /// The code for `value`, or `None` if converting to this type must fail.
    pub fn code(&self, value: Value) -> Option<u64> {
        let (real, whole) = match value {
            Value::Integer(integer) => (integer as f64, Some(integer)),
            Value::Real(real) => (real, (!real.is_nan()).then_some(real as i128)),
        };
        let half = i128::from(self.sign_bit());
        match (self.dtype.kind(), self.dtype, value) {
            (DTypeKind::Bool, ..) => Some((real != 0.0).into()),
            (DTypeKind::Unsigned, ..) => {
                whole.filter(|x| (0..2 * half).contains(x)).map(|x| x as u64)
            }
            (DTypeKind::Signed, ..) => {
                whole.filter(|x| (-half..half).contains(x)).map(|x| x.rem_euclid(2 * half) as u64)
            }
            (_, DType::F64, _) => Some(real.to_bits()),
            (_, DType::F32, Value::Real(_)) => Some((real as f32).to_bits().into()),
            (_, DType::F32, Value::Integer(integer)) => Some((integer as f32).to_bits().into()),
            (.., Value::Real(_)) => Some(self.nearest(real, Ordering::Equal)),
            (.., Value::Integer(integer)) => {
                Some(self.nearest(real, integer.abs().cmp(&(real.abs() as i128))))
            }
        }
    }

    /// `residue` says on which side of `real` the true magnitude lies.
    fn nearest(&self, real: f64, residue: Ordering) -> u64 {
        let (overflow, is_scale) = (self.ladder.len() - 1, self.dtype == DType::F8E8M0);
        if real.is_nan() || is_scale && real <= 0.0 {
            return if self.has_negative_zero() { 2 * self.sign_bit() - 1 } else { 0x80 };
        }
        let above = self.ladder.partition_point(|&rung| rung <= real.abs()).clamp(1, overflow);
        let middle = (self.ladder[above - 1] + self.ladder[above]) / 2.0;
        let rung = match real.abs().total_cmp(&middle).then(residue) {
            Ordering::Less => above - 1,
            Ordering::Equal if !is_scale => above - above % 2,
            _ => above,
        };
        let is_signed = real.is_sign_negative() && (rung != 0 || self.has_negative_zero());
        rung as u64 | if is_signed { self.sign_bit() } else { 0 }
    }
}
