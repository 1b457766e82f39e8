//! Network traffic from and into device memory. The NIC is a stand-in: TCP, with the backend's own copies
//! to and from a twin in host memory.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weftline::hal::exec::Keep;
use weftline::hal::memory::Staging;
use weftline::hal::net::{Completion, DeviceMemory, Endpoint, EndpointOptions, Provider, Request};
use weftline::hal::{Capability, Device};
use weftline::{Address, Bytes, Communicator, ErrorKind, Features, Operation, Operator, Rank, Result};
use weftline_collectives::{Config, Membership};
use weftline_hal_host::TcpProvider;

use super::{KIB, MIB, assert_error, eventually};
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Form, Storage};
use crate::world::{World, meet};

tests! {
    Threads: [
        long_chunks_cross_in_device_memory,
        one_nic_that_corrupts_it_makes_all_ranks_use_host_memory,
        it_can_be_turned_off,
        long_sends_leave_from_registered_buffers,
        ranks_that_disagree_on_a_count_are_told,
    ],
}

#[derive(Clone)]
pub(super) struct Nic {
    pub device: Arc<dyn Device>,
    pub corrupts: bool,
    /// The bytes received into device memory.
    pub delivered: Arc<AtomicUsize>,
    pub sources: Arc<Sources>,
}

/// The callers' buffers that NICs know, and how much they have sent from them.
#[derive(Default)]
pub(super) struct Sources {
    pub known: Mutex<Vec<Range<Address>>>,
    sent: AtomicUsize,
}

impl Provider for Nic {
    fn name(&self) -> &str {
        "nic"
    }

    fn device_memory(&self, _: &str, _: &str) -> Capability {
        Ok(())
    }

    fn open(&self, options: &EndpointOptions) -> Result<Box<dyn Endpoint>> {
        let tcp = TcpProvider.open(options)?;
        let Some(range) = options.device_memory.clone() else { return Ok(tcp) };
        assert_entered(&*self.device);
        let twin = self.device.memory().staging(range.size)?.into();
        let (receives, copies) = Default::default();
        Ok(Box::new(Copier { tcp, nic: self.clone(), range, twin, receives, copies }))
    }
}

/// libfabric calls CUDA in whatever context is current.
fn assert_entered(device: &dyn Device) {
    if device.info().backend == "cuda" {
        #[cfg(feature = "built-in")]
        assert!(cudarc::driver::result::ctx::get_current().unwrap().is_some(), "no context is current");
    }
}

struct Copier {
    tcp: Box<dyn Endpoint>,
    nic: Nic,
    range: DeviceMemory,
    twin: Arc<dyn Staging>,
    /// The receives into device memory, by token, in the order made.
    receives: HashMap<u64, Vec<Request>>,
    /// What is being sent from sources, by token.
    copies: HashMap<u64, Vec<u8>>,
}

impl Copier {
    fn in_twin(&self, data: NonNull<u8>) -> NonNull<u8> {
        // SAFETY: the twin is as long as the range.
        unsafe { self.twin.host().add(data.addr().get() - self.range.address.0 as usize) }
    }
}

impl Endpoint for Copier {
    fn address(&self) -> Vec<u8> {
        self.tcp.address()
    }

    fn set_peers(&mut self, addresses: &[Vec<u8>]) -> Result<()> {
        self.tcp.set_peers(addresses)
    }

    unsafe fn register(&mut self, data: NonNull<u8>, size: Bytes, owner: Keep) -> Result<()> {
        assert_entered(&*self.nic.device);
        // SAFETY: the caller's promise, and the twin outlives the endpoint.
        unsafe {
            match self.range.holds(data) {
                true => self.tcp.register(self.twin.host(), size, Arc::new(self.twin.clone())),
                false => self.tcp.register(data, size, owner),
            }
        }
    }

    unsafe fn add_source(&mut self, address: Address, size: Bytes) -> Result<()> {
        assert_entered(&*self.nic.device);
        self.nic.sources.known.lock().unwrap().push(address..address + size);
        Ok(())
    }

    fn remove_source(&mut self, address: Address) {
        let mut known = self.nic.sources.known.lock().unwrap();
        let index = known.iter().position(|range| range.start == address).unwrap();
        known.remove(index);
    }

    unsafe fn send(&mut self, to: Rank, mut request: Request) -> Result<()> {
        let source = Address::of(request.data.as_ptr());
        let holds = |range: &Range<Address>| range.start <= source && source + request.size <= range.end;
        let is_source = self.nic.sources.known.lock().unwrap().iter().any(holds);
        // SAFETY: the caller lends the memory, and with it that part of the twin. A copy lasts until its token is reused.
        unsafe {
            if is_source {
                let copy = self.copies.entry(request.token).insert_entry(vec![0; request.size.0]).into_mut();
                self.nic.device.memory().read(source, copy)?;
                self.nic.sources.sent.fetch_add(copy.len(), Ordering::Relaxed);
                request.data = NonNull::from(&mut copy[..]).cast();
            } else if self.range.holds(request.data) {
                request.data = self.in_twin(request.data);
                let copy = std::slice::from_raw_parts_mut(request.data.as_ptr(), request.size.0);
                self.nic.device.memory().read(source, copy)?;
                copy[0] ^= u8::from(self.nic.corrupts);
            }
            self.tcp.send(to, request)
        }
    }

    unsafe fn receive(&mut self, from: Option<Rank>, mut request: Request) -> Result<()> {
        if self.range.holds(request.data) {
            assert!(request.size >= DeviceMemory::LEAST_MESSAGE, "the CPU would copy {}", request.size);
            self.receives.entry(request.token).or_default().push(request);
            request.data = self.in_twin(request.data);
        }
        // SAFETY: as for a send.
        unsafe { self.tcp.receive(from, request) }
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<()> {
        assert_entered(&*self.nic.device);
        let known = finished.len();
        self.tcp.poll(finished)?;
        for done in &finished[known..] {
            let waiting = self.receives.get_mut(&done.token).filter(|waiting| !waiting.is_empty());
            let Some(Request { data, size, .. }) = waiting.map(|waiting| waiting.remove(0)) else { continue };
            // SAFETY: the receive has completed, and its memory is ours until this returns.
            unsafe {
                let copy = std::slice::from_raw_parts(self.in_twin(data).as_ptr(), size.0);
                self.nic.device.memory().write(Address::of(data.as_ptr()), copy)?;
            }
            self.nic.delivered.fetch_add(size.0, Ordering::Relaxed);
        }
        Ok(())
    }

    fn wait(&mut self, limit: Duration) {
        self.tcp.wait(limit);
    }
}

/// Three ranks with no links, the count of what reaches their device memory after set-up, and their sources.
pub(super) fn connect(
    suite: &Suite,
    corrupter: Option<usize>,
    disabled: Features,
) -> (World, Arc<AtomicUsize>, Arc<Sources>) {
    let (delivered, sources) = (Arc::new(AtomicUsize::new(0)), Arc::<Sources>::default());
    let communicators = meet(3, |id, rank| {
        let (device, corrupts) = (suite.device(rank), corrupter == Some(rank));
        let mut config = Config::new(device.clone());
        config.providers =
            vec![Arc::new(Nic { device, corrupts, delivered: delivered.clone(), sources: sources.clone() })];
        config.disabled = disabled | Features::P2P | Features::SHM;
        let mut membership = Membership::with_id(id, Rank(rank as u32), 3);
        membership.timeout = suite.options.timeout();
        Communicator::connect(membership, config).unwrap()
    });
    delivered.store(0, Ordering::Relaxed);
    (World::new(communicators, None, false), delivered, sources)
}

/// Verifies short and long calls, and says how much they moved into device memory.
fn verify(suite: &Suite, corrupter: Option<usize>, disabled: Features) -> usize {
    let (world, delivered, _) = connect(suite, corrupter, disabled);
    let mut draw = world.draw(suite);
    let mut cases = draw.several(&Form::ALL, Form::ALL.len(), 0..=64 * KIB);
    cases.extend(draw.several(&Form::ALL, Form::ALL.len(), MIB..=2 * MIB));
    // Ragged parts are cut blindly into long chunks, of which these fill only the start.
    cases.extend(draw.several(&Form::ALL, Form::ALL.len(), 1..=16));
    world.verify(&cases);
    delivered.load(Ordering::Relaxed)
}

fn long_chunks_cross_in_device_memory(suite: &Suite) -> Outcome {
    suite.device(0).memory().rdma()?;
    assert!(verify(suite, None, Features::NONE) > 4 * MIB);
    Ok(())
}

fn one_nic_that_corrupts_it_makes_all_ranks_use_host_memory(suite: &Suite) -> Outcome {
    suite.device(0).memory().rdma()?;
    assert_eq!(verify(suite, Some(1), Features::NONE), 0);
    Ok(())
}

fn it_can_be_turned_off(suite: &Suite) -> Outcome {
    suite.device(0).memory().rdma()?;
    assert_eq!(verify(suite, None, Features::RDMA), 0);
    Ok(())
}

fn long_sends_leave_from_registered_buffers(suite: &Suite) -> Outcome {
    const COUNT: usize = 6 * MIB + 5;
    suite.device(0).memory().rdma()?;
    let (world, _, sources) = connect(suite, None, Features::NONE);
    let lent = |storage| {
        world.verify(&[world.draw(suite).message(0, 2, COUNT).stored(storage)]);
        sources.sent.swap(0, Ordering::Relaxed)
    };
    let is_tidy = || {
        world.verify(&[world.draw(suite).message(0, 2, 1)]);
        sources.known.lock().unwrap().is_empty()
    };
    // Each piece's last chunk is copied.
    let most = 2 * COUNT..4 * COUNT;
    for (storage, expected) in
        [(Storage::Ordinary, 0..1), (Storage::Registered, most.clone()), (Storage::Window, most)]
    {
        let lent = lent(storage);
        assert!(expected.contains(&lent), "{storage:?} lent {lent} bytes");
        // A new buffer is staged if it gets the address of one that a NIC has yet to forget.
        assert!(eventually(suite, is_tidy), "the NICs still know buffers that are gone");
    }
    Ok(())
}

fn ranks_that_disagree_on_a_count_are_told(suite: &Suite) -> Outcome {
    suite.device(0).memory().rdma()?;
    // The odd rank's chunks are too short for the mirror, or just shorter.
    for odd in [16, MIB / 2] {
        let (world, ..) = connect(suite, None, Features::NONE);
        let buffers = world
            .per_rank(|player| player.allocate::<f32>(if player.number() == 1 { odd } else { MIB }).unwrap());
        world.each(|player| {
            let outcome = player.call(Operation::all_reduce(
                weftline::Buffers::in_place(&mut *buffers.of(player)),
                Operator::Sum,
            ));
            assert_error(outcome, ErrorKind::Mismatch, &[&odd.to_string()]);
        });
    }
    Ok(())
}
