//! One call, as all ranks make it.

use std::ops::RangeInclusive;

use fastrand::Rng;
use weftline::{Algorithm, Collective, DataType, Operator};

use super::Values;

/// An operation in one of its forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    AllReduce,
    Reduce,
    Broadcast,
    ReduceScatter,
    ReduceScatterUneven,
    AllGather,
    AllGatherUneven,
    Gather,
    GatherUneven,
    Scatter,
    ScatterUneven,
    AllToAll,
    AllToAllUneven,
    AllToAllAt,
    Barrier,
    /// A group of sends and receives between any ranks, and from a rank to itself.
    Messages,
}

impl Form {
    pub const ALL: [Self; 16] = [
        Self::AllReduce,
        Self::Reduce,
        Self::Broadcast,
        Self::ReduceScatter,
        Self::ReduceScatterUneven,
        Self::AllGather,
        Self::AllGatherUneven,
        Self::Gather,
        Self::GatherUneven,
        Self::Scatter,
        Self::ScatterUneven,
        Self::AllToAll,
        Self::AllToAllUneven,
        Self::AllToAllAt,
        Self::Barrier,
        Self::Messages,
    ];

    pub fn collective(self) -> Collective {
        match self {
            Self::AllReduce => Collective::AllReduce,
            Self::Reduce => Collective::Reduce,
            Self::Broadcast => Collective::Broadcast,
            Self::ReduceScatter | Self::ReduceScatterUneven => Collective::ReduceScatter,
            Self::AllGather | Self::AllGatherUneven => Collective::AllGather,
            Self::Gather | Self::GatherUneven => Collective::Gather,
            Self::Scatter | Self::ScatterUneven => Collective::Scatter,
            Self::AllToAll | Self::AllToAllUneven | Self::AllToAllAt => Collective::AllToAll,
            Self::Barrier => Collective::Barrier,
            Self::Messages => Collective::SendRecv,
        }
    }

    /// Whether the call works with `algorithm` forced, as docs/algorithms.md has it.
    pub fn is_served_by(self, algorithm: Algorithm) -> bool {
        use Collective::{AllGather, AllReduce, Barrier, Broadcast, Reduce, ReduceScatter, SendRecv};
        match (algorithm, self.collective()) {
            (Algorithm::OneShot, _) | (_, AllReduce | Broadcast | Barrier | SendRecv) => true,
            (Algorithm::TwoShot | Algorithm::Tree, collective) => collective == Reduce,
            (Algorithm::Nvls, collective) => matches!(collective, AllGather | ReduceScatter),
            (_, collective) => matches!(collective, AllGather | ReduceScatter | Reduce),
        }
    }
}

/// The sort of memory that holds a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Ordinary,
    Registered,
    Window,
}

/// What one rank does in its own way.
#[derive(Clone, Copy, Debug)]
pub struct Manner {
    pub storage: Storage,
    pub in_place: bool,
    /// How many elements the input and the output lie past a 256-byte boundary.
    pub skew: [usize; 2],
    pub factor: u64,
    pub factor_in_memory: bool,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub form: Form,
    pub data_type: DataType,
    pub operator: Operator,
    pub root: usize,
    /// The elements that rank `s` has for rank `r`, as `counts[s][r]`. Only an uneven all-to-all and
    /// messages have rows that differ, and only uneven forms have columns that do.
    pub counts: Vec<Vec<usize>>,
    pub manners: Vec<Manner>,
    /// Whether the values are any at all, so that only a fold in rank order gives the expected bits.
    pub in_order: bool,
    /// Whether some pairs with nothing to say still send a message.
    pub empty_messages: bool,
    pub seed: u64,
}

impl Case {
    pub fn values(&self) -> Values {
        let factors: Vec<u64> = self.manners.iter().map(|manner| manner.factor).collect();
        let in_order = self.in_order || !self.form.collective().reduces();
        Values::draw(&mut Rng::with_seed(self.seed), self.data_type, self.operator, &factors, in_order)
    }

    /// The same call on other values.
    pub fn refreshed(&self, round: u64) -> Self {
        Self { seed: self.seed.wrapping_add(round), ..self.clone() }
    }

    pub fn stored(mut self, storage: Storage) -> Self {
        self.manners.iter_mut().for_each(|manner| manner.storage = storage);
        self
    }
}

/// A source of cases. Every rank draws the same from the same seed.
pub struct Draw {
    pub rng: Rng,
    pub size: usize,
    pub in_order: bool,
}

impl Draw {
    /// A case of any type and operator whose larger buffer has about a number of bytes in `bytes`. Each
    /// power of two in that range is as likely as any other.
    pub fn any(&mut self, form: Form, bytes: RangeInclusive<usize>) -> Case {
        let data_type = DataType::ALL[self.rng.usize(..DataType::ALL.len())];
        let operator = Operator::ALL[self.rng.usize(..Operator::ALL.len())];
        let [least, most] = [*bytes.start(), *bytes.end()].map(|bytes| (bytes as f64 + 1.0).ln());
        let bytes = (least + self.rng.f64() * (most - least)).exp() as usize - 1;
        let is_whole = matches!(form, Form::AllReduce | Form::Reduce | Form::Broadcast);
        let count = bytes.div_ceil(data_type.size().0 * if is_whole { 1 } else { self.size });
        // Powers of two and their neighbours are where chunks and vectors end.
        let count = match self.rng.u8(..4) {
            0 if count > 0 => (1 << count.ilog2()) + self.rng.usize(..3) - 1,
            _ => count,
        };
        self.case(form, data_type, operator, count)
    }

    /// `number` cases that take `forms` in turn, in any order.
    pub fn several(&mut self, forms: &[Form], number: usize, bytes: RangeInclusive<usize>) -> Vec<Case> {
        let first = self.rng.usize(..forms.len());
        let forms = forms.iter().cycle().skip(first).take(number);
        let mut cases: Vec<Case> = forms.map(|&form| self.any(form, bytes.clone())).collect();
        self.rng.shuffle(&mut cases);
        cases
    }

    /// `number` short cases that a group can fuse: they differ only in their counts, values and buffers.
    pub fn alike(&mut self, form: Form, number: usize) -> Vec<Case> {
        let Case { data_type, operator, root, .. } = self.any(form, 0..=0);
        let operator = if operator == Operator::PreMulSum { Operator::Sum } else { operator };
        let case = |_| {
            let most = 1 << self.rng.u32(..11);
            let count = self.rng.usize(1..=most);
            Case { root, ..self.case(form, data_type, operator, count) }
        };
        (0..number).map(case).collect()
    }

    /// A case in which only `from` sends, and only to `to`.
    pub fn message(&mut self, from: usize, to: usize, count: usize) -> Case {
        let mut case = self.case(Form::Messages, DataType::F32, Operator::Sum, 0);
        (case.counts[from][to], case.empty_messages) = (count, false);
        case
    }

    /// A case with `count` elements in a part, or at most that many if the parts are uneven.
    pub fn case(&mut self, form: Form, data_type: DataType, operator: Operator, count: usize) -> Case {
        let (size, in_order, rng) = (self.size, self.in_order, &mut self.rng);
        // Each of these is one way on all ranks, or left to each rank.
        let (storage, in_place, skewed) = (rng.usize(..4), rng.usize(..3), rng.u8(..4) != 0);
        let uneven = |rng: &mut Rng| [0, count, rng.usize(..=count), rng.usize(..=count)][rng.usize(..4)];
        let row = |rng: &mut Rng| (0..size).map(|_| uneven(rng)).collect::<Vec<_>>();
        let counts = match form {
            Form::Barrier => vec![vec![0; size]; size],
            Form::ReduceScatterUneven | Form::AllGatherUneven | Form::GatherUneven | Form::ScatterUneven => {
                vec![row(rng); size]
            }
            Form::AllToAllUneven | Form::AllToAllAt | Form::Messages => {
                let rows: Vec<_> = (0..size).map(|_| row(rng)).collect();
                // In place, a rank receives from each peer as much as it sends to it.
                let mirrored = |s: usize| (0..size).map(|r| rows[s.min(r)][s.max(r)]).collect();
                if in_place != 0 && form != Form::Messages { (0..size).map(mirrored).collect() } else { rows }
            }
            _ => vec![vec![count; size]; size],
        };
        let manner = |_| Manner {
            storage: [Storage::Ordinary, Storage::Registered, Storage::Window]
                [if storage == 3 { rng.usize(..3) } else { storage }],
            in_place: form != Form::Messages && [false, true, rng.bool()][in_place],
            skew: [(); 2].map(|()| if skewed { rng.usize(..32) } else { 0 }),
            factor: Values::factor(rng, data_type, in_order),
            factor_in_memory: rng.bool(),
        };
        let manners = (0..size).map(manner).collect();
        let operator = if form.collective().reduces() { operator } else { Operator::Sum };
        Case {
            form,
            data_type,
            operator,
            root: rng.usize(..size),
            counts,
            manners,
            in_order,
            empty_messages: true,
            seed: rng.u64(..),
        }
    }
}
