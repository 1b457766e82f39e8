//! A case of RMSNorm as the operation of one rank, and the checks of its results.

use weftline::{
    Buffers, DataType, Element, F8E4M3, Group, Operation, RawRegion, Result, RmsNorm, Scale, bf16, f16,
};

use crate::model::{NormCase, NormSpec, Scaling};
use crate::world::{Placed, Player, World};

/// Owns the regions that an operation borrows, whatever their type.
pub trait NormCall {
    fn operation(&mut self) -> Operation<'_>;

    /// Makes the call through the communicator's blocking methods.
    fn run(&mut self, player: &Player) -> Result<()>;
}

struct Regions<'a, T: Element> {
    spec: &'a NormSpec,
    in_place: bool,
    input: RawRegion<T>,
    output: RawRegion<T>,
    codes: RawRegion<F8E4M3>,
    residual: RawRegion<T>,
    weight: RawRegion<T>,
    scales: RawRegion<f32>,
}

/// The arguments of one of the three forms of the call.
enum Arguments<'a, T: Element> {
    Apart(&'a RawRegion<T>, &'a mut RawRegion<T>),
    InPlace(&'a mut RawRegion<T>),
    Fp8(&'a RawRegion<T>, &'a mut RawRegion<F8E4M3>, Scale<'a>),
}

impl<T: Element> Regions<'_, T> {
    fn arguments(&mut self) -> (Arguments<'_, T>, RmsNorm<'_>) {
        let mut norm = RmsNorm::new(&self.weight, self.spec.epsilon);
        if let Some(bias) = self.spec.bias {
            norm = norm.bias(bias);
        }
        if self.spec.has_residual {
            norm = norm.residual(&mut self.residual);
        }
        let scale = match self.spec.scaling {
            Scaling::Unscaled if self.in_place => return (Arguments::InPlace(&mut self.input), norm),
            Scaling::Unscaled => return (Arguments::Apart(&self.input, &mut self.output), norm),
            Scaling::Fixed(scale) => Scale::fixed(scale),
            Scaling::InMemory(_) => Scale::at(&self.scales),
            Scaling::PerRow => Scale::per_row(&mut self.scales),
        };
        (Arguments::Fp8(&self.input, &mut self.codes, scale), norm)
    }
}

impl<T: Element> NormCall for Regions<'_, T> {
    fn operation(&mut self) -> Operation<'_> {
        match self.arguments() {
            (Arguments::Apart(input, output), norm) => {
                Operation::all_reduce_rmsnorm(Buffers::new(input, output), norm)
            }
            (Arguments::InPlace(data), norm) => Operation::all_reduce_rmsnorm(Buffers::in_place(data), norm),
            (Arguments::Fp8(input, output, scale), norm) => {
                Operation::all_reduce_rmsnorm_fp8(Buffers::input(input), norm, output, scale)
            }
        }
    }

    fn run(&mut self, player: &Player) -> Result<()> {
        match self.arguments() {
            (Arguments::Apart(input, output), norm) => player.all_reduce_rmsnorm(input, output, norm),
            (Arguments::InPlace(data), norm) => player.all_reduce_rmsnorm_in_place(data, norm),
            (Arguments::Fp8(input, output, scale), norm) => {
                player.all_reduce_rmsnorm_fp8(input, norm, output, scale)
            }
        }
    }
}

pub fn call<'a>(player: &Player, spec: &'a NormSpec, placed: &Placed<'_>) -> Box<dyn NormCall + 'a> {
    fn of<'a, T: Element>(spec: &'a NormSpec, in_place: bool, placed: &Placed<'_>) -> Box<dyn NormCall + 'a> {
        Box::new(Regions::<T> {
            spec,
            in_place,
            input: placed.region("input"),
            output: placed.region("output"),
            codes: placed.region("output"),
            residual: placed.region("residual"),
            weight: placed.region("weight"),
            scales: placed.region("scales"),
        })
    }
    let typed = match spec.data_type {
        DataType::F16 => of::<f16>,
        DataType::Bf16 => of::<bf16>,
        _ => of::<f32>,
    };
    typed(spec, spec.in_place[player.number()], placed)
}

/// A way to issue calls on a rank's stream.
pub type Issue = fn(&Player, &[NormCase], &[Placed<'_>]) -> Result<()>;

/// Queues the calls back to back, with no synchronisation. It goes on after an error, and returns the first.
pub fn one_by_one(player: &Player, cases: &[NormCase], placed: &[Placed<'_>]) -> Result<()> {
    let calls = cases.iter().zip(placed).map(|(case, placed)| call(player, &case.spec, placed));
    // SAFETY: the stream is live, and the stage outlives the calls.
    calls.map(|mut call| unsafe { player.enqueue(call.operation(), player.stream) }).fold(Ok(()), Result::and)
}

/// Adds `calls` to a group, for the rank's stream.
pub fn join<'a>(group: &mut Group<'a>, player: &'a Player, calls: &'a mut [Box<dyn NormCall + '_>]) {
    for call in calls {
        // SAFETY: the stream is live.
        unsafe { group.add_on(player, call.operation(), player.stream) };
    }
}

pub fn as_group(player: &Player, cases: &[NormCase], placed: &[Placed<'_>]) -> Result<()> {
    let mut calls =
        Vec::from_iter(cases.iter().zip(placed).map(|(case, placed)| call(player, &case.spec, placed)));
    let mut group = Group::new();
    join(&mut group, player, &mut calls);
    // SAFETY: the stage outlives the calls.
    unsafe { group.enqueue() }
}

pub fn blocking(player: &Player, cases: &[NormCase], placed: &[Placed<'_>]) -> Result<()> {
    cases.iter().zip(placed).try_for_each(|(case, placed)| call(player, &case.spec, placed).run(player))
}

/// Checks the calls' memory, and returns a hash of each one's results.
pub fn check(player: &Player, cases: &[NormCase], placed: &[Placed<'_>]) -> Vec<u64> {
    cases.iter().zip(placed).map(|(case, placed)| case.check(player.number(), placed.read())).collect()
}

/// Asserts that every rank has the hashes of rank 0, which may be in another process.
pub fn assert_same_bits(world: &World, cases: &[NormCase], hashes: &[Vec<u64>]) {
    let buffers = world.buffers::<u64>(cases.len());
    world.each(|player| {
        let (buffer, own, mut first) =
            (&mut *buffers.of(player), &hashes[player.index], vec![0; cases.len()]);
        buffer.write(0, own).unwrap();
        player.call(Operation::broadcast(Buffers::in_place(buffer), 0)).unwrap();
        buffer.read(0, &mut first).unwrap();
        for ((own, first), case) in own.iter().zip(&first).zip(cases) {
            assert!(own == first, "rank {} has other bits than rank 0, in {:?}", player.number(), case.spec);
        }
    });
}

/// Makes the calls, several at a time, and checks them against the model and against each other.
pub fn verify(world: &World, specs: impl IntoIterator<Item = NormSpec>, issue: Issue) {
    let cases: Vec<NormCase> = specs.into_iter().map(NormCase::new).collect();
    let stages = world.stages_for(cases.chunks(8));
    let hashes = world.each(|player| {
        let verify_batch = |cases| {
            let placed = player.load(&stages, cases);
            issue(player, cases, &placed).and(player.finish()).unwrap();
            check(player, cases, &placed)
        };
        cases.chunks(8).flat_map(verify_batch).collect()
    });
    assert_same_bits(world, &cases, &hashes);
}
