//! What a call does, for types that are known only at run time.

use std::marker::PhantomData;

use weftline::{
    Address, AllToAllLayout, Block, Buffers, Collective, DataType, DeviceCounts, Element, ExpertRows,
    Experts, Operation, Rank, Reduction, Region, RmsNorm, Scale, Window,
};

use crate::element::with_type;
use crate::interpreter::Released;

/// Elements that the rank's device can use until the call has ended. An array that is absent has the address 0.
#[derive(Clone, Copy)]
pub struct Span {
    address: Address,
    len: usize,
    data_type: DataType,
    is_host_memory: bool,
}

impl Span {
    pub const NONE: Self =
        Self { address: Address(0), len: 0, data_type: DataType::U8, is_host_memory: true };

    /// # Safety
    /// The elements must stay allocated until every operation that is given the span has ended, and be writable if one
    /// writes them.
    pub unsafe fn new(address: Address, len: usize, data_type: DataType, is_host_memory: bool) -> Self {
        Self { address, len, data_type, is_host_memory }
    }

    fn typed<T: Element>(&mut self) -> &mut Typed<T> {
        assert!(self.len == 0 || size_of::<T>() == self.data_type.size().0, "the dtype was not checked");
        // SAFETY: `Typed` is a transparent wrapper.
        unsafe { &mut *std::ptr::from_mut(self).cast() }
    }
}

#[repr(transparent)]
struct Typed<T>(Span, PhantomData<T>);

// SAFETY: whoever made the span has promised this.
unsafe impl<T: Element> Region for Typed<T> {
    type Element = T;

    fn locate(&self) -> (Address, usize) {
        (self.0.address, self.0.len)
    }

    fn is_host_memory(&self) -> bool {
        self.0.is_host_memory
    }
}

fn buffers<'a>(data_type: DataType, input: Span, output: Span) -> Buffers<'a> {
    // SAFETY: whoever made the spans has promised this.
    unsafe { Buffers::raw(data_type, (input.address, input.len), (output.address, output.len)) }
}

/// How a collective's arrays are divided among the ranks.
pub enum Counts {
    Even,
    PerRank(Vec<usize>),
    /// The counts to send and to receive, and perhaps their offsets.
    Pairs([Vec<usize>; 2], Option<[Vec<usize>; 2]>),
}

pub enum OneSided {
    Put(usize),
    Get(usize),
    PutBlocks(Vec<Block>),
    GetBlocks(Vec<Block>),
    Signal,
    Wait,
}

pub enum Quantisation {
    Fixed(f32),
    /// The scale is read from an array.
    Read,
    /// Each row's scale is written to an array.
    PerRow,
}

#[derive(Clone, Copy)]
pub enum ExpertStep {
    Dispatch,
    DispatchSend,
    DispatchReceive,
    Combine,
    CombineSend,
    CombineReceive,
}

/// Each variant lists the arrays that it takes.
pub enum Action {
    /// The input and the output. `in_place` makes the input serve as both.
    Collective {
        collective: Collective,
        unit: DataType,
        in_place: bool,
        reduction: Reduction,
        root: Rank,
        counts: Counts,
    },
    Barrier,
    /// The data.
    Send(Rank),
    Receive(Rank),
    /// The window, and the data.
    OneSided(std::sync::Arc<dyn AnyWindow>, Rank, OneSided),
    /// The weight, the input, the output, the residual and the scales.
    Norm {
        epsilon: f32,
        bias: f32,
        in_place: bool,
        has_residual: bool,
        quantisation: Option<Quantisation>,
    },
    /// The input, the output, and the counts to send and to receive, which are of rows of this length.
    Counted(usize),
    /// Those of the step's `Operation`, with `ExpertRows` as its rows, scales and counts.
    Experts(std::sync::Arc<dyn AnyExperts>, ExpertStep, bool),
}

fn split<const N: usize>(spans: &mut [Span]) -> &mut [Span; N] {
    spans.try_into().expect("the call has added the wrong number of arrays")
}

impl Action {
    pub fn operation<'a>(&'a self, spans: &'a mut [Span]) -> Operation<'a> {
        match *self {
            Self::Collective { collective, unit, in_place, reduction, root, ref counts } => {
                let [input, output] = *split(spans);
                let buffers = buffers(unit, input, if in_place { input } else { output });
                collective_operation(collective, buffers, reduction, root, counts)
            }
            Self::Barrier => Operation::barrier(),
            Self::Send(peer) => Operation::send(buffers(spans[0].data_type, spans[0], Span::NONE), peer),
            Self::Receive(peer) => {
                Operation::receive(buffers(spans[0].data_type, Span::NONE, spans[0]), peer)
            }
            Self::OneSided(ref window, peer, ref action) => window.operation(action, peer, &mut spans[1]),
            Self::Norm { epsilon, bias, in_place, has_residual, ref quantisation } => {
                let [weight, input, output, residual, scales] = split(spans);
                let mut norm =
                    with_type!(weight.data_type, T => RmsNorm::new(weight.typed::<T>(), epsilon)).bias(bias);
                if has_residual {
                    norm = with_type!(residual.data_type, T => norm.residual(residual.typed::<T>()));
                }
                let scale = match quantisation {
                    None => {
                        let output = if in_place { *input } else { *output };
                        return Operation::all_reduce_rmsnorm(buffers(input.data_type, *input, output), norm);
                    }
                    Some(Quantisation::Fixed(scale)) => Scale::fixed(*scale),
                    Some(Quantisation::Read) => Scale::at(scales.typed()),
                    Some(Quantisation::PerRow) => Scale::per_row(scales.typed()),
                };
                let input = buffers(input.data_type, *input, Span::NONE);
                Operation::all_reduce_rmsnorm_fp8(input, norm, output.typed(), scale)
            }
            Self::Counted(row) => {
                let [input, output, send, receive] = split(spans);
                let counts = DeviceCounts::new(send.typed(), receive.typed()).row(row);
                Operation::all_to_all_counted(buffers(input.data_type, *input, *output), counts)
            }
            Self::Experts(ref experts, step, is_fp8) => experts.operation(step, is_fp8, spans),
        }
    }
}

fn collective_operation<'a>(
    collective: Collective,
    buffers: Buffers<'a>,
    reduction: Reduction,
    root: Rank,
    counts: &'a Counts,
) -> Operation<'a> {
    match (collective, counts) {
        (_, Counts::Pairs([send, receive], None)) => Operation::all_to_all_uneven(buffers, send, receive),
        (_, Counts::Pairs([send_counts, receive_counts], Some([send_offsets, receive_offsets]))) => {
            Operation::all_to_all_at(
                buffers,
                AllToAllLayout { send_counts, send_offsets, receive_counts, receive_offsets },
            )
        }
        (Collective::AllReduce, _) => Operation::all_reduce(buffers, reduction),
        (Collective::Reduce, _) => Operation::reduce(buffers, reduction, root),
        (Collective::Broadcast, _) => Operation::broadcast(buffers, root),
        (Collective::AllToAll, _) => Operation::all_to_all(buffers),
        (Collective::ReduceScatter, Counts::Even) => Operation::reduce_scatter(buffers, reduction),
        (Collective::ReduceScatter, Counts::PerRank(counts)) => {
            Operation::reduce_scatter_uneven(buffers, reduction, counts)
        }
        (Collective::AllGather, Counts::Even) => Operation::all_gather(buffers),
        (Collective::AllGather, Counts::PerRank(counts)) => Operation::all_gather_uneven(buffers, counts),
        (Collective::Gather, Counts::Even) => Operation::gather(buffers, root),
        (Collective::Gather, Counts::PerRank(counts)) => Operation::gather_uneven(buffers, root, counts),
        (Collective::Scatter, Counts::Even) => Operation::scatter(buffers, root),
        (Collective::Scatter, Counts::PerRank(counts)) => Operation::scatter_uneven(buffers, root, counts),
        (other, _) => unreachable!("{other} has an action of its own"),
    }
}

/// A [`Window`] of any type.
pub trait AnyWindow: Send + Sync {
    fn operation<'a>(&'a self, action: &'a OneSided, peer: Rank, data: &'a mut Span) -> Operation<'a>;
}

/// The second value is dropped after the window, so it can own the window's memory.
impl<T: Element, Owner: Send + Sync> AnyWindow for Released<(Window<T>, Owner)> {
    fn operation<'a>(&'a self, action: &'a OneSided, peer: Rank, data: &'a mut Span) -> Operation<'a> {
        let (window, data) = (&self.0, data.typed::<T>());
        match action {
            OneSided::Put(offset) => Operation::put(data, window, peer, *offset),
            OneSided::Get(offset) => Operation::get(data, window, peer, *offset),
            OneSided::PutBlocks(blocks) => Operation::put_blocks(data, window, peer, blocks),
            OneSided::GetBlocks(blocks) => Operation::get_blocks(data, window, peer, blocks),
            OneSided::Signal => Operation::signal(window, peer),
            OneSided::Wait => Operation::wait(window, peer),
        }
    }
}

/// [`Experts`] of any type.
pub trait AnyExperts: Send + Sync {
    fn operation<'a>(&'a self, step: ExpertStep, is_fp8: bool, spans: &'a mut [Span]) -> Operation<'a>;

    fn experts_of(&self, rank: Rank) -> std::ops::Range<usize>;
}

impl<T: Element> AnyExperts for Released<Experts<T>> {
    fn operation<'a>(&'a self, step: ExpertStep, is_fp8: bool, spans: &'a mut [Span]) -> Operation<'a> {
        let received = |spans: &'a mut [Span]| {
            let [rows, scales, counts] = split(spans);
            match is_fp8 {
                true => ExpertRows::fp8(rows.typed(), scales.typed(), counts.typed()),
                false => ExpertRows::new(rows.typed::<T>(), counts.typed()),
            }
        };
        match (step, spans) {
            (ExpertStep::Dispatch, [tokens, choices, rest @ ..]) => with_type!(choices.data_type, I =>
                Operation::dispatch(self, tokens.typed(), choices.typed::<I>(), received(rest)); I32: i32, I64: i64),
            (ExpertStep::DispatchSend, [tokens, choices]) => with_type!(choices.data_type, I =>
                Operation::dispatch_send(self, tokens.typed(), choices.typed::<I>()); I32: i32, I64: i64),
            (ExpertStep::DispatchReceive, spans) => Operation::dispatch_receive(self, received(spans)),
            (ExpertStep::Combine, [rows, weights, out]) => {
                Operation::combine(self, rows.typed(), weights.typed(), out.typed())
            }
            (ExpertStep::CombineSend, [rows]) => Operation::combine_send(self, rows.typed()),
            (ExpertStep::CombineReceive, [weights, out]) => {
                Operation::combine_receive(self, weights.typed(), out.typed())
            }
            _ => unreachable!("the call has added the wrong number of arrays"),
        }
    }

    fn experts_of(&self, rank: Rank) -> std::ops::Range<usize> {
        Experts::experts_of(self, rank)
    }
}
