//! The documented arithmetic, one element at a time, on the bits of the elements.

use std::ops::{Add, Div, Mul};

use weftline::{DataType, Operator};

/// A binary floating-point format.
#[derive(Clone, Copy)]
pub struct Float {
    exponent: u32,
    pub mantissa: u32,
    /// Whether the format has no infinity and only one NaN per sign.
    saturates: bool,
}

impl Float {
    pub fn of(data_type: DataType) -> Option<Self> {
        let (exponent, mantissa) = match data_type {
            DataType::F16 => (5, 10),
            DataType::Bf16 => (8, 7),
            DataType::F32 => (8, 23),
            DataType::F64 => (11, 52),
            DataType::F8E4M3 => (4, 3),
            DataType::F8E5M2 => (5, 2),
            _ => return None,
        };
        Some(Self { exponent, mantissa, saturates: data_type == DataType::F8E4M3 })
    }

    pub fn sign(self) -> u64 {
        1 << (self.exponent + self.mantissa)
    }

    /// The bits of what a positive result overflows to.
    pub fn top(self) -> u64 {
        if self.saturates { self.sign() - 2 } else { self.sign() - (1 << self.mantissa) }
    }

    /// The exponent of the least normal number.
    fn floor(self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    pub fn decode(self, bits: u64) -> f64 {
        if self.mantissa == 52 {
            return f64::from_bits(bits);
        }
        let magnitude = bits & (self.sign() - 1);
        let binade = (magnitude >> self.mantissa).saturating_sub(1);
        let value = match magnitude {
            _ if magnitude > self.top() => f64::NAN,
            _ if magnitude == self.top() && !self.saturates => f64::INFINITY,
            _ => {
                let steps = (magnitude - (binade << self.mantissa)) as f64;
                steps * power_of_two(binade as i32 + self.floor() - self.mantissa as i32)
            }
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    /// The nearest value, or the even one of two.
    pub fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        if self.mantissa == 52 {
            return value.to_bits();
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(self.floor());
        let steps = (value.abs() * power_of_two(self.mantissa as i32 - exponent)).round_ties_even();
        let magnitude = (((exponent - self.floor()) as u64) << self.mantissa).saturating_add(steps as u64);
        magnitude.min(self.top()) | if value.is_sign_negative() { self.sign() } else { 0 }
    }

    /// The value that `value` is encoded as.
    pub fn round(self, value: f64) -> f64 {
        self.decode(self.encode(value))
    }

    /// Folds in `A`, to which `narrow` converts exactly.
    fn fold<A>(self, operator: Operator, column: &[u64], factors: &[u64], narrow: fn(f64) -> A) -> u64
    where
        A: Copy + Add<Output = A> + Mul<Output = A> + Div<Output = A> + Into<f64>,
    {
        let load = |bits: u64| narrow(self.decode(bits));
        let terms = column.iter().zip(factors).map(|(&bits, &factor)| match operator {
            Operator::PreMulSum => load(self.encode((load(bits) * load(factor)).into())),
            _ => load(bits),
        });
        let folded = terms.reduce(|a, b| match operator {
            Operator::Product => a * b,
            Operator::Min | Operator::Max if a.into().is_nan() || b.into().is_nan() => a + b,
            Operator::Min => std::cmp::min_by(a, b, |&a, &b| a.into().total_cmp(&b.into())),
            Operator::Max => std::cmp::max_by(a, b, |&a, &b| a.into().total_cmp(&b.into())),
            _ => a + b,
        });
        let (folded, ranks) = (folded.unwrap(), narrow(column.len() as f64));
        self.encode(if operator == Operator::Average { folded / ranks } else { folded }.into())
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023).max(1) as u64) << 52)
}

/// The reduction, in rank order, of one element from each rank. Only the type's own bytes of it count.
pub fn reduce(data_type: DataType, operator: Operator, column: &[u64], factors: &[u64]) -> u64 {
    match Float::of(data_type) {
        _ if column.len() == 1 && operator != Operator::PreMulSum => column[0],
        Some(float) if data_type == DataType::F64 => float.fold(operator, column, factors, |value| value),
        Some(float) => float.fold(operator, column, factors, |value| value as f32),
        None => reduce_integers(data_type, operator, column, factors),
    }
}

fn reduce_integers(data_type: DataType, operator: Operator, column: &[u64], factors: &[u64]) -> u64 {
    let spare = 64 - 8 * data_type.size().0;
    let value = |bits: u64| match data_type {
        DataType::I8 | DataType::I32 | DataType::I64 => i128::from((bits << spare) as i64 >> spare),
        _ => i128::from(bits << spare >> spare),
    };
    let (terms, sum) = (column.iter().copied(), column.iter().copied().fold(0, u64::wrapping_add));
    match operator {
        Operator::Sum => sum,
        Operator::Product => terms.fold(1, u64::wrapping_mul),
        Operator::Min => terms.min_by_key(|&bits| value(bits)).unwrap(),
        Operator::Max => terms.max_by_key(|&bits| value(bits)).unwrap(),
        Operator::Average => (value(sum) / column.len() as i128) as u64,
        Operator::PreMulSum => terms.zip(factors).map(|(a, &b)| a.wrapping_mul(b)).fold(0, u64::wrapping_add),
        _ => panic!("the reference does not know the {operator} operator"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_general_format_agrees_with_the_hardware_on_f32() {
        let (float, mut rng) = (Float::of(DataType::F32).unwrap(), fastrand::Rng::with_seed(1));
        for bits in (0..100_000).map(|_| rng.u32(..)).chain([0, 1, 0x7f80_0000, 0xff7f_ffff]) {
            let value = f64::from(f32::from_bits(bits));
            if !value.is_nan() {
                assert_eq!(float.decode(bits.into()).to_bits(), value.to_bits());
                assert_eq!(float.encode(value * 1.5), u64::from(((value * 1.5) as f32).to_bits()));
            }
        }
    }

    #[test]
    fn known_reductions_come_out_right() {
        let of = |data_type, operator, column: &[u64]| reduce(data_type, operator, column, column);
        // 2048 + 1 + 1 is 2050 only if it is rounded once.
        assert_eq!(of(DataType::F16, Operator::Sum, &[0x6800, 0x3c00, 0x3c00]), 0x6801);
        assert_eq!(of(DataType::F8E4M3, Operator::Sum, &[0xfe, 0xfe]), 0xfe);
        assert_eq!(of(DataType::Bf16, Operator::Min, &[0, 0x8000]), 0x8000);
        assert_eq!(of(DataType::Bf16, Operator::Max, &[0xffc1, 0x7f80]), 0x7fff);
        assert_eq!(of(DataType::I8, Operator::Average, &[127, 2]) as i8, -63);
    }
}
