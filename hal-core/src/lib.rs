//! The contract between Weftline's collectives and the hardware under them.
//!
//! Algorithms write [plans](plan); backends run them. A backend is a [`Backend`] that opens
//! [`Device`]s, and a device has three parts:
//!
//! - [`memory::Memory`] reserves, creates, maps and shares memory.
//! - [`links::Links`] says how the device reaches another one.
//! - [`exec::Executor`] runs plans.
//!
//! Ranks with no link between them talk through a [`net::Provider`].
//!
//! This layer checks little, and its `unsafe` functions state what they rely on. The communicator
//! above it validates what users pass in. The crate `weftline-hal-support` has helpers for implementing
//! these traits.

mod capability;
mod copy;
mod data;
mod device;
mod error;
pub mod exec;
mod fp8;
pub mod interrupt;
pub mod links;
pub mod memory;
mod names;
pub mod net;
pub mod plan;
pub mod plugin;
pub mod reaper;
mod signature;
pub mod topology;
mod units;

pub use capability::{Absent, Capability};
pub use data::{DataType, Element, Operator};
pub use device::{Backend, Device, DeviceInfo, Handles};
pub use error::{Error, ErrorKind, Result};
pub use fp8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use signature::{Algorithm, Collective, Signature};
pub use units::{Address, Bytes, Count, LocalRank, Rank, Stream};
