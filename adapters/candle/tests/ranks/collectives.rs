use candle_core::{D, DType, Device, Result, Shape, Tensor};
use weftline_candle::{Operator, TensorCommunicator};

use crate::{RANKS, assert_fails, assert_same, noise, on_ranks};

/// Rank `rank`'s tensor, on the CPU. Its small whole numbers and their sums are exact in every type.
fn input(rank: usize, shape: impl Into<Shape>) -> Result<Tensor> {
    noise(rank + 1, shape)?.affine(2.4, 2.5)?.floor()
}

fn sum(shape: &[usize]) -> Result<Tensor> {
    (input(0, shape)? + input(1, shape)?)? + input(2, shape)?
}

fn joined(dim: usize, part: impl Fn(usize) -> Result<Tensor>) -> Result<Tensor> {
    Tensor::cat(&(0..RANKS).map(part).collect::<Result<Vec<_>>>()?, dim)
}

/// The same values on the rank's device, at an offset and with gaps between them.
fn scattered(ranks: &TensorCommunicator, tensor: &Tensor) -> Result<Tensor> {
    let pairs = Tensor::stack(&[&(tensor + 100.0)?, tensor], tensor.rank())?.contiguous()?;
    pairs.to_device(ranks.device())?.narrow(D::Minus1, 1, 1)?.squeeze(D::Minus1)
}

#[test]
fn every_type_is_moved_and_reduced() {
    use DType::*;
    on_ranks(|ranks| {
        let (me, sizes) = (ranks.rank(), [1, 0, 5]);
        for dtype in [U8, U32, I16, I32, I64, F16, BF16, F32, F64, F8E4M3] {
            let typed = |tensor: Result<Tensor>| tensor?.to_dtype(dtype);
            // A contiguous view, which starts in the middle of its storage.
            let rows = Tensor::cat(&[input(9, (1, 3))?, input(me, (6, 3))?], 0);
            let mine = typed(rows)?.to_device(ranks.device())?.narrow(0, 1, 6)?;

            assert_same(&ranks.all_gather(&mine, 0)?, &typed(joined(0, |rank| input(rank, (6, 3))))?)?;
            assert_same(&ranks.broadcast(&mine, 1)?, &typed(input(1, (6, 3)))?)?;
            let expected = joined(0, |rank| input(rank, (6, 3))?.narrow(0, 0, sizes[rank]));
            assert_same(
                &ranks.all_gather_uneven(&mine.narrow(0, 0, sizes[me])?, 0, &sizes)?,
                &typed(expected)?,
            )?;
            let expected = joined(0, |rank| input(rank, (6, 3))?.narrow(0, [0, 1, 1][me], sizes[me]));
            assert_same(&ranks.all_to_all_uneven(&mine, 0, &sizes, &[sizes[me]; 3])?, &typed(expected)?)?;
            match dtype {
                I16 => assert_fails(ranks.all_reduce(&mine, Operator::Sum), "cannot compute in i16"),
                _ => assert_same(&ranks.all_reduce(&mine, Operator::Sum)?, &typed(sum(&[6, 3]))?)?,
            }
        }
        Ok(())
    });
}

#[test]
fn any_layout_is_reduced_and_left_as_it_was() {
    on_ranks(|ranks| {
        let me = ranks.rank();
        for shape in [&[][..], &[0, 2], &[5], &[2, 3, 4], &[300, 70]] {
            let mine = scattered(ranks, &input(me, shape)?)?;
            assert_same(&ranks.all_reduce(&mine, Operator::Sum)?, &sum(shape)?)?;
            assert_same(&mine, &input(me, shape)?)?;
        }
        let mine = input(me, (2, 3))?.to_device(ranks.device())?;
        assert_same(&ranks.all_reduce(&mine.t()?, Operator::Sum)?, &sum(&[2, 3])?.t()?)?;
        let repeated = ranks.all_reduce(&mine.broadcast_left(4)?, Operator::Sum)?;
        assert_same(&repeated, &sum(&[2, 3])?.broadcast_left(4)?)?;

        let greatest = input(0, (2, 3))?.maximum(&input(1, (2, 3))?)?.maximum(&input(2, (2, 3))?)?;
        let reduced = ranks.reduce(&mine, Operator::Max, 2)?;
        assert_eq!(reduced.is_some(), me == 2);
        reduced.map_or(Ok(()), |reduced| assert_same(&reduced, &greatest))
    });
}

#[test]
fn parts_lie_along_any_dimension() {
    on_ranks(|ranks| {
        let (me, shape) = (ranks.rank(), [6, 3, 9]);
        let mine = scattered(ranks, &input(me, &shape)?)?;
        let unread = Tensor::zeros((), DType::F32, ranks.device())?.broadcast_as(&shape)?;
        let source = if me == 1 { &mine } else { &unread };
        for dim in 0..3 {
            let all = joined(dim, |rank| input(rank, &shape))?;
            let even = |tensor: Tensor| tensor.narrow(dim, me * shape[dim] / 3, shape[dim] / 3);
            assert_same(&ranks.all_gather(&mine, dim)?, &all)?;
            assert_same(&ranks.reduce_scatter(&mine, Operator::Sum, dim)?, &even(sum(&shape)?)?)?;
            assert_same(&ranks.scatter(source, dim, 1)?, &even(input(1, &shape)?)?)?;
            assert_same(&ranks.all_to_all(&mine, dim)?, &joined(dim, |rank| even(input(rank, &shape)?))?)?;

            let sizes = [shape[dim] - 1, 0, 1];
            let part =
                |tensor: &Tensor, rank: usize| tensor.narrow(dim, sizes[..rank].iter().sum(), sizes[rank]);
            let (own, parts) = (part(&mine, me)?, joined(dim, |rank| part(&input(rank, &shape)?, rank))?);
            assert_same(&ranks.all_gather_uneven(&own, dim, &sizes)?, &parts)?;
            let reduced = ranks.reduce_scatter_uneven(&mine, Operator::Sum, dim, &sizes)?;
            assert_same(&reduced, &part(&sum(&shape)?, me)?)?;
            assert_same(&ranks.scatter_uneven(source, dim, 1, &sizes)?, &part(&input(1, &shape)?, me)?)?;
            let routed = ranks.all_to_all_uneven(&mine, dim, &sizes, &[sizes[me]; 3])?;
            assert_same(&routed, &joined(dim, |rank| part(&input(rank, &shape)?, me))?)?;

            for (found, expected) in
                [(ranks.gather(&mine, dim, 2)?, all), (ranks.gather_uneven(&own, dim, 2, &sizes)?, parts)]
            {
                assert_eq!(found.is_some(), me == 2);
                found.map_or(Ok(()), |found| assert_same(&found, &expected))?;
            }
        }
        Ok(())
    });
}

#[test]
fn tensors_pass_between_two_ranks() {
    on_ranks(|ranks| {
        let me = ranks.rank();
        let mine = scattered(ranks, &input(me, (4, 5))?)?;
        match me {
            0 => ranks.send(&mine, 2)?,
            2 => assert_same(&ranks.receive((4, 5), DType::F32, 0)?, &input(0, (4, 5))?)?,
            _ => {}
        }
        let (next, previous) = ((me + 1) % RANKS, (me + 2) % RANKS);
        assert_same(&ranks.exchange(&mine, next, previous)?, &input(previous, (4, 5))?)
    });
}

#[test]
fn bad_arguments_are_refused_and_the_ranks_go_on() {
    on_ranks(|ranks| {
        let mine = input(ranks.rank(), (2, 4))?.to_device(ranks.device())?;
        assert_fails(ranks.all_gather(&mine, 2), "out of range");
        assert_fails(ranks.reduce_scatter(&mine, Operator::Sum, 1), "use reduce_scatter_uneven");
        assert_fails(ranks.all_gather_uneven(&mine, 0, &[2, 2]), "one for each of 3 ranks");
        assert_fails(ranks.all_gather_uneven(&mine, 0, &[1, 1, 1]), "dimension 0 has the size 2");
        assert_fails(ranks.scatter_uneven(&mine, 1, 0, &[1, 1, 1]), "dimension 1 has the size 4");
        assert_fails(ranks.all_to_all_uneven(&mine, 0, &[1, 1, 0], &[usize::MAX; 3]), "no tensor can have");
        assert_fails(ranks.broadcast(&mine, 3), "rank 3 is out of range");
        assert_fails(ranks.receive(2, DType::F4, 0), "unsupported dtype");
        if ranks.device().is_cuda() {
            assert_fails(ranks.all_reduce(&mine.to_device(&Device::Cpu)?, Operator::Sum), "a tensor on Cpu");
        }
        assert_same(&ranks.all_reduce(&mine, Operator::Sum)?, &sum(&[2, 4])?)
    });
}
