//! Buffers of rows for the operations of inference, which are filled and checked a row at a time.

use std::marker::PhantomData;

use weftline::{Bytes, Element, Error, RawRegion, Result, bf16, f16};

use super::timer::Timer;
use crate::storage::{BATCH, Storage};

/// An element type that the operations of inference take.
pub trait Float: Element {
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

macro_rules! floats {
    ($($kind:ty: $narrow:expr),*) => {$(
        impl Float for $kind {
            #[inline]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }

            #[inline]
            fn widen(self) -> f32 {
                self.into()
            }
        }
    )*};
}
floats!(f32: f32::from, f16: f16::from_f32, bf16: bf16::from_f32);

/// The rows that a call writes: of the input's type, or of `f8e4m3` with scales.
pub enum Output<P, C, S> {
    Plain(P),
    Quantised { codes: C, scales: S },
}

/// Room on the device for rows of one width, in a buffer of the kind that `-R` asks for.
pub struct Rows<'a, T> {
    storage: Storage<'a>,
    capacity: usize,
    width: usize,
    element: PhantomData<T>,
}

impl<'a, T: Element> Rows<'a, T> {
    pub fn new(timer: &Timer<'a>, capacity: usize, width: usize) -> Result<Self> {
        let size = capacity.checked_mul(width * size_of::<T>());
        let size =
            size.ok_or_else(|| Error::invalid(format!("{capacity} rows of {width} do not fit in memory")))?;
        let storage = Storage::new(timer.communicator, Bytes(size), timer.arguments.local_register)?;
        Ok(Self { storage, capacity, width, element: PhantomData })
    }

    /// The first `rows` rows, for a call.
    ///
    /// # Safety
    /// The call must end before `self` is dropped or used in any other way.
    pub unsafe fn region(&self, rows: usize) -> RawRegion<T> {
        assert!(rows <= self.capacity);
        let (address, len) = (self.storage.address, rows * self.width);
        // SAFETY: the elements are in the storage, and the caller's promise covers the rest.
        unsafe {
            match self.storage.memory().is_host_memory() {
                true => RawRegion::on_host(address, len),
                false => RawRegion::on_device(address, len),
            }
        }
    }

    /// Zeroes the first `rows` rows.
    pub fn clear(&mut self, rows: usize) -> Result<()> {
        assert!(rows <= self.capacity);
        if rows == 0 {
            return Ok(());
        }
        // SAFETY: the rows are in the storage, which no call is using.
        unsafe { self.storage.memory().zero(self.storage.address, Bytes(rows * self.width * size_of::<T>())) }
    }

    /// Writes the first `rows` rows. `make` fills in the row of a given number.
    pub fn fill(&mut self, rows: usize, make: impl FnMut(usize, &mut [T])) -> Result<()> {
        self.in_batches(rows, make, |offset, batch| {
            // SAFETY: the batch is in the storage, which no call is using.
            unsafe { self.storage.memory().write(self.storage.address + offset, batch) }
        })
    }

    /// How many elements differ in their bits from what [`Self::fill`] would write.
    pub fn count_wrong(&self, rows: usize, make: impl FnMut(usize, &mut [T])) -> Result<u64> {
        let (mut found, mut wrong) = (Vec::new(), 0);
        self.in_batches(rows, make, |offset, batch| {
            // SAFETY: the batch is in the storage, which no call is using.
            wrong += unsafe { self.storage.count_unlike(offset, batch, size_of::<T>(), &mut found) }?;
            Ok(())
        })?;
        Ok(wrong)
    }

    /// Makes the rows, and gives `take` each batch of them with its offset in the storage.
    fn in_batches(
        &self,
        rows: usize,
        mut make: impl FnMut(usize, &mut [T]),
        mut take: impl FnMut(Bytes, &[u8]) -> Result<()>,
    ) -> Result<()> {
        assert!(rows <= self.capacity);
        let row_size = self.width * size_of::<T>();
        let (step, mut batch) = (BATCH.div_ceil(row_size), Vec::new());
        (0..rows).step_by(step).try_for_each(|first| {
            batch.resize(step.min(rows - first) * self.width, T::zeroed());
            batch.chunks_exact_mut(self.width).zip(first..).for_each(|(row, number)| make(number, row));
            take(Bytes(first * row_size), bytemuck::cast_slice(&batch))
        })
    }
}

/// The scale with which values of up to `peak` fill the range of `f8e4m3`.
pub fn scale_for(peak: f32) -> f32 {
    peak.max(weftline_hal_core::exec::operands::LEAST_PEAK) / 448.0
}

/// The greatest magnitude.
pub fn peak(values: impl Iterator<Item = f32>) -> f32 {
    values.map(f32::abs).fold(0.0, f32::max)
}
