//! A session's launches that may not have ended: their order across streams, and what they hold.

use std::collections::VecDeque;
use std::sync::Arc;

use weftline_hal_core::exec::{Keep, Work};
use weftline_hal_core::{Error, Result};

use crate::memory::Pinned;
use crate::streams::{Appending, Event, Streams};

struct Launch {
    list: usize,
    ended: Event,
    image: Option<Arc<Pinned>>,
    /// The events that order a copy on another engine.
    handover: Option<[Event; 2]>,
}

/// Launches end in their order.
#[derive(Default)]
pub struct History {
    launches: VecDeque<Launch>,
    keeps: Keeps,
}

impl History {
    /// Starts a launch of `work`, after the last one. If this succeeds, [`Self::end`] must follow.
    pub fn begin(&mut self, streams: &Streams, list: &Appending<'_>, work: &[Work]) -> Result<()> {
        self.forget_ended(streams);
        let ended = streams.event()?;
        // A list is destroyed only once it is idle, so an equal handle needs no wait even if it is another list's.
        if let Some(last) = self.launches.back().filter(|last| last.list != list.list as usize) {
            list.wait_for(&last.ended)?;
        }
        self.launches.push_back(Launch { list: list.list as usize, ended, image: None, handover: None });
        self.keeps.add_launch(work.iter().flat_map(|work| work.keep.iter().flatten()));
        Ok(())
    }

    pub fn end(&self, list: &Appending<'_>) -> Result<()> {
        list.closing_barrier(self.launches.back().map(|launch| &launch.ended))
    }

    fn current(&mut self) -> Result<&mut Launch> {
        self.launches.back_mut().ok_or_else(|| Error::invalid("no launch has begun"))
    }

    /// Holds the block of the current launch's image until that launch has ended.
    pub fn hold_image(&mut self, block: Arc<Pinned>) -> Result<()> {
        self.current()?.image = Some(block);
        Ok(())
    }

    /// Two events that last until the current launch has ended.
    pub fn lend_events(&mut self, streams: &Streams) -> Result<&[Event; 2]> {
        Ok(self.current()?.handover.insert([streams.event()?, streams.event()?]))
    }

    /// A launch may be waiting for the event of the one before, which is therefore free only when both have ended.
    pub fn forget_ended(&mut self, streams: &Streams) {
        while self.launches.get(1).or(self.launches.front()).is_some_and(|launch| !launch.ended.is_pending())
        {
            if let Some(Launch { ended, handover, .. }) = self.launches.pop_front() {
                streams.events.recycle(handover.into_iter().flatten().chain([ended]));
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        self.launches.back().is_some_and(|last| last.ended.is_pending())
    }

    /// What only ended launches have kept alive, for the caller to drop outside its lock. Later launches may be running.
    pub fn take_spent(&mut self) -> Vec<Keep> {
        let launches = &self.launches;
        self.keeps
            .take_spent(|| launches.len() - launches.partition_point(|launch| !launch.ended.is_pending()))
    }
}

/// The values that launches refer to.
#[derive(Default)]
struct Keeps {
    launch_count: usize,
    /// Each with the number of the last launch that refers to it, from 1.
    values: Vec<(Keep, usize)>,
}

impl Keeps {
    fn add_launch<'a>(&mut self, values: impl IntoIterator<Item = &'a Keep>) {
        self.launch_count += 1;
        for value in values {
            match self.values.iter_mut().find(|(known, _)| Arc::ptr_eq(known, value)) {
                Some((_, last)) => *last = self.launch_count,
                None => self.values.push((value.clone(), self.launch_count)),
            }
        }
    }

    /// `count_pending` asks the driver how many launches have not ended, so it is called only if something could be freed.
    fn take_spent(&mut self, count_pending: impl FnOnce() -> usize) -> Vec<Keep> {
        if self.values.iter().all(|(value, _)| Arc::strong_count(value) > 1) {
            return Vec::new();
        }
        let ended = self.launch_count - count_pending();
        self.values.extract_if(.., |(_, last)| *last <= ended).map(|(value, _)| value).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_freed_when_its_last_launch_has_ended_though_later_ones_have_not() {
        let (mut keeps, [once, twice]) = (Keeps::default(), [0, 1].map(|number| Arc::new(number) as Keep));
        let watches = [&once, &twice].map(Arc::downgrade);
        keeps.add_launch([&once, &twice]);
        keeps.add_launch([&twice]);
        keeps.add_launch([]);
        assert!(keeps.take_spent(|| panic!("the driver was asked")).is_empty());

        drop((once, twice));
        for (pending, alive) in [(3, [1, 1]), (2, [0, 1]), (1, [0, 0])] {
            drop(keeps.take_spent(|| pending));
            assert_eq!(watches.each_ref().map(|watch| watch.strong_count()), alive, "with {pending} pending");
        }
    }
}
