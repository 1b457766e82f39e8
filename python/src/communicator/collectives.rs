//! The collectives, sends and receives.

use pyo3::prelude::*;
use weftline::{Collective, DataType, F8E4M3, F8E5M2, Operator, Rank, Reduction, bf16, f16};

use super::Communicator;
use crate::array::Access::{Read, Write};
use crate::call::{Action, Call, Counts, Object};
use crate::element::Dtype;
use crate::error::Outcome;

/// The arguments of a collective other than its arrays and its stream.
#[derive(Default)]
struct Arguments<'a, 'py> {
    in_place: bool,
    /// The operator's name, and the factor of a pre-multiplied sum.
    reduction: Option<(&'a str, Option<Object<'a, 'py>>)>,
    root: u32,
    counts: Option<Vec<usize>>,
}

impl Arguments<'_, '_> {
    fn action(self, collective: Collective, call: &Call) -> Outcome<Action> {
        let dtype = call.common_dtype()?;
        let reduction = self
            .reduction
            .map_or(Ok(Operator::Sum.into()), |(op, factor)| reduction(call, dtype, op, factor))?;
        let counts = self.counts.map_or(Counts::Even, |counts| Counts::PerRank(in_units(dtype, counts)));
        Ok(Action::Collective {
            collective,
            unit: dtype.unit,
            in_place: self.in_place,
            reduction,
            root: Rank(self.root),
            counts,
        })
    }
}

fn in_units(dtype: &Dtype, list: Vec<usize>) -> Vec<usize> {
    list.into_iter().map(|elements| dtype.in_units(elements)).collect()
}

fn reduction(call: &Call, dtype: &Dtype, op: &str, factor: Option<Object>) -> Outcome<Reduction> {
    let operator = match (if op == "sum" { Ok(Operator::Sum) } else { op.parse() }, factor) {
        (Ok(Operator::Sum | Operator::PreMulSum), Some(_)) => Operator::PreMulSum,
        (Ok(operator), None) if operator != Operator::PreMulSum => operator,
        (Ok(_), Some(_)) => {
            return Err(call.member().refuse(format!("`factor` goes with \"sum\", not with {op:?}")));
        }
        _ => {
            return Err(call
                .member()
                .refuse(format!("`op` is {op:?}, but must be sum, prod, min, max or avg")));
        }
    };
    dtype.check_operator(operator).map_err(|error| call.member().raising(error))?;
    let Some(factor) = factor else { return Ok(operator.into()) };
    Ok(match dtype.unit {
        DataType::I8 => Reduction::premultiplied_sum(factor.extract::<i8>()?),
        DataType::U8 => Reduction::premultiplied_sum(factor.extract::<u8>()?),
        DataType::I32 => Reduction::premultiplied_sum(factor.extract::<i32>()?),
        DataType::U32 => Reduction::premultiplied_sum(factor.extract::<u32>()?),
        DataType::I64 => Reduction::premultiplied_sum(factor.extract::<i64>()?),
        DataType::U64 => Reduction::premultiplied_sum(factor.extract::<u64>()?),
        DataType::F16 => Reduction::premultiplied_sum(f16::from_f64(factor.extract()?)),
        DataType::Bf16 => Reduction::premultiplied_sum(bf16::from_f64(factor.extract()?)),
        DataType::F8E4M3 => Reduction::premultiplied_sum(F8E4M3::from_f32(factor.extract()?)),
        DataType::F8E5M2 => Reduction::premultiplied_sum(F8E5M2::from_f32(factor.extract()?)),
        DataType::F32 => Reduction::premultiplied_sum(factor.extract::<f32>()?),
        _ => Reduction::premultiplied_sum(factor.extract::<f64>()?),
    })
}

impl Communicator {
    fn is(&self, rank: u32) -> bool {
        self.rank.0 == rank
    }

    /// A call with an input and an output, of which this rank may use only one.
    fn call_on(&self, x: Option<Object>, out: Option<Object>) -> Outcome<Call> {
        let mut call = self.call()?;
        call.add("x", x, Read)?.add("out", out, Write)?;
        Ok(call)
    }

    /// An array that only the root uses, and must give.
    fn on_root<'a, 'py>(
        &self,
        root: u32,
        name: &str,
        array: Option<Object<'a, 'py>>,
    ) -> Outcome<Option<Object<'a, 'py>>> {
        match array {
            None if self.is(root) => Err(self.member()?.refuse(format!("the root must give `{name}`"))),
            _ => Ok(array.filter(|_| self.is(root))),
        }
    }
}

#[pymethods]
impl Communicator {
    /// Combines all ranks' `x`, element by element, into every rank's `x`, or into `out`.
    ///
    /// `op` is "sum", "prod", "min", "max" or "avg". With `factor`, this rank's input counts times that in the sum.
    #[pyo3(signature = (x, out=None, *, op="sum", factor=None, stream=None, timeout=None))]
    fn all_reduce(
        &self,
        x: Object,
        out: Option<Object>,
        op: &str,
        factor: Option<Bound<'_, PyAny>>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let mut call = self.call()?;
        call.add_pair(x, out)?;
        let arguments = Arguments {
            in_place: out.is_none(),
            reduction: Some((op, factor.as_ref())),
            ..Default::default()
        };
        let action = arguments.action(Collective::AllReduce, &call)?;
        call.submit(x.py(), action, stream, timeout)
    }

    /// Like `all_reduce`, but only `root` gets the result. Nothing is written on the other ranks.
    #[pyo3(signature = (x, out=None, *, root, op="sum", factor=None, stream=None, timeout=None))]
    fn reduce(
        &self,
        x: Object,
        out: Option<Object>,
        root: u32,
        op: &str,
        factor: Option<Bound<'_, PyAny>>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let (mut call, in_place) = (self.call()?, self.is(root) && out.is_none());
        call.add("x", x, if in_place { Write } else { Read })?.add(
            "out",
            out.filter(|_| self.is(root)),
            Write,
        )?;
        let arguments = Arguments { in_place, reduction: Some((op, factor.as_ref())), root, counts: None };
        let action = arguments.action(Collective::Reduce, &call)?;
        call.submit(x.py(), action, stream, timeout)
    }

    /// Combines all ranks' `x`, and gives rank r part r of the result in `out`.
    ///
    /// The parts are equal, or part r has `counts[r]` elements. To work in place, make `out` this rank's part of `x`.
    #[pyo3(signature = (x, out, *, op="sum", factor=None, counts=None, stream=None, timeout=None))]
    fn reduce_scatter(
        &self,
        x: Object,
        out: Object,
        op: &str,
        factor: Option<Bound<'_, PyAny>>,
        counts: Option<Vec<usize>>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let call = self.call_on(Some(x), Some(out))?;
        let arguments = Arguments { reduction: Some((op, factor.as_ref())), counts, ..Default::default() };
        let action = arguments.action(Collective::ReduceScatter, &call)?;
        call.submit(x.py(), action, stream, timeout)
    }

    /// Fills every rank's `out` with all ranks' `x`, in rank order.
    ///
    /// They are equally long, or rank r has `counts[r]` elements. To work in place, make `x` this rank's part of `out`.
    #[pyo3(signature = (x, out, *, counts=None, stream=None, timeout=None))]
    fn all_gather(
        &self,
        x: Object,
        out: Object,
        counts: Option<Vec<usize>>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let call = self.call_on(Some(x), Some(out))?;
        let action = Arguments { counts, ..Default::default() }.action(Collective::AllGather, &call)?;
        call.submit(x.py(), action, stream, timeout)
    }

    /// Copies the `x` of `root` into every rank's `x`, or into `out`.
    #[pyo3(signature = (x, out=None, *, root, stream=None, timeout=None))]
    fn broadcast(
        &self,
        x: Object,
        out: Option<Object>,
        root: u32,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        // In place, the root's array is never written, not even by a failure.
        let (mut call, in_place) = (self.call()?, out.is_none());
        call.add("x", x, if in_place && !self.is(root) { Write } else { Read })?.add("out", out, Write)?;
        let action =
            Arguments { in_place, root, ..Default::default() }.action(Collective::Broadcast, &call)?;
        call.submit(x.py(), action, stream, timeout)
    }

    /// Like `all_gather`, but only `root` gets the result, and needs `out`. All ranks give the same `counts`.
    #[pyo3(signature = (x, out=None, *, root, counts=None, stream=None, timeout=None))]
    fn gather(
        &self,
        x: Object,
        out: Option<Object>,
        root: u32,
        counts: Option<Vec<usize>>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let call = self.call_on(Some(x), self.on_root(root, "out", out)?)?;
        let action = Arguments { root, counts, ..Default::default() }.action(Collective::Gather, &call)?;
        call.submit(x.py(), action, stream, timeout)
    }

    /// Gives rank r part r of the `x` of `root`, in `out`. Other ranks may give None for `x`.
    ///
    /// The parts are equal, or part r has `counts[r]` elements. All ranks give the same `counts`.
    #[pyo3(signature = (x, out, *, root, counts=None, stream=None, timeout=None))]
    fn scatter(
        &self,
        x: Option<Object>,
        out: Object,
        root: u32,
        counts: Option<Vec<usize>>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let call = self.call_on(self.on_root(root, "x", x)?, Some(out))?;
        let action = Arguments { root, counts, ..Default::default() }.action(Collective::Scatter, &call)?;
        call.submit(out.py(), action, stream, timeout)
    }

    /// Sends part r of `x` to rank r, and receives that rank's into part r of `x`, or of `out`.
    ///
    /// The parts are equal, or have `send_counts[r]` and `receive_counts[r]` elements. They follow each other, or start
    /// at `send_offsets[r]` and `receive_offsets[r]`.
    #[pyo3(signature = (
        x, out=None, *, send_counts=None, receive_counts=None, send_offsets=None, receive_offsets=None, stream=None,
        timeout=None
    ))]
    fn all_to_all(
        &self,
        x: Object,
        out: Option<Object>,
        send_counts: Option<Vec<usize>>,
        receive_counts: Option<Vec<usize>>,
        send_offsets: Option<Vec<usize>>,
        receive_offsets: Option<Vec<usize>>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let mut call = self.call()?;
        let dtype = call.add_pair(x, out)?;
        let lists = [send_counts, receive_counts, send_offsets, receive_offsets];
        let counts = match lists.map(|list| list.map(|list| in_units(dtype, list))) {
            [None, None, None, None] => Counts::Even,
            [Some(send), Some(receive), None, None] => Counts::Pairs([send, receive], None),
            [Some(send), Some(receive), Some(from), Some(to)] => {
                Counts::Pairs([send, receive], Some([from, to]))
            }
            _ => {
                return Err(call
                    .member()
                    .refuse("give both lists of counts, and both lists of offsets or neither"));
            }
        };
        let (collective, unit, in_place, reduction) =
            (Collective::AllToAll, dtype.unit, out.is_none(), Operator::Sum.into());
        call.submit(
            x.py(),
            Action::Collective { collective, unit, in_place, reduction, root: Rank(0), counts },
            stream,
            timeout,
        )
    }

    /// Lets no rank pass before all have come. With `stream` it holds that stream back, and not the caller.
    #[pyo3(signature = (*, stream=None, timeout=None))]
    fn barrier(&self, py: Python<'_>, stream: Option<Object>, timeout: Option<f64>) -> Outcome {
        self.call()?.submit(py, Action::Barrier, stream, timeout)
    }

    /// Sends `x` to `peer`, whose `receive` must have the same dtype and length.
    ///
    /// A send may wait for its receive, so a rank that both sends and receives does so in a `Group`.
    #[pyo3(signature = (x, peer, *, stream=None, timeout=None))]
    fn send(&self, x: Object, peer: u32, stream: Option<Object>, timeout: Option<f64>) -> Outcome {
        let mut call = self.call()?;
        call.add("x", x, Read)?;
        call.submit(x.py(), Action::Send(Rank(peer)), stream, timeout)
    }

    /// Receives the next send from `peer` into `out`. With `timeout=math.inf` it waits for as long as the peer lives.
    #[pyo3(signature = (out, peer, *, stream=None, timeout=None))]
    fn receive(&self, out: Object, peer: u32, stream: Option<Object>, timeout: Option<f64>) -> Outcome {
        let mut call = self.call()?;
        call.add("out", out, Write)?;
        call.submit(out.py(), Action::Receive(Rank(peer)), stream, timeout)
    }
}
