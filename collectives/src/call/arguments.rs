//! Checks a call's arguments, before anything is written.

use weftline_hal_core::exec::{Scalar, Span};
use weftline_hal_core::{Address, Bytes, Collective, Count, DataType, Error, Operator, Rank, Result};

use super::Caller;
use super::buffers::{Buffers, Side};
use super::division::Division;
use super::operation::Reduction;

/// Counts and sizes stay below this, so that they fit a signature and their sums cannot overflow.
const LIMIT: usize = 1 << 52;

/// A collective's buffers, each empty if this rank does not use it.
#[derive(Clone, Copy)]
pub(super) struct Sides {
    pub input: Side,
    pub output: Side,
    /// The count as a [`CallShape`](crate::planner::CallShape) defines it.
    pub count: Count,
    pub in_place: bool,
}

impl Sides {
    /// The number of elements that a failure must overwrite. It is 0 for the root of a broadcast or a scatter in
    /// place: the call never changes that buffer, which may hold the only copy of the data.
    #[inline]
    pub fn result(&self, collective: Collective) -> Count {
        let only_gives = self.in_place && matches!(collective, Collective::Broadcast | Collective::Scatter);
        if only_gives { Count(0) } else { self.output.count }
    }
}

impl Caller<'_> {
    #[inline]
    fn check_memory(&self, name: &str, address: Address, size: Bytes) -> Result<()> {
        if address.0 == 0 || address.0.checked_add(size.0 as u64).is_none() {
            return Err(Error::invalid(format!("the {name}: {address} is not the address of {size}")));
        }
        let outcome = self.device_memory.map_or(Ok(()), |memory| memory.check(address, size));
        match outcome {
            Err(error) if !(self.may_be_in_graph)(address) => Err(error.during(format!("the {name}"))),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn check_rank(&self, role: &str, rank: Rank) -> Result<()> {
        if rank.index() >= self.size {
            return Err(Error::invalid(format!(
                "the {role}, {rank}, is out of range for {} ranks",
                self.size
            )));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_side(&self, name: &str, side: Side, buffers: &Buffers<'_>) -> Result<()> {
        self.check_buffer(name, side, buffers.data_type, buffers.is_on_device)
    }

    #[inline]
    pub(super) fn check_buffer(
        &self,
        name: &str,
        side: Side,
        data_type: DataType,
        is_on_device: bool,
    ) -> Result<()> {
        if side.count.0 == 0 {
            return Ok(());
        }
        if side.count.0 >= LIMIT {
            return Err(Error::invalid(format!("the {name} cannot have {} elements", side.count.0)));
        }
        if side.address.0 & (data_type.size().0 as u64 - 1) != 0 {
            return Err(Error::invalid(format!(
                "the {name}, at {}, is not aligned for {data_type}",
                side.address
            )));
        }
        if is_on_device && self.device_memory.is_none() {
            return Err(Error::invalid(
                "a buffer is on an accelerator, but this rank runs on the host backend",
            ));
        }
        self.check_memory(name, side.address, side.size(data_type))
    }

    #[inline(always)]
    pub fn scalar(&self, reduction: Reduction, data_type: DataType) -> Result<Scalar> {
        match reduction.factor {
            None if reduction.operator == Operator::PreMulSum => {
                Err(Error::invalid("a pre-multiplied sum needs a factor")
                    .with_hint("make it with Reduction::premultiplied_sum"))
            }
            None => Ok(Scalar::Bits(0)),
            Some((given, _)) if given != data_type => {
                Err(Error::invalid(format!("the factor is {given}, but the buffers are {data_type}")))
            }
            Some((_, scalar @ Scalar::Bits(_))) => Ok(scalar),
            Some((_, Scalar::At(address))) if !address.0.is_multiple_of(data_type.size().0 as u64) => {
                Err(Error::invalid(format!("the factor, at {address}, is not aligned for {data_type}")))
            }
            Some((_, scalar @ Scalar::At(address))) => {
                self.check_memory("factor", address, data_type.size()).map(|()| scalar)
            }
        }
    }

    /// Works out and checks a collective's buffers. An uneven call's parts are left in `spans`.
    #[inline(always)]
    pub(super) fn sides(
        &self,
        collective: Collective,
        root: Rank,
        division: Division<'_>,
        buffers: &Buffers<'_>,
        spans: &mut Vec<Span>,
    ) -> Result<Sides> {
        self.check_rank("root", root)?;
        let is_root = self.rank == root;
        let uses_input = is_root || !matches!(collective, Collective::Broadcast | Collective::Scatter);
        let uses_output = is_root || !matches!(collective, Collective::Reduce | Collective::Gather);
        let mut input = if uses_input { buffers.input } else { Side::default() };
        let mut output = if uses_output { buffers.output } else { Side::default() };
        self.check_side("input", input, buffers)?;
        self.check_side("output", output, buffers)?;

        // Whether the input and the output lie as the in-place form has them, which is the only overlap allowed.
        let mut coincide = input.address == output.address;
        let count = match (collective, division) {
            (_, Division::Counts(counts)) if !uses_input => {
                self.list_for_root("output", output, counts, spans)?
            }
            (_, Division::Counts(counts)) if !uses_output => {
                self.list_for_root("input", input, counts, spans)?
            }
            _ if !uses_input => output.count,
            _ if !uses_output => input.count,
            (_, Division::Pairs { counts, offsets }) => {
                self.list_pairs(counts, offsets, [input, output], spans)?;
                coincide &= spans[..self.size]
                    .iter()
                    .zip(&spans[self.size..])
                    .all(|(sent, received)| sent == received || sent.count.0 + received.count.0 == 0);
                Count(0)
            }
            (
                Collective::AllGather | Collective::Gather | Collective::ReduceScatter | Collective::Scatter,
                _,
            ) => {
                let gathers = matches!(collective, Collective::AllGather | Collective::Gather);
                let (whole, part) = if gathers { (output, &mut input) } else { (input, &mut output) };
                let names = if gathers { ["output", "input"] } else { ["input", "output"] };
                let (own, longest) = self.divide(names[0], whole.count, division, spans)?;
                let own =
                    Side { address: whole.address + own.offset.bytes(buffers.data_type), count: own.count };
                if buffers.is_one_buffer {
                    *part = own;
                }
                if part.count != own.count {
                    let ([whole_name, name], wanted) = (names, own.count.0);
                    return Err(Error::invalid(format!(
                        "the {name} has {} elements, but this rank's part of the {whole_name}'s {} is {wanted}",
                        part.count.0, whole.count.0
                    )));
                }
                coincide = part.address == own.address;
                longest
            }
            _ if input.count != output.count => {
                let (input, output) = (input.count.0, output.count.0);
                return Err(Error::invalid(format!(
                    "the input has {input} elements, but the output has {output}"
                )));
            }
            (Collective::AllToAll, _) => self.divide("input", input.count, division, spans)?.1,
            _ => input.count,
        };
        let in_place = overlap(input, output, buffers.data_type);
        if in_place && !coincide {
            return Err(Error::invalid(
                "the input and the output overlap, but not as the in-place form lays them out",
            ));
        }
        Ok(Sides { input, output, count, in_place })
    }

    /// This rank's part of a buffer that holds one for every rank, and the length of the longest.
    fn divide(
        &self,
        name: &str,
        whole: Count,
        division: Division<'_>,
        spans: &mut Vec<Span>,
    ) -> Result<(Span, Count)> {
        if let Division::Counts(counts) = division {
            self.pack(name, counts, whole, spans)?;
            return Ok((spans[self.rank.index()], longest(counts)));
        }
        if !whole.0.is_multiple_of(self.size) {
            return Err(Error::invalid(format!(
                "the {name}'s {} elements do not divide among {} ranks",
                whole.0, self.size
            )));
        }
        let count = Count(whole.0 / self.size);
        Ok((Span { offset: Count(self.rank.index() * count.0), count }, count))
    }

    /// Appends the parts of the root's buffer in an uneven gather or scatter, on a rank that has only its `own`
    /// part. Returns the length of the longest, which decides the plan on every rank.
    fn list_for_root(&self, name: &str, own: Side, counts: &[usize], spans: &mut Vec<Span>) -> Result<Count> {
        self.check_list("call", "counts", counts)?;
        let total = append_packed(counts, spans);
        if total >= LIMIT {
            return Err(Error::invalid(format!("the counts add up to {total}, which no buffer can hold")));
        }
        let (found, wanted) = (own.count.0, counts[self.rank.index()]);
        if found != wanted {
            return Err(Error::invalid(format!(
                "the {name} has {found} elements, but this rank's count is {wanted}"
            )));
        }
        Ok(longest(counts))
    }

    fn check_list(&self, name: &str, what: &str, list: &[usize]) -> Result<()> {
        if list.len() != self.size {
            return Err(Error::invalid(format!(
                "the {name} has {} {what} for {} ranks",
                list.len(),
                self.size
            )));
        }
        Ok(())
    }

    /// Appends parts that follow each other and fill `whole`.
    fn pack(&self, name: &str, counts: &[usize], whole: Count, spans: &mut Vec<Span>) -> Result<()> {
        self.check_list(name, "counts", counts)?;
        let total = append_packed(counts, spans);
        if total != whole.0 {
            return Err(Error::invalid(format!(
                "the counts add up to {total}, but the {name} has {} elements",
                whole.0
            )));
        }
        Ok(())
    }

    /// Appends the parts of an all-to-all's input, and then those of its output.
    fn list_pairs(
        &self,
        counts: [&[usize]; 2],
        offsets: Option<[&[usize]; 2]>,
        sides: [Side; 2],
        spans: &mut Vec<Span>,
    ) -> Result<()> {
        for (side, name) in ["input", "output"].into_iter().enumerate() {
            let (counts, whole) = (counts[side], sides[side].count);
            let Some(offsets) = offsets.map(|offsets| offsets[side]) else {
                self.pack(name, counts, whole, spans)?;
                continue;
            };
            self.check_list(name, "counts", counts)?;
            self.check_list(name, "offsets", offsets)?;
            for (rank, (&offset, &count)) in offsets.iter().zip(counts).enumerate() {
                if offset.checked_add(count).is_none_or(|end| end > whole.0) {
                    return Err(Error::invalid(format!(
                        "the part for rank {rank} leaves the {name}'s {} elements",
                        whole.0
                    )));
                }
                spans.push(Span { offset: Count(offset), count: Count(count) });
            }
        }
        let [sent, received] = counts.map(|counts| counts[self.rank.index()]);
        if sent != received {
            return Err(Error::invalid(format!(
                "{} sends itself {sent} elements, but expects {received}",
                self.rank
            )));
        }
        if offsets.is_some() && any_overlap(spans, self.size) {
            return Err(Error::invalid("two parts of the output overlap"));
        }
        Ok(())
    }
}

/// Appends parts that follow each other, and returns their total length, which saturates.
fn append_packed(counts: &[usize], spans: &mut Vec<Span>) -> usize {
    let mut total = 0_usize;
    for &count in counts {
        spans.push(Span { offset: Count(total), count: Count(count) });
        total = total.saturating_add(count);
    }
    total
}

fn longest(counts: &[usize]) -> Count {
    Count(counts.iter().copied().max().unwrap_or(0))
}

/// Whether any of the spans from `first` on overlap. The check sorts a copy at the end of `spans`, so that a warm
/// call allocates nothing.
fn any_overlap(spans: &mut Vec<Span>, first: usize) -> bool {
    let end = spans.len();
    spans.extend_from_within(first..);
    let sorted = &mut spans[end..];
    sorted.sort_unstable_by_key(|span| (span.count.0 == 0, span.offset));
    let found = sorted
        .windows(2)
        .any(|pair| pair[1].count.0 != 0 && pair[0].offset.0 + pair[0].count.0 > pair[1].offset.0);
    spans.truncate(end);
    found
}

#[inline]
pub(super) fn overlap(a: Side, b: Side, data_type: DataType) -> bool {
    a.address.max(b.address) < (a.address + a.size(data_type)).min(b.address + b.size(data_type))
}
