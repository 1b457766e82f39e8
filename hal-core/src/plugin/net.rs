//! The tables of a network provider and of its endpoints.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::time::Duration;

use super::object::{Proxied, Proxy, Remote, interface, or, proxied};
use super::value::{Cross, Json};
use crate::exec::Keep;
use crate::net::{Completion, Endpoint, EndpointOptions, Loan, Nic, Provider, Request};
use crate::plan::Direction;
use crate::{Address, Bytes, Capability, Error, Rank, Result};

interface! {
    ProviderTable: dyn Provider as this {
        ref fn name() -> Json<String> { Ok(Json(this.name().into())) }
        ref fn offers() -> Json<Vec<String>> { this.offers().map(Json) }
        ref fn device_memory(offer: Json<String>, backend: Json<String>) -> () { Ok(this.device_memory(&offer.0, &backend.0)?) }
        ref fn open(options: Json<EndpointOptions>) -> Box<dyn Endpoint> { this.open(&options.0) }
        ref fn nics(options: Json<EndpointOptions>) -> Json<Vec<Nic>> { this.nics(&options.0).map(Json) }
    }
}

struct RemoteProvider(Remote<dyn Provider>, String);

impl Proxied for dyn Provider {
    fn proxy(remote: Remote<Self>) -> Result<Box<Self>> {
        remote.name().map(|name| Box::new(RemoteProvider(remote, name.0)) as _)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Provider for RemoteProvider {
    fn name(&self) -> &str {
        &self.1
    }

    fn offers(&self) -> Result<Vec<String>> {
        Ok(self.0.offers()?.0)
    }

    fn device_memory(&self, offer: &str, backend: &str) -> Capability {
        Ok(self.0.device_memory(Json(offer.into()), Json(backend.into()))?)
    }

    // A plug-in that cannot list its NICs chooses one itself, and reports any trouble when it opens the endpoint.
    fn nics(&self, options: &EndpointOptions) -> Result<Vec<Nic>> {
        Ok(self.0.nics(Json(options.clone())).map_or(Vec::new(), |nics| nics.0))
    }

    fn open(&self, options: &EndpointOptions) -> Result<Box<dyn Endpoint>> {
        self.0.open(Json(options.clone()))
    }
}

#[repr(C)]
pub struct RawRequest(NonNull<u8>, usize, u64, u32);

impl Cross for Request {
    type C = RawRequest;

    fn export(self) -> RawRequest {
        RawRequest(self.data, self.size.0, self.token, self.tag)
    }

    unsafe fn import(RawRequest(data, size, token, tag): RawRequest) -> Result<Self> {
        Ok(Self { data, size: Bytes(size), token, tag })
    }
}

/// The caller's list of completions, lent for one poll.
#[repr(C)]
pub struct Sink {
    this: *mut c_void,
    /// Reports a completion by its token, peer and size.
    push: unsafe extern "C" fn(*mut c_void, u64, u32, usize),
}

impl Cross for Sink {
    type C = Self;

    fn export(self) -> Self {
        self
    }

    unsafe fn import(value: Self) -> Result<Self> {
        Ok(value)
    }
}

impl Sink {
    fn of(finished: &mut Vec<Completion>) -> Self {
        unsafe extern "C" fn push(this: *mut c_void, token: u64, peer: u32, size: usize) {
            // SAFETY: the list is still lent.
            unsafe {
                (*this.cast::<Vec<Completion>>()).push(Completion {
                    token,
                    peer: Rank(peer),
                    size: Bytes(size),
                })
            }
        }
        Self { this: std::ptr::from_mut(finished).cast(), push }
    }

    /// # Safety
    /// The poll that lent it must not have returned.
    unsafe fn fill(&self, endpoint: &mut dyn Endpoint) -> Result<()> {
        let mut finished = Vec::new();
        let outcome = endpoint.poll(&mut finished);
        // SAFETY: the caller's promise.
        finished
            .iter()
            .for_each(|done| unsafe { (self.push)(self.this, done.token, done.peer.0, done.size.0) });
        outcome
    }
}

proxied!(dyn Endpoint);

interface! {
    EndpointTable: dyn Endpoint as this {
        ref fn address() -> Json<Vec<u8>> { Ok(Json(this.address())) }
        mut fn set_peers(addresses: Json<Vec<Vec<u8>>>) -> () { this.set_peers(&addresses.0) }
        mut fn register(data: Address, size: Bytes, owner: Keep) -> () {
            this.register(NonNull::new(data.pointer()).ok_or_else(|| Error::invalid("the memory is at null"))?, size, owner)
        }
        mut fn send(to: Rank, request: Request) -> () { this.send(to, request) }
        mut fn receive(is_from_any: bool, from: Rank, request: Request) -> () { this.receive((!is_from_any).then_some(from), request) }
        mut fn poll(sink: Sink) -> () { sink.fill(this) }
        mut fn wait(nanoseconds: u64) -> () { this.wait(Duration::from_nanos(nanoseconds)); Ok(()) }
        ref fn takes_loans() -> bool { Ok(this.takes_loans()) }
        mut fn start_loan(is_send: bool, peer: Rank, request: Request, data: Address, size: Bytes) -> () {
            let data = NonNull::new(data.pointer()).ok_or_else(|| Error::invalid("the loan is at null"))?;
            this.lend(if is_send { Direction::Send } else { Direction::Receive }, peer, request, Loan { data, size })
        }
        mut fn add_source(address: Address, size: Bytes) -> () { this.add_source(address, size) }
        mut fn remove_source(address: Address) -> () { this.remove_source(address); Ok(()) }
    }
}

#[deny(clippy::missing_trait_methods)]
impl Endpoint for Proxy<dyn Endpoint> {
    fn address(&self) -> Vec<u8> {
        or(self.0.address(), Json(Vec::new())).0
    }

    fn set_peers(&mut self, addresses: &[Vec<u8>]) -> Result<()> {
        self.0.set_peers(Json(addresses.into()))
    }

    unsafe fn register(&mut self, data: NonNull<u8>, size: Bytes, owner: Keep) -> Result<()> {
        self.0.register(Address::of(data.as_ptr()), size, owner)
    }

    unsafe fn send(&mut self, to: Rank, request: Request) -> Result<()> {
        self.0.send(to, request)
    }

    unsafe fn receive(&mut self, from: Option<Rank>, request: Request) -> Result<()> {
        self.0.receive(from.is_none(), from.unwrap_or_default(), request)
    }

    unsafe fn add_source(&mut self, address: Address, size: Bytes) -> Result<()> {
        self.0.add_source(address, size)
    }

    fn remove_source(&mut self, address: Address) {
        or(self.0.remove_source(address), ());
    }

    fn takes_loans(&self) -> bool {
        or(self.0.takes_loans(), false)
    }

    unsafe fn lend(&mut self, direction: Direction, peer: Rank, request: Request, loan: Loan) -> Result<()> {
        self.0.start_loan(
            direction == Direction::Send,
            peer,
            request,
            Address::of(loan.data.as_ptr()),
            loan.size,
        )
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<()> {
        self.0.poll(Sink::of(finished))
    }

    fn wait(&mut self, limit: Duration) {
        or(self.0.wait(limit.as_nanos().try_into().unwrap_or(u64::MAX)), ());
    }
}
