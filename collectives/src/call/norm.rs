//! The all-reduce that ends in RMSNorm.

use std::marker::PhantomData;

use bytemuck::Zeroable;
use weftline_hal_core::exec::operands::{MOST_WIDTH, NormRecord, OperandsRecord, Scaling};
use weftline_hal_core::plan::{Kind as PlanKind, StepKinds};
use weftline_hal_core::{Collective, Count, DataType, Element, Error, F8E4M3, Rank, Result};

use super::Caller;
use super::buffers::Buffers;
use super::lower::{GroupPosition, LaunchBuilder};
use super::operand::{Operand, check_float};
use super::operation::{Deadline, Kind, Operation};
use super::work_list::Track;
use crate::geometry::factors_at;
use crate::memory::Region;
use crate::planner::CallShape;

/// The arguments of RMSNorm, for [`Operation::all_reduce_rmsnorm`].
///
/// All ranks must hold the same weight and the same residual, as the ranks of a tensor-parallel layer do: in a large
/// call, one rank works out each row's residual and factor for all.
#[derive(Debug)]
pub struct RmsNorm<'a> {
    arguments: NormArguments,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> RmsNorm<'a> {
    /// A norm over rows that are as long as `weight`, from 1 to 32,768 elements. `epsilon` is added to the mean square.
    pub fn new<T: Element>(weight: &'a (impl Region<Element = T> + ?Sized), epsilon: f32) -> Self {
        let arguments = NormArguments {
            weight: Operand::read(weight),
            residual: None,
            epsilon,
            bias: 0.0,
            quantised: None,
        };
        Self { arguments, borrow: PhantomData }
    }

    /// Adds `bias` to each weight. Gemma has 1.
    #[must_use]
    pub fn bias(mut self, bias: f32) -> Self {
        self.arguments.bias = bias;
        self
    }

    /// Adds the ranks' sum to `residual`, in place, and normalises that.
    #[must_use]
    pub fn residual<T: Element>(mut self, residual: &'a mut (impl Region<Element = T> + ?Sized)) -> Self {
        self.arguments.residual = Some(Operand::written(residual));
        self
    }
}

/// The scale of an output in fp8, which holds each value divided by it. All ranks must give the same.
#[derive(Debug)]
pub struct Scale<'a> {
    source: ScaleSource,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Scale<'a> {
    /// This scale, which must be above 0.
    pub fn fixed(scale: f32) -> Self {
        Self { source: ScaleSource::Fixed(scale), borrow: PhantomData }
    }

    /// The one element of `scale`, which the device reads when the operation runs.
    pub fn at(scale: &'a (impl Region<Element = f32> + ?Sized)) -> Self {
        Self { source: ScaleSource::At(Operand::read(scale)), borrow: PhantomData }
    }

    /// For each row, the scale that takes its largest magnitude to 448. The operation writes them to `scales`.
    pub fn per_row(scales: &'a mut (impl Region<Element = f32> + ?Sized)) -> Self {
        Self { source: ScaleSource::PerRow(Operand::written(scales)), borrow: PhantomData }
    }
}

#[derive(Clone, Copy, Debug)]
enum ScaleSource {
    Fixed(f32),
    At(Operand),
    PerRow(Operand),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct NormArguments {
    weight: Operand,
    residual: Option<Operand>,
    epsilon: f32,
    bias: f32,
    /// The output in fp8, which replaces that of the buffers.
    quantised: Option<(Operand, ScaleSource)>,
}

impl<'a> Operation<'a> {
    /// Sums the inputs, and normalises each row of the sum, in one launch:
    ///
    /// ```text
    /// residual = sum of all inputs + residual
    /// output   = residual / sqrt(mean(residual²) + epsilon) × (weight + bias)
    /// ```
    ///
    /// The type is `f32`, `f16` or `bf16`, and the arithmetic is in `f32`. All ranks get the same bits.
    pub fn all_reduce_rmsnorm(buffers: Buffers<'a>, norm: RmsNorm<'a>) -> Self {
        Self::new(Kind::Norm(norm.arguments), buffers)
    }

    /// [`Self::all_reduce_rmsnorm`] of a [`Buffers::input`], with an output in fp8. Values beyond its range saturate.
    pub fn all_reduce_rmsnorm_fp8(
        input: Buffers<'a>,
        norm: RmsNorm<'a>,
        output: &'a mut (impl Region<Element = F8E4M3> + ?Sized),
        scale: Scale<'a>,
    ) -> Self {
        let quantised = Some((Operand::written(output), scale.source));
        Self::new(Kind::Norm(NormArguments { quantised, ..norm.arguments }), input)
    }
}

impl NormArguments {
    /// Checks the call, and returns its output and its operands.
    fn check(
        &self,
        caller: &Caller<'_>,
        buffers: &Buffers<'_>,
    ) -> Result<(Operand, OperandsRecord, NormRecord)> {
        let ([input, plain], width) = (Operand::sides(buffers), self.weight.len());
        check_float(input.data_type)?;
        if !(1..=MOST_WIDTH).contains(&width) {
            return Err(Error::invalid(format!(
                "the weight has {width} elements, but a row has 1 to {MOST_WIDTH}"
            )));
        }
        if !(self.epsilon >= 0.0 && self.epsilon.is_finite() && self.bias.is_finite()) {
            let Self { epsilon, bias, .. } = self;
            return Err(Error::invalid(format!(
                "the epsilon is {epsilon} and the bias {bias}, but both must be finite, and the epsilon not negative"
            )));
        }
        let rows = input.rows("input", width)?;
        let (output, scale) = self.quantised.map_or((plain, None), |(output, scale)| (output, Some(scale)));
        if scale.is_some() && plain.len() != 0 {
            return Err(
                Error::invalid("the call has two outputs").with_hint("give its input as Buffers::input")
            );
        }
        output.check_len("output", input.len(), "the input's length")?;
        self.weight.check_type("weight", input.data_type)?;
        if let Some(residual) = self.residual {
            residual.check_type("residual", input.data_type)?;
            residual.check_len("residual", input.len(), "the input's length")?;
        }

        let mut record = NormRecord::zeroed();
        let (scaling, scales) = match scale {
            None => (Scaling::Unscaled, Operand::NONE),
            Some(ScaleSource::Fixed(scale)) if !scale.is_normal() || scale < 0.0 => {
                return Err(Error::invalid(format!(
                    "the scale is {scale}, but must be a normal number above 0"
                )));
            }
            Some(ScaleSource::Fixed(scale)) => {
                record.scale = scale.to_bits();
                (Scaling::FixedScale, Operand::NONE)
            }
            Some(ScaleSource::At(scale)) => {
                scale.check_len("scale", 1, "one for the whole output")?;
                (Scaling::ScaleInMemory, scale)
            }
            Some(ScaleSource::PerRow(scales)) => {
                scales.check_len("list of scales", rows, "one for each row")?;
                (Scaling::ScalePerRow, scales)
            }
        };
        let residual = self.residual.unwrap_or(Operand::NONE);
        let in_place = scale.is_none() && input.address() == output.address();
        caller.check_operands(&[
            ("input", if in_place { Operand::NONE } else { input }),
            ("output", output),
            ("weight", self.weight),
            ("residual", residual),
            ("scale", scales),
        ])?;

        (record.weight, record.residual, record.scales) =
            (self.weight.address().0, residual.address().0, scales.address().0);
        (record.width, record.scaling) = (width as u32, scaling as u32);
        (record.epsilon, record.bias) = (self.epsilon.to_bits(), self.bias.to_bits());
        record.factors_at =
            factors_at(caller.geometry.collective, Count(width).bytes(input.data_type)).0 as u32;
        Ok((output, Operand::results([output, residual, scales]), record))
    }
}

impl LaunchBuilder {
    pub(super) fn norm(
        &mut self,
        caller: &Caller<'_>,
        (norm, deadline): (&NormArguments, Deadline),
        buffers: &Buffers<'_>,
        weight: u128,
        position: &mut GroupPosition,
    ) -> Result<()> {
        let (output, head, mut record) = norm.check(caller, buffers)?;
        self.planner.selector().require(StepKinds::NORM, "normalise rows")?;
        self.fuse_waiting(caller, position)?;
        let (data_type, row) = (buffers.data_type, Count(record.width as usize));
        let shape = CallShape {
            row: Some(row),
            width: position.width(weight, caller.geometry.channels),
            ..CallShape::new(Collective::AllReduce, data_type, buffers.input.count)
        };
        let schedule = self.planner.collective(&shape)?;
        self.predicted_us = self.predicted_us.max(schedule.predicted_us);
        let agreed =
            [record.epsilon, record.bias, record.scale, record.scaling, norm.residual.is_some().into()];
        let mut work =
            position.next_work(caller, &shape, schedule, agreed.map(|word| word as usize).into_iter());
        record.chunk_rows = (work.staged.chunk.0 / row.0) as u32;
        let call = &mut work.call;
        (call.signature.collective, call.signature.root) = (Collective::AllReduceRmsNorm, Rank(record.width));
        (call.input, call.output) = (buffers.input.address, output.address());
        call.set_operands(self.work_list.spare_words(), head, &record, []);
        deadline.apply(call);

        let is_short = matches!(work.staged.plan.kind(), PlanKind::OneShotLlNorm(_));
        if is_short && work.staged.chunk == row && data_type != DataType::F32 {
            self.work_list.spread = self.planner.selector().spread(row.bytes(data_type));
        }
        self.work_list.push(Track::Collectives, work);
        Ok(())
    }
}
