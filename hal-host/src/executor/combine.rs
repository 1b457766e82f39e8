//! The two steps that take the experts' rows back to their tokens, and add them up there.

use weftline_hal_core::Address;
use weftline_hal_core::exec::Call;
use weftline_hal_core::exec::operands::{BadData, ExpertsRecord};

use super::workspace::{Checked, NO_ROUTE, Segment, Workspace, at, copy, split_route};
use crate::reduce::{DefaultEnvironment, rows};

/// # Safety
/// The call must be fit for `Executor::launch`.
pub(super) unsafe fn send_rows(call: &Call) -> Checked {
    let (workspace, (x, views)) = (Workspace::of(call), call.operands::<ExpertsRecord>());
    let size = |rows: u32| u64::from(rows) * workspace.row_size;
    let mut sent = 0;
    // SAFETY: the segments are those of the last dispatch, for which the inboxes and the outbox have room, and they are
    // checked against the input. No peer reads its inbox before its next receiving step.
    unsafe {
        workspace.stamp_send(true)?;
        for (rank, &view) in (0..x.ranks).zip(views) {
            let (linked, offset) = (workspace.linked(rank), sent);
            for expert in 0..workspace.experts {
                let Segment { start, count, position } = *workspace.segment(rank, expert);
                if count != 0 && start + count > x.rows {
                    return Err((BadData::TooManyRows, (start + count).into(), x.rows.into()));
                }
                let source = call.input.0 + size(start);
                let Some(peer) = linked else {
                    copy(source, workspace.own(x.outbox_at) + sent, size(count));
                    sent += size(count);
                    continue;
                };
                *at(peer + x.lent_at, workspace.first + expert) =
                    if view != 0 { view + size(start) } else { 0 };
                if view == 0 {
                    copy(source, peer + x.inbox_at + size(position), size(count));
                }
            }
            let theirs = x.experts_of(rank);
            let [start, end] = [theirs.start, theirs.end].map(|expert| size(*workspace.start(expert)));
            workspace.set_parts(rank, [offset, sent - offset], [start, linked.map_or(end - start, |_| 0)]);
        }
    }
    Ok(())
}

/// # Safety
/// The call must be fit for `Executor::launch`, and all local ranks must have started it.
pub(super) unsafe fn receive_rows(call: &Call, floats: &mut Vec<f32>) -> Checked {
    let (workspace, _environment) = (Workspace::of(call), DefaultEnvironment::enter());
    let (x, data_type) = (workspace.x, call.signature.data_type);
    let size = |rows: u32| u64::from(rows) * workspace.row_size;
    let [sums, values] = rows::room(floats, x.width as usize);
    // SAFETY: the routes are those of the last dispatch, whose tokens the buffers hold. Each expert's rank has written
    // their rows to the inbox, or keeps them mapped where it has said.
    unsafe {
        workspace.check_stamps(true)?;
        if *workspace.dispatched() != x.tokens {
            return Err((BadData::OtherTokens, x.tokens.into(), (*workspace.dispatched()).into()));
        }
        for token in 0..x.tokens {
            sums.fill(0.0);
            for k in (0..x.top_k).filter(|&k| *workspace.routes(token).add(k as usize) != NO_ROUTE) {
                let (expert, earlier) = split_route(*workspace.routes(token).add(k as usize));
                let first = match *at(workspace.own(x.lent_at), expert) {
                    0 => workspace.own(x.inbox_at) + size(*workspace.start(expert)),
                    lent => lent,
                };
                rows::read(data_type, Address(first + size(earlier)), values);
                let weight: f32 = *at(x.choices, token * x.top_k + k);
                sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += weight * value);
            }
            rows::write(data_type, Address(call.output.0 + size(token)), sums.iter().copied());
        }
    }
    Ok(())
}
