use std::collections::HashMap;

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use weftline_candle::{
    AllReduceRmsNorm, Checkpoint, ColumnParallelLinear, Operator, RowParallelLinear, Split,
};

use crate::{RANKS, assert_fails, assert_near, assert_same, noise, on_ranks};

const WIDTH: usize = 6;
/// Five heads of two features, which three ranks cannot share equally.
const HIDDEN: usize = 10;

/// The weights and biases of two layers.
fn parameters() -> Result<[Tensor; 4]> {
    Ok([noise(1, (HIDDEN, WIDTH))?, noise(2, HIDDEN)?, noise(3, (WIDTH, HIDDEN))?, noise(4, WIDTH)?])
}

fn linear(input: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    input.broadcast_matmul(&weight.t()?)?.broadcast_add(bias)
}

#[test]
fn splits_keep_heads_whole() -> Result<()> {
    assert_eq!(Split::even(10, 3)?.sizes(), [4, 3, 3]);
    assert_eq!(Split::heads(5, 2, 3)?, Split::from_sizes(&[4, 4, 2])?);
    let shared = Split::key_value_heads(9, 3, 2, 4)?;
    assert_eq!([0, 1, 2, 3].map(|rank| shared.range(rank)), [0..2, 2..4, 2..6, 4..6]);
    assert_fails(Split::heads(2, 64, 3), "2 heads cannot be split among 3 ranks");
    assert_fails(Split::key_value_heads(9, 2, 64, 3), "equal groups");
    Ok(())
}

#[test]
fn loaded_layers_equal_the_whole_ones() -> Result<()> {
    let (folder, whole) = (tempfile::tempdir()?, parameters()?);
    let mut tensors = HashMap::from_iter(
        ["up.weight", "up.bias", "down.weight", "down.bias"].into_iter().zip(whole.clone()),
    );
    tensors.insert("small.weight", whole[0].to_dtype(DType::F8E4M3)?);
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
    on_ranks(|ranks| {
        let checkpoint = Checkpoint::open(folder.path(), DType::F32, ranks.device())?;
        let split = Split::heads(5, 2, RANKS)?;
        let up = ColumnParallelLinear::load(ranks, &checkpoint, "up", &split)?;
        let down = RowParallelLinear::load(ranks, &checkpoint, "down", &split)?;
        assert_eq!(down.weight().dims(), [WIDTH, [4, 4, 2][ranks.rank()]]);

        let input = noise(5, (4, 2, WIDTH))?.transpose(0, 1)?;
        let hidden = linear(&input, &whole[0], &whole[1])?;
        let (output, input) = (linear(&hidden, &whole[2], &whole[3])?, input.to_device(ranks.device())?);
        assert_near(&up.forward_gathered(&input)?, &hidden, 1e-5)?;
        assert_near(&down.forward(&up.forward(&input)?)?, &output, 1e-5)?;
        assert_near(&ranks.all_reduce(&down.partial(&up.forward(&input)?)?, Operator::Sum)?, &output, 1e-5)?;
        assert_eq!(down.forward(&up.forward(&input.narrow(1, 0, 0)?)?)?.dims(), [2, 0, WIDTH]);

        assert_fails(down.forward(&input), "this rank's weight has");
        let load = |name, split| RowParallelLinear::load(ranks, &checkpoint, name, &split);
        assert_fails(load("down", Split::even(HIDDEN - 1, RANKS)?), "with 9 along dimension 1");
        assert_fails(load("down", Split::even(HIDDEN, 2)?), "for 2 ranks");
        assert_fails(load("down", Split::key_value_heads(4, 2, 5, RANKS)?), "each feature on one rank");
        assert_fails(load("small", Split::even(WIDTH, RANKS)?), "quantised");
        assert_fails(load("absent", split), "no tensor absent.weight");
        Ok(())
    });
    Ok(())
}

#[test]
fn gradients_equal_those_of_the_whole_layers() {
    on_ranks(|ranks| {
        let split = Split::even(HIDDEN, RANKS)?;
        let own = split.range(ranks.rank());
        // The input comes last. It and the second bias are whole on every rank.
        let part = |index: usize, tensor: &Tensor| match index {
            0..3 => tensor.narrow(index / 2, own.start, own.len()),
            _ => Ok(tensor.clone()),
        };
        let (mut whole, mut mine) = (Vec::new(), Vec::new());
        for (index, tensor) in parameters()?.iter().chain([&noise(5, (4, WIDTH))?]).enumerate() {
            whole.push(Var::from_tensor(tensor)?.into_inner());
            mine.push(Var::from_tensor(&part(index, tensor)?.to_device(ranks.device())?)?.into_inner());
        }
        let loss = |output: Tensor, hidden: Tensor| output.sqr()?.mean_all()? + hidden.sin()?.mean_all()?;

        let hidden = linear(&whole[4], &whole[0], &whole[1])?;
        let expected = loss(linear(&hidden.tanh()?, &whole[2], &whole[3])?, hidden)?.backward()?;
        let up = ColumnParallelLinear::new(ranks, mine[0].clone(), Some(mine[1].clone()), &split)?;
        let down = RowParallelLinear::new(ranks, mine[2].clone(), Some(mine[3].clone()), &split)?;
        let output = down.forward(&up.forward(&mine[4])?.tanh()?)?;
        let found = loss(output, up.forward_gathered(&mine[4])?)?.backward()?;
        for (index, (mine, whole)) in mine.iter().zip(&whole).enumerate() {
            assert_near(found.get(mine).unwrap(), &part(index, expected.get(whole).unwrap())?, 1e-5)?;
        }
        Ok(())
    });
}

#[test]
fn the_fused_norm_equals_its_steps() {
    on_ranks(|ranks| {
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-2), (DType::BF16, 1e-1)] {
            let own = |tensor: &Tensor| tensor.to_dtype(dtype)?.to_device(ranks.device());
            let partial = |rank: usize| noise(rank, (WIDTH, 2, 5))?.permute((1, 2, 0));
            let (weight, residual) = (noise(7, WIDTH)?, noise(8, (3, 5, WIDTH))?.narrow(0, 1, 2)?);
            let normed = |rows: &Tensor, bias: f64| {
                let root = (rows.sqr()?.mean_keepdim(D::Minus1)? + 0.25)?.sqrt()?;
                rows.broadcast_div(&root)?.broadcast_mul(&(&weight + bias)?)?.to_dtype(dtype)
            };
            let sum = ((partial(0)? + partial(1)?)? + partial(2)?)?;
            let total = (&sum + &residual)?;

            let (norm, mine) =
                (AllReduceRmsNorm::new(ranks, own(&weight)?, 0.25)?, own(&partial(ranks.rank())?)?);
            let given = own(&residual)?;
            let (output, added) = norm.forward_residual(&mine, &given)?;
            assert_near(&output, &normed(&total, 0.0)?, tolerance)?;
            assert_near(&added, &total.to_dtype(dtype)?, tolerance)?;
            assert_same(&given, &residual.to_dtype(dtype)?)?;
            assert_near(&norm.clone().with_bias(1.0).forward(&mine)?, &normed(&sum, 1.0)?, tolerance)?;

            assert_fails(norm.forward(&mine.t()?), "its weight has the shape");
            assert_fails(norm.forward_residual(&mine, &given.transpose(0, 1)?), "the residual has the shape");
            assert_fails(norm.forward(&mine.to_dtype(DType::F64)?), "dtype mismatch");
        }
        let wide = Tensor::ones(2, DType::F64, &Device::Cpu)?.to_device(ranks.device())?;
        assert_fails(AllReduceRmsNorm::new(ranks, wide, 0.0), "takes f32, f16 or bf16");
        Ok(())
    });
}
