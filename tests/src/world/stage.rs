//! One rank's memory for cases, allocated before any rank is in a call.

use std::ops::Range;
use std::sync::Arc;

use weftline::hal::Device;
use weftline::hal::memory::Mapping;
use weftline::{Address, Bytes, Communicator, Group, Operation, Registration, Result, Stream, Window};

use super::{Player, calls};
use crate::model::{Case, Image, Layout, Storage};

/// What [`Batch::scribble`] writes.
const SCRIBBLE: u8 = 0x3c;

/// Memory of each sort of [`Storage`].
pub struct Stage {
    pub registration: Option<Registration>,
    window: Window<u8>,
    ordinary: Box<dyn Mapping>,
    registered: Box<dyn Mapping>,
    device: Arc<dyn Device>,
    rank: usize,
}

/// Cases in a stage's memory. Their calls must end before the stage is dropped or loaded again.
pub struct Batch<'a> {
    stage: &'a Stage,
    placed: Vec<Placed<'a>>,
}

struct Placed<'a> {
    case: &'a Case,
    layout: Layout,
    image: Image,
    base: Address,
}

impl Stage {
    /// The most memory that a case needs on any rank.
    pub fn footprint(case: &Case) -> usize {
        (0..case.counts.len()).map(|rank| Layout::of(case, rank).size).max().unwrap()
    }

    /// Every rank calls this, with the same size.
    pub fn new(communicator: &Communicator, size: usize) -> Self {
        Self::try_new(communicator, size).unwrap()
    }

    pub fn try_new(communicator: &Communicator, size: usize) -> Result<Self> {
        let device = communicator.device().clone();
        let (ordinary, registered) =
            (device.memory().allocate(Bytes(size))?, device.memory().allocate(Bytes(size))?);
        // SAFETY: the stage drops the registration before the memory.
        let registration = unsafe { communicator.register(registered.address(), Bytes(size)) }?;
        // Basic memory reaches only the devices of this host that have peer access.
        let (topology, me) = (communicator.topology(), communicator.rank());
        let is_near = |&peer| {
            topology.site(peer).host == topology.site(me).host && communicator.peer_access(peer).is_ok()
        };
        if topology.domain_of(me).ranks().iter().all(is_near) {
            registration.zero_copy()?;
        }
        let (window, rank) = (communicator.window(size)?, communicator.rank().index());
        Ok(Self { registration: Some(registration), window, ordinary, registered, device, rank })
    }

    /// Where these bytes of the memory of one sort start.
    pub fn address(&self, storage: Storage, bytes: Range<usize>) -> Address {
        assert!(bytes.end <= self.window.len(), "the cases do not fit the stage");
        let start = match storage {
            Storage::Ordinary => self.ordinary.address(),
            Storage::Registered => self.registered.address(),
            Storage::Window => self.window.address(),
        };
        start + Bytes(bytes.start)
    }

    /// Writes the cases' inputs, poison and guards. The same calls always get the same addresses.
    pub fn load<'a>(&'a self, cases: &'a [Case]) -> Batch<'a> {
        let batch = self.place(cases);
        for Placed { image, base, .. } in &batch.placed {
            // SAFETY: the range is inside the stage's memory.
            unsafe { self.device.memory().write(*base, &image.before) }.unwrap();
        }
        batch
    }

    /// Like [`Self::load`], but it writes nothing.
    pub fn place<'a>(&'a self, cases: &'a [Case]) -> Batch<'a> {
        let mut used = 0;
        let place = |case: &'a Case| {
            let layout = Layout::of(case, self.rank);
            let image = Image::of(case, &layout, self.rank);
            let base = self.address(case.manners[self.rank].storage, used..used + layout.size);
            used += layout.size;
            Placed { case, layout, image, base }
        };
        Batch { stage: self, placed: cases.iter().map(place).collect() }
    }
}

impl Batch<'_> {
    /// The operations of the case with this index.
    pub fn operations(&self, index: usize) -> Vec<Operation<'_>> {
        let Placed { case, layout, base, .. } = &self.placed[index];
        // SAFETY: each case has a range of the stage's memory to itself.
        unsafe { calls::operations(case, layout, self.stage.rank, *base) }
    }

    /// Queues the cases one by one on the rank's stream.
    pub fn enqueue(&self, player: &Player) -> Result<()> {
        (0..self.placed.len()).try_for_each(|index| self.enqueue_one(index, player, player.stream))
    }

    /// Queues the cases one by one, waits for them, and checks them.
    pub fn verify(&self, player: &Player) {
        self.enqueue(player).and_then(|()| player.finish()).unwrap();
        self.check();
    }

    /// Queues one case on one of the process's lasting streams.
    pub fn enqueue_one(&self, index: usize, communicator: &Communicator, stream: Stream) -> Result<()> {
        let mut operations = self.operations(index);
        // SAFETY: the stream is live, and the stage outlives the calls.
        unsafe {
            if operations.len() == 1 {
                return communicator.enqueue(operations.remove(0), stream);
            }
            let mut group = Group::new();
            for operation in operations {
                group.add_on(communicator, operation, stream);
            }
            group.enqueue()
        }
    }

    /// Adds all cases to a group, for one of the process's lasting streams.
    pub fn join<'a>(&'a self, group: &mut Group<'a>, communicator: &'a Communicator, stream: Stream) {
        for operation in (0..self.placed.len()).flat_map(|index| self.operations(index)) {
            // SAFETY: the stream is live.
            unsafe { group.add_on(communicator, operation, stream) };
        }
    }

    /// Queues all cases as one group on the rank's stream.
    pub fn enqueue_together(&self, player: &Player) -> Result<()> {
        let mut group = Group::new();
        self.join(&mut group, player, player.stream);
        // SAFETY: the stage outlives the calls.
        unsafe { group.enqueue() }
    }

    fn read(&self, placed: &Placed<'_>) -> Vec<u8> {
        let mut found = vec![0; placed.layout.size];
        // SAFETY: the range is inside the stage's memory.
        unsafe { self.stage.device.memory().read(placed.base, &mut found) }.unwrap();
        found
    }

    /// What each case's output holds.
    pub fn outputs(&self) -> Vec<Vec<u8>> {
        let output = |placed @ Placed { case, layout, .. }: &Placed<'_>| {
            self.read(placed)[layout.output.start..][..layout.output.len * case.data_type.size().0].to_vec()
        };
        self.placed.iter().map(output).collect()
    }

    /// Asserts that the outputs are right, and that no other byte has changed.
    pub fn check(&self) {
        self.compare(|placed| placed.image.after.clone());
    }

    /// Asserts that no byte has changed.
    pub fn check_untouched(&self) {
        self.compare(|placed| placed.image.before.clone());
    }

    /// Asserts that every bit of the results is set, and that no other byte has changed.
    pub fn check_poisoned(&self) {
        self.compare(|Placed { case, layout, image, .. }| image.poisoned(case, layout, self.stage.rank));
    }

    /// Asserts that each case has either run to its end or failed as a whole.
    pub fn check_right_or_poisoned(&self) {
        self.compare(|placed @ Placed { case, layout, image, .. }| {
            if self.read(placed) == image.after {
                image.after.clone()
            } else {
                image.poisoned(case, layout, self.stage.rank)
            }
        });
    }

    /// Overwrites all the cases' memory, as a program may once their calls have returned.
    pub fn scribble(&self) {
        for Placed { layout, base, .. } in &self.placed {
            // SAFETY: the range is inside the stage's memory.
            unsafe { self.stage.device.memory().write(*base, &vec![SCRIBBLE; layout.size]) }.unwrap();
        }
    }

    /// Asserts that nothing has been written since [`Self::scribble`].
    pub fn check_scribbled(&self) {
        self.compare(|placed| vec![SCRIBBLE; placed.layout.size]);
    }

    fn compare(&self, expected: impl Fn(&Placed<'_>) -> Vec<u8>) {
        for placed @ Placed { case, layout, .. } in &self.placed {
            if let Some(difference) = Image::difference(case, layout, &expected(placed), &self.read(placed)) {
                panic!("on rank {}, {difference}, in {case:?}", self.stage.rank);
            }
        }
    }
}
