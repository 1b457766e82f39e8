//! Non-blocking stream sockets, TCP or abstract Unix, that never raise `SIGPIPE`.

use std::ffi::c_int;
use std::io::{self, IoSlice, Read, Write};
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType, sockopt,
};

use super::{Way, forks};
use crate::clock::{LONGEST_SLEEP, Moment};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4096;
const SIOCOUTQ: Opcode = 0x5411;
const SIOCOUTQNSD: Opcode = 0x894b;

/// A stream socket, which a forked child does not get. Dropping it ends its use, and queued bytes are still sent.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    is_unix: bool,
    pid: u32,
}

impl Socket {
    fn new(fd: OwnedFd, is_unix: bool) -> Self {
        forks::withhold(&fd);
        Self { fd, is_unix, pid: std::process::id() }
    }

    fn unix() -> io::Result<Self> {
        Ok(Self::new(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?, true))
    }

    /// With a `device`, packets leave by that interface whatever the routes prefer, and must also arrive by it.
    fn tcp(address: SocketAddr, device: Option<&str>) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = Self::new(net::socket_with(family, SocketType::STREAM, FLAGS, None)?, false);
        sockopt::set_tcp_nodelay(&socket, true)?;
        if let Some(name) = device {
            let (fd, length) = (socket.fd.as_raw_fd(), name.len() as libc::socklen_t);
            // SAFETY: the kernel reads `length` bytes of the name.
            if unsafe {
                libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name.as_ptr().cast(), length)
            } != 0
            {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(socket)
    }

    /// Listens at `address`, on one interface if a `device` is named. The wildcard of IPv6 takes both families.
    pub fn listen(address: SocketAddr, device: Option<&str>) -> io::Result<Self> {
        let socket = Self::tcp(address, device)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.ip() == Ipv6Addr::UNSPECIFIED {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }

    /// Listens at a name in the abstract namespace, which leaves nothing on the file system.
    pub fn listen_unix(name: &str) -> io::Result<Self> {
        let socket = Self::unix()?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }

    /// Starts to connect. A failure may show only at the first write.
    pub fn connect(way: &Way) -> io::Result<Self> {
        let (socket, outcome) = match way {
            Way::Unix(name) => {
                let socket = Self::unix()?;
                let outcome = net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?);
                (socket, outcome)
            }
            Way::Tcp { to, device } => {
                let socket = Self::tcp(*to, device.as_deref())?;
                // Another process can then still listen on the port that the kernel picks for this end.
                sockopt::set_socket_reuseaddr(&socket, true)?;
                let outcome = net::connect(&socket, to);
                (socket, outcome)
            }
        };
        match outcome {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
            Err(error) => Err(error.into()),
        }
    }

    /// The error of a connection that is being made, if a router or a firewall has turned it down. The kernel reports
    /// some of those as refusals, which otherwise show that nobody listens at the other end.
    pub(super) fn rejection(&self) -> Option<io::Error> {
        let is_rejected = !self.is_unix && net::recv(self, &mut [0; 1], RecvFlags::ERRQUEUE).is_ok();
        is_rejected
            .then(|| io::Error::new(io::ErrorKind::HostUnreachable, "no route, or rejected by a firewall"))
    }

    /// Two ends of a connection within this process.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        Ok((Self::new(one, true), Self::new(other, true)))
    }

    /// The next connection to a listener.
    pub fn accept(&self) -> Result<Self, Errno> {
        Ok(Self::new(net::accept_with(self, FLAGS)?, self.is_unix))
    }

    /// The other end of a TCP connection.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        SocketAddr::try_from(net::getpeername(self).ok()??).ok().map(canonical)
    }

    /// This end of a TCP socket.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(canonical(net::getsockname(self)?.try_into()?))
    }

    /// Whether this is a Unix socket whose other end belongs to this user. Only those may carry descriptors.
    pub fn reaches_this_user(&self) -> bool {
        // The process id is 0 if the other end is in another PID namespace, which rustix's type cannot hold.
        let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
        let (fd, mut length) = (self.fd.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the kernel writes at most `length` bytes to `peer`, for which any bytes are valid.
        let code = unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
        };
        self.is_unix && code == 0 && peer.uid == rustix::process::geteuid().as_raw()
    }

    /// Has the kernel probe a TCP connection every second, and end it once the other host has not answered for
    /// `limit`. That host's kernel answers even while its process is stopped.
    pub fn keep_alive(&self, limit: Duration) -> io::Result<()> {
        if !self.is_unix {
            sockopt::set_tcp_keepidle(self, Duration::from_secs(1))?;
            sockopt::set_tcp_keepintvl(self, Duration::from_secs(1))?;
            sockopt::set_tcp_user_timeout(self, limit.as_millis().min(i32::MAX as u128) as u32)?;
            sockopt::set_socket_keepalive(self, true)?;
        }
        Ok(())
    }

    /// Writes as much of `data` as there is room for, and says how much that was.
    pub fn send(&self, data: &[IoSlice<'_>]) -> Result<usize, Errno> {
        net::sendmsg(self, data, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
    }

    /// How many written bytes the kernel has yet to put on the wire, or more where it does not say.
    pub fn unsent(&self) -> u64 {
        self.queued::<SIOCOUTQNSD>().unwrap_or_else(|| self.unacknowledged())
    }

    /// How many written bytes the other host has yet to acknowledge, or zero where the kernel does not say.
    pub fn unacknowledged(&self) -> u64 {
        self.queued::<SIOCOUTQ>().unwrap_or(0)
    }

    fn queued<const REQUEST: Opcode>(&self) -> Option<u64> {
        // SAFETY: both requests write one `int`.
        unsafe { ioctl(self, Getter::<REQUEST, c_int>::new()) }.ok().map(|count| count.max(0) as u64)
    }
}

fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

impl Read for Socket {
    fn read(&mut self, data: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, data, RecvFlags::empty())?.0)
    }
}

impl Write for Socket {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Ok(net::send(self, data, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        forks::forget(&self.fd);
        // A child that is made without the C library's `fork` has the socket after all.
        if self.pid == std::process::id() {
            let _ = net::shutdown(&self.fd, Shutdown::Both);
        }
    }
}

/// Sleeps until a descriptor is ready or `until` has come, and says which are ready. It returns early enough to keep
/// the [clock](crate::clock) going.
pub fn wait(mut watched: Vec<PollFd<'_>>, until: Option<Moment>) -> Vec<bool> {
    let limit = until.map_or(LONGEST_SLEEP, |until| until.remaining().min(LONGEST_SLEEP));
    // After a failure, such as an interruption, nothing is marked ready and the caller comes back.
    let _ = rustix::event::poll(&mut watched, Timespec::try_from(limit).ok().as_ref());
    watched.iter().map(|entry| !entry.revents().is_empty()).collect()
}

/// Whether `cause` says that this process has run out of descriptors or memory.
pub fn is_exhaustion(cause: &io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS))
}
