//! Events that every rank hears once, in an order that respects their causes.
//!
//! A rank passes each new event to all its edges in the order in which it heard them, and starts every new
//! edge with its log. So whatever a rank knew when it said goodbye arrives before the goodbye does.
//!
//! The same order keeps a rank that left cleanly from being taken for dead. The leaving rank stays until each of
//! its neighbours has passed its goodbye on. Any other rank becomes its neighbour, and dials it, only on hearing
//! that one of those neighbours is gone, and by then has heard the goodbye too.

use std::collections::HashMap;

use weftline_hal_core::Rank;

use super::Member;
use crate::bootstrap::message::{Event, Frame, Message};
use crate::bootstrap::peer::Fate;

/// How many notices are kept for edges that are yet to be made. Other events are few, and all are kept.
const KEPT_NOTICES: usize = 256;

#[derive(Default)]
pub(super) struct Log {
    events: Vec<Event>,
    notices: usize,
    /// The number of each rank's latest notice.
    latest: HashMap<Rank, u64>,
}

impl Log {
    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        self.events.iter().map(|event| Message::Event(event.clone()).encode())
    }

    fn push(&mut self, event: Event) {
        let is_notice = |event: &Event| matches!(event, Event::Notice { .. });
        self.notices += usize::from(is_notice(&event));
        self.events.push(event);
        if self.notices > KEPT_NOTICES
            && let Some(oldest) = self.events.iter().position(is_notice)
        {
            self.events.remove(oldest);
            self.notices -= 1;
        }
    }
}

impl Member {
    pub(super) fn announce(&mut self, body: Vec<u8>) {
        let number = self.log.latest.get(&self.rank).map_or(1, |latest| latest + 1);
        self.publish(Event::Notice { from: self.rank, number, body }, None);
    }

    /// Counts a rank as gone, unless it is known to be.
    pub(super) fn presume(&mut self, rank: Rank, fate: Fate) {
        if self.leaving.is_some() {
            // Peers send no goodbye to a rank that is leaving, so `rank` may have left cleanly. Its fate is not
            // published; the ranks that stay find out for themselves.
            self.remove(rank, fate);
            self.edges.retain(|edge| edge.rank != rank);
        } else {
            self.publish(Event::Gone { rank, fate }, None);
        }
    }

    /// Gives up a rank that has given this one up. No other rank is told, since that one is not lost to them.
    pub(super) fn note_dismissal(&mut self, rank: Rank) {
        if self.remove(rank, Fate::Silent) {
            self.edges.retain(|edge| edge.rank != rank);
            self.deliver(&Event::Gone { rank, fate: Fate::Silent });
        }
    }

    /// Acts on an event and passes it on, unless it was heard before. `source` is the rank that brought it.
    pub(super) fn publish(&mut self, event: Event, source: Option<Rank>) {
        let is_news = match &event {
            // This rank keeps its place in its own tree until it has gone.
            Event::Gone { rank, fate } => *rank == self.rank || self.remove(*rank, *fate),
            Event::Resigned { rank, fate } => self.gather.note_gone(*rank, *fate),
            Event::Failed { error, .. } => {
                self.gather.fail(error);
                self.directory.shared.failure.set(error.clone()).is_ok()
            }
            Event::GatherFailed(error) => self.gather.fail(error),
            Event::Notice { from, number, .. } => {
                let latest = self.log.latest.entry(*from).or_default();
                std::mem::replace(latest, (*latest).max(*number)) < *number
            }
        };
        if is_news {
            self.flood(&Message::Event(event.clone()).encode(), source);
            if let Event::Gone { rank, fate } = event {
                self.part_from(rank, fate);
            }
            self.deliver(&event);
            self.log.push(event);
        }
    }

    pub(super) fn flood(&mut self, frame: &Frame, source: Option<Rank>) {
        let edges = self.edges.iter().filter(|edge| Some(edge.rank) != source);
        self.outbox.extend(edges.map(|edge| (edge.link, edge.token, frame.clone())));
    }

    pub(super) fn replay(&self) {
        self.log.events.iter().for_each(|event| self.deliver(event));
    }

    fn deliver(&self, event: &Event) {
        let Some(handler) = self.handler() else { return };
        match event {
            Event::Gone { rank, fate } | Event::Resigned { rank, fate } if *rank != self.rank => {
                handler.gone(*rank, *fate)
            }
            Event::Failed { from, error } if *from != self.rank => handler.failed(error.clone()),
            Event::Notice { from, body, .. } if *from != self.rank => handler.notice(*from, body),
            _ => {}
        }
    }

    fn remove(&mut self, rank: Rank, fate: Fate) -> bool {
        let is_news = self.tree.remove(rank);
        if is_news {
            self.directory.shared.fates[rank.index()].get_or_init(|| fate);
            self.gather.note_gone(rank, fate);
            self.update_neighbours();
        }
        is_news
    }
}
