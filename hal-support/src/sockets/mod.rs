//! Sockets for ranks that must find each other on a network which nobody has described.
//!
//! No single address of a host is sure to be the one that its peers reach. So a rank listens within a [`Scope`], and
//! offers the addresses there as candidates. A peer [dials](Dial) them together, and keeps the first at which the rank
//! proves itself.

mod dial;
mod forks;
mod interfaces;
mod scope;
mod socket;
mod ties;

pub use self::dial::{Caller, Dial, Proven, Way};
pub use self::interfaces::{candidates, interface_nics, interface_nics_of, is_own, namespace};
pub use self::scope::{Ports, Scope, parse_ports};
pub use self::socket::{Socket, is_exhaustion, wait};
