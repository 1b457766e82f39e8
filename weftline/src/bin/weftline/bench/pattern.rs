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
    codes: Vec<F8E4M3>,
    scales: Vec<f32>,
}

impl<T: Float> Pattern<T> {
    /// The rows have codes and scales only if `is_quantised`.
    pub fn new(width: usize, is_quantised: bool) -> Self {
        // No element is zero, as a wiped output is, and the groups differ in scale.
        let element = |index| {
            let value = fraction(1, index);
            T::narrow((value + 0.01_f32.copysign(value)) * (2.0 + fraction(2, index / SCALE_GROUP)))
        };
        let elements = Vec::from_iter((0..ROWS * SCALE_GROUP + width).map(element));
        let wide = Vec::from_iter(elements.iter().map(|element| element.widen()));
        let (mut codes, mut scales) = (Vec::new(), Vec::new());
        for group in wide.chunks(SCALE_GROUP).filter(|_| is_quantised) {
            let scale = scale_for(peak(group.iter().copied()));
            codes.extend(group.iter().map(|value| F8E4M3::from_f32(value * (1.0 / scale))));
            scales.push(scale);
        }
        Self { width, elements, wide, codes, scales }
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

    /// The row as a dispatch quantises it.
    pub fn codes(&self, key: u64) -> &[F8E4M3] {
        &self.codes[self.span(key)]
    }

    /// The scales of [`Self::codes`].
    pub fn scales(&self, key: u64) -> &[f32] {
        let Range { start, end } = self.span(key);
        &self.scales[start / SCALE_GROUP..end / SCALE_GROUP]
    }
}
