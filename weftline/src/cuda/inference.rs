//! The operations of inference on cudarc's slices.
//!
//! Their arguments are the twins of those at the crate's root. They hold cudarc's slices, which are lent to a call
//! only once its stream is known.

use std::marker::PhantomData;

use cudarc::driver::{DevicePtr, DevicePtrMut};
use weftline_collectives::{self as root, Buffers, ExpertIndex, Experts, Operation, Region};
use weftline_hal_core::{Address, Element, F8E4M3, Result};

use super::loan::Loan;
use super::{OnStream, Tracked};

/// A slice of `T` that is lent to the call being queued.
struct Lent<'a, T>(Loan<'a>, PhantomData<T>);

// SAFETY: the loan borrows the slice, mutably if the call writes it, and keeps it allocated until the call has run.
unsafe impl<T: Element> Region for Lent<'_, T> {
    type Element = T;

    fn locate(&self) -> (Address, usize) {
        self.0.place
    }

    fn is_host_memory(&self) -> bool {
        false
    }
}

impl<'a> Lent<'a, u8> {
    /// cudarc cannot allocate our 8-bit floats, so calls write them to bytes.
    fn into_fp8(self) -> Lent<'a, F8E4M3> {
        Lent(self.0, PhantomData)
    }
}

/// Any of cudarc's slices and views, for a call to read.
trait Source<T> {
    fn lend_to<'a>(&'a self, calls: &'a OnStream<'_>) -> Result<Lent<'a, T>>;
}

/// The same for a call to write.
trait Target<T> {
    fn lend_mut_to<'a>(&'a mut self, calls: &'a OnStream<'_>) -> Result<Lent<'a, T>>;
}

impl<T, D: DevicePtr<T> + Tracked> Source<T> for D {
    fn lend_to<'a>(&'a self, calls: &'a OnStream<'_>) -> Result<Lent<'a, T>> {
        Ok(Lent(calls.lend(self)?, PhantomData))
    }
}

impl<T, D: DevicePtrMut<T> + Tracked> Target<T> for D {
    fn lend_mut_to<'a>(&'a mut self, calls: &'a OnStream<'_>) -> Result<Lent<'a, T>> {
        Ok(Lent(calls.lend_mut(self)?, PhantomData))
    }
}

/// [`weftline::RmsNorm`](crate::RmsNorm) on cudarc's slices.
#[must_use]
pub struct RmsNorm<'a, T> {
    weight: &'a dyn Source<T>,
    epsilon: f32,
    bias: f32,
    residual: Option<&'a mut dyn Target<T>>,
}

impl<'a, T: Element> RmsNorm<'a, T> {
    /// Normalises rows that are as long as `weight`. `epsilon` is added to their mean square.
    pub fn new(weight: &'a (impl DevicePtr<T> + Tracked), epsilon: f32) -> Self {
        Self { weight, epsilon, bias: 0.0, residual: None }
    }

    /// Adds `bias` to every weight.
    pub fn bias(self, bias: f32) -> Self {
        Self { bias, ..self }
    }

    /// Adds the ranks' sum to `residual`, in place, and normalises that. It must be equal on all ranks.
    pub fn residual(self, residual: &'a mut (impl DevicePtrMut<T> + Tracked)) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Lends the slices for as long as `queue` runs.
    fn lend(self, calls: &OnStream<'_>, queue: impl FnOnce(root::RmsNorm<'_>) -> Result<()>) -> Result<()> {
        let weight = self.weight.lend_to(calls)?;
        let mut residual = self.residual.map(|residual| residual.lend_mut_to(calls)).transpose()?;
        let norm = root::RmsNorm::new(&weight, self.epsilon).bias(self.bias);
        queue(residual.iter_mut().fold(norm, |norm, residual| norm.residual(residual)))
    }
}

/// [`weftline::Scale`](crate::Scale) on cudarc's slices. The value that is stored is the result divided by the scale.
pub struct Scale<'a>(ScaleKind<'a>);

enum ScaleKind<'a> {
    Fixed(f32),
    At(&'a dyn Source<f32>),
    PerRow(&'a mut dyn Target<f32>),
}

impl<'a> Scale<'a> {
    /// One scale for all rows.
    pub fn fixed(scale: f32) -> Self {
        Self(ScaleKind::Fixed(scale))
    }

    /// One scale for all rows, which is read when the call runs.
    pub fn at(scale: &'a (impl DevicePtr<f32> + Tracked)) -> Self {
        Self(ScaleKind::At(scale))
    }

    /// Each row gets the scale that fits it, which is written to `scales`.
    pub fn per_row(scales: &'a mut (impl DevicePtrMut<f32> + Tracked)) -> Self {
        Self(ScaleKind::PerRow(scales))
    }

    /// Lends the slice for as long as `queue` runs.
    fn lend(self, calls: &OnStream<'_>, queue: impl FnOnce(root::Scale<'_>) -> Result<()>) -> Result<()> {
        match self.0 {
            ScaleKind::Fixed(scale) => queue(root::Scale::fixed(scale)),
            ScaleKind::At(scale) => queue(root::Scale::at(&scale.lend_to(calls)?)),
            ScaleKind::PerRow(scales) => queue(root::Scale::per_row(&mut scales.lend_mut_to(calls)?)),
        }
    }
}

/// [`weftline::ExpertRows`](crate::ExpertRows) on cudarc's slices: where a dispatch puts what this rank's experts get.
pub struct ExpertRows<'a, T> {
    rows: RowsKind<'a, T>,
    counts: &'a mut dyn Target<i32>,
}

enum RowsKind<'a, T> {
    Plain(&'a mut dyn Target<T>),
    Quantised { rows: &'a mut dyn Target<u8>, scales: &'a mut dyn Target<f32> },
}

impl<'a, T: Element> ExpertRows<'a, T> {
    /// The rows, and each local expert's number of them.
    pub fn new(
        rows: &'a mut (impl DevicePtrMut<T> + Tracked),
        counts: &'a mut (impl DevicePtrMut<i32> + Tracked),
    ) -> Self {
        Self { rows: RowsKind::Plain(rows), counts }
    }

    /// The same for a handle that quantises, with a scale for each 128 elements. `rows` gets the bits of [`F8E4M3`]s.
    pub fn fp8(
        rows: &'a mut (impl DevicePtrMut<u8> + Tracked),
        scales: &'a mut (impl DevicePtrMut<f32> + Tracked),
        counts: &'a mut (impl DevicePtrMut<i32> + Tracked),
    ) -> Self {
        Self { rows: RowsKind::Quantised { rows, scales }, counts }
    }

    /// Lends the slices for as long as `queue` runs.
    fn lend(
        self,
        calls: &OnStream<'_>,
        queue: impl FnOnce(root::ExpertRows<'_>) -> Result<()>,
    ) -> Result<()> {
        let counts = &mut self.counts.lend_mut_to(calls)?;
        match self.rows {
            RowsKind::Plain(rows) => queue(root::ExpertRows::new(&mut rows.lend_mut_to(calls)?, counts)),
            RowsKind::Quantised { rows, scales } => {
                let (rows, scales) =
                    (&mut rows.lend_mut_to(calls)?.into_fp8(), &mut scales.lend_mut_to(calls)?);
                queue(root::ExpertRows::fp8(rows, scales, counts))
            }
        }
    }
}

/// [`weftline::DeviceCounts`](crate::DeviceCounts) on cudarc's slices.
#[must_use]
pub struct DeviceCounts<'a> {
    send: &'a dyn Source<i64>,
    receive: &'a mut dyn Target<i64>,
    row: usize,
}

impl<'a> DeviceCounts<'a> {
    /// The call reads the count for each rank from `send`, and writes the count from each to `receive`.
    pub fn new(
        send: &'a (impl DevicePtr<i64> + Tracked),
        receive: &'a mut (impl DevicePtrMut<i64> + Tracked),
    ) -> Self {
        Self { send, receive, row: 1 }
    }

    /// Counts rows of this many elements.
    pub fn row(self, row: usize) -> Self {
        Self { row, ..self }
    }
}

impl OnStream<'_> {
    /// Queues [`Operation::all_reduce_rmsnorm`].
    pub fn all_reduce_rmsnorm<T: Element>(
        &self,
        input: &(impl DevicePtr<T> + Tracked),
        output: &mut (impl DevicePtrMut<T> + Tracked),
        norm: RmsNorm<'_, T>,
    ) -> Result<()> {
        let (input, output) = (&input.lend_to(self)?, &mut output.lend_mut_to(self)?);
        norm.lend(self, |norm| {
            self.queue_lent(Operation::all_reduce_rmsnorm(Buffers::new(input, output), norm))
        })
    }

    /// Queues [`Operation::all_reduce_rmsnorm`] in place.
    pub fn all_reduce_rmsnorm_in_place<T: Element>(
        &self,
        data: &mut (impl DevicePtrMut<T> + Tracked),
        norm: RmsNorm<'_, T>,
    ) -> Result<()> {
        let data = &mut data.lend_mut_to(self)?;
        norm.lend(self, |norm| self.queue_lent(Operation::all_reduce_rmsnorm(Buffers::in_place(data), norm)))
    }

    /// Queues [`Operation::all_reduce_rmsnorm_fp8`]. `output` gets the bits of [`F8E4M3`] elements.
    pub fn all_reduce_rmsnorm_fp8<T: Element>(
        &self,
        input: &(impl DevicePtr<T> + Tracked),
        norm: RmsNorm<'_, T>,
        output: &mut (impl DevicePtrMut<u8> + Tracked),
        scale: Scale<'_>,
    ) -> Result<()> {
        let (input, output) = (&input.lend_to(self)?, &mut output.lend_mut_to(self)?.into_fp8());
        norm.lend(self, |norm| {
            scale.lend(self, |scale| {
                self.queue_lent(Operation::all_reduce_rmsnorm_fp8(Buffers::input(input), norm, output, scale))
            })
        })
    }

    /// Queues [`Operation::dispatch`].
    pub fn dispatch<T: Element, C: ExpertIndex>(
        &self,
        experts: &Experts<T>,
        tokens: &(impl DevicePtr<T> + Tracked),
        choices: &(impl DevicePtr<C> + Tracked),
        rows: ExpertRows<'_, T>,
    ) -> Result<()> {
        let (tokens, choices) = (&tokens.lend_to(self)?, &choices.lend_to(self)?);
        rows.lend(self, |rows| self.queue_lent(Operation::dispatch(experts, tokens, choices, rows)))
    }

    /// Queues [`Operation::dispatch_send`].
    pub fn dispatch_send<T: Element, C: ExpertIndex>(
        &self,
        experts: &Experts<T>,
        tokens: &(impl DevicePtr<T> + Tracked),
        choices: &(impl DevicePtr<C> + Tracked),
    ) -> Result<()> {
        self.queue_lent(Operation::dispatch_send(experts, &tokens.lend_to(self)?, &choices.lend_to(self)?))
    }

    /// Queues [`Operation::dispatch_receive`].
    pub fn dispatch_receive<T: Element>(&self, experts: &Experts<T>, rows: ExpertRows<'_, T>) -> Result<()> {
        rows.lend(self, |rows| self.queue_lent(Operation::dispatch_receive(experts, rows)))
    }

    /// Queues [`Operation::combine`].
    pub fn combine<T: Element>(
        &self,
        experts: &Experts<T>,
        rows: &(impl DevicePtr<T> + Tracked),
        weights: &(impl DevicePtr<f32> + Tracked),
        output: &mut (impl DevicePtrMut<T> + Tracked),
    ) -> Result<()> {
        let (rows, weights) = (&rows.lend_to(self)?, &weights.lend_to(self)?);
        self.queue_lent(Operation::combine(experts, rows, weights, &mut output.lend_mut_to(self)?))
    }

    /// Queues [`Operation::combine_send`].
    pub fn combine_send<T: Element>(
        &self,
        experts: &Experts<T>,
        rows: &(impl DevicePtr<T> + Tracked),
    ) -> Result<()> {
        self.queue_lent(Operation::combine_send(experts, &rows.lend_to(self)?))
    }

    /// Queues [`Operation::combine_receive`].
    pub fn combine_receive<T: Element>(
        &self,
        experts: &Experts<T>,
        weights: &(impl DevicePtr<f32> + Tracked),
        output: &mut (impl DevicePtrMut<T> + Tracked),
    ) -> Result<()> {
        let (weights, output) = (&weights.lend_to(self)?, &mut output.lend_mut_to(self)?);
        self.queue_lent(Operation::combine_receive(experts, weights, output))
    }

    /// Queues [`Operation::all_to_all_counted`].
    pub fn all_to_all_counted<T: Element>(
        &self,
        input: &(impl DevicePtr<T> + Tracked),
        output: &mut (impl DevicePtrMut<T> + Tracked),
        counts: DeviceCounts<'_>,
    ) -> Result<()> {
        let (input, output) = (&input.lend_to(self)?, &mut output.lend_mut_to(self)?);
        let (send, receive) = (&counts.send.lend_to(self)?, &mut counts.receive.lend_mut_to(self)?);
        let counts = root::DeviceCounts::new(send, receive).row(counts.row);
        self.queue_lent(Operation::all_to_all_counted(Buffers::new(input, output), counts))
    }

    /// All of the operation's memory is [`Lent`].
    fn queue_lent(&self, operation: Operation<'_>) -> Result<()> {
        // SAFETY: the stream is a live one of the communicator's device. The operation borrows the loans, so the stream
        // already waits for the buffers' earlier uses, and their later uses and their release will wait for the
        // stream. In a graph, the caller of `allowing_capture` has promised that.
        unsafe { self.communicator.enqueue(operation, self.handle()) }
    }
}
