//! Collectives that name their own algorithms, or limit their workers.

use weftline::{Algorithm, Buffers, ErrorKind, Operation, Operator};

use super::{MIB, assert_error};
use crate::harness::{Outcome, Suite, tests};
use crate::world::Setup;

tests! {
    Threads: [a_call_steers_only_itself],
}

fn a_call_steers_only_itself(suite: &Suite) -> Outcome {
    let world = Setup { reproducible: true, ..suite.setup(3) }.connect();
    let buffers = world.buffers::<u32>(MIB);
    world.each(|player| {
        let data = &mut *buffers.of(player);
        let mut sum = |steer: &dyn Fn(Operation<'_>) -> Operation<'_>| {
            data.write(MIB - 1, &[1]).unwrap();
            player.call(steer(Operation::all_reduce(Buffers::in_place(data), Operator::Sum)))?;
            let mut last = [0];
            data.read(MIB - 1, &mut last).map(|()| assert_eq!(last, [3])).map(|()| player.last_workers())
        };
        let usual = sum(&|call| call).unwrap();
        assert_eq!(sum(&|call| call.max_workers(1)), Ok(1));
        assert_eq!(sum(&|call| call), Ok(usual));
        // A ring does not fold in rank order.
        assert_error(
            sum(&|call| call.require(&[Algorithm::Ring])),
            ErrorKind::Unsupported,
            &["ring", "reproducible"],
        );
        assert_eq!(sum(&|call| call.prefer(&[Algorithm::Ring])), Ok(usual));
        sum(&|call| call.require(&[Algorithm::Ring, Algorithm::OneShot])).unwrap();
    });
    Ok(())
}
