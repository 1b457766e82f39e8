//! Zero-copy plans, in which the ranks of one domain use each other's registered buffers.
//!
//! The handshake opens the buffers, and flags close them: no rank leaves while a peer may still use its
//! buffers. A rank that fails cannot wait for those flags, and its caller may reuse the buffers at once.
//! The [`Form`]s differ in what keeps that safe.

use weftline_hal_core::plan::{Action, Flag, Lane, Part, Place, Plan, StepKinds, Transfer, Turn};
use weftline_hal_core::{Collective, LocalRank, Rank};

use super::builder::Steps;
use super::{Arrange, Arrangement, Request};

/// The flag of a rank that has finished with its peers' buffers.
pub(super) const DONE: u8 = 0;
/// The flag of a rank whose own part of the output is ready to be read, chunk by chunk.
const READY: u8 = 1;
/// The flag of a rank that was still in the call when it saw every peer's [`DONE`].
pub(super) const CONFIRMED: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// Ranks write each other's outputs. An executor that fails waits until its peers have let go.
    Push,
    /// Ranks only read each other's buffers, and succeed only once each owner has confirmed that it stayed until
    /// they were done. A peer can then be stopped at any instruction, for any time, and do no harm.
    Pull,
    /// The switch reads all inputs and writes all outputs. A failing executor waits as in [`Self::Push`]. A rank that is
    /// killed also drops out of the switch's sums without a sign, so each owner confirms that it stayed.
    Multicast,
}

impl Form {
    /// The fastest form that executors with these steps can run in place of `arrangement`, with the same rounding.
    pub fn of(arrangement: Arrangement, steps: StepKinds) -> Option<Self> {
        match arrangement {
            _ if !steps.contains(StepKinds::DIRECT) => None,
            Arrangement::Nvls(_) => {
                steps.contains(StepKinds::SYMMETRIC | StepKinds::PEER_WRITES).then_some(Self::Multicast)
            }
            _ if !arrangement.folds_in_order() => None,
            _ => Some(if steps.contains(StepKinds::PEER_WRITES) { Self::Push } else { Self::Pull }),
        }
    }

    /// Whether this form has a plan for the call. To share a rooted reduction, ranks must write the root's output.
    pub fn serves(self, collective: Collective, parts: u32) -> bool {
        self == Self::Push || collective != Collective::Reduce || parts == 1
    }

    /// How many flags travel one after another, between the handshake and the end.
    pub fn flag_hops(self, collective: Collective, parts: u32) -> u32 {
        match self {
            Self::Push => 1,
            Self::Multicast => 2,
            Self::Pull => 2 + u32::from(passes_parts_on(collective, parts)),
        }
    }
}

/// Whether each rank makes one part of a result that all need.
fn passes_parts_on(collective: Collective, parts: u32) -> bool {
    matches!(collective, Collective::AllReduce | Collective::Broadcast) && parts > 1
}

/// Which of the input and the output [`Form::Multicast`] uses through the switch.
pub(crate) fn multicast_sides(collective: Collective) -> [bool; 2] {
    [collective.reduces(), collective != Collective::ReduceScatter]
}

/// Whether the plan is right even if some ranks' buffers overlap in the way that the call allows.
pub(crate) fn works_in_place(collective: Collective, parts: u32) -> bool {
    match collective {
        Collective::AllToAll => false,
        Collective::AllReduce => parts > 1,
        _ => true,
    }
}

/// The plan of `me` among `size` ranks, for buffers of one part, or of one per rank.
pub(crate) fn plan(form: Form, size: u32, me: Rank, request: &Request, parts: u32) -> Plan {
    let ranks = Ranks { size, me: me.0, root: request.root.0, collective: request.collective, parts };
    let flags = |index| {
        (0..size).filter_map(|rank| ranks.peer(rank)).map(|peer| Flag { peer, index, guard: None }).collect()
    };
    let (mut steps, mut lag) = (Steps::default(), 0);
    let transfers = match form {
        Form::Push => ranks.pushes(),
        Form::Pull => ranks.pulls(),
        Form::Multicast => ranks.multicasts(),
    };
    steps.moves(0, transfers);
    if form == Form::Pull && passes_parts_on(request.collective, parts) {
        // A chunk is fetched one round after it was made, when it is still in the cache and its flag has come.
        lag = 1;
        steps.push(0, false, Action::Signal(Turn::CHUNK, flags(READY)));
        steps.push(lag, false, Action::Wait(Turn::CHUNK, flags(READY)));
        steps.moves(lag, ranks.pulls_of_other_parts());
    }
    // The closing flags follow the last chunk. A piece with no chunks has none on any rank, so all ranks skip them
    // alike.
    let once = Turn { period: 0, phase: 0 };
    for &index in if form == Form::Push { &[DONE][..] } else { &[DONE, CONFIRMED] } {
        steps.push(lag, true, Action::Signal(once, flags(index)));
        steps.push(lag, true, Action::Wait(once, flags(index)));
    }
    Plan::new(vec![Lane::new(steps.0)])
}

/// The ranks of a call, as one of them sees their buffers.
struct Ranks {
    size: u32,
    me: u32,
    root: u32,
    collective: Collective,
    parts: u32,
}

impl Ranks {
    fn pushes(&self) -> Vec<Transfer> {
        let Self { me, root, parts, .. } = *self;
        let (own, mine) = (self.own_part(), Some(self.own_part()));
        let outputs = || (0..self.size).map(|rank| self.output(rank, mine)).collect();
        match self.collective {
            Collective::Broadcast | Collective::Reduce if parts == 1 && me != root => Vec::new(),
            Collective::Broadcast => self.transfer(own, vec![self.input(root, mine)], outputs()),
            Collective::Reduce => self.transfer(own, self.inputs(), vec![self.output(root, mine)]),
            Collective::AllGather => self.transfer(own, vec![self.input(me, None)], outputs()),
            Collective::Gather => {
                self.transfer(own, vec![self.input(me, None)], vec![self.output(root, mine)])
            }
            Collective::AllToAll => self.for_each(|rank| {
                self.transfer(own, vec![self.input(me, Some(Part(rank)))], vec![self.output(rank, mine)])
            }),
            Collective::AllReduce if parts > 1 => self.transfer(own, self.inputs(), outputs()),
            _ => self.pulls(),
        }
    }

    fn multicasts(&self) -> Vec<Transfer> {
        let (me, own) = (self.me, self.own_part());
        let (source, target) = match self.collective {
            Collective::Broadcast if me != self.root => return Vec::new(),
            Collective::Broadcast | Collective::AllGather => {
                (self.input(me, None), Place::MulticastOutput(own))
            }
            Collective::ReduceScatter => (Place::MulticastInput(own), self.output(me, None)),
            _ => (Place::MulticastInput(own), Place::MulticastOutput(own)),
        };
        self.transfer(own, vec![source], vec![target])
    }

    /// All that this rank takes from the inputs.
    fn pulls(&self) -> Vec<Transfer> {
        let Self { me, root, .. } = *self;
        let (own, mine) = (self.own_part(), Some(self.own_part()));
        let fetch = |rank, part| {
            self.transfer(Part(rank), vec![self.input(rank, part)], vec![self.output(me, Some(Part(rank)))])
        };
        match self.collective {
            Collective::Gather | Collective::Reduce if me != root => Vec::new(),
            Collective::AllGather | Collective::Gather => self.for_each(|rank| fetch(rank, None)),
            Collective::AllToAll => self.for_each(|rank| fetch(rank, mine)),
            Collective::Broadcast => {
                self.transfer(own, vec![self.input(root, mine)], vec![self.output(me, mine)])
            }
            Collective::Scatter => {
                self.transfer(own, vec![self.input(root, mine)], vec![self.output(me, None)])
            }
            Collective::ReduceScatter => self.transfer(own, self.inputs(), vec![self.output(me, None)]),
            _ => self.transfer(own, self.inputs(), vec![self.output(me, mine)]),
        }
    }

    /// The parts that the other ranks have made. The root of a broadcast has them in its input.
    fn pulls_of_other_parts(&self) -> Vec<Transfer> {
        let has_all = self.collective == Collective::Broadcast && self.me == self.root;
        let fetch = |rank| {
            let part = Some(Part(rank));
            let source = if has_all { self.input(self.me, part) } else { self.output(rank, part) };
            Transfer::new(vec![source], vec![self.output(self.me, part)], Part(rank), false)
        };
        self.in_turn().filter(|&rank| rank != self.me).map(fetch).collect()
    }

    /// Every rank, from the next one on, so that the ranks do not all turn to the same peer at once.
    fn in_turn(&self) -> impl Iterator<Item = u32> {
        (1..=self.size).map(|ahead| (self.me + ahead) % self.size)
    }

    fn for_each(&self, transfers: impl Fn(u32) -> Vec<Transfer>) -> Vec<Transfer> {
        self.in_turn().flat_map(transfers).collect()
    }

    fn transfer(&self, extent: Part, sources: Vec<Place>, targets: Vec<Place>) -> Vec<Transfer> {
        vec![Transfer::new(sources, targets, extent, self.collective.reduces())]
    }

    fn own_part(&self) -> Part {
        Part(if self.parts == 1 { 0 } else { self.me })
    }

    /// This rank's own part of every rank's input.
    fn inputs(&self) -> Vec<Place> {
        (0..self.size).map(|rank| self.input(rank, Some(self.own_part()))).collect()
    }

    fn input(&self, rank: u32, part: Option<Part>) -> Place {
        Place::Input { peer: self.peer(rank), part }
    }

    fn output(&self, rank: u32, part: Option<Part>) -> Place {
        Place::Output { peer: self.peer(rank), part }
    }

    fn peer(&self, rank: u32) -> Option<LocalRank> {
        (rank != self.me).then_some(LocalRank(rank as u16))
    }
}
