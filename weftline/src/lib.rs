//! Collectives for CPUs and accelerators that never hang, and name the cause when they fail.
//!
//! ```
//! use weftline::{Builder, Operator};
//!
//! let ranks = Builder::new().backend("host").connect_all(2)?;
//! std::thread::scope(|scope| {
//!     for communicator in &ranks {
//!         scope.spawn(move || {
//!             let mut data = vec![1.0_f32 + communicator.rank().0 as f32; 4];
//!             communicator.all_reduce_in_place(&mut data, Operator::Sum).unwrap();
//!             assert_eq!(data, [3.0; 4]);
//!         });
//!     }
//! });
//! # Ok::<(), weftline::Error>(())
//! ```
//!
//! A [`Builder`] makes [`Communicator`]s. Their blocking calls take slices, [`Buffer`]s and
//! [`Window`]s. An [`Operation`] is any call as data, to queue on a stream or to put in a [`Group`].
//! [`hal`] is the layer under them: devices and their memory, with no collectives.

mod builder;
#[cfg(feature = "cudarc")]
pub mod cuda;
mod discovery;
mod environment;
pub mod hal;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
mod networks;
mod registry;
pub mod topology;

/// Makes the program in `docs/hal.md` a test.
#[cfg(doctest)]
#[doc = include_str!("../../docs/hal.md")]
struct HalPage;

/// Makes the programs in `docs/inference.md` tests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/inference.md")]
struct InferencePage;

/// The text of `weftline/device.h`, by which a kernel uses a [`WindowHandle`]. It is for runtimes that compile kernels as
/// they run: put it before a kernel's source, or give it to the compiler as a header of that name.
pub const DEVICE_HEADER: &str = include_str!("../include/weftline/device.h");

pub use builder::Builder;
pub use discovery::{backend, backend_from_env, backends};
pub use launcher::Launch;
pub use networks::networks;
pub use registry::{load_plugin, plugin_paths, register_backend, register_provider};
pub use weftline_collectives::{
    Algorithms, AllToAllLayout, Block, Buffer, Buffers, Communicator, Completion, DeviceCounts, Exclusions,
    ExpertIndex, ExpertRows, ExpertShape, Experts, Features, Group, JobStatus, LazyWindow, MAX_RANKS,
    MemoryHolding, MemoryLocation, MemoryPurpose, MemoryUsage, Model, Operation, RankState, RankStatus,
    RawRegion, RecordedCall, Reduction, Region, Registration, Report, RmsNorm, STATUS_SOCKET_PREFIX, Scale,
    Tandem, UniqueId, Window, WindowHandle, explain, interruptible, tuning,
};
pub use weftline_hal_core::net::AddressFamily;
pub use weftline_hal_core::{
    Address, Algorithm, Bytes, Collective, DataType, Element, Error, ErrorKind, F8E4M3, F8E5M2, Operator,
    Rank, Result, Stream, bf16, f16,
};
