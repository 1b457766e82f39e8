//! The place where ranks meet: how to reach its root, and how to start one there.

use std::io::{self, ErrorKind as IoKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use weftline_hal_core::net::AddressFamily;
use weftline_hal_core::{Error, Result};
use weftline_hal_support::auth;
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{self, Caller, Dial, Scope, Socket, Way};

use super::connection::{Connection, PURPOSE};
use super::handover::{self, Handover};
use super::root::{self, RootThread};
use super::user_secret::UserSecret;
use super::{GRACE, JoinOptions, Rendezvous};

/// How long the addresses of a name are used before it is looked up again.
const LOOKUP_EVERY: Duration = Duration::from_secs(1);
/// How often a wait for the root asks its caller whether to go on.
pub(super) const RECHECK: Duration = Duration::from_millis(20);

pub(super) struct Venue {
    /// The root's address as the user gave it, or those of an id.
    pub text: String,
    /// The host and the port of a root address.
    location: Option<(String, u16)>,
    addresses: Vec<SocketAddr>,
    looked_up: Option<Moment>,
    job: String,
    pub secret: [u8; 32],
    /// What `secret` is derived from, if that is the user's secret.
    pub user: Option<UserSecret>,
    /// The first interface that the user has named.
    interface: Option<String>,
    family: Option<AddressFamily>,
    silence: Duration,
    /// The root's thread, if this process has started it at a root address.
    pub root: Option<RootThread>,
}

impl Venue {
    pub fn new(options: &JoinOptions) -> Result<Self> {
        let (text, location, addresses, job, key) = match &options.rendezvous {
            Rendezvous::Id(id) => {
                let text = Vec::from_iter(id.addresses().iter().map(SocketAddr::to_string)).join(" or ");
                (text, None, id.addresses(), String::new(), id.key())
            }
            Rendezvous::Root { address, token, job } => {
                let key = UserSecret::derive(token, format!("root{job}").as_bytes());
                (address.trim().into(), Some(host_and_port(address.trim())?), Vec::new(), job.clone(), key)
            }
        };
        let (secret, user) = key?;
        let interface =
            options.interface.as_ref().and_then(|list| Some(list.split(',').next()?.trim().into()));
        Ok(Self {
            text,
            location,
            addresses,
            looked_up: None,
            job,
            secret,
            user,
            interface,
            family: options.family,
            silence: options.silence,
            root: None,
        })
    }

    /// The address that the user wrote, unless that is a name.
    fn literal(&self) -> Option<IpAddr> {
        self.location.as_ref()?.0.parse().ok()
    }

    /// The loopback address to which the job keeps, if no other host can reach its root. A name such as `localhost`
    /// does not say that, since other hosts may have been given another.
    pub fn loopback(&self) -> Option<IpAddr> {
        let is_confined =
            self.location.is_none() && self.addresses.iter().all(|address| address.ip().is_loopback());
        let ip = self.literal().or(self.addresses.first().filter(|_| is_confined).map(SocketAddr::ip));
        ip.filter(IpAddr::is_loopback).map(loopback_like)
    }

    /// Brings the addresses of a name up to date.
    pub fn look_up(&mut self) -> io::Result<()> {
        let is_stale =
            self.addresses.is_empty() || self.looked_up.is_none_or(|at| at.elapsed() > LOOKUP_EVERY);
        if let Some((host, port)) = self.location.as_ref().filter(|_| is_stale) {
            self.looked_up = Some(Moment::now());
            let found = (host.as_str(), *port).to_socket_addrs();
            self.addresses.clear();
            let dialable = |to: SocketAddr| {
                if to.ip().is_unspecified() { (loopback_like(to.ip()), to.port()).into() } else { to }
            };
            self.addresses.extend(found?.map(dialable));
            // A root that has no address of the user's family is still worth reaching.
            let is_admitted = |to: &SocketAddr| AddressFamily::admits(self.family, to.ip());
            if self.addresses.iter().any(is_admitted) {
                self.addresses.retain(is_admitted);
            }
        }
        Ok(())
    }

    /// Whether this is a root address that leads to this host.
    pub fn is_here(&self) -> bool {
        self.location.is_some() && self.addresses.iter().any(|address| sockets::is_own(address.ip()))
    }

    /// Whether the address would lead to any host that used it, and so says nothing of where the root belongs.
    pub fn is_anywhere(&self) -> bool {
        let is_localhost =
            self.location.as_ref().is_some_and(|(host, _)| host.eq_ignore_ascii_case("localhost"));
        is_localhost || self.literal().is_some_and(|ip| ip.is_loopback() || ip.is_unspecified())
    }

    /// Starts a root at a root address. Unless that is one of this host's own, the root listens on all of them: a name
    /// may mean something else to other hosts, and a gateway may forward the port. If no file holds the user's secret,
    /// the root also hands the secret to this host's ranks. The inner error is a failure to listen.
    pub fn start_root(&mut self, is_lobby: bool) -> Result<io::Result<()>> {
        let Some(&(_, port)) = self.location.as_ref() else { return Ok(Ok(())) };
        let listen = || match self.literal().filter(|&ip| sockets::is_own(ip)) {
            Some(ip) => Socket::listen((ip, port).into(), None),
            None => Scope::listen_everywhere(port),
        };
        // Two processes that start to listen on one port at the same moment can both be refused. After a pause of
        // random length one of them has it.
        let again = |_| {
            std::thread::sleep(Duration::from_micros(
                40 * u64::from(auth::random::<1>().unwrap_or_default()[0]),
            ));
            listen()
        };
        let listener = match listen().or_else(again) {
            Ok(listener) => listener,
            Err(cause) => return Ok(Err(cause)),
        };
        let handover = Handover::unless_saved(self.user.as_ref(), &self.job, port, self.secret)?;
        self.root = Some(root::open(vec![listener], self.secret, handover, is_lobby)?);
        Ok(Ok(()))
    }

    /// Connects to the root, or to this process's own if it is `preferred` or ranks have come to it. A host does not
    /// always reach itself through a gateway. The call gives up when `goes_on` says so.
    pub fn connect(
        &mut self,
        prefers_own: bool,
        goes_on: &mut dyn FnMut() -> bool,
    ) -> io::Result<Connection> {
        let outcome = self.dial(prefers_own, goes_on);
        if self.user.is_some()
            && outcome.as_ref().is_err_and(|cause| cause.kind() == IoKind::PermissionDenied)
            && let Some(port) = self.addresses.first().map(SocketAddr::port)
            && let Some(secret) = handover::take(&self.job, port, Moment::after(GRACE))
        {
            self.secret = secret;
            return self.dial(prefers_own, goes_on);
        }
        outcome
    }

    fn dial(&self, prefers_own: bool, goes_on: &mut dyn FnMut() -> bool) -> io::Result<Connection> {
        let is_own =
            self.root.as_ref().is_some_and(|root| prefers_own || root.has_arrivals()) && !self.is_here();
        let mut ways = match &self.location {
            Some((_, port)) if is_own => vec![SocketAddr::from((Ipv4Addr::LOCALHOST, *port)).into()],
            Some(_) => self.addresses.iter().map(|&to| to.into()).collect(),
            None if self.addresses.len() == 1 => vec![self.addresses[0].into()],
            None => Scope::Everywhere.router()(&self.addresses),
        };
        // The root may be on another network than the named interface, so the routes have the first say.
        let tied = self.interface.clone().map(|name| Scope::Interface(name).router()(&self.addresses));
        ways.extend(
            tied.into_iter()
                .flatten()
                .filter(|way| matches!(way, Way::Tcp { device: Some(_), to } if !to.ip().is_loopback())),
        );
        let caller = Caller {
            secret: self.secret,
            purpose: PURPOSE,
            name: 0,
            preface: None,
            keep_alive: Some(self.silence),
        };
        let mut dial = Dial::new(ways, caller);
        loop {
            if let Some(proven) = dial.advance()? {
                return Ok(Connection::new(proven.socket));
            }
            if !goes_on() {
                return Err(io::Error::new(IoKind::TimedOut, dial.failure()));
            }
            sockets::wait(dial.interests().collect(), Some(Moment::after(RECHECK)));
        }
    }
}

fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

fn host_and_port(text: &str) -> Result<(String, u16)> {
    let parts = text.rsplit_once(':').and_then(|(host, port)| {
        let host = host.trim_start_matches('[').trim_end_matches(']');
        Some((host.to_owned(), port.parse().ok().filter(|&port| port != 0 && !host.is_empty())?))
    });
    parts.ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a root address"))
            .with_hint("write host:port, such as node0:29400 or [fd00::1]:29400")
    })
}
