//! Dialling another rank's process, and what a failure says of it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weftline_hal_support::auth;
use weftline_hal_support::sockets::{Caller, Dial, Scope, Way};

use super::connection::{Connection, PURPOSE};
use super::peer::{Name, Peer};
use crate::sync::lock;

/// How long a host may leave the kernel's probes unanswered before a connection to it ends.
pub(super) const KEEP_ALIVE: Duration = Duration::from_secs(3);

/// The address at which a host has proven itself, and the way to it once this process has dialled it.
type Route = (IpAddr, Option<Way>);

#[derive(Clone, Default)]
pub(super) struct Routes(Arc<Mutex<HashMap<Name, Route>>>);

impl Routes {
    pub fn note(&self, host: Name, ip: IpAddr) {
        lock(&self.0).entry(host).or_insert((ip, None));
    }

    fn note_way(&self, host: Name, way: Way) {
        if let Some(ip) = ip_of(&way) {
            let mut routes = lock(&self.0);
            let route = routes.entry(host).or_insert((ip, None));
            route.1 = route.1.take().or((route.0 == ip).then_some(way));
        }
    }
}

type Router = dyn Fn(&[SocketAddr]) -> Vec<Way> + Send + Sync;

#[derive(Clone)]
pub(super) struct Dialler {
    /// This process's host.
    network: Name,
    router: Arc<Router>,
    routes: Routes,
}

impl Dialler {
    pub fn new(network: Name, scope: &Scope, routes: Routes) -> Self {
        Self { network, router: Arc::new(scope.router()), routes }
    }

    pub fn is_local(&self, peer: &Peer) -> bool {
        peer.network == self.network
    }

    /// Once a host has answered at one address, only that one is tried. Another might get round an outage that the
    /// job's data cannot, and hide it.
    pub fn call(&self, peer: &Peer) -> Call {
        let mut ways = if self.is_local(peer) {
            vec![Way::Unix(unix_name(peer.node))]
        } else {
            (self.router)(&peer.addresses)
        };
        let (known, taken) = lock(&self.routes.0).get(&peer.network).cloned().unzip();
        let known = known.filter(|&ip| ways.iter().any(|way| ip_of(way) == Some(ip)));
        ways.retain(|way| known.is_none() || ip_of(way) == known);
        // A way by the named interface that did not work would hold every dial up.
        if matches!(taken, Some(Some(Way::Tcp { device: None, .. }))) {
            ways.sort_by_key(|way| matches!(way, Way::Tcp { device: Some(_), .. }));
        }
        // Any other address may lead to a stranger, whose refusal says nothing.
        let decisive = ways.iter().rfind(|way| ip_of(way) == ip_of(&ways[0])).cloned();
        let caller = Caller {
            secret: secret_of(peer.key),
            purpose: PURPOSE,
            name: 0,
            preface: None,
            keep_alive: Some(KEEP_ALIVE),
        };
        Call {
            dial: Dial::new(ways, caller),
            decisive,
            is_known: known.is_some(),
            host: peer.network,
            routes: self.routes.clone(),
        }
    }
}

/// One try at a process.
pub(super) struct Call {
    pub dial: Dial,
    /// The way whose refusal shows that the process has ended.
    decisive: Option<Way>,
    /// Whether the process's host has ever been reached.
    pub is_known: bool,
    pub host: Name,
    routes: Routes,
}

/// A call that has failed.
pub(super) struct Miss {
    pub cause: io::Error,
    /// Whether the host has answered that the process is not there.
    pub is_refusal: bool,
    /// Whether the host has ever been reached.
    pub is_known: bool,
}

impl Call {
    pub fn advance(&mut self) -> Result<Option<Connection>, Miss> {
        let is_refusal = |dial: &Dial| self.decisive.as_ref().is_some_and(|way| dial.was_refused(way));
        let proven = self.dial.advance().map_err(|cause| Miss {
            cause,
            is_refusal: is_refusal(&self.dial),
            is_known: self.is_known,
        })?;
        Ok(proven.map(|proven| {
            self.routes.note_way(self.host, proven.way);
            Connection::new(proven.socket)
        }))
    }
}

fn ip_of(way: &Way) -> Option<IpAddr> {
    match way {
        Way::Tcp { to, .. } => Some(to.ip()),
        Way::Unix(_) => None,
    }
}

/// The name of a node's socket for the ranks of its host.
pub(super) fn unix_name(node: Name) -> String {
    format!("weftline-{:032x}", u128::from_le_bytes(node))
}

/// The secret of the handshake with the node that has `key`.
pub(super) fn secret_of(key: [u8; 16]) -> [u8; 32] {
    auth::derive(&key, b"node")
}
