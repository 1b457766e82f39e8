//! The exporter's handle of a shared buffer.

use std::io::ErrorKind;
use std::sync::Arc;
use std::thread::JoinHandle;

use weftline_hal_core::memory::Access;
use weftline_hal_core::{Error, Result};

use super::connect::{self, NO_SECRET};
use super::server::{Bell, Listener, Server};
use super::source::{Source, Terms};
use super::ticket::{Contents, Process, Ticket};
use crate::auth;
use crate::sockets::{self, Ports, Scope, Socket, Way};

/// A buffer that other processes of this user can [import](super::Import), for as long as this value lives.
///
/// The buffer's owner goes on using it, and never waits for an importer. Dropping the offer ends new imports and
/// further changes. Importers keep the memory that they have mapped.
#[must_use = "dropping an offer withdraws it"]
pub struct Offer {
    ticket: Ticket,
    bell: Arc<Bell>,
    server: Option<JoinHandle<()>>,
    pid: u32,
}

impl Offer {
    /// Offers a buffer to processes of this host that have its [ticket](Self::ticket). `access` is the most that they
    /// may ask for.
    pub fn new(buffer: impl Into<Source>, access: Access) -> Result<Self> {
        Self::start(buffer.into(), access, Vec::new())
    }

    /// Like [`Self::new`], and any process of this user and host can also open it by `name`, which has 1 to 64 bytes.
    /// A name that is in use is an error. It is free again once the offer is dropped or its process has ended.
    pub fn named(name: &str, buffer: impl Into<Source>, access: Access) -> Result<Self> {
        let path = connect::socket_of(name)?;
        let socket = Socket::listen_unix(&path).map_err(|cause| match cause.kind() {
            ErrorKind::AddrInUse => match Socket::connect(&Way::Unix(path)) {
                Ok(holder) if !holder.reaches_this_user() => connect::squatted(name),
                _ => Error::invalid(format!("a buffer is offered as {name:?} already"))
                    .with_hint("drop that offer, or choose another name"),
            },
            _ => Error::system(format!("offering a buffer as {name:?}"), cause),
        })?;
        Self::start(buffer.into(), access, vec![Listener { socket, secret: Some(NO_SECRET), is_local: true }])
    }

    /// Like [`Self::new`], and the ticket also works on the other hosts of the device's fabric, such as an NVLink
    /// domain. It is an error if the device has no fabric handles.
    ///
    /// The offer listens on TCP: on the first interface of `WEFTLINE_IFACE` and a port of `WEFTLINE_PORTS`, if those
    /// are set, and otherwise on all addresses and any port.
    pub fn across_hosts(buffer: impl Into<Source>, access: Access) -> Result<Self> {
        let source = buffer.into();
        source.form(Terms { access, is_local: false }, &mut Vec::new())?;
        let setting = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let scope = Scope::new(setting("WEFTLINE_IFACE").as_deref(), None)?;
        let ports: Ports = (setting("WEFTLINE_PORTS").map(|range| sockets::parse_ports(&range)).transpose())
            .map_err(|error| error.during("WEFTLINE_PORTS"))?;
        let listener = |socket| Listener { socket, secret: None, is_local: false };
        Self::start(source, access, scope.listen(&ports)?.into_iter().map(listener).collect())
    }

    fn start(source: Source, access: Access, mut listeners: Vec<Listener>) -> Result<Self> {
        if access == Access::None {
            return Err(Error::invalid("a buffer is offered for reading, or for reading and writing"));
        }
        // A buffer that cannot be shared fails here, and not in each importer.
        (source.form(Terms { access, is_local: true }, &mut Vec::new()))
            .map_err(|error| error.during("offering a buffer"))?;
        let remote = listeners.iter().filter(|listener| !listener.is_local);
        let bound = Vec::from_iter(remote.flat_map(|listener| listener.socket.local_address()));
        let ticket = Ticket(Contents {
            id: auth::random()?,
            secret: auth::random()?,
            backend: source.device().info().backend.clone(),
            exporter: Process::this(),
            addresses: sockets::candidates(&bound, None),
        });
        let failed = |cause| Error::system("offering a buffer", cause);
        let socket = Socket::listen_unix(&ticket.socket_name()).map_err(failed)?;
        listeners.push(Listener { socket, secret: None, is_local: true });
        let bell = Arc::new(Bell::new().map_err(failed)?);
        let server = Server::new(source, access, ticket.clone(), listeners, bell.clone());
        let thread = std::thread::Builder::new().name("weftline-offer".into());
        let server = Some(thread.spawn(|| server.run()).map_err(failed)?);
        Ok(Self { ticket, bell, server, pid: std::process::id() })
    }

    /// What an importer [opens](super::Import::open). It serves any number of them.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let server = self.server.take();
        if self.pid != std::process::id() {
            // A forked child has no such thread.
            return std::mem::forget(server);
        }
        // The thread waits for no importer, so it ends at once, and the name is free when this returns.
        self.bell.stop();
        server.map(JoinHandle::join);
    }
}
