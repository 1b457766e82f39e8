//! Gathers and requests.

use std::io::Read;
use std::os::fd::AsFd;

use super::*;

#[test]
fn every_rank_gets_every_value_even_if_others_leave_at_once() {
    for size in [1, 2, 8, 19, 70] {
        each(world(size), |bootstrap| {
            for round in 0..3 {
                let values = bootstrap.all_gather("numbers", bootstrap.rank().0 + round).unwrap();
                assert_eq!(values, Vec::from_iter(round..round + size as u32));
            }
        });
    }
}

#[test]
fn values_may_be_larger_than_socket_buffers() {
    each(world(3), |bootstrap| {
        let values = bootstrap.all_gather("large", vec![bootstrap.rank().0 as u8; 3 << 20]).unwrap();
        assert!(values.iter().zip(0..).all(|(value, rank)| *value == vec![rank; 3 << 20]));
    });
}

#[test]
fn different_stages_are_a_mismatch() {
    each(world(3), |bootstrap| {
        let stage = if bootstrap.rank().0 == 2 { "b" } else { "a" };
        assert_fails(bootstrap.all_gather(stage, ()), ErrorKind::Mismatch, "is at \"b\"");
    });
}

#[test]
fn a_rank_that_left_is_named() {
    for absent in [0, 8, 9] {
        let mut bootstraps = world(11);
        bootstraps.remove(absent);
        each(&bootstraps, |bootstrap| {
            assert_fails(bootstrap.all_gather("x", ()), ErrorKind::PeerLost, &format!("rank {absent} (host"));
        });
    }
}

#[test]
fn a_rank_that_has_resigned_is_named() {
    for absent in [0, 1, 9] {
        let bootstraps = world(11);
        bootstraps[absent].resign(Error::new(ErrorKind::Aborted, "enough"));
        each(&bootstraps, |bootstrap| match (bootstrap.all_gather("x", ()), bootstrap.rank().index()) {
            (outcome, rank) if rank == absent => assert_fails(outcome, ErrorKind::Aborted, "enough"),
            (outcome, _) => assert_fails(outcome, ErrorKind::PeerLost, &format!("rank {absent} (host")),
        });
    }
}

#[test]
fn a_root_that_resigns_in_a_gather_still_ends_it_for_the_others() {
    let bootstraps = world(11);
    let resign = &mut || {
        bootstraps[0].resign(Error::new(ErrorKind::Aborted, "enough"));
        Ok(())
    };
    assert_fails(bootstraps[0].all_gather_probing("x", 0, false, resign), ErrorKind::Aborted, "enough");
    each(&bootstraps[1..], |bootstrap| {
        assert_eq!(bootstrap.all_gather("x", bootstrap.rank().0).unwrap(), Vec::from_iter(0..11));
    });
}

#[test]
fn a_late_rank_is_named_at_the_deadline() {
    let rendezvous = loopback();
    let timeout = Duration::from_secs(2);
    let bootstraps =
        each(0..11, |rank| join(JoinOptions { timeout, ..options(&rendezvous, rank, 11) }).unwrap());
    each(bootstraps.iter().filter(|bootstrap| bootstrap.rank().0 != 8), |bootstrap| {
        assert_fails(bootstrap.all_gather("x", ()), ErrorKind::Timeout, "waiting for rank 8 (host");
    });
}

#[test]
fn a_failure_ends_gathers_everywhere() {
    each(world(10), |bootstrap| {
        if bootstrap.rank().0 == 9 {
            bootstrap.fail(Error::new(ErrorKind::Exhausted, "no memory"));
        } else {
            assert_fails(bootstrap.all_gather("x", ()), ErrorKind::Exhausted, "on rank 9: no memory");
        }
    });
}

#[test]
fn requests_carry_descriptors_and_errors() {
    let mut bootstraps = world(3);
    let _recorders: Vec<_> = bootstraps.iter().map(Recorder::on).collect();
    each(0..9, |pair| {
        let (bootstrap, to) = (&bootstraps[pair / 3], Rank(pair as u32 % 3));
        let (mut reader, writer) = std::io::pipe().unwrap();
        assert_eq!(bootstrap.request(to, b"hi", &[writer.as_fd(), writer.as_fd()]).unwrap(), b"hi");
        let mut written = [0; 4];
        reader.read_exact(&mut written).unwrap();
        assert_eq!(&written, b"hihi");
        assert_fails(bootstrap.request(to, b"", &[]), ErrorKind::InvalidArgument, "asked nothing");
    });
    bootstraps.pop();
    assert_fails(bootstraps[0].request(Rank(2), b"hi", &[]), ErrorKind::PeerLost, "rank 2 (host");
}

#[test]
fn requests_to_another_host_use_tcp() {
    let mut bootstraps = world(2);
    let _recorder = Recorder::on(&bootstraps[1]);
    let mut peers = bootstraps[0].peers().to_vec();
    (peers[1].network, peers[1].node) = Default::default();
    bootstraps[0].directory.peers = peers.into();
    let body = vec![7; 1 << 20];
    assert_eq!(bootstraps[0].request(Rank(1), &body, &[]).unwrap(), body);
    let refused = bootstraps[0].request(Rank(1), b"hi", &[std::io::stdin().as_fd()]);
    assert_fails(refused, ErrorKind::InvalidArgument, "descriptors");
}
