//! Seeded random inputs, whose results any rank can work out for itself.
//!
//! Data that is only moved is random bits. Data that is reduced is random integers, small enough for
//! every partial result to be exact, so that the right bits are known whatever the order of the fold.

use weftline::{DataType, F8E4M3, F8E5M2, Operator, Reduction, bf16, f16};

use super::case::Case;

pub struct Values<'a> {
    case: &'a Case,
    seed: u64,
    /// How many ranks give more than the operator's neutral value, in each element.
    contributors: u32,
    /// The greatest magnitude that a contributing rank gives.
    magnitude: u64,
}

/// The factor of `rank` in a pre-multiplied sum.
fn factor(rank: u32) -> i64 {
    1 + i64::from(rank % 2)
}

pub fn premultiplied_sum(data_type: DataType, rank: u32) -> Reduction {
    Reduction::premultiplied_sum_of_bits(data_type, encode(data_type, factor(rank) as f64))
}

/// The bits of the element nearest to `value`, which an integer type truncates.
#[inline]
fn encode(data_type: DataType, value: f64) -> u64 {
    match data_type {
        DataType::F64 => value.to_bits(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DataType::F8E4M3 => F8E4M3::from_f32(value as f32).0.into(),
        DataType::F8E5M2 => F8E5M2::from_f32(value as f32).0.into(),
        _ => (value as i64).cast_unsigned(),
    }
}

/// SplitMix64's output function.
#[inline]
fn scramble(mut word: u64) -> u64 {
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// Word `index` of the random sequence that `seed` names.
#[inline]
pub fn random(seed: u64, index: usize) -> u64 {
    scramble(scramble(seed).wrapping_add(index as u64))
}

/// A number from -1 up to 1, made of [`random`]'s word.
#[inline]
pub fn fraction(seed: u64, index: usize) -> f32 {
    (random(seed, index).cast_signed() >> 40) as f32 / (1 << 23) as f32
}

/// A number below `bound`, from the low half of `word`.
#[inline]
pub fn below(bound: u64, word: u64) -> u64 {
    ((word & 0xffff_ffff) * bound) >> 32
}

impl<'a> Values<'a> {
    pub fn new(case: &'a Case, seed: u64) -> Self {
        // The type holds every integer up to this magnitude.
        let exact: u64 = match case.data_type {
            DataType::F8E5M2 => 8,
            DataType::F8E4M3 => 16,
            DataType::I8 | DataType::U8 => 127,
            DataType::Bf16 => 256,
            DataType::F16 => 2048,
            _ => 1 << 24,
        };
        let (contributors, magnitude) = match case.operator {
            Operator::Min | Operator::Max => (case.ranks, exact),
            Operator::Product => (case.ranks.min(exact.ilog2()), 2),
            operator => {
                let room = if operator == Operator::PreMulSum { exact / 2 } else { exact };
                let contributors = u64::from(case.ranks).min(room);
                (contributors as u32, room / contributors)
            }
        };
        Self { case, seed: scramble(seed), contributors, magnitude }
    }

    #[inline]
    fn random(&self, rank: u32, index: usize) -> u64 {
        scramble(self.seed.wrapping_add(u64::from(rank) << 44).wrapping_add(index as u64))
    }

    /// Never 0 from a contributor, so that a dropped contribution shows.
    #[inline]
    pub fn integer(&self, rank: u32, index: usize) -> i64 {
        let Case { ranks, operator, data_type, .. } = *self.case;
        if self.contributors < ranks
            && (rank + below(ranks.into(), self.random(ranks, index)) as u32) % ranks >= self.contributors
        {
            return i64::from(operator == Operator::Product);
        }
        let word = self.random(rank, index);
        let value = 1 + below(self.magnitude, word) as i64;
        let is_signed = !matches!(data_type, DataType::U8 | DataType::U32 | DataType::U64);
        if is_signed && word >> 63 == 1 { -value } else { value }
    }

    /// The bits of element `index` of the input of `rank`.
    #[inline]
    pub fn input(&self, rank: u32, index: usize) -> u64 {
        match self.case.collective.reduces() {
            true => encode(self.case.data_type, self.integer(rank, index) as f64),
            false => self.random(rank, index),
        }
    }

    /// The bits of element `index` of the reduction of all inputs.
    #[inline]
    pub fn reduced(&self, index: usize) -> u64 {
        let Case { ranks, operator, data_type, .. } = *self.case;
        let values = (0..ranks).map(|rank| self.integer(rank, index));
        let result = match operator {
            Operator::Product => values.product::<i64>() as f64,
            Operator::Min => values.min().unwrap_or(0) as f64,
            Operator::Max => values.max().unwrap_or(0) as f64,
            Operator::Average => values.sum::<i64>() as f64 / f64::from(ranks),
            Operator::PreMulSum => {
                values.zip(0..).map(|(value, rank)| value * factor(rank)).sum::<i64>() as f64
            }
            _ => values.sum::<i64>() as f64,
        };
        encode(data_type, result)
    }
}
