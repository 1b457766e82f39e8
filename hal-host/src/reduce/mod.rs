//! The CPU's arithmetic, with the bits that [`Operator`] documents.
//!
//! There is one [kernel], written over short arrays that the compiler keeps in vector registers. It is
//! compiled once for each [instruction set](isa), and the best that the CPU has is chosen at run time.

mod environment;
mod format;
mod isa;
mod kernel;
mod number;
#[cfg(test)]
mod reference;
pub(crate) mod rows;
#[cfg(test)]
mod tests;

use weftline_hal_core::{Count, DataType, Operator};

pub(crate) use self::environment::DefaultEnvironment;
use self::isa::InstructionSet;

/// What to compute.
#[derive(Clone, Copy)]
pub(crate) struct Fold {
    pub data_type: DataType,
    pub operator: Operator,
    /// The number of ranks, only in a transfer that gives their mean.
    pub divisor: Option<u32>,
    /// The bits of the element by which scaled sources are multiplied.
    pub scalar: u64,
}

impl Fold {
    /// Whether the result is the bits of the one source.
    #[inline]
    pub fn copies(&self, sources: &[Source]) -> bool {
        matches!((sources, self.divisor), ([Source { scaled: false, .. }], None))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub data: *const u8,
    /// Whether each element is multiplied by the scalar, and rounded, before it is folded.
    pub scaled: bool,
    /// How many times each element counts. It is 1 unless the fold divides.
    pub weight: u32,
}

impl Source {
    /// Elements that are folded as they are.
    #[inline]
    pub const fn plain(data: *const u8) -> Self {
        Self { data, scaled: false, weight: 1 }
    }
}

/// The vector instructions that reductions use on this CPU: "avx512", "avx2", "neon" or "scalar".
pub fn instruction_set() -> &'static str {
    InstructionSet::best().name
}

/// Folds `count` elements of the sources from the left, and writes the result to every target.
///
/// # Safety
/// There must be a source. Every source must be readable and every target writable for `count` elements,
/// and no other thread may write to them. A target may equal a source, but not overlap one otherwise.
#[inline]
pub(crate) unsafe fn fold(fold: &Fold, sources: &[Source], targets: &[*mut u8], count: Count) {
    // SAFETY: the caller's promises, and the CPU has its best instruction set.
    unsafe { fold_with(InstructionSet::best(), fold, sources, targets, count) }
}

/// # Safety
/// As for [`fold`], and the CPU must have `set`.
#[inline]
unsafe fn fold_with(
    set: &InstructionSet,
    fold: &Fold,
    sources: &[Source],
    targets: &[*mut u8],
    count: Count,
) {
    if fold.copies(sources) {
        // SAFETY: the caller's promises.
        return unsafe { copy(sources[0].data, targets, count.bytes(fold.data_type).0) };
    }
    let _environment = fold.data_type.is_float().then(DefaultEnvironment::enter);
    // SAFETY: the caller's promises.
    unsafe { (set.fold)(fold, sources, targets, count.0) }
}

/// # Safety
/// As for [`fold`].
unsafe fn copy(source: *const u8, targets: &[*mut u8], size: usize) {
    /// Small enough to stay in cache from one target to the next.
    const PIECE: usize = 64 << 10;
    let piece = if targets.len() > 1 { PIECE } else { size };
    let mut at = 0;
    while at < size {
        let length = piece.min(size - at);
        for &target in targets.iter().filter(|target| target.cast_const() != source) {
            // SAFETY: the range is inside both, and a target that is not the source does not overlap it.
            unsafe { source.add(at).copy_to_nonoverlapping(target.add(at), length) };
        }
        at += length;
    }
}
