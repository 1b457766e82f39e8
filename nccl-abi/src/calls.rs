//! The collectives, sends and receives.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use weftline::{Address, Buffers, Collective, DataType, Error, Operation, Rank, Result, Stream};

use crate::boundary::exports;
use crate::call_config::{CallConfig, Event, RawCallConfig};
use crate::comm::{Comm, CommId};
use crate::{group, types};

/// An operation that is ready to be issued.
pub struct Call {
    pub comm: Arc<Comm>,
    /// `None` for an empty collective. NCCL skips those, so programs need not make them on every rank.
    pub operation: Option<Operation<'static>>,
    pub stream: Stream,
    pub launch_event: Option<Event>,
}

/// A buffer, and whether it holds the call's count once or once for each rank.
#[derive(Clone, Copy)]
enum Side {
    Part(*const c_void),
    Whole(*const c_void),
    Unused,
}
use Side::{Part, Unused, Whole};

/// # Safety
/// The crate's contract.
unsafe fn call(
    (comm, stream, config): (CommId, usize, *const RawCallConfig),
    (collective, count, kind): (Collective, usize, c_int),
    sides: [Side; 2],
    make: impl FnOnce(Buffers<'static>, &Comm) -> Result<Operation<'static>>,
) -> Result<()> {
    let prepare = || {
        // SAFETY: the caller's promise.
        let (config, comm) = (unsafe { CallConfig::read(config) }?, Comm::get(comm)?);
        // A call that only moves data is a call on bytes, since NCCL lets the ranks give it different types. A product
        // that overflows saturates, and Weftline then refuses the count as too long.
        let (data_type, count) = match types::data_type(kind)? {
            data_type if collective.reduces() => (data_type, count),
            data_type => (DataType::U8, count.saturating_mul(data_type.size().0)),
        };
        let locate = |side| match side {
            Part(address) => Ok((Address::of(address), count)),
            Whole(address) => comm
                .rank_and_size()
                .map(|[_, size]| (Address::of(address), count.saturating_mul(size as usize))),
            Unused => Ok(Default::default()),
        };
        // SAFETY: the caller's promise.
        let operation =
            make(unsafe { Buffers::raw(data_type, locate(sides[0])?, locate(sides[1])?) }, &comm)?;
        // An empty send is a message all the same, which NCCL too matches with a receive.
        let operation = (count > 0 || collective == Collective::SendRecv).then(|| {
            config.steer(operation, collective, || comm.rank_and_size().is_ok_and(|[_, size]| size == 1))
        });
        let (operation, launch_event) = (operation.transpose()?, config.launch_event);
        Ok(Call { operation, comm, stream: Stream(stream), launch_event })
    };
    // SAFETY: the caller's promise.
    unsafe { group::submit(prepare()) }
}

/// Checks that `number` is one of the communicator's ranks. `role` is what the call makes of it.
pub fn rank(comm: &Comm, role: &str, number: c_int) -> Result<Rank> {
    let rank =
        u32::try_from(number).map(Rank).map_err(|_| Error::invalid(format!("{number} is not a rank")))?;
    match comm.known_size() {
        Some(size) if number >= size => {
            Err(Error::invalid(format!("the {role}, {rank}, is out of range for {size} ranks")))
        }
        _ => Ok(rank),
    }
}

/// Exports calls whose arguments are buffers, a count, a type, some numbers, a communicator and a stream. Under a second
/// name, a call takes a config too.
macro_rules! calls {
    (@export $name:ident($($buffer:ident),*; $($number:ident),*) [$($last:ident)?] $config:expr,
        $collective:ident $sides:expr => $make:expr) => {
        exports! {
            fn $name(
                $($buffer: *const c_void,)* count: usize, kind: c_int, $($number: c_int,)* comm: CommId, stream: usize,
                $($last: *const RawCallConfig)?
            ) {
                // SAFETY: the crate's contract.
                unsafe { call((comm, stream, $config), (Collective::$collective, count, kind), $sides, $make) }
            }
        }
    };
    (@names [$name:ident $($configured:ident)?] $arguments:tt $collective:ident $sides:expr => $make:expr) => {
        calls!(@export $name $arguments [] std::ptr::null(), $collective $sides => $make);
        $(calls!(@export $configured $arguments [config] config, $collective $sides => $make);)?
    };
    ($($names:tt $arguments:tt $collective:ident $sides:expr => $make:expr;)*) => {
        $(calls!(@names $names $arguments $collective $sides => $make);)*
    };
}

calls! {
    [ncclAllReduce ncclAllReduceConfig](input, output; op) AllReduce [Part(input), Part(output)] =>
        |buffers, comm| Ok(Operation::all_reduce(buffers, types::reduction(comm, op)?));
    [ncclReduce ncclReduceConfig](input, output; op, root) Reduce [Part(input), Part(output)] =>
        |buffers, comm| Ok(Operation::reduce(buffers, types::reduction(comm, op)?, rank(comm, "root", root)?));
    [ncclReduceScatter ncclReduceScatterConfig](input, output; op) ReduceScatter [Whole(input), Part(output)] =>
        |buffers, comm| Ok(Operation::reduce_scatter(buffers, types::reduction(comm, op)?));
    [ncclAllGather ncclAllGatherConfig](input, output;) AllGather [Part(input), Whole(output)] =>
        |buffers, _| Ok(Operation::all_gather(buffers));
    [ncclAlltoAll ncclAlltoAllConfig](input, output;) AllToAll [Whole(input), Whole(output)] =>
        |buffers, _| Ok(Operation::all_to_all(buffers));
    [ncclBroadcast ncclBroadcastConfig](input, output; root) Broadcast [Part(input), Part(output)] =>
        |buffers, comm| Ok(Operation::broadcast(buffers, rank(comm, "root", root)?));
    [ncclBcast](data; root) Broadcast [Part(data), Part(data)] =>
        |buffers, comm| Ok(Operation::broadcast(buffers, rank(comm, "root", root)?));
    [ncclGather ncclGatherConfig](input, output; root) Gather [Part(input), Whole(output)] =>
        |buffers, comm| Ok(Operation::gather(buffers, rank(comm, "root", root)?));
    [ncclScatter ncclScatterConfig](input, output; root) Scatter [Whole(input), Part(output)] =>
        |buffers, comm| Ok(Operation::scatter(buffers, rank(comm, "root", root)?));
    [ncclSend](input; peer) SendRecv [Part(input), Unused] =>
        |buffers, comm| Ok(Operation::send(buffers, rank(comm, "peer", peer)?));
    [ncclRecv](output; peer) SendRecv [Unused, Part(output)] =>
        |buffers, comm| Ok(Operation::receive(buffers, rank(comm, "peer", peer)?));
}
