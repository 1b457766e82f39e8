//! A plug-in's device, as the program sees it. Every method is passed on, those with defaults too.

use std::sync::Arc;

use crate::exec::{
    Batch, Binding, Executor, Latch, Limits, Mark, OwnedStream, Recorder, Recording, Session, dependents,
};
use crate::links::{Link, LinkKind, Links};
use crate::memory::{
    Access, Allocation, Fabric, Handle, Mapping, Memory, Multicast, Origin, Rdma, Reservation, Shared,
    SharedHost, Staging, Team, Vmm,
};
use crate::plugin::launch::{Callback, RawBinding, with_raw_work};
use crate::plugin::memory::lend;
use crate::plugin::object::{Remote, or};
use crate::plugin::value::Json;
use crate::{
    Address, Bytes, Capability, DataType, Device, DeviceInfo, ErrorKind, Handles, Operator, Result, Stream,
};

#[derive(Clone)]
pub struct RemoteDevice(pub Arc<Remote<dyn Device>>, pub DeviceInfo);

impl RemoteDevice {
    /// Whether the plug-in's table has the entries for paged memory, which were appended together.
    fn has_paging(&self) -> bool {
        self.0.vmm_holds_descriptors().is_ok()
    }
}

// SAFETY: every call goes to the plug-in's own `Device`, for which whoever loaded it has vouched.
#[deny(clippy::missing_trait_methods)]
unsafe impl Device for RemoteDevice {
    /// No framework's arrays are known to be on a plug-in's devices.
    fn ordinal(&self) -> Option<usize> {
        None
    }

    fn info(&self) -> &DeviceInfo {
        &self.1
    }

    fn memory(&self) -> &dyn Memory {
        self
    }

    fn links(&self) -> &dyn Links {
        self
    }

    fn executor(&self) -> &dyn Executor {
        self
    }

    fn handles(&self) -> Capability<Handles> {
        Ok(self.0.handles()?)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Links for RemoteDevice {
    fn link(&self, peer: &DeviceInfo, same_host: bool) -> Capability<Link> {
        Ok(self.0.link(Json(peer.clone()), same_host)?.0)
    }
}

// SAFETY: every call goes to the plug-in's own `Memory`, for which whoever loaded it has vouched.
#[deny(clippy::missing_trait_methods)]
unsafe impl Memory for RemoteDevice {
    fn is_host_memory(&self) -> bool {
        or(self.0.is_host_memory(), false)
    }

    fn allocate(&self, size: Bytes) -> Result<Box<dyn Mapping>> {
        self.0.allocate(size)
    }

    fn vmm(&self) -> Capability<&dyn Vmm> {
        Ok(self.0.vmm().map(|()| self)?)
    }

    fn fabric(&self) -> Capability<&dyn Fabric> {
        Ok(self.0.fabric().map(|()| self)?)
    }

    fn multicast(&self) -> Capability<&dyn Multicast> {
        Ok(self.0.multicast().map(|()| self)?)
    }

    fn shared_host(&self) -> Capability<&dyn SharedHost> {
        Ok(self.0.shared_host().map(|()| self)?)
    }

    fn rdma(&self) -> Capability<&dyn Rdma> {
        Ok(self.0.rdma().map(|_| self)?)
    }

    fn classify(&self, address: Address, size: Bytes) -> Result<Origin> {
        Ok(self.0.classify(address, size)?.0)
    }

    unsafe fn share(&self, address: Address, size: Bytes) -> Capability<Shared> {
        Ok(self.0.share(address, size)?)
    }

    fn attach(&self, shared: Shared) -> Result<Box<dyn Mapping>> {
        self.0.attach(shared)
    }

    fn staging(&self, size: Bytes) -> Result<Box<dyn Staging>> {
        self.0.staging(size)
    }

    fn check(&self, address: Address, size: Bytes) -> Result<()> {
        self.0.check(address, size)
    }

    fn check_access(&self, address: Address, size: Bytes, access: Access) -> Result<()> {
        self.0.check_access(address, size, Json(access))
    }

    unsafe fn write(&self, target: Address, data: &[u8]) -> Result<()> {
        self.0.write(target, data)
    }

    unsafe fn read(&self, source: Address, data: &mut [u8]) -> Result<()> {
        self.0.read(source, data)
    }

    unsafe fn zero(&self, target: Address, size: Bytes) -> Result<()> {
        self.0.zero(target, size)
    }

    unsafe fn sever(&self, address: Address, size: Bytes) -> Result<()> {
        let outcome = self.0.sever(address, size);
        // The plug-in has its own copy of this crate, which knows nothing of the program's buffers.
        if !outcome.as_ref().is_err_and(|error| error.kind() == crate::ErrorKind::Unsupported) {
            crate::memory::paging::Severance::announce(address..address + size);
        }
        outcome
    }
}

// SAFETY: every call goes to the plug-in's own `Vmm`, for which whoever loaded it has vouched.
#[deny(clippy::missing_trait_methods)]
unsafe impl Vmm for RemoteDevice {
    fn device(&self) -> Arc<dyn Device> {
        Arc::new(self.clone())
    }

    fn create_aliasable(&self, size: Bytes) -> Result<Box<dyn Allocation>> {
        if self.has_paging() { self.0.vmm_create_aliasable(size) } else { self.0.vmm_create(size) }
    }

    fn create_sparse(&self, size: Bytes) -> Result<Box<dyn Allocation>> {
        self.0.vmm_create_sparse(size)
    }

    fn holds_descriptors(&self) -> bool {
        self.0.vmm_holds_descriptors().unwrap_or(false)
    }

    fn read_only(&self, handle: Handle) -> Result<Handle> {
        if self.has_paging() { self.0.vmm_read_only(handle) } else { Ok(handle) }
    }

    fn granularity(&self) -> Bytes {
        or(self.0.vmm_granularity(), Bytes(1))
    }

    fn round(&self, size: Bytes) -> Result<Bytes> {
        self.0.vmm_round(size)
    }

    fn reserve(&self, size: Bytes) -> Result<Box<dyn Reservation>> {
        self.0.vmm_reserve(size)
    }

    fn create(&self, size: Bytes) -> Result<Box<dyn Allocation>> {
        self.0.vmm_create(size)
    }

    fn import(&self, handle: Handle) -> Result<Box<dyn Allocation>> {
        self.0.vmm_import(handle)
    }

    fn descriptors(&self) -> Capability {
        Ok(self.0.vmm_descriptors()?)
    }

    fn attach(&self, shared: Shared) -> Result<Box<dyn Mapping>> {
        self.0.vmm_attach(shared)
    }

    fn map(&self, allocation: &dyn Allocation) -> Result<Box<dyn Mapping>> {
        self.0.vmm_map(lend(allocation)?)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Fabric for RemoteDevice {
    fn create(&self, size: Bytes) -> Result<Box<dyn Allocation>> {
        self.0.fabric_create(size)
    }

    fn export(&self, allocation: &dyn Allocation) -> Result<Handle> {
        self.0.fabric_export(lend(allocation)?)
    }

    unsafe fn share(&self, address: Address, size: Bytes) -> Capability<Shared> {
        Ok(self.0.fabric_share(address, size)?)
    }
}

#[deny(clippy::missing_trait_methods)]
impl SharedHost for RemoteDevice {
    fn allocate(&self, size: Bytes) -> Result<Box<dyn Mapping>> {
        self.0.shared_host_allocate(size)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Rdma for RemoteDevice {
    fn ordinal(&self) -> usize {
        or(self.0.rdma(), 0)
    }

    fn flush(&self) -> Result<()> {
        self.0.rdma_flush()
    }

    fn within(&self, mut work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.0.rdma_within(Callback::new(&mut work))
    }

    fn setting_up(&self, mut work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.0.rdma_setting_up(Callback::new(&mut work))
    }
}

#[deny(clippy::missing_trait_methods)]
impl Multicast for RemoteDevice {
    fn reduces(&self, data_type: DataType, operator: Operator) -> bool {
        self.0.multicast_reduces(Json((data_type, operator))).unwrap_or(false)
    }

    fn spans(&self, link: LinkKind) -> bool {
        self.0.multicast_spans(Json(link)).unwrap_or(false)
    }

    fn granularity(&self, ranks: usize) -> Result<Bytes> {
        self.0.multicast_granularity(ranks)
    }

    fn create(&self, ranks: usize, size: Bytes) -> Result<Box<dyn Team>> {
        self.0.multicast_create(ranks, size)
    }

    fn create_across_hosts(&self, ranks: usize, size: Bytes) -> Result<Box<dyn Team>> {
        self.0.multicast_create_across_hosts(ranks, size)
    }

    fn import(&self, handle: Handle) -> Result<Box<dyn Team>> {
        self.0.multicast_import(handle)
    }

    fn allocation_at(&self, address: Address, size: Bytes) -> Result<Box<dyn Allocation>> {
        self.0.multicast_allocation_at(address, size)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Executor for RemoteDevice {
    fn limits(&self, sharers: usize) -> Limits {
        // No rank has that version of plans, so set-up fails.
        or(self.0.limits(sharers), Json(Limits { plan_version: 0, ..Limits::SERIAL })).0
    }

    unsafe fn attach(&self, binding: Binding) -> Result<Box<dyn Session>> {
        Ok(self.0.start_session(RawBinding(binding))?)
    }

    unsafe fn launch(&self, stream: Stream, batches: &[Batch<'_>]) -> Result<()> {
        with_raw_work(batches, |batches, work| self.0.launch(stream, batches, work))
    }

    unsafe fn room(&self, stream: Stream) -> Option<u32> {
        Some(or(self.0.room(stream), 0) as u32).filter(|&workers| workers != 0)
    }

    unsafe fn may_be_in_graph(&self, stream: Stream, address: Address) -> bool {
        or(self.0.may_be_in_graph(stream, address), false)
    }

    fn recorder(&self) -> Capability<&dyn Recorder> {
        Ok(self.0.recorder().map(|()| self)?)
    }

    fn create_stream(&self) -> Result<Box<dyn OwnedStream>> {
        self.0.create_stream()
    }

    fn create_copy_stream(&self) -> Result<Box<dyn OwnedStream>> {
        match self.0.create_copy_stream() {
            // An older plug-in has no such entry.
            Err(error) if error.kind() == ErrorKind::Unsupported => self.0.create_stream(),
            outcome => outcome,
        }
    }

    unsafe fn copy(&self, stream: Stream, target: Address, source: Address, size: Bytes) -> Result<()> {
        self.0.stream_copy(stream, target, source, size)
    }

    unsafe fn fill(&self, stream: Stream, target: Address, size: Bytes, byte: u8) -> Result<()> {
        self.0.stream_fill(stream, target, size, byte.into())
    }

    unsafe fn copy_now(&self, target: Address, source: Address, size: Bytes) -> Result<()> {
        self.0.copy_now(target, source, size)
    }

    unsafe fn fill_now(&self, target: Address, size: Bytes, byte: u8) -> Result<()> {
        self.0.fill_now(target, size, byte.into())
    }

    fn create_latch(&self) -> Result<Box<dyn Latch>> {
        self.0.create_latch()
    }

    unsafe fn chain(&self, earlier: Stream, later: Stream) -> Result<()> {
        self.0.chain(earlier, later)
    }

    unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        self.0.synchronize(stream)
    }

    unsafe fn mark(&self, stream: Stream) -> Result<Box<dyn Mark>> {
        self.0.mark(stream)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Recorder for RemoteDevice {
    unsafe fn record(
        &self,
        stream: Stream,
        mut work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Box<dyn Recording>> {
        // The plug-in has its own copy of this crate, which knows none of the program's waits.
        dependents::recording(&self.1, stream, || self.0.record(stream, Callback::new(&mut work)))
    }
}
