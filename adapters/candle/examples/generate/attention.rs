//! Grouped-query attention over this rank's heads, with their own cache of keys and values.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use weftline_candle::{Checkpoint, ColumnParallelLinear, RowParallelLinear, Split, TensorCommunicator};

use super::config::Config;

/// What all layers need to know of the new tokens' positions.
pub struct Positions {
    /// The rotary embedding's factors, each of the shape (tokens, head size / 2).
    cos: Tensor,
    sin: Tensor,
    /// Minus infinity where a token must not see a later one, in the shape (tokens, all tokens so far).
    mask: Tensor,
}

impl Positions {
    /// For `tokens` tokens that come after `past` others.
    pub fn new(config: &Config, past: usize, tokens: usize, dtype: DType, device: &Device) -> Result<Self> {
        let (half, theta, all) = (config.head_size() / 2, config.rope_theta(), past + tokens);
        let angle =
            |index: usize| (past + index / half) as f64 / theta.powf((index % half) as f64 / half as f64);
        let table = |function: fn(f64) -> f64| {
            let values = (0..tokens * half).map(|index| function(angle(index)) as f32);
            Tensor::from_vec(values.collect(), (tokens, half), device)?.to_dtype(dtype)
        };
        let hidden = |index: usize| if index % all > past + index / all { f32::NEG_INFINITY } else { 0.0 };
        let mask = Tensor::from_vec((0..tokens * all).map(hidden).collect(), (tokens, all), device)?;
        Ok(Self { cos: table(f64::cos)?, sin: table(f64::sin)?, mask })
    }

    fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        let halves = heads.chunk(2, D::Minus1)?;
        let first = (halves[0].broadcast_mul(&self.cos)? - halves[1].broadcast_mul(&self.sin)?)?;
        let second = (halves[1].broadcast_mul(&self.cos)? + halves[0].broadcast_mul(&self.sin)?)?;
        Tensor::cat(&[first, second], D::Minus1)?.contiguous()
    }
}

pub struct Attention {
    query: ColumnParallelLinear,
    key: ColumnParallelLinear,
    value: ColumnParallelLinear,
    output: RowParallelLinear,
    head_size: usize,
    /// For each of this rank's query heads, which of its key-value heads that reads.
    groups: Tensor,
    /// The keys and values so far, each of the shape (key-value heads, tokens, head size).
    cache: Option<(Tensor, Tensor)>,
}

impl Attention {
    pub fn load(
        ranks: &TensorCommunicator,
        checkpoint: &Checkpoint,
        name: &str,
        config: &Config,
    ) -> Result<Self> {
        let (heads, shared, head_size) =
            (config.num_attention_heads, config.key_value_heads(), config.head_size());
        let queries = Split::heads(heads, head_size, ranks.size())?;
        let keys = Split::key_value_heads(heads, shared, head_size, ranks.size())?;
        let (own, first_key) = (queries.range(ranks.rank()), keys.range(ranks.rank()).start / head_size);
        let groups =
            own.step_by(head_size).map(|start| (start / head_size / (heads / shared) - first_key) as u32);
        let column =
            |part, split| ColumnParallelLinear::load(ranks, checkpoint, &format!("{name}.{part}"), split);
        Ok(Self {
            query: column("q_proj", &queries)?,
            key: column("k_proj", &keys)?,
            value: column("v_proj", &keys)?,
            output: RowParallelLinear::load(ranks, checkpoint, &format!("{name}.o_proj"), &queries)?,
            head_size,
            groups: Tensor::from_iter(groups, ranks.device())?,
            cache: None,
        })
    }

    /// This rank's term of the output, for an input of the shape (tokens, width).
    pub fn partial(&mut self, input: &Tensor, positions: &Positions) -> Result<Tensor> {
        let tokens = input.dim(0)?;
        let heads = |layer: &ColumnParallelLinear| {
            layer.forward(input)?.reshape((tokens, (), self.head_size))?.transpose(0, 1)?.contiguous()
        };
        let queries = positions.rotate(&heads(&self.query)?)?;
        let (mut keys, mut values) = (positions.rotate(&heads(&self.key)?)?, heads(&self.value)?);
        if let Some((past_keys, past_values)) = &self.cache {
            (keys, values) = (Tensor::cat(&[past_keys, &keys], 1)?, Tensor::cat(&[past_values, &values], 1)?);
        }
        let (keys, values) = &*self.cache.insert((keys, values));

        let scores = queries.matmul(&keys.index_select(&self.groups, 0)?.t()?)?.to_dtype(DType::F32)?;
        let scores = (scores / (self.head_size as f64).sqrt())?.broadcast_add(&positions.mask)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let weights = weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?.to_dtype(input.dtype())?;
        let mixed = weights.matmul(&values.index_select(&self.groups, 0)?)?;
        self.output.partial(&mixed.transpose(0, 1)?.reshape((tokens, ()))?)
    }
}
