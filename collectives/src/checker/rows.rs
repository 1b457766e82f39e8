//! The steps on whole rows: RMSNorm, and routing tokens.

use weftline_hal_core::plan::{Norm, Place, Routing, Step, Transfer};
use weftline_hal_core::{LocalRank, Rank};

use super::clock::Clock;
use super::machine::{Context, Machine};
use super::memory::Access;
use super::value::{Normalised, Value};
use super::{Defect, Flaw};

/// A rank's inbox for tokens and rows. Only the data says where a step touches it, so every step counts as touching all.
pub(super) struct Inbox {
    writes: Clock,
    reads: Clock,
    /// For each local rank, the call in which it last wrote here, and the step that reads such data.
    sent: Vec<Option<(usize, Routing)>>,
    /// The call whose data was last read.
    read: Option<usize>,
}

impl Inbox {
    pub fn new(local_ranks: usize) -> Self {
        Self {
            writes: Clock::new(local_ranks),
            reads: Clock::new(local_ranks),
            sent: vec![None; local_ranks],
            read: None,
        }
    }
}

impl Machine<'_> {
    /// Runs one transfer of a norm.
    pub fn normalize(
        &mut self,
        context: Context<'_>,
        norm: Norm,
        transfer: &Transfer,
        access: &Access<'_>,
    ) -> Result<(), Flaw> {
        let row =
            self.case(context.me).row.ok_or_else(|| Defect::Malformed.because("the call has no norm"))?;
        let Transfer { sources, targets, finishes, .. } = transfer;
        let is_scratch = |place: &Place| matches!(place, Place::Scratch { .. } | Place::Multicast(_));
        let is_valid = (1..=Step::MAX_NORMS).contains(&sources.len())
            && !sources.iter().any(|place| matches!(place, Place::Ll { .. } | Place::Output { .. }))
            && targets.iter().all(is_scratch)
            && (norm == Norm::Measure || (sources.len(), targets.len()) == (1, 0));
        Defect::Malformed.when(!is_valid, "a norm names a place that it cannot use")?;

        let values = sources.iter().map(|&source| self.read(context, source, access));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        let mut value = Value::fold(&values, None)?;
        value.finished |= finishes;
        let is_whole = value.offset.is_multiple_of(row.0) && value.length.is_multiple_of(row.0);
        Defect::Wrong.when(!is_whole, "it normalises a part of a row")?;
        let expected = if norm == Norm::Measure { Normalised::No } else { Normalised::Measured };
        Defect::Wrong.when(
            values.iter().any(|each| each.normalised != expected),
            "it adds the residual twice, or lacks the rows' factors",
        )?;

        let mut measured = value;
        measured.normalised = Normalised::Measured;
        targets.iter().try_for_each(|&target| self.write(context, target, access, &measured))?;
        let mut result = measured;
        result.normalised = Normalised::Yes;
        self.write(context, Place::Output { peer: None, part: Some(transfer.extent) }, access, &result)
    }

    /// Runs a step of routing. A receiving step must have the headers.
    pub fn route(&mut self, me: Rank, routing: Routing) -> Result<(), Flaw> {
        let topology = self.environment.topology;
        let (local_ranks, own) = (topology.domain_of(me).ranks(), topology.local_rank(me));
        let state = &mut self.states[me.index()];
        let (call, clock, event) = (state.at.call, state.clock.clone(), state.clock.next(own, 1));
        state.clock.see(event);
        if routing.receives() {
            let Inbox { writes, reads, sent, read } = &mut state.inbox;
            let latest = sent[own.index()].filter(|&(_, reader)| reader == routing);
            let has_all = latest.is_some() && sent.iter().all(|&each| each == latest) && clock.covers(writes);
            Defect::Race.when(!has_all, "it reads its inbox without waiting for every sender")?;
            reads.see(event);
            *read = latest.map(|(call, _)| call);
        }
        for (index, &rank) in local_ranks.iter().enumerate() {
            let state = &mut self.states[rank.index()];
            let reader = match routing {
                Routing::SendTokens => Routing::ReceiveTokens,
                Routing::SendRows => Routing::ReceiveRows,
                // Any peer may have lent its buffer.
                Routing::ReceiveTokens | Routing::ReceiveRows if rank != me => {
                    Defect::Race.when(
                        state.at.call != call,
                        "it reads the buffer of a rank that has left the call",
                    )?;
                    state.visits.see(event);
                    self.states[me.index()].unconfirmed.insert(LocalRank(index as u16), event);
                    continue;
                }
                _ => continue,
            };
            let is_read = state.inbox.sent[own.index()]
                .is_none_or(|(last, _)| last == call || Some(last) == state.inbox.read);
            let is_free = is_read && clock.covers(&state.inbox.reads);
            Defect::Race.when(!is_free, "it writes to an inbox that its owner may still read")?;
            state.inbox.writes.see(event);
            state.inbox.sent[own.index()] = Some((call, reader));
        }
        Ok(())
    }
}
