//! The node's thread: a poll loop over its listeners, its links and its probes, which drives the process's ranks.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{self, Socket};

use super::inspector::{Inspector, Reporter};
use super::links::News;
use super::{Command, Hosts, Links, Mailbox, Reply};
use crate::bootstrap::connection::Connection;
use crate::bootstrap::dialler::{KEEP_ALIVE, Routes, secret_of, unix_name};
use crate::bootstrap::listener::Listener;
use crate::bootstrap::member::{self, Member};
use crate::bootstrap::message::{Message, Route};
use crate::bootstrap::peer::{Fate, Peer};

/// How often the ranks look at their deadlines: the shortest and the longest time.
const TICKS: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(150)];
/// Between those, the time grows with the process's ranks, so that many idle ones cost no more than a few.
const TICK_PER_RANK: Duration = Duration::from_micros(750);
/// How long a node that has no rank left goes on writing its last messages.
const LINGER: Duration = Duration::from_millis(200);

pub(super) struct Service {
    mailbox: Mailbox,
    inbox: Receiver<Command>,
    listener: Listener,
    inspector: Inspector,
    /// Accepted connections, whose first message will say what they are for.
    callers: Vec<Connection>,
    /// Connections whose replies are on their way out.
    replies: Vec<Connection>,
    links: Links,
    hosts: Hosts,
    /// The process's ranks, by their tokens.
    members: FxHashMap<u64, Box<Member>>,
    /// The ranks that have had a command or a message since their last step.
    touched: Vec<u64>,
    /// How former ranks have gone, unless they simply left.
    epitaphs: HashMap<u64, Fate>,
    next_tick: Moment,
    is_stopping: bool,
}

impl Service {
    pub fn new(
        me: Peer,
        routes: Routes,
        mailbox: Mailbox,
        inbox: Receiver<Command>,
        reporter: Reporter,
    ) -> io::Result<Self> {
        Ok(Self {
            mailbox,
            inbox,
            listener: Listener::new(vec![Socket::listen_unix(&unix_name(me.node))?], secret_of(me.key)),
            inspector: Inspector::new(me.node, reporter)?,
            callers: Vec::new(),
            replies: Vec::new(),
            links: Links::new(me, routes),
            hosts: Hosts::default(),
            members: FxHashMap::default(),
            touched: Vec::new(),
            epitaphs: HashMap::new(),
            next_tick: Moment::now(),
            is_stopping: false,
        })
    }

    pub fn run(mut self) {
        while !(self.is_stopping && self.members.is_empty()) {
            self.turn();
        }
        let deadline = Moment::after(LINGER);
        loop {
            self.links.close_unused(None);
            self.settle();
            if self.links.is_empty() && self.replies.is_empty() || deadline.has_come() {
                return;
            }
            self.turn();
        }
    }

    /// Sleeps until something happens, and deals with it.
    fn turn(&mut self) {
        let mut watched = vec![PollFd::new(&self.mailbox.waker, PollFlags::IN)];
        watched.extend(self.callers.iter().map(Connection::interest));
        let first_link = watched.len();
        watched.extend(self.links.interests());
        let first_listener = watched.len();
        watched.extend(self.listener.interests());
        let end = watched.len();
        watched.extend(self.hosts.interests().chain(self.replies.iter().map(Connection::interest)));
        let deadlines = [Some(self.next_tick), self.links.deadline(), self.hosts.deadline()];
        let ready = sockets::wait(watched, deadlines.into_iter().flatten().min());

        self.links.advance(&ready[first_link..first_listener], &mut self.hosts);
        self.hosts.advance();
        let admitted = self.listener.admit(&ready[first_listener..end]);
        let callers = std::mem::take(&mut self.callers);
        // Commands come before messages, so that a rank is enrolled before any peer that has heard of it is answered.
        if ready[0] {
            let _ = rustix::io::read(&self.mailbox.waker, &mut [0; 8]);
        }
        self.obey();
        for (connection, &is_ready) in callers.into_iter().zip(&ready[1..]) {
            if is_ready { self.hear_caller(connection) } else { self.callers.push(connection) }
        }
        for connection in admitted {
            let _ = connection.socket.keep_alive(KEEP_ALIVE);
            self.callers.push(connection);
        }
        self.replies.retain_mut(|connection| {
            connection.pump();
            connection.ended.is_none() && !connection.is_flushed()
        });
        self.settle();
        if self.next_tick.has_come() {
            self.tick();
        }
    }

    fn obey(&mut self) {
        while let Ok(command) = self.inbox.try_recv() {
            match command {
                Command::Listen(sockets) => self.listener.sockets.extend(sockets),
                Command::Enrol(member) => _ = self.members.insert(member.token(), member),
                Command::For(token, command) => self.with(token, |member| member.execute(command)),
                Command::Flush(connection) => self.replies.push(connection),
                Command::Exiting(is_told) => {
                    self.links.announce_exit();
                    self.settle();
                    is_told.store(true, Ordering::Relaxed);
                }
                Command::Stop => self.is_stopping = true,
            }
        }
    }

    fn with(&mut self, token: u64, action: impl FnOnce(&mut Member)) {
        if let Some(member) = self.members.get_mut(&token) {
            action(member);
            self.touched.push(token);
        }
    }

    fn absence(&self, token: u64) -> Message {
        Message::Absent(self.epitaphs.get(&token).copied().unwrap_or(Fate::Left))
    }

    fn hear_caller(&mut self, mut connection: Connection) {
        let mut messages = connection.pump().into_iter();
        match messages.next() {
            Some(Message::Hello { node, host }) => {
                self.hosts.note_answer(host);
                self.links.accept(connection, node, host, messages.collect());
            }
            Some(Message::Request { to, from, body }) => {
                let mut enclosed = std::mem::take(&mut connection.enclosed);
                if !enclosed.descriptors.is_empty() && !connection.socket.reaches_this_user() {
                    enclosed.descriptors.clear();
                }
                let reply = Reply { connection, mailbox: self.mailbox.clone() };
                match self.members.get(&to) {
                    Some(member) => member.answer(from, &body, enclosed, reply),
                    None => reply.finish(&self.absence(to)),
                }
            }
            Some(Message::CallBack { to, verdict }) => {
                self.with(to, |member| member.execute(member::Command::Conclude(verdict)))
            }
            None if connection.ended.is_none() => self.callers.push(connection),
            _ => {}
        }
    }

    /// Passes news to the ranks and lets them act, until nothing more follows.
    fn settle(&mut self) {
        let mut stepped = Vec::new();
        while !self.links.news.is_empty() || !self.touched.is_empty() {
            for news in std::mem::take(&mut self.links.news) {
                self.pass_on(news);
            }
            self.touched.sort_unstable();
            self.touched.dedup();
            for token in self.touched.drain(..) {
                self.members.entry(token).and_modify(|member| member.step(&mut self.links));
                stepped.push(token);
            }
        }
        self.links.flush();
        // Callers wake only now that their ranks' messages have left, since a caller may exit at once.
        for token in stepped {
            if let Some(fate) = self.members.get_mut(&token).and_then(|member| member.wake_callers()) {
                self.members.remove(&token);
                self.epitaphs.extend((fate != Fate::Left).then_some((token, fate)));
            }
        }
    }

    fn pass_on(&mut self, news: News) {
        match news {
            News::Message(link, route, message) if self.members.contains_key(&route.to) => {
                self.with(route.to, |member| member.hear(link, route.from, *message));
            }
            News::Message(link, Route { to, from }, message)
                if matches!(*message, Message::Neighbour { .. }) =>
            {
                self.links.send(link, Route { to: from, from: to }, &self.absence(to).encode());
            }
            News::Message(..) => {}
            News::Ended(link, end) => {
                let users =
                    self.members.values_mut().filter(|member| member.links().any(|used| used == link));
                self.touched.extend(users.map(|member| {
                    member.note_end(link, &end);
                    member.token()
                }));
            }
        }
    }

    fn tick(&mut self) {
        let now = Moment::now();
        self.next_tick = now + (TICK_PER_RANK * self.members.len() as u32).clamp(TICKS[0], TICKS[1]);
        self.links.reached_hosts().for_each(|host| self.hosts.note_answer(host));
        let all_answer = self.hosts.all_answer();
        for (&token, member) in &mut self.members {
            if member.tick(&mut self.hosts, all_answer, now) {
                self.touched.push(token);
            }
        }
        self.inspector.serve(|| self.members.values().map(|member| member.directory()).collect());
        self.settle();
        let mut in_use = Vec::from_iter(self.members.values().flat_map(|member| member.links()));
        in_use.sort_unstable();
        self.links.close_unused(Some(&in_use));
    }
}
