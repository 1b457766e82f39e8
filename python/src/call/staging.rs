//! Passes an array in host memory through an accelerator's.

use weftline::hal::memory::Mapping;
use weftline::{Address, Bytes, Result};

use crate::array::{Access, Array};
use crate::courier::lock;
use crate::member::Member;

/// The most device memory that a communicator keeps between calls, since allocating takes longer than a short call.
const MOST_SPARE: usize = 64 << 20;
const SMALLEST: usize = 64 << 10;

/// An array's copy on the device.
pub struct Staged<'a> {
    member: &'a Member,
    array: &'a Array,
    copy: Box<dyn Mapping>,
}

impl<'a> Staged<'a> {
    /// Outputs are copied too, because a call may write only parts of them. The array must not be empty.
    pub fn new(member: &'a Member, array: &'a Array) -> Result<Self> {
        let (memory, size) = (member.communicator.device().memory(), array.size());
        let wanted = Bytes(if size <= MOST_SPARE { size.next_power_of_two().max(SMALLEST) } else { size });
        let spare = lock(&member.spare).extract_if(.., |spare| spare.size() >= wanted).next();
        let copy = spare.map_or_else(|| memory.allocate(wanted), Ok)?;
        // SAFETY: the array has `size` bytes in host memory, and the copy has room for them.
        unsafe {
            memory.write(copy.address(), std::slice::from_raw_parts(array.view.address.pointer(), size))
        }?;
        Ok(Self { member, array, copy })
    }

    pub fn address(&self) -> Address {
        self.copy.address()
    }

    /// Copies a result back. The call must have ended.
    pub fn finish(self) -> Result<()> {
        let Self { member, array, copy } = self;
        if array.access == Access::Write {
            // SAFETY: as in `new`, and the array was found writable.
            unsafe {
                let target = std::slice::from_raw_parts_mut(array.view.address.pointer(), array.size());
                member.communicator.device().memory().read(copy.address(), target)?;
            }
        }
        let mut spare = lock(&member.spare);
        if spare.iter().chain([&copy]).map(|each| each.size().0).sum::<usize>() <= MOST_SPARE {
            spare.push(copy);
            spare.sort_by_key(|each| each.size());
        }
        Ok(())
    }
}
