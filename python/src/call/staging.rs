//! Passes arrays in host memory through an accelerator's.

use std::ops::Range;

use weftline::hal::memory::{Mapping, Memory};
use weftline::{Address, Bytes, Error, Result};

use super::Request;
use crate::array::{Access, Array, Producer};
use crate::courier::lock;
use crate::member::Member;

/// The most device memory that a communicator keeps between calls, since allocating takes longer than a short call.
const MOST_SPARE: usize = 64 << 20;
const SMALLEST: usize = 64 << 10;
/// A copy starts as far past a multiple of this as its original does, so each array in it is aligned as on the host.
const ALIGNMENT: u64 = 16;

/// The device's copies of the host arrays of some calls.
///
/// Arrays that overlap share one copy, so that they overlap on the device too. The calls of a group may each write some
/// blocks of one array, and separate copies would undo each other's results.
pub struct Staging<'a> {
    arrays: Vec<(&'a Member, &'a Array)>,
    copies: Vec<DeviceCopy<'a>>,
}

struct DeviceCopy<'a> {
    member: &'a Member,
    original: Range<u64>,
    memory: Box<dyn Mapping>,
}

fn extent(array: &Array) -> Range<u64> {
    array.view.address.0..array.view.address.0 + array.size() as u64
}

fn device_of(member: &Member) -> [u8; 16] {
    member.communicator.device().info().uuid
}

fn memory_of(member: &Member) -> &dyn Memory {
    member.communicator.device().memory()
}

fn is_staged(member: &Member, array: &Array) -> bool {
    !member.is_on_host() && array.producer == Producer::Host && array.view.len != 0
}

impl<'a> Staging<'a> {
    /// Outputs are copied too, because a call may write only parts of them.
    pub fn new(requests: &'a [Request]) -> Result<Self> {
        let calls = requests.iter().map(|request| &request.call);
        let all = calls.flat_map(|call| call.arrays.iter().flatten().map(|array| (&*call.member, array)));
        let mut arrays = Vec::from_iter(all.clone().filter(|&(member, array)| is_staged(member, array)));
        arrays.sort_by_key(|&(member, array)| (device_of(member), array.view.address));

        let mut originals = Vec::<(&Member, Range<u64>)>::new();
        for &(member, array) in &arrays {
            let own = extent(array);
            let clashes = |(other, theirs): (&Member, &Array)| {
                let range = extent(theirs);
                theirs.producer == Producer::Host
                    && range.start.max(own.start) < range.end.min(own.end)
                    && device_of(other) != device_of(member)
            };
            if array.access == Access::Write && all.clone().any(clashes) {
                return Err(Error::invalid(format!(
                    "`{}` overlaps a host array of a call on another device",
                    array.name
                )));
            }
            match originals.last_mut() {
                Some((owner, last)) if device_of(owner) == device_of(member) && own.start < last.end => {
                    last.end = last.end.max(own.end)
                }
                _ => originals.push((member, own)),
            }
        }
        let copies = originals.into_iter().map(|(member, original)| DeviceCopy::new(member, original));
        Ok(Self { arrays, copies: copies.collect::<Result<_>>()? })
    }

    /// Where the device of `member` finds an array of these calls.
    pub fn address(&self, member: &Member, array: &Array) -> Address {
        let start = array.view.address;
        if !is_staged(member, array) {
            return start;
        }
        let after = self.copies.partition_point(|copy| {
            (device_of(copy.member), copy.original.start) <= (device_of(member), start.0)
        });
        self.copies[after - 1].address(start.0)
    }

    /// Copies the results back. The calls must have ended.
    pub fn finish(self) -> Result<()> {
        for &(member, array) in self.arrays.iter().filter(|(_, array)| array.access == Access::Write) {
            // SAFETY: the array was found writable, and its copy is as long.
            unsafe {
                let target = std::slice::from_raw_parts_mut(array.view.address.pointer(), array.size());
                memory_of(member).read(self.address(member, array), target)?;
            }
        }
        for DeviceCopy { member, memory, .. } in self.copies {
            let mut spare = lock(&member.spare);
            if spare.iter().chain([&memory]).map(|each| each.size().0).sum::<usize>() <= MOST_SPARE {
                spare.push(memory);
                spare.sort_by_key(|each| each.size());
            }
        }
        Ok(())
    }
}

impl<'a> DeviceCopy<'a> {
    fn new(member: &'a Member, original: Range<u64>) -> Result<Self> {
        let size = (original.end - original.start) as usize;
        let needed = size + (original.start % ALIGNMENT) as usize;
        // Few different sizes are kept, so that arrays which grow do not fill the spare room with what is too small.
        let wanted = if needed <= MOST_SPARE { needed.next_power_of_two().max(SMALLEST) } else { needed };
        let spare = lock(&member.spare).extract_if(.., |spare| spare.size().0 >= needed).next();
        let memory = spare.map_or_else(|| memory_of(member).allocate(Bytes(wanted)), Ok)?;
        let (start, copy) = (Address(original.start), Self { member, original, memory });
        // SAFETY: borrowed host arrays cover the original, and the copy has room for it.
        unsafe {
            memory_of(member).write(copy.address(start.0), std::slice::from_raw_parts(start.pointer(), size))
        }?;
        Ok(copy)
    }

    fn address(&self, on_host: u64) -> Address {
        Address(self.memory.address().0 + self.original.start % ALIGNMENT + (on_host - self.original.start))
    }
}
