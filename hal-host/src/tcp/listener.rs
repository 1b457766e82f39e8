//! The listener that all of a process's endpoints share.
//!
//! A connection starts with the 8 bytes of an endpoint's token. Whichever endpoint polls first reads them, and leaves
//! the connection in its owner's inbox.

use std::collections::{HashMap, VecDeque};
use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::RecvFlags;
use weftline_hal_core::{Error, Result};
use weftline_hal_support::auth;
use weftline_hal_support::sockets::{self, Ports, Scope, Socket};

/// The most connections that may wait without a token. Beyond that number the oldest is closed; if that was a rank's,
/// the rank dials again.
pub(super) const MAX_STRANGERS: usize = 128;
/// The answer to a token that no endpoint has. It cannot start a handshake, so the dialler gives up.
const CLOSED: &[u8] = b"closed";

pub(super) type Token = [u8; 8];

/// What endpoints must have in common to share a listener: the process, its network namespace, and the settings.
type Key = (u32, Option<(u64, u64)>, Scope, Ports);

struct Listener {
    key: Key,
    bound: Vec<SocketAddr>,
    /// Readable when a socket or a stranger is.
    epoll: OwnedFd,
    sockets: Vec<Socket>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The connections whose tokens have yet to arrive, oldest first.
    strangers: VecDeque<Socket>,
    inboxes: HashMap<Token, Vec<Socket>>,
}

/// One endpoint's share of the listener.
pub(super) struct Inbox {
    listener: Arc<Listener>,
    pub token: Token,
}

impl Inbox {
    pub fn open(scope: Scope, ports: Ports) -> Result<Self> {
        static LISTENERS: Mutex<Vec<Weak<Listener>>> = Mutex::new(Vec::new());
        let (key, token) = ((std::process::id(), sockets::namespace("net"), scope, ports), auth::random()?);
        let mut listeners = LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
        listeners.retain(|listener| listener.strong_count() > 0);
        let listener = match listeners.iter().filter_map(Weak::upgrade).find(|listener| listener.key == key) {
            Some(listener) => listener,
            None => {
                let listener = Arc::new(Listener::new(key)?);
                listeners.push(Arc::downgrade(&listener));
                listener
            }
        };
        listener.state().inboxes.insert(token, Vec::new());
        Ok(Self { listener, token })
    }

    /// The addresses that the listener's sockets are bound to.
    pub fn bound(&self) -> &[SocketAddr] {
        &self.listener.bound
    }

    /// Whether another endpoint may take a connection for this one, which then gets no wake-up.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.listener) > 1
    }

    /// The connections that have come for this endpoint, and why more cannot be accepted if that is so.
    pub fn take(&self) -> (Vec<Socket>, std::io::Result<()>) {
        let (listener, mut events) = (&*self.listener, [std::mem::MaybeUninit::uninit()]);
        let (mut state, mut accepted) = (listener.state(), Ok(()));
        if epoll::wait(&listener.epoll, &mut events, Some(&Timespec::default()))
            .is_ok_and(|(ready, _)| !ready.is_empty())
        {
            accepted = listener.sockets.iter().try_for_each(|socket| listener.accept(socket, &mut state));
            listener.sort(&mut state);
        }
        (state.inboxes.get_mut(&self.token).map(std::mem::take).unwrap_or_default(), accepted)
    }
}

impl Listener {
    fn new(key: Key) -> Result<Self> {
        let sockets = key.2.listen(&key.3)?;
        let watch = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            sockets
                .iter()
                .try_for_each(|socket| epoll::add(&epoll, socket, EventData::new_u64(0), EventFlags::IN))?;
            Ok::<_, std::io::Error>((
                epoll,
                sockets.iter().map(Socket::local_address).collect::<Result<_, _>>()?,
            ))
        };
        let (epoll, bound) = watch().map_err(|cause| Error::system("listening for TCP", cause))?;
        Ok(Self { key, bound, epoll, sockets, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn accept(&self, listener: &Socket, State { strangers, .. }: &mut State) -> std::io::Result<()> {
        // A few at a time, so that tokens arrive before newcomers push their connections out.
        for accepted in 0..MAX_STRANGERS / 8 {
            let is_crowded = match listener.accept().map_err(std::io::Error::from) {
                Ok(socket) => {
                    epoll::add(&self.epoll, &socket, EventData::new_u64(0), EventFlags::IN)?;
                    strangers.push_back(socket);
                    strangers.len() > MAX_STRANGERS
                }
                // Linux reports a lack of descriptors even when nobody is waiting.
                Err(cause) if accepted > 0 || !sockets::is_exhaustion(&cause) => break,
                Err(cause) if strangers.is_empty() => return Err(cause),
                Err(_) => true,
            };
            if let Some(oldest) = strangers.pop_front_if(|_| is_crowded) {
                let _ = epoll::delete(&self.epoll, &oldest);
            }
        }
        Ok(())
    }

    /// Moves each connection whose token has arrived to its inbox. A rank sends its token in one piece.
    fn sort(&self, State { strangers, inboxes }: &mut State) {
        for mut socket in std::mem::take(strangers) {
            let mut token = Token::default();
            let count = socket.read(&mut token);
            if count.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock) {
                strangers.push_back(socket);
                continue;
            }
            let _ = epoll::delete(&self.epoll, &socket);
            match inboxes.get_mut(&token) {
                Some(inbox) => inbox.push(socket),
                None => turn_away(socket),
            }
        }
    }
}

fn turn_away(mut socket: Socket) {
    // Unread bytes would turn the closing into a reset.
    let _ = rustix::net::recv(&socket, &mut [0; 256], RecvFlags::empty());
    let _ = socket.write(CLOSED);
}

/// Readable when [`Inbox::take`] has something to do.
impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.epoll.as_fd()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        // A forked child may have inherited the lock held.
        if self.listener.key.0 == std::process::id() {
            self.listener.state().inboxes.remove(&self.token).into_iter().flatten().for_each(turn_away);
        }
    }
}
