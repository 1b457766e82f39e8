//! Turns the plan of an all-reduce into one that ends in RMSNorm, by rewriting the transfers that write the output.

use weftline_hal_core::LocalRank;
use weftline_hal_core::plan::{Action, Lane, Norm, Part, Place, Plan, Slot, Step, Transfer, Turn};

use super::builder::Protocol;
use super::{Arrangement, Load, Outline};
use crate::topology_facts::TopologyFacts;

/// What measuring a row adds to a rank's reads and writes, in rows: the residual's read and write, and about as
/// much again for the arithmetic.
const MEASURING: f64 = 4.0;
/// The same for a row that another rank has measured.
const APPLYING: f64 = 1.0;

/// Whether each row is measured by one rank, which gives its factors to the others. They travel in scratch, so that takes
/// one domain.
fn measures_once(arrangement: Arrangement, facts: &TopologyFacts) -> bool {
    facts.domains == 1 && matches!(arrangement, Arrangement::TwoShot(_) | Arrangement::Nvls(_))
}

/// Whether some sum waits in a spare slot, because the norm cannot make it itself. A plan that needs none fits longer rows.
pub(crate) fn needs_spare(arrangement: Arrangement, facts: &TopologyFacts, ll: bool) -> bool {
    let keeps_sums = match arrangement {
        Arrangement::OneShot(_) => true,
        Arrangement::TwoShot(_) => facts.domains == 1,
        _ => false,
    };
    ll || !keeps_sums || facts.size as usize > Step::MAX_NORMS
}

/// The outline of the all-reduce, with the load of the norm.
pub(crate) fn outline(arrangement: Arrangement, facts: &TopologyFacts, sum: Outline) -> Outline {
    let parts = f64::from(sum.parts);
    let measured = if measures_once(arrangement, facts) { 1.0 } else { parts };
    let local = sum.load.local + measured * MEASURING + (parts - measured) * APPLYING;
    Outline { load: Load { local, ..sum.load }, ..sum }
}

/// How one rank's lanes are rewritten.
pub(super) struct Epilogue {
    /// Where a sum waits that the norm cannot make itself: the slot after all that the all-reduce uses.
    spare: Place,
    measures_once: bool,
}

impl Epilogue {
    pub fn new(
        arrangement: Arrangement,
        facts: &TopologyFacts,
        me: LocalRank,
        outline: &Outline,
        protocol: Protocol,
    ) -> Self {
        let slot = |base| Slot { base, depth: 1, turn: Turn::CHUNK };
        // Ranks that have no links have no scratch.
        let spare = match facts.largest {
            1 => Place::Staging(slot(outline.network_slots(protocol))),
            _ => Place::Scratch { owner: me, slot: slot(outline.inbox_slots(protocol)) },
        };
        Self { spare, measures_once: measures_once(arrangement, facts) }
    }

    pub fn add_to(&self, lane: &Lane) -> Lane {
        let steps = lane.steps().iter().flat_map(|step| {
            let actions = match &step.action {
                Action::Move(transfers) => self.rewrite(transfers),
                other => vec![other.clone()],
            };
            actions.into_iter().map(|action| Step { action, ..*step })
        });
        Lane::new(steps.collect())
    }

    /// The steps that replace a move.
    fn rewrite(&self, transfers: &[Transfer]) -> Vec<Action> {
        let is_output = |place: &Place| matches!(place, Place::Output { .. });
        let (mut moves, mut sums, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        for mut transfer in transfers.iter().cloned() {
            let gives_result = transfer.targets.iter().any(is_output);
            transfer.targets.retain(|place| !is_output(place));
            let extent = transfer.extent;
            match transfer.sources[..] {
                _ if !gives_result => moves.push(transfer),
                [source @ (Place::Scratch { .. } | Place::Staging(_))] if !transfer.finishes => {
                    copies.push(Transfer::new(vec![source], Vec::new(), extent, false));
                    moves.extend(Some(transfer).filter(|onward| !onward.targets.is_empty()));
                }
                _ => sums.extend(self.sum_and_measure(transfer)),
            }
        }
        let of_copies = if self.measures_once { Norm::Apply } else { Norm::Measure };
        let first = (!moves.is_empty()).then_some(Action::Move(moves));
        let last = copies.chunks(Step::MAX_NORMS).map(|some| Action::Normalize(of_copies, some.to_vec()));
        first.into_iter().chain(sums).chain(last).collect()
    }

    /// The steps for a transfer whose result must be worked out first. Its targets are those beside the output.
    fn sum_and_measure(&self, mut transfer: Transfer) -> Vec<Action> {
        let is_plain = |place: &Place| !matches!(place, Place::Ll { .. } | Place::Multicast(_));
        let can_sum = transfer.sources.len() <= Step::MAX_NORMS && transfer.sources.iter().all(is_plain);
        // The targets of a norm get the new residual, and those of a move the sum.
        if can_sum && (self.measures_once || transfer.targets.is_empty()) {
            return vec![Action::Normalize(Norm::Measure, vec![transfer])];
        }
        let shared = if self.measures_once { std::mem::take(&mut transfer.targets) } else { Vec::new() };
        let norm = Transfer::new(vec![self.spare], shared, transfer.extent, false);
        transfer.targets.push(self.spare);
        vec![Action::Move(vec![transfer]), Action::Normalize(Norm::Measure, vec![norm])]
    }
}

/// The plan of a single rank, whose input is the sum.
pub(crate) fn alone() -> Plan {
    let input = Place::Input { peer: None, part: Some(Part(0)) };
    let action =
        Action::Normalize(Norm::Measure, vec![Transfer::new(vec![input], Vec::new(), Part(0), false)]);
    Plan::new(vec![Lane::new(vec![Step { action, lag: 0, last_only: false }])])
}
