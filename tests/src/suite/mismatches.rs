//! Ranks that make different calls get an error that shows both, and never a hang.

use weftline::{DataType, ErrorKind, Operation, Operator};

use super::assert_error;
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Case, Draw, Form};
use crate::world::Stage;

tests! {
    Threads: [
        counts_that_differ_are_shown,
        types_that_differ_are_shown,
        operators_that_differ_are_shown,
        roots_that_differ_are_shown,
        ranks_that_only_send_still_find_that_their_roots_differ,
        collectives_that_differ_are_shown,
        uneven_counts_that_differ_are_found,
        a_receive_that_differs_from_its_send_is_shown,
    ],
}

/// Rank 2 of 3 makes the second call, and the others the first. A rank may finish a call for which it
/// needs nothing from rank 2. Over the network it may also pass the barrier in which the others find the
/// mismatch, and then has the error by the end of a second one.
fn assert_mismatch(suite: &Suite, words: &[&str], calls: impl Fn(&mut Draw) -> [Case; 2]) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let world = setup.connect();
        let calls = calls(&mut world.draw(suite));
        let stages =
            world.each(|player| Stage::new(player, calls.iter().map(Stage::footprint).max().unwrap()));
        world.each(|player| {
            let batch = stages[player.index].load(&calls[player.index / 2..][..1]);
            let outcome = batch.enqueue(player).and(player.finish());
            let barrier = |()| player.call(Operation::barrier());
            assert_error(outcome.and_then(barrier).and_then(barrier), ErrorKind::Mismatch, words);
            assert_error(player.status(), ErrorKind::Mismatch, words);
            assert_error(player.call(Operation::barrier()), ErrorKind::Mismatch, words);
        });
    }
    Ok(())
}

fn sum(draw: &mut Draw, form: Form, count: usize) -> Case {
    draw.case(form, DataType::F32, Operator::Sum, count)
}

fn counts_that_differ_are_shown(suite: &Suite) -> Outcome {
    // Near each other, with different protocols and numbers of pieces, and with nothing at all.
    for counts in [[1000, 1001], [8, 1_000_000], [300_000, 0]].into_iter().take(suite.cases(3)) {
        let words = counts.map(|count| format!("count {count},"));
        assert_mismatch(suite, &[&words[0], &words[1], "rank 2"], |draw| {
            counts.map(|count| sum(draw, Form::AllReduce, count))
        })?;
    }
    Ok(())
}

fn types_that_differ_are_shown(suite: &Suite) -> Outcome {
    assert_mismatch(suite, &["f32", "i32", "rank 2"], |draw| {
        [DataType::F32, DataType::I32]
            .map(|data_type| draw.case(Form::AllGather, data_type, Operator::Sum, 5))
    })
}

fn operators_that_differ_are_shown(suite: &Suite) -> Outcome {
    assert_mismatch(suite, &["sum", "max", "rank 2"], |draw| {
        [Operator::Sum, Operator::Max]
            .map(|operator| draw.case(Form::AllReduce, DataType::F32, operator, 70_000))
    })
}

fn ranks_that_only_send_still_find_that_their_roots_differ(suite: &Suite) -> Outcome {
    // Each takes itself for the root where the root sends, and the other where the root receives.
    for (form, shift) in
        [(Form::Broadcast, 0), (Form::ScatterUneven, 0), (Form::Reduce, 1), (Form::GatherUneven, 1)]
    {
        let world = suite.setup(2).net_only().connect();
        let mut draw = world.draw(suite);
        let calls = [0, 1].map(|rank| Case {
            root: (rank + shift) % 2,
            counts: vec![vec![10; 2]; 2],
            ..sum(&mut draw, form, 10)
        });
        let stages = world.stages(&calls);
        world.each(|player| {
            let batch = stages[player.index].load(&calls[player.index..][..1]);
            assert_error(
                batch.enqueue(player).and(player.finish()),
                ErrorKind::Mismatch,
                &["root 0", "root 1"],
            );
        });
    }
    Ok(())
}

fn roots_that_differ_are_shown(suite: &Suite) -> Outcome {
    // In the first both roots only send, and in the second every rank only waits for one.
    for (form, roots) in [(Form::Broadcast, [0, 2]), (Form::Broadcast, [2, 1]), (Form::Reduce, [2, 0])] {
        let words = roots.map(|root| format!("root {root}"));
        assert_mismatch(suite, &[&words[0], &words[1]], |draw| {
            roots.map(|root| Case { root, ..sum(draw, form, 100) })
        })?;
    }
    Ok(())
}

fn collectives_that_differ_are_shown(suite: &Suite) -> Outcome {
    for forms in [[Form::AllReduce, Form::AllGather], [Form::AllToAll, Form::Barrier]] {
        let words = forms.map(|form| form.collective().name());
        assert_mismatch(suite, &words, |draw| forms.map(|form| sum(draw, form, 100)))?;
    }
    Ok(())
}

fn uneven_counts_that_differ_are_found(suite: &Suite) -> Outcome {
    let with = |draw: &mut Draw, form, counts: [[usize; 3]; 3]| {
        let mut case = Case { counts: counts.map(Vec::from).into(), ..sum(draw, form, 0) };
        case.manners.iter_mut().for_each(|manner| manner.in_place = false);
        case
    };
    assert_mismatch(suite, &["all_gather", "counts per rank", "rank 2"], |draw| {
        [[5, 9, 7], [7, 9, 5]].map(|counts| with(draw, Form::AllGatherUneven, [counts; 3]))
    })?;
    for form in [Form::GatherUneven, Form::ScatterUneven] {
        // The lists agree on rank 2's own count and on the greatest.
        assert_mismatch(suite, &[form.collective().name(), "counts per rank", "rank 2"], |draw| {
            [[5, 9, 7], [9, 5, 7]].map(|counts| Case { root: 0, ..with(draw, form, [counts; 3]) })
        })?;
        // Rank 2 believes that it has no part, so it moves no data that could carry its signature.
        assert_mismatch(suite, &[form.collective().name(), "counts per rank", "rank 2"], |draw| {
            [[5, 9, 7], [5, 9, 0]].map(|counts| Case { root: 0, ..with(draw, form, [counts; 3]) })
        })?;
    }
    // The parts are the same, but an even call and an uneven one may have different plans.
    assert_mismatch(suite, &["gather", "counts per rank", "rank 2"], |draw| {
        [Form::Gather, Form::GatherUneven].map(|form| Case { root: 0, ..with(draw, form, [[5; 3]; 3]) })
    })?;
    assert_mismatch(suite, &["alltoall", "count 33,", "count 44,", "rank 2"], |draw| {
        [33, 44].map(|count| with(draw, Form::AllToAllUneven, [[1, 2, count], [4, 5, 6], [7, 8, 9]]))
    })
}

fn a_receive_that_differs_from_its_send_is_shown(suite: &Suite) -> Outcome {
    for counts in [[10, 11], [400_000, 10]] {
        let words = counts.map(|count| format!("count {count},"));
        assert_mismatch(suite, &[&words[0], &words[1]], |draw| {
            counts.map(|count| draw.message(0, 2, count))
        })?;
    }
    Ok(())
}
