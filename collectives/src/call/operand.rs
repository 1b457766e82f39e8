//! The buffers of operations that have more than an input and an output, and their checks.

use bytemuck::Zeroable;
use weftline_hal_core::exec::operands::OperandsRecord;
use weftline_hal_core::{Address, Bytes, Count, DataType, Element, Error, Result};

use super::Caller;
use super::buffers::{Buffers, Side};
use crate::memory::Region;

/// One buffer, with a type of its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    side: Side,
    pub data_type: DataType,
    is_on_device: bool,
    is_written: bool,
}

impl Operand {
    pub const NONE: Self = Self {
        side: Side { address: Address(0), count: Count(0) },
        data_type: DataType::U8,
        is_on_device: false,
        is_written: false,
    };

    pub fn read<T: Element>(region: &(impl Region<Element = T> + ?Sized)) -> Self {
        let (side, is_on_device) = (Side::new(region.locate()), !region.is_host_memory());
        Self { side, data_type: T::TYPE, is_on_device, is_written: false }
    }

    pub fn written<T: Element>(region: &mut (impl Region<Element = T> + ?Sized)) -> Self {
        let (side, is_on_device) = (Side::new(region.locate_mut()), !region.is_host_memory());
        Self { side, data_type: T::TYPE, is_on_device, is_written: true }
    }

    /// The input and the output.
    pub fn sides(&Buffers { data_type, input, output, is_on_device, .. }: &Buffers<'_>) -> [Self; 2] {
        [(input, false), (output, true)].map(|(side, is_written)| Self {
            side,
            data_type,
            is_on_device,
            is_written,
        })
    }

    pub fn address(self) -> Address {
        self.side.address
    }

    pub fn len(self) -> usize {
        self.side.count.0
    }

    pub fn size(self) -> Bytes {
        self.side.size(self.data_type)
    }

    /// The start of a call's operands, which makes a failure fill those of `buffers` that the call writes.
    pub fn results(buffers: [Self; 3]) -> OperandsRecord {
        let mut head = OperandsRecord::zeroed();
        head.results = buffers
            .map(|each| if each.is_written { [each.address().0, each.size().0 as u64] } else { [0; 2] });
        head
    }

    /// How many rows of `width` the buffer is.
    pub fn rows(self, name: &str, width: usize) -> Result<usize> {
        if !self.len().is_multiple_of(width) {
            return Err(Error::invalid(format!(
                "the {name}: {} elements are not whole rows of {width}",
                self.len()
            )));
        }
        Ok(self.len() / width)
    }

    /// `why` says where the number `wanted` comes from.
    pub fn check_len(self, name: &str, wanted: usize, why: &str) -> Result<()> {
        if self.len() != wanted {
            return Err(Error::invalid(format!(
                "the {name} has {} elements, but needs {wanted}: {why}",
                self.len()
            )));
        }
        Ok(())
    }

    pub fn check_type(self, name: &str, wanted: DataType) -> Result<()> {
        if self.data_type != wanted {
            return Err(Error::invalid(format!("the {name} is {}, but must be {wanted}", self.data_type)));
        }
        Ok(())
    }

    fn clashes_with(self, other: Self) -> bool {
        let end = |operand: Self| operand.address() + operand.size();
        (self.is_written || other.is_written)
            && self.address().max(other.address()) < end(self).min(end(other))
    }
}

/// Checks that rows of this type can be computed on.
pub(super) fn check_float(data_type: DataType) -> Result<()> {
    if !matches!(data_type, DataType::F32 | DataType::F16 | DataType::Bf16) {
        return Err(Error::invalid(format!("the rows are {data_type}, but must be f32, f16 or bf16")));
    }
    Ok(())
}

impl Caller<'_> {
    /// Checks that the device can use each of these named buffers, and that none which is written overlaps another.
    pub(super) fn check_operands(&self, operands: &[(&str, Operand)]) -> Result<()> {
        for (index, &(name, operand)) in operands.iter().enumerate() {
            self.check_buffer(name, operand.side, operand.data_type, operand.is_on_device)?;
            if let Some((other, _)) = operands[..index].iter().find(|(_, other)| other.clashes_with(operand))
            {
                return Err(Error::invalid(format!("the {other} and the {name} overlap")));
            }
        }
        Ok(())
    }
}
