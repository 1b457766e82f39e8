//! A case as the operations of one rank.

use weftline::{Address, AllToAllLayout, Buffers, Bytes, Operation, Operator, Reduction};

use crate::model::{Case, Form, Layout};

/// One operation, or any number for [`Form::Messages`].
///
/// # Safety
/// The `layout.size` bytes at `base` must be device memory that serves nothing else until they have ended.
pub unsafe fn operations<'a>(
    case: &Case,
    layout: &'a Layout,
    rank: usize,
    base: Address,
) -> Vec<Operation<'a>> {
    let (Layout { input, output, .. }, manner, data_type) = (layout, case.manners[rank], case.data_type);
    let at = |start: usize, offset: usize| base + Bytes(start + offset * data_type.size().0);
    // SAFETY: the layout stays inside the memory that the caller vouches for.
    let raw = |input, output| unsafe { Buffers::raw(data_type, input, output) };
    let buffers = raw((at(input.start, 0), input.len), (at(output.start, 0), output.len));
    let reduction = match case.operator {
        // SAFETY: as above.
        Operator::PreMulSum if manner.factor_in_memory => unsafe {
            Reduction::premultiplied_sum_at(data_type, at(layout.factor, 0))
        },
        Operator::PreMulSum => Reduction::premultiplied_sum_of_bits(data_type, manner.factor),
        operator => operator.into(),
    };
    let root = case.root as u32;
    vec![match case.form {
        Form::AllReduce => Operation::all_reduce(buffers, reduction),
        Form::Reduce => Operation::reduce(buffers, reduction, root),
        Form::Broadcast => Operation::broadcast(buffers, root),
        Form::ReduceScatter => Operation::reduce_scatter(buffers, reduction),
        Form::ReduceScatterUneven => Operation::reduce_scatter_uneven(buffers, reduction, &input.counts),
        Form::AllGather => Operation::all_gather(buffers),
        Form::AllGatherUneven => Operation::all_gather_uneven(buffers, &output.counts),
        Form::Gather => Operation::gather(buffers, root),
        Form::GatherUneven => Operation::gather_uneven(buffers, root, &output.counts),
        Form::Scatter => Operation::scatter(buffers, root),
        Form::ScatterUneven => Operation::scatter_uneven(buffers, root, &input.counts),
        Form::AllToAll => Operation::all_to_all(buffers),
        Form::AllToAllUneven => Operation::all_to_all_uneven(buffers, &input.counts, &output.counts),
        Form::AllToAllAt => Operation::all_to_all_at(
            buffers,
            AllToAllLayout {
                send_counts: &input.counts,
                send_offsets: &input.offsets,
                receive_counts: &output.counts,
                receive_offsets: &output.offsets,
            },
        ),
        Form::Barrier => Operation::barrier(),
        Form::Messages => {
            let (mut messages, nothing) = (Vec::new(), (Address(0), 0));
            for peer in 0..case.counts.len() {
                let [sent, received] =
                    [input, output].map(|side| (at(side.start, side.offsets[peer]), side.counts[peer]));
                let is_made =
                    |count: usize| count > 0 || (case.empty_messages && (rank + peer).is_multiple_of(2));
                messages.extend(is_made(sent.1).then(|| Operation::send(raw(sent, nothing), peer as u32)));
                let receive = || Operation::receive(raw(nothing, received), peer as u32);
                messages.extend(is_made(received.1).then(receive));
            }
            fastrand::Rng::with_seed(rank as u64).shuffle(&mut messages);
            return messages;
        }
    }]
}
