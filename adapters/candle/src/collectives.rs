//! The collectives, in terms of shapes and dimensions.
//!
//! Weftline divides a flat buffer among the ranks. So a call along a dimension swaps that dimension with the first,
//! and swaps the output's back. That copies nothing if all dimensions before it have a size of 1.

use candle_core::shape::Dim;
use candle_core::{DType, Result, Shape, Tensor, bail};
use weftline::{Operator, Rank};

use crate::TensorCommunicator;
use crate::call::{Call, Counts};
use crate::gradient::check_untracked;

/// A tensor whose dimension `dim` has been swapped with its first. A *slice* is its elements at one index of that.
struct Along {
    name: &'static str,
    swapped: Tensor,
    dim: usize,
}

impl Along {
    fn new(name: &'static str, tensor: &Tensor, dim: impl Dim) -> Result<Self> {
        let dim = dim.to_index(tensor.shape(), name)?;
        Ok(Self { name, swapped: tensor.transpose(0, dim)?, dim })
    }

    fn slices(&self) -> usize {
        self.swapped.dims()[0]
    }

    /// Turns each rank's number of slices into its number of elements.
    fn counts(&self, ranks: &TensorCommunicator, sizes: &[usize]) -> Result<Vec<usize>> {
        if sizes.len() != ranks.size() {
            bail!("{} got the sizes {sizes:?}, but needs one for each of {} ranks", self.name, ranks.size());
        }
        let slice: usize = self.swapped.dims()[1..].iter().product();
        // A bound far above any tensor, under which no later sum or product overflows.
        if sizes.iter().any(|size| size.saturating_mul(slice.max(1)) as u64 > 1 << 40) {
            bail!("{} got the sizes {sizes:?}, which no tensor can have", self.name);
        }
        Ok(sizes.iter().map(|size| size * slice).collect())
    }

    /// For a tensor that is this rank's part: the counts, and the slices of the whole.
    fn as_part(&self, ranks: &TensorCommunicator, sizes: Option<&[usize]>) -> Result<(Counts, usize)> {
        let Self { name, dim, .. } = self;
        let Some(sizes) = sizes else { return Ok((None, self.slices() * ranks.size())) };
        let (counts, rank, slices) = (self.counts(ranks, sizes)?, ranks.rank(), self.slices());
        if sizes[rank] != slices {
            bail!("{name} got the sizes {sizes:?}, but on rank {rank} dimension {dim} has the size {slices}");
        }
        Ok((Some(counts), sizes.iter().sum()))
    }

    /// For a tensor that has a part for every rank: the counts, and the slices of this rank's part.
    fn as_whole(&self, ranks: &TensorCommunicator, sizes: Option<&[usize]>) -> Result<(Counts, usize)> {
        let (Self { name, dim, .. }, slices, size) = (self, self.slices(), ranks.size());
        let Some(sizes) = sizes else {
            if !slices.is_multiple_of(size) {
                bail!(
                    "{name} cannot divide dimension {dim}, of size {slices}, among {size} ranks; use {name}_uneven"
                );
            }
            return Ok((None, slices / size));
        };
        let counts = self.counts(ranks, sizes)?;
        if sizes.iter().sum::<usize>() != slices {
            bail!("{name} got the sizes {sizes:?}, but dimension {dim} has the size {slices}");
        }
        Ok((Some(counts), sizes[ranks.rank()]))
    }

    /// Makes a call whose output has this many slices.
    fn run(&self, ranks: &TensorCommunicator, call: Call, slices: usize) -> Result<Tensor> {
        let mut shape = self.swapped.dims().to_vec();
        shape[0] = slices;
        let is_read = !matches!(call, Call::Scatter(root, _) if root.index() != ranks.rank());
        let output = ranks.run(call, is_read.then_some(&self.swapped), self.swapped.dtype(), shape.into())?;
        output.transpose(0, self.dim)?.contiguous()
    }
}

impl TensorCommunicator {
    /// The reduction of all ranks' tensors, element by element. All ranks get the same bits.
    pub fn all_reduce(&self, tensor: &Tensor, operator: Operator) -> Result<Tensor> {
        self.run(Call::AllReduce(operator), Some(tensor), tensor.dtype(), tensor.shape().clone())
    }

    /// [`Self::all_reduce`] for `root` alone. The other ranks get `None`.
    pub fn reduce(&self, tensor: &Tensor, operator: Operator, root: usize) -> Result<Option<Tensor>> {
        check_untracked("reduce", tensor)?;
        let (call, is_root) = (Call::Reduce(operator, self.peer(root)?), root == self.rank());
        let shape = if is_root { tensor.shape().clone() } else { Shape::from(0) };
        Ok(is_root.then_some(self.run(call, Some(tensor), tensor.dtype(), shape)?))
    }

    /// Reduces all ranks' tensors, cuts the result into equal parts along `dim`, and gives rank `r` part `r`.
    pub fn reduce_scatter(&self, tensor: &Tensor, operator: Operator, dim: impl Dim) -> Result<Tensor> {
        let along = Along::new("reduce_scatter", tensor, dim)?;
        let (counts, slices) = along.as_whole(self, None)?;
        along.run(self, Call::ReduceScatter(operator, counts), slices)
    }

    /// [`Self::reduce_scatter`] where part `r` has the size `sizes[r]` along `dim`. All ranks give the same sizes.
    pub fn reduce_scatter_uneven(
        &self,
        tensor: &Tensor,
        operator: Operator,
        dim: impl Dim,
        sizes: &[usize],
    ) -> Result<Tensor> {
        let along = Along::new("reduce_scatter", tensor, dim)?;
        let (counts, slices) = along.as_whole(self, Some(sizes))?;
        along.run(self, Call::ReduceScatter(operator, counts), slices)
    }

    /// All ranks' tensors, joined along `dim` in rank order.
    pub fn all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let along = Along::new("all_gather", tensor, dim)?;
        let (counts, slices) = along.as_part(self, None)?;
        along.run(self, Call::AllGather(counts), slices)
    }

    /// [`Self::all_gather`] where rank `r` has the size `sizes[r]` along `dim`. All ranks give the same sizes.
    pub fn all_gather_uneven(&self, tensor: &Tensor, dim: impl Dim, sizes: &[usize]) -> Result<Tensor> {
        let along = Along::new("all_gather", tensor, dim)?;
        let (counts, slices) = along.as_part(self, Some(sizes))?;
        along.run(self, Call::AllGather(counts), slices)
    }

    /// The tensor of `root`. The other ranks' tensors give only the shape and the type, and are not read.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        let input = (root == self.rank()).then_some(tensor);
        self.run(Call::Broadcast(self.peer(root)?), input, tensor.dtype(), tensor.shape().clone())
    }

    /// [`Self::all_gather`] for `root` alone. The other ranks get `None`.
    pub fn gather(&self, tensor: &Tensor, dim: impl Dim, root: usize) -> Result<Option<Tensor>> {
        self.gather_along(&Along::new("gather", tensor, dim)?, root, None)
    }

    /// [`Self::all_gather_uneven`] for `root` alone. The other ranks get `None`.
    pub fn gather_uneven(
        &self,
        tensor: &Tensor,
        dim: impl Dim,
        root: usize,
        sizes: &[usize],
    ) -> Result<Option<Tensor>> {
        self.gather_along(&Along::new("gather", tensor, dim)?, root, Some(sizes))
    }

    fn gather_along(&self, along: &Along, root: usize, sizes: Option<&[usize]>) -> Result<Option<Tensor>> {
        check_untracked("gather", &along.swapped)?;
        let ((counts, slices), is_root) = (along.as_part(self, sizes)?, root == self.rank());
        let output =
            along.run(self, Call::Gather(self.peer(root)?, counts), if is_root { slices } else { 0 })?;
        Ok(is_root.then_some(output))
    }

    /// Cuts the tensor of `root` into equal parts along `dim`, and gives rank `r` part `r`.
    ///
    /// The other ranks' tensors give only the whole's shape and type, and are not read. So a scalar that is broadcast
    /// to that shape will do, which takes no memory.
    pub fn scatter(&self, tensor: &Tensor, dim: impl Dim, root: usize) -> Result<Tensor> {
        let along = Along::new("scatter", tensor, dim)?;
        let (counts, slices) = along.as_whole(self, None)?;
        along.run(self, Call::Scatter(self.peer(root)?, counts), slices)
    }

    /// [`Self::scatter`] where part `r` has the size `sizes[r]` along `dim`. All ranks give the same sizes.
    pub fn scatter_uneven(
        &self,
        tensor: &Tensor,
        dim: impl Dim,
        root: usize,
        sizes: &[usize],
    ) -> Result<Tensor> {
        let along = Along::new("scatter", tensor, dim)?;
        let (counts, slices) = along.as_whole(self, Some(sizes))?;
        along.run(self, Call::Scatter(self.peer(root)?, counts), slices)
    }

    /// Cuts the tensor into equal parts along `dim`, sends part `r` to rank `r`, and joins what arrives along `dim`.
    pub fn all_to_all(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let along = Along::new("all_to_all", tensor, dim)?;
        along.as_whole(self, None)?;
        along.run(self, Call::AllToAll(None), along.slices())
    }

    /// [`Self::all_to_all`] where the part for rank `r` has the size `send[r]` along `dim`, and the part from it
    /// `receive[r]`.
    pub fn all_to_all_uneven(
        &self,
        tensor: &Tensor,
        dim: impl Dim,
        send: &[usize],
        receive: &[usize],
    ) -> Result<Tensor> {
        let along = Along::new("all_to_all", tensor, dim)?;
        along.as_whole(self, Some(send))?;
        let counts = [along.counts(self, send)?, along.counts(self, receive)?];
        along.run(self, Call::AllToAll(Some(counts)), receive.iter().sum())
    }

    /// Sends a tensor to `peer`. This may wait for the peer's receive, so ranks that send to each other
    /// [exchange](Self::exchange).
    pub fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        check_untracked("send", tensor)?;
        self.run(Call::Send(self.peer(peer)?), Some(tensor), tensor.dtype(), Shape::from(0)).map(drop)
    }

    /// Receives the next tensor that `peer` sends, which must have this shape and type.
    pub fn receive(&self, shape: impl Into<Shape>, dtype: DType, peer: usize) -> Result<Tensor> {
        self.run(Call::Receive(self.peer(peer)?), None, dtype, shape.into())
    }

    /// Sends a tensor to one rank while it receives one of that shape and type from another, or from the same. A ring
    /// of these cannot deadlock.
    pub fn exchange(&self, tensor: &Tensor, to: usize, from: usize) -> Result<Tensor> {
        check_untracked("exchange", tensor)?;
        let call = Call::Exchange { to: self.peer(to)?, from: self.peer(from)? };
        self.run(call, Some(tensor), tensor.dtype(), tensor.shape().clone())
    }

    fn peer(&self, rank: usize) -> Result<Rank> {
        if rank >= self.size() {
            bail!("rank {rank} is out of range for {} ranks", self.size());
        }
        Ok(Rank(rank as u32))
    }
}
