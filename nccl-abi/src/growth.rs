//! Making a larger communicator of an old one's ranks and of newcomers.

use std::ffi::c_int;

use weftline::{Error, ErrorKind, UniqueId};

use crate::boundary::{Out, exports, required};
use crate::comm::{Comm, CommId};
use crate::creation::{RawId, cleared, count, descend, init_rank, with_all_ranks};
use crate::settings::{Config, RawConfig, Rendezvous};

exports! {
    fn ncclCommGetUniqueId(comm: CommId, out: Out<'_, RawId>) {
        let (comm, out) = (Comm::get(comm)?, required(out, "uniqueId")?);
        comm.communicator()?;
        let id = Rendezvous::start_root()?;
        comm.state().growth_id = Some(id);
        out.write(RawId(*id.as_bytes()));
        Ok(())
    }

    fn ncclCommGrow(comm: CommId, size: c_int, id: Option<&RawId>, rank: c_int, out: Out<'_, CommId>, config: *const RawConfig) {
        let out = cleared(out)?;
        if comm == CommId::default() {
            // SAFETY: the crate's contract.
            return unsafe { init_rank(Some(out), size, required(id, "a newcomer's uniqueId")?, rank, config) };
        }
        // SAFETY: the crate's contract.
        let (parent, config) = (Comm::get(comm)?, unsafe { Config::read(config) }?);
        if rank != -1 {
            return Err(Error::invalid(format!("a rank of the old communicator must give the rank -1, not {rank}")));
        }
        let size = count(size, "the new number of ranks", parent.rank_and_size()?[1] as usize + 1)?;
        // As in NCCL, old ranks need not pass the id. The one that made it tells the others.
        let id = id.and_then(|id| UniqueId::from_bytes(&id.0).ok()).or(parent.state().growth_id);
        let owner = parent.clone();
        descend(&parent, Some(out), &config, move |parent| {
            let larger = with_all_ranks(parent, |parent| parent.grow_by_id(id, parent.rank(), size).map(Some));
            // A refusal has not used the id, so the ranks can try again with it.
            if !larger.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidArgument) {
                owner.state().growth_id = None;
            }
            larger
        })
    }
}
