//! NCCL's C interface on Weftline. `include/nccl.h` declares it, and `docs/nccl.md` describes it.
//!
//! Every exported function has the same safety contract, which is NCCL's: each pointer that is not null
//! is valid for what the header says is read or written through it, a stream is a live one of the
//! communicator's device, and buffers stay untouched until the work has ended. Handles are numbers
//! that are looked up, so a wrong one is an error.

mod boundary;
mod call_config;
mod calls;
mod comm;
mod creation;
mod extensions;
mod group;
mod growth;
mod lifetime;
mod memory;
mod one_sided;
mod selection;
mod settings;
mod signals;
mod suspension;
mod teams;
mod types;
mod unsupported;
mod versioned;
mod windows;
