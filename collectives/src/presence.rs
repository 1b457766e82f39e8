//! Whether a peer is still there, for programs that wait for it by other means.

use weftline_hal_core::{Error, Rank, Result};

use crate::communicator::Communicator;
use crate::diagnosis;

impl Communicator {
    /// Whether `peer` still holds the communicator. If it has dropped it, has exited or is on a lost host, the error
    /// says which.
    ///
    /// Unlike [`Self::status`], this never fails the communicator. Poll it while waiting for the peer outside
    /// Weftline, as in a key-value store, so that the wait does not outlive the peer. Any thread may ask.
    pub fn peer_status(&self, peer: impl Into<Rank>) -> Result<()> {
        let peer = peer.into();
        if peer.index() >= self.size() {
            return Err(Error::invalid(format!("a communicator of {} ranks has no {peer}", self.size())));
        }
        let Some(departure) = self.health.departure(peer) else { return Ok(()) };
        Err(diagnosis::lost(&self.health.bootstrap, peer, departure.fate, "the wait").on_rank(self.rank()))
    }
}
