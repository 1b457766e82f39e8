//! Making communicators: from ids, all at once, and from other communicators.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use weftline::{Communicator, Error, Rank, Result, UniqueId};

use crate::boundary::{Code, Out, exports, required};
use crate::comm::{Comm, CommId};
use crate::group;
use crate::settings::{self, Config, RawConfig, Rendezvous};

/// `ncclUniqueId`.
#[repr(C)]
pub struct RawId(pub [u8; 128]);

const NO_COLOUR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

pub fn count(value: c_int, name: &str, least: usize) -> Result<usize> {
    let count = usize::try_from(value).ok().filter(|&count| count >= least);
    count.ok_or_else(|| Error::invalid(format!("{name} must be at least {least}, not {value}")))
}

/// # Safety
/// Unless it is null, `list` must hold `length` values that outlive the result.
pub unsafe fn list<'a, T>(list: *const T, length: usize) -> Option<&'a [T]> {
    // SAFETY: the caller's promise.
    (!list.is_null()).then(|| unsafe { std::slice::from_raw_parts(list, length) })
}

/// Gives C the handle, unless making its communicator has failed already.
pub fn hand_out(out: &mut MaybeUninit<CommId>, comm: &Comm, outcome: Result<Code>) -> Result<Code> {
    outcome.inspect(|_| _ = out.write(comm.id)).inspect_err(|_| comm.retire())
}

pub fn cleared<'a>(out: Out<'a, CommId>) -> Result<&'a mut MaybeUninit<CommId>> {
    let out = required(out, "the place for the communicator")?;
    out.write(CommId::default());
    Ok(out)
}

fn connect(
    rendezvous: Rendezvous,
    rank: usize,
    size: usize,
    device: usize,
    config: &Config,
) -> (Arc<Comm>, Result<Code>) {
    let comm = Comm::new(device, config.is_blocking.unwrap_or(true), config.signals);
    let builder = config.builder(device);
    let outcome = comm.start(move |task| {
        rendezvous.connect(builder, rank as u32, size).and_then(|made| task.comm.set_communicator(made))
    });
    (comm, outcome)
}

/// # Safety
/// `config` must be null, or as large as it says.
pub unsafe fn init_rank(
    out: Out<'_, CommId>,
    size: c_int,
    id: &RawId,
    rank: c_int,
    config: *const RawConfig,
) -> Result<Code> {
    let out = cleared(out)?;
    let (size, rank) = (count(size, "the number of ranks", 1)?, count(rank, "the rank", 0)?);
    // SAFETY: the caller's promise.
    let (rendezvous, config) = (Rendezvous::from_id(&id.0)?, unsafe { Config::read(config) }?);
    let (comm, outcome) = connect(rendezvous, rank, size, settings::current_device(), &config);
    hand_out(out, &comm, outcome)
}

/// Makes the child's handle at once, and its communicator in `parent`'s order of tasks. A rank that will get no
/// child passes no `out`.
pub fn descend(
    parent: &Arc<Comm>,
    out: Option<&mut MaybeUninit<CommId>>,
    config: &Config,
    make: impl FnOnce(&Communicator) -> Result<Option<Communicator>> + Send + 'static,
) -> Result<Code> {
    let Some(out) = out else { return parent.attempt(|task| make(&*task.communicator()?).map(drop)) };
    let child = Comm::new(
        parent.device,
        config.is_blocking.unwrap_or(parent.is_blocking),
        config.signals.or(parent.signal_config),
    );
    let creation = child.take_ticket();
    let outcome = parent.attempt(move |task| {
        creation.serve(|creation| {
            make(&*task.communicator()?)
                .and_then(|made| made.into_iter().try_for_each(|made| creation.comm.set_communicator(made)))
        })
    });
    hand_out(out, &child, outcome)
}

/// Runs `make` on the communicator, or if that has been revoked on a fresh one of the same ranks.
pub fn with_all_ranks<T>(parent: &Communicator, make: impl FnOnce(&Communicator) -> Result<T>) -> Result<T> {
    if !parent.work_status().is_err_and(|error| error.kind() == weftline::ErrorKind::Aborted) {
        return make(parent);
    }
    let fresh = parent.shrink([])?;
    match parent.topology().ranks().find(|rank| !fresh.parent_ranks().unwrap_or_default().contains(rank)) {
        Some(lost) => {
            Err(Error::new(weftline::ErrorKind::PeerLost, format!("{lost} is gone"))
                .with_hint("shrink first"))
        }
        None => make(&fresh),
    }
}

exports! {
    fn ncclGetUniqueId(id: Out<'_, RawId>) {
        required(id, "uniqueId")?.write(RawId(Rendezvous::make_id()?));
        Ok(())
    }

    fn ncclCommInitRank(comm: Out<'_, CommId>, size: c_int, id: RawId, rank: c_int) {
        // SAFETY: there is no config.
        unsafe { init_rank(comm, size, &id, rank, std::ptr::null()) }
    }

    fn ncclCommInitRankConfig(comm: Out<'_, CommId>, size: c_int, id: RawId, rank: c_int, config: *const RawConfig) {
        // SAFETY: the crate's contract.
        unsafe { init_rank(comm, size, &id, rank, config) }
    }

    fn ncclCommInitRankScalable(
        comm: Out<'_, CommId>,
        size: c_int,
        rank: c_int,
        id_count: c_int,
        ids: Option<&RawId>,
        config: *const RawConfig,
    ) {
        count(id_count, "the number of ids", 1)?;
        // SAFETY: the crate's contract. One bootstrap root serves any number of ranks, so only the first id is used.
        unsafe { init_rank(comm, size, required(ids, "commIds")?, rank, config) }
    }

    fn ncclCommInitAll(comms: *mut CommId, size: c_int, devices: *const c_int) {
        required(std::ptr::NonNull::new(comms), "comms")?;
        let size = count(size, "the number of devices", 1)?;
        // SAFETY: the crate's contract.
        let (devices, config) = unsafe { (list(devices, size), Config::read(std::ptr::null())?) };
        let device = |rank: usize| settings::device(devices.map_or(rank as c_int, |devices| devices[rank]));
        let (devices, id) = ((0..size).map(device).collect::<Result<Vec<_>>>()?, UniqueId::loopback()?);

        group::start();
        let join = |(rank, device)| connect(Rendezvous::Id(id), rank, size, device, &config);
        let (made, outcomes): (Vec<_>, Vec<_>) = devices.into_iter().enumerate().map(join).unzip();
        let outcome = outcomes.into_iter().fold(group::end(), |all, one| one.and(all));
        for (rank, comm) in made.iter().enumerate() {
            let handle = outcome.as_ref().map(|_| comm.id).inspect_err(|_| comm.retire());
            // SAFETY: the crate's contract.
            unsafe { comms.add(rank).write(handle.unwrap_or_default()) };
        }
        outcome
    }

    fn ncclCommSplit(comm: CommId, colour: c_int, key: c_int, out: Out<'_, CommId>, config: *const RawConfig) {
        // SAFETY: the crate's contract.
        let (out, parent, config) = (cleared(out)?, Comm::get(comm)?, unsafe { Config::read(config) }?);
        let colour = (colour != NO_COLOUR).then_some(colour as u32);
        let excluded = settings::exclusions();
        descend(&parent, colour.map(|_| out), &config, move |parent| {
            with_all_ranks(parent, |parent| {
                parent.split_excluding(colour, key.into(), excluded.map_err(|reason| parent.decline_split(reason))?)
            })
        })
    }

    fn ncclCommShrink(
        comm: CommId,
        excluded: *const c_int,
        length: c_int,
        out: Out<'_, CommId>,
        config: *const RawConfig,
        flags: c_int,
    ) {
        let (out, parent, length) = (cleared(out)?, Comm::get(comm)?, count(length, "excludeRanksCount", 1)?);
        // SAFETY: the crate's contract.
        let (excluded, config) = unsafe { (required(list(excluded, length), "excludeRanksList")?, Config::read(config)?) };
        let [rank, size] = parent.rank_and_size()?;
        if let Some(bad) = excluded.iter().find(|&&other| other == rank || !(0..size).contains(&other)) {
            return Err(Error::invalid(format!("rank {rank} of {size} cannot exclude rank {bad}")));
        }
        if !(0..=SHRINK_ABORT).contains(&flags) {
            return Err(Error::invalid(format!("{flags} is not a set of shrink flags")));
        }
        if flags == SHRINK_ABORT {
            parent.revoke()?;
        }
        let excluded: Vec<Rank> = excluded.iter().map(|&rank| Rank(rank as u32)).collect();
        descend(&parent, Some(out), &config, move |parent| {
            let child = parent.shrink(excluded.iter().copied())?;
            // The caller works out the new rank numbers from its own list, so the child must lack no rank that the
            // list does not name.
            if let Some(kept) = excluded.iter().find(|rank| child.parent_ranks().unwrap_or_default().contains(rank)) {
                return Err(Error::new(weftline::ErrorKind::Mismatch, format!("the ranks differ on whether {kept} is excluded")));
            }
            let is_in = |rank: &Rank| excluded.contains(rank) || child.parent_ranks().unwrap_or_default().contains(rank);
            match parent.topology().ranks().find(|rank| !is_in(rank)) {
                Some(lost) => Err(Error::new(weftline::ErrorKind::PeerLost, format!("{lost} is gone, and was not excluded"))),
                None => Ok(Some(child)),
            }
        })
    }
}
