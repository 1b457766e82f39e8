//! A [`Sheet`] in a rank's memory, and its fields as the regions of calls.

use weftline::hal::memory::Memory;
use weftline::{Address, Bytes, Element, RawRegion};

use super::{Player, Stage, World};
use crate::model::{Field, Found, Sheet};

/// Calls on its fields must end before its stage is dropped or loaded again.
#[derive(Clone)]
pub struct Placed<'a> {
    sheet: &'a Sheet,
    /// What calls are given. A test of bad arguments changes these.
    fields: Vec<Field>,
    base: Address,
    memory: &'a dyn Memory,
}

impl World {
    /// Memory on every rank for any one of `batches`. A batch is some calls, and a call has a sheet for each rank.
    pub fn stages_for<C: AsRef<[Sheet]>>(&self, batches: impl IntoIterator<Item: AsRef<[C]>>) -> Vec<Stage> {
        let footprint = |call: &C| call.as_ref().iter().map(|sheet| sheet.bytes.len()).max().unwrap();
        let size = batches.into_iter().map(|calls| calls.as_ref().iter().map(footprint).sum()).max().unwrap();
        self.each(|player| Stage::new(player, size))
    }
}

impl Player {
    /// Writes this rank's sheet of each call to its stage, one after the other.
    pub fn load<'a>(&'a self, stages: &'a [Stage], calls: &'a [impl AsRef<[Sheet]>]) -> Vec<Placed<'a>> {
        let (mut used, mut all) = (0, Vec::new());
        for sheet in calls.iter().map(|call| &call.as_ref()[self.number()]) {
            let base = stages[self.index].address(sheet.placement.storage, used..used + sheet.bytes.len());
            let placed = Placed { sheet, fields: sheet.fields.clone(), base, memory: self.device().memory() };
            placed.write(0, &sheet.bytes);
            all.push(placed);
            used += sheet.bytes.len();
        }
        all
    }

    /// Like [`Self::load`], for one call.
    pub fn load_one<'a>(&'a self, stages: &'a [Stage], call: &'a impl AsRef<[Sheet]>) -> Placed<'a> {
        self.load(stages, std::slice::from_ref(call)).remove(0)
    }
}

impl<'a> Placed<'a> {
    /// The address of a field, and its number of elements.
    pub fn locate(&self, name: &str) -> (Address, usize) {
        let field = self.fields[self.position(name)];
        (self.base + Bytes(field.start), field.len)
    }

    /// A field, for a call that treats it as elements of `T`.
    pub fn region<T: Element>(&self, name: &str) -> RawRegion<T> {
        let (address, len) = self.locate(name);
        // SAFETY: the field is in the stage's memory, which no reference covers and which outlives the calls. Tests give
        // a call only regions of their fields' own types, unless the call must be refused.
        unsafe {
            if self.memory.is_host_memory() {
                RawRegion::on_host(address, len)
            } else {
                RawRegion::on_device(address, len)
            }
        }
    }

    /// With a field that calls take to have `len` elements. A longer one reaches into its guard.
    pub fn resized(&self, name: &str, len: usize) -> Self {
        let mut changed = self.clone();
        changed.fields[self.position(name)].len = len;
        changed
    }

    /// With a field that has `by` elements fewer.
    pub fn shortened(&self, name: &str, by: usize) -> Self {
        self.resized(name, self.locate(name).1 - by)
    }

    /// With a field that starts `offset` bytes into `other`.
    pub fn moved(&self, name: &str, other: &str, offset: usize) -> Self {
        let mut changed = self.clone();
        changed.fields[self.position(name)].start = self.sheet.field(other).start + offset;
        changed
    }

    /// Overwrites a field, as a program may once the call that borrows it has returned.
    pub fn scribble(&self, name: &str) {
        let bytes = self.sheet.field(name).bytes();
        self.write(bytes.start, &vec![0x3c; bytes.len()]);
    }

    /// Undoes [`Self::scribble`].
    pub fn restore(&self, name: &str) {
        let bytes = self.sheet.field(name).bytes();
        self.write(bytes.start, &self.sheet.bytes[bytes]);
    }

    pub fn read(&self) -> Found<'a> {
        let mut bytes = vec![0; self.sheet.bytes.len()];
        // SAFETY: the range is inside the stage's memory.
        unsafe { self.memory.read(self.base, &mut bytes) }.unwrap();
        Found::new(self.sheet, bytes)
    }

    /// Asserts that no byte has changed.
    pub fn check_untouched(&self) {
        self.read().finish();
    }

    fn position(&self, name: &str) -> usize {
        self.fields
            .iter()
            .position(|field| field.name == name)
            .unwrap_or_else(|| panic!("there is no {name}"))
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the stage's memory.
        unsafe { self.memory.write(self.base + Bytes(offset), bytes) }.unwrap();
    }
}
