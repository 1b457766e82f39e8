//! Collective algorithms, the bootstrap and the communicator.
//!
//! # Layers
//!
//! The modules are listed lowest first. Each names only modules that come before it, and a test in `xtask` reads
//! this table to check that. A higher module may add methods to a lower one's type.
//!
//! | Module | Job |
//! |---|---|
//! | `digest` | A hash that is the same on every rank |
//! | `sync` | Locking that survives a panic |
//! | `task_thread` | A thread that runs tasks in order |
//! | `night_watch` | A thread that does a recurring chore for all communicators |
//! | `geometry` | How scratch is divided into channels and queues |
//! | `topology_facts` | The cost model's figures, measured times, and a topology's bottlenecks and rings |
//! | `algorithms` | One rank's plan for each algorithm |
//! | `planner` | Choosing an algorithm, cutting the call into chunks, and caching the result |
//! | `checker` | Proving plans right on symbols |
//! | `explain` | What the planner would do on a given machine |
//! | `bootstrap` | How ranks find each other, agree, and exchange messages outside calls |
//! | `config` | A rank's settings |
//! | `messages` | The notices and queries that a communicator sends over the bootstrap |
//! | `recorder` | The flight recorder, and reports |
//! | `diagnosis` | The wording of failures |
//! | `stalls` | Finding the rank behind a long wait |
//! | `waits` | The time in long waits, and for whom |
//! | `suspenders` | The ranks that wait for the others to suspend |
//! | `job_status` | What every rank of a live job is doing |
//! | `health` | The first failure, the status block, and which peers are gone |
//! | `proxy` | The network proxy |
//! | `memory` | Buffers, registrations, windows and the workspaces of experts |
//! | `survivors` | Agreeing on the ranks that are left |
//! | `dispatcher` | Passing each message of a peer to the state that it concerns |
//! | `setup` | The stages from joining to an attached executor |
//! | `call` | Operations, and how they become work for an executor |
//! | `communicator` | The handle that programs hold, and groups |
//! | `completion` | Waiting for work that outlasts its call |
//! | `presence` | Whether a peer is still there |
//! | `regroup` | Splitting, shrinking and growing |
//! | `suspension` | Giving device memory back, and taking it again |
//! | `tandem` | Long all-reduces on two threads |

mod algorithms;
mod bootstrap;
mod call;
mod checker;
mod communicator;
mod completion;
mod config;
mod diagnosis;
mod digest;
mod dispatcher;
pub mod explain;
mod geometry;
mod health;
mod job_status;
mod memory;
mod messages;
mod night_watch;
mod planner;
mod presence;
mod proxy;
mod recorder;
mod regroup;
mod setup;
mod stalls;
mod survivors;
mod suspenders;
mod suspension;
mod sync;
mod tandem;
mod task_thread;
mod topology_facts;
mod waits;

#[cfg(fuzzing)]
pub use bootstrap::parsers::check_parsers;
pub use bootstrap::{MAX_RANKS, STATUS_SOCKET_PREFIX, UniqueId};
pub use call::{
    AllToAllLayout, Block, Buffers, DeviceCounts, ExpertIndex, ExpertRows, Operation, Reduction, RmsNorm,
    Scale,
};
pub use communicator::{Communicator, Group};
pub use completion::{Completion, interruptible};
pub use config::{Config, Features, Membership};
pub use job_status::{JobStatus, RankState, RankStatus};
pub use memory::{
    Buffer, ExpertShape, Experts, LazyWindow, MemoryHolding, MemoryLocation, MemoryPurpose, MemoryUsage,
    RawRegion, Region, Registration, Window, WindowHandle,
};
pub use planner::{Algorithms, Exclusions};
pub use recorder::{RecordedCall, Report};
pub use tandem::Tandem;
pub use topology_facts::{Model, tuning};
