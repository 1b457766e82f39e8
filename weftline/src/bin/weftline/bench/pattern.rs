//! Random rows that cost only a copy. The experts of a rank can get gigabytes, which are too many to draw one by one.

use std::ops::Range;

use weftline::F8E4M3;
use weftline_hal_core::exec::operands::SCALE_GROUP;

use super::data::{below, fraction};
use super::rows::{Float, peak, scale_for};

/// How many different rows there are. A row that is put in another's place has one chance in this many to pass.
const ROWS: usize = 4096;

/// One run of random elements. A *key* picks a row, which starts at one of the run's groups of [`SCALE_GROUP`].
pub struct Pattern<T> {
    width: usize,
    elements: Vec<T>,
    wide: Vec<f32>,
    quantised: Quantised,
    /// The same for the first elements of each group, as many as a row has after its last whole group.
    tails: Quantised,
}

#[derive(Default)]
struct Quantised {
    codes: Vec<F8E4M3>,
    scales: Vec<f32>,
}

impl Quantised {
    /// Quantises the first `length` elements of each group of `values`.
    fn new(values: &[f32], length: usize) -> Self {
        let mut all = Self::default();
        for group in values.chunks_exact(SCALE_GROUP).map(|group| &group[..length]) {
            let scale = scale_for(peak(group.iter().copied()));
            all.codes.extend(group.iter().map(|value| F8E4M3::from_f32(value * (1.0 / scale))));
            all.scales.push(scale);
        }
        all
    }
}

impl<T: Float> Pattern<T> {
    /// The rows have codes and scales only if `is_quantised`.
    pub fn new(width: usize, is_quantised: bool) -> Self {
        // No element is zero, as a wiped output is, and the groups differ in scale.
        let element = |index| {
            let value = fraction(1, index);
            T::narrow((value + 0.01_f32.copysign(value)) * (2.0 + fraction(2, index / SCALE_GROUP)))
        };
        let elements =
            Vec::from_iter((0..ROWS * SCALE_GROUP + width.next_multiple_of(SCALE_GROUP)).map(element));
        let wide = Vec::from_iter(elements.iter().map(|element| element.widen()));
        let source = if is_quantised { &wide[..] } else { &[] };
        let [quantised, tails] =
            [SCALE_GROUP, width % SCALE_GROUP].map(|length| Quantised::new(source, length));
        Self { width, elements, wide, quantised, tails }
    }

    fn span(&self, key: u64) -> Range<usize> {
        let start = below(ROWS as u64, key) as usize * SCALE_GROUP;
        start..start + self.width
    }

    pub fn row(&self, key: u64) -> &[T] {
        &self.elements[self.span(key)]
    }

    /// The row as `f32`.
    pub fn wide(&self, key: u64) -> &[f32] {
        &self.wide[self.span(key)]
    }

    /// Writes the row as a dispatch quantises it.
    pub fn codes(&self, key: u64, row: &mut [F8E4M3]) {
        let (start, tail) = (self.span(key).start, self.width % SCALE_GROUP);
        let (whole, rest) = row.split_at_mut(self.width - tail);
        whole.copy_from_slice(&self.quantised.codes[start..][..whole.len()]);
        rest.copy_from_slice(&self.tails.codes[(start + whole.len()) / SCALE_GROUP * tail..][..tail]);
    }

    /// Writes the scales of [`Self::codes`].
    pub fn scales(&self, key: u64, row: &mut [f32]) {
        let first = self.span(key).start / SCALE_GROUP;
        let (whole, rest) = row.split_at_mut(self.width / SCALE_GROUP);
        whole.copy_from_slice(&self.quantised.scales[first..][..whole.len()]);
        rest.copy_from_slice(&self.tails.scales[first + whole.len()..][..rest.len()]);
    }
}
