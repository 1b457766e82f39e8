//! Puts the outputs of calls into candle's graph, so that `backward` never skips a call in silence.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp2, Error, Layout, Result, Shape, Tensor, bail};

/// An operation on a result and the input that it came from. Its value is the result's. Its closure turns the result's
/// gradient into the input's.
struct Link<F>(F);

impl<F: Fn(&Tensor) -> Result<Tensor>> CustomOp2 for Link<F> {
    fn name(&self) -> &'static str {
        "weftline"
    }

    fn cpu_fwd(
        &self,
        result: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((result.try_clone(layout)?, layout.shape().clone()))
    }

    fn cuda_fwd(
        &self,
        result: &CudaStorage,
        layout: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        Ok((result.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((None, Some(self.0(gradient)?)))
    }
}

/// Makes `result` depend on `input`, whose gradient `backward` gives. This costs nothing unless candle tracks `input`.
pub fn linked(
    result: Tensor,
    input: &Tensor,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !input.track_op() {
        return Ok(result);
    }
    // The link copies a whole storage, which must therefore hold the result and nothing else.
    result.detach().force_contiguous()?.apply_op2(input, Link(backward))
}

/// Makes it an error to ask for the gradient of any of `inputs` through `result`.
///
/// The right gradient of a collective depends on whether the ranks have one loss between them or one each.
pub fn refused<'a>(
    name: &'static str,
    result: Tensor,
    inputs: impl IntoIterator<Item = &'a Tensor>,
) -> Result<Tensor> {
    let refuse = move |_: &Tensor| {
        Err(Error::msg(format!(
            "{name} has no gradient; detach its input, or train through the `forward` of the parallel linear layers"
        )))
    };
    // One link is enough, as long as `backward` follows it. It follows none to an integer tensor.
    match inputs.into_iter().find(|input| is_tracked(input)) {
        Some(input) => linked(result, input, refuse),
        None => Ok(result),
    }
}

/// For a call that leaves some ranks without an output, and so without a place at which to refuse `backward`.
pub fn check_untracked(name: &str, input: &Tensor) -> Result<()> {
    if is_tracked(input) {
        bail!("{name} has no gradient, and its input depends on a variable; detach the input");
    }
    Ok(())
}

fn is_tracked(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float()
}
