//! The settings of a test's communicator.

use std::sync::Arc;
use std::time::Duration;

use weftline::{Algorithm, Builder, Bytes, Communicator, Features, Rank, Result, UniqueId};
use weftline_collectives::{Config, Membership};
use weftline_hal_host::TcpProvider;

use super::observed::Observed;
use super::{Tally, World};
use crate::harness::Suite;

/// Under a launcher, only what a [`Builder`] can express is possible: no `domains` and no `tally`.
#[derive(Clone)]
pub struct Setup<'a> {
    pub suite: &'a Suite,
    pub size: usize,
    pub algorithm: Option<Algorithm>,
    pub reproducible: bool,
    pub disabled: Features,
    pub timeout: Duration,
    pub scratch: Option<Bytes>,
    pub max_workers: Option<u32>,
    pub sequence_origin: u64,
    /// Each rank's link domain. TCP joins the domains.
    pub domains: Option<&'a [u8]>,
    /// Counts what the last rank asks of its device.
    pub tally: Option<Arc<Tally>>,
}

impl Suite {
    /// The default settings for `size` ranks.
    pub fn setup(&self, size: usize) -> Setup<'_> {
        let setup = Setup {
            suite: self,
            size,
            algorithm: None,
            reproducible: false,
            disabled: Features::NONE,
            timeout: self.options.timeout(),
            scratch: None,
            max_workers: None,
            sequence_origin: 0,
            domains: None,
            tally: None,
        };
        if self.options.net_only { setup.net_only() } else { setup }
    }

    /// The default settings, and then the same with no links, unless those are the same.
    pub fn linked_and_networked(&self, size: usize) -> Vec<Setup<'_>> {
        let networked = (!self.options.net_only).then(|| self.setup(size).net_only());
        std::iter::once(self.setup(size)).chain(networked).collect()
    }
}

impl<'a> Setup<'a> {
    pub fn net_only(self) -> Self {
        Self { disabled: self.disabled | Features::P2P | Features::SHM, ..self }
    }

    pub fn forcing(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    pub fn in_domains(self, domains: &'a [u8]) -> Self {
        Self { size: domains.len(), domains: Some(domains), ..self }
    }

    pub fn with_workers(self, workers: u32) -> Self {
        Self { max_workers: Some(workers), ..self }
    }

    pub fn builder(&self) -> Builder {
        let options = &self.suite.options;
        let builder = (Builder::new().backend(&options.backend).net(&options.net).timeout(self.timeout))
            .algorithm(self.algorithm)
            .reproducible(self.reproducible)
            .disable(self.disabled)
            .sequence_origin(self.sequence_origin);
        let builder = self.scratch.into_iter().fold(builder, Builder::scratch);
        self.max_workers.into_iter().fold(builder, Builder::max_workers)
    }

    pub fn connect(&self) -> World {
        let communicators = match &self.suite.launch {
            Some(_) => self.builder().connect_from_env().map(|communicator| vec![communicator]),
            None if self.domains.is_none() && self.tally.is_none() => self.builder().connect_all(self.size),
            None => self.connect_observed().into_iter().collect(),
        };
        World::new(communicators.unwrap(), self.algorithm, self.reproducible)
    }

    /// Each rank's outcome of connecting through an [`Observed`] device.
    pub fn connect_observed(&self) -> Vec<Result<Communicator>> {
        meet(self.size, |id, rank| {
            let domain = self.domains.map_or(0, |domains| domains[rank]);
            let tally = self.tally.clone().filter(|_| rank + 1 == self.size).unwrap_or_default();
            let mut config = Config::new(Arc::new(Observed::new(self.suite.device(rank), domain, tally)));
            config.providers = vec![Arc::new(TcpProvider)];
            (config.algorithms, config.reproducible) = (self.algorithm.into(), self.reproducible);
            (config.disabled, config.max_workers) = (self.disabled, self.max_workers);
            config.scratch = self.scratch;
            config.sequence_origin = self.sequence_origin;
            let mut membership = Membership::with_id(id, Rank(rank as u32), self.size);
            membership.timeout = self.timeout;
            Communicator::connect(membership, config)
        })
    }
}

/// Calls `connect` on `size` threads at once, with one id and each thread's number.
pub fn meet<T: Send>(size: usize, connect: impl Fn(UniqueId, usize) -> T + Sync) -> Vec<T> {
    let id = UniqueId::loopback().unwrap();
    side_by_side(size, |number| connect(id, number))
}

/// Runs `work` for each of `size` ranks, on a thread of its own.
pub fn side_by_side<T: Send>(size: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
