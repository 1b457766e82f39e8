//! Continues a text with a Llama model that is divided among the ranks. It picks the likeliest token each time.
//!
//! ```sh
//! cargo build --release --example generate
//! weftline run -n 3 -- target/release/examples/generate --prompt "The capital of France is"
//! ```

mod attention;
mod config;
mod hub;
mod llama;

use std::io::Write;
use std::process::ExitCode;

use candle_core::{DType, Error, Result, bail};
use tokenizers::Tokenizer;
use weftline_candle::{Checkpoint, TensorCommunicator};

use crate::config::{Config, read_text};
use crate::llama::Llama;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const USAGE: &str =
    "generate [--model NAME|FOLDER] [--prompt TEXT] [--tokens N] [--dtype f32|f16|bf16] [--ids]";

struct Options {
    model: String,
    prompt: String,
    /// The most tokens to add.
    tokens: usize,
    dtype: DType,
    /// Whether to print the new tokens' numbers after the text.
    prints_ids: bool,
}

fn options() -> std::result::Result<Options, Box<dyn std::error::Error>> {
    let mut arguments = pico_args::Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{USAGE}");
        std::process::exit(0);
    }
    let options = Options {
        model: arguments.opt_value_from_str("--model")?.unwrap_or_else(|| MODEL.into()),
        prompt: arguments
            .opt_value_from_str("--prompt")?
            .unwrap_or_else(|| "The capital of France is".into()),
        tokens: arguments.opt_value_from_str("--tokens")?.unwrap_or(32),
        dtype: arguments.opt_value_from_str("--dtype")?.unwrap_or(DType::F32),
        prints_ids: arguments.contains("--ids"),
    };
    match arguments.finish().first() {
        Some(argument) => Err(format!("unexpected argument {argument:?}").into()),
        None => Ok(options),
    }
}

fn generate(options: &Options) -> Result<()> {
    // The files come first, so that no rank waits in a call while another downloads.
    let folder = hub::folder(&options.model)?;
    let config = Config::read(&folder.join("config.json"))?;
    let path = folder.join("tokenizer.json");
    let mut tokenizer: Tokenizer = read_text(&path)?
        .parse()
        .map_err(|cause| Error::msg(format!("reading {}: {cause}", path.display())))?;
    // A tokenizer may have been saved with the settings of its training, which would cut or pad the prompt.
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;
    let mut unread = tokenizer.encode(options.prompt.as_str(), true).map_err(Error::msg)?.get_ids().to_vec();
    if unread.is_empty() {
        bail!("the prompt is empty");
    }

    let ranks = TensorCommunicator::connect_from_env()?;
    let checkpoint = Checkpoint::open(&folder, options.dtype, ranks.device())?;
    let mut model = Llama::load(&ranks, &checkpoint, &config)?;
    let print = |text: &str| {
        let mut stdout = std::io::stdout();
        if ranks.rank() == 0 {
            stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
        } else {
            Ok(())
        }
    };

    let (mut decoder, mut added) = (tokenizer.decode_stream(true), Vec::new());
    loop {
        for &token in &unread {
            print(&decoder.step(token).map_err(Error::msg)?.unwrap_or_default())?;
        }
        if added.len() == options.tokens || added.last().is_some_and(|&token| config.is_end(token)) {
            break;
        }
        unread = vec![model.next_token(&unread)?];
        added.extend_from_slice(&unread);
    }
    Ok(print(&if options.prints_ids { format!("\n{added:?}\n") } else { "\n".into() })?)
}

fn main() -> ExitCode {
    let (message, status) = match options().map(|options| generate(&options)) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (error.to_string(), 1),
        Err(error) => (format!("{error}\nusage: {USAGE}"), 2),
    };
    eprintln!("generate: {message}");
    ExitCode::from(status)
}
