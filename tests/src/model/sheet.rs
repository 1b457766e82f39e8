//! One rank's memory for a call with many buffers: named fields, with guard bytes around each.

use std::ops::Range;

use fastrand::Rng;
use weftline::DataType;

use super::Storage;
use super::number::Float;

/// What guards hold, and outputs before their call.
const BLANK: u8 = 0xa5;
/// The least size of a guard, and the alignment of a field that has no skew.
const GUARD: usize = 256;

/// The greatest relative error of one rounding to `f32`.
pub const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;

/// Where a rank puts its buffers.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub storage: Storage,
    /// An octal digit for each field, lowest first: how many elements it lies past an aligned address.
    pub skews: u32,
}

impl Placement {
    /// A placement for each of `size` ranks. Backends have special ways for aligned buffers, so often all are, or all
    /// but one buffer of one rank.
    pub fn draw(rng: &mut Rng, size: usize) -> Vec<Self> {
        let storages = [Storage::Ordinary, Storage::Registered, Storage::Window];
        let (common, sort) = (storages.get(rng.usize(..4)).copied(), rng.u8(..4));
        let placement = |_| Self {
            storage: common.unwrap_or(storages[rng.usize(..3)]),
            skews: if sort == 0 { rng.u32(..) } else { 0 },
        };
        let mut placements: Vec<Self> = (0..size).map(placement).collect();
        if sort == 1 {
            placements[rng.usize(..size)].skews = 1 << (3 * rng.u32(..8));
        }
        placements
    }

    pub fn aligned(storage: Storage, size: usize) -> Vec<Self> {
        vec![Self { storage, skews: 0 }; size]
    }
}

/// One buffer in a sheet.
#[derive(Clone, Copy)]
pub struct Field {
    pub name: &'static str,
    pub data_type: DataType,
    /// The offset in bytes.
    pub start: usize,
    /// The number of elements.
    pub len: usize,
}

impl Field {
    pub fn bytes(&self) -> Range<usize> {
        self.start..self.start + self.len * self.data_type.size().0
    }
}

/// The memory before the call.
pub struct Sheet {
    pub bytes: Vec<u8>,
    pub fields: Vec<Field>,
    pub placement: Placement,
    /// Says in a failed test's message what the call was.
    title: String,
}

impl Sheet {
    pub fn new(title: String, placement: Placement) -> Self {
        Self { bytes: vec![BLANK; GUARD], fields: Vec::new(), placement, title }
    }

    pub fn add_output(&mut self, name: &'static str, data_type: DataType, len: usize) {
        let skew = self.placement.skews.unbounded_shr(3 * self.fields.len() as u32) as usize % 8;
        let field = Field { name, data_type, start: self.bytes.len() + skew * data_type.size().0, len };
        self.bytes.resize((field.bytes().end + GUARD).next_multiple_of(GUARD), BLANK);
        self.fields.push(field);
    }

    pub fn add_input(&mut self, name: &'static str, data_type: DataType, content: &[u8]) {
        self.add_output(name, data_type, content.len() / data_type.size().0);
        let bytes = self.field(name).bytes();
        self.bytes[bytes].copy_from_slice(content);
    }

    pub fn field(&self, name: &str) -> Field {
        *self.fields.iter().find(|field| field.name == name).unwrap_or_else(|| panic!("there is no {name}"))
    }
}

/// Appends the element with these bits.
pub fn push_bits(bytes: &mut Vec<u8>, data_type: DataType, bits: u64) {
    let end = bytes.len() + data_type.size().0;
    bytes.extend_from_slice(&bits.to_le_bytes());
    bytes.truncate(end);
}

/// The nearest elements of a floating-point type.
pub fn encode(data_type: DataType, values: &[f64]) -> Vec<u8> {
    let (float, mut bytes) = (Float::of(data_type).unwrap(), Vec::new());
    values.iter().for_each(|&value| push_bits(&mut bytes, data_type, float.encode(value)));
    bytes
}

fn decode(float: Float, element: &[u8]) -> f64 {
    float.decode(element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
}

/// The memory after the call. Each check accounts for some of it, and [`Self::finish`] for the rest.
#[must_use]
pub struct Found<'a> {
    sheet: &'a Sheet,
    /// What has been accounted for is set back to the sheet's bytes.
    bytes: Vec<u8>,
}

impl PartialEq for Found<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl<'a> Found<'a> {
    pub fn new(sheet: &'a Sheet, bytes: Vec<u8>) -> Self {
        Self { sheet, bytes }
    }

    /// A field that no check has accounted for yet.
    pub fn bytes(&self, name: &str) -> &[u8] {
        &self.bytes[self.sheet.field(name).bytes()]
    }

    /// Like [`Self::bytes`], as numbers.
    pub fn values(&self, name: &str) -> Vec<f64> {
        let data_type = self.sheet.field(name).data_type;
        let float = Float::of(data_type).unwrap();
        self.bytes(name).chunks(data_type.size().0).map(|element| decode(float, element)).collect()
    }

    /// Asserts that the field holds `expected` from element `first` on.
    pub fn expect(&mut self, name: &str, first: usize, expected: &[u8]) {
        let field = self.sheet.field(name);
        let size = field.data_type.size().0;
        let found = &self.bytes(name)[first * size..][..expected.len()];
        if found != expected {
            let pairs = (first..).zip(found.chunks(size).zip(expected.chunks(size)));
            let mut wrong = pairs.filter(|(_, (found, expected))| found != expected);
            let (index, (found, expected)) = wrong.next().unwrap();
            let others = wrong.count();
            self.fail(
                field,
                index,
                format!("{found:02x?}, not {expected:02x?}, and {others} more are wrong"),
            );
        }
        self.account(field.start + first * size, expected.len());
    }

    /// Takes an exact value and a greatest error for each element from `first` on. Asserts that the element is what
    /// some number that close rounds to, so the element type's own rounding needs no tolerance.
    pub fn expect_near(&mut self, name: &str, first: usize, expected: impl Iterator<Item = (f64, f64)>) {
        let field = self.sheet.field(name);
        let (float, size) = (Float::of(field.data_type).unwrap(), field.data_type.size().0);
        let (bytes, mut count) = (&self.bytes(name)[first * size..], 0);
        for (exact, error) in expected {
            let found = decode(float, &bytes[count * size..][..size]);
            let (least, most) = (float.round(exact - error), float.round(exact + error));
            if !((least..=most).contains(&found) || (exact.is_nan() && found.is_nan())) {
                self.fail(field, first + count, format!("{found:e}, not from {least:e} to {most:e}"));
            }
            count += 1;
        }
        self.account(field.start + first * size, count * size);
    }

    pub fn is_poisoned(&self, name: &str) -> bool {
        self.bytes(name).iter().all(|&byte| byte == 0xff)
    }

    /// Asserts that every bit of these fields is set.
    pub fn expect_poisoned(&mut self, names: &[&str]) {
        names.iter().for_each(|name| self.expect(name, 0, &vec![0xff; self.bytes(name).len()]));
    }

    /// Asserts that no other byte has changed.
    pub fn finish(self) {
        let (found, before) = (&self.bytes, &self.sheet.bytes);
        if found == before {
            return;
        }
        let first = (0..found.len()).find(|&at| found[at] != before[at]).unwrap();
        let field = self.sheet.fields.iter().rfind(|field| field.start <= first + GUARD / 2);
        let field = *field.unwrap_or(&self.sheet.fields[0]);
        let index = (first as isize - field.start as isize).div_euclid(field.data_type.size().0 as isize);
        self.fail(
            field,
            index,
            format!("written to: a byte is {:02x}, not {:02x}", found[first], before[first]),
        );
    }

    fn account(&mut self, start: usize, size: usize) {
        self.bytes[start..][..size].copy_from_slice(&self.sheet.bytes[start..][..size]);
    }

    fn fail(&self, field: Field, index: impl std::fmt::Display, complaint: String) -> ! {
        panic!(
            "element {index} of the {} in `{}` is {complaint}, {}",
            field.len, field.name, self.sheet.title
        )
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn a_wrong_element_or_guard_is_found() {
        let mut sheet = Sheet::new(String::new(), Placement { storage: Storage::Ordinary, skews: 3 });
        sheet.add_output("output", DataType::Bf16, 1);
        let start = sheet.field("output").start;
        let passes = |written: &[f64], exact: f64| {
            let (mut bytes, written) = (sheet.bytes.clone(), encode(DataType::Bf16, written));
            bytes[start..][..written.len()].copy_from_slice(&written);
            let mut found = Found::new(&sheet, bytes);
            catch_unwind(move || {
                found.expect_near("output", 0, [(exact, 0.01)].into_iter());
                found.finish();
            })
            .is_ok()
        };
        // Around 256, the type has the even numbers.
        assert!(passes(&[256.0], 256.9) && passes(&[256.0], 257.0) && passes(&[258.0], 257.0));
        assert!(!passes(&[258.0], 256.9) && !passes(&[f64::NAN], 256.0) && !passes(&[256.0, 0.0], 256.0));
    }
}
