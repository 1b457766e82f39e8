//! Compares every instruction set that this CPU has with the reference.

use super::environment::register;
use super::*;

/// One source's elements, and whether it is scaled.
type Column = (Vec<u64>, bool);

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Any bits, or a float near enough to others for their sum to round.
    fn element(&mut self, of: DataType) -> u64 {
        match self.next() % 4 {
            1.. if of.is_float() => reference::encode(of, f64::from(self.next() as i32) / f64::from(1 << 28)),
            _ => self.next() & ones(of),
        }
    }
}

fn ones(of: DataType) -> u64 {
    u64::MAX >> (64 - 8 * of.size().0)
}

/// Zeros, subnormals, extremes, infinities and NaNs, with their neighbours and both signs.
fn special_values(of: DataType) -> Vec<u64> {
    let mut values = vec![0, 1, 2, 3, ones(of) >> 1, ones(of) >> 2];
    if of.is_float() {
        let centres = [1.0, 0.5, 3.0, f64::INFINITY].map(|value| reference::encode(of, value));
        values.extend(centres.iter().flat_map(|bits| [bits - 1, *bits, bits + 1]));
    }
    values.iter().flat_map(|bits| [*bits, bits | (ones(of) ^ ones(of) >> 1)]).collect()
}

fn all_pairs(values: &[u64], scaled: bool) -> [Column; 2] {
    let left = values.iter().flat_map(|&value| std::iter::repeat_n(value, values.len()));
    [(left.collect(), scaled), (values.repeat(values.len()), false)]
}

fn fold_of(data_type: DataType, operator: Operator, scalar: u64) -> Fold {
    Fold { data_type, operator, divisor: (operator == Operator::Average).then_some(3), scalar }
}

fn every_case() -> impl Iterator<Item = (DataType, Operator)> {
    DataType::ALL.iter().flat_map(|&of| Operator::ALL.iter().map(move |&operator| (of, operator)))
}

fn check(fold: &Fold, columns: &[Column]) {
    check_in_modes(fold, columns, register::DEFAULT);
}

/// Writes to a fresh target and over the last source, between guard elements that also misalign them.
fn check_in_modes(fold: &Fold, columns: &[Column], modes: u64) {
    let (size, count) = (fold.data_type.size().0, columns[0].0.len());
    let row = |at: usize| Vec::from_iter(columns.iter().map(|(values, scaled)| (values[at], *scaled)));
    let guarded = |values: &[u64]| -> Vec<u8> {
        let all = [0x55].iter().chain(values).chain(&[0x55]);
        all.flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect()
    };
    let expected = guarded(&Vec::from_iter((0..count).map(|at| reference::fold(fold, &row(at)))));
    for set in InstructionSet::present() {
        let mut buffers: Vec<_> = columns.iter().map(|(values, _)| guarded(values)).collect();
        buffers.push(guarded(&vec![0xaa; count]));
        let starts: Vec<_> = buffers.iter_mut().map(|buffer| buffer[size..].as_mut_ptr()).collect();
        let sources =
            columns.iter().zip(&starts).map(|(&(_, scaled), &data)| Source { scaled, ..Source::plain(data) });
        let sources: Vec<_> = sources.collect();
        register::write(modes);
        // SAFETY: each buffer holds `count` elements from its start, and the CPU has the set.
        unsafe { fold_with(set, fold, &sources, &starts[columns.len() - 1..], Count(count)) };
        let modes_after = register::read() & register::MODES;
        register::write(register::DEFAULT);
        assert_eq!(modes_after, modes);
        for got in &buffers[columns.len() - 1..] {
            if let Some(at) = got.chunks(size).zip(expected.chunks(size)).position(|(a, b)| a != b) {
                let (got, expected) = (&got[at * size..][..size], &expected[at * size..][..size]);
                let inputs = (1..=count).contains(&at).then(|| row(at - 1));
                let (of, operator) = (fold.data_type, fold.operator);
                panic!("{} {of} {operator} of {inputs:x?}: {got:x?}, not {expected:x?}", set.name);
            }
        }
    }
}

#[test]
fn special_values_combine_as_documented() {
    for (of, operator) in every_case() {
        let values = special_values(of);
        let scaled = operator == Operator::PreMulSum;
        for &scalar in if scaled { &values[..] } else { &[0] } {
            check(&fold_of(of, operator, scalar), &all_pairs(&values, scaled));
        }
    }
}

#[test]
fn every_pair_of_8_bit_values_is_right() {
    let values = Vec::from_iter(0..256);
    for (of, operator) in every_case().filter(|(of, _)| of.size().0 == 1) {
        check(&fold_of(of, operator, 0x3b), &all_pairs(&values, operator == Operator::PreMulSum));
    }
}

#[test]
fn every_16_bit_value_converts_and_rounds() {
    for of in [DataType::F16, DataType::Bf16] {
        for factor in [1.0, 0.5, 1.5, 0.3, 1.01] {
            let fold = fold_of(of, Operator::PreMulSum, reference::encode(of, factor));
            check(&fold, &[(Vec::from_iter(0..1 << 16), true)]);
        }
    }
}

#[test]
fn every_tail_length_and_number_of_sources_is_right() {
    let mut random = Random(1);
    for (of, operator) in every_case() {
        for count in 0..=140 {
            let column = |_| {
                let scaled = operator == Operator::PreMulSum && random.next().is_multiple_of(2);
                ((0..count).map(|_| random.element(of)).collect(), scaled)
            };
            let columns: Vec<Column> = (0..[1, 2, 3, 4, 9][count % 5]).map(column).collect();
            check(&fold_of(of, operator, random.element(of)), &columns);
        }
    }
}

#[test]
fn a_divisor_need_not_fit_the_type() {
    for &of in DataType::ALL {
        for divisor in [1, 128, 255, 256, 4097, 1 << 31, u32::MAX] {
            let fold = Fold { divisor: Some(divisor), ..fold_of(of, Operator::Average, 0) };
            check(&fold, &all_pairs(&special_values(of), false));
        }
    }
}

#[test]
fn scaling_and_division_go_with_any_operator() {
    for (of, operator) in every_case() {
        let fold = Fold { divisor: Some(7), ..fold_of(of, operator, 0x3b3b_3b3b_3b3b_3b3b & ones(of)) };
        check(&fold, &all_pairs(&special_values(of), true));
    }
}

#[test]
fn a_lone_source_is_copied_bit_for_bit() {
    let mut random = Random(2);
    let values = (0..40_000).map(|_| random.next() & ones(DataType::F32)).collect();
    check(&fold_of(DataType::F32, Operator::Max, 0), &[(values, false)]);
}

#[test]
fn the_callers_flush_and_rounding_modes_are_ignored_and_kept() {
    let modes = if cfg!(target_arch = "x86_64") { 0xffc0 } else { 0b111 << 22 };
    for (of, operator) in every_case().filter(|(of, _)| of.is_float()) {
        check_in_modes(&fold_of(of, operator, 0), &all_pairs(&special_values(of), false), modes);
    }
}

#[test]
fn the_best_instruction_set_is_the_one_in_use() {
    assert_eq!(instruction_set(), InstructionSet::present().next().unwrap().name);
    let (mut value, ones) = ([1.5f32, -2.0], [1.0f32; 2]);
    let target = value.as_mut_ptr().cast::<u8>();
    let sources = [target.cast_const(), ones.as_ptr().cast()].map(Source::plain);
    // SAFETY: both arrays hold two elements.
    unsafe { fold(&fold_of(DataType::F32, Operator::Sum, 0), &sources, &[target], Count(2)) };
    assert_eq!(value, [2.5, -1.0]);
}
