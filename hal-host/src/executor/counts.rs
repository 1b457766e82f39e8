//! The step that turns an all-to-all's counts into its parts.

use weftline_hal_core::exec::Call;
use weftline_hal_core::exec::operands::{BadData, CountsRecord};

use super::workspace::{Checked, at, set_part};

/// # Safety
/// The call must be fit for `Executor::launch`.
pub(super) unsafe fn list_parts(call: &Call) -> Checked {
    let &CountsRecord { counts, lengths, row, table, ranks, .. } = call.operands().0;
    let ranks = ranks as u32;
    for (side, shortage) in [BadData::InputTooShort, BadData::OutputTooShort].into_iter().enumerate() {
        let mut end = 0_u64;
        for rank in 0..ranks {
            // SAFETY: each list has a count for every rank.
            let (count, part) = (unsafe { *at::<u64>(counts[side], rank) }, side as u32 * ranks + rank);
            if count.cast_signed() < 0 {
                return Err((BadData::NegativeCount, part.into(), count));
            }
            let elements = count.saturating_mul(row);
            // SAFETY: the table has two parts for each rank.
            unsafe { set_part(table, 2 * ranks, part, [end, elements]) };
            end = end.saturating_add(elements);
        }
        if end > lengths[side] {
            return Err((shortage, end, lengths[side]));
        }
    }
    Ok(())
}
