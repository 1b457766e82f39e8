//! The example's model, with small random weights.

#[path = "../../examples/generate/attention.rs"]
mod attention;
#[path = "../../examples/generate/config.rs"]
#[expect(dead_code, reason = "only the example reads files and ends texts")]
mod config;
#[path = "../../examples/generate/llama.rs"]
#[expect(dead_code, reason = "only the example picks tokens")]
mod llama;

use std::collections::HashMap;
use std::sync::OnceLock;

use candle_core::{DType, Device, Result, Tensor};
use weftline_candle::{Checkpoint, TensorCommunicator};

use self::config::Config;
use self::llama::Llama;
use crate::{assert_fails, assert_near, noise, on_ranks, on_threads};

const CONFIG: &str = r#"{
    "model_type": "llama", "hidden_size": 24, "intermediate_size": 31, "vocab_size": 50, "num_hidden_layers": 1,
    "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 5, "rms_norm_eps": 1e-5,
    "rope_scaling": null
}"#;

#[test]
fn any_number_of_ranks_gives_the_logits_of_one() -> Result<()> {
    let shapes: [(&str, &[usize]); 12] = [
        ("model.embed_tokens", &[50, 24]),
        ("model.layers.0.input_layernorm", &[24]),
        ("model.layers.0.self_attn.q_proj", &[24, 24]),
        ("model.layers.0.self_attn.k_proj", &[8, 24]),
        ("model.layers.0.self_attn.v_proj", &[8, 24]),
        ("model.layers.0.self_attn.o_proj", &[24, 24]),
        ("model.layers.0.post_attention_layernorm", &[24]),
        ("model.layers.0.mlp.gate_proj", &[31, 24]),
        ("model.layers.0.mlp.up_proj", &[31, 24]),
        ("model.layers.0.mlp.down_proj", &[24, 31]),
        ("model.norm", &[24]),
        ("lm_head", &[50, 24]),
    ];
    let (file, config, mut tensors) =
        (tempfile::NamedTempFile::new()?, Config::parse(CONFIG)?, HashMap::new());
    for (seed, (name, shape)) in shapes.into_iter().enumerate() {
        tensors.insert(format!("{name}.weight"), (noise(seed, shape)? * 0.5)?);
    }
    candle_core::safetensors::save(&tensors, file.path())?;

    let logits = |ranks: &TensorCommunicator, steps: &[&[u32]]| {
        let mut model =
            Llama::load(ranks, &Checkpoint::open(file.path(), DType::F32, ranks.device())?, &config)?;
        let last = steps.iter().try_fold(Vec::new(), |_, tokens| model.logits(tokens))?;
        assert_fails(model.logits(&[0]), "longer than the model's 5 positions");
        Tensor::new(last, &Device::Cpu)
    };
    // One rank reads all tokens at once, so this checks the others' caches too.
    let expected = OnceLock::new();
    on_threads(1, |ranks| logits(ranks, &[&[3, 49, 20, 0, 35]]).map(|logits| _ = expected.set(logits)));
    let compare = |ranks: &TensorCommunicator| {
        assert_near(&logits(ranks, &[&[3, 49], &[20, 0], &[35]])?, expected.get().unwrap(), 1e-4)
    };
    on_ranks(compare);
    on_threads(4, compare);
    Ok(())
}

#[test]
fn another_architecture_is_refused() {
    assert_fails(Config::parse(r#"{"model_type": "gpt2"}"#), "\"gpt2\"");
    assert_fails(Config::parse(&CONFIG.replace("null", r#"{"rope_type": "llama3"}"#)), "\"llama3\"");
}
