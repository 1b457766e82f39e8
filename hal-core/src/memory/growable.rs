//! A buffer that grows and shrinks in place.

use super::vmm::Joined;
use super::{Access, Grants, Mapping, Reservation, Vmm};
use crate::{Address, Bytes, Capability, DeviceInfo, Error, Result};

/// Memory at the start of a reservation. Its address and contents stay as it grows, and what is added
/// gets the access rights that the rest has: reading and writing for its own device, at first.
pub struct Growable<'a> {
    vmm: &'a dyn Vmm,
    reservation: Box<dyn Reservation>,
    mapped: Joined,
    access: Access,
    granted: Vec<(DeviceInfo, Access)>,
}

impl<'a> Growable<'a> {
    /// An empty buffer that can grow to `capacity`, which costs only addresses.
    pub fn new(vmm: &'a dyn Vmm, capacity: Bytes) -> Result<Self> {
        let reservation = vmm.reserve(capacity)?;
        let mapped = Joined { address: reservation.address(), size: Bytes(0), mappings: Vec::new() };
        Ok(Self { vmm, reservation, mapped, access: Access::ReadWrite, granted: Vec::new() })
    }

    /// The most that the buffer can hold.
    pub fn capacity(&self) -> Bytes {
        self.reservation.size()
    }

    /// Makes the buffer at least `size` long. The new bytes are unspecified. An error changes nothing.
    pub fn grow(&mut self, size: Bytes) -> Result<()> {
        if size > self.capacity() {
            return Err(Error::invalid(format!(
                "a buffer with room for {} cannot grow to {size}",
                self.capacity()
            )));
        }
        let end = self.mapped.size;
        if size > end {
            let mut mapping = self.reservation.map(end, &*self.vmm.create(Bytes(size.0 - end.0))?)?;
            mapping.set_access(self.access)?;
            self.granted.iter().try_for_each(|(device, access)| mapping.grants()?.grant(device, *access))?;
            self.mapped.size.0 += mapping.size().0;
            self.mapped.mappings.push(mapping);
        }
        Ok(())
    }

    /// Undoes the last growths, as far as `size` bytes remain. No work may be using what goes.
    pub fn shrink(&mut self, size: Bytes) {
        let Joined { size: end, mappings, .. } = &mut self.mapped;
        while let Some(last) = mappings.pop_if(|last| end.0 - last.size().0 >= size.0) {
            end.0 -= last.size().0;
        }
    }
}

// SAFETY: the mappings lie side by side from the reservation's start, and only `grow` and `shrink` change
// them.
unsafe impl Mapping for Growable<'_> {
    fn address(&self) -> Address {
        self.mapped.address
    }

    fn size(&self) -> Bytes {
        self.mapped.size
    }

    fn set_access(&mut self, access: Access) -> Result<()> {
        self.mapped.set_access(access).map(|()| self.access = access)
    }

    fn grants(&mut self) -> Capability<&mut dyn Grants> {
        self.mapped.grants()?;
        Ok(self)
    }
}

impl Grants for Growable<'_> {
    fn grant(&mut self, device: &DeviceInfo, access: Access) -> Result<()> {
        self.mapped.grant(device, access)?;
        self.granted.retain(|(other, _)| other.uuid != device.uuid);
        self.granted.push((device.clone(), access));
        Ok(())
    }
}
