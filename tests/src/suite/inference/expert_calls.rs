//! A round of an expert layer as the calls of one rank.

use weftline::{
    DataType, Element, ExpertRows, ExpertShape, Experts, F8E4M3, Group, Operation, RawRegion, Result, bf16,
    f16,
};

use crate::model::{Layer, Round, RoundSpec};
use crate::world::{Placed, Player, Stage, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Dispatch,
    DispatchSend,
    DispatchReceive,
    Combine,
    CombineSend,
    CombineReceive,
}

pub const WHOLE: [Call; 2] = [Call::Dispatch, Call::Combine];
pub const HALVES: [Call; 4] =
    [Call::DispatchSend, Call::DispatchReceive, Call::CombineSend, Call::CombineReceive];

/// A rank's handle, whatever its element type.
pub trait Handle: Send + Sync {
    /// Hands the operation for one of a round's calls to `issue`.
    fn lend(
        &self,
        call: Call,
        turn: &Turn<'_>,
        issue: &mut dyn FnMut(Operation<'_>) -> Result<()>,
    ) -> Result<()>;

    /// Makes the call through the handle's blocking methods.
    fn run(&self, call: Call, turn: &Turn<'_>) -> Result<()>;

    fn max_rows(&self) -> usize;
}

/// One rank's part in a round.
#[derive(Clone)]
pub struct Turn<'a> {
    pub player: &'a Player,
    pub handle: &'a dyn Handle,
    pub round: &'a Round,
    pub placed: Placed<'a>,
}

impl Turn<'_> {
    /// Queues calls on the rank's stream, with no synchronisation. It goes on after an error, and returns the first.
    pub fn enqueue(&self, calls: &[Call]) -> Result<()> {
        // SAFETY: the stream is live, and the stage and the handle outlive the call.
        let mut issue =
            |operation: Operation<'_>| unsafe { self.player.enqueue(operation, self.player.stream) };
        calls.iter().map(|&call| self.handle.lend(call, self, &mut issue)).fold(Ok(()), Result::and)
    }

    /// Queues calls, and waits for them.
    pub fn call(&self, calls: &[Call]) -> Result<()> {
        self.enqueue(calls).and(self.player.finish())
    }

    /// Checks the results of the dispatch and the combine.
    pub fn check(&self) {
        self.round.check(self.player.number(), self.placed.read());
    }

    /// Makes a round's calls, and checks them.
    pub fn verify(&self, calls: &[Call]) {
        self.call(calls).unwrap_or_else(|error| panic!("{error:?}, in {calls:?} of {:?}", self.round.spec));
        self.check();
    }
}

/// Adds the call of each of `turns` to `group`, and queues it.
pub fn enqueue_with(mut group: Group<'_>, call: Call, turns: &[Turn<'_>]) -> Result<()> {
    let Some((turn, others)) = turns.split_first() else {
        // SAFETY: the stages and the handles outlive the calls.
        return unsafe { group.enqueue() };
    };
    turn.handle.lend(call, turn, &mut |operation| {
        let mut group = std::mem::take(&mut group);
        // SAFETY: the stream is live.
        unsafe { group.add_on(turn.player, operation, turn.player.stream) };
        enqueue_with(group, call, others)
    })
}

/// What a round's calls borrow.
struct Regions<T: Element> {
    tokens: RawRegion<T>,
    narrow: RawRegion<i32>,
    wide: RawRegion<i64>,
    is_wide: bool,
    received: Received<T>,
    combined: RawRegion<T>,
    weights: RawRegion<f32>,
    output: RawRegion<T>,
}

/// What a dispatch writes.
struct Received<T: Element> {
    rows: RawRegion<T>,
    codes: RawRegion<F8E4M3>,
    scales: RawRegion<f32>,
    counts: RawRegion<i32>,
    fp8: bool,
}

impl<T: Element> Regions<T> {
    fn of(Turn { player, round, placed, .. }: &Turn<'_>) -> Self {
        Self {
            tokens: placed.region("tokens"),
            narrow: placed.region("choices"),
            wide: placed.region("choices"),
            is_wide: round.spec.choice_types[player.number()] == DataType::I64,
            received: Received {
                rows: placed.region("rows"),
                codes: placed.region("rows"),
                scales: placed.region("scales"),
                counts: placed.region("counts"),
                fp8: round.spec.layer.fp8,
            },
            combined: placed.region(round.combined()),
            weights: placed.region("weights"),
            output: placed.region("output"),
        }
    }
}

impl<T: Element> Received<T> {
    fn rows(&mut self) -> ExpertRows<'_> {
        match self.fp8 {
            true => ExpertRows::fp8(&mut self.codes, &mut self.scales, &mut self.counts),
            false => ExpertRows::new(&mut self.rows, &mut self.counts),
        }
    }
}

impl<T: Element> Handle for Experts<T> {
    fn lend(
        &self,
        call: Call,
        turn: &Turn<'_>,
        issue: &mut dyn FnMut(Operation<'_>) -> Result<()>,
    ) -> Result<()> {
        let Regions { tokens, narrow, wide, is_wide, received, combined, weights, output } =
            &mut Regions::<T>::of(turn);
        issue(match call {
            Call::Dispatch if *is_wide => Operation::dispatch(self, tokens, wide, received.rows()),
            Call::Dispatch => Operation::dispatch(self, tokens, narrow, received.rows()),
            Call::DispatchSend if *is_wide => Operation::dispatch_send(self, tokens, wide),
            Call::DispatchSend => Operation::dispatch_send(self, tokens, narrow),
            Call::DispatchReceive => Operation::dispatch_receive(self, received.rows()),
            Call::Combine => Operation::combine(self, combined, weights, output),
            Call::CombineSend => Operation::combine_send(self, combined),
            Call::CombineReceive => Operation::combine_receive(self, weights, output),
        })
    }

    fn run(&self, call: Call, turn @ Turn { player, .. }: &Turn<'_>) -> Result<()> {
        let Regions { tokens, narrow, wide, is_wide, received, combined, weights, output } =
            &mut Regions::<T>::of(turn);
        match call {
            Call::Dispatch if *is_wide => self.dispatch(player, tokens, wide, received.rows()),
            Call::Dispatch => self.dispatch(player, tokens, narrow, received.rows()),
            Call::DispatchSend if *is_wide => self.dispatch_send(player, tokens, wide),
            Call::DispatchSend => self.dispatch_send(player, tokens, narrow),
            Call::DispatchReceive => self.dispatch_receive(player, received.rows()),
            Call::Combine => self.combine(player, combined, weights, output),
            Call::CombineSend => self.combine_send(player, combined),
            Call::CombineReceive => self.combine_receive(player, weights, output),
        }
    }

    fn max_rows(&self) -> usize {
        Experts::max_rows(self)
    }
}

pub fn shape(layer: Layer) -> ExpertShape {
    let shape = ExpertShape::new(layer.experts, layer.top_k, layer.width, layer.max_tokens);
    let shape = if layer.fp8 { shape.fp8() } else { shape };
    let shape = layer.align.into_iter().fold(shape, ExpertShape::align);
    let shape = layer.rows_per_expert.into_iter().fold(shape, ExpertShape::rows_per_expert);
    layer.max_rows.into_iter().fold(shape, ExpertShape::max_rows)
}

/// Makes this rank's handle, and checks where it says that the experts are.
pub fn try_handle(player: &Player, layer: Layer) -> Result<Box<dyn Handle>> {
    fn of<T: Element>(player: &Player, layer: Layer) -> Result<Box<dyn Handle>> {
        let experts = player.experts::<T>(shape(layer))?;
        assert_eq!(experts.local_experts(), layer.experts_of(player.number(), player.size()));
        for rank in 0..player.size() {
            assert_eq!(experts.experts_of(rank as u32), layer.experts_of(rank, player.size()));
        }
        Ok(Box::new(experts))
    }
    match layer.data_type {
        DataType::F16 => of::<f16>(player, layer),
        DataType::Bf16 => of::<bf16>(player, layer),
        DataType::F32 => of::<f32>(player, layer),
        DataType::I32 => of::<i32>(player, layer),
        other => panic!("no test makes a handle for {other}"),
    }
}

/// A handle on every rank, and memory for some rounds.
pub struct Rig {
    pub rounds: Vec<Round>,
    pub handles: Vec<Box<dyn Handle>>,
    stages: Vec<Stage>,
}

impl Rig {
    /// With memory for `together` rounds at a time. The handles are for the first round's layer.
    pub fn new(world: &World, specs: impl IntoIterator<Item = RoundSpec>, together: usize) -> Self {
        let rounds: Vec<Round> = specs.into_iter().map(Round::new).collect();
        let handles = world.each(|player| try_handle(player, rounds[0].spec.layer).unwrap());
        Self { stages: world.stages_for(rounds.chunks(together)), rounds, handles }
    }

    /// Drops what the ranks from `size` on have.
    pub fn truncate(&mut self, size: usize) {
        self.handles.truncate(size);
        self.stages.truncate(size);
    }

    /// Writes some rounds to the rank's memory.
    pub fn load<'a>(&'a self, player: &'a Player, rounds: &'a [Round]) -> Vec<Turn<'a>> {
        let turn = |(round, placed)| Turn { player, handle: &*self.handles[player.index], round, placed };
        rounds.iter().zip(player.load(&self.stages, rounds)).map(turn).collect()
    }

    /// Writes the round with this number to the rank's memory.
    pub fn turn<'a>(&'a self, player: &'a Player, number: usize) -> Turn<'a> {
        self.load(player, &self.rounds[number..=number]).remove(0)
    }
}
