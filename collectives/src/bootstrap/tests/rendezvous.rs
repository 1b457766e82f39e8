//! Ids, and rendezvous that succeed or fail.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

use super::*;

/// A free port on a loopback address of its own, so that no other test can take it meanwhile.
fn root(token: &str) -> Rendezvous {
    let [a, b] = weftline_hal_support::auth::random().unwrap();
    let address =
        TcpListener::bind((Ipv4Addr::new(127, a, b, 2), 0)).unwrap().local_addr().unwrap().to_string();
    Rendezvous::Root { address, token: token.into(), job: String::new() }
}

#[test]
fn ids_survive_text_and_damage_is_named() {
    let id = UniqueId::loopback().unwrap();
    assert_eq!(format!(" {id}\n").to_uppercase().parse::<UniqueId>().unwrap(), id);
    assert!(!format!("{id:?}").contains(&id.to_string()[24..32]));
    assert_fails("abc".parse::<UniqueId>(), ErrorKind::InvalidArgument, "hexadecimal");
    assert_fails(UniqueId::from_bytes(&[0; 5]), ErrorKind::InvalidArgument, "not 5");
    for at in 0..128 {
        let mut bytes = *id.as_bytes();
        bytes[at] ^= 4;
        let words = match at {
            0..8 => "not a Weftline",
            8..10 => "version",
            _ => "checksum",
        };
        assert_fails(UniqueId::from_bytes(&bytes), ErrorKind::InvalidArgument, words);
    }
}

#[test]
fn an_id_keeps_the_likeliest_addresses_and_both_families() {
    let v4 = (1..=10).map(|last| SocketAddr::from(([192, 0, 2, last], 40_000)));
    let v6 = (1..=4).map(|last| SocketAddr::from(([0x2001, 0xdb8, 0, 0, 0, 0, 0, last], 40_000)));
    let all = Vec::from_iter(v4.chain(v6));
    let id = UniqueId::from_bytes(UniqueId::encode(all.clone(), [0; 32], false).as_bytes()).unwrap();
    assert_eq!(id.addresses(), [&all[..7], &all[10..11]].concat());
}

#[test]
fn ranks_meet_over_ipv6() {
    let Ok(id) = UniqueId::on_address(Ipv6Addr::LOCALHOST.into()) else { return };
    each(0..3, |rank| {
        let bootstrap = join(options(&Rendezvous::Id(id), rank, 3)).unwrap();
        assert_eq!(bootstrap.local_address(), Ipv6Addr::LOCALHOST);
        assert!(bootstrap.peers().iter().all(|peer| peer.host == 0 && peer.pid == std::process::id()));
        bootstrap.all_gather("x", ()).unwrap();
    });
}

#[test]
fn bad_claims_are_an_error_on_every_rank() {
    for (claims, kind, words) in [
        ([(0, 3), (1, 3), (1, 3)], ErrorKind::InvalidArgument, "rank 1 was claimed twice"),
        ([(0, 3), (0, 3), (1, 3)], ErrorKind::InvalidArgument, "rank 0 was claimed twice"),
        ([(0, 3), (1, 3), (3, 3)], ErrorKind::InvalidArgument, "out of range"),
        ([(0, 3), (1, 3), (2, 4)], ErrorKind::Mismatch, "expects 4"),
    ] {
        for rendezvous in [loopback(), root("token")] {
            each(claims, |(rank, size)| assert_fails(join(options(&rendezvous, rank, size)), kind, words));
        }
    }
}

#[test]
fn the_missing_rank_is_named_even_to_ranks_whose_links_are_not_held() {
    let rendezvous = loopback();
    each(0..69, |rank| {
        let options = JoinOptions { timeout: Duration::from_secs(3), ..options(&rendezvous, rank, 70) };
        assert_fails(join(options), ErrorKind::Timeout, "waiting for rank 69 ");
    });
}

#[test]
fn an_unreachable_root_is_named() {
    let rendezvous = root("token");
    let Rendezvous::Root { address, .. } = &rendezvous else { unreachable!() };
    let options = JoinOptions { timeout: Duration::from_millis(100), ..options(&rendezvous, 1, 2) };
    assert_fails(join(options), ErrorKind::Timeout, address);
}

#[test]
fn one_root_address_serves_communicators_in_turn() {
    let rendezvous = root("token");
    let secrets = each(0..4, |rank| {
        let failed = join(options(&rendezvous, rank, if rank == 3 { 5 } else { 4 }));
        assert_fails(failed, ErrorKind::Mismatch, "expects 5");
        Vec::from_iter((0..10).map(|_| join(options(&rendezvous, rank, 4)).unwrap().secret()))
    });
    assert!(secrets.iter().all(|each| *each == secrets[0]));
    assert!(secrets[0].windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn a_wrong_token_or_job_is_refused_and_harms_nobody() {
    let rendezvous = root("right");
    let Rendezvous::Root { address, .. } = rendezvous.clone() else { unreachable!() };
    each(0..2, |rank| {
        if rank == 1 {
            for (token, job) in [("wrong", ""), ("right", "another")] {
                let wrong =
                    Rendezvous::Root { address: address.clone(), token: token.into(), job: job.into() };
                assert_fails(join(options(&wrong, 1, 2)), ErrorKind::Mismatch, "WEFTLINE_TOKEN");
            }
        }
        join(options(&rendezvous, rank, 2)).unwrap();
    });
}

#[test]
fn silent_and_garbage_connections_are_harmless() {
    let pester = |address| {
        Vec::from_iter((0..140).map(|index| {
            let mut stream = TcpStream::connect(address).unwrap();
            stream.write_all([&b""[..], b"", b"WEFT", b"GET / HTTP/1.1\r\n\r\n"][index % 4]).unwrap();
            stream
        }))
    };
    let id = UniqueId::loopback().unwrap();
    let unauthenticated = pester(id.addresses()[0]);
    let bootstraps = each(0..2, |rank| join(options(&Rendezvous::Id(id), rank, 2)).unwrap());
    drop(unauthenticated);
    let _strangers = pester(bootstraps[0].peers()[0].addresses[0]);
    each(&bootstraps, |bootstrap| bootstrap.all_gather("x", ()).unwrap());
}

#[test]
fn damaged_frames_never_panic() {
    let peer = Peer::this(Rank(2));
    for message in
        [Verdict::Met(vec![peer; 2]), Verdict::Refused(Error::invalid("no"))].map(message::Message::Verdict)
    {
        let frame = message.encode();
        assert!(matches!(message::Message::decode(frame.bytes()), Ok(Some(_))));
        for at in 0..frame.bytes().len() {
            assert!(matches!(message::Message::decode(&frame.bytes()[..at]), Ok(None)));
            let mut bytes = frame.bytes().to_vec();
            for value in 0..=255 {
                bytes[at] = value;
                let _ = message::Message::decode(&bytes);
            }
        }
    }
    assert!(message::Message::decode(&[0xff; 4]).is_err());
}
