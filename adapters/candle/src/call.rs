//! One call on flat buffers, as the CPU and CUDA both take it.

use std::ops::Range;

use candle_core::{Layout, Result, bail};
use weftline::{Operator, Rank};

/// The number of elements for each rank, or `None` for equal parts.
pub type Counts = Option<Vec<usize>>;

pub enum Call {
    AllReduce(Operator),
    Reduce(Operator, Rank),
    ReduceScatter(Operator, Counts),
    AllGather(Counts),
    Gather(Rank, Counts),
    Scatter(Rank, Counts),
    /// With the counts to send and to receive.
    AllToAll(Option<[Vec<usize>; 2]>),
    /// In place, on the output. The root's output starts as a copy of its input.
    Broadcast(Rank),
    Send(Rank),
    Receive(Rank),
    Exchange {
        to: Rank,
        from: Rank,
    },
}

impl Call {
    pub fn name(&self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Reduce(..) => "reduce",
            Self::ReduceScatter(..) => "reduce_scatter",
            Self::AllGather(_) => "all_gather",
            Self::Gather(..) => "gather",
            Self::Scatter(..) => "scatter",
            Self::AllToAll(_) => "all_to_all",
            Self::Broadcast(_) => "broadcast",
            Self::Send(_) => "send",
            Self::Receive(_) => "receive",
            Self::Exchange { .. } => "exchange",
        }
    }

    /// The same call on the bytes of `i16` elements, a type that Weftline lacks.
    pub fn on_bytes_of_i16(mut self) -> Result<Self> {
        let lists: &mut [Vec<usize>] = match &mut self {
            Self::AllReduce(_) | Self::Reduce(..) | Self::ReduceScatter(..) => {
                bail!("{} cannot compute in i16; convert the tensor to i32 or i64", self.name())
            }
            Self::AllGather(counts) | Self::Gather(_, counts) | Self::Scatter(_, counts) => {
                counts.as_mut_slice()
            }
            Self::AllToAll(Some(lists)) => lists,
            _ => &mut [],
        };
        lists.iter_mut().flatten().for_each(|count| *count *= size_of::<i16>());
        Ok(self)
    }
}

/// Makes a [`Call`] through a `Communicator` or an `OnStream`, whose methods have the same names. They differ in how
/// they exchange, so that is a closure.
macro_rules! issue {
    ($calls:expr, $call:expr, $input:expr, $output:expr, $exchange:expr) => {
        match *$call {
            Call::AllReduce(operator) => $calls.all_reduce($input, $output, operator),
            Call::Reduce(operator, root) => $calls.reduce($input, $output, operator, root),
            Call::ReduceScatter(operator, None) => $calls.reduce_scatter($input, $output, operator),
            Call::ReduceScatter(operator, Some(ref counts)) => {
                $calls.reduce_scatter_uneven($input, $output, operator, counts)
            }
            Call::AllGather(None) => $calls.all_gather($input, $output),
            Call::AllGather(Some(ref counts)) => $calls.all_gather_uneven($input, $output, counts),
            Call::Gather(root, None) => $calls.gather($input, $output, root),
            Call::Gather(root, Some(ref counts)) => $calls.gather_uneven($input, $output, root, counts),
            Call::Scatter(root, None) => $calls.scatter($input, $output, root),
            Call::Scatter(root, Some(ref counts)) => $calls.scatter_uneven($input, $output, root, counts),
            Call::AllToAll(None) => $calls.all_to_all($input, $output),
            Call::AllToAll(Some([ref send, ref receive])) => {
                $calls.all_to_all_uneven($input, $output, send, receive)
            }
            Call::Broadcast(root) => $calls.broadcast($output, root),
            Call::Send(peer) => $calls.send($input, peer),
            Call::Receive(peer) => $calls.receive($output, peer),
            Call::Exchange { to, from } => $exchange(to, from),
        }
    };
}
pub(crate) use issue;

/// Calls `function::<T, E>(arguments.., &call)`, where `T` is candle's type for `dtype` and `E` the type in which Weftline carries
/// it.
macro_rules! for_dtype {
    ($dtype:expr, $function:ident($($argument:expr),*), $call:expr) => {
        match $dtype {
            DType::U8 => $function::<u8, u8>($($argument,)* &$call),
            DType::U32 => $function::<u32, u32>($($argument,)* &$call),
            DType::I16 => $function::<i16, u8>($($argument,)* &$call.on_bytes_of_i16()?),
            DType::I32 => $function::<i32, i32>($($argument,)* &$call),
            DType::I64 => $function::<i64, i64>($($argument,)* &$call),
            DType::BF16 => $function::<bf16, bf16>($($argument,)* &$call),
            DType::F16 => $function::<f16, f16>($($argument,)* &$call),
            DType::F32 => $function::<f32, f32>($($argument,)* &$call),
            DType::F64 => $function::<f64, f64>($($argument,)* &$call),
            DType::F8E4M3 => $function::<float8::F8E4M3, weftline::F8E4M3>($($argument,)* &$call),
            other => Err(Error::UnsupportedDTypeForOp(other, $call.name()).bt()),
        }
    };
}
pub(crate) use for_dtype;

/// Where a contiguous tensor lies in its storage.
pub fn elements(layout: &Layout) -> Result<Range<usize>> {
    match layout.contiguous_offsets() {
        // An empty view may start past the storage's end.
        _ if layout.shape().elem_count() == 0 => Ok(0..0),
        Some((start, end)) => Ok(start..end),
        None => bail!("the tensor is not contiguous"),
    }
}

/// A contiguous tensor's storage, and its elements there.
pub type Operand<'a, S> = (&'a S, Range<usize>);

/// The operands of an all-reduce with RMSNorm, in storages of the type `S`.
pub struct Norm<'a, S> {
    pub partial: Operand<'a, S>,
    pub residual: Option<Operand<'a, S>>,
    pub weight: Operand<'a, S>,
    pub epsilon: f32,
    pub bias: f32,
}
