//! NCCL's teams: sets of ranks at equal distances.

use std::ffi::c_int;

use weftline::{Communicator, Rank};

use crate::boundary::raw_exports;
use crate::comm::{Comm, CommId};

/// `ncclTeam_t`. The functions that return one cannot fail, so a bad communicator gets a team of none.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Team {
    pub size: c_int,
    pub rank: c_int,
    stride: c_int,
}

impl Team {
    pub fn world(communicator: &Communicator) -> Self {
        Self { size: communicator.size() as c_int, rank: communicator.rank().0 as c_int, stride: 1 }
    }

    /// The ranks that this one reaches by loads and stores, which NCCL calls LSA. All such teams have one size and
    /// consecutive ranks, so they are the largest blocks of ranks of which none spans two link domains.
    pub fn linked(communicator: &Communicator) -> Self {
        let (topology, world) = (communicator.topology(), Self::world(communicator));
        let size =
            block_size(world.size, |rank| topology.are_linked(Rank(rank as u32 - 1), Rank(rank as u32)));
        Self { size, rank: world.rank % size, stride: 1 }
    }

    /// The ranks that have this one's place in the other linked teams.
    fn rail(communicator: &Communicator) -> Self {
        let (world, stride) = (Self::world(communicator), Self::linked(communicator).size);
        Self { size: world.size / stride, rank: world.rank / stride, stride }
    }

    fn alone(_: &Communicator) -> Self {
        Self { size: 1, rank: 0, stride: 1 }
    }

    /// The number in this team, whose ranks are consecutive, of the rank that is `rank` in `team`.
    pub fn translate(self, team: Self, rank: c_int) -> c_int {
        self.rank.wrapping_add(rank.wrapping_sub(team.rank).wrapping_mul(team.stride))
    }
}

/// The largest size that cuts `ranks` into equal blocks, in which each rank but the first `follows_on` from the one before.
fn block_size(ranks: c_int, follows_on: impl Fn(c_int) -> bool) -> c_int {
    (1..ranks).filter(|&rank| !follows_on(rank)).fold(ranks, common_divisor)
}

fn common_divisor(a: c_int, b: c_int) -> c_int {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

fn team(comm: CommId, of: fn(&Communicator) -> Team) -> Team {
    Comm::get(comm)
        .and_then(|comm| comm.communicator())
        .map(|communicator| of(&communicator))
        .unwrap_or_default()
}

raw_exports! {
    fn ncclTeamWorld(comm: CommId) -> Team { team(comm, Team::world) }
    fn ncclTeamLsa(comm: CommId) -> Team { team(comm, Team::linked) }
    fn ncclTeamRail(comm: CommId) -> Team { team(comm, Team::rail) }
    fn ncclTeamCft(comm: CommId, _mode: c_int) -> Team { team(comm, Team::alone) }
    fn ncclTeamCftMultimem(comm: CommId) -> Team { team(comm, Team::alone) }
    fn ncclTeamRankToWorld(comm: CommId, of: Team, rank: c_int) -> c_int { team(comm, Team::world).translate(of, rank) }
    fn ncclTeamRankToLsa(comm: CommId, of: Team, rank: c_int) -> c_int { team(comm, Team::linked).translate(of, rank) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_linked_team_spans_two_domains() {
        for (domains, expected) in
            [("a", 1), ("aaaa", 4), ("aaaabbbb", 4), ("aaaabb", 2), ("aabbaa", 2), ("abab", 1)]
        {
            let of = |rank: c_int| domains.as_bytes()[rank as usize];
            assert_eq!(
                block_size(domains.len() as c_int, |rank| of(rank - 1) == of(rank)),
                expected,
                "{domains}"
            );
        }
    }
}
