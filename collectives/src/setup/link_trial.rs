//! Tries the links as calls use them. Each rank's kernel stores a message and then a flag at every peer, polls for
//! their flags, and reads their messages. A link can carry copies and yet lose such stores, or reorder them.
//!
//! The trial has a status and a short deadline of its own, so a link that fails it leaves the communicator healthy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_hal_core::exec::channel::{Channels, Layout, MAILBOX_SIZE, Role};
use weftline_hal_core::exec::status::Status;
use weftline_hal_core::exec::{Batch, Binding, Call, OwnedStream, Parts, Route, Session, Work};
use weftline_hal_core::memory::Staging;
use weftline_hal_core::plan::{Action, Flag, Lane, Part, Place, Plan, Slot, Step, Transfer, Turn};
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{
    Address, Algorithm, Bytes, Collective, Count, DataType, Error, ErrorKind, LocalRank, Operator, Rank,
    Result, Signature,
};

use super::Setup;
use super::arena::Broken;

/// How long kernels poll in each attempt. The second is made only if a rank was late for the first.
const DEADLINES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
/// A message is many stores, so that a flag has some to overtake.
const LONGEST_MESSAGE: usize = 4096;

/// Each arena holds one channel with a slot per local rank, then the messages that the kernel has read, then its own.
struct Trial<'a> {
    setup: &'a Setup,
    ranks: &'a [Rank],
    arenas: &'a [Address],
    me: LocalRank,
    message_size: usize,
    layout: Layout,
}

/// An executor that is ready to launch.
struct Attempt {
    session: Box<dyn Session>,
    stream: Box<dyn OwnedStream>,
    status: Arc<dyn Staging>,
}

/// Gives this rank's broken links, and leaves its arena zeroed. `arenas` are those of the local ranks, each of `size`,
/// or `None` if this rank's domain needs no trial. The outer error is one that all ranks have.
pub(super) fn run(
    setup: &Setup,
    topology: &Topology,
    arenas: Option<&[Address]>,
    size: Bytes,
) -> Result<Result<Vec<Broken>>> {
    let (bootstrap, mut unheard, mut is_conclusive) = (&setup.bootstrap, None, false);
    let trial = arenas.map(|arenas| Trial::new(setup, topology, arenas, size));
    for deadline in DEADLINES {
        // Loading code and pinning memory can wait for a running kernel, so all ranks do those before any launches.
        let attempt = trial.as_ref().map(|trial| trial.prepare(deadline)).transpose();
        let attempt = bootstrap.vote("preparing to try the links", attempt)??;
        // No rank launches before every rank has read its clock.
        let start = Instant::now();
        bootstrap.agree("starting to try the links", Ok(()))?;
        let outcome = trial.as_ref().zip(attempt.as_ref()).map(|(trial, attempt)| trial.launch(attempt));
        let outcome = outcome.transpose().map(|ending| {
            let polled;
            (unheard, polled) = ending.unwrap_or_default();
            // A kernel that started in the first half of the deadline cannot be why a peer gave up.
            (unheard.is_some(), start.elapsed() > polled + deadline / 2)
        });
        let all = bootstrap.agree("trying the links", outcome)?;
        is_conclusive =
            !all.iter().any(|&(gave_up, _)| gave_up) || !all.iter().any(|&(_, was_late)| was_late);
        if is_conclusive {
            break;
        }
    }
    Ok(trial.map_or(Ok(Vec::new()), |trial| {
        let broken = trial.judge(unheard, is_conclusive)?;
        trial.clear().map(|()| broken)
    }))
}

impl<'a> Trial<'a> {
    fn new(setup: &'a Setup, topology: &'a Topology, arenas: &'a [Address], size: Bytes) -> Self {
        let mut layout = Layout { mailboxes: Bytes(arenas.len() * MAILBOX_SIZE), ..Layout::default() };
        let room = size.0.saturating_sub(Binding::PREFIX.0 + layout.size().0);
        let message_size = (room / (3 * arenas.len() + 1)).min(LONGEST_MESSAGE) & !127;
        layout.scratch = Bytes(arenas.len() * message_size);
        let (ranks, me) = (topology.domain_of(setup.rank).ranks(), topology.local_rank(setup.rank));
        Self { setup, ranks, arenas, me, message_size, layout }
    }

    fn peers(&self) -> impl Iterator<Item = LocalRank> + use<> {
        Role::Collective.peers(self.me, self.arenas.len())
    }

    /// No byte is 0, and no two local ranks have the same message.
    fn message_of(&self, writer: LocalRank) -> impl Iterator<Item = u8> + use<> {
        (0..self.message_size).map(move |index| (1 + (index + writer.index()) % (254 + index % 2)) as u8)
    }

    fn channel(&self) -> Address {
        self.arenas[self.me.index()] + Binding::PREFIX
    }

    fn output(&self) -> Address {
        self.channel() + self.layout.size()
    }

    fn input(&self) -> Address {
        self.output() + self.layout.scratch
    }

    fn clear(&self) -> Result<()> {
        let arena = self.arenas[self.me.index()];
        let used = Bytes((self.input().0 - arena.0) as usize + self.message_size);
        // SAFETY: the range is inside the arena, and no local rank's kernel is running.
        unsafe { self.setup.device.memory().zero(arena, used) }
    }

    fn prepare(&self, deadline: Duration) -> Result<Attempt> {
        if self.message_size == 0 {
            return Err(Error::invalid("the scratch is too small").with_hint("raise the scratch size"));
        }
        let (memory, executor) = (self.setup.device.memory(), self.setup.device.executor());
        self.clear()?;
        // SAFETY: the input is inside the arena, which nothing else uses yet.
        unsafe { memory.write(self.input(), &Vec::from_iter(self.message_of(self.me))) }?;
        let status: Arc<dyn Staging> = memory.staging(Bytes(size_of::<Status>()))?.into();
        let binding = Binding::new(self.arenas.to_vec(), self.me, status.clone(), deadline, Arc::new(()));
        // SAFETY: the caller's arenas outlive the session, whose drop waits for its work.
        let session = unsafe { executor.attach(binding) }?;
        Ok(Attempt { session, stream: executor.create_stream()?, status })
    }

    fn work(&self) -> Work {
        let slot = |owner, writer: LocalRank| Place::Scratch {
            owner,
            slot: Slot { base: writer.0.into(), depth: 1, turn: Turn::CHUNK },
        };
        let copy = |source, targets| Transfer::new(vec![source], targets, Part(0), false);
        let receive = |peer: LocalRank| {
            copy(slot(self.me, peer), vec![Place::Output { peer: None, part: Some(Part(peer.0.into())) }])
        };
        let send = copy(
            Place::Input { peer: None, part: None },
            self.peers().map(|peer| slot(peer, self.me)).collect(),
        );
        let flags = || self.peers().map(|peer| Flag { peer, index: 0, guard: None }).collect();
        let actions = [
            Action::Move(vec![send]),
            Action::Signal(Turn::CHUNK, flags()),
            Action::Wait(Turn::CHUNK, flags()),
            Action::Move(self.peers().map(receive).collect()),
        ];
        let lane = Lane::new(actions.map(|action| Step { action, lag: 0, last_only: false }).into());

        let count = Count(self.message_size);
        let signature = Signature {
            collective: Collective::AllGather,
            data_type: DataType::U8,
            operator: Operator::Sum,
            algorithm: Algorithm::OneShot,
            root: Rank(0),
            count,
            digest: 0,
        };
        let parts = Parts::Even { stride: count, total: Count(self.layout.scratch.0) };
        let channels = Channels {
            role: Role::Collective,
            layout: self.layout,
            own: Binding::PREFIX,
            theirs: Binding::PREFIX,
            stride: self.layout.size(),
            count: 1,
            first: 0,
            tag: 0,
        };
        let call = Call::new(signature, self.input(), self.output(), parts);
        Work::new(call, Route::new(Arc::new(Plan::new(vec![lane])), count), channels)
    }

    /// Runs the kernel to its end. It gives the local rank for which the kernel gave up waiting, if any, and how long
    /// it is known to have polled.
    fn launch(&self, Attempt { session, stream, status }: &Attempt) -> Result<(Option<LocalRank>, Duration)> {
        let (executor, work) = (self.setup.device.executor(), [self.work()]);
        // SAFETY: the work stays inside the arenas, and the staging holds nothing but the status.
        let status = unsafe {
            let launched = executor.launch(stream.stream(), &[Batch::new(&**session, &work, 1)]);
            // A launch that reports an error may have been queued all the same.
            launched.and(executor.synchronize(stream.stream()))?;
            Status::within(&**status)
        };
        let unexplained = |cause| Error::new(ErrorKind::System, format!("the kernel stopped: {cause:?}"));
        let unheard = status.fault().map(|fault| fault.peer.ok_or_else(|| unexplained(fault.cause)));
        Ok((unheard.transpose()?, status.take_stall().map_or(Duration::ZERO, |stall| stall.waited)))
    }

    /// The links that have failed, once all kernels have ended. A wait that was given up counts against a link only if
    /// the trial `is_conclusive`, which it is not if the ranks never ran at the same time.
    fn judge(&self, unheard: Option<LocalRank>, is_conclusive: bool) -> Result<Vec<Broken>> {
        // A channel's first piece uses half 1, whose slots lie just before the output.
        let mut found = vec![0; 2 * self.layout.scratch.0];
        // SAFETY: the slots and the output are inside the arena.
        unsafe { self.setup.device.memory().read(self.channel() + self.layout.scratch_at(1), &mut found) }?;
        let (stored, read) = found.split_at(self.layout.scratch.0);
        let broken = |peer: LocalRank| {
            let has_message = |all: &[u8]| {
                all[peer.index() * self.message_size..][..self.message_size]
                    .iter()
                    .copied()
                    .eq(self.message_of(peer))
            };
            let symptom = match unheard {
                _ if !has_message(stored) => "a kernel's stores do not arrive",
                Some(_) if unheard == Some(peer) && is_conclusive => {
                    "a polling kernel does not see a kernel's stores"
                }
                None if !has_message(read) => "a kernel's flag overtakes its data",
                _ => return None,
            };
            let cause = Error::new(ErrorKind::System, format!("copies work, but {symptom}"))
                .with_hint("over PCIe, check the host's IOMMU and ACS settings");
            Some(Broken::new(self.ranks[peer.index()], self.setup.rank, &cause))
        };
        self.peers().filter_map(broken).collect()
    }
}
