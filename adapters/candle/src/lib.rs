//! Collectives on [candle](candle_core)'s tensors, and tensor-parallel layers, for the CPU and for CUDA.
//!
//! ```no_run
//! use candle_core::{DType, Module, Tensor};
//! use weftline_candle::{Checkpoint, ColumnParallelLinear, RowParallelLinear, Split, TensorCommunicator};
//!
//! let ranks = TensorCommunicator::connect_from_env()?;
//! let checkpoint = Checkpoint::open("model.safetensors", DType::F32, ranks.device())?;
//! let hidden = Split::even(1536, ranks.size())?;
//! let up = ColumnParallelLinear::load(&ranks, &checkpoint, "mlp.up_proj", &hidden)?;
//! let down = RowParallelLinear::load(&ranks, &checkpoint, "mlp.down_proj", &hidden)?;
//!
//! let input = Tensor::ones((1, 576), DType::F32, ranks.device())?;
//! let output = down.forward(&up.forward(&input)?.gelu()?)?;
//! println!("{}", ranks.to_cpu(&output)?);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! A [`TensorCommunicator`] has the collectives. A [`Split`] says which of a layer's features each rank has, and a
//! [`Checkpoint`] reads only those. [`AllReduceRmsNorm`] joins a layer's all-reduce with the norm that follows it.

mod call;
mod checkpoint;
mod collectives;
mod communicator;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod gradient;
mod linear;
mod norm;
mod split;

/// Compiles the programs in `docs/candle.md`.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct CandlePage;

pub use checkpoint::Checkpoint;
pub use communicator::{TensorCommunicator, builder};
pub use linear::{ColumnParallelLinear, RowParallelLinear};
pub use norm::AllReduceRmsNorm;
pub use split::Split;
pub use weftline::{self, Operator};
