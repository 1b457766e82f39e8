//! Shrinks in which a rank that the others leave out calls the roll too, at the worst moment.

use std::collections::BTreeSet;
use std::time::Duration;

use weftline_hal_core::{Backend, Error, ErrorKind, Rank, Result};
use weftline_hal_host::HostBackend;

use crate::bootstrap::UniqueId;
use crate::communicator::Communicator;
use crate::config::{Config, Membership};

const PATIENCE: Duration = Duration::from_secs(60);

fn healthy_job(size: usize) -> Vec<Communicator> {
    let id = UniqueId::loopback().unwrap();
    let connect = |rank| {
        let mut membership = Membership::with_id(id, Rank(rank), size);
        (membership.timeout, membership.interface) = (PATIENCE, Some("lo".into()));
        Communicator::connect(membership, Config::new(HostBackend::default().open(0).unwrap())).unwrap()
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..size as u32).map(|rank| scope.spawn(move || connect(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn failed_job(size: usize) -> Vec<Communicator> {
    let job = healthy_job(size);
    job.iter().for_each(Communicator::abort);
    job
}

/// Waits for the invitation of a shrink that excludes `excluded`, and returns the ranks in it.
fn invited(rank: &Communicator, excluded: &[u32]) -> Result<Vec<u32>> {
    let (_turn, invitation) = rank.survivors.agree(excluded.iter().copied().map(Rank).collect())?;
    Ok(invitation.parent_ranks.iter().map(|rank| rank.0).collect())
}

#[track_caller]
fn assert_left_out<T>(outcome: Result<T>) {
    let error: Error = outcome.err().expect("an error");
    assert!(error.kind() == ErrorKind::Aborted && error.to_string().contains("without this one"), "{error}");
}

#[test]
fn a_rank_that_is_left_out_spoils_no_invitation_that_is_on_its_way() {
    let job = failed_job(4);
    std::thread::scope(|scope| {
        let followers = [2, 3].map(|rank| {
            let follower = &job[rank];
            scope.spawn(move || invited(follower, &[0]))
        });
        // Rank 1 has decided and has told nobody yet, when rank 0 finds the other two waiting.
        let (_turn, invitation) = job[1].survivors.agree(BTreeSet::from([Rank(0)])).unwrap();
        assert_left_out(job[0].shrink([Rank(1)]));
        job[1].survivors.pass_on(&invitation, 0).unwrap();
        for follower in followers {
            assert_eq!(follower.join().unwrap().unwrap(), [1, 2, 3]);
        }
    });
}

#[test]
fn ranks_that_are_left_out_together_all_hear_of_it() {
    let job = failed_job(5);
    std::thread::scope(|scope| {
        let spawn = |rank: usize, excluded: &'static [u32]| {
            let follower = &job[rank];
            scope.spawn(move || invited(follower, excluded))
        };
        let followers = [spawn(3, &[0, 1]), spawn(4, &[0, 1])];
        let (_turn, invitation) = job[2].survivors.agree(BTreeSet::from([Rank(0), Rank(1)])).unwrap();
        for outcast in [spawn(0, &[2]), spawn(1, &[2])] {
            assert_left_out(outcast.join().unwrap());
        }
        job[2].survivors.pass_on(&invitation, 0).unwrap();
        for follower in followers {
            assert_eq!(follower.join().unwrap().unwrap(), [2, 3, 4]);
        }
    });
}

#[test]
fn the_mistake_of_a_rank_that_all_exclude_fails_only_that_rank() {
    let job = healthy_job(3);
    std::thread::scope(|scope| {
        let follower = scope.spawn(|| invited(&job[2], &[0]));
        // Rank 0 learns that rank 2 wants rank 1 to stay, while rank 2 is waiting for rank 1.
        let error = job[0].shrink([Rank(1)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        let (_turn, invitation) = job[1].survivors.agree(BTreeSet::from([Rank(0)])).unwrap();
        job[1].survivors.pass_on(&invitation, 0).unwrap();
        assert_eq!(follower.join().unwrap().unwrap(), [1, 2]);
    });
}
