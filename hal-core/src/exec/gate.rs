//! Gates: how the owner of a window makes sure that no more puts land in it.
//!
//! A rank has a gate for each window and peer, in its own device's memory. A piece of a put adds 1 to
//! [`Gate::inside`], takes a sequentially consistent fence, and moves its data only if [`Gate::closed`] is 0.
//! It then releases its writes and subtracts the 1. Whoever sets `closed`, and then reads an `inside` of 0,
//! knows that the last put has landed.

use std::sync::atomic::AtomicU64;

/// The two words of a gate. All zeroes is open and idle.
#[repr(C)]
pub struct Gate {
    /// Set by a host, for good.
    pub closed: AtomicU64,
    /// How many pieces are passing. Only the device that holds the gate updates it.
    pub inside: AtomicU64,
}
