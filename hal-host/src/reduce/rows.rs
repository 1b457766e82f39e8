//! Rows of `f32`, `f16` or `bf16` in memory, and the arithmetic that spans a row.
//!
//! Callers hold a [`DefaultEnvironment`](super::DefaultEnvironment). The loops are plain, for the compiler to vectorise.

use weftline_hal_core::exec::operands::LEAST_PEAK;
use weftline_hal_core::{Address, DataType};

use super::format::{Bf16, E4M3, Format, Native, SoftF16};

/// Reads `values.len()` elements.
///
/// # Safety
/// They must be readable, and aligned.
pub(crate) unsafe fn read(data_type: DataType, row: Address, values: &mut [f32]) {
    unsafe fn read_as<F: Format<Wide = f32>>(row: *const F::Stored, values: &mut [f32]) {
        // A peer that has failed may be rewriting the row, so no reference covers it.
        for (index, value) in values.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            [*value] = F::widen([unsafe { row.add(index).read() }]);
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match data_type {
            DataType::F16 => read_as::<SoftF16>(row.pointer(), values),
            DataType::Bf16 => read_as::<Bf16>(row.pointer(), values),
            _ => read_as::<Native<f32>>(row.pointer(), values),
        }
    }
}

/// Rounds and writes `values`, which may also become `f8e4m3`.
///
/// # Safety
/// That many elements must be writable, and aligned.
pub(crate) unsafe fn write(data_type: DataType, row: Address, values: impl Iterator<Item = f32>) {
    unsafe fn write_as<F: Format<Wide = f32>>(row: *mut F::Stored, values: impl Iterator<Item = f32>) {
        // SAFETY: the caller's promise.
        values.enumerate().for_each(|(index, value)| unsafe { row.add(index).write(F::narrow([value])[0]) });
    }
    // SAFETY: the caller's promise.
    unsafe {
        match data_type {
            DataType::F16 => write_as::<SoftF16>(row.pointer(), values),
            DataType::Bf16 => write_as::<Bf16>(row.pointer(), values),
            DataType::F8E4M3 => write_as::<E4M3>(row.pointer(), values),
            _ => write_as::<Native<f32>>(row.pointer(), values),
        }
    }
}

/// The sum of the squares, as a balanced tree of neighbours. `room` is as long as `values`.
pub(crate) fn sum_of_squares(values: &[f32], room: &mut [f32]) -> f32 {
    fn halve(from: &[f32], to: &mut [f32], leaf: impl Fn(f32) -> f32) {
        let (pairs, odd) = from.as_chunks();
        to.iter_mut().zip(pairs).for_each(|(sum, &[left, right])| *sum = leaf(left) + leaf(right));
        odd.iter().for_each(|&last| to[pairs.len()] = leaf(last));
    }
    let mut length = values.len().div_ceil(2);
    let (mut from, mut to) = room.split_at_mut(length);
    halve(values, from, |value| value * value);
    while length > 1 {
        halve(&from[..length], to, |sum| sum);
        (from, to, length) = (to, from, length.div_ceil(2));
    }
    from[0]
}

/// The greatest magnitude, or NaN if there is one.
pub(crate) fn peak(values: impl Iterator<Item = f32>) -> f32 {
    // Without their signs, floats compare as their bits do, and NaN is above all.
    f32::from_bits(values.fold(0, |peak, value| peak.max(value.abs().to_bits())))
}

/// The scale with which values of up to `peak` fill the range of `f8e4m3`.
pub(crate) fn scale_for(peak: f32) -> f32 {
    (if peak < LEAST_PEAK { LEAST_PEAK } else { peak }) / 448.0
}

/// `N` rows of `width` in `floats`, which grows as needed.
pub(crate) fn room<const N: usize>(floats: &mut Vec<f32>, width: usize) -> [&mut [f32]; N] {
    floats.resize(floats.len().max(N * width), 0.0);
    let mut rows = floats.chunks_exact_mut(width);
    std::array::from_fn(|_| rows.next().expect("there is room for that many"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn squares_are_added_as_a_tree_over_the_padded_row() {
        fn tree(squares: &[f32]) -> f32 {
            let (left, right) = squares.split_at(squares.len() / 2);
            if left.is_empty() { right[0] } else { tree(left) + tree(right) }
        }
        for width in [1, 2, 3, 7, 8, 1001] {
            let values = Vec::from_iter((0..width).map(|index| (index as f32 * 0.37).sin() * 9.0));
            let mut squares = Vec::from_iter(values.iter().map(|value| value * value));
            squares.resize(usize::next_power_of_two(width), 0.0);
            assert_eq!(sum_of_squares(&values, &mut vec![0.0; width]), tree(&squares), "{width}");
        }
    }
}
