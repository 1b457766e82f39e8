//! The node: what all ranks of a process share, whichever communicators they belong to.
//!
//! It has one thread, one set of listeners, and one [link](links) to each process that holds a neighbour of any of its
//! ranks. It starts with the process's first rank, and ends with the last.

mod hosts;
mod inspector;
mod links;
mod service;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use weftline_hal_core::{Error, Result};
use weftline_hal_support::auth;
use weftline_hal_support::sockets::{Ports, Scope, Socket};
use weftline_hal_support::wait::outlasts;

pub(super) use self::hosts::Hosts;
pub(crate) use self::inspector::Reporter;
pub use self::inspector::STATUS_SOCKET_PREFIX;
pub(super) use self::links::{LinkId, Links};
use self::service::Service;
use super::connection::Connection;
use super::dialler::Routes;
use super::member::{self, Member};
use super::message::{Message, check_size};
use super::peer::{Name, Peer};
use crate::sync::lock;

static NODES: Mutex<Vec<Weak<Node>>> = Mutex::new(Vec::new());

pub(super) enum Command {
    Listen(Vec<Socket>),
    Enrol(Box<Member>),
    /// A command for the rank with this token.
    For(u64, member::Command),
    /// Writes the rest of a reply.
    Flush(Connection),
    /// Tells the links that the process is exiting, and then sets the flag.
    Exiting(Arc<AtomicBool>),
    /// Ends the thread, once its ranks have said goodbye.
    Stop,
}

/// The way into the node's thread.
#[derive(Clone)]
pub(super) struct Mailbox {
    commands: Sender<Command>,
    waker: Arc<OwnedFd>,
}

impl Mailbox {
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            // The write fails only when the counter is full, and then the thread is awake.
            let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
        }
    }
}

pub(super) struct Node {
    pub name: Name,
    pub key: [u8; 16],
    pub routes: Routes,
    pub mailbox: Mailbox,
    /// The process in which the thread runs, and its host. A forked child has no such thread.
    home: (u32, Name),
    /// The addresses to which the TCP listeners for each setting are bound.
    listeners: Mutex<Vec<(Scope, Ports, Vec<SocketAddr>)>>,
    thread: Option<JoinHandle<()>>,
}

impl Node {
    /// The node of the calling process, which `me` describes. A node that starts now answers `weftline status` with
    /// `reporter`.
    pub fn of(me: &Peer, reporter: Reporter) -> Result<Arc<Self>> {
        static GUARDED: Once = Once::new();
        // SAFETY: the handler only uses statics.
        GUARDED.call_once(|| _ = unsafe { libc::atexit(announce_exit) });
        let (mut nodes, home) = (lock(&NODES), (me.pid, me.network));
        nodes.retain(|node| node.strong_count() > 0);
        if let Some(node) = nodes.iter().filter_map(Weak::upgrade).find(|node| node.home == home) {
            return Ok(node);
        }
        let (name, key, routes) = (auth::random()?, auth::random()?, Routes::default());
        let failed = |cause| Error::system("starting the bootstrap thread", cause);
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| failed(cause.into()))?;
        let (commands, inbox) = mpsc::channel();
        let mailbox = Mailbox { commands, waker: Arc::new(waker) };
        let me = Peer { node: name, key, ..me.clone() };
        let service = Service::new(me, routes.clone(), mailbox.clone(), inbox, reporter).map_err(failed)?;
        let thread = std::thread::Builder::new().name("weftline-boot".into()).spawn(|| service.run());
        let (listeners, thread) = (Mutex::default(), Some(thread.map_err(failed)?));
        let node = Arc::new(Self { name, key, routes, mailbox, home, listeners, thread });
        nodes.push(Arc::downgrade(&node));
        Ok(node)
    }

    /// Listens within `scope` unless the node does already, and says to which addresses its sockets are bound.
    pub fn listen(&self, scope: &Scope, ports: &Ports) -> Result<Vec<SocketAddr>> {
        let mut listeners = lock(&self.listeners);
        if let Some((.., bound)) = listeners.iter().find(|entry| (&entry.0, &entry.1) == (scope, ports)) {
            return Ok(bound.clone());
        }
        let sockets = scope.listen(ports)?;
        let bound: std::io::Result<Vec<_>> = sockets.iter().map(Socket::local_address).collect();
        let bound = bound.map_err(|cause| Error::system("listening for other ranks", cause))?;
        self.mailbox.send(Command::Listen(sockets));
        listeners.push((scope.clone(), ports.clone(), bound.clone()));
        Ok(bound)
    }

    pub fn is_forked(&self) -> bool {
        self.home.0 != std::process::id()
    }

    pub fn is_own_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| thread.thread().id() == std::thread::current().id())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if self.is_forked() {
            // The thread exists only in the parent, and may have held the channel's lock at the fork.
            return std::mem::forget((self.thread.take(), self.mailbox.clone()));
        }
        self.mailbox.send(Command::Stop);
        if !self.is_own_thread()
            && let Some(thread) = self.thread.take()
        {
            let _ = thread.join();
        }
    }
}

/// Lets peers tell a process that exits with live communicators from one that is killed. The ranks stay in their jobs,
/// since later exit handlers may still use them.
extern "C" fn announce_exit() {
    let Ok(nodes) = NODES.try_lock() else { return };
    for node in nodes.iter().filter_map(Weak::upgrade).map(std::mem::ManuallyDrop::new) {
        if !node.is_forked() {
            let is_told = Arc::new(AtomicBool::new(false));
            node.mailbox.send(Command::Exiting(is_told.clone()));
            outlasts(Duration::from_secs(1), || !is_told.load(Ordering::Relaxed));
        }
    }
}

/// Where the answer to a request goes. Any thread may give it.
pub(crate) struct Reply {
    connection: Connection,
    mailbox: Mailbox,
}

impl Reply {
    pub fn send(self, answer: Result<Vec<u8>>) {
        self.finish(&Message::Reply(
            answer.and_then(|body| check_size("a reply", body.len()).map(|()| body)),
        ));
    }

    pub(super) fn finish(mut self, message: &Message) {
        self.connection.send(message.encode());
        self.connection.flush();
        if !self.connection.is_flushed() {
            self.mailbox.send(Command::Flush(self.connection));
        }
    }
}
