//! Linear layers whose weights are divided among the ranks, as in Megatron-LM.
//!
//! A weight has the shape (outputs, inputs), as in candle-nn and PyTorch. The gradients are those of one loss, which
//! every rank computes alike from outputs that all of them have.

use std::ops::Range;

use candle_core::{D, Module, Result, Tensor, bail};
use weftline::Operator;

use crate::checkpoint::is_wide_float;
use crate::gradient::linked;
use crate::{Checkpoint, Split, TensorCommunicator};

/// The dimensions of a weight.
const OUTPUTS: usize = 0;
const INPUTS: usize = 1;

/// This rank's part of a layer whose weight is split along one dimension.
#[derive(Clone, Debug)]
struct Shard {
    ranks: TensorCommunicator,
    weight: Tensor,
    bias: Option<Tensor>,
}

fn own_range(ranks: &TensorCommunicator, split: &Split) -> Result<Range<usize>> {
    if split.ranks() != ranks.size() {
        bail!("the split is for {} ranks, but there are {}", split.ranks(), ranks.size());
    }
    Ok(split.range(ranks.rank()))
}

impl Shard {
    fn new(
        ranks: &TensorCommunicator,
        weight: Tensor,
        bias: Option<Tensor>,
        split: &Split,
        dim: usize,
    ) -> Result<Self> {
        ranks.check_device("a parallel linear layer", &weight)?;
        let ((outputs, _), own) = (weight.dims2()?, own_range(ranks, split)?.len());
        if weight.dim(dim)? != own {
            bail!(
                "the weight has the shape {:?}, but this rank has {own} along dimension {dim}",
                weight.shape()
            );
        }
        if let Some(bias) = bias.as_ref().filter(|bias| bias.dims() != [outputs]) {
            bail!("the bias has the shape {:?}, but the weight has {outputs} outputs", bias.shape());
        }
        Ok(Self { ranks: ranks.clone(), weight, bias })
    }

    fn load(
        ranks: &TensorCommunicator,
        checkpoint: &Checkpoint,
        name: &str,
        split: &Split,
        dim: usize,
    ) -> Result<Self> {
        let (weight, bias, own) =
            (format!("{name}.weight"), format!("{name}.bias"), own_range(ranks, split)?);
        let (shape, dtype) = (checkpoint.shape(&weight)?, checkpoint.stored_dtype(&weight)?);
        if !is_wide_float(dtype) {
            bail!("{weight} is stored as {}, and quantised weights are not supported", dtype.as_str());
        }
        if shape.len() != 2 || shape[dim] != split.features() {
            let features = split.features();
            bail!(
                "{weight} has the shape {shape:?}, but the split needs a matrix with {features} along dimension {dim}"
            );
        }
        let bias = match checkpoint.shape(&bias) {
            Err(_) => None,
            Ok(found) if found != [shape[OUTPUTS]] => {
                bail!("{bias} has the shape {found:?}, but {weight} has {} outputs", shape[OUTPUTS])
            }
            Ok(_) if dim == OUTPUTS => Some(checkpoint.shard(&bias, 0, own.clone())?),
            Ok(_) => Some(checkpoint.tensor(&bias)?),
        };
        Self::new(ranks, checkpoint.shard(&weight, dim, own)?, bias, split, dim)
    }

    /// The input times the transposed weight, over the input's last dimension.
    fn product(&self, input: &Tensor) -> Result<Tensor> {
        let ((outputs, inputs), mut shape) = (self.weight.dims2()?, input.dims().to_vec());
        if shape.pop() != Some(inputs) {
            bail!("the input has the shape {:?}, but this rank's weight has {inputs} inputs", input.shape());
        }
        let rows = input.reshape((shape.iter().product::<usize>(), inputs))?;
        shape.push(outputs);
        rows.matmul(&self.weight.t()?)?.reshape(shape)
    }

    fn add_bias(&self, output: Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => output.broadcast_add(bias),
            None => Ok(output),
        }
    }
}

/// A linear layer of which each rank computes some outputs, from an input that all ranks have.
///
/// [`forward`](Module::forward) returns this rank's outputs, with no communication. Its `backward` sums the input's
/// gradient over the ranks, so all ranks must make the same `backward`.
#[derive(Clone, Debug)]
pub struct ColumnParallelLinear {
    shard: Shard,
    split: Split,
}

impl ColumnParallelLinear {
    /// Reads this rank's outputs of `NAME.weight`, and of `NAME.bias` if the checkpoint has that.
    pub fn load(
        ranks: &TensorCommunicator,
        checkpoint: &Checkpoint,
        name: &str,
        split: &Split,
    ) -> Result<Self> {
        Ok(Self { shard: Shard::load(ranks, checkpoint, name, split, OUTPUTS)?, split: split.clone() })
    }

    /// Takes this rank's outputs of the weight and the bias. To train them, give tensors of `Var`s.
    pub fn new(
        ranks: &TensorCommunicator,
        weight: Tensor,
        bias: Option<Tensor>,
        split: &Split,
    ) -> Result<Self> {
        // Each copy of a shared feature would get only a part of its gradient.
        if weight.track_op() || bias.as_ref().is_some_and(Tensor::track_op) {
            split.check_disjoint("training")?;
        }
        Ok(Self { shard: Shard::new(ranks, weight, bias, split, OUTPUTS)?, split: split.clone() })
    }

    /// This rank's part of the weight.
    pub fn weight(&self) -> &Tensor {
        &self.shard.weight
    }

    /// This rank's part of the bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.shard.bias.as_ref()
    }

    /// All of the layer's outputs, on every rank, as a model's last layer needs.
    pub fn forward_gathered(&self, input: &Tensor) -> Result<Tensor> {
        self.split.check_disjoint("gathering a layer's outputs")?;
        let (ranks, part) = (&self.shard.ranks, self.forward(input)?);
        let whole = ranks.all_gather_uneven(&part.detach(), D::Minus1, &self.split.sizes())?;
        let own = self.split.range(ranks.rank());
        linked(whole, &part, move |gradient| gradient.narrow(D::Minus1, own.start, own.len()))
    }
}

impl Module for ColumnParallelLinear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let ranks = self.shard.ranks.clone();
        let input = linked(input.clone(), input, move |gradient| ranks.all_reduce(gradient, Operator::Sum))?;
        self.shard.add_bias(self.shard.product(&input)?)
    }
}

/// A linear layer of which each rank has some inputs, such as the outputs of a [`ColumnParallelLinear`] with the same
/// split.
///
/// [`forward`](Module::forward) sums the ranks' products and adds the bias, so every rank gets the whole output.
#[derive(Clone, Debug)]
pub struct RowParallelLinear(Shard);

impl RowParallelLinear {
    /// Reads this rank's inputs of `NAME.weight`, and all of `NAME.bias` if the checkpoint has that.
    pub fn load(
        ranks: &TensorCommunicator,
        checkpoint: &Checkpoint,
        name: &str,
        split: &Split,
    ) -> Result<Self> {
        split.check_disjoint("a row-parallel layer")?;
        Shard::load(ranks, checkpoint, name, split, INPUTS).map(Self)
    }

    /// Takes this rank's inputs of the weight, and the whole bias. To train them, give tensors of `Var`s.
    pub fn new(
        ranks: &TensorCommunicator,
        weight: Tensor,
        bias: Option<Tensor>,
        split: &Split,
    ) -> Result<Self> {
        split.check_disjoint("a row-parallel layer")?;
        Shard::new(ranks, weight, bias, split, INPUTS).map(Self)
    }

    /// This rank's part of the weight.
    pub fn weight(&self) -> &Tensor {
        &self.0.weight
    }

    /// The whole bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias.as_ref()
    }

    /// This rank's term of the output, for an [`AllReduceRmsNorm`](crate::AllReduceRmsNorm) or a reduce-scatter to
    /// sum. Only rank 0's has the bias.
    pub fn partial(&self, input: &Tensor) -> Result<Tensor> {
        let product = self.0.product(input)?;
        if self.0.ranks.rank() == 0 { self.0.add_bias(product) } else { Ok(product) }
    }
}

impl Module for RowParallelLinear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let product = self.0.product(input)?;
        let sum = self.0.ranks.all_reduce(&product.detach(), Operator::Sum)?;
        // Every rank adds the bias after the sum, so that every copy of it gets its gradient.
        self.0.add_bias(linked(sum, &product, |gradient| Ok(gradient.clone()))?)
    }
}
