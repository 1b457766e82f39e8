//! The memory that an operation reads and writes.

use std::marker::PhantomData;

use weftline_hal_core::{Address, Bytes, Count, DataType, Element};

use crate::memory::Region;

/// One buffer of a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Side {
    pub address: Address,
    pub count: Count,
}

impl Side {
    pub fn new((address, len): (Address, usize)) -> Self {
        Self { address, count: Count(len) }
    }

    pub fn size(self, data_type: DataType) -> Bytes {
        self.count.bytes(data_type)
    }
}

/// The input and the output of an [`Operation`](super::Operation).
#[derive(Debug)]
pub struct Buffers<'a> {
    pub(super) data_type: DataType,
    pub(super) input: Side,
    pub(super) output: Side,
    /// Whether the input and the output are one buffer, which the operation divides between them.
    pub(super) is_one_buffer: bool,
    /// Whether a buffer is known to be memory that the CPU cannot dereference.
    pub(super) is_on_device: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Buffers<'a> {
    pub(super) const NONE: Self =
        Self::of(DataType::U8, Side { address: Address(0), count: Count(0) }, None, false);

    const fn of(data_type: DataType, input: Side, output: Option<Side>, is_on_device: bool) -> Self {
        let (output, is_one_buffer) = match output {
            Some(output) => (output, false),
            None => (input, true),
        };
        Self { data_type, input, output, is_one_buffer, is_on_device, borrow: PhantomData }
    }

    /// A second borrow of the same memory, for a caller that uses one at a time.
    pub(super) fn again(&self) -> Self {
        Self { ..*self }
    }

    /// Separate buffers.
    pub fn new<T: Element>(
        input: &'a (impl Region<Element = T> + ?Sized),
        output: &'a mut (impl Region<Element = T> + ?Sized),
    ) -> Self {
        let is_on_device = !input.is_host_memory() || !output.is_host_memory();
        Self::of(T::TYPE, Side::new(input.locate()), Some(Side::new(output.locate_mut())), is_on_device)
    }

    /// One buffer for both. Where one side of the operation holds a part from every rank, `data` is
    /// that side, and this rank's own part of it is the other.
    pub fn in_place<T: Element>(data: &'a mut (impl Region<Element = T> + ?Sized)) -> Self {
        Self::of(T::TYPE, Side::new(data.locate_mut()), None, !data.is_host_memory())
    }

    /// Only an input, for a rank that receives nothing.
    pub fn input<T: Element>(input: &'a (impl Region<Element = T> + ?Sized)) -> Self {
        Self::of(T::TYPE, Side::new(input.locate()), Some(Side::default()), !input.is_host_memory())
    }

    /// Only an output, for a rank that contributes nothing.
    pub fn output<T: Element>(output: &'a mut (impl Region<Element = T> + ?Sized)) -> Self {
        Self::of(T::TYPE, Side::default(), Some(Side::new(output.locate_mut())), !output.is_host_memory())
    }

    /// Buffers by address and length in elements. They may overlap only as [`Self::in_place`] would
    /// lay them out. A side that the rank does not use is ignored.
    ///
    /// # Safety
    /// Both must be memory that the rank's device can use, and nothing else may write the input or
    /// touch the output until the operation has ended.
    pub unsafe fn raw(data_type: DataType, input: (Address, usize), output: (Address, usize)) -> Self {
        Self::of(data_type, Side::new(input), Some(Side::new(output)), false)
    }
}
