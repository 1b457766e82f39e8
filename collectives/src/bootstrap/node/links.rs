//! The connections between this process and others, each of which carries the trees of all their communicators.
//!
//! A link that the network breaks is no loss: its ranks dial again, and repeat what the other end may have missed. A
//! process that closes a link on purpose says so first, so a link that is closed without a word shows a death.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use weftline_hal_support::clock::Moment;

use super::Hosts;
use crate::bootstrap::connection::Connection;
use crate::bootstrap::dialler::{Call, Dialler, KEEP_ALIVE, Miss, Routes};
use crate::bootstrap::member::LinkEnd;
use crate::bootstrap::message::{Frame, Message, Route};
use crate::bootstrap::peer::{Fate, Name, Peer};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::bootstrap) struct LinkId(u64);

impl LinkId {
    /// The link between the ranks of this process, which needs no socket.
    const OWN: Self = Self(0);
}

/// What the links have to tell the ranks.
pub(super) enum News {
    Message(LinkId, Route, Box<Message>),
    Ended(LinkId, LinkEnd),
}

enum State {
    /// With the frames to send once it is open.
    Dialling(Box<Call>, Vec<Frame>),
    Open(Connection),
}

struct Link {
    state: State,
    node: Name,
    host: Name,
    /// Whether this end has dialled, and so is the one to close the link when no rank needs it.
    is_ours: bool,
    /// A pidfd, which becomes readable when the process exits, even if a forked child keeps its sockets open.
    process: Option<OwnedFd>,
    /// Whether the process had ended before it could be watched.
    is_orphaned: bool,
    /// The ranks between which messages now leave, and between which they arrive.
    routes: [Option<Route>; 2],
    /// Whether either end has said that it closes the link.
    is_closing: bool,
    /// Whether the other process has said that it is exiting.
    is_exiting: bool,
}

pub(in crate::bootstrap) struct Links {
    me: Peer,
    routes: Routes,
    links: BTreeMap<LinkId, Link>,
    last_id: u64,
    is_exiting: bool,
    pub(super) news: Vec<News>,
}

impl Links {
    pub(super) fn new(me: Peer, routes: Routes) -> Self {
        Self { me, routes, links: BTreeMap::new(), last_id: 0, is_exiting: false, news: Vec::new() }
    }

    /// A link to the process of `peer`, which is dialled if there is none.
    pub fn to(&mut self, peer: &Peer, dialler: &Dialler) -> LinkId {
        if peer.node == self.me.node {
            return LinkId::OWN;
        }
        // The latest is the likeliest to work, if the network has broken another.
        let found = self.links.iter().rfind(|(_, link)| link.node == peer.node && !link.is_closing);
        let id = found.map(|(&id, _)| id).unwrap_or_else(|| {
            let hello = Message::Hello { node: self.me.node, host: self.me.network }.encode();
            self.insert(State::Dialling(Box::new(dialler.call(peer)), vec![hello]), peer.node, peer.network)
        });
        let is_visible = peer.pid_space.is_some() && peer.pid_space == self.me.pid_space;
        if let Some(link) = self.links.get_mut(&id).filter(|link| is_visible && link.process.is_none())
            && let Some(pid) = i32::try_from(peer.pid).ok().and_then(Pid::from_raw)
        {
            // Where `pidfd_open` is missing or forbidden, only the connection's end shows that the peer has died.
            let process = pidfd_open(pid, PidfdFlags::empty());
            (link.is_orphaned, link.process) = (matches!(process, Err(Errno::SRCH)), process.ok());
        }
        id
    }

    /// Takes over a connection that another process has opened as a link, and what came after its first message.
    pub(super) fn accept(&mut self, connection: Connection, node: Name, host: Name, backlog: Vec<Message>) {
        let _ = connection.socket.keep_alive(KEEP_ALIVE);
        connection.socket.peer_address().inspect(|address| self.routes.note(host, address.ip()));
        let id = self.insert(State::Open(connection), node, host);
        if let Some(link) = self.links.get_mut(&id) {
            link.hear(id, backlog, &mut self.news);
        }
    }

    fn insert(&mut self, state: State, node: Name, host: Name) -> LinkId {
        let is_ours = matches!(state, State::Dialling(..));
        let mut link = Link {
            state,
            node,
            host,
            is_ours,
            process: None,
            is_orphaned: false,
            routes: [None; 2],
            is_closing: false,
            is_exiting: false,
        };
        if self.is_exiting {
            link.send(Message::Exiting.encode());
        }
        self.last_id += 1;
        self.links.insert(LinkId(self.last_id), link);
        LinkId(self.last_id)
    }

    /// Queues a frame. It is lost if the link has ended, of which its rank will hear.
    pub fn send(&mut self, id: LinkId, route: Route, frame: &Frame) {
        if id == LinkId::OWN {
            let decoded = Message::decode(frame.bytes()).ok().flatten();
            self.news.extend(decoded.map(|(message, _)| News::Message(id, route, message.into())));
        } else if let Some(link) = self.links.get_mut(&id) {
            if link.routes[0].replace(route) != Some(route) {
                link.send(Message::Route(route).encode());
            }
            link.send(frame.clone());
        }
    }

    pub(super) fn announce_exit(&mut self) {
        self.is_exiting = true;
        self.links.values_mut().for_each(|link| link.send(Message::Exiting.encode()));
    }

    /// Starts to close the links that this end has dialled and that are not `in_use`, or with `None` all links.
    pub(super) fn close_unused(&mut self, in_use: Option<&[LinkId]>) {
        self.links.retain(|id, link| {
            let is_unused = in_use.is_none_or(|in_use| link.is_ours && in_use.binary_search(id).is_err());
            if is_unused && !std::mem::replace(&mut link.is_closing, true) {
                link.send(Message::Closing.encode());
            }
            !is_unused || matches!(link.state, State::Open(_))
        });
    }

    /// The hosts to which a link is open. The kernel would have ended it if they were silent.
    pub(super) fn reached_hosts(&self) -> impl Iterator<Item = Name> {
        self.links.values().filter(|link| matches!(link.state, State::Open(_))).map(|link| link.host)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Moment> {
        let due = |link: &Link| {
            if let State::Dialling(call, _) = &link.state { call.dial.deadline() } else { None }
        };
        self.links.values().filter_map(due).min()
    }

    /// The descriptors to poll before the next [`Self::advance`].
    pub(super) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.links.values().flat_map(Link::interests)
    }

    /// Takes the readiness of [`Self::interests`], and does what can be done.
    pub(super) fn advance(&mut self, mut ready: &[bool], hosts: &mut Hosts) {
        self.links.retain(|&id, link| {
            let own;
            (own, ready) = ready.split_at(link.interests().count());
            let has_exited = link.is_orphaned || link.process.is_some() && own[0];
            let (end, is_remote) = (
                link.advance(id, own.contains(&true), has_exited, &mut self.news),
                link.host != self.me.network,
            );
            match (&end, &link.state) {
                (
                    Some(
                        LinkEnd::Broken { cause, .. }
                        | LinkEnd::Missed(Miss { cause, is_refusal: false, .. }),
                    ),
                    _,
                ) if is_remote && Hosts::shows_silence(cause) => hosts.note_silence(link.host, cause.kind()),
                (Some(LinkEnd::Broken { .. } | LinkEnd::Missed(_)), _) => {}
                (None, State::Dialling(call, _)) if !call.dial.is_connected() => {}
                _ if own.contains(&true) => hosts.note_answer(link.host),
                _ => {}
            }
            let lasts = end.is_none();
            self.news.extend(end.map(|end| News::Ended(id, end)));
            lasts
        });
    }

    /// Writes what the sockets take, and lets go of the links that have said their last.
    pub(super) fn flush(&mut self) {
        self.links.retain(|&id, link| {
            let State::Open(connection) = &mut link.state else { return true };
            connection.flush();
            let is_over = link.is_closing && connection.is_flushed();
            self.news.extend(is_over.then_some(News::Ended(id, LinkEnd::Closed)));
            !is_over
        });
    }
}

impl Link {
    fn send(&mut self, frame: Frame) {
        match &mut self.state {
            State::Dialling(_, frames) => frames.push(frame),
            State::Open(connection) => connection.send(frame),
        }
    }

    fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let (dialling, open) = match &self.state {
            State::Dialling(call, _) => (Some(call.dial.interests()), None),
            State::Open(connection) => (None, Some(connection.interest())),
        };
        let process = self.process.iter().map(|process| PollFd::new(process, PollFlags::IN));
        process.chain(open).chain(dialling.into_iter().flatten())
    }

    fn advance(
        &mut self,
        id: LinkId,
        is_ready: bool,
        has_exited: bool,
        news: &mut Vec<News>,
    ) -> Option<LinkEnd> {
        match &mut self.state {
            State::Dialling(..) if has_exited => Some(LinkEnd::Died(Fate::Exited)),
            State::Dialling(call, frames) => {
                let mut connection = match call.advance() {
                    Ok(connection) => connection?,
                    Err(miss) => return Some(LinkEnd::Missed(miss)),
                };
                frames.drain(..).for_each(|frame| connection.send(frame));
                self.state = State::Open(connection);
                None
            }
            State::Open(connection) if is_ready || has_exited || connection.ended.is_some() => {
                // What the process sent before it ended is read first, since that may be a goodbye.
                let (messages, was_closed, cause) =
                    (connection.pump(), connection.was_closed(), connection.ended.take());
                self.hear(id, messages, news);
                match cause {
                    _ if self.is_closing && (has_exited || cause.is_some()) => Some(LinkEnd::Closed),
                    _ if has_exited || was_closed => {
                        Some(LinkEnd::Died(if self.is_exiting { Fate::Exited } else { Fate::Killed }))
                    }
                    cause => cause.map(|cause| LinkEnd::Broken {
                        is_abrupt: !self.is_exiting && !Hosts::shows_silence(&cause),
                        cause,
                    }),
                }
            }
            State::Open(_) => None,
        }
    }

    fn hear(&mut self, id: LinkId, messages: Vec<Message>, news: &mut Vec<News>) {
        for message in messages {
            match message {
                Message::Route(route) => self.routes[1] = Some(route),
                Message::Exiting => self.is_exiting = true,
                Message::Closing if !std::mem::replace(&mut self.is_closing, true) => {
                    self.send(Message::Closing.encode())
                }
                Message::Closing => {}
                message => news.extend(self.routes[1].map(|route| News::Message(id, route, message.into()))),
            }
        }
    }
}
