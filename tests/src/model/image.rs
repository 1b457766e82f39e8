//! A case's memory on one rank, byte for byte, before the call and after it.

use super::{Case, Form, Layout};

const GUARD_BYTE: u8 = 0xa5;

pub struct Image {
    pub before: Vec<u8>,
    pub after: Vec<u8>,
}

impl Image {
    /// Each byte of the output starts as the opposite of what it must become, unless it is input.
    pub fn of(case: &Case, layout: &Layout, rank: usize) -> Self {
        let (values, element) = (case.values(), case.data_type.size().0);
        let bytes =
            |start: usize, at: usize, count: usize| start + at * element..start + (at + count) * element;
        let input = bytes(layout.input.start, 0, layout.input.len);

        let mut after = vec![GUARD_BYTE; layout.size];
        after[layout.factor..][..8].copy_from_slice(&case.manners[rank].factor.to_le_bytes());
        values.inputs[rank].fill(&mut after[input.clone()], 0);
        let mut before = after.clone();
        for run in &layout.runs {
            let range = bytes(layout.output.start, run.at, run.count);
            let source = run.source.map_or(&values.reduced, |peer| &values.inputs[peer]);
            source.fill(&mut after[range.clone()], run.source_at);
            source.inverse().fill(&mut before[range], run.source_at);
        }
        values.inputs[rank].fill(&mut before[input], 0);
        Self { before, after }
    }

    /// The memory after the call has failed: all bits of the result are set, and nothing else has changed.
    pub fn poisoned(&self, case: &Case, layout: &Layout, rank: usize) -> Vec<u8> {
        let only_gives = matches!(case.form, Form::Broadcast | Form::Scatter | Form::ScatterUneven)
            && case.root == rank
            && case.manners[rank].in_place;
        let (mut bytes, element) = (self.before.clone(), case.data_type.size().0);
        for run in layout.runs.iter().filter(|_| !only_gives) {
            bytes[layout.output.start + run.at * element..][..run.count * element].fill(0xff);
        }
        bytes
    }

    /// Says where `found` first differs from `expected`, if it does.
    pub fn difference(case: &Case, layout: &Layout, expected: &[u8], found: &[u8]) -> Option<String> {
        if found == expected {
            return None;
        }
        let mut wrong = (0..found.len()).filter(|&at| found[at] != expected[at]);
        let (first, element) = (wrong.next()?, case.data_type.size().0);
        let sides = [("output", &layout.output), ("input", &layout.input)];
        let place = sides.into_iter().find_map(|(name, side)| {
            let index = first.checked_sub(side.start)? / element;
            (index < side.len).then(|| format!("element {index} of the {name}'s {}", side.len))
        });
        let place = place.unwrap_or_else(|| format!("guard byte {first}"));
        let bytes = first / element * element..(first / element + 1) * element;
        let (found, expected, others) = (&found[bytes.clone()], &expected[bytes], wrong.count());
        Some(format!("{place} is {found:02x?}, not {expected:02x?}, and {others} more bytes are wrong"))
    }
}
