//! A Llama model, with every matrix divided among the ranks.
//!
//! The embedding, each attention and each MLP end with this rank's term of a sum. The norm that comes next adds the
//! terms to the residual as it normalises, so there is one call for each.

use std::ops::Range;

use candle_core::{DType, Module, Result, Tensor, bail};
use weftline_candle::{
    AllReduceRmsNorm, Checkpoint, ColumnParallelLinear, RowParallelLinear, Split, TensorCommunicator,
};

use super::attention::{Attention, Positions};
use super::config::Config;

struct Layer {
    attention_norm: AllReduceRmsNorm,
    attention: Attention,
    mlp_norm: AllReduceRmsNorm,
    gate: ColumnParallelLinear,
    up: ColumnParallelLinear,
    down: RowParallelLinear,
}

pub struct Llama<'a> {
    ranks: &'a TensorCommunicator,
    config: &'a Config,
    /// The tokens whose rows of the embedding this rank has.
    vocabulary: Range<usize>,
    embedding: Tensor,
    layers: Vec<Layer>,
    last_norm: AllReduceRmsNorm,
    head: ColumnParallelLinear,
    /// The number of tokens in the layers' caches.
    past: usize,
}

impl<'a> Llama<'a> {
    pub fn load(ranks: &'a TensorCommunicator, checkpoint: &Checkpoint, config: &'a Config) -> Result<Self> {
        let hidden = Split::even(config.intermediate_size, ranks.size())?;
        let vocabulary = Split::even(config.vocab_size, ranks.size())?;
        let column = |name: &str, split| ColumnParallelLinear::load(ranks, checkpoint, name, split);
        let norm = |name: &str| {
            AllReduceRmsNorm::new(ranks, checkpoint.tensor(&format!("{name}.weight"))?, config.rms_norm_eps)
        };
        let layer = |index| {
            let name = |part| format!("model.layers.{index}.{part}");
            Ok(Layer {
                attention_norm: norm(&name("input_layernorm"))?,
                attention: Attention::load(ranks, checkpoint, &name("self_attn"), config)?,
                mlp_norm: norm(&name("post_attention_layernorm"))?,
                gate: column(&name("mlp.gate_proj"), &hidden)?,
                up: column(&name("mlp.up_proj"), &hidden)?,
                down: RowParallelLinear::load(ranks, checkpoint, &name("mlp.down_proj"), &hidden)?,
            })
        };
        let embedding = column("model.embed_tokens", &vocabulary)?;
        Ok(Self {
            ranks,
            config,
            vocabulary: vocabulary.range(ranks.rank()),
            embedding: embedding.weight().clone(),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            last_norm: norm("model.norm")?,
            head: if config.tie_word_embeddings { embedding } else { column("lm_head", &vocabulary)? },
            past: 0,
        })
    }

    /// This rank's term of the tokens' embeddings: the rows that it has, and zeros for the others.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let (own, device) = (&self.vocabulary, self.ranks.device());
        let is_own = |&token: &u32| own.contains(&(token as usize));
        let rows = tokens.iter().map(|token| if is_own(token) { token - own.start as u32 } else { 0 });
        let factors = Tensor::from_iter(tokens.iter().map(|token| f32::from(is_own(token))), device)?;
        let found = self.embedding.index_select(&Tensor::from_iter(rows, device)?, 0)?;
        found.broadcast_mul(&factors.to_dtype(found.dtype())?.unsqueeze(1)?)
    }

    /// Reads more tokens, and returns the logits of the one that follows them, on the CPU.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let Config { vocab_size, max_position_embeddings, .. } = *self.config;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
            bail!("the tokenizer gave the token {token}, but the model has only {vocab_size}");
        }
        if self.past + tokens.len() > max_position_embeddings {
            bail!("the text is longer than the model's {max_position_embeddings} positions");
        }
        let mut partial = self.embed(tokens)?;
        let positions =
            Positions::new(self.config, self.past, tokens.len(), partial.dtype(), partial.device())?;
        let mut residual = partial.zeros_like()?;
        let mut normed;
        for layer in &mut self.layers {
            (normed, residual) = layer.attention_norm.forward_residual(&partial, &residual)?;
            partial = layer.attention.partial(&normed, &positions)?;
            (normed, residual) = layer.mlp_norm.forward_residual(&partial, &residual)?;
            partial =
                layer.down.partial(&(layer.gate.forward(&normed)?.silu()? * layer.up.forward(&normed)?)?)?;
        }
        self.past += tokens.len();
        let last = tokens.len() - 1;
        (normed, _) = self.last_norm.forward_residual(&partial.get(last)?, &residual.get(last)?)?;
        self.ranks.to_cpu(&self.head.forward_gathered(&normed)?)?.to_dtype(DType::F32)?.to_vec1()
    }

    /// Reads more tokens, and returns the likeliest next one. All ranks have the same logits, so they agree.
    pub fn next_token(&mut self, tokens: &[u32]) -> Result<u32> {
        let logits = self.logits(tokens)?;
        if logits.iter().any(|logit| !logit.is_finite()) {
            bail!("the model's output is not finite; try --dtype f32");
        }
        Ok((0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best })
            as u32)
    }
}
