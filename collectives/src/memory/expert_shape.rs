//! What a handle for experts is made for, and the workspace that this takes.

use std::fmt;

use bytemuck::Zeroable;
use serde::{Deserialize, Serialize};
use weftline_hal_core::exec::operands::{ExpertsRecord, INDEX_BITS, MOST_CHOICES, MOST_EXPERTS, SCALE_GROUP};
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Bytes, DataType, Error, Rank, Result};

/// The most elements in a token.
const MOST_WIDTH: usize = 1 << 20;
/// The most rows on a rank, whose numbers must fit an `i32`.
const MOST_ROWS: usize = i32::MAX as usize;
const LINE: usize = 128;

/// The sizes of an [`Experts`](super::Experts). All ranks give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct ExpertShape {
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    pub(crate) width: usize,
    pub(crate) max_tokens: usize,
    pub(crate) fp8: bool,
    align: usize,
    rows_per_expert: Option<usize>,
    max_rows: Option<usize>,
}

/// One rank's workspace, which lacks only its address.
pub(super) struct Layout {
    pub record: ExpertsRecord,
    pub max_rows: usize,
    pub size: Bytes,
}

impl ExpertShape {
    /// Up to 1,024 `experts` in all, of which a token of `width` elements chooses `top_k`, up to 32. A rank dispatches at
    /// most `max_tokens` at once, up to 2^20.
    pub fn new(experts: usize, top_k: usize, width: usize, max_tokens: usize) -> Self {
        Self {
            experts,
            top_k,
            width,
            max_tokens,
            fp8: false,
            align: 1,
            rows_per_expert: None,
            max_rows: None,
        }
    }

    /// Makes a dispatch quantise its tokens to fp8 e4m3, with a scale for each 128 elements.
    pub fn fp8(self) -> Self {
        Self { fp8: true, ..self }
    }

    /// Starts each expert's rows at a multiple of `rows`, as a grouped matrix product may need. The gaps are not written.
    pub fn align(self, rows: usize) -> Self {
        Self { align: rows, ..self }
    }

    /// Starts the rows of local expert `i` at `i * rows`, as a batched matrix product needs. A dispatch that gives an
    /// expert more fails.
    pub fn rows_per_expert(self, rows: usize) -> Self {
        Self { rows_per_expert: Some(rows), ..self }
    }

    /// Makes a dispatch fail that gives a rank more than so many rows. In a job with a network, the handle then takes less
    /// memory.
    pub fn max_rows(self, rows: usize) -> Self {
        Self { max_rows: Some(rows), ..self }
    }

    fn check(&self, data_type: DataType, ranks: usize) -> Result<()> {
        if !matches!(data_type, DataType::F32 | DataType::F16 | DataType::Bf16) {
            return Err(Error::invalid(format!("the tokens are {data_type}, but must be f32, f16 or bf16")));
        }
        let limits = [
            ("the number of experts", self.experts, MOST_EXPERTS),
            ("the number of ranks that share experts", ranks, MOST_EXPERTS),
            ("top_k", self.top_k, MOST_CHOICES),
            ("the width", self.width, MOST_WIDTH),
            ("max_tokens", self.max_tokens, 1 << INDEX_BITS),
            ("the alignment", self.align, 1 << 16),
            ("rows_per_expert", self.rows_per_expert.unwrap_or(1), MOST_ROWS),
            ("max_rows", self.max_rows.unwrap_or(1), MOST_ROWS),
        ];
        if let Some((name, value, most)) =
            limits.into_iter().find(|(_, value, most)| !(1..=*most).contains(value))
        {
            return Err(Error::invalid(format!("{name} is {value}, but must be from 1 to {most}")));
        }
        if self.rows_per_expert.is_some_and(|rows| !rows.is_multiple_of(self.align)) {
            return Err(Error::invalid(format!(
                "rows_per_expert is no multiple of the alignment, {}",
                self.align
            )));
        }
        Ok(())
    }

    /// The workspace of `me`, for launches of up to so many `pieces`.
    pub(super) fn lay_out(
        &self,
        data_type: DataType,
        topology: &Topology,
        me: Rank,
        pieces: u32,
    ) -> Result<Layout> {
        let (Self { experts, top_k, width, max_tokens, align, .. }, ranks) = (*self, topology.size());
        self.check(data_type, ranks)?;
        let (local, row) = (experts.div_ceil(ranks), width * data_type.size().0);
        let tokens = ranks * max_tokens * top_k.min(local);
        let spanned = self.rows_per_expert.map_or(tokens + local * (align - 1), |rows| local * rows);
        if tokens.max(spanned) > MOST_ROWS {
            let rows = tokens.max(spanned);
            return Err(Error::invalid(format!(
                "a rank could receive {rows} rows, but the most is {MOST_ROWS}"
            )));
        }
        let max_rows = spanned.min(self.max_rows.unwrap_or(spanned));

        let payload = if self.fp8 { width } else { row }.next_multiple_of(16);
        let scales_end =
            payload + if self.fp8 { (4 * width.div_ceil(SCALE_GROUP)).next_multiple_of(16) } else { 0 };
        let routes = scales_end + 8;
        // Long records start on a cache line, which costs them little.
        let record_size = (routes + 4 * top_k).next_multiple_of(if payload >= 8 * LINE { LINE } else { 16 });
        let head_size = (8 * (1 + local)).next_multiple_of(LINE);
        let box_size = (head_size + max_tokens * record_size).next_multiple_of(LINE);

        let mut end = 8 * (2 * ranks + 1);
        let mut take = |size: usize| {
            let start = end.next_multiple_of(LINE);
            end = start + size;
            start as u64
        };
        let mut x = ExpertsRecord::zeroed();
        (x.parts_at, x.lent_at, x.starts_at) = (take(32 * ranks), take(8 * experts), take(4 * (experts + 2)));
        (x.segments_at, x.routes_at) = (take(16 * ranks * local), take(4 * max_tokens * top_k));
        x.tallies_at = take(4 * pieces as usize * (experts + ranks));
        x.inbox_at = take((ranks * box_size).max(max_tokens * top_k.min(experts) * row));
        x.outbox_at = take(match topology.domains().len() {
            1 => 0,
            _ => (ranks * box_size).max(max_rows.min(tokens) * row),
        });
        (x.box_size, x.head_size, x.record_size) = (box_size as u64, head_size as u32, record_size as u32);
        (x.record_scales, x.record_routes) = (if self.fp8 { payload as u32 } else { 0 }, routes as u32);
        [x.experts, x.ranks, x.rank, x.top_k, x.width, x.align, x.rows_per_expert] =
            [experts, ranks, me.index(), top_k, width, align, self.rows_per_expert.unwrap_or(0)]
                .map(|value| value as u32);
        Ok(Layout { record: x, max_rows, size: Bytes(end) })
    }
}

impl fmt::Display for ExpertShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { experts, top_k, width, max_tokens, .. } = self;
        write!(f, "top {top_k} of {experts} experts for {max_tokens} tokens of {width}")?;
        let options = [
            self.fp8.then(|| "fp8".to_owned()),
            (self.align != 1).then(|| format!("align {}", self.align)),
            self.rows_per_expert.map(|rows| format!("rows_per_expert {rows}")),
            self.max_rows.map(|rows| format!("max_rows {rows}")),
        ];
        options.iter().flatten().try_for_each(|option| write!(f, " ({option})"))
    }
}
