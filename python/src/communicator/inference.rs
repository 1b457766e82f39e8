//! The operations of inference.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyRange;
use weftline::{ExpertShape, Rank, bf16, f16};

use super::Communicator;
use crate::array::Access::{Read, Write};
use crate::call::{Action, AnyExperts, Call, ExpertStep, Object, Quantisation};
use crate::element::with_type;
use crate::error::Outcome;
use crate::interpreter::Released;

const FLOATS: &[&str] = &["float32", "float16", "bfloat16"];
/// Bytes stand for the codes in frameworks that have no 8-bit floats.
const FP8: &[&str] = &["float8_e4m3fn", "uint8"];

#[pymethods]
impl Communicator {
    /// Sums all ranks' `x`, and normalises each row of the sum into `x`, or into `out`:
    ///
    ///     residual = sum of all ranks' x + residual
    ///     out      = residual / sqrt(mean(residual ** 2) + epsilon) * (weight + bias)
    ///
    /// A row is as long as `weight`. All ranks must hold the same weight, residual and scale.
    ///
    /// With `scale`, a number or an array of one float32, `out` gets the result divided by it, as float8_e4m3fn. With
    /// `row_scales`, each row has a scale of its own, which the call writes there.
    #[pyo3(signature = (
        x, weight, out=None, *, epsilon, residual=None, bias=0.0, scale=None, row_scales=None, stream=None, timeout=None
    ))]
    fn all_reduce_rmsnorm(
        &self,
        x: Object,
        weight: Object,
        out: Option<Object>,
        epsilon: f32,
        residual: Option<Object>,
        bias: f32,
        scale: Option<Bound<'_, PyAny>>,
        row_scales: Option<Bound<'_, PyAny>>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let (mut call, in_place, is_fp8) =
            (self.call()?, out.is_none(), scale.is_some() || row_scales.is_some());
        if is_fp8 && (in_place || scale.is_some() == row_scales.is_some()) {
            return Err(call
                .member()
                .refuse("a result in fp8 needs `out`, and either `scale` or `row_scales`"));
        }
        let width =
            call.add("weight", weight, Read)?.of_dtype(FLOATS)?.last().map_or(0, |weight| weight.view.len);
        call.add("x", x, if in_place { Write } else { Read })?.of_width(width)?;
        let own = [call.common_dtype()?.name];
        call.add("out", out, Write)?.of_dtype(if is_fp8 { FP8 } else { &own })?.of_width(width)?;
        call.add("residual", residual, Write)?.of_dtype(&own)?.of_width(width)?;
        let quantisation = match &scale {
            Some(scale) if scale.hasattr("__dlpack__")? => {
                call.add("scale", scale, Read).map(|_| Some(Quantisation::Read))?
            }
            Some(scale) => {
                call.add("scale", None, Read)?;
                Some(Quantisation::Fixed(scale.extract()?))
            }
            None => call
                .add("row_scales", row_scales.as_ref(), Write)
                .map(|_| is_fp8.then_some(Quantisation::PerRow))?,
        };
        call.of_dtype(&["float32"])?;
        let action = Action::Norm { epsilon, bias, in_place, has_residual: residual.is_some(), quantisation };
        call.submit(x.py(), action, stream, timeout)
    }

    /// An all-to-all whose counts the device reads when the call runs, so that no host waits for them.
    ///
    /// `send_counts` says how many rows of `row` elements go to each rank. The call writes to `receive_counts` how many
    /// came from each. Both are arrays of int64. Parts are packed in rank order, and `x` and `out` may be longer.
    #[pyo3(signature = (x, out, send_counts, receive_counts, *, row=1, stream=None, timeout=None))]
    fn all_to_all_counted(
        &self,
        x: Object,
        out: Object,
        send_counts: Object,
        receive_counts: Object,
        row: usize,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let mut call = self.call()?;
        let row = call.add_pair(x, Some(out))?.in_units(row);
        call.add("send_counts", send_counts, Read)?.of_dtype(&["int64"])?;
        call.add("receive_counts", receive_counts, Write)?.of_dtype(&["int64"])?;
        call.submit(x.py(), Action::Counted(row), stream, timeout)
    }

    /// Makes the handle that routes tokens to `count` experts. Every rank calls this, with the same arguments.
    ///
    /// A rank has at most `max_tokens` tokens of `width` elements, and each chooses `top_k` experts. With `fp8`, tokens
    /// arrive as float8_e4m3fn, with a scale per 128 elements. Each expert's rows start at a multiple of `align`, or
    /// `rows_per_expert` after the last one's start. No rank receives more than `max_rows`.
    #[pyo3(signature = (
        count, *, top_k, width, max_tokens, dtype, fp8=false, align=None, rows_per_expert=None, max_rows=None
    ))]
    fn experts(
        this: &Bound<'_, Self>,
        count: usize,
        top_k: usize,
        width: usize,
        max_tokens: usize,
        dtype: Object,
        fp8: bool,
        align: Option<usize>,
        rows_per_expert: Option<usize>,
        max_rows: Option<usize>,
    ) -> Outcome<Experts> {
        let (member, dtype) = (this.get().member()?, this.get().dtype(dtype)?);
        if !FLOATS.contains(&dtype.name) {
            return Err(member.refuse(format!(
                "`dtype` is {}, but must be {}",
                dtype.name,
                FLOATS.join(" or ")
            )));
        }
        let shape = ExpertShape::new(count, top_k, width, max_tokens);
        let shape = align.into_iter().fold(if fp8 { shape.fp8() } else { shape }, ExpertShape::align);
        let shape = rows_per_expert.into_iter().fold(shape, ExpertShape::rows_per_expert);
        let shape = max_rows.into_iter().fold(shape, ExpertShape::max_rows);
        let (max_rows, nbytes, handle) = member.wait(this.py(), |communicator| {
            with_type!(dtype.unit, T => {
                let experts = communicator.experts::<T>(shape)?;
                Ok((experts.max_rows(), experts.size().0, Released::share(experts) as _))
            }; F32: f32, F16: f16, Bf16: bf16)
        })?;
        Ok(Experts {
            handle,
            communicator: this.clone().unbind(),
            dtype: [dtype.name],
            top_k,
            width,
            is_fp8: fp8,
            max_rows,
            nbytes,
        })
    }
}

/// Takes tokens to the ranks of their experts, and the experts' answers back. `Communicator.experts` makes one.
///
/// To compute while tokens travel, use the halves: `dispatch_send` and then `dispatch_receive`, or `combine_send` and
/// then `combine_receive`. A handle has one send under way at a time.
#[pyclass(module = "weftline", frozen)]
pub struct Experts {
    handle: Arc<dyn AnyExperts>,
    communicator: Py<Communicator>,
    dtype: [&'static str; 1],
    top_k: usize,
    width: usize,
    is_fp8: bool,
    /// The most rows that a dispatch can give this rank.
    #[pyo3(get)]
    max_rows: usize,
    /// The device memory that the handle takes on each rank.
    #[pyo3(get)]
    nbytes: usize,
}

/// The arrays of each half, which a whole call has one after the other.
impl Experts {
    fn with_tokens(&self, mut call: Call, tokens: Object, choices: Object) -> Outcome<Call> {
        call.add("tokens", tokens, Read)?.of_dtype(&self.dtype)?.of_width(self.width)?;
        call.add("choices", choices, Read)?.of_dtype(&["int32", "int64"])?.of_width(self.top_k)?;
        Ok(call)
    }

    fn with_received(
        &self,
        mut call: Call,
        rows: Object,
        counts: Object,
        scales: Option<Object>,
    ) -> Outcome<Call> {
        if scales.is_some() != self.is_fp8 {
            return Err(call
                .member()
                .refuse("a handle with `fp8=True` needs `scales`, and no other takes them"));
        }
        call.add("rows", rows, Write)?
            .of_dtype(if self.is_fp8 { FP8 } else { &self.dtype })?
            .of_width(self.width)?;
        call.add("scales", scales, Write)?.of_dtype(&["float32"])?;
        call.add("counts", counts, Write)?.of_dtype(&["int32"])?;
        Ok(call)
    }

    fn with_answers(&self, mut call: Call, rows: Object) -> Outcome<Call> {
        call.add("rows", rows, Read)?.of_dtype(&self.dtype)?.of_width(self.width)?;
        Ok(call)
    }

    fn with_sums(&self, mut call: Call, weights: Object, out: Object) -> Outcome<Call> {
        call.add("weights", weights, Read)?.of_dtype(&["float32"])?.of_width(self.top_k)?;
        call.add("out", out, Write)?.of_dtype(&self.dtype)?.of_width(self.width)?;
        Ok(call)
    }

    fn call(&self) -> Outcome<Call> {
        self.communicator.get().call()
    }

    fn action(&self, step: ExpertStep) -> Action {
        Action::Experts(self.handle.clone(), step, self.is_fp8)
    }
}

#[pymethods]
impl Experts {
    /// The numbers of this rank's experts.
    #[getter]
    fn local_experts<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyRange>> {
        self.experts_of(py, self.communicator.get().rank.0)
    }

    /// The numbers of the experts of `rank`.
    fn experts_of<'py>(&self, py: Python<'py>, rank: u32) -> Outcome<Bound<'py, PyRange>> {
        let experts = self.handle.experts_of(Rank(rank));
        Ok(PyRange::new(py, experts.start as isize, experts.end as isize)?)
    }

    /// Takes each token to the `top_k` experts in its row of `choices`, of which -1 is skipped.
    ///
    /// `rows` gets this rank's tokens, expert after expert, and `counts`, of int32, the number of each expert's. With
    /// fp8, `scales` gets a float32 for each 128 elements. Ranks may have different numbers of tokens, or none.
    #[pyo3(signature = (tokens, choices, rows, counts, scales=None, *, stream=None, timeout=None))]
    fn dispatch(
        &self,
        tokens: Object,
        choices: Object,
        rows: Object,
        counts: Object,
        scales: Option<Object>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let call =
            self.with_received(self.with_tokens(self.call()?, tokens, choices)?, rows, counts, scales)?;
        call.submit(tokens.py(), self.action(ExpertStep::Dispatch), stream, timeout)
    }

    /// The first half of `dispatch`.
    #[pyo3(signature = (tokens, choices, *, stream=None, timeout=None))]
    fn dispatch_send(
        &self,
        tokens: Object,
        choices: Object,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let call = self.with_tokens(self.call()?, tokens, choices)?;
        call.submit(tokens.py(), self.action(ExpertStep::DispatchSend), stream, timeout)
    }

    /// The second half of `dispatch`.
    #[pyo3(signature = (rows, counts, scales=None, *, stream=None, timeout=None))]
    fn dispatch_receive(
        &self,
        rows: Object,
        counts: Object,
        scales: Option<Object>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let call = self.with_received(self.call()?, rows, counts, scales)?;
        call.submit(rows.py(), self.action(ExpertStep::DispatchReceive), stream, timeout)
    }

    /// Takes `rows`, which lie as the last dispatch laid out its own, back to their tokens.
    ///
    /// Each token's row of `out` is the sum of its rows times their `weights`, of float32, which lie as its choices did.
    #[pyo3(signature = (rows, weights, out, *, stream=None, timeout=None))]
    fn combine(
        &self,
        rows: Object,
        weights: Object,
        out: Object,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let call = self.with_sums(self.with_answers(self.call()?, rows)?, weights, out)?;
        call.submit(rows.py(), self.action(ExpertStep::Combine), stream, timeout)
    }

    /// The first half of `combine`.
    #[pyo3(signature = (rows, *, stream=None, timeout=None))]
    fn combine_send(&self, rows: Object, stream: Option<Object>, timeout: Option<f64>) -> Outcome {
        self.with_answers(self.call()?, rows)?.submit(
            rows.py(),
            self.action(ExpertStep::CombineSend),
            stream,
            timeout,
        )
    }

    /// The second half of `combine`.
    #[pyo3(signature = (weights, out, *, stream=None, timeout=None))]
    fn combine_receive(
        &self,
        weights: Object,
        out: Object,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        self.with_sums(self.call()?, weights, out)?.submit(
            out.py(),
            self.action(ExpertStep::CombineReceive),
            stream,
            timeout,
        )
    }
}
