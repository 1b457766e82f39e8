//! The two steps that take tokens to their experts.

use weftline_hal_core::exec::Call;
use weftline_hal_core::exec::operands::{BadData, ExpertsRecord, INDEX_BITS, MOST_CHOICES, SCALE_GROUP};
use weftline_hal_core::{Address, DataType};

use super::workspace::{Checked, NO_ROUTE, Segment, Workspace, at, copy, split_route};
use crate::reduce::{DefaultEnvironment, rows};

/// # Safety
/// The call must be fit for `Executor::launch`.
pub(super) unsafe fn send_tokens(call: &Call, floats: &mut Vec<f32>, tallies: &mut Vec<u32>) -> Checked {
    let (workspace, _environment) = (Workspace::of(call), DefaultEnvironment::enter());
    let ((x, views), top_k) = (call.operands::<ExpertsRecord>(), workspace.x.top_k as usize);
    tallies.clear();
    tallies.resize((x.experts + x.ranks) as usize, 0);
    let (counts, records) = tallies.split_at_mut(x.experts as usize);
    // SAFETY: the buffers hold the record's tokens, and a box has room for a record of each. Experts are checked before
    // they are used. No peer reads its box before its next receiving step.
    unsafe {
        let box_for = |rank: u32| match workspace.linked(rank) {
            Some(peer) => peer + x.inbox_at + u64::from(x.rank) * x.box_size,
            None => workspace.own(x.outbox_at) + u64::from(rank) * x.box_size,
        };
        workspace.stamp_send(false)?;
        for token in 0..x.tokens {
            // A record has each of its token's experts once.
            let mut routes = [NO_ROUTE; MOST_CHOICES];
            for k in 0..top_k {
                let entry = token * x.top_k + k as u32;
                let choice = if x.choice_size == 8 {
                    *at(x.choices, entry)
                } else {
                    i64::from(*at::<i32>(x.choices, entry))
                };
                if !(-1..x.experts.into()).contains(&choice) {
                    return Err((BadData::NoSuchExpert, token.into(), choice.cast_unsigned()));
                }
                let earlier =
                    routes[..k].iter().copied().find(|&route| i64::from(split_route(route).0) == choice);
                if let (None, Ok(expert)) = (earlier, usize::try_from(choice)) {
                    routes[k] = (expert as u32) << INDEX_BITS | counts[expert];
                    counts[expert] += 1;
                }
                *workspace.routes(token).add(k) = earlier.unwrap_or(routes[k]);
            }

            let ranks = routes.map(|route| (route != NO_ROUTE).then(|| x.rank_of(split_route(route).0)));
            let mut first_record = None;
            for (k, rank) in ranks[..top_k].iter().enumerate() {
                let Some(rank) = rank.filter(|_| !ranks[..k].contains(rank)) else { continue };
                let index = &mut records[rank as usize];
                let record =
                    box_for(rank) + u64::from(x.head_size) + u64::from(*index) * u64::from(x.record_size);
                *index += 1;
                let (view, offset) = (views[rank as usize], u64::from(token) * workspace.row_size);
                *workspace.lent(record) = if view == 0 { 0 } else { view + offset };
                copy(routes.as_ptr() as u64, record + u64::from(x.record_routes), 4 * top_k as u64);
                match first_record {
                    _ if view != 0 => {}
                    Some(first) => copy(first, record, u64::from(x.record_routes - 8)),
                    None => pack(call, call.input.0 + offset, *first_record.insert(record), floats),
                }
            }
        }

        let mut position = 0;
        for rank in 0..x.ranks {
            let (head, count) = (box_for(rank), u64::from(records[rank as usize]));
            *at(head, 0_u32) = count;
            for (local, expert) in (1_u32..).zip(x.experts_of(rank)) {
                (*at(head, local), *workspace.start(expert)) =
                    ([counts[expert as usize], position], position);
                position += counts[expert as usize];
            }
            let (offset, size) =
                (u64::from(rank) * x.box_size, u64::from(x.head_size) + count * u64::from(x.record_size));
            workspace.set_parts(rank, [offset, workspace.linked(rank).map_or(size, |_| 0)], [offset, 0]);
        }
        (*workspace.start(x.experts), *workspace.dispatched()) = (position, x.tokens);
    }
    Ok(())
}

/// Writes a token to its record, quantised if the call says so.
///
/// # Safety
/// Both must be as the call's record describes them.
unsafe fn pack(call: &Call, token: u64, record: u64, floats: &mut Vec<f32>) {
    let Workspace { x, row_size, .. } = Workspace::of(call);
    // SAFETY: the caller's promise.
    unsafe {
        if x.record_scales == 0 {
            return copy(token, record, row_size);
        }
        let [values] = rows::room(floats, x.width as usize);
        rows::read(call.signature.data_type, Address(token), values);
        for (index, group) in (0..).zip(values.chunks(SCALE_GROUP)) {
            let scale = rows::scale_for(rows::peak(group.iter().copied()));
            let (inverse, codes) = (1.0 / scale, Address(record + index * SCALE_GROUP as u64));
            rows::write(DataType::F8E4M3, codes, group.iter().map(|value| value * inverse));
            rows::write(
                DataType::F32,
                Address(record + u64::from(x.record_scales) + 4 * index),
                [scale].into_iter(),
            );
        }
    }
}

/// # Safety
/// The call must be fit for `Executor::launch`, and all local ranks must have started it.
pub(super) unsafe fn receive_tokens(call: &Call) -> Checked {
    let workspace @ Workspace { x, first, experts, .. } = &Workspace::of(call);
    let box_from = |rank: u32| workspace.own(x.inbox_at) + u64::from(rank) * x.box_size;
    // SAFETY: every rank's send has filled its box, and rows are written only once all are known to fit.
    unsafe {
        workspace.check_stamps(false)?;
        let (mut start, mut end) = (0, 0);
        for expert in 0..*experts {
            let mut rows = 0;
            for rank in 0..x.ranks {
                let [count, position]: [u32; 2] = *at(box_from(rank), 1 + expert);
                *workspace.segment(rank, expert) = Segment { start: start + rows, count, position };
                rows += count;
            }
            let room =
                if x.rows_per_expert != 0 { x.rows_per_expert } else { rows.next_multiple_of(x.align) };
            if rows > room {
                return Err((BadData::ExpertOverflows, (first + expert).into(), rows.into()));
            }
            *at(x.counts, expert) = rows;
            (start, end) = (start + room, if rows == 0 { end } else { start + rows });
        }
        if end > x.rows {
            return Err((BadData::TooManyRows, end.into(), x.rows.into()));
        }

        let (row_size, scales_size) = match x.record_scales {
            0 => (workspace.row_size, 0),
            _ => (x.width.into(), 4 * u64::from(x.width).div_ceil(SCALE_GROUP as u64)),
        };
        for rank in 0..x.ranks {
            for index in 0..*at::<u64>(box_from(rank), 0_u32) {
                let record = box_from(rank) + u64::from(x.head_size) + index * u64::from(x.record_size);
                let routes = (0..x.top_k).map(|k| split_route(*at(record + u64::from(x.record_routes), k)));
                for (expert, earlier) in
                    routes.filter(|(expert, _)| (*first..first + experts).contains(expert))
                {
                    let row = u64::from((*workspace.segment(rank, expert - first)).start + earlier);
                    let token = Some(*workspace.lent(record)).filter(|&lent| lent != 0).unwrap_or(record);
                    copy(token, call.output.0 + row * row_size, row_size);
                    copy(record + u64::from(x.record_scales), x.scales + row * scales_size, scales_size);
                }
            }
        }
    }
    Ok(())
}
