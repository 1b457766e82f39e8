//! This host's share of the job that a command starts, given the `WEFTLINE_*` variables that the user has set.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use weftline::{Error, Launch, MAX_RANKS, Result};

use crate::run::rank_count;

/// Where this host's ranks belong in a job across hosts.
#[derive(Default, clap::Args)]
pub struct Place {
    /// The number of hosts, each of which starts as many ranks
    #[arg(long, value_name = "N", requires = "node_rank", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// This host's number among them, from 0
    #[arg(long, value_name = "I", requires = "nodes")]
    node_rank: Option<u32>,
    /// Where the ranks meet: a free port on any of the job's hosts [default: WEFTLINE_ROOT]
    #[arg(long, value_name = "HOST:PORT")]
    root: Option<String>,
    /// For hosts that differ: the number of this one's first rank, in a job of WEFTLINE_SIZE ranks
    #[arg(long, value_name = "RANK", conflicts_with = "nodes")]
    first_rank: Option<u32>,
}

impl Place {
    /// The number of ranks on all hosts, of which `count` start here, and the first of those if it is given.
    fn resolve(&self, count: u32) -> Result<(u32, Option<u32>)> {
        if variable("WEFTLINE_RANK").is_some() {
            return Err(Error::invalid("WEFTLINE_RANK is set, but each rank that starts here gets its own")
                .with_hint("unset it; --node-rank or --first-rank says where this host's ranks begin"));
        }
        let parse = |size: String| {
            rank_count(&size).map_err(|flaw| Error::invalid(format!("WEFTLINE_SIZE={size}: {flaw}")))
        };
        let given = variable("WEFTLINE_SIZE").map(parse).transpose()?;
        let Some((nodes, node)) = self.nodes.zip(self.node_rank) else {
            return Ok((given.map_or_else(|| check_alone(count).map(|()| count), Ok)?, self.first_rank));
        };
        let size = u64::from(nodes) * u64::from(count);
        Err(Error::invalid(match given {
            _ if node >= nodes => format!("--node-rank must be below {nodes}, not {node}"),
            _ if size > MAX_RANKS as u64 => format!("a job has at most {MAX_RANKS} ranks, not {size}"),
            Some(given) if u64::from(given) != size => {
                format!("WEFTLINE_SIZE is {given}, but {nodes} hosts of {count} ranks make {size}")
            }
            _ => return Ok((size as u32, Some(node * count))),
        }))
    }
}

pub struct Share {
    pub ranks: Range<u32>,
    /// What the ranks need besides the variables that they inherit.
    pub variables: Vec<(&'static str, OsString)>,
    /// Holds the root's port. Rank 0 can still listen on it, and nobody else is given it.
    _reservation: Option<OwnedFd>,
}

impl Share {
    /// `count` ranks at `place`. They are the whole job, unless that or `WEFTLINE_SIZE` says otherwise.
    pub fn new(count: u32, place: &Place) -> Result<Self> {
        let ((size, first), root) =
            (place.resolve(count)?, place.root.clone().or_else(|| variable("WEFTLINE_ROOT")));
        // One of several hosts may be joined by others later, even if it starts alone.
        let is_whole = size == count && (place.nodes.is_none() || root.is_none());
        let ranks = first.unwrap_or(0)..first.unwrap_or(0).saturating_add(count);
        if ranks.end > size {
            return Err(Error::invalid(format!(
                "{count} ranks from rank {} on do not fit a job of {size}",
                ranks.start
            ))
            .with_hint("set WEFTLINE_SIZE to the number of ranks on all hosts together"));
        }
        if !is_whole && (first.is_none() || root.is_none()) {
            return Err(Error::invalid(format!(
                "the job has {size} ranks, but only {count} start here"
            ))
            .with_hint("for a job across hosts, give --root or set WEFTLINE_ROOT, and give each host its --node-rank or --first-rank"));
        }
        if is_whole {
            check_root(root.clone())?;
        }

        let (mut variables, mut reservation) = (vec![("WEFTLINE_SIZE", size.to_string().into())], None);
        if let Some(root) = root {
            variables.push(("WEFTLINE_ROOT", root.into()));
        } else {
            let (socket, address) = bind((Ipv4Addr::LOCALHOST, 0).into())
                .map_err(|cause| Error::system("finding a free port", cause))?;
            variables.push(("WEFTLINE_ROOT", address.to_string().into()));
            reservation = Some(socket);
        }
        // Other hosts would not know a token that is made here, so their jobs use the user's secret file.
        if is_whole && variable("WEFTLINE_TOKEN").is_none() {
            let mut secret = [0; 16];
            getrandom::fill(&mut secret).map_err(|cause| Error::system("making a token", cause))?;
            variables.push(("WEFTLINE_TOKEN", format!("{:032x}", u128::from_le_bytes(secret)).into()));
        }
        Ok(Self { ranks, variables, _reservation: reservation })
    }
}

/// Checks that no launcher has started several copies of a command that would each make a job of `count` ranks.
fn check_alone(count: u32) -> Result<()> {
    let copies = match Launch::from_env() {
        Ok(Some(outer)) if outer.size > 1 => Error::invalid(format!(
            "{} has started {} copies of this command",
            outer.launcher_name(),
            outer.size
        )),
        Ok(_) => return Ok(()),
        Err(error) => error,
    };
    Err(copies.with_hint(format!(
        "for one job, give each copy --nodes, --node-rank and --root; for a job each, set WEFTLINE_SIZE={count}"
    )))
}

/// Checks that a whole job can run here: that its `root`, if one is given, is an address of this host.
pub fn check_root(root: Option<String>) -> Result<()> {
    let Some(root) = root else { return Ok(()) };
    let mut addresses = root.to_socket_addrs().map_err(|cause| {
        Error::invalid(format!("the root {root}: {cause}")).with_hint("write host:port, such as node0:29400")
    })?;
    if addresses.any(|address| bind((address.ip(), 0).into()).is_ok()) {
        return Ok(());
    }
    Err(Error::invalid(format!("the root {root} is on another host, but all ranks would start on this one"))
        .with_hint("for a job across hosts, use `weftline run --nodes`; otherwise unset WEFTLINE_ROOT"))
}

/// A variable's value, unless it is blank.
pub fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// Binds an address without listening, and says which port it got.
fn bind(address: SocketAddr) -> std::io::Result<(OwnedFd, SocketAddr)> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    let address = rustix::net::getsockname(&socket)?.try_into()?;
    Ok((socket, address))
}
