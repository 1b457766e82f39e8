//! The step that applies RMSNorm, as `exec::operands` lays it down.

use weftline_hal_core::exec::operands::{NormRecord, Scaling};
use weftline_hal_core::plan::{Norm, Place, Transfer};
use weftline_hal_core::{Address, Bytes, DataType};

use super::moves::Chunk;
use super::piece::Piece;
use crate::reduce::{DefaultEnvironment, rows};

impl Piece<'_> {
    /// Normalises one chunk of a transfer, row by row.
    pub fn normalize(&self, step: Norm, transfer: &Transfer, chunk: Chunk, floats: &mut Vec<f32>) {
        let (call, _environment) = (&self.work.call, DefaultEnvironment::enter());
        let (norm, data_type) = (call.operands::<NormRecord>().0, call.signature.data_type);
        let (width, part) = (norm.width as usize, call.parts.span(transfer.extent));
        let (size, scaling) = (width * data_type.size().0, Scaling::from_repr(norm.scaling as usize));
        let first = (part.offset.0 + chunk.cut.position(chunk.number).0) / width;
        let count = chunk.cut.length(chunk.number, part).0 / width;
        if count == 0 {
            return;
        }
        let ([values, gains, spare, rounded], mut source) = (rows::room(floats, width), Address(0));
        self.resolve(&transfer.sources[0], chunk, |address| source = address);

        // SAFETY: the work's operands hold what the record says for each of its rows, and the plan orders all other
        // access to the source and the targets. Each row is read whole before any result of it is written.
        unsafe {
            rows::read(data_type, Address(norm.weight), gains);
            gains.iter_mut().for_each(|gain| *gain += f32::from_bits(norm.bias));
            for index in 0..count {
                let (row, mut sum) = (first + index, source + Bytes(index * size));
                let residual = (norm.residual != 0).then(|| Address(norm.residual) + Bytes(row * size));
                rows::read(data_type, sum, values);
                if transfer.sources.len() > 1 {
                    for term in &transfer.sources[1..] {
                        self.resolve(term, chunk, |address| {
                            rows::read(data_type, address + Bytes(index * size), spare)
                        });
                        values.iter_mut().zip(&*spare).for_each(|(value, term)| *value += term);
                    }
                    sum = Address::of(rounded.as_mut_ptr());
                    rows::write(data_type, sum, values.iter().copied());
                    rows::read(data_type, sum, values);
                }
                let factors = match (step, residual) {
                    (Norm::Apply, _) => {
                        residual.inspect(|residual| residual.pointer::<u8>().copy_from(sum.pointer(), size));
                        self.factors(&transfer.sources[0], source, chunk).add(index).read()
                    }
                    (Norm::Measure, None) => measure(norm, values, gains, spare),
                    (Norm::Measure, Some(residual)) => {
                        rows::read(data_type, residual, spare);
                        rows::write(data_type, residual, values.iter().zip(&*spare).map(|(a, b)| a + b));
                        rows::read(data_type, residual, values);
                        sum = residual;
                        measure(norm, values, gains, spare)
                    }
                };
                for target in &transfer.targets {
                    self.resolve(target, chunk, |address| {
                        (address + Bytes(index * size)).pointer::<u8>().copy_from(sum.pointer(), size);
                        self.factors(target, address, chunk).add(index).write(factors);
                    });
                }

                let [factor, scale] = factors;
                let results = values.iter().zip(&*gains).map(|(value, gain)| value * factor * gain);
                if scaling == Some(Scaling::Unscaled) {
                    rows::write(data_type, call.output + Bytes(row * size), results);
                    continue;
                }
                let inverse = 1.0 / scale;
                rows::write(DataType::F8E4M3, call.output + Bytes(row * width), results.map(|y| y * inverse));
                if scaling == Some(Scaling::ScalePerRow) {
                    rows::write(DataType::F32, Address(norm.scales) + Bytes(4 * row), [scale].into_iter());
                }
            }
        }
    }

    /// Where the factors are of the rows in a slot of scratch, which lies at `address`.
    fn factors(&self, place: &Place, address: Address, chunk: Chunk) -> *mut [f32; 2] {
        let (Place::Scratch { slot, .. } | Place::Multicast(slot)) = *place else {
            unreachable!("only scratch has factors, and not {place:?}")
        };
        let (norm, turned) = (self.work.call.operands::<NormRecord>().0, self.turned(chunk));
        let scratch = Address(address.0 - self.slot_offset(slot, turned) as u64);
        let earlier = slot.at(turned.number) as usize * norm.chunk_rows as usize;
        (scratch + Bytes(norm.factors_at as usize + 8 * earlier)).pointer()
    }
}

/// The factor and the scale of the new residual `values`.
///
/// # Safety
/// A scale that the record has in memory must be readable.
unsafe fn measure(norm: &NormRecord, values: &[f32], gains: &[f32], spare: &mut [f32]) -> [f32; 2] {
    let mean = rows::sum_of_squares(values, spare) / norm.width as f32 + f32::from_bits(norm.epsilon);
    let factor = 1.0 / mean.sqrt();
    let scale = match Scaling::from_repr(norm.scaling as usize) {
        Some(Scaling::ScalePerRow) => {
            rows::scale_for(rows::peak(values.iter().zip(gains).map(|(value, gain)| value * gain)) * factor)
        }
        // SAFETY: the caller's promise.
        Some(Scaling::ScaleInMemory) => unsafe { Address(norm.scales).pointer::<f32>().read() },
        _ => f32::from_bits(norm.scale),
    };
    [factor, scale]
}
