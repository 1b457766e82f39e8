//! What peers need to reach an endpoint.

use std::fmt;
use std::net::SocketAddr;

use super::listener::Token;

/// Its text is the candidates and then the token, with spaces between them.
pub(super) struct Address {
    /// Where the process listens, best first.
    pub candidates: Vec<SocketAddr>,
    /// Tells the endpoint from the others that share the listener.
    pub token: Token,
}

impl Address {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (candidates, token) = str::from_utf8(bytes).ok()?.rsplit_once(' ')?;
        let candidates = candidates.split(' ').map(str::parse).collect::<Result<_, _>>().ok()?;
        Some(Self { candidates, token: u64::from_str_radix(token, 16).ok()?.to_le_bytes() })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.candidates.iter().try_for_each(|candidate| write!(f, "{candidate} "))?;
        write!(f, "{:x}", u64::from_le_bytes(self.token))
    }
}
