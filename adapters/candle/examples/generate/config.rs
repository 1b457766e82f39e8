//! A Llama model's `config.json`.

use std::path::Path;

use candle_core::{Error, Result, bail};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub vocab_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    eos_token_id: Option<Tokens>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    /// Where version 5 of transformers puts the two fields above.
    rope_parameters: Option<Rope>,
}

#[derive(Deserialize)]
struct Architecture {
    model_type: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "the eos_token_id is neither a whole number nor a list of them")]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

#[derive(Deserialize)]
struct Rope {
    rope_theta: Option<f64>,
    rope_type: Option<String>,
    /// The older name of `rope_type`.
    r#type: Option<String>,
}

/// A file's text, in whichever form of Unicode an editor has saved it.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes =
        std::fs::read(path).map_err(|cause| Error::msg(format!("reading {}: {cause}", path.display())))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?)
            .map_err(|cause| Error::msg(format!("reading {}: {cause}", path.display())))
    }

    /// Refuses a model that this example would compute wrongly.
    pub fn parse(text: &str) -> Result<Self> {
        let Architecture { model_type } = serde_json::from_str(text).map_err(Error::msg)?;
        if model_type != "llama" {
            bail!("the model_type is {model_type:?}, but this example has only \"llama\"");
        }
        let config: Self = serde_json::from_str(text).map_err(Error::msg)?;
        if let Some(activation) = config.hidden_act.as_ref().filter(|&name| name != "silu") {
            bail!("the hidden_act is {activation:?}, but this example has only \"silu\"");
        }
        let mut kinds = config.ropes().flat_map(|rope| [&rope.rope_type, &rope.r#type]).flatten();
        if let Some(kind) = kinds.find(|&kind| kind != "default") {
            bail!("the rope_type is {kind:?}, but this example does not scale positions");
        }
        drop(kinds);
        if config.num_attention_heads == 0 || config.head_size() == 0 || !config.head_size().is_multiple_of(2)
        {
            bail!("the model needs at least one attention head, of an even size");
        }
        Ok(config)
    }

    fn ropes(&self) -> impl Iterator<Item = &Rope> {
        self.rope_parameters.iter().chain(&self.rope_scaling)
    }

    pub fn rope_theta(&self) -> f64 {
        self.ropes().find_map(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.0)
    }

    pub fn key_value_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// Whether this token ends a text.
    pub fn is_end(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(Tokens::One(end)) => *end == token,
            Some(Tokens::Several(ends)) => ends.contains(&token),
            None => false,
        }
    }
}
