//! The handshake by which both ends of a connection prove that they know a secret, without sending it.
//!
//! ```text
//! both       magic, wire version, role, name, nonce
//! dialer     HMAC-SHA256(secret, purpose, role, both greetings)
//! acceptor   the same for its role, or zeros if the dialer's proof was wrong
//! ```
//!
//! The acceptor proves itself last, so that merely connecting yields nothing to guess a weak secret
//! against. What follows the handshake is neither encrypted nor signed.

use std::io::{self, ErrorKind, Read, Write};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use weftline_hal_core::{Error, Result};

/// The version of the wire protocol, which changes with the form of anything that ranks send each other.
pub const WIRE_VERSION: u16 = 4;

const MAGIC: &[u8; 8] = b"WEFTLINE";
const VERSION_AT: usize = MAGIC.len();
const ROLE_AT: usize = VERSION_AT + 2;
const NAME_AT: usize = ROLE_AT + 1;
const NONCE_AT: usize = NAME_AT + 4;
const GREETING: usize = NONCE_AT + 16;
const TOTAL: usize = GREETING + 32;

/// Bytes from the operating system's random number generator.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::system("drawing random bytes", io::Error::other(cause.to_string())))?;
    Ok(bytes)
}

/// A key that depends on `secret` and `label`, and reveals nothing of `secret`.
pub fn derive(secret: &[u8], label: &[u8]) -> [u8; 32] {
    keyed(secret).chain_update(label).finalize().into_bytes().into()
}

fn keyed(secret: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(secret).expect("HMAC takes keys of any length")
}

/// An end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The end that connected.
    Dialer,
    /// The end that listened.
    Acceptor,
}

/// One end's part of the exchange. It owns no socket and never waits.
pub struct Handshake {
    role: Role,
    key: [u8; 32],
    ours: [u8; TOTAL],
    theirs: [u8; TOTAL],
    /// How much of `ours` may be sent so far.
    released: usize,
    sent: usize,
    received: usize,
}

impl Handshake {
    /// Starts an exchange. Both ends must give the same `secret` and `purpose`; `name`, usually the
    /// rank, is told to the other end.
    pub fn new(role: Role, secret: &[u8], purpose: &str, name: u32) -> Result<Self> {
        let mut ours = [0; TOTAL];
        ours[..VERSION_AT].copy_from_slice(MAGIC);
        ours[VERSION_AT..ROLE_AT].copy_from_slice(&WIRE_VERSION.to_le_bytes());
        ours[ROLE_AT] = role as u8;
        ours[NAME_AT..NONCE_AT].copy_from_slice(&name.to_le_bytes());
        ours[NONCE_AT..GREETING].copy_from_slice(&random::<16>()?);
        let key = derive(secret, purpose.as_bytes());
        Ok(Self { role, key, ours, theirs: [0; TOTAL], released: GREETING, sent: 0, received: 0 })
    }

    /// Whether the exchange waits for the stream to take bytes, rather than to give them.
    pub fn wants_to_write(&self) -> bool {
        self.sent < self.released
    }

    /// Whether this end has released its proof, after which the other end may count on the connection.
    pub fn is_committed(&self) -> bool {
        self.released == TOTAL
    }

    /// Goes as far as a non-blocking `stream` allows, and reads nothing beyond the handshake. Returns
    /// the other end's name once it is proven, which ends the exchange.
    ///
    /// # Errors
    /// The stream's own, or one for which [`is_refusal`] holds: [`ErrorKind::InvalidData`] if the other
    /// end speaks another protocol, [`ErrorKind::Unsupported`] if it speaks another version, and
    /// [`ErrorKind::PermissionDenied`] if it has another secret.
    pub fn advance(&mut self, stream: &mut (impl Read + Write)) -> io::Result<Option<u32>> {
        while self.sent < TOTAL || self.received < TOTAL {
            match self.step(stream) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                other => other?,
            }
        }
        if !self.is_proven() {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "the other end has a different secret"));
        }
        Ok(Some(u32::from_le_bytes(std::array::from_fn(|i| self.theirs[NAME_AT + i]))))
    }

    fn step(&mut self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let moved = |count| match count {
            0 => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection closed during the handshake")),
            count => Ok(count),
        };
        if self.wants_to_write() {
            self.sent += moved(stream.write(&self.ours[self.sent..self.released])?)?;
            return Ok(());
        }
        self.received += moved(stream.read(&mut self.theirs[self.received..])?)?;
        self.check_greeting()?;
        let due = if self.role == Role::Dialer { GREETING } else { TOTAL };
        if self.released < TOTAL && self.received >= due {
            if self.role == Role::Dialer || self.is_proven() {
                let proof = self.proof(&self.ours, &self.theirs).finalize().into_bytes();
                self.ours[GREETING..].copy_from_slice(&proof);
            }
            self.released = TOTAL;
        }
        Ok(())
    }

    fn check_greeting(&self) -> io::Result<()> {
        let foreign = || io::Error::new(ErrorKind::InvalidData, "the other end is not Weftline");
        if !MAGIC.starts_with(&self.theirs[..self.received.min(VERSION_AT)]) {
            return Err(foreign());
        }
        if self.received <= ROLE_AT {
            return Ok(());
        }
        let version = u16::from_le_bytes([self.theirs[VERSION_AT], self.theirs[VERSION_AT + 1]]);
        if version != WIRE_VERSION {
            let message = format!("the other end speaks wire version {version}, and this one {WIRE_VERSION}");
            return Err(io::Error::new(ErrorKind::Unsupported, message));
        }
        // Demanding the opposite role also stops our own bytes from being reflected back as a proof.
        if self.theirs[ROLE_AT] != self.ours[ROLE_AT] ^ 1 { Err(foreign()) } else { Ok(()) }
    }

    fn proof(&self, prover: &[u8; TOTAL], verifier: &[u8; TOTAL]) -> Hmac<Sha256> {
        keyed(&self.key).chain_update(&prover[..GREETING]).chain_update(&verifier[..GREETING])
    }

    fn is_proven(&self) -> bool {
        self.proof(&self.theirs, &self.ours).verify_slice(&self.theirs[GREETING..]).is_ok()
    }
}

/// Whether a dialer's `error` shows that the one it wanted does not listen at that address, so that
/// trying again cannot help.
pub fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::{ConnectionRefused, InvalidData, PermissionDenied, Unsupported};
    // The kernel's own refusals of permission come from this host's firewall or routes.
    let is_verdict = matches!(error.kind(), InvalidData | PermissionDenied | Unsupported);
    error.kind() == ConnectionRefused || is_verdict && error.raw_os_error().is_none()
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn pair() -> (UnixStream, UnixStream) {
        let (a, b) = UnixStream::pair().unwrap();
        a.set_nonblocking(true).unwrap();
        b.set_nonblocking(true).unwrap();
        (a, b)
    }

    fn meet(mut dialer: Handshake) -> [Result<Option<u32>, ErrorKind>; 2] {
        let mut acceptor = Handshake::new(Role::Acceptor, b"secret", "test", 7).unwrap();
        let (mut a, mut b) = pair();
        let mut outcome = [Ok(None), Ok(None)];
        for _ in 0..3 {
            let ends = [(&mut dialer, &mut a), (&mut acceptor, &mut b)];
            for ((end, stream), outcome) in ends.into_iter().zip(&mut outcome) {
                if *outcome == Ok(None) {
                    *outcome = end.advance(stream).map_err(|error| error.kind());
                }
            }
        }
        outcome
    }

    fn dialer(secret: &[u8], purpose: &str) -> Handshake {
        Handshake::new(Role::Dialer, secret, purpose, 3).unwrap()
    }

    #[test]
    fn both_ends_learn_each_others_names() {
        assert_eq!(meet(dialer(b"secret", "test")), [Ok(Some(7)), Ok(Some(3))]);
    }

    #[test]
    fn another_secret_or_purpose_is_refused_at_both_ends() {
        assert_eq!(meet(dialer(b"other", "test")), [Err(ErrorKind::PermissionDenied); 2]);
        assert_eq!(meet(dialer(b"secret", "other")), [Err(ErrorKind::PermissionDenied); 2]);
    }

    #[test]
    fn the_greeting_is_checked() {
        use ErrorKind::{InvalidData, Unsupported};
        for (at, kind) in [(0, InvalidData), (VERSION_AT, Unsupported), (ROLE_AT, InvalidData)] {
            let mut odd = dialer(b"secret", "test");
            odd.ours[at] ^= 1;
            assert_eq!(meet(odd)[1], Err(kind));
        }
    }
}
