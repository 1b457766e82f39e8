//! The socket at which `weftline status` asks a process about its jobs.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{self, Socket};

use crate::bootstrap::Directory;
use crate::bootstrap::peer::Name;

/// How the name of a process's status socket starts, in the abstract namespace. The process answers each connection of
/// its own user with a JSON list of [`JobStatus`](crate::JobStatus), one for each of its communicators.
pub const STATUS_SOCKET_PREFIX: &str = "weftline-status-";

/// How long the asker may take to read the answer.
const PATIENCE: Duration = Duration::from_secs(10);

/// Makes the answer for these ranks of the process. It runs on a thread of its own, and may wait for other ranks.
pub(crate) type Reporter = fn(Vec<Directory>) -> Vec<u8>;

pub(super) struct Inspector {
    listener: Socket,
    reporter: Reporter,
}

impl Inspector {
    pub fn new(node: Name, reporter: Reporter) -> io::Result<Self> {
        let name = format!("{STATUS_SOCKET_PREFIX}{:032x}", u128::from_le_bytes(node));
        Ok(Self { listener: Socket::listen_unix(&name)?, reporter })
    }

    /// Answers the askers that are waiting. The call itself never waits.
    pub fn serve(&self, ranks: impl Fn() -> Vec<Directory>) {
        let askers = std::iter::from_fn(|| self.listener.accept().ok()).take(16);
        for asker in askers.filter(Socket::reaches_this_user) {
            let (ranks, reporter) = (ranks(), self.reporter);
            let thread = std::thread::Builder::new().name("weftline-status".into());
            let _ = thread.spawn(move || answer(asker, &reporter(ranks)));
        }
    }
}

fn answer(mut asker: Socket, mut bytes: &[u8]) {
    let deadline = Moment::after(PATIENCE);
    while !bytes.is_empty() && !deadline.has_come() {
        match asker.write(bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(cause) if cause.kind() != ErrorKind::WouldBlock => return,
            Err(_) => _ = sockets::wait(vec![PollFd::new(&asker, PollFlags::OUT)], Some(deadline)),
        }
    }
}
