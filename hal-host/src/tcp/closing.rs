//! How connections end.

use std::io::{self, ErrorKind as IoKind, Read};
use std::time::{Duration, Instant};

use weftline_hal_core::{Error, ErrorKind, Rank};

use super::peer::Peer;

/// How long closing waits for other hosts to acknowledge the completed sends.
const LINGER: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_micros(250);

/// Closes each connection once a reset could no longer cost a completed send its retransmission.
pub(super) fn close<'a>(peers: impl Iterator<Item = &'a mut Peer>, buffer: &mut [u8]) {
    let mut open: Vec<_> = peers.filter_map(|peer| Some((peer.socket.take()?, &peer.outbound))).collect();
    let deadline = Instant::now() + LINGER;
    loop {
        open.retain_mut(|(socket, outbound)| {
            let has_ended = match socket.read(buffer) {
                Ok(count) => count == 0,
                Err(error) => !matches!(error.kind(), IoKind::WouldBlock | IoKind::Interrupted),
            };
            !has_ended && !outbound.is_delivered(socket) && Instant::now() < deadline
        });
        if open.is_empty() {
            return;
        }
        std::thread::sleep(GLANCE);
    }
}

/// The error for a request that needs a connection which has ended.
pub(super) fn explain(peer: Rank, cause: &io::Error) -> Error {
    let attempt = format!("reaching {peer} over TCP");
    let error = |kind| Error::new(kind, format!("{attempt}: {cause}"));
    let system = cause.raw_os_error().map(|code| Error::system(&attempt, io::Error::from_raw_os_error(code)));
    match cause.kind() {
        IoKind::UnexpectedEof | IoKind::ConnectionReset | IoKind::BrokenPipe | IoKind::ConnectionRefused => {
            error(ErrorKind::PeerLost)
        }
        _ => system.filter(|error| error.kind() == ErrorKind::Exhausted).unwrap_or_else(|| {
            error(ErrorKind::Network)
                .with_hint("behind a firewall, set WEFTLINE_PORTS to ports that are open")
        }),
    }
    .with_peer(peer)
}
