//! The sequence: a chunk passes all stages before the next starts.
//!
//! Flags count stages, over all chunks. A writer raises [`DATA`] when its stage is done. Where slots
//! are reused, the reader raises [`CREDIT`] when its own is.

use std::collections::BTreeMap;

use weftline_hal_core::plan::{Action, Flag, Message, Turn};

use super::{Partner, Stage, Steps};

const DATA: u8 = 0;
const CREDIT: u8 = 1;

pub(super) struct Flow {
    /// The number of stages.
    pub period: u32,
    /// The slots that a writer has in an inbox.
    pub depth: u32,
    /// Whether slots are reused.
    pub credits: bool,
    /// Whether partners may run out of chunks at different times.
    pub guarded: bool,
}

impl Flow {
    pub fn lower(&self, stages: BTreeMap<u32, Stage>, steps: &mut Steps) {
        let mut writes = BTreeMap::<_, Vec<u32>>::new();
        for (&number, stage) in &stages {
            for reader in &stage.readers {
                writes.entry((reader.local_rank, reader.inbox)).or_default().push(number);
            }
        }
        let turn = |phase| Turn { period: self.period, phase };
        let (mut sent, mut expected) = (Vec::<Message>::new(), Vec::new());
        let mut previous = 0;
        for (number, stage) in stages {
            if number > previous + 1 {
                // After a gap in the stages, this stage may need the very slots that the unsettled sends hold.
                steps.push(0, false, Action::Settle(std::mem::take(&mut sent)));
            }
            previous = number;

            let mut waits = BTreeMap::<i32, Vec<Flag>>::new();
            waits.entry(number as i32 - 1).or_default().extend(self.flags(&stage.writers, DATA));
            for reader in stage.readers.iter().filter(|_| self.credits) {
                let freed = self.freed(number, &writes[&(reader.local_rank, reader.inbox)]);
                waits.entry(freed).or_default().push(self.flag(reader, CREDIT));
            }
            let mut signals = self.flags(&stage.readers, DATA);
            if self.credits {
                signals.extend(self.flags(&stage.writers, CREDIT));
            }

            steps.push(0, false, Action::Post(stage.receives.clone()));
            for (phase, mut flags) in waits {
                flags.sort_by_key(|flag| (flag.index, flag.peer));
                flags.dedup();
                steps.push(0, false, Action::Wait(turn(phase), flags));
            }
            steps.push(0, false, Action::Settle(std::mem::replace(&mut expected, stage.receives)));
            steps.moves(0, stage.transfers);
            steps.push(0, false, Action::Signal(turn(number as i32), signals));
            steps.push(0, false, Action::Post(stage.sends.clone()));
            steps.push(0, false, Action::Settle(std::mem::replace(&mut sent, stage.sends)));
        }
        sent.append(&mut expected);
        steps.push(0, false, Action::Settle(sent));
    }

    /// The phase at which the reader is done with the slot that stage `number` writes, given all the
    /// stages that write that inbox. Stage `s` of chunk `c` uses slot `(c + s) % depth`.
    fn freed(&self, number: u32, writes: &[u32]) -> i32 {
        let earlier = &writes[..writes.partition_point(|&stage| stage < number)];
        let (chunks_ago, stage) = [earlier, writes, writes]
            .into_iter()
            .zip(0..)
            .find_map(|(stages, ago)| {
                stages
                    .iter()
                    .rev()
                    .find(|&&stage| (stage + ago) % self.depth == number % self.depth)
                    .map(|&stage| (ago, stage))
            })
            .unwrap_or((2, number));
        (stage + 1) as i32 - (chunks_ago * self.period) as i32
    }

    fn flag(&self, partner: &Partner, index: u8) -> Flag {
        Flag { peer: partner.local_rank, index, guard: self.guarded.then_some(partner.part) }
    }

    fn flags(&self, partners: &[Partner], index: u8) -> Vec<Flag> {
        let mut flags: Vec<_> = partners.iter().map(|partner| self.flag(partner, index)).collect();
        flags.sort_by_key(|flag| flag.peer);
        flags.dedup();
        flags
    }
}
