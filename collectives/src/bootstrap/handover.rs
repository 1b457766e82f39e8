//! How ranks on one host share a secret when they have neither a token nor a [file](super::user_secret).
//!
//! The root's process hands its secret out over a Unix socket. The kernel tells each end which user the other is, so
//! no other user can take the secret, or pass one off as the root's.

use std::io::{ErrorKind, Read, Write};

use rustix::event::{PollFd, PollFlags};
use weftline_hal_core::{Error, Result};
use weftline_hal_support::auth;
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{self, Socket, Way};

use super::user_secret::UserSecret;

/// The root's listener, which hands the secret out.
pub(super) struct Handover {
    listener: Socket,
    secret: [u8; 32],
}

impl Handover {
    /// Offers `secret` to this user's ranks of `job`, whose root has `port`, if it comes from a `user` with no file.
    pub fn unless_saved(
        user: Option<&UserSecret>,
        job: &str,
        port: u16,
        secret: [u8; 32],
    ) -> Result<Option<Self>> {
        let listen = |_| Socket::listen_unix(&location(job, port)).map(|listener| Self { listener, secret });
        user.filter(|user| user.file.is_err()).map(listen).transpose().map_err(|cause| {
            Error::system("offering a secret to this host's ranks", cause).with_hint("set WEFTLINE_TOKEN")
        })
    }

    /// The descriptor to poll before the next [`Self::serve`].
    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.listener, PollFlags::IN)
    }

    /// Answers one rank that is waiting.
    pub fn serve(&self) {
        if let Ok(mut rank) = self.listener.accept()
            && rank.reaches_this_user()
        {
            // A new socket has room for the secret, so the write fails only if the rank has gone.
            let _ = rank.write_all(&self.secret);
        }
    }
}

/// The secret that a root of this user offers on this host, if there is one.
pub(super) fn take(job: &str, port: u16, until: Moment) -> Option<[u8; 32]> {
    let mut root = Socket::connect(&Way::Unix(location(job, port))).ok().filter(Socket::reaches_this_user)?;
    let mut secret = [0; 32];
    loop {
        sockets::wait(vec![PollFd::new(&root, PollFlags::IN)], Some(until));
        match root.read_exact(&mut secret) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock && !until.has_come() => {}
            outcome => return outcome.ok().map(|()| secret),
        }
    }
}

fn location(job: &str, port: u16) -> String {
    let name = auth::derive(job.as_bytes(), &port.to_le_bytes());
    format!("weftline-{:032x}", u128::from_le_bytes(std::array::from_fn(|i| name[i])))
}
