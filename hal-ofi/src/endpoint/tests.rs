//! The endpoint's contract, on libfabric's `tcp` provider.

use std::net::Ipv4Addr;

use weftline_hal_core::net::Provider;

use super::*;
use crate::OfiProvider;

const MEMORY: usize = 16 << 20;
const LONG: usize = 300_000;

struct Side {
    endpoint: Box<dyn Endpoint>,
    memory: Arc<Lent<u8>>,
    used: usize,
    finished: Vec<Completion>,
}

impl Side {
    /// A request for fresh memory, whose token is that memory's offset.
    fn request(&mut self, tag: u32, size: usize) -> Request {
        let at = self.used;
        self.used += size + 1;
        Request { tag, data: self.memory.at(at), size: Bytes(size), token: at as u64 }
    }

    fn send(&mut self, to: u32, tag: u32, message: &[u8]) {
        let request = self.request(tag, message.len());
        // SAFETY: the memory is registered, and serves this request alone.
        unsafe {
            request.data.as_ptr().copy_from_nonoverlapping(message.as_ptr(), message.len());
            self.endpoint.send(Rank(to), request).unwrap();
        }
    }

    fn receive(&mut self, from: Option<u32>, tag: u32, size: usize) -> Request {
        let request = self.request(tag, size);
        // SAFETY: the memory is registered, and serves this request alone.
        unsafe { self.endpoint.receive(from.map(Rank), request) }.unwrap();
        request
    }

    fn completion(&self, request: Request) -> Option<Completion> {
        self.finished.iter().find(|done| done.token == request.token).copied()
    }

    /// What a completed receive holds. The byte behind it must be untouched.
    fn contents(&self, request: Request) -> &[u8] {
        let size = self.completion(request).unwrap().size.min(request.size).0;
        // SAFETY: the receive has completed, and a spare byte follows it.
        let bytes = unsafe { std::slice::from_raw_parts(request.data.as_ptr(), size + 1) };
        assert_eq!(bytes[size], 0);
        &bytes[..size]
    }
}

fn message(seed: usize, size: usize) -> Vec<u8> {
    (0..size).map(|at| ((at + seed) % 251 + 1) as u8).collect()
}

fn run(sides: &mut [Side], is_done: impl Fn(&[Side]) -> bool) {
    let start = Instant::now();
    while !is_done(sides) {
        assert!(start.elapsed() < Duration::from_secs(60), "the endpoints are stuck");
        sides.iter_mut().for_each(|side| side.endpoint.poll(&mut side.finished).unwrap());
    }
}

/// Runs `test` on three ranks, with remote writes, remote reads and neither, and with and without a small size limit.
fn in_every_mode(test: impl Fn(Vec<Side>)) {
    let provider = OfiProvider::named("tcp");
    for provider in [provider.clone(), provider.clone().without_writes(), provider.without_rma()] {
        for limit in [None, Some(40_000_u64)] {
            let open = |rank| {
                let options = EndpointOptions::new(Rank(rank), 3, [7; 32], Ipv4Addr::LOCALHOST.into());
                let (mut endpoint, memory) = (provider.open(&options).unwrap(), Lent::new(MEMORY));
                // SAFETY: the owner is the memory itself.
                unsafe { endpoint.register(memory.at(0), Bytes(MEMORY), memory.clone()) }.unwrap();
                Side { endpoint, memory, used: 0, finished: Vec::new() }
            };
            let mut sides: Vec<Side> = (0..3).map(open).collect();
            let mut addresses: Vec<_> = sides.iter().map(|side| side.endpoint.address()).collect();
            if let Some(limit) = limit {
                let at = std::mem::offset_of!(Abilities, max_message);
                addresses[2][at..at + 8].copy_from_slice(&limit.to_ne_bytes());
            }
            sides.iter_mut().for_each(|side| side.endpoint.set_peers(&addresses).unwrap());
            test(sides);
        }
    }
}

#[test]
#[ignore = "needs libfabric; `cargo xtask test --backend=ofi` runs it"]
fn messages_of_all_sizes_keep_their_order_even_ahead_of_their_receives() {
    in_every_mode(|mut sides| {
        let edges = [1, packet::SHORT, packet::SHORT + 1, LONG, 9, Request::MAX_SIZE.0];
        let sizes: Vec<usize> = edges.into_iter().chain(1..400).collect();
        sizes.iter().for_each(|&size| sides[0].send(1, 5, &message(size, size)));
        run(&mut sides, |sides| sides[0].finished.len() > 300);
        let receives: Vec<_> = sizes.iter().map(|&size| sides[1].receive(Some(0), 5, size)).collect();
        run(&mut sides, |sides| sides[..2].iter().all(|side| side.finished.len() == sizes.len()));
        for (size, receive) in sizes.into_iter().zip(receives) {
            assert!(sides[1].contents(receive) == message(size, size), "{size}");
        }
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask test --backend=ofi` runs it"]
fn messages_without_receives_hold_up_no_other_tag() {
    in_every_mode(|mut sides| {
        (0..200).for_each(|_| sides[0].send(1, 1, &message(0, 50_000)));
        sides[0].send(1, 2, &message(1, LONG));
        let receive = sides[1].receive(Some(0), 2, LONG);
        run(&mut sides, |sides| sides[..2].iter().all(|side| side.finished.len() == 1));
        assert!(sides[1].contents(receive) == message(1, LONG));
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask test --backend=ofi` runs it"]
fn a_receive_that_is_too_small_learns_the_length_and_the_sender() {
    in_every_mode(|mut sides| {
        for (from, size) in [(1, 100), (2, LONG)] {
            let receive = sides[0].receive(None, 3, 40);
            sides[from as usize].send(0, 3, &message(2, size));
            run(&mut sides, |sides| sides[0].completion(receive).is_some());
            let Completion { peer, size: sent, .. } = sides[0].completion(receive).unwrap();
            assert_eq!((peer, sent), (Rank(from), Bytes(size)));
            assert_eq!(sides[0].contents(receive), message(2, 40));
        }
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask test --backend=ofi` runs it"]
fn a_completed_send_survives_the_senders_closing() {
    in_every_mode(|mut sides| {
        let mut sender = sides.pop().unwrap();
        let receive = sides[0].receive(Some(2), 4, 1000);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                sender.send(0, 4, &message(3, 1000));
                run(&mut [sender], |sides| sides[0].finished.len() == 1);
            });
            run(&mut sides, |sides| sides[0].finished.len() == 1);
        });
        assert_eq!(sides[0].contents(receive), message(3, 1000));
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask test --backend=ofi` runs it"]
fn receives_get_their_own_messages_however_the_two_ends_are_timed() {
    in_every_mode(|mut sides| {
        let (sizes, mut state) = ([9, packet::SHORT + 1, 30_000, 70_000], 1_u64);
        let mut random = |below: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % below
        };
        let lengths: Vec<usize> = (0..200).map(|_| sizes[random(4)]).collect();
        let (mut sent, mut receives) = (0, Vec::new());
        while sent.min(receives.len()) < lengths.len() {
            match random(6) {
                0 if sent < lengths.len().min(receives.len() + 3) => {
                    sides[0].send(1, 5, &message(sent, lengths[sent]));
                    sent += 1;
                }
                1 if receives.len() < lengths.len().min(sent + 3) => {
                    let size = if random(4) == 0 { sizes[random(4)] } else { lengths[receives.len()] };
                    receives.push(sides[1].receive(Some(0), 5, size));
                }
                choice => {
                    let side = &mut sides[choice % 2];
                    side.endpoint.poll(&mut side.finished).unwrap();
                }
            }
        }
        run(&mut sides, |sides| sides[..2].iter().all(|side| side.finished.len() == lengths.len()));
        for (seed, (length, receive)) in lengths.into_iter().zip(receives).enumerate() {
            assert_eq!(sides[1].completion(receive).unwrap().size, Bytes(length));
            assert!(sides[1].contents(receive) == message(seed, length.min(receive.size.0)), "{seed}");
        }
    });
}

#[test]
#[ignore = "needs libfabric; `cargo xtask test --backend=ofi` runs it"]
fn a_message_for_an_advertised_slot_costs_one_write_and_no_packet() {
    let open = |rank| {
        let options = EndpointOptions::new(Rank(rank), 2, [7; 32], Ipv4Addr::LOCALHOST.into());
        let port = OfiProvider::named("tcp").open_port("tcp", &options).unwrap();
        let (mut endpoint, memory) = (OfiEndpoint::new(port, &options).unwrap(), Lent::new(LONG));
        // SAFETY: the owner is the memory itself.
        unsafe { endpoint.register(memory.at(0), Bytes(LONG), memory.clone()) }.unwrap();
        (endpoint, Request { tag: 5, data: memory.at(0), size: Bytes(LONG), token: 0 })
    };
    let [(mut sender, send), (mut receiver, receive)] = [0, 1].map(open);
    let (addresses, mut finished, start) =
        ([sender.address(), receiver.address()], Vec::new(), Instant::now());
    sender.set_peers(&addresses).and(receiver.set_peers(&addresses)).unwrap();
    let mut poll = |ends: [&mut OfiEndpoint; 2]| {
        assert!(start.elapsed() < Duration::from_secs(60), "the endpoints are stuck");
        ends.into_iter().for_each(|end| end.poll(&mut finished).unwrap());
        finished.len()
    };
    // SAFETY: each request has its memory to itself, and the receive's is read once it has completed.
    unsafe {
        receiver.receive(Some(Rank(0)), receive).unwrap();
        while sender.slots.theirs.is_empty() || receiver.free_buffers.len() < BUFFERS {
            poll([&mut sender, &mut receiver]);
        }
        // No packet can leave any more.
        [&mut sender, &mut receiver].into_iter().for_each(|end| end.free_buffers.clear());
        send.data.write_bytes(7, LONG);
        sender.send(Rank(1), send).unwrap();
        while poll([&mut sender, &mut receiver]) < 2 {}
        assert!(std::slice::from_raw_parts(receive.data.as_ptr(), LONG) == [7; LONG]);
    }
    assert!([sender, receiver].iter().all(|end| end.unsent.is_empty() && end.transfers.is_empty()));
}

/// The `tcp` provider has no FI_HMEM, so host memory is declared to be a device's once the port is open.
#[test]
#[ignore = "needs libfabric; `cargo xtask test --backend=ofi` runs it"]
fn device_memory_is_reached_remotely_and_never_copied() {
    let open = |rank| {
        let mut options = EndpointOptions::new(Rank(rank), 3, [7; 32], Ipv4Addr::LOCALHOST.into());
        let (port, memory) =
            (OfiProvider::named("tcp").open_port("tcp", &options).unwrap(), Lent::new(MEMORY));
        let start = weftline_hal_core::Address::of(memory.at(0).as_ptr());
        options.device_memory = (rank < 2).then(|| DeviceMemory::new("host", 0, start, Bytes(MEMORY)));
        let mut endpoint: Box<dyn Endpoint> = Box::new(OfiEndpoint::new(port, &options).unwrap());
        // SAFETY: the owner is the memory itself.
        unsafe { endpoint.register(memory.at(0), Bytes(MEMORY), memory.clone()) }.unwrap();
        Side { endpoint, memory, used: 0, finished: Vec::new() }
    };
    let mut sides: Vec<Side> = (0..3).map(open).collect();
    let addresses: Vec<_> = sides.iter().map(|side| side.endpoint.address()).collect();
    sides.iter_mut().for_each(|side| side.endpoint.set_peers(&addresses).unwrap());
    for size in [1, 100, LONG] {
        sides[0].send(1, 5, &message(size, size));
        let receive = sides[1].receive(Some(0), 5, size);
        run(&mut sides, |sides| sides[1].completion(receive).is_some());
        assert!(sides[1].contents(receive) == message(size, size), "{size}");
    }

    let source = Lent::<u8>::new(LONG);
    let request = Request { tag: 5, data: source.at(0), size: Bytes(LONG), token: u64::MAX };
    // SAFETY: the source outlives its send, and is written before it.
    unsafe {
        source.at(0).as_ptr().copy_from_nonoverlapping(message(7, LONG).as_ptr(), LONG);
        sides[0].endpoint.add_source(Address::of(source.at(0).as_ptr()), Bytes(LONG)).unwrap();
        sides[0].endpoint.send(Rank(1), request).unwrap();
    }
    let receive = sides[1].receive(Some(0), 5, LONG);
    run(&mut sides, |sides| sides[0].completion(request).and(sides[1].completion(receive)).is_some());
    assert!(sides[1].contents(receive) == message(7, LONG));
    sides[0].endpoint.remove_source(Address::of(source.at(0).as_ptr()));
    // SAFETY: the send is refused.
    let refusal = unsafe { sides[0].endpoint.send(Rank(1), request) }.unwrap_err();
    assert!(refusal.to_string().contains("not registered"), "{refusal}");

    // A short message from host memory comes in a packet, which only the CPU could copy.
    sides[2].send(1, 5, &message(0, 100));
    sides[1].receive(Some(2), 5, 100);
    let error = std::iter::repeat_with(|| {
        sides[2].endpoint.poll(&mut Vec::new()).unwrap();
        sides[1].endpoint.wait(Duration::from_millis(5));
        sides[1].endpoint.poll(&mut Vec::new()).err()
    });
    assert!(error.take(20_000).flatten().next().unwrap().to_string().contains("broke the protocol"));
    let refusal = OfiProvider::named("shm").device_memory("ofi:shm", "cuda").unwrap_err();
    assert!(refusal.to_string().contains("no remote reads with FI_HMEM"), "{refusal}");
}

#[test]
#[ignore = "needs libfabric; `cargo xtask test --backend=ofi` runs it"]
fn memory_that_a_peer_may_still_read_by_address_outlives_its_endpoint() {
    for is_sending in [false, true] {
        let options = EndpointOptions::new(Rank(0), 1, [7; 32], Ipv4Addr::LOCALHOST.into());
        let (mut endpoint, memory) = (OfiProvider::named("shm").open(&options).unwrap(), Lent::new(MEMORY));
        // SAFETY: the owner is the memory itself.
        unsafe { endpoint.register(memory.at(0), Bytes(MEMORY), memory.clone()) }.unwrap();
        endpoint.set_peers(&[endpoint.address()]).unwrap();
        let weak = Arc::downgrade(&memory);
        let mut side = Side { endpoint, memory, used: 0, finished: Vec::new() };
        if is_sending {
            side.send(0, 5, &message(0, LONG));
        }
        drop(side);
        assert_eq!(weak.upgrade().is_some(), is_sending);
    }
}
