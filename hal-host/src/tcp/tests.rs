//! Endpoints on loopback, all driven by one thread.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use weftline_hal_core::net::{Completion, Loan, Request};
use weftline_hal_core::plan::Direction;
use weftline_hal_core::{Bytes, Error, ErrorKind, Rank};

use super::flow::WINDOW;
use super::*;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// A request's token is the index of its buffer. The endpoints come first, so that they are dropped first.
struct World {
    endpoints: Vec<Option<Box<dyn Endpoint>>>,
    buffers: Vec<Vec<u8>>,
    finished: Vec<Completion>,
}

fn pattern(seed: usize, size: usize) -> Vec<u8> {
    (0..size).map(|at| (at % 251 + at / 4096 + seed * 7) as u8).collect()
}

impl World {
    fn new(size: usize) -> Self {
        Self::with(LOOPBACK, &vec![1; size])
    }

    fn with(ip: IpAddr, secrets: &[u8]) -> Self {
        let options = |(&secret, rank)| EndpointOptions::new(Rank(rank), secrets.len(), [secret; 32], ip);
        let mut endpoints: Vec<_> =
            secrets.iter().zip(0..).map(|each| TcpProvider.open(&options(each)).unwrap()).collect();
        let addresses: Vec<_> = endpoints.iter().map(|endpoint| endpoint.address()).collect();
        endpoints.iter_mut().for_each(|endpoint| endpoint.set_peers(&addresses).unwrap());
        Self {
            endpoints: endpoints.into_iter().map(Some).collect(),
            buffers: Vec::new(),
            finished: Vec::new(),
        }
    }

    fn endpoint(&mut self, rank: u32) -> &mut dyn Endpoint {
        self.endpoints[rank as usize].as_deref_mut().unwrap()
    }

    fn request(&mut self, tag: u32, mut buffer: Vec<u8>) -> Request {
        let (data, size) = (NonNull::new(buffer.as_mut_ptr()).unwrap(), Bytes(buffer.len()));
        self.buffers.push(buffer);
        Request { tag, data, size, token: self.buffers.len() as u64 - 1 }
    }

    fn send(&mut self, from: u32, to: u32, tag: u32, message: Vec<u8>) -> u64 {
        let request = self.request(tag, message);
        // SAFETY: the buffer outlives the endpoint, unchanged.
        unsafe { self.endpoint(from).send(Rank(to), request) }.unwrap();
        request.token
    }

    fn receive(&mut self, at: u32, from: Option<u32>, tag: u32, size: usize) -> u64 {
        let request = self.request(tag, vec![0; size]);
        // SAFETY: the buffer outlives the endpoint, and is read only after the request completes.
        unsafe { self.endpoint(at).receive(from.map(Rank), request) }.unwrap();
        request.token
    }

    /// Starts a send or a receive at `rank` whose bytes from `split` on are a loan, in the buffer after the token's.
    fn lend(&mut self, rank: u32, direction: Direction, bytes: &[u8], split: usize) -> u64 {
        let [request, rest] = [&bytes[..split], &bytes[split..]].map(|part| self.request(0, part.to_vec()));
        let loan = Loan { data: rest.data, size: rest.size };
        // SAFETY: the buffers outlive the endpoint, and are read only after the request completes.
        unsafe { self.endpoint(rank).lend(direction, Rank(1 - rank), request, loan) }.unwrap();
        request.token
    }

    fn poll(&mut self) -> Result<()> {
        self.endpoints.iter_mut().flatten().try_for_each(|endpoint| endpoint.poll(&mut self.finished))
    }

    fn completion(&self, token: u64) -> Option<Completion> {
        self.finished.iter().copied().find(|completion| completion.token == token)
    }

    fn finish(&mut self, token: u64) -> Result<Completion> {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            if let Some(completion) = self.completion(token) {
                return Ok(completion);
            }
            assert!(Instant::now() < deadline, "request {token} never finished");
            self.poll()?;
        }
    }

    #[track_caller]
    fn expect(&mut self, token: u64, message: &[u8]) {
        assert_eq!(self.finish(token).unwrap().size, Bytes(message.len()));
        let buffer = &self.buffers[token as usize];
        let kept = buffer.len().min(message.len());
        assert!(buffer[..kept] == message[..kept] && buffer[kept..].iter().all(|&byte| byte == 0));
    }

    fn connect(&mut self) {
        self.send(0, 1, 99, vec![1]);
        let receive = self.receive(1, Some(0), 99, 1);
        self.expect(receive, &[1]);
    }
}

#[track_caller]
fn assert_lost(error: Error, peer: u32) {
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(Rank(peer))), "{error}");
}

#[test]
fn all_pairs_connect_at_once_and_keep_order() {
    let sizes = [1, 9000, WINDOW + 1, 8, 200_000, 200_000, 70_000];
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for ip in [LOOPBACK].into_iter().chain(has_ipv6.then_some(Ipv6Addr::LOCALHOST.into())) {
        let mut world = World::with(ip, &[1; 5]);
        let mut expected = Vec::new();
        for (from, to) in (0..25).map(|pair| (pair / 5, pair % 5)) {
            for size in sizes {
                let message = pattern(expected.len(), size);
                let send = world.send(from, to, 3, message.clone());
                expected.push((send, world.receive(to, Some(from), 3, size), message));
            }
        }
        for (send, receive, message) in expected {
            world.expect(receive, &message);
            world.finish(send).unwrap();
        }
    }
}

#[test]
fn any_mix_of_sizes_and_timing_arrives_whole_or_cut_to_fit() {
    let sizes = [1, 12, 8180, 8192, 65_536, 140_000, 256 << 10, 300_000, Request::MAX_SIZE.0];
    let mut state = 1u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    let mut world = World::new(2);
    let mut flows: [(Vec<u64>, Vec<u64>); 4] = Default::default();
    while flows.iter().any(|(sends, receives)| sends.len().min(receives.len()) < 30) {
        let (flow, size) = (random(4), sizes[random(sizes.len())]);
        let (from, tag, (sends, receives)) = (flow as u32 % 2, flow as u32 / 2, &mut flows[flow]);
        match random(4) {
            0 if sends.len() < 30 => sends.push(world.send(from, 1 - from, tag, pattern(random(99), size))),
            1 if receives.len() < 30 => {
                receives.push(world.receive(1 - from, (tag == 0).then_some(from), tag, size))
            }
            _ => world.poll().unwrap(),
        }
    }
    for (send, receive) in flows.into_iter().flat_map(|(sends, receives)| sends.into_iter().zip(receives)) {
        world.finish(send).unwrap();
        world.expect(receive, &world.buffers[send as usize].clone());
    }
}

#[test]
fn a_message_may_be_split_differently_at_each_end_and_meet_its_receive_at_any_point() {
    let mut world = World::new(2);
    world.connect();
    for (size, room) in [(100, 100), (200_000, 200_000), (200_000, 50_000), (1 << 20, 1 << 20)] {
        // The message is then not yet read, partly in the stash, or all there.
        for polls in [0, 1, 9, 40] {
            let message = pattern(polls, size);
            let send = world.lend(0, Direction::Send, &message, 32);
            (0..polls).for_each(|_| world.poll().unwrap());
            let receive = world.lend(1, Direction::Receive, &vec![0; room], room / 3);
            assert_eq!([send, receive].map(|token| world.finish(token).unwrap().size), [Bytes(size); 2]);
            assert!(world.buffers[receive as usize..].concat() == message[..room], "{size} after {polls}");
        }
    }
}

#[test]
fn unmatched_data_is_bounded_and_holds_up_no_other_tag() {
    let mut world = World::new(2);
    let sends: Vec<_> = (0..100).map(|seed| world.send(0, 1, 0, pattern(seed, 10_000))).collect();
    world.connect();
    world.finish(sends[0]).unwrap();
    assert!(sends.iter().filter_map(|&send| world.completion(send)).count() <= WINDOW / 10_000);
    for seed in 0..100 {
        let receive = world.receive(1, Some(0), 0, 10_000);
        world.expect(receive, &pattern(seed, 10_000));
    }
}

#[test]
fn receives_from_any_rank_name_the_sender() {
    let mut world = World::new(4);
    let size = |from: u32| [0, 5, 1 << 20, 5000][from as usize];
    (1..4).for_each(|from| _ = world.send(from, 0, 7, pattern(from as usize, size(from))));
    let mut senders = Vec::from_iter((0..3).map(|_| {
        let receive = world.receive(0, None, 7, 1 << 20);
        let from = world.finish(receive).unwrap().peer.0;
        world.expect(receive, &pattern(from as usize, size(from)));
        from
    }));
    senders.sort_unstable();
    assert_eq!(senders, [1, 2, 3]);
}

#[test]
fn completed_sends_survive_the_senders_closing() {
    let mut world = World::new(2);
    world.connect();
    // The receiver reads nothing meanwhile, so the sender runs into a full socket with bytes unread.
    world.send(1, 0, 0, vec![1; 100]);
    let sends: Vec<_> =
        (0..200).map(|tag| world.send(0, 1, tag + 100, pattern(tag as usize, 30_000))).collect();
    let mut sender = world.endpoints[0].take().unwrap();
    (0..100).for_each(|_| sender.poll(&mut world.finished).unwrap());
    drop(sender);
    let completed = sends.iter().filter_map(|&send| world.completion(send)).count();
    assert!(completed > 0);
    world.send(1, 0, 0, vec![1; 100]);
    for tag in 0..completed {
        let receive = world.receive(1, Some(0), tag as u32 + 100, 30_000);
        world.expect(receive, &pattern(tag, 30_000));
    }
}

#[test]
fn a_closed_peer_is_an_error_only_when_needed() {
    for was_connected in [false, true] {
        let mut world = World::new(2);
        if was_connected {
            world.connect();
        }
        world.endpoints[0] = None;
        (0..100).for_each(|_| world.poll().unwrap());
        let receive = world.receive(1, Some(0), 0, 8);
        assert_lost(world.finish(receive).unwrap_err(), 0);
        assert_lost(world.poll().unwrap_err(), 0);
    }
}

#[test]
fn strangers_and_other_jobs_get_nowhere() {
    let mut world = World::with(LOOPBACK, &[1, 1, 2]);
    let address = address::Address::parse(&world.endpoint(1).address()).unwrap().candidates[0];
    let _strangers = Vec::from_iter((0..200).map(|index| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all([&b""[..], b"", b"WEFT", b"GET / HTTP/1.1\r\n\r\n"][index % 4]).unwrap();
        stream
    }));
    let send = world.send(2, 1, 99, vec![2]);
    assert!(world.finish(send).unwrap_err().to_string().contains("different secret"));
    world.endpoints[2] = None;
    world.connect();
}

#[test]
fn waiting_ends_when_there_is_work() {
    let mut world = World::new(4);
    let size = Request::MAX_SIZE.0;
    for (from, to) in (0..16).map(|pair| (pair / 4, pair % 4)).filter(|(from, to)| from != to) {
        world.send(from, to, 0, vec![1; size]);
        world.receive(to, Some(from), 0, size);
    }
    std::thread::scope(|scope| {
        for mut endpoint in world.endpoints.drain(..).flatten() {
            scope.spawn(move || {
                let mut finished = Vec::new();
                while finished.len() < 6 {
                    endpoint.wait(Duration::MAX);
                    endpoint.poll(&mut finished).unwrap();
                }
            });
        }
    });
}

#[test]
fn bad_requests_are_refused() {
    let mut world = World::new(2);
    let good = world.request(0, vec![0; 8]);
    let bad = [(2, good), (1, Request { tag: 1 << 15, ..good }), (1, Request { size: Bytes(0), ..good })];
    for (to, request) in bad {
        // SAFETY: the buffer outlives the endpoint.
        let error = unsafe { world.endpoint(0).send(Rank(to), request) }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
    assert!(world.endpoint(0).set_peers(&[vec![1], vec![2]]).is_err());
    world.connect();
}
