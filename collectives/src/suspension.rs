//! Suspending a communicator, which gives its device memory back, and resuming it.

use std::sync::Arc;

use weftline_hal_core::{Capability, Error, ErrorKind, Result};
use weftline_hal_support::wait::outlasts;

use crate::communicator::Communicator;
use crate::memory::{MemoryUsage, Workspace};
use crate::setup::Resources;

impl Communicator {
    /// Gives back the device memory of the scratch, of the network's staging and of all [`Experts`](crate::Experts),
    /// and keeps their addresses, so that captured graphs replay after [`Self::resume`]. Every rank calls this. When it
    /// returns, all ranks have let go of the memory. On a suspended communicator it does nothing.
    ///
    /// Buffers and windows keep their memory and their contents. A suspended communicator refuses operations, and does
    /// not fail for that. It can still make buffers and windows, and be split, shrunk, aborted or dropped. A graph that
    /// is replayed meanwhile fails it, and sets all bits of its outputs. No thread may replay one during this call, or
    /// during [`Self::resume`].
    ///
    /// Queued work and replays are waited for, for up to half the timeout. With
    /// [graph mixing](crate::Config::graph_mixing) off, the program must wait for its replays itself.
    ///
    /// # Errors
    /// All ranks get the same one. After these two, the communicator runs on as before:
    ///
    /// - [`ErrorKind::Unsupported`]: a rank cannot keep its addresses, as without virtual memory.
    /// - [`ErrorKind::Busy`]: work has not ended, or something has been sent and not yet received.
    ///
    /// The communicator fails if a rank is lost, is late, or waits in a call for one that is suspending.
    pub fn suspend(&self) -> Result<()> {
        self.change_to(true, |resources| {
            let is_ready = self.can_suspend(resources).map_err(Error::from).and_then(|()| self.await_idle());
            let met =
                self.health.suspenders.meet(is_ready.is_ok(), || self.meet_to("suspending", is_ready))?;
            if met.is_err() {
                return Ok(met);
            }
            self.session().reap();
            let workspaces = self.memory.workspaces();
            let prepared = resources.prepare_release(&workspaces)?;
            if prepared.is_ok() {
                self.health.set_suspended(true);
                // SAFETY: all ranks' work has ended, and a suspended communicator launches none and sends no alert.
                let released = unsafe { resources.release(&workspaces) };
                self.guard(resources, &workspaces);
                released?;
            }
            Ok(prepared)
        })
    }

    /// Takes the memory again that [`Self::suspend`] gave back, at the same addresses. Every rank calls this. On a
    /// communicator that is not suspended it does nothing.
    ///
    /// # Errors
    /// All ranks get the same one. If a rank is out of memory, which is [`ErrorKind::Exhausted`], or its driver refuses,
    /// all stay suspended, hold no more than before, and can try again. The communicator fails if a rank is lost or late.
    pub fn resume(&self) -> Result<()> {
        self.change_to(false, |resources| {
            // No rank takes memory before all are here, since another may still be using that of a shared device.
            let met = self.meet_to("resuming", self.await_idle())?;
            if met.is_err() {
                return Ok(met);
            }
            let workspaces = self.memory.workspaces();
            // SAFETY: the communicator is suspended, and its replays have ended.
            let restored = unsafe { resources.restore(&self.memory, &workspaces) };
            match restored {
                Ok(Ok(())) => self.health.set_suspended(false),
                _ => self.guard(resources, &workspaces),
            }
            restored
        })
    }

    /// Whether the communicator is [suspended](Self::suspend).
    pub fn is_suspended(&self) -> bool {
        self.health.is_suspended()
    }

    /// The memory that this rank holds, and how much of it [`Self::suspend`] gives back. Any thread may ask, at any time.
    pub fn memory_usage(&self) -> MemoryUsage {
        let mut holdings = self.memory.holdings();
        if let Ok(resources) = self.resources() {
            holdings.extend(resources.holdings(self.has_graphs()));
            if self.can_suspend(&resources).is_err() {
                holdings.iter_mut().for_each(|holding| holding.suspended = holding.running);
            }
        }
        MemoryUsage::new(self.is_suspended(), holdings)
    }

    /// Runs `change`, unless the communicator is in that state already. Its outer error fails the communicator, because
    /// the ranks may no longer agree on the state.
    fn change_to(
        &self,
        is_suspended: bool,
        change: impl FnOnce(&Resources) -> Result<Result<()>>,
    ) -> Result<()> {
        self.health.bootstrap.check_caller()?;
        let _turn = self.take_turn()?;
        self.work_status()?;
        if self.is_suspended() == is_suspended {
            return Ok(());
        }
        let outcome = change(&*self.resources()?).unwrap_or_else(|error| Err(self.health.fail(error)));
        self.work_status().and(outcome)
    }

    fn resources(&self) -> Result<Arc<Resources>> {
        self.resources
            .upgrade()
            .ok_or_else(|| Error::invalid("the backend has not kept its session's binding"))
    }

    fn can_suspend(&self, resources: &Resources) -> Capability {
        resources.can_release().and(self.reports_idle.clone())
    }

    /// Waits for all ranks as a split does, and gives them the error of the first that is not ready.
    fn meet_to(&self, stage: &'static str, is_ready: Result<()>) -> Result<Result<()>> {
        let is_ready = is_ready.map_err(|error| error.during(stage).on_rank(self.rank()));
        Ok(self.meet(stage, is_ready)?.into_iter().collect())
    }

    /// Waits for this rank's queued work. A rank that gives up must still be in time for the others.
    fn await_idle(&self) -> Result<()> {
        let limit = self.health.bootstrap.timeout() / 2;
        let is_busy =
            || !self.is_blocking && self.session().is_idle() != Ok(true) && self.health.check().is_ok();
        if outlasts(limit, || weftline_hal_core::interrupt::check().is_ok() && is_busy()) {
            let error = Error::new(ErrorKind::Busy, format!("queued work has not ended within {limit:?}"));
            return Err(error.with_hint("wait for the communicator's streams, and try again"));
        }
        self.health.check()
    }

    fn has_graphs(&self) -> bool {
        self.device().executor().recorder().is_ok() && self.session().may_replay()
    }

    /// A missing guard is no error, since it matters only to a program that replays when it must not.
    fn guard(&self, resources: &Resources, workspaces: &[Arc<Workspace>]) {
        if self.has_graphs()
            && let Err(error) = resources.guard(workspaces)
        {
            tracing::warn!(
                "on {}: a replay would fault the device until the communicator resumes: {error}",
                self.rank()
            );
        }
    }
}
