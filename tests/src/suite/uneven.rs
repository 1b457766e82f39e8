//! Calls with a count per rank, and the blocking methods for them.

use weftline::{AllToAllLayout, Buffer, Buffers, DataType, ErrorKind, Operation, Operator};

use super::assert_error;
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Case, Form, Storage};

tests! {
    Threads: [
        gathers_and_scatters_take_empty_and_lopsided_parts,
        grouped_ranks_agree_on_a_plan_whatever_their_own_counts,
        blocking_methods_take_counts,
    ],
}

const ROOTED: [Form; 2] = [Form::GatherUneven, Form::ScatterUneven];

fn gathers_and_scatters_take_empty_and_lopsided_parts(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let world = setup.connect();
        let (mut draw, mut cases) = (world.draw(suite), Vec::new());
        for counts in [[0, 0, 0], [0, 7, 0], [5, 0, 3], [200_001, 1, 0], [2, 70_000, 200_001]] {
            for (form, in_place) in ROOTED.into_iter().flat_map(|form| [(form, false), (form, true)]) {
                let mut case = draw.case(form, DataType::F32, Operator::Sum, 0);
                (case.root, case.counts) = (1, vec![counts.into(); 3]);
                case.manners.iter_mut().for_each(|manner| manner.in_place = in_place);
                cases.extend(
                    [Storage::Ordinary, Storage::Registered].map(|storage| case.clone().stored(storage)),
                );
            }
        }
        world.verify(&cases);
    }
    Ok(())
}

/// A group shares out its channels by the sizes of its calls, which a rank cannot tell from its own part.
fn grouped_ranks_agree_on_a_plan_whatever_their_own_counts(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let cases = [(ROOTED[0], [1, 0, 300_000]), (ROOTED[1], [9, 300_000, 0])].map(|(form, counts)| Case {
            root: 0,
            counts: vec![counts.into(); 3],
            ..draw.case(form, DataType::F32, Operator::Sum, 0)
        });
        let stages = world.stages(&cases);
        world.each(|player| {
            let batch = stages[player.index].load(&cases);
            batch.enqueue_together(player).and_then(|()| player.finish()).unwrap();
            batch.check();
        });
    }
    Ok(())
}

fn contents(buffer: &Buffer<i32>) -> Vec<i32> {
    let mut values = vec![-1; buffer.len()];
    buffer.read(0, &mut values).unwrap();
    values
}

fn blocking_methods_take_counts(suite: &Suite) -> Outcome {
    const COUNTS: [usize; 2] = [1, 2];
    let world = suite.setup(2).connect();
    let [inputs, wholes, copies] = [(); 3].map(|()| world.buffers(3));
    let parts = COUNTS.map(|count| world.buffers(count));
    let sixes = world.buffers(6);
    world.each(|player| {
        let (me, peer) = (player.number(), 1 - player.number() as u32);
        let (input, whole, copy) =
            (&mut *inputs.of(player), &mut *wholes.of(player), &mut *copies.of(player));
        let (part, six) = (&mut *parts[me].of(player), &mut *sixes.of(player));
        let values = [[1, 2, 3], [10, 20, 30]];
        input.write(0, &values[me]).unwrap();

        player.reduce_scatter_uneven(input, part, Operator::Sum, &COUNTS).unwrap();
        player.all_gather_uneven(part, whole, &COUNTS).unwrap();
        assert_eq!(contents(whole), [11, 22, 33]);
        player.scatter_uneven(input, part, 1, &COUNTS).unwrap();
        player.gather_uneven(part, whole, 0, &COUNTS).unwrap();
        assert_eq!(contents(whole), [[10, 20, 30], [11, 22, 33]][me]);

        // Rank 0 keeps nothing and gets 1 element. Rank 1 keeps 2 and gets 3.
        let (send, receive) = [(&[0, 3], &[0, 1]), (&[1, 2], &[3, 2])][me];
        let layout = AllToAllLayout {
            send_counts: send,
            send_offsets: [&[0, 0], &[2, 0]][me],
            receive_counts: receive,
            receive_offsets: &[3, 0],
        };
        player.all_to_all_at(input, six, layout).unwrap();
        assert_eq!(contents(six), [[30, 0, 0, 0, 0, 0], [10, 20, 0, 1, 2, 3]][me]);
        let counts = [&[1, 2], &[2, 1]][me];
        player.all_to_all_uneven(input, whole, counts, counts).unwrap();
        assert_eq!(contents(whole), [[1, 10, 20], [2, 3, 30]][me]);

        let refusal = player.group([
            Operation::send(Buffers::input(input), peer),
            Operation::scatter_uneven(Buffers::new(input, part), 0, &[3]),
        ]);
        assert_error(refusal, ErrorKind::InvalidArgument, &["scatter", "1 counts for 2 ranks"]);
        let operations = [
            Operation::send(Buffers::input(input), peer),
            Operation::receive(Buffers::output(copy), peer),
            Operation::all_gather_uneven(Buffers::new(part, whole), &COUNTS),
        ];
        player.group(operations).unwrap();
        assert_eq!([contents(copy), contents(whole)], [values[1 - me], values[1]]);
    });
    Ok(())
}
