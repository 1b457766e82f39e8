//! One row of the table: which elements each rank gives, and which it must get.

use std::time::Duration;

use weftline::{
    Address, Buffers, Bytes, Collective, Communicator, DataType, Group, Operation, Operator, Reduction,
    Result, Stream,
};

use super::data::{self, Values};
use super::shares::Shares;

pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub operator: Operator,
    pub root: u32,
    /// The buffer's length, or one rank's part of it where there are parts.
    pub count: usize,
    pub rank: u32,
    pub ranks: u32,
    /// Set for an all-to-all whose parts differ in length. `count` is then their mean.
    pub shares: Option<Shares>,
}

impl Case {
    fn has_parts(collective: Collective) -> bool {
        !matches!(
            collective,
            Collective::AllReduce | Collective::Broadcast | Collective::Reduce | Collective::SendRecv
        )
    }

    /// The count at which the larger buffer is nearest to `size` without exceeding it.
    pub fn count_for(collective: Collective, data_type: DataType, size: Bytes, ranks: u32) -> usize {
        size.0 / data_type.size().0 / if Self::has_parts(collective) { ranks as usize } else { 1 }
    }

    fn whole(&self) -> usize {
        self.count * if Self::has_parts(self.collective) { self.ranks as usize } else { 1 }
    }

    /// The size of the larger buffer.
    pub fn size(&self) -> Bytes {
        Bytes(self.whole() * self.data_type.size().0)
    }

    /// The lengths of this rank's input and output.
    pub fn lengths(&self) -> [usize; 2] {
        let if_root = |length| if self.rank == self.root { length } else { 0 };
        match self.collective {
            Collective::AllGather => [self.count, self.whole()],
            Collective::Gather => [self.count, if_root(self.whole())],
            Collective::ReduceScatter => [self.whole(), self.count],
            Collective::Scatter => [if_root(self.whole()), self.count],
            Collective::Reduce => [self.count, if_root(self.count)],
            _ => [self.whole(); 2],
        }
    }

    /// Where the input and the output start in the one buffer of the in-place form, if there is one.
    pub fn in_place_offsets(&self) -> Option<[usize; 2]> {
        let own = self.rank as usize * self.count;
        match self.collective {
            Collective::SendRecv | Collective::Barrier => None,
            Collective::AllGather | Collective::Gather => Some([own, 0]),
            Collective::ReduceScatter | Collective::Scatter => Some([0, own]),
            _ => Some([0, 0]),
        }
    }

    /// The ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(&self) -> f64 {
        let others = f64::from(self.ranks - 1) / f64::from(self.ranks);
        match self.collective {
            Collective::AllReduce => 2.0 * others,
            collective if Self::has_parts(collective) => others,
            _ => 1.0,
        }
    }

    /// The bits of element `index` of this rank's output.
    pub fn expected(&self, values: &Values<'_>, index: usize) -> u64 {
        if let Some((rank, index)) = self.shares.as_ref().map(|shares| shares.source(index)) {
            return values.input(rank, index);
        }
        let own = self.rank as usize * self.count;
        let (part, within) = ((index / self.count) as u32, index % self.count);
        match self.collective {
            Collective::AllReduce | Collective::Reduce => values.reduced(index),
            Collective::ReduceScatter => values.reduced(own + index),
            Collective::AllGather | Collective::Gather => values.input(part, within),
            Collective::AllToAll => values.input(part, own + within),
            Collective::Scatter => values.input(self.root, own + index),
            Collective::Broadcast => values.input(self.root, index),
            _ => values.input(self.previous(), index),
        }
    }

    fn previous(&self) -> u32 {
        (self.rank + self.ranks - 1) % self.ranks
    }

    pub fn reduction(&self) -> Reduction {
        match self.operator {
            Operator::PreMulSum => data::premultiplied_sum(self.data_type, self.rank),
            operator => operator.into(),
        }
    }

    /// The operations of one call: a collective, or a send and a receive.
    #[inline]
    fn operations<'a>(&'a self, buffers: impl Fn() -> Buffers<'a>) -> (Operation<'a>, Option<Operation<'a>>) {
        let collective = match self.collective {
            Collective::AllReduce => Operation::all_reduce(buffers(), self.reduction()),
            Collective::Reduce => Operation::reduce(buffers(), self.reduction(), self.root),
            Collective::ReduceScatter => Operation::reduce_scatter(buffers(), self.reduction()),
            Collective::AllGather => Operation::all_gather(buffers()),
            Collective::Gather => Operation::gather(buffers(), self.root),
            Collective::Scatter => Operation::scatter(buffers(), self.root),
            Collective::AllToAll => match &self.shares {
                Some(Shares { counts, .. }) => Operation::all_to_all_uneven(buffers(), counts, counts),
                None => Operation::all_to_all(buffers()),
            },
            Collective::Broadcast => Operation::broadcast(buffers(), self.root),
            Collective::Barrier => Operation::barrier(),
            _ => {
                let send = Operation::send(buffers(), (self.rank + 1) % self.ranks);
                return (send, Some(Operation::receive(buffers(), self.previous())));
            }
        };
        (collective, None)
    }

    /// The model's time for one call on these buffers, unless it knows no counts.
    ///
    /// # Safety
    /// The buffers must have the case's [lengths](Self::lengths).
    pub unsafe fn predict(
        &self,
        communicator: &Communicator,
        [input, output]: [Address; 2],
    ) -> Result<Option<Duration>> {
        let [input_length, output_length] = self.lengths();
        // SAFETY: the caller's promise.
        let buffers =
            || unsafe { Buffers::raw(self.data_type, (input, input_length), (output, output_length)) };
        let ((first, second), mut group) = (self.operations(buffers), Group::new());
        for operation in std::iter::once(first).chain(second) {
            group.add(communicator, operation);
        }
        Ok(Some(group.predict()?).filter(|_| self.shares.is_none()))
    }

    /// Queues a call for each pair of an input's and an output's address. Several calls make one group.
    ///
    /// # Safety
    /// The buffers must have the case's [lengths](Self::lengths). They and `stream` must be fit for
    /// [`Communicator::enqueue`].
    #[inline]
    pub unsafe fn enqueue(
        &self,
        communicator: &Communicator,
        places: &[[Address; 2]],
        stream: Stream,
    ) -> Result<()> {
        let [input_length, output_length] = self.lengths();
        // SAFETY: the caller's promise.
        unsafe {
            let operations = |&[input, output]: &[Address; 2]| {
                self.operations(|| {
                    Buffers::raw(self.data_type, (input, input_length), (output, output_length))
                })
            };
            if let ([place], true) = (places, self.collective != Collective::SendRecv) {
                return communicator.enqueue(operations(place).0, stream);
            }
            let mut group = Group::new();
            for operation in
                places.iter().map(operations).flat_map(|(first, second)| [Some(first), second]).flatten()
            {
                group.add_on(communicator, operation, stream);
            }
            group.enqueue()
        }
    }
}
