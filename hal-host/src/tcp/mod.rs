//! The plain TCP provider, which needs nothing but sockets.
//!
//! A pair of ranks shares one authenticated connection, which the [connector] makes when either first
//! needs it. It carries [frames](header) of all tags. Each tag is a [flow] with credits of its own, so
//! the connection is always read to its end and no tag waits behind another. A process's endpoints share one
//! [listener], and [park](parking) idle connections when descriptors grow scarce.

mod address;
mod closing;
mod connector;
mod endpoint;
mod flow;
mod header;
mod inbound;
mod listener;
mod message;
mod outbound;
mod parking;
mod peer;
mod reactor;
#[cfg(test)]
mod tests;

use weftline_hal_core::Result;
use weftline_hal_core::net::{Endpoint, EndpointOptions, Nic, Provider};

/// Tagged messages over TCP, on IPv4 or IPv6.
///
/// The provider has no thread, so a pair's first message leaves only once both ends have polled. Connections are
/// authenticated, but not encrypted.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpProvider;

impl Provider for TcpProvider {
    fn name(&self) -> &str {
        "tcp"
    }

    fn nics(&self, options: &EndpointOptions) -> Result<Vec<Nic>> {
        Ok(options.interfaces.clone())
    }

    fn open(&self, options: &EndpointOptions) -> Result<Box<dyn Endpoint>> {
        Ok(Box::new(endpoint::TcpEndpoint::open(options)?))
    }
}
