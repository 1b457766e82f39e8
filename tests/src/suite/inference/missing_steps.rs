//! If one rank's backend lacks the steps for an operation, every rank refuses it, and the communicator goes on.

use std::sync::Arc;

use weftline::ErrorKind;
use weftline::hal::plan::StepKinds;

use super::expert_calls::try_handle;
use super::experts::SMALL;
use super::{counted, norm_calls};
use crate::harness::{Outcome, Suite, tests};
use crate::model::{CountedCase, Form, NormCase};
use crate::suite::{KIB, assert_error};
use crate::world::{Setup, Tally, World};

tests! {
    Threads: [rmsnorm_is_unsupported, experts_are_unsupported, device_counts_are_unsupported],
}

/// Runs `refuse` on one rank and on two, of which the last lacks `steps`, and then checks that other calls work.
fn without(suite: &Suite, steps: StepKinds, refuse: impl Fn(&World)) -> Outcome {
    for size in [1, 2] {
        let world = Setup { tally: Some(Arc::new(Tally::lacking(steps))), ..suite.setup(size) }.connect();
        refuse(&world);
        world.verify(&world.draw(suite).several(&[Form::AllReduce, Form::AllToAll], 2, KIB..=KIB));
    }
    Ok(())
}

fn rmsnorm_is_unsupported(suite: &Suite) -> Outcome {
    without(suite, StepKinds::NORM, |world| {
        let case = NormCase::new(world.draw(suite).norm(2, 64));
        let stages = world.stages_for([[&case]]);
        world.each(|player| {
            let placed = player.load_one(&stages, &case);
            let outcome = player.call(norm_calls::call(player, &case.spec, &placed).operation());
            assert_error(outcome, ErrorKind::Unsupported, &["all_reduce_rmsnorm", "backend"]);
            placed.check_untouched();
        });
    })
}

fn experts_are_unsupported(suite: &Suite) -> Outcome {
    without(suite, StepKinds::EXPERTS, |world| {
        world.each(|player| {
            assert_error(try_handle(player, SMALL), ErrorKind::Unsupported, &["experts", "backend"])
        });
    })
}

fn device_counts_are_unsupported(suite: &Suite) -> Outcome {
    without(suite, StepKinds::DEVICE_COUNTS, |world| {
        let case = CountedCase::new(counted::plain(&mut world.draw(suite)));
        let stages = world.stages_for([[&case]]);
        world.each(|player| {
            let placed = player.load_one(&stages, &case);
            let outcome = counted::enqueue(player, &case.spec, &placed).and(player.finish());
            assert_error(outcome, ErrorKind::Unsupported, &["alltoall_counted", "backend"]);
            placed.check_untouched();
        });
    })
}
